"""Reductions of sharded tensors to one number each. Only the ranks' own results travel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import REPLICATED, Layout, Shape, local_shape
from autopar.runtime.comm.copies import upload
from autopar.runtime.params.shards import Shards
from autopar.util.checksums import as_bytes

aten = torch.ops.aten
# These give the whole tensor's result when they are applied again, to the shards' results.
_REPEATABLE = {aten.max.default, aten.min.default, aten.amax.default, aten.amin.default, aten.any.default}
_REPEATABLE |= {aten.all.default, aten._is_any_true.default, aten._is_all_true.default}
_SUMS = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim}
REDUCTIONS = {*_REPEATABLE, *_SUMS, aten.linalg_vector_norm.default}
Reduce = Callable[[Tensor], Tensor]


@functools.lru_cache(maxsize=4096)
def _contributors(layout: Layout, shape: Shape, mesh: Shape, device: torch.device) -> Tensor:
    """One rank for each distinct shard that is not empty. Indexing by a list would make the host wait."""
    ranks = [
        index
        for index, at in enumerate(itertools.product(*map(range, mesh)))
        if math.prod(local_shape(layout, shape, mesh, at))
        and not any(position and placement == REPLICATED for position, placement in zip(at, layout, strict=True))
    ]
    with _torch.real_tensors(), torch.inference_mode(False):
        return upload(torch.tensor(ranks, device="cpu"), device)


def _counted(rows: Tensor, x: Shards) -> Tensor:
    return rows.index_select(0, _contributors(x.layout, x.shape, x.mesh, rows.device))


def _steps(op: _torch.OpOverload, x: Shards, given: dict[str, Any]) -> tuple[Reduce, Reduce]:
    """What to do with a shard, and then with the shards' results. Sums of 16-bit numbers are kept in 32 bits."""
    if op in _REPEATABLE:
        return op, op
    dtype = op(x.local.new_zeros(1), **given).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    if op in _SUMS:
        count = math.prod(x.shape) if op.overloadpacket is aten.mean else None
        return lambda part: part.sum(dtype=wide), lambda sums: (sums.sum() / count if count else sums.sum()).to(dtype)
    order, kept = given.get("ord", 2), given.get("dtype") if x.local.is_complex() else wide
    norm = functools.partial(torch.linalg.vector_norm, ord=order)
    return lambda part: norm(part, dtype=kept), lambda norms: (norm(norms) if order else norms.sum()).to(dtype)


def to_scalars(
    op: _torch.OpOverload, xs: Sequence[Shards], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Tensor] | None:
    """`op(x, *args, **kwargs)` for each of `xs`, in one collective. None if it does not reduce all dimensions."""
    given = dict(zip(_torch.argument_names(op)[1:], args, strict=False)) | kwargs
    if given.pop("dim", None) or given.pop("keepdim", False) or not all(math.prod(x.shape) for x in xs):
        return None
    if op in (aten.sum.dim_IntList, aten.mean.dim):
        op = op.overloadpacket.default
    for x in xs:
        x.reduce()
    world, steps = xs[0].owner, [_steps(op, x, given) for x in xs]
    own = [each(x.local if x.local.numel() else x.local.new_ones(1)) for x, (each, _) in zip(xs, steps, strict=True)]
    # The results of offloaded shards go to the device and back in one copy.
    home = own[0].device if len({x.device for x in own}) == 1 else world.device
    data = upload(torch.cat([as_bytes(x).to(home) for x in own]), world.device)
    with world.reducing(xs[0].label, len(data)):
        rows = world.everyone.all_gather(data, [len(data)] * world.size).wait().view(world.size, -1).to(home)
    columns = rows.split([x.nbytes for x in own], 1)
    return [
        combine(_counted(column, x).view(-1).view(mine.dtype)).to(mine.device)
        for x, (_, combine), column, mine in zip(xs, steps, columns, own, strict=True)
    ]
