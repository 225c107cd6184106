"""Runs a stretch of operators on one tile of tokens after another. Backward computes each tile again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.derivatives import differentiable_gradients

SHAPED = (torch.ops.aten.reshape.default, torch.ops.aten.expand.default)  # their second argument is the result's shape


class Tiling(NamedTuple):
    body: Callable[..., Sequence[Tensor]]
    input_dims: Sequence[int | None]  # the tokens' dimension in each, if it has one
    output_dims: Sequence[int]
    length: int

    def num_tokens(self, inputs: Sequence[Tensor]) -> int:
        return next(x.shape[dim] for x, dim in zip(inputs, self.input_dims, strict=True) if dim is not None)


def _tile(x: Tensor, dim: int | None, start: int, length: int) -> Tensor:
    return x if dim is None else x.narrow(dim, start, min(length, x.shape[dim] - start))


def _whole_like(tile: Tensor, dim: int, size: int) -> Tensor:
    """With its order of dimensions, such as heads that have been transposed in front of the tokens."""
    shape = *tile.shape[:dim], size, *tile.shape[dim + 1 :]
    return torch.empty_permuted(shape, tile.dim_order(), dtype=tile.dtype, device=tile.device)


def _starts(tiling: Tiling, inputs: Sequence[Tensor]) -> range:
    """In a dry run all tiles take the same memory, so two show it."""
    size = tiling.num_tokens(inputs)
    return range(0, min(size, 2 * tiling.length) if isinstance(inputs[0], _torch.FakeTensor) else size, tiling.length)


class _InTiles(_torch.Function):
    @staticmethod
    def forward(ctx: _torch.Context, tiling: Tiling, flows: Sequence[bool], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.tiling, outputs = tiling, list[Tensor]()
        for start in _starts(tiling, inputs):
            tile = functools.partial(_tile, start=start, length=tiling.length)
            parts = [*zip(tiling.body(*map(tile, inputs, tiling.input_dims)), tiling.output_dims, strict=True)]
            outputs = outputs or [_whole_like(part, dim, tiling.num_tokens(inputs)) for part, dim in parts]
            for output, (part, dim) in zip(outputs, parts, strict=True):
                tile(output, dim).copy_(part)
        ctx.mark_non_differentiable(*(x for x, has_gradient in zip(outputs, flows, strict=True) if not has_gradient))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tiling, inputs, wanted = ctx.tiling, ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, lambda _, __, *xs: tiling.body(*xs), (None, None, *inputs), *grads)
        totals: dict[int, Tensor] = {}
        for start in _starts(tiling, inputs):
            tile = functools.partial(_tile, start=start, length=tiling.length)
            for at, grad in _tile_gradients(tiling, tile, inputs, wanted, grads).items():
                if (dim := tiling.input_dims[at]) is not None:
                    totals[at] = totals[at] if at in totals else torch.empty_like(inputs[at], dtype=grad.dtype)
                    tile(totals[at], dim).copy_(grad)
                elif at in totals:
                    totals[at] += grad
                else:  # many terms would lose too much in 16 bits
                    totals[at] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        return None, None, *(totals.pop(at).to(x.dtype) if at in totals else None for at, x in enumerate(inputs))


def _tile_gradients(
    tiling: Tiling, tile: Callable[..., Tensor], inputs: Sequence[Tensor], wanted: Sequence[bool], grads: Sequence[Any]
) -> dict[int, Tensor]:
    """By the inputs' positions."""
    tiles = map(tile, inputs, tiling.input_dims)
    leaves = [x.detach().requires_grad_(is_wanted) for x, is_wanted in zip(tiles, wanted, strict=True)]
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        ends = zip(tiling.body(*leaves), grads, tiling.output_dims, strict=True)
        reached = [(x, tile(grad, dim)) for x, grad, dim in ends if grad is not None and x.requires_grad]
    if not reached:
        return {}
    outputs, upstream = zip(*reached, strict=True)
    sources = {at: x for at, x in enumerate(leaves) if x.requires_grad}
    found = torch.autograd.grad(outputs, [*sources.values()], upstream, allow_unused=True)
    return {at: grad for at, grad in zip(sources, found, strict=True) if grad is not None}


def in_tiles(tiling: Tiling, flows: Sequence[bool], *inputs: Tensor) -> Sequence[Tensor]:
    """`flows` says which outputs have gradients."""
    if _torch.is_transforming() or not tiling.num_tokens(inputs):
        return tiling.body(*inputs)
    return _InTiles.apply(tiling, flows, *inputs)
