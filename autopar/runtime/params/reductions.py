"""Reductions of sharded tensors to one number each. Only the ranks' own results travel."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


@functools.lru_cache(maxsize=4096)
def _contributors(layout: Layout, shape: Shape, mesh: Shape) -> Shape:
    """One rank for each distinct shard that is not empty."""
    return tuple(
        index
        for index, at in enumerate(itertools.product(*map(range, mesh)))
        if math.prod(local_shape(layout, shape, mesh, at))
        and not any(position and placement == REPLICATED for position, placement in zip(at, layout, strict=True))
    )


@functools.lru_cache(maxsize=4096)
def _on_device(ranks: Shape, device: torch.device) -> Tensor:
    """Indexing by a list would make the host wait."""
    with _torch.real_tensors(), torch.inference_mode(False):
        return upload(torch.tensor(ranks, device="cpu"), device)


class _Steps(NamedTuple):
    """What to do with the shards of tensors of one dtype, and then with the ranks' results, which are the rows."""

    each: Callable[[list[Tensor]], Sequence[Tensor]]
    combine: Callable[[Tensor], Tensor]


def _steps(op: _torch.OpOverload, x: Shards, given: dict[str, Any]) -> _Steps:
    """Only a norm may be for several tensors. Sums of 16-bit numbers are kept in 32 bits."""
    if op in _REPEATABLE:
        return _Steps(lambda parts: [op(*parts)], lambda rows: op(rows)[None])
    dtype = op(x.local.new_zeros(1), **given).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    if op in _SUMS:
        count = math.prod(x.shape) if op.overloadpacket is aten.mean else None
        return _Steps(
            lambda parts: [parts[0].sum(dtype=wide)],
            lambda rows: (rows.sum(0) / count if count else rows.sum(0)).to(dtype),
        )
    order, kept = given.get("ord", 2), given.get("dtype") if x.local.is_complex() else wide
    return _Steps(
        lambda parts: aten._foreach_norm.Scalar(parts, order, kept),
        lambda rows: (torch.linalg.vector_norm(rows, order, 0) if order else rows.sum(0)).to(dtype),
    )


def to_scalars(
    op: _torch.OpOverload, xs: Sequence[Shards], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[Shards, Tensor]:
    """`op(x, *args, **kwargs)` for each of `xs`, in one collective. Nothing if it does not reduce all dimensions."""
    given = dict(zip(_torch.argument_names(op)[1:], args, strict=False)) | kwargs
    if given.pop("dim", None) or given.pop("keepdim", False) or not all(math.prod(x.shape) for x in xs):
        return {}
    if op in (aten.sum.dim_IntList, aten.mean.dim):
        op = op.overloadpacket.default
    alike: dict[tuple[Shape, torch.dtype, torch.device], list[Shards]] = collections.defaultdict(list)
    for x in xs:
        x.reduce()
        alike[_contributors(x.layout, x.shape, x.mesh), x.local.dtype, x.local.device].append(x)
    world, steps = xs[0].owner, [_steps(op, members[0], given) for members in alike.values()]
    own = [
        torch.stack([*step.each([x.local if x.local.numel() else x.local.new_ones(1) for x in members])])
        for step, members in zip(steps, alike.values(), strict=True)
    ]
    # The results of offloaded shards go to the device and back in one copy.
    home = own[0].device if len({x.device for x in own}) == 1 else world.device
    data = upload(torch.cat([as_bytes(x).to(home) for x in own]), world.device)
    with world.reducing(xs[0].label, len(data)):
        rows = world.everyone.all_gather(data, [len(data)] * world.size).wait().view(world.size, -1).to(home)
    found: dict[Shards, Tensor] = {}
    columns = rows.split([x.nbytes for x in own], 1)
    for ((ranks, _, _), members), step, column, mine in zip(alike.items(), steps, columns, own, strict=True):
        counted = column.index_select(0, _on_device(ranks, home)).view(-1).view(mine.dtype).view(len(ranks), -1)
        found.update(zip(members, aten.unbind_copy.int(step.combine(counted).to(mine.device)), strict=True))
    return found
