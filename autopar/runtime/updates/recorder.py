"""Decides for each operator of an optimizer's step whether it runs now, joins a job, or waits for the jobs."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
import weakref
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import RankError
from autopar.ir.layout import Shape, replicated
from autopar.runtime.comm.moves import MeshLayout
from autopar.runtime.comm.statuses import Arrival, shared
from autopar.runtime.params.operators import (
    READ_NO_VALUES,
    Operation,
    flat,
    handler_of,
    is_elementwise,
    map_operands,
    map_results,
    run_now,
    works_on_lists,
)
from autopar.runtime.params.shards import Shards, ShardView, Value, whole_shards
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.updates.assignment import assign, on_every_rank
from autopar.runtime.updates.execution import Execution, store_result
from autopar.runtime.updates.jobs import (
    Instruction,
    JobOperand,
    JobTensor,
    MatrixJob,
    PendingShards,
    can_run_later,
    is_factorization,
    matrix_flops,
)
from autopar.runtime.updates.shapes import may_raise_into_handler, results_of
from autopar.util.checksums import checksums
from autopar.util.scopes import temporarily
from autopar.util.strides import Order, strides_for

aten = torch.ops.aten
_JOINS = {aten.cat, aten.stack}
_NOT_SHARED = "The ranks do not step this optimizer alike, so from now on each computes all of its own updates."
_OUT_OF_STEP = (
    "The ranks do different work, or use different plain tensors, within an optimizer's step on sharded tensors. "
    "Seed them alike, and read each value on every rank."
)


@dataclasses.dataclass
class History:
    """What an optimizer's earlier steps have shown."""

    multiplies: bool = False  # so its norms and casts are also best left to the rank that has the whole matrix
    steps_alone: bool = False


