"""Packs the quantized weights of bitsandbytes and torchao into plain parameters, as QLoRA's frozen base needs."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from autopar import _torch
from autopar.capture.libraries.float8 import scaling_of
from autopar.errors import OptionError
from autopar.runtime.comm.float8 import WIRE_SCALING
from autopar.runtime.kernels.quantized import Format, QuantizedLinear, pack
from autopar.runtime.params.parameters import hand_over

FORMAT = "autopar_format"  # an attribute of a packed parameter


def _format(parts: Sequence[Tensor], shape: Sequence[int], *methods: Any) -> tuple[Tensor, Format]:
    return pack(parts), Format(tuple(shape), [(x.shape, x.dtype) for x in parts], *methods)


def _of_bitsandbytes(weight: Any) -> tuple[Tensor, Format]:
    functional, original = sys.modules["bitsandbytes.functional"], weight.quant_state
    parts = [weight.data, original.absmax, original.code]
    template = copy.copy(original)
    template.absmax = None
    if template.nested:
        parts += [original.offset, original.state2.absmax, original.state2.code]

    def state_of(parts: Sequence[Tensor]) -> Any:
        state = copy.copy(template)
        state.absmax, state.code = parts[1:3]
        if state.nested:
            state.state2 = copy.copy(state.state2)
            state.offset, state.state2.absmax, state.state2.code = parts[3:]
        return state

    def dequantize(parts: Sequence[Tensor]) -> Tensor:
        return functional.dequantize_4bit(parts[0], state_of(parts))

    def entries(parts: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"": parts[0]} | {f".{key}": x for key, x in state_of(parts).as_dict(packed=True).items()}

    return _format(parts, original.shape, dequantize, entries)


def _of_subclass(weight: Any) -> tuple[Tensor, Format]:
    """For a tensor subclass that says what it is made of, as torchao's do."""
    (names, context), cls, geometry = weight.__tensor_flatten__(), type(weight), (weight.shape, weight.stride())

    def rebuild(parts: Sequence[Tensor]) -> Any:
        return cls.__tensor_unflatten__(dict(zip(names, parts, strict=True)), context, *geometry)

    dequantize = getattr(cls, "get_original_weight", cls.dequantize)
    parts = [getattr(weight, name) for name in names]
    return _format(parts, weight.shape, lambda xs: dequantize(rebuild(xs)), lambda xs: {"": rebuild(xs)})


class _Forward:
    """Of a linear layer with a packed weight."""

    def __init__(self, module: Any, format: Format) -> None:
        self.module, self.format = module, format

    def __call__(self, x: Tensor) -> Tensor:
        module, dtype = self.module, getattr(self.module, "compute_dtype", None)
        y = QuantizedLinear.apply(x if dtype is None else x.to(dtype), module.weight, self.format)
        y = y if module.bias is None else y + module.bias.to(y.dtype)
        return y if dtype is None else y.to(x.dtype)


def _asks_for_float8_gather(weight: object) -> bool:
    """torchao's `enable_fsdp_float8_all_gather` wraps a plain weight, only to tell FSDP so."""
    return type(weight).__module__ == "torchao.float8.fsdp_utils"


def _unwrap_float8(model: nn.Module) -> None:
    pairs: list[tuple[Tensor, Tensor]] = []
    for module in model.modules():
        old: Any = _torch.parts_of(module)[0].get("weight")
        if _asks_for_float8_gather(old):
            module.weight = nn.Parameter(_torch.inner_tensors(old)[0].detach(), old.requires_grad)
            vars(module.weight)[WIRE_SCALING] = scaling_of(module.config, "weight")
            pairs.append((old, module.weight))
    if pairs:
        hand_over(pairs, lambda state, _: _torch.inner_tensors(state)[0] if _asks_for_float8_gather(state) else state)


def _packer(name: str, module: nn.Module, weight: Any) -> Callable[[Any], tuple[Tensor, Format]] | None:
    package = type(weight).__module__.partition(".")[0]
    if package not in ("bitsandbytes", "torchao") or _asks_for_float8_gather(weight):
        return None
    is_4bit = getattr(weight, "quant_state", None) is not None
    if package == "bitsandbytes" and not is_4bit:
        problem = "is not a 4-bit weight that has been quantized. Move the model to its device first, or use 4 bits"
    elif is_4bit and getattr(weight.quant_state, "packing_format_for_cpu", False):
        problem = "has been repacked for inference by a call in eval mode. Wrap the model before that"
    elif weight.requires_grad or not isinstance(module, nn.Linear) or weight is not module.weight:
        problem = "is quantized, and not the frozen weight of a linear layer"
    elif getattr(weight, "act_quant_kwargs", None) is not None:
        problem = (
            "quantizes activations too, by statistics that a part of the batch would change. Quantize only weights"
        )
    else:
        return _of_bitsandbytes if is_4bit else _of_subclass
    raise OptionError(f"{name} {problem}.")


def require_packable(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each module with a quantized weight, and the function that packs it."""
    weights = (
        (f"{path}.{name}", m, p) for path, m in model.named_modules() for name, p in m.named_parameters(recurse=False)
    )
    return [
        (module, packer) for name, module, weight in weights if (packer := _packer(name.lstrip("."), module, weight))
    ]


def pack_quantized(model: nn.Module) -> None:
    _unwrap_float8(model)
    for module, packer in require_packable(model):
        packed, format = packer(module.weight)
        module.weight = nn.Parameter(packed, requires_grad=False)
        vars(module.weight)[FORMAT] = format
        vars(module).update(forward=_Forward(module, format), **dict.fromkeys({"quant_state"} & vars(module).keys()))


def unpacked(key: str, entry: Any, whole: Any) -> dict[str, object]:
    """The entries that the unwrapped model's state dict has for this one."""
    if (format := getattr(entry, FORMAT, None)) is None:
        return {key: whole}
    return {key + ending: x for ending, x in format.entries([part.clone() for part in format.unpack(whole)]).items()}


def is_packed(tensor: Tensor) -> bool:
    return hasattr(tensor, FORMAT)


def num_packed_away(model: nn.Module) -> int:
    """How many more weights the model has than its parameters have elements."""
    return sum(math.prod(getattr(p, FORMAT).shape) - p.numel() for p in model.parameters() if is_packed(p))
