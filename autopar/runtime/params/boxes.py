"""A rank's shard of a tensor as rectangular boxes, which is how files are read and written."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from autopar.ir.layout import Shape, cuts, held, is_elsewhere, runs
from autopar.runtime.params.shards import Shards


class Box(NamedTuple):
    """A view of local data, and where it starts in the whole tensor."""

    offsets: Shape
    view: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.view.shape, strict=True))

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.view.shape)

    def write_item(self, key: str, shape: torch.Size) -> dcp.WriteItem:
        data = TensorWriteData(self.chunk, TensorProperties(self.view.dtype), shape)
        return dcp.WriteItem(MetadataIndex(key, self.offsets), WriteItemType.SHARD, tensor_data=data)


def boxes_of(shards: Shards) -> list[Box]:
    """A fused weight has a box for each of its blocks, and an empty shard has none."""
    shards.reduce()
    shape, mesh, coordinate, local = shards.shape, shards.mesh, shards.world.coordinate, shards.local.detach()
    if is_elsewhere(shards.layout, coordinate):
        return []
    indices = held(cuts(shards.layout, shape, mesh), shape, mesh, coordinate)
    return [
        Box(tuple(start for start, _, _ in runs), local[tuple(slice(at, at + size) for _, at, size in runs)])
        for runs in itertools.product(*map(runs, indices))
    ]
