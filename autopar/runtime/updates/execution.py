"""Runs each rank's jobs. While one round computes, the next one's inputs and the last one's results travel."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import Split, is_elsewhere, replicated
from autopar.runtime.comm.moves import MeshLayout, Moving, TensorMove
from autopar.runtime.comm.world import World
from autopar.runtime.params.operators import flat, map_operands
from autopar.runtime.params.shards import Shards
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.updates.assignment import Round
from autopar.runtime.updates.jobs import JobOperand, JobTensor, MatrixJob

Tensors = dict[JobTensor, Tensor]


class Execution:
    """`kept` are the slots whose last values some rank's script can still see."""

    def __init__(self, store: ParameterStore, kept: Collection[JobTensor]) -> None:
        self._store = store
        self._world: World = store.world
        self._group = self._world.group(self._world.everyone.axes, "the optimizer's step")
        self._kept = kept
        # Each with whether it stays with its job's rank.
        self.results: list[tuple[JobTensor, Tensor, MeshLayout, bool]] = []
        self._error: Exception | None = None  # the messages go on after one, so that no rank is left waiting

    def run(self, rounds: Sequence[Round]) -> None:
        coming, going = self._fetch(rounds[0]), None
        for number, jobs in enumerate(rounds):
            slots, moving = coming
            tensors = dict(zip(slots, moving.wait(), strict=True))
            coming = self._fetch(rounds[number + 1] if number + 1 < len(rounds) else [])
            del moving
            for job, place in jobs:
                if not is_elsewhere(place.layout, (self._world.index,)):
                    self._compute(job, place, tensors)
            earlier, going = going, self._deliver(jobs, tensors)
            if earlier:
                self._receive(*earlier)
        if going:
            self._receive(*going)

    def raise_error(self) -> None:
        if self._error:
            raise self._error

    def _fetch(self, jobs: Round) -> tuple[list[JobTensor], Moving]:
        inputs = [(slot, source, place) for job, place in jobs for slot, source in job.inputs]
        moves = [
            TensorMove(
                x.local.detach(),
                x.shape,
                MeshLayout(x.layout, x.mesh),
                place if x.shape else MeshLayout(x.layout, x.mesh),
            )
            for _, x, place in inputs
        ]
        return [slot for slot, _, _ in inputs], Moving(self._group, moves)

    def _compute(self, job: MatrixJob, place: MeshLayout, tensors: Tensors) -> None:
        is_part = isinstance(place.layout[0], Split)

        def tensor_of(x: object) -> object:
            if not isinstance(x, JobOperand):
                return x
            base = tensors[x.slot]
            if x.view and is_part:
                offset = base.storage_offset() + x.meta.storage_offset()
                return base.as_strided((len(base), *x.meta.shape[1:]), x.meta.stride(), offset)
            return x.view.on(base) if x.view else base

        last_reader = {x.slot: at for at, each in enumerate(job.instructions) for x in each.operands}
        try:
            for slot, source in job.inputs:  # which may share memory with a shard, and views count from its start
                x = tensors[slot]
                is_copied = slot.is_written or x.storage_offset()
                tensors[slot] = source.as_seen(x.clone() if is_copied else x.contiguous())
            for at, each in enumerate(job.instructions):
                args, kwargs = map_operands(tensor_of, each.args, each.kwargs)
                with _torch.with_product_precisions(each.precisions):
                    results = each.op(*args, **kwargs)
                tensors |= {slot: x.contiguous() for slot, x in zip(each.results, flat([results]), strict=False)}
                for slot in {*(x.slot for x in each.operands), *each.results}:
                    if last_reader.get(slot, at) == at and slot not in self._kept:
                        del tensors[slot]
        except Exception as error:
            self._error = self._error or error
            for slot in job.slots:
                tensors.pop(slot, None)

    def _deliver(self, jobs: Round, tensors: Tensors) -> tuple[list[tuple[JobTensor, MeshLayout, bool]], Moving]:
        slots, moves = [], []
        for job, place in jobs:
            keeps_state = job.keeps_state and not self._store.replicas_may_differ
            for slot in filter(self._kept.__contains__, job.slots):
                stays = keeps_state and slot.wanted_at is None and len(slot.shape) >= 2
                target = place if stays else self._destination(slot)
                part = tensors[slot].contiguous() if slot in tensors else self._blank(slot, place)
                slots.append((slot, target, stays))
                moves.append(TensorMove(part, slot.shape, place, target))
        return slots, Moving(self._group, moves)

    def _destination(self, slot: JobTensor) -> MeshLayout:
        if slot.wanted_at or slot.source is None:
            return slot.wanted_at or MeshLayout(replicated(self._world.mesh), self._world.mesh)
        return MeshLayout(slot.source.layout, slot.source.mesh)

    def _blank(self, slot: JobTensor, place: MeshLayout) -> Tensor:
        shape = place.local_shape(slot.shape, self._world.index) if slot.shape else ()
        return torch.empty(shape, dtype=slot.meta.dtype, device=slot.device)

    def _receive(self, slots: Sequence[tuple[JobTensor, MeshLayout, bool]], moving: Moving) -> None:
        for (slot, place, stays), part in zip(slots, moving.wait(), strict=True):
            self.results.append((slot, part, place, stays))


def store_result(shards: Shards, slot: JobTensor, part: Tensor, place: MeshLayout, stays: bool) -> None:
    if slot.source and not stays:
        shards.local.copy_(part)
    else:
        shards.place(part.contiguous(), *place)
        shards.follows_update = stays
    if slot.is_written:
        shards.note_write("update")
