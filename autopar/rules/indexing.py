"""Operators that read or write at positions given by another tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from autopar.ir.graph import TensorType, is_differentiable
from autopar.ir.operators import Hole
from autopar.rules.needed_rows import NEEDED_ROWS
from autopar.rules.registry import Batched, register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import ops

aten = torch.ops.aten


def _matching(dim: int, *xs: TensorType) -> list[str]:
    """These operators do not broadcast: a dimension passes through only where all operands have it in full."""
    return dims(xs[0].ndim, [dim, *(d for d in range(xs[0].ndim) if len({x.shape[d] for x in xs}) > 1)])


@register(aten.gather.default)
def gather(x: TensorType, dim: int, index: TensorType, **options: object) -> str | None:
    if x.ndim == 0 or x.ndim != index.ndim:
        return None
    source = _matching(dim, x, index)
    result = source.copy()
    result[dim] = "i"
    return line([source, result], [result])


@register(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    x: TensorType, dim: int, index: TensorType, source: object, *reduction: str, **options: object
) -> str | None:
    xs = [x, index, source] if isinstance(source, TensorType) else [x, index]
    if x.ndim == 0 or any(other.ndim != x.ndim for other in xs):
        return None
    names = _matching(dim, *xs)
    return line([names] * len(xs), [names])


def _adding(x: TensorType, names: Sequence[str], others: Sequence[Sequence[str]]) -> str:
    """Entries `e` are added into `x`. A rank may add its own, which leaves a partial sum."""
    if not is_differentiable(x.dtype):
        return line([names, *([name.replace("e", "_") for name in term] for term in others)], [names])
    return "+" + line([names, *others], [names])


@register(aten.scatter_add.default)
def scatter_add(x: TensorType, dim: int, index: TensorType, source: TensorType) -> str | None:
    if not x.ndim or {index.ndim, source.ndim} != {x.ndim} or index.shape[dim] != source.shape[dim]:
        return scatter(x, dim, index, source)
    names = _matching(dim, x, index, source)
    return _adding(x, names, [_with(names, dim, "e")] * 2)


def _with(names: Sequence[str], dim: int, name: str) -> list[str]:
    return [name if at == dim % len(names) else other for at, other in enumerate(names)]


@register(aten.index_add.default)
def index_add(x: TensorType, dim: int, index: TensorType, source: TensorType, **scale: object) -> Rule | None:
    if not x.ndim == source.ndim >= index.ndim == 1:
        return None
    names = dims(x.ndim, [dim])
    return Rule(_adding(x, names, [["e"], _with(names, dim, "e")]), algorithms=(NEEDED_ROWS,))


@register(aten.index_copy.default, aten.index_reduce.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_write(x: TensorType, dim: int, index: TensorType, source: object, *reduction: str, **options: object) -> str:
    names = dims(x.ndim, [dim])
    return line([names, ["_"] * index.ndim, names if getattr(source, "ndim", 0) else []], [names])


@register(aten.index_select.default)
def index_select(x: TensorType, dim: int, index: TensorType) -> Rule | None:
    if x.ndim == 0 or index.ndim == 0:
        return None
    source = dims(x.ndim, [dim])
    return Rule(line([source, ["e"]], [_with(source, dim, "e")]), algorithms=(NEEDED_ROWS,))


@register(aten.index.Tensor)
def index(x: TensorType, indices: Sequence[TensorType | None]) -> str | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    source = dims(x.ndim, list(given))
    kept = [name for name in source if name != "_"]
    # The indexed dimensions give way to the indices' shape, which moves to the front unless they are adjacent.
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    return line([source, *[["..."]] * len(given)], [[*kept[:at], "...", *kept[at:]]])


@register(aten.index_put.default)
def index_put(
    x: TensorType, indices: Sequence[TensorType | None], values: TensorType, accumulate: bool = False
) -> str | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        (first, mask), *others = given.items()
        if others or values.numel != 1:
            return None
        return line([names := dims(x.ndim), names[first : first + mask.ndim], ["_"] * values.ndim], [names])
    names, count = dims(x.ndim, list(given)), max(index.ndim for index in given.values())
    entries = [f"e{dim}" if accumulate and is_differentiable(x.dtype) else "_" for dim in range(count)]
    kept, at = [name for name in names if name != "_"], min(given) if max(given) - min(given) == len(given) - 1 else 0
    written = [*["_"] * values.ndim, *kept[:at], *entries, *kept[at:]]
    terms = [entries[count - index.ndim :] for index in given.values()]
    return "+" + line([names, *terms, written[len(written) - values.ndim :]], [names])


register(aten.searchsorted.Tensor)(Batched(lambda ordered, x, **options: [1, int(ordered.ndim > 1), 1]))
register(aten.grid_sampler_2d.default, aten.cudnn_grid_sampler.default)("n c _ _, n y x _ -> n c y x")
register(aten.grid_sampler_3d.default)("n c _ _ _, n z y x _ -> n c z y x")


@register(aten.affine_grid_generator.default)
def affine_grid(theta: TensorType, size: Sequence[int], align_corners: bool) -> Rule:
    def local(place: Place, theta: Hole) -> KernelCall:
        return call(aten.affine_grid_generator.default, theta, [place.size("n"), *size[1:]], align_corners)

    return Rule(f"n _ _ -> n{' _' * (len(size) - 1)}", local=local)


register(aten.take.default)(lambda x, index: f"{' _' * x.ndim}, ... -> ...")


@register(aten.masked_scatter.default)
def masked_scatter(x: TensorType, mask: TensorType, source: TensorType) -> Rule | None:
    """A rank counts in the whole mask how much of the source the rows before its own take."""
    if not x.ndim or torch.broadcast_shapes(x.shape, mask.shape) != x.shape:
        return None

    def local(place: Place, *operands: object) -> KernelCall | None:
        return call(ops.masked_scatter_rows, *operands, place.offset("d0")) if place.is_split("d0") else None

    rows = dims(x.ndim, range(1, x.ndim))
    return Rule(line([rows, ["_"] * mask.ndim, ["_"] * source.ndim], [rows]), local=local, ranged=("d0",))
