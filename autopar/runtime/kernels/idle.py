"""Stands in for an operator on a rank whose share of it is empty, which many kernels reject.

The stand-in has the operator's autograd edges, so that every rank's backward pass runs the same collectives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.derivatives import differentiable_gradients, linear_map

Types = Sequence[tuple[Sequence[int], torch.dtype]]


@dataclass(frozen=True, repr=False)
class Rehearsal:
    """The first rank's call, and the types of its operands.

    Which operands a derivative depends on differs from one operator to the next. So for derivatives of higher order,
    an idle rank runs that call on zeros, only to get the same edges.
    """

    call: Callable[..., Any]
    operands: Types

    def __repr__(self) -> str:
        return "Rehearsal"

    def run(self, results: Types, device: torch.device, operands: Sequence[Tensor | None]) -> list[Tensor]:
        zeros = [_zeros(x, *kind, device) for x, kind in zip(operands, self.operands, strict=True)]
        made = _torch.tree_leaves(self.call(None, "", *map(_invertible, zeros)))
        return [_zeros(x, *kind, device) for x, kind in zip(made, results, strict=True)]


def _invertible(zeros: Tensor) -> Tensor:
    """Square matrices become the identity, since a solver refuses singular ones."""
    is_square = zeros.ndim > 1 and zeros.shape[-1] == zeros.shape[-2]
    if not (is_square and (zeros.is_floating_point() or zeros.is_complex())):
        return zeros
    return zeros + torch.eye(zeros.shape[-1], dtype=zeros.dtype, device=zeros.device)


def _zeros(source: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that autograd takes to depend on `source`."""
    if source is None or not (source.is_floating_point() or source.is_complex()):
        return torch.zeros(shape, dtype=dtype, device=device)
    back = source.shape
    return linear_map(source, lambda x: x.new_zeros(shape), lambda x: x.new_zeros(back))


class _Nothing(torch.autograd.Function):
    """Returns zeros. It takes one zero for each operand that gets a gradient, so that it keeps no memory alive."""

    @staticmethod
    def forward(ctx: _torch.Context, *args: Any) -> tuple[Tensor, ...]:
        *links, rehearsal, results, device = args
        ctx.set_materialize_grads(False)
        ctx.links, ctx.constants = links, (rehearsal, results, device)
        return tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in results)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        rehearsal, results, device = ctx.constants
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, lambda *xs: rehearsal.run(results, device, xs), ctx.links, *grads)
        used = any(grad is not None for grad in grads)
        return *(torch.zeros_like(x) if used and x is not None else None for x in ctx.links), None, None, None


def nothing(
    results: Types, device: torch.device, single: bool, flows: Sequence[bool], rehearsal: Rehearsal, *operands: Tensor
) -> Any:
    """All operands are passed, also those to which no gradient `flows`, so that every rank recomputes the same ones."""
    if _torch.is_transforming():
        zeros: Sequence[Tensor] = rehearsal.run(results, device, operands)
    else:
        links = [_zeros(x, (), x.dtype, device) if flow else None for x, flow in zip(operands, flows, strict=True)]
        zeros = _Nothing.apply(*links, rehearsal, results, device)
    return zeros[0] if single else zeros
