"""What lets kernels and collectives be differentiated twice, in forward mode, and under `torch.func`.

A collective is a linear map, whose derivatives of any order are that map or its transpose. A fused kernel has a
reference kernel, made of differentiable operators, which takes its place in these cases.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group

Map = Callable[[Tensor], Tensor]


class _LinearMap(_torch.Function):
    """The form for autograd alone, which costs less to call."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, apply: Map, transpose: Map) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.maps = apply, transpose
        return apply(x).detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else linear_map(grad, *ctx.maps[::-1]), None, None


class _TransformableMap(torch.autograd.Function):
    """The form that `torch.func` and forward-mode AD take."""

    @staticmethod
    def forward(x: Tensor, apply: Map, transpose: Map) -> Tensor:
        return apply(x.detach()).clone()

    @staticmethod
    def setup_context(ctx: _torch.Context, inputs: Any, output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        ctx.maps = inputs[1:]

    backward = _LinearMap.backward

    @staticmethod
    def jvp(ctx: _torch.Context, tangent: Tensor, *_: None) -> Tensor:
        return linear_map(tangent, *ctx.maps)

    @staticmethod
    def vmap(info: object, dims: Any, x: Tensor, *maps: Map) -> tuple[Tensor, int]:
        return torch.stack([linear_map(each, *maps) for each in x.unbind(dims[0])]), 0


def linear_map(x: Tensor, apply: Map, transpose: Map) -> Tensor:
    """`apply(x)`. Both functions run outside autograd, and may communicate."""
    return (_TransformableMap if _torch.is_transforming() else _LinearMap).apply(x, apply, transpose)


def summed(x: Tensor, group: Group | None, used_alike: bool = False) -> Tensor:
    """The sum over ranks. Its gradient is summed too, unless it is `used_alike` on all of them."""
    if group is None:
        return x

    def all_reduce(x: Tensor) -> Tensor:
        return group.all_reduce(x.contiguous().view(-1)).wait().view(x.shape)

    return linear_map(x, all_reduce, Tensor.clone if used_alike else all_reduce)


def _gather_and_scatter(x: Tensor, widths: Sequence[int], group: Group) -> tuple[Map, Map]:
    """Along the first dimension of tensors that are otherwise like `x`. Each is the other's transpose."""
    rest = x.shape[1:]
    counts = [width * math.prod(rest) for width in widths]

    def all_gather(x: Tensor) -> Tensor:
        return group.all_gather(x.contiguous().view(-1), counts).wait().view(sum(widths), *rest)

    def reduce_scatter(x: Tensor) -> Tensor:
        return group.reduce_scatter(x.contiguous().view(-1), counts).wait().view(widths[group.index], *rest)

    return all_gather, reduce_scatter


def joined(x: Tensor, dim: int, widths: Sequence[int], group: Group) -> Tensor:
    """The ranks' tensors, which are so wide in `dim`, one after another. Each rank may use the result differently."""
    x = x.movedim(dim, 0)
    all_gather, reduce_scatter = _gather_and_scatter(x, widths, group)
    return linear_map(x, all_gather, reduce_scatter).movedim(0, dim)


def reduce_scattered(x: Tensor, dim: int, widths: Sequence[int], group: Group) -> Tensor:
    """This rank's part of the sum over ranks: the transpose of `joined`."""
    x = x.movedim(dim, 0)
    all_gather, reduce_scatter = _gather_and_scatter(x, widths, group)
    return linear_map(x, reduce_scatter, all_gather).movedim(0, dim)


def greatest(x: Tensor, dim: int, group: Group | None) -> Tensor:
    """A finite number, without a gradient, that no entry along `dim` exceeds on any rank."""
    x = x.detach()
    top = x.amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True) - torch.inf
    top = top if group is None else joined(top[None], 0, [1] * group.size, group).amax(0)
    return top.clamp(min=torch.finfo(x.dtype).min)


def differentiable_gradients(
    ctx: _torch.Context, plain: Callable[..., object], inputs: Sequence[Tensor | None], *grads: Tensor | None
) -> tuple[Tensor | None, ...]:
    """What a fused kernel's backward returns under create_graph=True. `inputs` are its first arguments."""
    # A view takes only the gradient that comes through this kernel, also if one input is computed from another.
    views = [x if x is None else x.view_as(x) for x in inputs]
    wanted = [at for at, x in enumerate(views) if x is not None and ctx.needs_input_grad[at]]
    pairs = zip(_torch.tree_leaves(plain(*views)), grads, strict=False)
    reached = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
    found: dict[int, Tensor | None] = {}
    if reached:
        results, upstream = zip(*reached, strict=True)
        sources: Any = [views[at] for at in wanted]
        found = dict(
            zip(wanted, torch.autograd.grad(results, sources, upstream, True, True, allow_unused=True), strict=True)
        )
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))
