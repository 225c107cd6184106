"""How a tensor and its gradient are laid out on a mesh.

A layout has one placement per mesh axis:

    Split        each rank holds a shard; the gradient is sharded alike
    PARTIAL      the value is the sum over ranks; the gradient is replicated
    REPLICATED   every rank holds the value and does the same with it; the gradient is replicated
    VARYING      every rank holds the value and does different work with it; the gradient is partial
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch.distributed import tensor as dtensor

from autopar._torch import StridedShard

Shape = tuple[int, ...]
MAX_AXES, MAX_DEVICES = 5, 1 << 16  # of a mesh


class Split(NamedTuple):
    """Read dimension `dim` as `outer x n x inner`, and shard the `n` as `torch.chunk` does.

    Heads of 64 are `inner=64`, and a fused QKV is `outer=3`. Equal splits on two axes nest, the first outermost.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def __str__(self) -> str:
        blocks = f" in {self.outer} blocks" if self.outer > 1 else ""
        return f"S({self.dim}{blocks}{f' by {self.inner}' if self.inner > 1 else ''})"


REPLICATED, VARYING, PARTIAL = "R", "V", "P"
Placement = Split | str


class Owner(str):
    """How a parameter is stored along a pipeline's axis: one stage holds it, and the others hold no rows."""

    @staticmethod
    def of(stage: int) -> Owner:
        return Owner(f"stage {stage}")

    @property
    def stage(self) -> int:
        return int(self.removeprefix("stage "))


Layout = tuple[Placement, ...]


class Cut(NamedTuple):
    """A split in a form that compares equal when ranks hold the same indices. `axes` ends with its own axis."""

    dim: int
    outer: int
    inner: int
    axes: tuple[int, ...]


Cuts = tuple[Cut | str, ...]
Indices = range | np.ndarray


def replicated(mesh: Shape) -> Layout:
    return (REPLICATED,) * len(mesh)


def replaced(layout: Layout, axes: Collection[int], placement: Placement) -> Layout:
    return tuple(placement if axis in axes else old for axis, old in enumerate(layout))


def owner_of(layout: Layout) -> tuple[int, int] | None:
    """The pipeline's axis and the stage, if only one holds the tensor."""
    return next(((axis, p.stage) for axis, p in enumerate(layout) if isinstance(p, Owner)), None)


def without_owner(layout: Layout) -> Layout:
    return tuple(REPLICATED if isinstance(placement, Owner) else placement for placement in layout)


def is_elsewhere(layout: Layout, coordinate: Shape) -> bool:
    return (owner := owner_of(layout)) is not None and coordinate[owner[0]] != owner[1]


@functools.lru_cache(maxsize=1 << 14)
def gradient_layout(layout: Layout) -> Layout:
    swap: dict[Placement, Placement] = {PARTIAL: REPLICATED, VARYING: PARTIAL}
    return tuple(swap.get(placement, placement) for placement in layout)


