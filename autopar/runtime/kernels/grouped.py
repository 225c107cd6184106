"""Grouped products: rows are sorted by expert, and each expert's stop at its entry of `ends`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.derivatives import differentiable_gradients

_Waiting = list[tuple[int, Callable[[], Tensor]]]  # a table's number, and what computes a term of its gradient


def _device_has_kernel(x: Tensor) -> bool:
    """For other GPUs and dtypes, torch would copy the ends to the host in every product, and loop there."""
    if not x.is_cuda or isinstance(x, _torch.FakeTensor):
        return True
    return x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _has_kernel(x: Tensor, weights: Tensor, ends: Tensor) -> bool:
    is_aligned = all(size * x.itemsize % 16 == 0 for size in weights.shape[1:])
    suits = is_aligned and x.dtype != torch.float64 and ends.device == x.device and _device_has_kernel(x)
    return suits and not _torch.is_transforming()


def _split_at(x: Tensor, ends: Tensor) -> Sequence[Tensor]:
    """Each expert's rows, and last those of none."""
    return x.split([stop - start for start, stop in itertools.pairwise([0, *ends.tolist(), len(x)])])


def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor, first_row: int | None = None) -> Tensor:
    """With `first_row`, `x` holds only some of the rows, from that one on. `ends` may be on the host."""
    if isinstance(x, _torch.FakeTensor):
        return x @ weights[0]
    if first_row is not None:
        ends = (ends - first_row).clamp_(0, len(x))
    if _has_kernel(x, weights, ends):
        dense = weights.is_contiguous() or weights.mT.is_contiguous()
        result = torch.nn.functional.grouped_mm(x.contiguous(), weights if dense else weights.contiguous(), offs=ends)
        if result.requires_grad:  # the kernel refuses a gradient that is a view with odd strides
            result.register_hook(lambda grad: grad if grad is None else grad.contiguous())
        return result
    *parts, rest = _split_at(x, ends)
    products = [part @ weight for part, weight in zip(parts, weights.unbind(0), strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weights.shape[2])])


def needs_ends_on_host(tables: Sequence[Tensor]) -> bool:
    """Whether a product with one of these will loop over the experts. Its rows have the table's dtype."""
    return any(
        x.is_cuda and x.ndim == 3 and not _has_kernel(x, x, x) for x in tables if not isinstance(x, _torch.FakeTensor)
    )


def own_experts(x: Tensor, weights: Tensor, ends: Tensor, first_row: int, first_expert: int) -> Tensor:
    """The matmuls of the experts from `first_expert` on, and zeros in the others' rows: a partial sum."""
    if isinstance(x, _torch.FakeTensor):
        return x @ weights[0]
    ends = torch.nn.functional.pad((ends - first_row).clamp_(0, len(x)), (1, 0))[first_expert:][: len(weights) + 1]
    on_host = ends.cpu()
    start, stop = on_host[[0, -1]].tolist()
    ends = ends if _has_kernel(x, weights, ends) else on_host
    product = grouped_mm(x[start:stop], weights, ends[1:], start) if stop > start else x[:0] @ weights[0]
    return torch.nn.functional.pad(product, (0, 0, start, len(x) - stop))


class _TableGradients(_torch.Function):
    """Its backward computes what the products have left waiting."""

    @staticmethod
    def forward(ctx: _torch.Context, waiting: _Waiting, *tables: Tensor) -> Tensor:
        ctx.waiting, ctx.count = waiting, len(tables)
        return torch.empty(0, device=tables[0].device)

    @staticmethod
    def backward(ctx: _torch.Context, link: Tensor) -> tuple[Tensor | None, ...]:
        grads: dict[int, Tensor] = {}
        while ctx.waiting:
            number, work = ctx.waiting.pop()
            grads[number] = work() + grads[number] if number in grads else work()
        return None, *map(grads.get, range(ctx.count))


class Deferral:
    """The products on these tables leave the tables' gradients to the place in backward where this was made."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.numbers = {id(x): number for number, x in enumerate(tables) if x.requires_grad}
        self.waiting: _Waiting = []
        self.link = _TableGradients.apply(self.waiting, *tables)


class ExpertGroups(NamedTuple):
    """Of rows that are sorted by expert."""

    experts: Tensor  # each row's
    ends: Tensor  # on the host if the products loop there, so that all of them share one sync
    deferral: Deferral | None = None


def own_product(x: Tensor, weights: Tensor, flipped: bool, groups: ExpertGroups) -> Tensor:
    """Each row times its expert's matrix. Without rows or experts, the gradients are still there, as zeros."""
    if groups.deferral and (number := groups.deferral.numbers.get(id(weights))) is not None:
        return _DeferringProduct.apply(
            x, groups.deferral.link, weights, number, flipped, groups.ends, groups.deferral.waiting
        )
    weights = weights.mT if flipped else weights
    return grouped_mm(x, weights, groups.ends) if x.shape[0] and weights.shape[0] else x @ weights.sum(0)


def own_entries(table: Tensor, groups: ExpertGroups) -> Tensor:
    return table.index_select(0, groups.experts)


def _table_gradient(a: Tensor, b: Tensor, table: Tensor, ends: Tensor) -> Tensor:
    """For each expert, its rows of `a`, transposed, times its rows of `b`."""
    if isinstance(a, _torch.FakeTensor) or not a.shape[0] or not table.shape[0]:
        return (a.T @ b).expand(table.shape).contiguous()
    if _has_kernel(a, table, ends):
        return torch.nn.functional.grouped_mm(a.T, b, offs=ends)
    pairs = zip(*(_split_at(each, ends)[:-1] for each in (a, b)), strict=True)
    return torch.stack([first.T @ second for first, second in pairs])


class _DeferringProduct(_torch.Function):
    """Its backward gives the rows' gradient alone."""

    @staticmethod
    def forward(
        ctx: _torch.Context, x: Tensor, link: Tensor, table: Tensor, number: int, flipped: bool, *more: Any
    ) -> Tensor:
        ctx.save_for_backward(x, table)
        ctx.constants = number, flipped, *more
        return own_product(x, table, flipped, ExpertGroups(more[0], more[0])).detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, table), (number, flipped, ends, waiting) = ctx.saved_tensors, ctx.constants
        groups, grad = ExpertGroups(ends, ends), grad.contiguous()
        if torch.is_grad_enabled():
            return differentiable_gradients(
                ctx, lambda x, _, w: own_product(x, w, flipped, groups), (x, None, table), grad
            )
        a, b = (grad, x.contiguous()) if flipped else (x.contiguous(), grad)
        waiting.append((number, functools.partial(_table_gradient, a, b, table, ends)))
        x_grad = own_product(grad, table, not flipped, groups) if ctx.needs_input_grad[0] else None
        return x_grad, torch.empty(0, device=grad.device), None, None, None, None, None
