"""Autocast within a composite operator that the graph keeps whole.

Autocast has no policy for some of them, and casts only the operators inside. CUDA's does so for `cross_entropy`, whose
result is in fp32 only because it calls `nll_loss`. A graph runs without autocast, so the cast has to move outside:

    loss: f32 = cross_entropy(logits: bf16)   ->   loss: f32 = cross_entropy(logits.float())
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch import OpOverload, TorchDispatchMode, tree_map_only
from autopar.capture.structure import tensors_in

aten = torch.ops.aten
_RECURRENT = {aten.lstm: "LSTM", aten.gru: "GRU", aten.rnn_tanh: "RNN", aten.rnn_relu: "RNN"}


class _IntoParts(TorchDispatchMode):
    """Fake tensors would run a composite operator within another as one, and autocast would miss its parts."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _torch.is_composite(op):
            return op(*args, **kwargs or {})
        with self:
            return _torch.run_composite(op, args, kwargs or {}, self._device_type)


def dtype_from_inner_casts(
    op: OpOverload, args: Any, kwargs: dict[str, Any], device: torch.device
) -> torch.dtype | None:
    """The dtype of the result, if autocast changes it from within. It runs `op` on the given fake tensors."""
    floats = [x for x in tensors_in((args, kwargs)) if x.is_floating_point() and x.dtype != torch.float64]
    if not floats or op.is_view or not _torch.is_composite(op) or _torch.has_autocast_policy(op, device.type):
        return None
    if op.overloadpacket in _RECURRENT:
        return _recurrent_dtype(_RECURRENT[op.overloadpacket], floats[0].dtype, device)
    with _IntoParts(device.type):
        results = tensors_in(op(*args, **kwargs))
    dtype = results[0].dtype if results else None
    return dtype if dtype and dtype.is_floating_point and dtype != floats[0].dtype else None


def _recurrent_dtype(layer: str, given: torch.dtype, device: torch.device) -> torch.dtype:
    """It depends on the backend, and cuDNN's cannot run on fake tensors. So a tiny layer runs on real ones."""
    with _torch.real_tensors(), _torch.with_autocast(device.type), torch.no_grad():
        tiny = getattr(torch.nn, layer)(1, 1, device="meta").to_empty(device=device)
        return tiny(torch.zeros(1, 1, 1, dtype=given, device=device))[0].dtype


def cast_floats(nest: Any, dtype: torch.dtype) -> Any:
    """As autocast, it leaves fp64 alone."""
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x, nest)
