"""A transformers model and a batch for it, from a config alone. No weights are fetched and no remote code runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from autopar.errors import FileError, OptionError
from autopar.util.documents import Field, read_json

MAX_CONFIG_BYTES, MAX_LAYERS = 16 << 20, 4096


def read_config(name: str) -> Any:
    """`name` is a config.json, a folder that holds one, or a model on the Hub."""
    try:
        import transformers
    except ImportError as error:
        raise OptionError(
            'This needs transformers: pip install "autopar[hf]". Or name the model as module:function.'
        ) from error
    path = Path(name).expanduser()
    if not path.exists():
        try:
            path = Path(transformers.utils.cached_file(name, "config.json") or "")
        except (OSError, ValueError) as error:
            raise FileError(
                f"{name} is no file or folder, and its config cannot be fetched from the Hub: {error}"
            ) from error
    root = read_json(path / "config.json" if path.is_dir() else path, MAX_CONFIG_BYTES)
    if (kind := root["model_type"].text()) not in transformers.CONFIG_MAPPING:
        raise root["model_type"].error(f"is {kind!r}, which transformers does not have. Remote code is never run")
    for key, field in root.entries():
        if key.endswith(("layers", "layer")) and type(field.value) is int:
            field.count(-MAX_LAYERS, MAX_LAYERS)
    # An attention or experts implementation may name code on the Hub.
    values = {key: value for key, value in root.value.items() if "implementation" not in key and key != "auto_map"}
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(values)
    except Exception as error:
        raise Field(None, root.file).error(f"is not a valid {kind} config: {' '.join(str(error).split())}") from error


def build_model(config: Any, dtype: torch.dtype | None) -> torch.nn.Module:
    import transformers

    tasks = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION"
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = [cls for each in classes for cls in (each if isinstance(each, tuple) else (each,))]
    if not classes:
        raise OptionError(f"{config.model_type} is no language model or image classifier. Name it as module:function.")
    build = next((cls for cls in classes if cls.__name__ in (config.architectures or ())), classes[0])
    config.use_cache = False
    try:
        return build(config).to(dtype or config.dtype or torch.float32).train()
    except Exception as error:
        raise FileError(f"The config does not make a {build.__name__}: {type(error).__name__}: {error}") from error


def example_batch(model: Any, rows: int, length: int) -> dict[str, torch.Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = rows, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
        pixels = torch.randn(shape, generator=generator).to(model.dtype)
        return {"pixel_values": pixels, "labels": torch.arange(rows) % config.num_labels}
    ids = torch.randint(config.get_text_config().vocab_size, (rows, length), generator=generator)
    return {"input_ids": ids, "labels": ids}
