"""Where an axis splits the model: the ranks of a group compute one another's calls, in turn.

A call's owner sends its arguments and its buffers to the group, which runs one graph on them. Only the owner gets the
results, and only its model and its arguments change. No rank's Python code runs anywhere else but in a capture.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.engine.cache import CachedGraph
from autopar.engine.call_checks import CallChecks
from autopar.engine.compile import Compiler
from autopar.engine.local.graphs import OwnCompiler, OwnGraphs, Scale
from autopar.engine.runners import Ran
from autopar.engine.runners.graph import PassingBreak, ran_by
from autopar.engine.state import Forward, ModelState, ModuleCall
from autopar.errors import AutoparError, GraphBreak
from autopar.ir.graph import operator_name, role_of
from autopar.ir.layout import Layout
from autopar.ir.rounding import is_users
from autopar.planner import solutions
from autopar.planner.local import LocalChoice, LocalPlanner
from autopar.planner.targets import CallKind
from autopar.runtime.local import turns
from autopar.runtime.local.unsharder import Request, Unsharder
from autopar.runtime.local.weights import GraphWeights, ModuleWeights
from autopar.runtime.params import parameters
from autopar.runtime.step import Step
from autopar.search.captured import Captured
from autopar.search.solve import Solution
from autopar.util.strides import in_order, order_of

_HAS_A_CALL = "has a call"
_CHOSEN_INPUTS = (
    "Some ranks of a group ask for the gradients of chosen tensors through a call that the others do not go back "
    "through. Make the same calls of autograd.grad on every rank, or use backward."
)


class _Placement(NamedTuple):
    """A request to move parameters, to these layouts on the group's mesh."""

    layouts: Mapping[str, Layout]


class _GoingBack(NamedTuple):
    """A request to run the backward pass of the calls of one round."""

    round: int
    keeps_graph: bool
    accumulates_everywhere: bool


class _Message(NamedTuple):
    """A call, as the group hears of it."""

    path: str | None  # of the module. None for the model with its loss.
    arguments: bytes
    kinds: list[turns.Kind]
    has_gradients: bool
    autocast: tuple[torch.dtype, bool]


@dataclasses.dataclass
class _OwnCall:
    message: _Message
    arguments: tuple[Sequence[object], dict[str, object], Scale]
    tensors: list[Tensor]
    outcome: Ran | GraphBreak | None = None


class _Turn(NamedTuple):
    """A call that has run."""

    graph: CachedGraph
    request: ModuleCall
    step: Step
    sources: list[Tensor]
    results: list[Tensor]
    written: list[tuple[Tensor, Tensor]]  # each of the owner's buffers, and a copy with its new values


class _GroupChecks(CallChecks):
    """The owner has sent the inputs, and gives the seed. Ranks whose models differ leave the call to its Python."""

    owner = 0

    def may_run_ahead(self, request: ModuleCall, graph: CachedGraph) -> bool:
        return False

    def _seed_among(self, seeds: Sequence[int]) -> int:
        return seeds[self.owner]

    def note_agreed(self, graph: CachedGraph) -> None:
        if self._world.index == self.owner:
            super().note_agreed(graph)

    def _explain(self, call: Call, scalars: list[Tensor], place: str, line: str) -> NoReturn:
        raise PassingBreak("The ranks of its group hold different numbers in the model.")


