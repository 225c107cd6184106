"""A matrix product on a q x q grid, in q steps, with one block of each operand in use and the next on its way.

Rank (i, j) holds `x[i, j]` (rows i, inputs j) and `w[i, j]` (inputs i, outputs j), and computes `y[i, j]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group, Pending
from autopar.runtime.kernels.derivatives import joined, reduce_scattered


def _blocks(group: Group, own: Tensor, dim: int, widths: Sequence[int]) -> Iterator[Tensor]:
    """Each rank's block in turn. Block t is `widths[t]` long in `dim`."""

    def start(root: int) -> tuple[list[int], Pending]:
        shape = [widths[root] if d == dim else size for d, size in enumerate(own.shape)]
        block = own.contiguous() if root == group.index else own.new_empty(shape)
        # A broadcast counts as a write even at its root, which `.data` hides from autograd.
        return shape, group.broadcast((block if group.network.traced else block.data).view(-1), root)

    coming = start(0)
    for root in range(1, group.size + 1):
        shape, pending = coming
        block = pending.wait().view(shape)
        if root < group.size:
            coming = start(root)
        yield block


class _Sums:
    """Reduces step t's product into rank t, while the next product is computed."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._in_flight: tuple[int, torch.Size, Pending] | None = None
        self._own: Tensor | None = None

    def add(self, root: int, product: Tensor) -> None:
        self.finish()
        self._in_flight = root, product.shape, self._group.reduce(product.view(-1), root)

    def finish(self) -> Tensor | None:
        if self._in_flight:
            (root, shape, pending), self._in_flight = self._in_flight, None
            total = pending.wait()
            self._own = total.view(shape) if root == self._group.index else self._own
        return self._own


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class _Summa(torch.autograd.Function):
    """Saves only the rank's own blocks, and broadcasts them again in backward."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, w: Tensor, bias: Tensor | None, *constants: Any) -> Tensor:
        inputs_dim, widths, rows, columns = constants
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, w if ctx.needs_input_grad[0] else None)
        ctx.shape, ctx.constants = x.shape, constants
        result = x.new_empty(*x.shape[:-1], w.shape[1 - inputs_dim])
        y = _matrix(result.zero_() if bias is None else result.copy_(bias))
        for a, b in zip(_blocks(columns, _matrix(x), 1, widths), _blocks(rows, w, inputs_dim, widths), strict=True):
            y.addmm_(a, b.t() if inputs_dim else b)
        return result

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        grad, gradients = _matrix(grad), _gradients_at_once if torch.is_grad_enabled() else _gradients_by_blocks
        x_grad, w_grad = gradients(grad, None if x is None else _matrix(x), w, *ctx.constants)
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        return None if x_grad is None else x_grad.reshape(ctx.shape), w_grad, bias_grad, None, None, None, None


def _gradients_by_blocks(
    grad: Tensor,
    x: Tensor | None,
    w: Tensor | None,
    inputs_dim: int,
    widths: Sequence[int],
    rows: Group,
    columns: Group,
) -> tuple[Tensor | None, Tensor | None]:
    """Those of `x` and `w`. Each is wanted if the other tensor is given."""
    x_grad = w_grad = None
    if w is not None:
        sums = _Sums(columns)
        for root, b in enumerate(_blocks(rows, w, inputs_dim, widths)):
            sums.add(root, grad @ (b if inputs_dim else b.t()))
        x_grad = sums.finish()
    if x is not None:
        sums = _Sums(rows)
        for root, a in enumerate(_blocks(columns, x, 1, widths)):
            sums.add(root, grad.t() @ a if inputs_dim else a.t() @ grad)
        w_grad = sums.finish()
    return x_grad, w_grad


def _gradients_at_once(
    grad: Tensor,
    x: Tensor | None,
    w: Tensor | None,
    inputs_dim: int,
    widths: Sequence[int],
    rows: Group,
    columns: Group,
) -> tuple[Tensor | None, Tensor | None]:
    """The same products on joined blocks, which autograd can differentiate again."""
    x_grad = w_grad = None
    if w is not None:
        b = joined(w, inputs_dim, widths, rows)
        x_grad = reduce_scattered(grad @ (b if inputs_dim else b.t()), 1, widths, columns)
    if x is not None:
        a = joined(x, 1, widths, columns)
        w_grad = reduce_scattered(grad.t() @ a if inputs_dim else a.t() @ grad, inputs_dim, widths, rows)
    return x_grad, w_grad


def _plain_summa(*args: Any) -> Tensor:
    x, w, bias, inputs_dim, widths, rows, columns = args
    w = joined(w, inputs_dim, widths, rows)
    return torch.nn.functional.linear(joined(x, -1, widths, columns), w if inputs_dim else w.t(), bias)


def summa(
    x: Tensor, w: Tensor, bias: Tensor | None, inputs_dim: int, widths: Sequence[int], rows: Group, columns: Group
) -> Tensor:
    """`x @ w + bias`, where `w` has its inputs in `inputs_dim`. `rows` varies i, and `columns` varies j."""
    return (_plain_summa if _torch.is_transforming() else _Summa.apply)(x, w, bias, inputs_dim, widths, rows, columns)
