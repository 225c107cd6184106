"""Gives a rank's call the weights that it needs, and has their gradients averaged.

Whole parameters need no message. Sharded ones are gathered in rounds, since each rank may take another path through
the model: every rank says what it needs next, and all take part in what any has asked for. A rank that has finished
serves the others until they have too.
"""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError, RankError
from autopar.runtime.call.backward import OpenPass
from autopar.runtime.comm.control import Posted
from autopar.runtime.comm.statuses import portable
from autopar.runtime.local.axes import Axes
from autopar.runtime.local.gatherer import Gatherer
from autopar.runtime.local.gradients import GradReducer
from autopar.runtime.local.units import Unit
from autopar.runtime.params.store import ParameterStore

_BACKWARD = "running backward"
_NO_OWN_GRADIENT = (
    "autograd.grad cannot give one rank's gradient of a weight that its group of ranks has split. Use backward, or a "
    "data-parallel strategy."
)
_LEFT_WITH_TOKENS = "Another rank has left its step while it held some of this rank's tokens."
Gradients = Sequence[Tensor | None]


class Request(NamedTuple):
    """What one rank says in a round."""

    progress: int = 0  # how many units expect no more gradients
    is_done: bool = False  # it only serves the others
    gathers: Sequence[tuple[bool, int]] = ()  # the units that it wants, the urgent one first, and whether whole
    has_gradients_of: int | None = None  # a unit that its Python code has used, though the model is split
    pauses_at: int | None = None  # it has finished a module at this depth of its call
    of_group: object = None  # what it asks of its group
    offer: bytes | None = None  # its tokens, for balancing
    moves_tokens: bool = False  # it waits at an all-to-all of those
    error: str = ""  # with which its call has ended


class GroupService(Protocol):
    def serve(self, requests: Sequence[Request]) -> None:
        """Do what the ranks of this one's group have asked for. There is a request for each rank of the mesh."""


class EndOfPass(Protocol):
    def describe(self) -> object:
        """What the ranks tell one another when they meet."""

    def finish(self, distinct: Sequence[object]) -> None:
        """Runs on every rank, with what they have told."""