class _GroupCompiler(OwnCompiler):
    """All groups store a parameter alike, so the first that plans for one decides for the whole mesh."""

    compares_constants = False  # the owner's are sent

    def __init__(self, state: ModelState, stored: dict[str, Layout], propose: Callable[[_Placement], object]) -> None:
        super().__init__(state)
        self._layouts, self._propose = stored, propose

    def _stored(self) -> dict[str, Layout]:
        return dict(self._layouts)

    def _place_for_training(self, request: ModuleCall, seed: int) -> None:
        Compiler._place_for_training(self, request, seed)

    def _place(self, captured: Captured, solution: Solution) -> bool:
        storage = solutions.storage(self._setup.target, captured, solution)
        if new := {name: layout for name, layout in storage.items() if name not in self._layouts}:
            if _torch.backward_pass() >= 0:
                raise PassingBreak("Its parameters cannot move during a backward pass.")
            self._propose(_Placement(new))
        return all(self._layouts[name] == layout for name, layout in storage.items())

    def _agree(self, captured: Captured, kind: CallKind) -> Hashable:
        key, sources = super()._agree(captured, kind), captured.analysis.placeholders
        if any(role_of(sources[at]) == "input" for at in captured.program.written):
            raise GraphBreak("It writes to an argument.")
        for node in captured.analysis.operators:  # it could tell one rank from another, or talk to the others
            is_users_code = is_users(node.target) or operator_name(node) == "register_hook"
            if is_users_code and not captured.analysis.readings[node]:
                raise GraphBreak(f"A custom function or a hook (at {node.meta['source']}) has no rule.")
        return key


