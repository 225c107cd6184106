"""Gives every rank the first rank's buffers before a call, as DDP does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar.runtime.comm.copies import upload
from autopar.runtime.comm.world import World
from autopar.util.checksums import as_bytes


class BufferSharing:
    """They travel at the end of a backward pass, where the ranks meet anyway. So one rank can make a call by itself.

    A rank takes them at its next call, except for those that the script has changed since, as by averaging them.
    """

    def __init__(self, world: World, model: nn.Module) -> None:
        self._world = world
        self._model = model
        self.is_due = False  # not after a call under `no_sync`
        self._buffers: dict[str, Tensor] = {}
        self._waiting: tuple[list[Tensor], Tensor, Tensor] | None = None  # buffers, their bytes then, and the first's

    def describe(self) -> dict[str, object]:
        named = self._model.named_buffers() if self.is_due else ()
        self._buffers = {name: x for name, x in named if x.layout is torch.strided and x.numel()}
        return {name: (x.dtype, (*x.shape,)) for name, x in self._buffers.items()}

    def finish(self, distinct: Sequence[Any]) -> None:
        world, buffers, self._buffers = self._world, self._buffers, {}
        common = [x for name, x in buffers.items() if all(each.get(name) == (x.dtype, x.shape) for each in distinct)]
        if common and world.size > 1:
            common.sort(key=lambda x: -x.itemsize)  # so that each is aligned
            own = self._bytes_of(common)
            first = world.everyone.broadcast(own if world.is_first else torch.empty_like(own), 0).wait()
            self._waiting = None if world.is_first else (common, own, first)

    def _bytes_of(self, buffers: Sequence[Tensor]) -> Tensor:
        return torch.cat([as_bytes(x).to(self._world.device) for x in buffers])

    def before_call(self) -> None:
        if self._waiting is None:
            return
        (buffers, then, first), self._waiting = self._waiting, None
        if then.is_cpu and torch.equal(then, first):
            return
        sizes, now = [x.nbytes for x in buffers], self._bytes_of(buffers)
        if len(now) == len(then):  # or the script has resized one
            edges = upload(torch.tensor([0, *itertools.accumulate(sizes)], device="cpu"), now.device)
            num_changed = nn.functional.pad((now != then).cumsum(0, dtype=torch.int32), (1, 0))[edges].diff()
            is_changed = (num_changed > 0).repeat_interleave(edges.diff(), output_size=len(now))
            for x, part in zip(buffers, torch.where(is_changed, now, first).split(sizes), strict=True):
                x.data.copy_(part.view(x.dtype).view(x.shape))
