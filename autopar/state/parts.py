"""A rank's shard of a tensor as rectangular boxes, which is how files are read and written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.ir.layout import Indices, Shape, cuts, held, is_elsewhere
from autopar.runtime.params.staged import layout_of


class Box(NamedTuple):
    """A view of local data, and where it starts in the whole tensor."""

    offsets: Shape
    view: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.view.shape, strict=True))


class Stored(NamedTuple):
    """A tensor in a file. `read` fills boxes, and reads no more than it must."""

    shape: Shape
    dtype: torch.dtype
    read: Callable[[Sequence[Box]], None]

    def whole(self) -> Tensor:
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read(boxes(result))
        return result


def copy_boxes(source: Tensor, targets: Sequence[Box]) -> None:
    for box in targets:
        box.view.copy_(source[box.slices])


def runs(indices: Indices) -> list[tuple[int, int, int]]:
    """Each run of consecutive indices: its first index, its position among them all, and its length."""
    if isinstance(indices, range):
        return [(indices.start, 0, len(indices))] if indices else []
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [(int(indices[a]), a, b - a) for a, b in itertools.pairwise(edges) if b > a]


def boxes(tensor: Tensor) -> list[Box]:
    """A fused weight has a box for each of its blocks, and an empty shard has none."""
    local = _torch.local_tensor(tensor).detach()
    if not isinstance(tensor, DTensor):
        return [Box((0,) * tensor.ndim, local)] if tensor.numel() else []
    shape, mesh, coordinate = tuple(tensor.shape), tuple(tensor.device_mesh.shape), tensor.device_mesh.get_coordinate()
    assert coordinate is not None
    if is_elsewhere(layout := layout_of(tensor), tuple(coordinate)):
        return []
    indices = held(cuts(layout, shape, mesh), shape, mesh, tuple(coordinate))
    return [
        Box(tuple(start for start, _, _ in runs), local[tuple(slice(at, at + size) for _, at, size in runs)])
        for runs in itertools.product(*map(runs, indices))
    ]