class GroupGraphs(OwnGraphs):
    """A rank asks for its call in a round of the unsharder. The others may be anywhere in calls of their own."""

    def __init__(
        self, outer: ModelState, planner: LocalPlanner, choice: LocalChoice, unsharder: Unsharder, shown: ModuleWeights
    ) -> None:
        self._outer = outer
        self._placed = {name: unsharder.axes.in_group(x) for name, x in planner.fixed_storage(choice).items()}
        super().__init__(outer, planner, choice, unsharder, shown)
        self.model_with_loss: nn.Module | None = None
        self._own: _OwnCall | None = None
        self._weights: dict[tuple[bool, bool], GraphWeights] = {}  # of the round that is running
        self._num_rounds = 0
        # The rounds that a backward pass may go through: each one's token, and the node that this rank's results hold.
        self._open: dict[int, tuple[Tensor, Callable[[], object]]] = {}
        self._going_back = -1  # the round for which the whole group is ready
        shards_slices = bool(choice.sharding_axes or outer.setup.options.pins) and unsharder.axes.num_groups > 1
        unsharder.split_for(self, shards_slices, planner.regathers(choice))

    def _make_parts(self) -> tuple[Compiler, CallChecks]:
        def propose(placement: _Placement) -> object:
            return self._unsharder.round(Request(of_group=placement))

        return _GroupCompiler(self._state, self._placed, propose), _GroupChecks(self._state.setup.store)

    def run(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object], scale: Scale
    ) -> Ran:
        data, tensors = turns.pickled(arguments := (args, kwargs, scale), self._state.names)
        device = self._world.device.type
        modes = torch.is_grad_enabled(), (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        message = _Message(self._state.names.get(module), data, [*map(turns.Kind.of, tensors)], *modes)
        own = self._own = _OwnCall(message, arguments, tensors)
        try:
            self._unsharder.round(Request(of_group=_HAS_A_CALL))
        finally:
            self._own = None
        if isinstance(own.outcome, GraphBreak):
            raise own.outcome
        assert own.outcome
        return own.outcome

    def serve(self, requests: Sequence[Request]) -> None:
        if placements := [each.of_group for each in requests if isinstance(each.of_group, _Placement)]:
            self._move_parameters(placements)
        members = [requests[at] for at in self._unsharder.axes.members]
        waiting = [each.of_group for each in members if isinstance(each.of_group, _GoingBack)]
        if any(each.of_group == _HAS_A_CALL for each in members):
            self._take_turns()
        elif waiting and len(waiting) + sum(each.is_done for each in members) == len(members):
            self._go_back(waiting, members[self._world.index].of_group)

    def _move_parameters(self, placements: Sequence[_Placement]) -> None:
        new = {name: x for each in reversed(placements) for name, x in each.layouts.items() if name not in self._placed}
        self._unsharder.drop_gathered()
        for weights in self._weights.values():
            weights.release()
        with self._shown.showing_parameters(), torch.inference_mode(False), self._outer.world.running_collectives():
            named = dict(self._outer.model.named_parameters())
            parameters.settle(named, {name: self._choice.storage(named[name].shape, x) for name, x in new.items()})
        self._placed |= new
        self._state.placed |= {id(named[name]): named[name] for name in new}

    def _take_turns(self) -> None:
        world, own = self._world, self._own
        modes = bytes(module.training for module in self._state.names)
        held = [number for number, (_, node) in self._open.items() if node() is not None]
        all_modes, messages, all_held = zip(
            *world.exchange_status("taking turns", (modes, own and own.message, held)), strict=True
        )
        self._open = {number: self._open[number] for number in set().union(*all_held) if number in self._open}
        if len(set(all_modes)) > 1:
            if own:
                own.outcome = PassingBreak("The ranks of its group are in different modes.")
            return
        finished: dict[int, _Turn] = {}
        with self._shown.showing_parameters(), _apart_from_own_code():
            try:
                for owner, message in enumerate(messages):
                    if message and (turn := self._take_turn(owner, message, own)):
                        finished[owner] = turn
            finally:
                while self._weights:
                    self._weights.popitem()[1].release()
            results = self._deal(finished)
        if own and (turn := finished.get(world.index)):
            with torch.no_grad():
                for buffer, new in turn.written:
                    buffer.copy_(new)
            results = results if own.arguments[2] is not None else self._with_entries(turn.graph, results)
            result = turn.graph.program.finish(results, turn.sources, turn.request.call, turn.step.sizes)
            own.outcome = ran_by(turn.graph, result)

    def _take_turn(self, owner: int, message: _Message, own: _OwnCall | None) -> _Turn | None:
        """None if the owner has to run the call in Python."""
        is_own, device = owner == self._world.index, self._world.device.type
        with torch.set_grad_enabled(message.has_gradients), torch.autocast(device, *message.autocast):
            try:
                request, scale = self._receive(owner, message, own)
                return self._run_turn(owner, request, scale)
            except GraphBreak as error:
                if own and is_own:
                    own.outcome = copy.copy(error)  # without its traceback, which holds tensors
                return None

    def _receive(self, owner: int, message: _Message, own: _OwnCall | None) -> tuple[ModuleCall, Scale]:
        world, model = self._world, self._state.model
        mine = own if owner == world.index else None
        tensors = turns.from_owner(world, owner, message.kinds, mine.tensors if mine else ())
        arguments, problem = mine and mine.arguments, ""
        try:
            arguments = arguments or turns.unpickled(message.arguments, tensors, model)
        except Exception as error:
            problem = f"Its arguments cannot be sent to the other ranks of its group: {error}."
        if problem := next(filter(None, world.gather_objects(problem)), ""):
            raise GraphBreak(problem)
        assert arguments
        module = self.model_with_loss if message.path is None else model.get_submodule(message.path)
        assert module is not None
        forward = module.forward if message.path is None else vars(module)["_autopar"].__wrapped__
        request = self._request(module, forward, *arguments)
        own_inputs = [x for x in own.tensors if x.requires_grad] if own else []
        dense = [in_order(x, order_of(x)) for x in request.call.tensors]  # as the others have received them
        request.call.tensors = [turns.attached(x, own_inputs) for x in dense]
        return request, arguments[2]

    def _run_turn(self, owner: int, request: ModuleCall, scale: Scale) -> _Turn:
        assert isinstance(self._checks, _GroupChecks)
        self._checks.owner = owner
        originals: list[Tensor] = []
        written: list[tuple[Tensor, Tensor]] = []

        def take_owners_state(graph: CachedGraph, sources: list[Tensor]) -> None:
            originals.extend(sources)
            for at, x in self._owners_state(owner, graph, sources).items():
                sources[at] = x.clone() if at in graph.program.written else x
            written.extend((originals[at], sources[at]) for at in graph.program.written)

        graph, step, sources = self.runner.begin(request, take_owners_state)
        steps = scale is not None and graph.trains and not self._state.setup.target.refetches_weights
        if (key := (torch.is_grad_enabled(), steps)) not in self._weights:
            self._weights[key] = GraphWeights(self._unsharder, self._homes, {})
            if steps:
                self._weights[key].sum_gradients_in_place()
        if steps and scale is not None:
            results = self._step(graph, step, sources, self._weights[key], scale)
        else:
            results = self._forward(graph, step, sources, self._weights[key])
        if owner != self._world.index:
            results = [turns.Forget.apply(x) for x in results if x.requires_grad]
        return _Turn(graph, request, step, originals, results, written)

    def _owners_state(self, owner: int, graph: CachedGraph, sources: Sequence[Tensor]) -> dict[int, Tensor]:
        """The buffers and other tensors that the graph reads or writes, by position. Each rank has its own."""
        program, world = graph.program, self._world
        branches = any(role_of(x) == "state" for guard in program.guards for x in guard.placeholders)
        if branches and len(set(world.gather_objects(graph.serial))) > 1:
            raise PassingBreak("The ranks of its group hold buffers that take it on different paths.")
        nodes = enumerate(program.graph.find_nodes(op="placeholder"))
        used = [at for at, x in nodes if role_of(x) == "state" and (x.users or at in program.written)]
        own = [sources[at] for at in used]
        return dict(zip(used, turns.from_owner(world, owner, [*map(turns.Kind.of, own)], own), strict=True))

    def _deal(self, finished: Mapping[int, _Turn]) -> list[Tensor]:
        """This rank's own results. Those that have gradients lead into the backward pass of all the round's calls."""
        world = self._world
        own = finished[world.index].results if world.index in finished else []
        has_stepped = not self._state.setup.target.refetches_weights
        pending = [
            (owner, x)
            for owner, turn in finished.items()
            for x in turn.results
            if x.requires_grad and not (has_stepped and turn.request.kind is CallKind.TRAIN_STEP)
        ]
        if not pending:
            return own
        owners, results = zip(*pending, strict=True)
        number = self._num_rounds = self._num_rounds + 1
        with torch.enable_grad():
            token, *dealt = turns.Deal.apply(world, owners, *results)
            if not dealt:
                self._open[number] = token, lambda: None
                return own
            _, *awaited = turns.AwaitGroup.apply(functools.partial(self._await_group, number), token, *dealt)
        self._open[number] = token, weakref.ref(awaited[0].grad_fn)
        remaining = iter(awaited)
        return [next(remaining) if x.requires_grad else x for x in own]

    def _await_group(self, number: int) -> None:
        self._unsharder.begin_backward()
        request = Request(of_group=_GoingBack(number, _torch.keeps_graph(), _torch.accumulates_everywhere()))
        self._going_back = -1
        while self._going_back != number:
            self._unsharder.round(request)

    def _go_back(self, waiting: Sequence[_GoingBack], own: object) -> None:
        """The latest round goes first. A rank whose own pass does not lead through it runs one for the others."""
        number = max(each.round for each in waiting)
        first = [each for each in waiting if each.round == number]
        if len(first) < self._world.size and not all(each.accumulates_everywhere for each in first):
            raise AutoparError(_CHOSEN_INPUTS)
        if own in first:
            self._going_back = number
        else:
            token, _ = self._open[number]
            token.backward(torch.empty_like(token), retain_graph=any(each.keeps_graph for each in first))


@contextlib.contextmanager
def _apart_from_own_code() -> Iterator[None]:
    """A rank may come to the group's calls from within a checkpoint, or another context of its own code."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), hooks if _torch.saved_tensor_hooks() else contextlib.nullcontext():
        yield
