"""Linear layers that run in chunks, so that one chunk's collective overlaps another's product.

Where rows are split, each rank's are a chunk.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.derivatives import differentiable_gradients, joined, summed

NUM_CHUNKS = 4  # for an all-reduce, which splits no rows by itself
Weights = Sequence[Tensor | None]  # each linear's weight, with its output features first, and its bias


class RowSplit(NamedTuple):
    """The dimension that the ranks split, and how many of its entries each has."""

    dim: int
    widths: Sequence[int]

    def of(self, x: Tensor, rank: int) -> Tensor:
        return x.narrow(self.dim, sum(self.widths[:rank]), self.widths[rank])

    def shape(self, x: Tensor, width: int, features: int) -> tuple[int, ...]:
        return *x.shape[: self.dim], width, *x.shape[self.dim + 1 : -1], features


def _arriving(x: Tensor, rows: RowSplit, group: Group) -> Iterator[tuple[int, Tensor]]:
    """Starts an all-gather. Gives each rank and its chunk as they arrive, this rank's own first."""
    senders, x = [(group.index - distance) % group.size for distance in range(group.size)], x.contiguous()
    shapes = [rows.shape(x, rows.widths[sender], x.shape[-1]) for sender in senders]
    pendings = [group.shift(x.view(-1), math.prod(shapes[by]), by, "all_gather") for by in range(1, group.size)]
    others = (each.wait().view(shape) for each, shape in zip(pendings, shapes[1:], strict=True))
    return zip(senders, itertools.chain([x], others), strict=True)


def _scattered(term: Callable[[int], Tensor], rows: RowSplit, group: Group) -> Callable[[], Tensor]:
    """A reduce-scatter, which sends the `term` for each rank as soon as it is made. The result waits for the sum."""
    pendings = []
    for by in range(1, group.size):
        x = term((group.index + by) % group.size).contiguous()
        count = math.prod(rows.shape(x, rows.widths[group.index], x.shape[-1]))
        pendings.append(group.shift(x.view(-1), count, by, "reduce_scatter"))
    own = term(group.index)

    def wait() -> Tensor:
        total = own.to(torch.promote_types(own.dtype, torch.float32))
        for each in pendings:
            total += each.wait().view(own.shape)
        return total.to(own.dtype)

    return wait


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _add_product(total: Tensor | None, grad: Tensor, x: Tensor) -> Tensor:
    a, b = _matrix(grad).T, _matrix(x)
    return a @ b if total is None else torch.addmm(total, a, b, out=total)


def _plain_gathering(x: Tensor, weights: Weights, rows: RowSplit, group: Group) -> list[Tensor]:
    x = joined(x, rows.dim, rows.widths, group)
    return [linear(x, w, bias) for w, bias in zip(weights[::2], weights[1::2], strict=True)]  # type: ignore[arg-type]


class _Gathering(_torch.Function):
    """Saves the rank's own rows, and gathers the others again for the weights' gradients."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        *weights, rows, group = others
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *weights)
        ctx.constants = rows, group
        results = [x.new_empty(rows.shape(x, sum(rows.widths), len(w))) for w in weights[::2]]
        for rank, chunk in _arriving(x, rows, group):
            for result, w, bias in zip(results, weights[::2], weights[1::2], strict=True):
                rows.of(result, rank).copy_(linear(chunk, w, bias))
        return tuple(results)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *weights), (rows, group), wanted = ctx.saved_tensors, ctx.constants, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return differentiable_gradients(
                ctx, lambda x, *ws: _plain_gathering(x, ws, rows, group), (x, *weights), *grads
            )
        reached = {2 * number + 1: grad for number, grad in enumerate(grads) if grad is not None}
        trained, found = [at for at in reached if wanted[at]], dict[int, Tensor]()
        chunks = _arriving(x, rows, group) if trained else ()

        def term(rank: int) -> Tensor:
            first, *others = (rows.of(grad, rank) @ weights[at - 1] for at, grad in reached.items())
            return sum(others, first)

        wait = _scattered(term, rows, group) if wanted[0] and reached else None
        for rank, chunk in chunks:
            found |= {at: _add_product(found.get(at), rows.of(reached[at], rank), chunk) for at in trained}
        found |= {at + 1: _matrix(grad).sum(0) for at, grad in reached.items() if wanted[at + 1]}
        return wait and wait(), *map(found.get, range(1, len(wanted)))


def gathering_linears(x: Tensor, weights: Weights, rows: RowSplit, group: Group) -> Sequence[Tensor]:
    """Linears that share an input, of which this rank has some rows. The results have all rows."""
    if _torch.is_transforming():
        return _plain_gathering(x, weights, rows, group)
    return _Gathering.apply(x, *weights, rows, group)


def gathering_linear(x: Tensor, w: Tensor, bias: Tensor | None, flipped: bool, rows: RowSplit, group: Group) -> Tensor:
    return gathering_linears(x, [w.T if flipped else w, bias], rows, group)[0]


def _plain_reducing(x: Tensor, w: Tensor, bias: Tensor | None, rows: RowSplit | None, group: Group) -> Tensor:
    if rows is None:
        return summed(linear(x, w, bias), group, used_alike=True)
    return rows.of(summed(linear(x, w, bias), group), group.index)


class _Reducing(_torch.Function):
    """A linear whose input features are split. It all-reduces its result, or with `rows` reduce-scatters it."""

    @staticmethod
    def forward(
        ctx: _torch.Context, x: Tensor, w: Tensor, bias: Tensor | None, rows: RowSplit | None, group: Group
    ) -> Tensor:
        ctx.save_for_backward(x, w, bias)
        ctx.constants = rows, group
        if rows:
            return _scattered(lambda rank: linear(rows.of(x, rank), w, bias), rows, group)().detach()
        result, pendings = x.new_empty(*x.shape[:-1], len(w)), []
        for chunk, place in zip(*(_matrix(each).tensor_split(NUM_CHUNKS) for each in (x, result)), strict=True):
            pendings.append((place, group.all_reduce(linear(chunk, w, bias).view(-1), owned=True)))
        for place, each in pendings:
            place.copy_(each.wait().view(place.shape))
        return result

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, bias), (rows, group), wanted = ctx.saved_tensors, ctx.constants, ctx.needs_input_grad
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, lambda *xs: _plain_reducing(*xs, rows, group), (x, w, bias), grad)  # type: ignore[call-arg]
        x_grad, w_grad, bias_grad = None, None, None
        if wanted[0]:
            x_grad = torch.empty_like(x) if rows else grad @ w
        for rank, chunk in _arriving(grad, rows, group) if rows else [(0, grad)]:
            if wanted[0] and rows:
                rows.of(x_grad, rank).copy_(chunk @ w)
            if wanted[1]:
                w_grad = _add_product(w_grad, chunk, rows.of(x, rank) if rows else x)
            if wanted[2]:
                bias_grad = _matrix(chunk).sum(0) + (0 if bias_grad is None else bias_grad)
        return x_grad, w_grad, bias_grad, None, None


def reducing_linear(
    x: Tensor, w: Tensor, bias: Tensor | None, flipped: bool, rows: RowSplit | None, group: Group
) -> Tensor:
    run = _plain_reducing if _torch.is_transforming() else _Reducing.apply
    return run(x, w.T if flipped else w, bias, rows, group)
