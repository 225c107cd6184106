"""Gives replicas one value, outside a graph. `passes/optimize/replicas.py` says why, and does so within one."""

from __future__ import annotations

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.graph import is_differentiable
from autopar.runtime.comm.collectives import Group
from autopar.runtime.comm.statuses import ReadAlone
from autopar.runtime.comm.world import World
from autopar.util.checksums import as_bytes, checksums


def broadcast_first(group: Group, x: Tensor) -> Tensor:
    """A copy of the first rank's `x`, with no gradient."""
    first = x.detach().resolve_conj().to(group.network.device, memory_format=torch.contiguous_format, copy=True)
    if group.size > 1 and first.numel():
        group.broadcast(as_bytes(first), 0).wait()
    return first.to(x.device)


def first_ranks(world: World, what: str, x: Tensor) -> Tensor:
    """The first rank's `x`. It is `x` itself if all have the same, or if only some are here, as in a logging hook."""
    if world.size == 1 or not is_differentiable(x.dtype) or x.layout is not torch.strided:
        return x
    with _torch.real_tensors():
        outline, digest = (str(x.dtype), *x.shape), checksums([x])[0]
        try:
            with world.reading(what, (outline, digest)) as everyone:
                outlines, digests = map(set, zip(*everyone, strict=True))
                return x if len(digests) == 1 or len(outlines) > 1 else broadcast_first(world.everyone, x)
        except ReadAlone:
            return x
