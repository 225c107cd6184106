"""Gives torchao's low-bit optimizers the state that they would have on one device, in shards.

Given a DTensor, they quantize each shard by itself. That makes other blocks, and leaves small shards unquantized.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autopar import _torch
from autopar.ir.layout import Split, without_owner
from autopar.runtime.params.operators import drawing_alike
from autopar.runtime.params.shards import Shards
from autopar.runtime.params.tensor import ParallelTensor, layout_of, stored_like
from autopar.runtime.updates.step import paused

_BY_BLOCK = ("codes", "scale")  # the inner tensors that grow with the parameter


def is_quantized_state(x: object) -> bool:
    return _torch.wraps_tensors(x) and type(x).__module__.startswith("torchao.optim")


def needs_sharding(state: Any) -> bool:
    return not isinstance(state.codes, ParallelTensor)


def sharded(parameter: Tensor, state: Tensor, values: dict[str, Tensor] | None = None) -> Tensor:
    """`state`, or one like it with other inner `values`. It is split by rows, since blocks run along them."""
    layout = tuple(Split(0) if isinstance(each, Split) else each for each in layout_of(parameter))
    inner = {
        name: ParallelTensor.of(stored_like(parameter, x, layout)) if name in _BY_BLOCK else _plain(x, parameter)
        for name, x in (values or _torch.named_inner_tensors(state)).items()
    }
    return _torch.with_inner_tensors(state, inner)


def _plain(x: Tensor, parameter: Tensor) -> Tensor:
    return (x.full_tensor() if isinstance(x, ParallelTensor) else x).to(parameter.device)


def shards_behind(x: Any) -> Shards | None:
    """A parallel tensor's shards. For quantized state, blank ones of its shape, if no block spans two ranks."""
    if isinstance(x, ParallelTensor):
        return x.value if x.ndim else None
    if not is_quantized_state(x) or needs_sharding(x):
        return None
    scale = x.scale.value
    parts = math.prod(
        size for size, each in zip(scale.mesh, without_owner(scale.layout), strict=True) if each == Split(0)
    )
    if len(x.scale) % parts or x.shape[0] % parts or layout_of(x.codes) != scale.layout:
        return None
    rows = x.shape[0] // parts if len(scale.local) else 0
    blank = scale.local.new_empty(()).expand(rows, *x.shape[1:])
    return Shards(scale.store, blank, scale.layout, tuple(x.shape), scale.mesh)


def new_state(optimizer: Any, parameter: Tensor, signed: bool) -> Tensor:
    if not isinstance(parameter, ParallelTensor):
        return type(optimizer)._new_buffer(optimizer, parameter, signed)
    with paused():
        like = torch.empty((), dtype=parameter.dtype, device=parameter.device).expand(parameter.shape)
        state = type(optimizer)._new_buffer(optimizer, like, signed)
        return sharded(parameter, state) if is_quantized_state(state) else torch.zeros_like(parameter)


def requantize(optimizer: Optimizer, parameter: Tensor, state: dict[Any, Any]) -> None:
    """A checkpoint has each quantized moment as a dict of its inner tensors. Only the first moment has signs."""
    for key, inner in state.items():
        if isinstance(inner, dict):
            blank = new_state(optimizer, parameter, signed=key == "exp_avg")
            if isinstance(parameter, ParallelTensor):
                state[key] = sharded(parameter, blank, inner)
            else:
                state[key] = _torch.with_inner_tensors(blank, inner)


def is_low_bit(optimizer: Optimizer) -> bool:
    module = sys.modules.get("torchao.optim.adam")
    return module is not None and isinstance(optimizer, module._AdamBase)


def keep_whole_blocks(optimizer: Optimizer) -> None:
    """Call it before a step."""
    if is_low_bit(optimizer) and "_new_buffer" not in vars(optimizer):
        owner = weakref.ref(optimizer)
        vars(optimizer)["_new_buffer"] = lambda parameter, signed: new_state(owner(), parameter, signed)
        _round_whole_tensors()


@functools.cache
def _round_whole_tensors() -> None:
    """Uncompiled, its stochastic rounding would draw for a shard. Dynamo sees no parallel tensor here."""
    module = vars(sys.modules["torchao.optim.adam"])
    to_bf16 = module["_fp32_to_bf16_sr"]

    def on_whole(x: Tensor) -> Tensor:
        if not isinstance(x, ParallelTensor):
            return to_bf16(x)
        with contextlib.nullcontext() if x.value.base.is_own else drawing_alike(x.value.base):
            return to_bf16(x.full_tensor())

    module["_fp32_to_bf16_sr"] = on_whole
