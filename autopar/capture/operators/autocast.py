"""Autocast within a composite operator that the graph keeps whole.

Autocast has no policy for some of them, and casts only the operators inside. CUDA's does so for `cross_entropy`, whose
result is in fp32 only because it calls `nll_loss`. A graph runs without autocast, so the cast has to move outside:

    loss: f32 = cross_entropy(logits: bf16)   ->   loss: f32 = cross_entropy(logits.float())
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch import OpOverload, TorchDispatchMode, tree_map_only
from autopar.capture.arguments.structure import tensors_in

aten = torch.ops.aten
_RECURRENT = {aten.lstm: "LSTM", aten.gru: "GRU", aten.rnn_tanh: "RNN", aten.rnn_relu: "RNN"}


def _recurrent(name: str, x: Tensor) -> Tensor:
    return getattr(torch.nn, name)(1, 1, device="meta").to_empty(device=x.device)(x)[0]


# Fake tensors do not run these operators' own code, such as cuDNN's. So each is tried on one real element.
_TRIED: dict[object, Callable[[Tensor], Tensor]] = {
    **{op: functools.partial(_recurrent, name) for op, name in _RECURRENT.items()},
    aten.mvlgamma: lambda x: x.mvlgamma(1),
    aten.ldexp: lambda x: x.ldexp(x),
    aten.linalg_pinv: torch.linalg.pinv,
}


def is_tried(op: OpOverload) -> bool:
    return op.overloadpacket in _TRIED


def casts_its_result(op: OpOverload) -> bool:
    """Only its last product is in 16 bits."""
    return op.overloadpacket is aten.linalg_pinv


class _IntoParts(TorchDispatchMode):
    """Fake tensors would run a composite operator within another as one, and autocast would miss its parts."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        if not _torch.is_composite(op):
            return op(*args, **kwargs or {})
        with self:
            return _torch.run_composite(op, args, kwargs or {}, self._device_type)


def dtype_from_inner_casts(
    op: OpOverload, args: Sequence[object], kwargs: dict[str, object], device: torch.device
) -> torch.dtype | None:
    """The dtype of the result, if autocast changes it from within. It runs `op` on the given fake tensors."""
    floats = [x for x in tensors_in((args, kwargs)) if x.is_floating_point() and x.dtype != torch.float64]
    if not floats or op.is_view or _torch.has_autocast_policy(op, device.type):
        return None
    if is_tried(op):
        with _torch.real_tensors(), _torch.with_autocast(device.type), torch.no_grad():
            results = [_TRIED[op.overloadpacket](torch.ones(1, 1, 1, dtype=floats[0].dtype, device=device))]
    elif _torch.is_composite(op):
        with _IntoParts(device.type):
            results = tensors_in(op(*args, **kwargs))
    else:
        return None
    if not results or not results[0].is_floating_point():
        return None
    return results[0].dtype if op.overloadpacket in _RECURRENT or results[0].dtype != floats[0].dtype else None


def cast_floats(nest: object, dtype: torch.dtype) -> Any:
    """As autocast, it leaves fp64 alone."""
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x, nest)