class Unsharder:
    """For one model, on one mesh."""

    def __init__(
        self, store: ParameterStore, units: Sequence[Unit], axes: Axes, regathers: bool, at_end: EndOfPass
    ) -> None:
        """`regathers` frees gathered weights after the forward pass, as ZeRO-3 does."""
        self.store = store
        self._world = store.world
        self.units = units
        self.axes = axes
        self._at_end = at_end
        shards = [p.value for unit in units for p in unit.parameters]
        self.is_sharded = bool(axes.model) or not all(each.is_whole for each in shards)
        ask = self._ask_for if self.is_sharded else None
        self.wholes = self.slices = Gatherer(store, units, None, regathers or bool(axes.model), ask)
        self.group: GroupService | None = None
        self.no_sync = False  # whether the latest call was made under `no_sync`
        self.exchanges: weakref.WeakSet[object] = weakref.WeakSet()  # autograd's nodes that have yet to move tokens
        self._has_announced = False  # its next backward pass, in `meet`
        self._activity: str | None = None  # while a call of the model runs
        self._carried: list[tuple[Unit, Gradients]] = []
        self._whole_gradients: dict[int, Gradients] = {}
        self._reducer: Callable[[], GradReducer | None] = lambda: None

    def split_for(self, group: GroupService, shards_slices: bool, regathers: bool) -> None:
        """Graphs will run on this rank's group, and take slices of the weights."""
        self.group = group
        self.slices = Gatherer(self.store, self.units, self.axes, regathers, self._ask_for if shards_slices else None)

    @property
    def is_idle(self) -> bool:
        return self._activity is None and (_torch.backward_pass() < 0 or self._reducer() is None)

    @property
    def is_in_a_call(self) -> bool:
        return self._activity is not None

    @contextlib.contextmanager
    def calling(self, activity: str) -> Iterator[None]:
        """Around a call of the model. A rank that raises still serves the others, so the model stays usable."""
        self._activity, is_in_step, text = activity, True, ""
        self._carried.clear()  # after an exception
        try:
            yield
        except BaseException as error:
            is_in_step = isinstance(error, Exception) and not isinstance(error, RankError)
            self._has_announced, text = False, portable(error).text
            raise
        finally:
            try:
                if is_in_step:
                    self._serve(text)
            finally:
                self._activity = None
                self.drop_gathered()

    def drop_gathered(self) -> None:
        self.wholes.drop()
        self.slices.drop()

    def _serve(self, error: str = "") -> None:
        while self.is_sharded and not all(each.is_done for each in self.round(Request(is_done=True, error=error))):
            pass

    def pause(self, depth: int) -> None:
        """Serve the ranks that are still within a module. The code that follows it may run a collective of its own."""

        def is_behind(other: Request) -> bool:
            return not other.is_done and (other.pauses_at is None or other.pauses_at > depth)

        while self.is_sharded and self.is_in_a_call and any(map(is_behind, self.round(Request(pauses_at=depth)))):
            pass

    def meet(self, offer: bytes | None) -> Sequence[bytes | None] | None:
        """At the start of a call that is sure to have a backward pass. Only a rank with an offer waits for the others'.

        With whole weights, the message takes the place of the one that begins that pass. So it also finds a rank
        whose call has not been of this kind.
        """
        if self.is_sharded:
            return [each.offer for each in self.round(Request(offer=offer))] if offer else None
        self._has_announced = True
        if not ((posted := self._check_same_pass(offer)) and offer):
            return None
        self._world.confirm_statuses()
        return posted.answer

    def await_ranks(self, members: range) -> None:
        """Before an all-to-all of tokens. One of its ranks may need weights to get there."""
        while self.is_sharded:
            requests = self.round(Request(moves_tokens=True))[members.start : members.stop]
            if all(each.moves_tokens for each in requests):
                return
            if left := [each for each in requests if each.is_done]:
                self._serve()
                raise RankError(f"{_LEFT_WITH_TOKENS} {left[0].error}".strip())

    def _ask_for(self, gatherer: Gatherer, units: Sequence[Unit]) -> None:
        self.round(Request(gathers=[(gatherer is self.wholes, unit.number) for unit in units]))

    def round(self, own: Request) -> list[Request]:
        """Start the gathers that any rank wants, and the reductions that all are ready for. Then serve the group."""
        world, reducer = self._world, self._reducer() if _torch.backward_pass() >= 0 else None
        progress = len(self.units) if own.is_done else reducer.num_complete if reducer else 0
        activity = _BACKWARD if reducer else self._activity or ""
        requests = [Request(*each) for each in world.exchange_status(activity, (progress, *own[1:]))]
        with world.running_collectives():
            for key in dict.fromkeys(each.gathers[at] for at in (0, 1) for each in requests if each.gathers[at:]):
                (self.wholes if key[0] else self.slices).start(self.units[key[1]], key in own.gathers)
            if reducer and self.group:
                self._share_whole_gradients(reducer, requests)
            if reducer and not reducer.no_sync:
                reducer.reduce_up_to(min(each.progress for each in requests))
        if self.group and any(each.of_group for each in requests):
            self.group.serve(requests)
        return requests

    def _share_whole_gradients(self, reducer: GradReducer, requests: Sequence[Request]) -> None:
        members = (requests[at] for at in self.axes.members)
        for number in dict.fromkeys(each.has_gradients_of for each in members if each.has_gradients_of is not None):
            reducer.add_whole(self.units[number], self._whole_gradients.pop(number, None))

    def unshard(self, unit: Unit, weights: list[Tensor], is_whole: bool) -> Sequence[Tensor]:
        """Gathered `weights` as tensors whose gradients go into the average."""
        with torch.autocast(self._world.device.type, enabled=False), _torch.outside_any_transform():
            return _Unshard.apply(self, unit, weights, is_whole, *unit.parameters)

    def carry(self, unit: Unit, grads: Gradients) -> None:
        """Gradients of slices, which a step in microbatches has summed. They join the next backward pass."""
        self._carried.append((unit, grads))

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
        world = self._world
        reducer = GradReducer(self.store, self.units, self.axes, self.no_sync, low_memory=self.is_sharded)
        self.wholes.begin_backward()
        self.slices.begin_backward()
        has_announced, self._has_announced = self._has_announced, False
        is_silent = reducer.no_sync and not (self.is_sharded or has_announced)
        if not (is_silent or has_announced):
            self._check_same_pass()
        while self._carried:
            reducer.add(*self._carried.pop())

        def finish() -> None:
            self._reducer = lambda: reducer
            try:
                if not world.may_run_ahead:
                    world.confirm_statuses()
                self._serve()
                self.wholes.end_backward()
                self.slices.end_backward()
                if not reducer.no_sync:
                    self._at_end.finish(reducer.finish(self._at_end.describe()))
            finally:
                self._reducer = lambda: None
            for unit in self.units:
                unit.was_used = bool(unit.nodes)

        # Autograd drops the callback if the pass raises. The traceback may hold the reducer for longer.
        self._reducer = weakref.ref(reducer)
        weakref.finalize(finish, self._forget, self._reducer).atexit = False
        _torch.after_backward(finish)
        if not is_silent:
            _torch.after_backward(OpenPass(world))
        return reducer

    def _forget(self, ended: Callable[[], GradReducer | None]) -> None:
        if reducer := ended():
            self.store.open_passes.discard(reducer)
        if self._reducer is ended:
            self._reducer = lambda: None

    def _check_same_pass(self, offer: bytes | None = None) -> Posted | None:
        """With whole weights, a rank does not wait for the answer until it has nothing else to do."""
        world, activity = self._world, "beginning a backward pass"
        trained = [p.value.name for unit in self.units for p in unit.parameters if p.requires_grad]
        premises = {"different parameters to train": f"checksum {zlib.crc32(repr(trained).encode())}"}
        premises["no_sync set differently"] = str(self.no_sync)
        if world.may_run_ahead:
            return world.run_ahead(activity, premises, offer)
        if self.is_sharded or world.control.aborted or world.size == 1:
            problem = "The ranks train different parameters, or only some of them are in no_sync."
            world.require_same(premises, lambda *_: problem, activity)
            return None
        return world.control.run_ahead(activity, premises, offer)

    def reduce_grads(self, unit: Unit, grads: Gradients, is_whole: bool) -> None:
        reducer = self.begin_backward()
        if not any(map(_torch.will_run, unit.nodes)):
            reducer.complete.add(unit)
        if is_whole and self.group:
            self._whole_gradients[unit.number] = grads
            self.round(Request(has_gradients_of=unit.number))
            return
        reducer.add(unit, grads)
        if not self.is_sharded:
            if any(map(_torch.will_run, self.exchanges)):  # ranks may differ in which units are complete by then
                return
            if self._world.may_run_ahead or self._world.has_answers():  # or else the others are not ready anyway
                reducer.reduce_up_to(reducer.num_complete)
        elif self.axes.num_groups > 1 and not reducer.no_sync:
            self.round(Request())


class _Unshard(_torch.Function):
    """From a unit's parameters to their gathered values. The gradients go to the unsharder, and not to autograd."""

    @staticmethod
    def forward(
        ctx: _torch.Context,
        unsharder: Unsharder,
        unit: Unit,
        weights: list[Tensor],
        is_whole: bool,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.unsharder, ctx.unit, ctx.is_whole = unsharder, unit, is_whole
        results = [x.detach() for x in weights]
        ctx.mark_non_differentiable(*(x for x, p in zip(results, parameters, strict=True) if not p.requires_grad))
        if not (is_whole and unsharder.group):  # that one must not come between the nodes that the group runs together
            _torch.run_first(ctx)
        unit.nodes.add(ctx)
        unit.was_used = True
        return tuple(results)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.unit.nodes.discard(ctx)
        if not _torch.captures_gradients(ctx):
            ctx.unsharder.reduce_grads(ctx.unit, grads, ctx.is_whole)
            return (None,) * (4 + len(grads))
        if not ctx.is_whole:
            raise AutoparError(_NO_OWN_GRADIENT)
        return None, None, None, None, *grads  # `autograd.grad` gives the rank's own, as under DDP
