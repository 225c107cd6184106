"""Lookups and losses on one rank's range of a vocabulary, which starts at `offset`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.derivatives import differentiable_gradients, greatest, summed
from autopar.runtime.kernels.ops import with_value
from autopar.runtime.kernels.statistics import gather_statistics, wide_dtype

# A CPU works through the logits in blocks that stay in its cache. A GPU's blocks only bound the scratch memory.
_BLOCK_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 26}


def _own(indices: Tensor, offset: int, size: int) -> tuple[Tensor, Tensor]:
    """Positions in the local range, and which indices belong to other ranks."""
    local = indices - offset
    foreign = (local < 0) | (local >= size)
    return local.masked_fill(foreign, 0), foreign


def embedding(table: Tensor, indices: Tensor, offset: int, padding_idx: int) -> Tensor:
    """The rows that this rank holds, and zeros for the others: a partial sum."""
    local, foreign = _own(indices, offset, len(table))
    padding = padding_idx - offset if offset <= padding_idx < offset + len(table) else -1
    return torch.embedding(table, local, padding).masked_fill(foreign.unsqueeze(-1), 0)


def sparse_embedding(table: Tensor, indices: Tensor, offset: int | None, padding_idx: int) -> Tensor:
    """`embedding`, with a sparse gradient. Without an `offset`, the rank has all rows."""
    if isinstance(table, _torch.FakeTensor):  # a dry run counts a dense gradient
        return torch.embedding(table, indices)
    if offset is None:
        return torch.embedding(table, indices, padding_idx, sparse=True)
    # A sparse optimizer updates every row that the gradient lists, even with zeros.
    local, foreign = _own(indices, offset, len(table))
    padding = padding_idx - offset if offset <= padding_idx < offset + len(table) else -1
    rows = torch.embedding(table, local[~foreign], padding, sparse=True)
    return rows.new_zeros(*indices.shape, table.shape[1]).index_put((~foreign,), rows)


class _TiedEmbedding(torch.autograd.Function):
    """The table passes through, so that its later readers' gradient arrives here."""

    @staticmethod
    def forward(
        ctx: _torch.Context, table: Tensor, indices: Tensor, offset: int, padding_idx: int
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        local, foreign = _own(indices, offset, len(table))
        ctx.save_for_backward(local.long(), foreign | (indices == padding_idx))
        ctx.shape = table.shape
        rows = torch.embedding(table, local) if len(table) else table.new_empty(*local.shape, table.shape[1])
        return rows.masked_fill_(foreign.unsqueeze(-1), 0), table.detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None, total: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None and not ctx.shape[0]:
            total = grad.sum().expand(ctx.shape)
        elif grad is not None:
            local, skipped = (x.reshape(-1) for x in ctx.saved_tensors)
            rows = grad.reshape(len(local), ctx.shape[1]).masked_fill(skipped.unsqueeze(1), 0)
            total = grad.new_zeros(ctx.shape) if total is None else total.clone() if torch.is_grad_enabled() else total
            # Each is the form that adds in a fixed order on its device, which keeps replicas equal.
            total.index_add_(0, local, rows) if grad.is_cpu else total.index_put_((local,), rows, accumulate=True)
        return total, None, None, None


def tied_embedding(table: Tensor, indices: Tensor, offset: int, padding_idx: int) -> tuple[Tensor, Tensor]:
    """`embedding`, and the table for its other readers. Backward adds its few rows into their gradient, in place."""
    if _torch.is_transforming():
        padded = table if len(table) else torch.nn.functional.pad(table, (0, 0, 0, 1))
        return embedding(padded, indices, offset, padding_idx), table
    return _TiedEmbedding.apply(table, indices, offset, padding_idx)


def pick(x: Tensor, indices: Tensor, ignore_index: int, offset: int = 0) -> Tensor:
    """`x[row, indices[row]]` where this rank holds it and it is not ignored, and zero elsewhere."""
    if x.shape[-1] == 0:
        return x.sum(-1)
    local, foreign = _own(indices.long(), offset, x.shape[-1])
    return x.gather(-1, local.unsqueeze(-1)).squeeze(-1).masked_fill(foreign | (indices == ignore_index), 0)


def label_weights(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """What each row counts for in a loss."""
    counted = target != ignore_index
    return counted.to(dtype) if weight is None else weight.to(dtype)[target.long() * counted] * counted


def _blocks(x: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Some rows at a time of `x` and of tensors that are as long."""
    if x.numel() and isinstance(x, _torch.FunctionalTensor):  # torch.compile makes its own loops
        return iter([(x, *columns)])
    size = max(1, _BLOCK_ELEMENTS.get(x.device.type, 1 << 26) // max(1, x.shape[1]))
    length = len(x) if not isinstance(x, _torch.FakeTensor) else 2 * size  # a dry run need not walk them all
    return zip(*(each[:length].split(size) for each in (x, *columns)), strict=True) if x.numel() else iter(())


def _exp_(x: Tensor) -> Tensor:
    """On a CPU, torch's `exp` goes through MKL, which on AMD cores takes over twice as long as these two passes."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu and type(x) is Tensor else x.exp_()


def row_losses(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    num_classes: int,
    offset: int = 0,
    group: Group | None = None,
    *,
    owned: bool = False,
) -> tuple[Tensor, Sequence[Tensor], Any]:
    """With label weight `a` and smoothing weights `b`, a row's loss is `(a + sum b) logsumexp(x) - a x[t] - b . x`.

    The other two results are for `logits_gradient`. Wide logits that are `owned` are overwritten by their
    exponentials, which it then need not take again.
    """
    dtype, width = wide_dtype(x), x.shape[1]
    ignored = target == ignore_index
    label_weight: float | Tensor = 1 - smoothing
    spread: float | Tensor = smoothing / num_classes
    total: float | Tensor = 1
    if weight is not None:
        weight = weight.to(dtype)
        label_weight = label_weight * weight[target.masked_fill(ignored, 0)]
        total = label_weight + spread * weight.sum()
        spread = spread * weight[offset : offset + width]

    least = torch.finfo(dtype).min  # the peak of a row whose classes on this rank are all masked
    peak = x.new_full(x.shape[:1], least, dtype=dtype)
    mass, linear = torch.zeros_like(peak), label_weight * pick(x, target, ignore_index, offset).to(dtype)
    for block, weighed in _blocks(x, linear) if smoothing else ():
        weighed += (block.to(dtype) * spread).sum(1)
    spent = owned and x.dtype == dtype
    for block, top, own_mass in _blocks(x, peak.unsqueeze(1), mass):
        torch.clamp(block.amax(1, keepdim=True).to(dtype), min=least, out=top)
        torch.sum(_exp_(torch.sub(block, top, out=block if spent else None)), 1, out=own_mass)
    own_peak = peak
    if group is not None:
        peaks, masses, linears = gather_statistics(group, peak, mass, linear)
        peak = peaks.amax(0)
        mass, linear = (masses * (peaks - peak).exp()).sum(0), linears.sum(0)

    losses = ((total * peak - linear) + total * mass.log()).masked_fill_(ignored, 0)
    constants = label_weight, spread if smoothing else None, total, offset, spent
    return losses, (target, ignored, own_peak, (own_peak - peak).exp_().div_(mass)), constants


def logits_gradient(grad: Tensor, x: Tensor, result: Tensor, saved: Sequence[Tensor], constants: Any) -> Tensor:
    """Writes into `result`, which may be `x`."""
    target, ignored, peak, share = saved
    label_weight, spread, total, offset, spent = constants
    grad = grad.masked_fill(ignored, 0)
    local, foreign = _own(target, offset, x.shape[1])
    at_label = (-grad * label_weight).masked_fill_(foreign, 0)
    columns = [column.unsqueeze(1) for column in (peak, grad * total * share, grad, local, at_label)]
    in_place = x.dtype == peak.dtype
    for logits, room, top, scale, upstream, label, label_grad in _blocks(x, result, *columns):
        if spent:
            block = torch.mul(logits, scale, out=room)
        else:
            block = _exp_(torch.sub(logits, top, out=room if in_place else None)).mul_(scale)
        if spread is not None:
            block -= upstream * spread
        block.scatter_add_(1, label, label_grad)
        if not in_place:
            room.copy_(block)
    return result


def plain_row_losses(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    num_classes: int,
    offset: int = 0,
    group: Group | None = None,
) -> Tensor:
    """The first result of `row_losses`, from differentiable operators."""
    x, ignored = x.to(wide_dtype(x)), target == ignore_index
    weight = x.new_ones(num_classes) if weight is None else weight.to(x.dtype)
    label_weight, spread = (1 - smoothing) * weight[target.masked_fill(ignored, 0)], smoothing / num_classes * weight
    linear = label_weight * pick(x, target, ignore_index, offset)
    if smoothing:
        linear = linear + x @ spread[offset : offset + x.shape[1]]
    peak = greatest(x, 1, group)
    mass, linear = summed(torch.stack([(x - peak).exp().sum(1), linear]), group, used_alike=True)
    return ((label_weight + spread.sum()) * (peak[:, 0] + mass.log()) - linear).masked_fill(ignored, 0)


class _CrossEntropy(_torch.Function):
    """Saves the logits and a few numbers a row, and no softmax.

    The gradient goes to `link`, which has the logits' history and none of their memory. So nothing but this function
    need hold that memory.
    """

    @staticmethod
    def forward(ctx: _torch.Context, link: Tensor, x: Tensor, *rest: Any) -> Tensor:
        losses, saved, ctx.constants = row_losses(x, *rest)
        ctx.save_for_backward(x.detach(), *saved)
        ctx.link, ctx.rest = link if type(link) is Tensor else None, rest
        return losses

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiable_gradients(
                ctx, lambda x: plain_row_losses(x, *ctx.rest), [with_value(ctx.link, x)], grad
            )
        # The gradient takes the logits' place, unless the caller has kept them.
        reusable = type(x) is not _torch.FunctionalTensor and x.is_contiguous() and _torch.is_last_use(x)
        result = x if reusable else torch.empty_like(x, memory_format=torch.contiguous_format)
        return logits_gradient(grad, x, result, saved, ctx.constants), *[None] * 8


class _Link(_torch.Function):
    """Passes a gradient on unchanged. Its value is one zero, repeated."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> Tensor:
        return grad


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    num_classes: int,
    offset: int = 0,
    group: Group | None = None,
) -> Tensor:
    """Each row's loss, in fp32 or wider, with the classes last. Ranks exchange three numbers a row, forward only."""
    rows = logits.reshape(target.numel(), logits.shape[-1])
    arguments = target.reshape(-1).long(), weight, ignore_index, smoothing, num_classes, offset, group
    if _torch.is_transforming():
        return plain_row_losses(rows, *arguments).view(target.shape)
    # A dry run and a compiled region take no second derivatives.
    link = _Link.apply(rows) if type(rows) is Tensor else rows
    return _CrossEntropy.apply(link, rows.detach(), *arguments).view(target.shape)
