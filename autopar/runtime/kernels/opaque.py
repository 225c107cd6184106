"""Operators of the user's or of a library's that are never run on fake tensors, since their kernels may need data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.idle import Types

# For some custom functions: one that takes their arguments, and returns empty tensors like their results.
EMPTY_RESULTS: dict[type, Callable[..., object]] = {}


class _Pretend(_torch.Function):
    """Its results and gradients are empty tensors."""

    @staticmethod
    def forward(ctx: _torch.Context, results: Types, device: torch.device, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        return tuple(torch.empty(shape, dtype=dtype, device=device) for shape, dtype in results)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(torch.empty_like(x) if is_needed else None for x, is_needed in pairs)


def pretend(results: Types, device: torch.device, single: bool, *operands: Tensor) -> Any:
    """Stands for such an operator in a dry run. It is taken to save its operands."""
    made = _Pretend.apply(results, device, *operands)
    return made[0] if single else made
