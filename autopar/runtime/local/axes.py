"""Tells a mesh's data-parallel axes from those that split the model.

The ranks that differ only along the latter are a group. A parameter's slice is what a rank of a group computes with:
the whole tensor if no axis splits the model. The data-parallel axes may shard that slice further.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from autopar.ir.layout import PARTIAL, REPLICATED, Layout, Shape, local_shape, replaced, replicated
from autopar.runtime.comm.transfer import Transfer
from autopar.runtime.comm.world import World
from autopar.runtime.params.shards import Shards


class Axes:
    """For one mesh, and one rank of it."""

    def __init__(self, world: World, model: tuple[int, ...]) -> None:
        self.model = model
        self.data = tuple(axis for axis in range(len(world.mesh)) if axis not in model)
        self.num_groups = math.prod(world.mesh[axis] for axis in self.data)
        mine = tuple(slice(None) if axis in model else at for axis, at in enumerate(world.coordinate))
        self.members: list[int] = np.arange(world.size).reshape(world.mesh)[mine].ravel().tolist()  # of its group
        self._mesh, self._coordinate = world.mesh, world.coordinate
        self._transfer = functools.cache(self._find_transfer)

    def in_group(self, layout: Layout) -> Layout:
        """On the group's own mesh."""
        return tuple(layout[axis] for axis in self.model) or (REPLICATED,)

    def of_slice(self, layout: Layout) -> Layout:
        return replaced(layout, self.data, REPLICATED)

    def of_term(self, layout: Layout) -> Layout:
        """That of a group's gradient, before the average."""
        return replaced(layout, self.data, PARTIAL)

    def slice_shape(self, layout: Layout, shape: Shape) -> Shape:
        return local_shape(self.of_slice(layout), shape, self._mesh, self._coordinate)

    def gather(self, shards: Shards) -> Transfer:
        """From the shard to the slice."""
        return self._transfer(shards.layout, replicated(self._mesh), shards.layout, shards.shape)

    def reduce(self, shards: Shards) -> Transfer:
        """From the groups' terms to this rank's shard of their sum."""
        return self._transfer((PARTIAL,) * len(self._mesh), shards.layout, shards.layout, shards.shape)

    def to_term(self, shards: Shards) -> Transfer:
        """From the shard to a slice that is zero elsewhere. It sends nothing."""
        padded = tuple(each if each == REPLICATED else PARTIAL for each in shards.layout)
        return self._transfer(shards.layout, padded, shards.layout, shards.shape)

    def _find_transfer(self, source: Layout, target: Layout, stored: Layout, shape: Shape) -> Transfer:
        """The two kinds of axes never split one dimension, so to the data-parallel ones a slice is a whole tensor."""
        source, target = (replaced(each, self.model, REPLICATED) for each in (source, target))
        return Transfer.between(source, target, self.slice_shape(stored, shape), self._mesh)
