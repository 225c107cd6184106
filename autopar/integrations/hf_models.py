"""A transformers model and a batch for it, from a config alone. No weights are fetched and no remote code runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from autopar.errors import AutoparError, FileError, OptionError
from autopar.util.documents import Field, read_json

MAX_CONFIG_BYTES, MAX_LAYERS = 16 << 20, 4096
# Building a model takes a Python object for each of these, by the end of the field's name.
_MAX_COUNTS = dict.fromkeys(("layers", "layer", "blocks", "depth", "depths"), MAX_LAYERS)
_MAX_COUNTS |= {"experts": 1 << 14, "num_labels": 1 << 20}
_WIDTHS = ["hidden_size", "n_embd", "d_model", "dim"]
_HEADS = ["num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"]
_POSITIVE = ("vocab_size", *_WIDTHS, *_HEADS)


def _objects(field: Field, depth: int = 8) -> Iterator[Field]:
    """A config and those within it, such as `text_config`."""
    if isinstance(field.value, dict) and depth:
        yield field
        for _, inner in field.entries():
            yield from _objects(inner, depth - 1)


def _check_sizes(root: Field) -> None:
    for config in _objects(root):
        for key, field in config.entries():
            limit = next((most for ending, most in _MAX_COUNTS.items() if key.endswith(ending)), None)
            for number in field.items() if isinstance(field.value, list) else [field]:
                if type(number.value) is int and limit:
                    number.count(-limit, limit)
                elif type(number.value) is int and key in _POSITIVE:
                    number.count(1, 1 << 31)
        if problem := _indivisible(config, _HEADS, ("num_key_value_heads",)):
            raise problem


def _indivisible(config: Field, wholes: Sequence[str], parts: Sequence[str]) -> FileError | None:
    sizes = {key: value for key, value in config.value.items() if type(value) is int and value > 0}
    for whole, part in itertools.product(wholes, parts):
        if whole in sizes and part in sizes and sizes[whole] % sizes[part]:
            return config[part].error(f"is {sizes[part]}, which does not divide {whole}, {sizes[whole]}")
    return None


def _blame(root: Field, error: Exception) -> FileError:
    """Some models allow heads that do not divide the width, so that is named only once something has failed."""
    found = (_indivisible(config, _WIDTHS, _HEADS) for config in _objects(root))
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return next(filter(None, found), root.error(f"is not a valid {root['model_type'].value} config: {cause}"))


@contextlib.contextmanager
def blaming_config(name: str) -> Iterator[None]:
    """An error in transformers' own code means that the config does not make a model that runs."""
    try:
        yield
    except AutoparError:
        raise
    except Exception as error:
        raise _blame(_read(name), error) from error


def _read(name: str) -> Field:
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
    return read_json(path / "config.json" if path.is_dir() else path, MAX_CONFIG_BYTES)


def read_config(name: str) -> Any:
    """`name` is a config.json, a folder that holds one, or a model on the Hub."""
    root = _read(name)
    import transformers

    if (kind := root["model_type"].text()) not in transformers.CONFIG_MAPPING:
        raise root["model_type"].error(f"is {kind!r}, which transformers does not have. Remote code is never run")
    _check_sizes(root)
    # An attention or experts implementation may name code on the Hub.
    values = {key: value for key, value in root.value.items() if "implementation" not in key and key != "auto_map"}
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(values)
    except Exception as error:
        raise _blame(root, error) from error


def build_model(config: Any, dtype: torch.dtype | None) -> torch.nn.Module:
    import transformers

    tasks = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION", "IMAGE_TEXT_TO_TEXT"
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = [cls for each in classes for cls in (each if isinstance(each, tuple) else (each,))]
    if not classes:
        raise OptionError(f"{config.model_type} is no language model or image classifier. Name it as module:function.")
    build = next((cls for cls in classes if cls.__name__ in (config.architectures or ())), classes[0])
    text = config.get_text_config()
    config.use_cache = text.use_cache = False
    model = build(text if isinstance(text, build.config_class) else config)
    return model.to(dtype or _training_dtype(config)).train()


def _training_dtype(config: Any) -> torch.dtype:
    """The one that the config names. A model that is published quantized and names none computes in bf16."""
    is_quantized = getattr(config, "quantization_config", None) is not None
    return config.dtype or config.get_text_config().dtype or (torch.bfloat16 if is_quantized else torch.float32)


def example_batch(model: Any, rows: int, length: int) -> dict[str, torch.Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = rows, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
        pixels = torch.randn(shape, generator=generator).to(model.dtype)
        return {"pixel_values": pixels, "labels": torch.arange(rows) % config.num_labels}
    ids = torch.randint(config.get_text_config().vocab_size, (rows, length), generator=generator)
    return {"input_ids": ids, "labels": ids}
