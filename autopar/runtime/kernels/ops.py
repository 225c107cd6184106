"""Small operators that appear in graphs beside torch's own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError


def refuse_double_backward() -> None:
    """Call first in a backward that is not itself differentiable."""
    if torch.is_grad_enabled():
        raise AutoparError("A parallel model has no second derivatives: call backward without create_graph=True.")


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """A graph holds autocast's casts already. Entering even a disabled autocast costs as much as an operator."""
    enabled = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if enabled else contextlib.nullcontext()


class _WithValue(torch.autograd.Function):
    """A straight-through estimator: the value of one tensor, and the gradient to another."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return new.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def with_value(old: Tensor, new: Tensor) -> Tensor:
    """The value of `new`, with the gradient going to `old`."""
    return _WithValue.apply(old, new)


def new_leaf(x: Tensor, requires_grad: bool) -> Tensor:
    return x.detach().requires_grad_(requires_grad)


def check_indices(indices: Tensor, size: int, ignored: int | None, what: str) -> None:
    """Refuse indices outside `range(size)`. A rank with a shard of a table would take them for another rank's."""
    if indices.numel() == 0 or isinstance(indices, _torch.FakeTensor):
        return
    bad = (indices < 0) | (indices >= size)
    if ignored is not None:
        bad &= indices != ignored
    if indices.device.type != "cpu":
        _torch.assert_async(~bad.any(), f"{what} is out of range")
    elif bad.any():
        raise IndexError(f"{what} {int(indices[bad][0])} is out of range: there are {size}.")


class _Nothing(torch.autograd.Function):
    """Returns zeros, and gives its operands zero gradients."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[Any], device: torch.device, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.operands = [(x.shape, x.dtype, x.device) for x in operands]
        return tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = any(grad is not None for grad in grads)
        zeros = (torch.zeros(s, dtype=t, device=d) if used else None for s, t, d in ctx.operands)
        return None, None, *zeros


def nothing(
    results: Sequence[tuple[Sequence[int], torch.dtype]],
    device: torch.device,
    single: bool,
    unread: Any,
    *operands: Tensor,
) -> Any:
    """Stands in for an operator on a rank whose shard of it is empty, which many kernels reject.

    It has the operator's autograd edges, so that every rank's backward runs the same collectives. The operands
    that get no gradient are `unread`, and are passed so that every rank recomputes the same ones.
    """
    zeros = _Nothing.apply(results, device, *operands)
    return zeros[0] if single else zeros
