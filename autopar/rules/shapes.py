"""Operators that rearrange, cut and join tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.ir.layout import Shape
from autopar.ir.operators import Hole
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import ops

aten = torch.ops.aten
_LINEAR = ((0,),)


def _view(operand: Sequence[str], result: Sequence[str], **more: Any) -> Rule:
    return Rule(line([operand], [result]), linear=_LINEAR, kind="view", **more)


def _reshape_terms(old: Shape, new: Shape) -> list[list[str]]:
    """Cut the flat index wherever either shape does. Cuts that do not nest, as in 4 x 6 to 6 x 4, stay whole."""
    edges = [[math.prod(shape[:dim]) for dim in range(len(shape) + 1)] for shape in (old, new)]
    shared = sorted(set(edges[0]) & set(edges[1]))
    # The names go by order, and not by size, so that a sharding holds at other sizes too.
    names = {edge: f"f{number}" for number, edge in enumerate(sorted({*edges[0], *edges[1]}))}
    terms: list[list[str]] = [["_"] * len(old), ["_"] * len(new)]
    for low, high in itertools.pairwise(shared):
        points = sorted({edge for side in edges for edge in side if low <= edge <= high})
        nested = all(b % a == 0 for a, b in itertools.pairwise(points))
        firsts = [min(edge for edge in side if edge > low) // low for side in edges]
        for side, term in zip(edges, terms, strict=True):
            for dim, (start, stop) in enumerate(itertools.pairwise(side)):
                if nested and low <= start < stop <= high:
                    spans = itertools.pairwise(points)
                    term[dim] = "(" + " ".join(f"{names[a]}={b // a}" for a, b in spans if start <= a < stop) + ")"
                elif low == start < stop:
                    term[dim] = f"({names[low]}={math.gcd(*firsts)} _)"
    return terms


@register(aten.reshape.default)
def reshape(x: TensorType, shape: Sequence[int]) -> Rule | None:
    if x.numel == 0:
        return None
    old, new = _reshape_terms(x.shape, tuple(shape))
    return _view(old, new, local=lambda place, x: call(aten.reshape.default, x, list(place.result_shapes[0])))


@register(aten.permute.default)
def permute(x: TensorType, order: Sequence[int]) -> Rule:
    names = dims(x.ndim)
    return _view(names, [names[dim] for dim in order])


@register(aten.transpose.int, aten.t.default)
def transpose(x: TensorType, a: int = 0, b: int = -1) -> Rule:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(x, order)


@register(aten.expand.default)
def expand(x: TensorType, size: Sequence[int], *, implicit: bool = False) -> Rule:
    return _view(["..."], ["..."], local=lambda place, x: call(aten.expand.default, x, list(place.result_shapes[0])))


@register(aten.select.int)
def select(x: TensorType, dim: int, index: int) -> Rule:
    names = dims(x.ndim, [dim])
    return _view(names, [name for name in names if name != "_"])


@register(aten.unbind.int)
def unbind(x: TensorType, dim: int = 0) -> Rule:
    names = dims(x.ndim, [dim])
    return Rule(line([names], [[name for name in names if name != "_"]] * x.shape[dim]), linear=_LINEAR, kind="view")


def _in_blocks(x: TensorType, dim: int, block: int) -> list[str]:
    """The term for tensors like `x` whose dimension `dim` is a number of equal blocks, which are split alike."""
    names = dims(x.ndim)
    names[dim] = f"(_ c={block})" if block > 1 else "_"
    return names


@register(aten.slice.Tensor)
def slice_(x: TensorType, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Rule:
    kept = range(x.shape[dim])[start:end:step]
    block = len(kept) if step == 1 and math.gcd(x.shape[dim], kept.start, len(kept)) == len(kept) else 1

    def local(place: Place, x: Hole) -> KernelCall | None:
        if block <= 1:
            return None
        return call(aten.narrow.default, x, dim, kept.start // block * place.size("c"), place.size("c"))

    term = _in_blocks(x, dim, block)
    return _view(term, term, local=local, takes_empty=x.numel > 0)


@register(aten.split_with_sizes.default)
def split(x: TensorType, sizes: Sequence[int], dim: int = 0) -> Rule:
    term = _in_blocks(x, dim, sizes[0] if len(set(sizes)) == 1 else 1)
    return Rule(
        line([term], [term] * len(sizes)),
        linear=_LINEAR,
        kind="view",
        local=lambda place, x: call(aten.split_with_sizes.default, x, [s[dim] for s in place.result_shapes], dim),
    )


@register(aten.cat.default)
def cat(xs: Sequence[TensorType], dim: int = 0) -> Rule | None:
    if len({x.ndim for x in xs}) > 1 or not any(x.numel for x in xs):  # torch lets a flat empty tensor join any
        return None
    sizes = {x.shape[dim] for x in xs}
    term = _in_blocks(xs[0], dim, min(sizes) if len(sizes) == 1 else 1)
    return Rule(line([term] * len(xs), [term]), linear=(tuple(range(len(xs))),), takes_empty=True)


@register(aten.stack.default)
def stack(xs: Sequence[TensorType], dim: int = 0) -> Rule:
    result = dims(xs[0].ndim + 1, [dim])
    return Rule(line([[name for name in result if name != "_"]] * len(xs), [result]), linear=(tuple(range(len(xs))),))


@register(aten.slice_scatter.default)
def slice_scatter(x: TensorType, part: TensorType, dim: int = 0, *bounds: object) -> Rule:
    names = dims(x.ndim, [dim])
    return Rule(line([names, names], [names]), linear=((0, 1),))


@register(aten.select_scatter.default)
def select_scatter(x: TensorType, part: TensorType, dim: int, index: int) -> Rule:
    names = dims(x.ndim, [dim])
    return Rule(line([names, [name for name in names if name != "_"]], [names]), linear=((0, 1),))


@register(ops.write_into)
def write_into(x: TensorType, part: TensorType, view: str, *where: Any) -> Rule:
    return (slice_scatter if view == "slice" else select_scatter)(x, part, *where)


def along(x: TensorType, whole: Sequence[int], num_results: int = 1) -> str:
    """An operator that works along the dimensions in `whole`, and treats the others alike."""
    names = dims(x.ndim, whole)
    return line([names], [names] * num_results)


@register(aten.constant_pad_nd.default)
def pad(x: TensorType, widths: Sequence[int], value: float = 0) -> str:
    return along(x, [-1 - i // 2 for i, width in enumerate(widths) if width])


@register(aten.repeat.default)
def repeat(x: TensorType, counts: Sequence[int]) -> str:
    result = [name if count == 1 else f"(_ {name})" for name, count in zip(dims(len(counts)), counts, strict=True)]
    new = len(counts) - x.ndim
    kept = [name if size > 1 else "_" for name, size in zip(result[new:], x.shape, strict=True)]
    return line([dims(len(counts))[new:]], [["_"] * new + kept])


register(aten.flip.default)(lambda x, flipped: along(x, flipped))
register(aten.roll.default)(lambda x, shifts, rolled=(): along(x, rolled) if rolled else None)
register(aten.tril.default, aten.triu.default)("... _ _ -> ... _ _")
register(aten.rot90.default)(lambda x, turns=1, plane=(0, 1): along(x, plane))
register(aten.channel_shuffle.default)(lambda x, groups: along(x, [1]))
register(aten.view_as_real.default)(_view(["..."], ["...", "_"], local=lambda place, x: call(ops.as_real, x)))
register(aten.view_as_complex.default)(_view(["...", "_"], ["..."], local=lambda place, x: call(ops.as_complex, x)))


@register(aten.unfold.default)
def unfold(x: TensorType, dim: int, size: int, step: int) -> Rule:
    return _view(dims(x.ndim, [dim]), [*dims(x.ndim, [dim]), "_"])


@register(aten.as_strided.default)
def as_strided(x: TensorType, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Rule | None:
    """Only where each row of the result lies within that row of the operand, as the frames of a spectrogram do."""
    row = math.prod(x.shape[1:])
    extent = sum((count - 1) * step for count, step in zip(size[1:], stride[1:], strict=True))
    if offset or not (x.ndim and size) or (size[0], stride[0]) != (x.shape[0], row) or extent >= row:
        return None
    terms = (dims(count, range(1, count)) for count in (x.ndim, len(size)))
    return _view(*terms, local=lambda place, x: call(ops.strided_rows, x, size, stride))


@register(aten.unfold_backward.default)
def fold(x: TensorType, shape: Sequence[int], dim: int, size: int, step: int) -> Rule:
    def local(place: Place, x: Hole) -> KernelCall:
        return call(aten.unfold_backward.default, x, list(place.result_shapes[0]), dim, size, step)

    return Rule(line([[*dims(len(shape), [dim]), "_"]], [dims(len(shape), [dim])]), linear=_LINEAR, local=local)


def _diagonal_terms(ndim: int, first: int, second: int) -> tuple[list[str], list[str]]:
    """Of a tensor with matrices in two dimensions, and of their diagonals."""
    names = dims(ndim, [first, second])
    return names, [*(name for name in names if name != "_"), "_"]


@register(aten.diagonal.default)
def diagonal(x: TensorType, offset: int = 0, first: int = 0, second: int = 1) -> Rule:
    return _view(*_diagonal_terms(x.ndim, first, second))


@register(aten.diag_embed.default)
def diag_embed(x: TensorType, offset: int = 0, first: int = -2, second: int = -1) -> Rule:
    matrices, diagonals = _diagonal_terms(x.ndim + 1, first, second)
    return Rule(line([diagonals], [matrices]), linear=_LINEAR)


@register(aten.diagonal_scatter.default)
def diagonal_scatter(x: TensorType, part: TensorType, offset: int = 0, first: int = 0, second: int = 1) -> Rule:
    terms = _diagonal_terms(x.ndim, first, second)
    return Rule(line(terms, terms[:1]), linear=((0, 1),))
