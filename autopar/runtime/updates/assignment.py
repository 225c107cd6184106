"""Chooses the rank for each job, so that the loads are even and little has to move."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence

from autopar.ir.layout import REPLICATED, Owner, Split
from autopar.runtime.comm.moves import MeshLayout, holders
from autopar.runtime.updates.jobs import MatrixJob

_SLACK = 1.1  # a job stays near its data while that rank's load is within this factor of an even share
Round = list[tuple[MatrixJob, MeshLayout]]  # jobs that run at the same time, each with the place of its tensors


def on_every_rank(jobs: Sequence[MatrixJob], size: int) -> list[Round]:
    return [[(job, MeshLayout((REPLICATED,), (size,)))] for job in jobs]


def assign(jobs: Sequence[MatrixJob], loads: list[int]) -> list[Round]:
    """`loads` has each rank's cost so far in this step, and is updated."""
    size = len(loads)
    free = [job for job in jobs if not job.keeps_state and all(source.is_whole for _, source in job.inputs)]
    shared = sorted((job for job in jobs if job not in free), key=lambda job: -job.cost)
    stacks = {job: count for job in shared if (count := job.stack_size())}
    options = [_spread(shared, split, loads) for split in ([stacks, {}] if stacks else [{}])]
    rounds, loads[:] = min(options, key=lambda option: max(option[1]))
    return [*on_every_rank(free, size), *rounds]


def _spread(
    jobs: Sequence[MatrixJob], stacks: dict[MatrixJob, int], before: Sequence[int]
) -> tuple[list[Round], list[int]]:
    """All ranks take a part of each of the `stacks`. Any other job goes to one rank, the largest first."""
    size, loads = len(before), list(before)
    even = (sum(loads) + sum(job.cost for job in jobs)) / size
    split = MeshLayout((Split(0),), (size,))
    for job, count in stacks.items():
        for rank, (indices,) in holders(split, (count,)).items():
            loads[rank] += job.cost * len(indices) // count
    queues = collections.defaultdict(list)
    for job in jobs:
        if job not in stacks:
            cost, rank = job.cost, min(_near_its_data(job, size), key=loads.__getitem__)
            if loads[rank] + cost > _SLACK * even and loads[rank] > min(loads):
                rank = loads.index(min(loads))
            loads[rank] += cost
            queues[rank].append((job, MeshLayout((Owner.of(rank),), (size,))))
    depth = max(map(len, queues.values()), default=0)
    rounds = [[queue[at] for queue in queues.values() if at < len(queue)] for at in range(depth)]
    return [*([(job, split)] for job in stacks), *rounds], loads


def _near_its_data(job: MatrixJob, size: int) -> Collection[int]:
    """The ranks that hold its state, or else a part of its largest input, as a pipeline's stage does."""
    sources = [source for _, source in job.inputs if source.shape]
    if not sources:
        return range(size)
    source = max(sources, key=lambda x: (x.follows_update, math.prod(x.shape)))
    return holders(MeshLayout(source.layout, source.mesh), source.shape).keys() or range(size)
