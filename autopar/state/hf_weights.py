"""transformers' conventions for the files of a model. Nothing here imports it unless the model is one of its own."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from autopar.errors import CheckpointError
from autopar.runtime.params.boxes import Box
from autopar.state.files import reading
from autopar.state.parts import Stored, copy_boxes


def is_pretrained(model: object) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def rename(model: Any, found: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, object]:
    """The file's tensors under the names that `from_pretrained` would give them, less those that it would ignore."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    buffers = [re.escape(name.removeprefix(f"{model.base_model_prefix}.")) + "$" for name, _ in model.named_buffers()]
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", *buffers]
    renamed: dict[str, object] = {}
    converted: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(found, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, dict(expected))
        if key in expected and name not in expected:
            name, pattern = key, None
        if pattern is not None and name in expected:
            converted.setdefault(name, []).append((key, pattern))
        elif name in expected or not any(re.search(each, name) for each in ignored):
            renamed[name] = found[key]

    def convert(name: str, meta: bool) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(next(each for each in converters if converted[name][0][1] in each.source_patterns))
        for key, pattern in converted[name]:
            blank = functools.partial(torch.empty, found[key].shape, dtype=found[key].dtype, device="meta")
            fetch: Any = blank if meta else found[key].whole
            converter.add_tensor(name, key, pattern, fetch)
        results = converter.convert(name, model=model, config=model.config)
        return {target: x[0] if isinstance(x, list) else x for target, x in results.items()}

    def read(name: str, target: str, boxes: Sequence[Box]) -> None:
        copy_boxes(convert(name, meta=False)[target], boxes)

    for name in converted:
        for target, x in convert(name, meta=True).items():
            renamed[target] = Stored(tuple(x.shape), x.dtype, functools.partial(read, name, target))
    return renamed


def may_be_missing(model: Any, keys: Iterable[str]) -> set[str]:
    """Those that `from_pretrained` does not look for, since the model computes them."""
    patterns, unsaved = model._keys_to_ignore_on_load_missing or (), model._keys_to_ignore_on_save or ()
    return {key for key in keys if key in unsaved or any(re.search(each, key) for each in patterns)}


def require_same_quantization(model: Any, path: Path) -> None:
    config = (path if path.is_dir() else path.parent) / "config.json"
    with reading(config):
        quantization = json.loads(config.read_bytes()).get("quantization_config") if config.exists() else None
    if quantization and path.is_dir() and not getattr(model, "is_quantized", False):
        raise CheckpointError(
            f"{path} holds weights that are quantized by {quantization.get('quant_method')}, and nothing was loaded. "
            "Load them with from_pretrained, which also reads their scales, and wrap that model."
        )


def in_stock_format(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As `save_pretrained` writes them. It may rename, split, join or transpose them."""
    if not is_pretrained(model):
        return dict(tensors)
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def conversion_groups(model: Any, blanks: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The smallest groups of these keys that are converted as they would be all together."""
    expected = in_stock_format(model, blanks).keys()
    for depth in range(max((key.count(".") for key in blanks), default=0) + 1, 0, -1):
        groups = collections.defaultdict(list)
        for key in blanks:
            groups[*key.split(".")[:depth]].append(key)
        with contextlib.suppress(Exception):  # a conversion misses a part
            made = [
                name for keys in groups.values() for name in in_stock_format(model, {key: blanks[key] for key in keys})
            ]
            if sorted(made) == sorted(expected):
                return [*groups.values()]
    return [[*blanks]] if blanks else []


def implied_keys(model: object, tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """The keys that `from_pretrained` fills in by tying them to others, or by computing them."""
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = {key for key, source in ties.items() if key in tensors and tensors[key] is tensors.get(source)}
    return tied.union(getattr(model, "_keys_to_ignore_on_save", None) or ())


def save_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate() and getattr(model, "generation_config", None):
        model.generation_config.to_json_file(folder / "generation_config.json")
