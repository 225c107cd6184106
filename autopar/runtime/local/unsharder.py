"""Gives the model's own code whole weights, and has their gradients reduced.

Whole parameters need no message. Sharded ones are gathered in rounds, since each rank may take another path
through the model: every rank names the unit that it needs next, and all take part in the gathers that any has named. A
rank that has finished serves the others until they have too.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import RankError
from autopar.ir.layout import replicated
from autopar.runtime.call.backward import OpenPass
from autopar.runtime.comm.transfer import Transfer
from autopar.runtime.local.gradients import GradReducer
from autopar.runtime.local.units import Unit
from autopar.runtime.nodes.replay import SavedBox
from autopar.runtime.params.store import Gathering, ParameterStore
from autopar.runtime.params.tensor import layout_of

_BACKWARD = "running backward"


class Unsharder:
    """For one model. `regathers` frees whole weights after the forward pass, as ZeRO-3 does."""

    def __init__(
        self, store: ParameterStore, units: Sequence[Unit], regathers: bool, at_end: Callable[[], None]
    ) -> None:
        """`at_end` runs on every rank once the gradients have been averaged."""
        self._store = store
        self._world = store.world
        self._units = units
        self._at_end = at_end
        self.is_sharded = not all(p.value.is_whole for unit in units for p in unit.parameters)
        self._regathers = regathers and self.is_sharded
        self.no_sync = False  # whether the latest call was made under `no_sync`
        self._unsharded: dict[Unit, Sequence[Tensor]] = {}
        self._activity: str | None = None  # while a call of the model runs
        self._arriving: dict[Unit, Gathering] = {}
        self._kept: dict[Unit, list[Tensor]] = {}  # gathered weights that may be needed again soon
        self._reducer: Callable[[], GradReducer | None] = lambda: None

    @property
    def is_idle(self) -> bool:
        return self._activity is None and (_torch.backward_pass() < 0 or self._reducer() is None)

    @contextlib.contextmanager
    def calling(self, activity: str) -> Iterator[None]:
        """Around a call of the model. A rank that raises still serves the others, so the model stays usable."""
        self._activity, is_in_step = activity, True
        try:
            yield
        except BaseException as error:
            is_in_step = isinstance(error, Exception) and not isinstance(error, RankError)
            raise
        finally:
            try:
                if is_in_step:
                    self._serve()
            finally:
                self._activity = None
                self._drop_gathered()

    def _drop_gathered(self) -> None:
        arriving, self._arriving, self._kept = self._arriving, {}, {}
        for pending in arriving.values():
            pending.wait()

    def _serve(self) -> None:
        while self.is_sharded and not self._round([], is_done=True):
            pass

    def _round(self, wanted: Sequence[Unit], is_done: bool = False) -> bool:
        """Start the gathers that any rank wants, and the reductions that all are ready for. True if all are done."""
        world, reducer = self._world, self._reducer() if _torch.backward_pass() >= 0 else None
        progress = len(self._units) + 1 if is_done else reducer.num_complete if reducer else 0
        activity = _BACKWARD if reducer else self._activity or ""
        everyone = world.exchange_status(activity, ([unit.number for unit in wanted], progress))
        with world.running_collectives():
            for number in dict.fromkeys(numbers[at] for at in (0, 1) for numbers, _ in everyone if numbers[at:]):
                pending = self._start_gather(unit := self._units[number])
                if unit in wanted:
                    self._arriving[unit] = pending
                else:
                    pending.wait()
            least = min(theirs for _, theirs in everyone)
            if reducer and not reducer.no_sync:
                reducer.reduce_up_to(least)
        return least > len(self._units)

    def _start_gather(self, unit: Unit) -> Gathering:
        world, whole = self._world, replicated(self._world.mesh)
        transfers = [Transfer.between(layout_of(p), whole, tuple(p.shape), world.mesh) for p in unit.parameters]
        return Gathering(world, transfers, [p.value.local for p in unit.parameters], unit.label, self._store.copier)

    def _gather(self, unit: Unit) -> list[Tensor]:
        """The unit's whole weights. The next unit's start to travel meanwhile."""
        if not self.is_sharded:
            wholes = self._start_gather(unit).wait() if self._store.copier else [p.value.local for p in unit.parameters]
            return unit.as_seen(wholes)
        if unit in self._kept:
            return self._kept[unit]
        goes_back = _torch.backward_pass() >= 0
        later = self._units[: unit.number][::-1] if goes_back else self._units[unit.number + 1 :]
        ahead = next(
            (x for x in later if x.is_block and x not in self._unsharded and (x.was_used or not goes_back)), None
        )
        wanted = [x for x in (unit, ahead) if x and x not in self._arriving and x not in self._kept]
        if self._regathers or goes_back:
            self._kept.clear()
        if wanted:
            self._round(wanted)
        for stale in [x for x in self._arriving if x not in (unit, ahead)]:
            self._arriving.pop(stale).wait()
        with self._world.running_collectives():
            wholes = unit.as_seen(self._arriving.pop(unit).wait())
        if goes_back or not self._regathers:
            self._kept[unit] = wholes
        return wholes

    @contextlib.contextmanager
    def unshard(self, units: Sequence[Unit]) -> Iterator[None]:
        """In this block, the modules hold plain whole tensors in place of these units' parameters."""
        units, version = [unit for unit in units if unit not in self._unsharded], self._store.version
        try:
            for unit in units:
                with torch.autocast(self._world.device.type, enabled=False), _torch.outside_any_transform():
                    self._unsharded[unit] = _Unshard.apply(self, unit, self._gather(unit), *unit.parameters)
                unit.put(self._unsharded[unit], unit.parameters)
                unit.was_used = True
            with self._saving_no_weights(units) if self._regathers and units else contextlib.nullcontext():
                yield
        finally:
            for unit in filter(self._unsharded.__contains__, units):
                unit.put(unit.parameters, wholes := self._unsharded.pop(unit))
                if version == self._store.version and _torch.backward_pass() < 0:
                    self._write_back(unit, wholes)

    def _write_back(self, unit: Unit, wholes: Sequence[Tensor]) -> None:
        """Outside a transform, the model may have written to its weights through `.data`, which leaves no trace."""
        for parameter, whole in zip(unit.parameters, () if _torch.is_transforming() else wholes, strict=False):
            if whole.data_ptr() != parameter.value.local.data_ptr():
                parameter.value.write_back(whole)

    def _saving_no_weights(self, units: Sequence[Unit]) -> contextlib.AbstractContextManager[object]:
        """Where autograd would save a whole weight, it saves the way to gather it again."""
        if _torch.checkpoint_region() or not torch.is_grad_enabled() or _torch.is_transforming():
            return contextlib.nullcontext()
        outer_pack, outer_unpack = _torch.saved_tensor_hooks() or (SavedBox, SavedBox.open)
        # Tensors of one unit may share a buffer, so a view is told by its address.
        spans = {
            (_torch.storage_id(x), x.dtype, x.storage_offset(), x.storage_offset() + x.numel()): (unit, position)
            for unit in units
            for position, x in enumerate(self._unsharded[unit])
        }
        storages = {span[0] for span in spans}

        def pack(x: Tensor) -> Any:
            if type(x) is Tensor and x.layout is torch.strided and (storage := _torch.storage_id(x)) in storages:
                for (other, dtype, start, end), place in spans.items():
                    if (other, dtype) == (storage, x.dtype) and start <= x.storage_offset() < end:
                        return None, *place, x.shape, x.stride(), x.storage_offset() - start
            return (outer_pack(x),)

        def unpack(packed: Any) -> Tensor:
            if len(packed) == 1:
                return outer_unpack(*packed)
            _, unit, position, shape, stride, offset = packed
            if self._activity is None:
                self.begin_backward()
            whole = (
                self._unsharded[unit][position].detach() if unit in self._unsharded else self._gather(unit)[position]
            )
            return whole.as_strided(shape, stride, whole.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def expect_backward(self, outputs: Sequence[Tensor]) -> None:
        """A rank has to join a backward pass even if none of its weights is reached."""

        def begin(_: object) -> None:
            if self.is_sharded or _torch.accumulates_everywhere():
                self.begin_backward()

        for node in {x.grad_fn for x in outputs if x.grad_fn}:
            node.register_prehook(begin)

    def begin_backward(self) -> GradReducer:
        if reducer := self._reducer():
            return reducer
        world, reducer = self._world, GradReducer(self._store, self._units, self.no_sync, low_memory=self.is_sharded)
        self._arriving.clear()  # after an exception
        is_silent = reducer.no_sync and not self.is_sharded
        if not is_silent and world.may_run_ahead:
            premises = {"different parameters to train": f"checksum {reducer.digest}"}
            world.run_ahead("beginning a backward pass", premises | {"no_sync set differently": str(reducer.no_sync)})
        elif not is_silent:
            problem = "The ranks train different parameters, or only some of them are in no_sync."
            world.require_same((reducer.digest, reducer.no_sync), lambda *_: problem, "beginning a backward pass")

        def finish() -> None:
            self._reducer = lambda: reducer
            try:
                self._serve()
                self._drop_gathered()
                if not reducer.no_sync:
                    reducer.finish()
                    self._at_end()
            finally:
                self._reducer = lambda: None
            for unit in self._units:
                unit.was_used = bool(unit.nodes)

        # Only the callback holds the reducer, and autograd drops that if the pass raises.
        self._reducer = weakref.ref(reducer)
        _torch.after_backward(finish)
        if not is_silent:
            _torch.after_backward(OpenPass(world))
        return reducer

    def reduce_grads(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        reducer = self.begin_backward()
        reducer.add(unit, grads, is_complete=not any(map(_torch.will_run, unit.nodes)))
        if not self.is_sharded:
            reducer.reduce_up_to(reducer.num_complete)
        elif not reducer.no_sync:
            self._round([])


class _Unshard(_torch.Function):
    """From a unit's parameters to their whole values. The gradients go to the unsharder, and not to autograd."""

    @staticmethod
    def forward(
        ctx: _torch.Context, unsharder: Unsharder, unit: Unit, wholes: list[Tensor], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.unsharder, ctx.unit = unsharder, unit
        results = [x.detach() for x in wholes]
        ctx.mark_non_differentiable(*(x for x, p in zip(results, parameters, strict=True) if not p.requires_grad))
        _torch.run_first(ctx)
        unit.nodes.add(ctx)
        return tuple(results)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.unit.nodes.discard(ctx)
        if _torch.captures_gradients(ctx):  # `autograd.grad` gives the rank's own, as under DDP
            return None, None, None, *grads
        ctx.unsharder.reduce_grads(ctx.unit, grads)
        return (None,) * (3 + len(grads))