def is_legal(layout: Layout, shape: Shape) -> bool:
    """Whether a rank's shard is a product of ranges: the splits of one dimension are equal or do not overlap."""
    splits = sorted({placement for placement in layout if isinstance(placement, Split)})
    return all(a.dim != b.dim or b.outer % (shape[a.dim] // a.inner) == 0 for a, b in itertools.pairwise(splits))


@functools.lru_cache(maxsize=1 << 16)
def cuts(layout: Layout, shape: Shape, mesh: Shape) -> Cuts:
    """The layout in canonical form, ignoring the gradient: for each axis a Cut, PARTIAL or REPLICATED."""
    result: list[Cut | str] = []
    for axis, placement in enumerate(layout):
        if mesh[axis] == 1 or placement == VARYING:
            result.append(REPLICATED)
        elif isinstance(placement, Split):
            dim, outer, inner = placement
            axes = tuple(a for a in range(axis + 1) if layout[a] == placement and mesh[a] > 1)
            even = shape[dim] // (outer * inner) % math.prod(mesh[a] for a in axes) == 0
            result.append(Cut(dim, outer, 1 if even else inner, axes))
        else:
            result.append(placement)
    return tuple(result)


def cut_range(cut: Cut, size: int, mesh: Shape, coordinate: Shape) -> range:
    """The indices that a rank holds within each of the cut's `outer` blocks."""
    units = range(size // (cut.outer * cut.inner))
    for axis in cut.axes:
        chunk = -(-len(units) // mesh[axis])
        units = units[chunk * coordinate[axis] : chunk * (coordinate[axis] + 1)]
    return range(units.start * cut.inner, units.stop * cut.inner)


def held(state: Cuts, shape: Shape, mesh: Shape, coordinate: Shape) -> list[Indices]:
    """The indices of the whole tensor that a rank holds, per dimension and in order."""
    result: list[Indices] = [range(size) for size in shape]
    for cut in state:
        if isinstance(cut, Cut):
            uncut = {axis for axis in cut.axes if not isinstance(state[axis], Cut)}
            place = tuple(None if axis in uncut else at * (axis in cut.axes) for axis, at in enumerate(coordinate))
            result[cut.dim] = intersect(result[cut.dim], _indices(cut, shape[cut.dim], mesh, place))
    return result


@functools.lru_cache(maxsize=1 << 12)
def _indices(cut: Cut, size: int, mesh: Shape, place: tuple[int | None, ...]) -> Indices:
    """An outer axis with no coordinate is whole in the midst of a reshard, so the shards of all its ranks count."""
    places = itertools.product(*(range(count) if at is None else [at] for count, at in zip(mesh, place, strict=True)))
    ranges = [cut_range(cut, size, mesh, each) for each in places]
    if len(ranges) == 1 and cut.outer == 1:
        return ranges[0]
    return np.add.outer(np.arange(0, size, size // cut.outer or 1), np.concatenate([*map(as_array, ranges)])).ravel()


def as_array(indices: Indices) -> np.ndarray:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def runs(indices: Indices) -> list[tuple[int, int, int]]:
    """Each run of consecutive indices: its first index, its position among them all, and its length."""
    if isinstance(indices, range):
        return [(indices.start, 0, len(indices))] if indices else []
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [(int(indices[a]), a, b - a) for a, b in itertools.pairwise(edges) if b > a]


def intersect(a: Indices, b: Indices) -> Indices:
    if isinstance(a, range) and isinstance(b, range):
        return range(max(a.start, b.start), min(a.stop, b.stop))
    if isinstance(b, range):
        return a[slice(*np.searchsorted(a, [b.start, max(b.start, b.stop)]))]
    return intersect(b, a) if isinstance(a, range) else np.intersect1d(a, b, assume_unique=True)


@functools.lru_cache(maxsize=1 << 16)
def local_shape(layout: Layout, shape: Shape, mesh: Shape, coordinate: Shape | None = None) -> Shape:
    """The shape of a rank's shard. The default is the first rank, whose shard is the largest."""
    result = list(shape)
    if coordinate and is_elsewhere(layout, coordinate):
        result[0] = 0
    innermost = {layout[axis]: cut for axis, cut in enumerate(cuts(layout, shape, mesh)) if isinstance(cut, Cut)}
    for cut in innermost.values():
        size = shape[cut.dim]
        if size:
            kept = len(cut_range(cut, size, mesh, coordinate or (0,) * len(mesh)))
            result[cut.dim] = result[cut.dim] * kept * cut.outer // size
    return tuple(result)


def is_storable(layout: Layout, shape: Shape, mesh: Shape) -> bool:
    """Whether DTensor placements can express this layout."""
    splits = [(axis, placement) for axis, placement in enumerate(layout) if isinstance(placement, Split)]
    for axis, split in splits:
        alone = sum(other.dim == split.dim for _, other in splits) == 1
        if split.inner > 1 or (split.outer > 1 and not (alone and shape[split.dim] % (split.outer * mesh[axis]) == 0)):
            return False
    return VARYING not in layout


def to_placements(layout: Layout) -> tuple[dtensor.Placement, ...]:
    def convert(placement: Placement) -> dtensor.Placement:
        if isinstance(placement, Owner):
            return dtensor.Shard(0)
        if not isinstance(placement, Split):
            return dtensor.Partial() if placement == PARTIAL else dtensor.Replicate()
        if placement.outer > 1:
            return StridedShard(placement.dim, split_factor=placement.outer)
        return dtensor.Shard(placement.dim)

    return tuple(map(convert, layout))


@functools.lru_cache(maxsize=1024)
def from_placements(placements: Sequence[dtensor.Placement], ndim: int) -> Layout | None:
    """The layout that DTensor placements express, or None where there is none, as for Partial("max")."""
    result: list[Placement] = []
    for placement in placements:
        if isinstance(placement, dtensor.Shard | StridedShard) and -ndim <= placement.dim < ndim:
            result.append(Split(placement.dim % ndim, getattr(placement, "split_factor", 1)))
        elif placement == dtensor.Partial():
            result.append(PARTIAL)
        elif placement == dtensor.Replicate():
            result.append(REPLICATED)
        else:
            return None
    return tuple(result)


def format_layout(layout: Layout) -> str:
    return " ".join(map(str, layout))


_PLACEMENT = re.compile(
    r"(?:S\((\d{1,2})(?: in ([1-9]\d{0,14}) blocks)?(?: by ([1-9]\d{0,14}))?\)|stage (\d{1,6})|([RVP]))(?: |$)"
)


def parse_layout(text: str) -> Layout | None:
    found = [*_PLACEMENT.finditer(text)]
    if "".join(each[0] for each in found) != text:
        return None
    return tuple(
        x[5] or (Owner.of(int(x[4])) if x[4] else Split(int(x[1]), int(x[2] or 1), int(x[3] or 1))) for x in found
    )