class StepRecorder:
    """For one step of one optimizer."""

    def __init__(self, store: ParameterStore, history: History) -> None:
        self.store = store
        self.history = history
        self.is_busy = False  # operators that it runs itself are not the step's
        self._loads = [0] * store.world.size
        self._clear()

    def _clear(self) -> None:
        self._jobs: dict[MatrixJob, None] = {}
        self._job_of: dict[JobTensor, MatrixJob] = {}
        self._written: weakref.WeakKeyDictionary[Shards, JobTensor] = weakref.WeakKeyDictionary()  # by a job
        self._read: weakref.WeakKeyDictionary[Shards, dict[Hashable, JobTensor]] = weakref.WeakKeyDictionary()
        self._late: list[Operation] = []  # which all ranks run after the jobs, each on its shards
        self._late_targets: set[Shards] = set()

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._late)

    def run(self, call: Operation) -> object:
        if self.is_busy:
            return run_now(call)
        if call.op.is_view:
            return handler_of(call.op)(call)
        if not any(map(self._is_remote, call.values)) and not self._begins_job(call):
            return self._run_now(call)
        if call.op is aten._unsafe_view.default:
            return self.run(Operation(aten.view.default, call.args, call.kwargs, call.records))
        if works_on_lists(call.op) and len(call.args[0]) > 1:
            results: list[Any] = [self.run(one) if one.values else one.call(lambda x: x) for one in call.by_index()]
            return None if call.written else [x for each in results for x in each]
        if not self._may_wait(call):
            return self._run_now(call)
        if self._is_late(call):
            self._add_late(call)
            return call.written[0] if _torch.returns_tensors(call.op) and not works_on_lists(call.op) else None
        if self._late_targets.intersection(x.base for x in call.values) or self._gathers_statistic(call):
            self.flush()
            return self.run(call)
        return self._record(call)

    def make(self, op: _torch.OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Shards:
        """A new matrix, such as a preconditioner's zeros. Only the rank that comes to use it makes it."""
        if self.history.multiplies:
            return self._record(Operation(op, args, kwargs, False))
        return whole_shards(self.store, op(*args, **kwargs))

    def _is_remote(self, x: Value) -> bool:
        return type(x.base) is PendingShards or x.base.follows_update

    def _begins_job(self, call: Operation) -> bool:
        if self.history.steps_alone or works_on_lists(call.op) or is_elementwise(call.op):
            return False
        if matrix_flops(call):
            return True
        packet = call.op.overloadpacket
        reads_values = packet not in _JOINS and packet not in READ_NO_VALUES
        return self.history.multiplies and reads_values and any(len(x.shape) >= 2 for x in call.values)

    def _may_wait(self, call: Operation) -> bool:
        if call.records or not can_run_later(call.op):
            return False
        if any(isinstance(x, Tensor) for x in call.written) or any(x.layout is not torch.strided for x in call.plain):
            return False
        bases = [x.base for x in call.values]
        if any(x.store is not self.store or x.per_rank or x.memory.is_sparse for x in bases):
            return False
        if any(type(x) is Shards and x.is_partial for x in bases):
            return False
        return not (is_factorization(call.op) and may_raise_into_handler())

    def _run_now(self, call: Operation) -> object:
        if any(type(x.base) is PendingShards for x in call.values):
            self.flush()
        for x in call.written:  # jobs that have read it keep its present values
            for slot in self._read.pop(x.base, {}).values() if not isinstance(x, Tensor) else ():
                assert slot.source
                slot.source.local = slot.source.local.clone()
        result = run_now(call)
        if is_factorization(call.op) and not self.store.replicas_may_differ:
            for x in flat([result]):
                if isinstance(x, Shards) and len(x.shape) >= 2:
                    x.follows_update = True
        return result

    def _is_late(self, call: Operation) -> bool:
        """A weight's own update is cheap on its shards, and then only the operand has to travel."""
        if len(call.written) != 1 or not (is_elementwise(call.op) or works_on_lists(call.op)):
            return False
        target = call.written[0]
        if target.base in self._written or target.base.follows_update:
            return False
        is_weight = target.base.name is not None and not target.base.is_gradient
        is_part = math.prod(target.shape) < math.prod(target.base.shape)
        return target.base in self._late_targets or is_part or (is_weight and target is target.base)

    def _add_late(self, call: Operation) -> None:
        target = call.written[0]
        stored = vars(target.base)

        def as_it_is_now(x: Any) -> object:
            if not isinstance(x, Shards | ShardView):
                return _snapshot(x)
            if x.base is target.base or x.base in self._late_targets:
                return x
            if not self._is_remote(x):
                copy = x.base.like(x.base.local.clone())
                return copy if isinstance(x, Shards) else x._replace(base=copy)
            copy = self._record(Operation(aten.clone.default, [x], {}, False))
            is_aligned = target is target.base and x.shape == target.shape
            layout = stored["layout"] if is_aligned else replicated(stored["mesh"])
            self._written[copy].wanted_at = MeshLayout(layout, stored["mesh"])
            return copy

        self._late.append(Operation(call.op, *map_operands(as_it_is_now, call.args, call.kwargs), False))
        self._late_targets.add(target.base)
        target.base.__class__ = PendingShards

    def _gathers_statistic(self, call: Operation) -> bool:
        """Whether it joins the work of several matrices, as a global norm does. That is no reason to share a rank."""
        slots = [slot for x in call.values if (slot := self._written.get(x.base))]
        if len({self._job_of[slot] for slot in slots if self._job_of[slot].flops}) < 2:
            return False
        return call.op.overloadpacket in _JOINS or any(slot.meta.numel() == 1 for slot in slots)

    def _record(self, call: Operation) -> Any:
        metas = results_of(call.op, *map_operands(_meta_of, call.args, call.kwargs))
        if metas is NotImplemented:
            return self._run_now(call)
        flops = matrix_flops(call)
        self.history.multiplies |= flops > 0
        job, written = MatrixJob(), {x.base for x in call.written}
        self._jobs[job] = None
        operands: list[JobOperand] = []

        def operand(x: object) -> object:
            if not isinstance(x, Shards | ShardView):
                return _snapshot(x)
            slot = self._slot_of(x, job, x.base in written)
            view = x._replace(base=None) if isinstance(x, ShardView) else None  # type: ignore[arg-type]
            operands.append(JobOperand(slot, view))
            return operands[-1]

        args, kwargs = map_operands(operand, call.args, call.kwargs)
        instruction = Instruction(call.op, args, kwargs, operands, [], flops, _torch.product_precisions())
        job = self._merge([job, *(self._job_of[x.slot] for x in instruction.operands)])
        job.instructions.append(instruction)
        job.flops += flops
        if call.written and (metas is None or _torch.returns_its_arguments(call.op)):
            return metas

        def pending(meta: Tensor | None) -> Shards | None:
            if meta is None:
                return None
            device, mesh = _device_of(call), self.store.world.mesh
            no_values = torch.empty(0, dtype=meta.dtype, device=device)
            shards = Shards(self.store, no_values, replicated(mesh), tuple(meta.shape))
            instruction.results.append(self._add_slot(JobTensor(meta, device), job))
            self._will_write(shards, instruction.results[-1])
            return shards

        return map_results(pending, metas)

    def _slot_of(self, x: Value, job: MatrixJob, is_written: bool) -> JobTensor:
        base = x.base
        if (slot := self._written.get(base)) is None:
            # Readers of one matrix share a job. Those of a number, or of different parts of a stack, need not.
            is_part = isinstance(x, ShardView) and not is_written and math.prod(x.shape) < math.prod(base.shape)
            key = object() if math.prod(base.shape) == 1 else _meta_of(x).storage_offset() if is_part else None
            if (slot := self._read.setdefault(base, {}).get(key)) is None:
                source = base.like(base.local)
                slot = self._read[base][key] = self._add_slot(JobTensor(_meta_of(base), base.local.device, source), job)
            if is_written or base.follows_update:
                slot.wanted_at = MeshLayout(base.layout, base.mesh) if base.name else None
                self._will_write(base, slot)
        slot.is_written |= is_written
        return slot

    def _add_slot(self, slot: JobTensor, job: MatrixJob) -> JobTensor:
        job.slots.append(slot)
        self._job_of[slot] = job
        return slot

    def _will_write(self, shards: Shards, slot: JobTensor) -> None:
        self._written[shards] = slot
        slot.shards = weakref.ref(shards)
        shards.__class__ = PendingShards

    def _merge(self, jobs: Sequence[MatrixJob]) -> MatrixJob:
        """Until now they have had nothing in common, so their instructions may run in either order."""
        first, *others = sorted(dict.fromkeys(jobs), key=lambda job: -len(job.instructions))
        for other in others:
            first.instructions += other.instructions
            first.flops += other.flops
            for slot in other.slots:
                self._add_slot(slot, first)
            del self._jobs[other]
        return first

    def flush(self) -> None:
        """Run all that has been recorded."""
        jobs, late, written = [*self._jobs], self._late, {slot: x for x, slot in self._written.items()}
        for shards in (*written.values(), *self._late_targets):
            shards.__class__ = Shards
        self._clear()
        with temporarily(self, "is_busy", True), torch.no_grad(), _torch.without_autocast():
            try:
                if jobs:
                    self._run_jobs(jobs, written)
            except BaseException:
                for slot, shards in written.items():
                    if slot.source is None:
                        blank = torch.nan if slot.meta.is_floating_point() else 0
                        shards.local = shards.local.new_full(shards.shape, blank)
                raise
            for call in late:
                run_now(call)

    def _run_jobs(self, jobs: Sequence[MatrixJob], written: dict[JobTensor, Shards]) -> None:
        world, slots = self.store.world, [slot for job in jobs for slot in job.slots]
        can_run_alone = all(source.is_whole for job in jobs for _, source in job.inputs)
        kept = None
        if not can_run_alone or (any(job.keeps_state for job in jobs) and not self.history.steps_alone):
            kept = self._agree(jobs, [at for at, slot in enumerate(slots) if slot in written], can_run_alone)
        if kept is None:
            execution = Execution(self.store, written)
            execution.run(on_every_rank(jobs, world.size))
            execution.raise_error()
        else:
            execution = Execution(self.store, {slots[at] for at in kept})
            with world.running_collectives():
                execution.run(assign(jobs, self._loads))
            world.together(execution.raise_error)
        world.arranged_flat()
        for slot, part, place, stays in execution.results:
            if slot in written:
                store_result(written[slot], slot, part, place, stays and kept is not None)

    def _agree(self, jobs: Sequence[MatrixJob], kept: list[int], can_run_alone: bool) -> set[int] | None:
        """The slots that any rank keeps, if all have the same work on the same values. Else each has to do its own."""
        own = [x for job in jobs for x in job.plain_tensors() if x.ndim or x.is_cpu]
        if self.store.replicas_may_differ:
            own += [source.local for job in jobs for _, source in job.inputs if source.is_whole]
        outline = zlib.crc32(repr([(each.op, each.flops) for job in jobs for each in job.instructions]).encode())
        constants = [x for job in jobs for each in job.instructions for x in each.leaves if isinstance(x, int | float)]
        values = zlib.crc32(repr((constants, checksums(own))).encode())
        mine = outline, values, can_run_alone, kept
        try:
            activity = "reading the matrices of an optimizer's step"
            everyone = self.store.world.exchange_status(activity, mine, Arrival.READING)
        except RankError:
            if not can_run_alone:
                raise
            everyone = []
        if len({theirs[:2] for theirs in everyone}) == 1:
            return {at for *_, theirs in everyone for at in theirs}
        if not can_run_alone or not all(theirs[2] for theirs in everyone):
            raise shared(RankError(_OUT_OF_STEP))
        if len({theirs[0] for theirs in everyone}) != 1:
            self.history.steps_alone = True
            warnings.warn(_NOT_SHARED, stacklevel=1)
        return None


def _snapshot(x: object) -> object:
    return x.detach().clone() if isinstance(x, Tensor) else x


def _meta_of(x: Any) -> Any:
    if isinstance(x, Shards):
        return _meta_tensor(x.shape, x.order, x.memory.dtype)
    return x.meta if isinstance(x, ShardView) else x


@functools.lru_cache(maxsize=1 << 12)
def _meta_tensor(shape: Shape, order: Order, dtype: torch.dtype) -> Tensor:
    with _torch.no_dispatch_modes():
        return torch.empty_strided(shape, strides_for(shape, order), dtype=dtype, device="meta")


def _device_of(call: Operation) -> torch.device:
    """That of its result. A number on the host may be mixed with a GPU's tensors."""
    devices = [x.base.memory.device for x in call.values] + [x.device for x in call.plain]
    return call.kwargs.get("device") or max(devices, key=lambda device: device.type != "cpu")
