"""Replaces the `forward` of a wrapped model and its submodules: checks that the ranks agree on a call, and runs it."""

from __future__ import annotations

import contextlib
import copy
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.capture.model_state import ModelState
from autopar.capture.program import Call, find_loss, hooked_module
from autopar.engine.entries import install_entries
from autopar.engine.graph_cache import CachedGraph, GraphCache, ModuleCall
from autopar.engine.python_fallback import DIVERGED, HookBreak, PythonFallback
from autopar.errors import GraphBreak, OptionError, RankError
from autopar.ir.layout import Layout
from autopar.planner.planner import Planner
from autopar.plans.plan import Plan
from autopar.runtime import rng
from autopar.runtime.call.inputs import accept, checksums
from autopar.runtime.call.outputs import Reader
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.world import World, shared
from autopar.runtime.params import parameters
from autopar.runtime.pipeline.executor import PipelineExecutor
from autopar.runtime.step import Step
from autopar.state.hooks import entry_of
from autopar.state.sharding import require_values, shard_parameters
from autopar.util.scopes import temporarily

Forward = Callable[..., Any]


class _Stepper(nn.Module):
    """A model followed by its loss function."""

    loss_fn: Any = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: Any, kwargs: Any, target: Any) -> Tensor:
        output = self.model(*args, **kwargs)
        loss = find_loss(output if self.loss_fn is None else self.loss_fn(output, target))
        if loss is None and self.loss_fn is None:
            raise OptionError("The model returns no loss. Pass labels, or a loss_fn and a target.")
        if loss is None:
            raise OptionError("loss_fn must return a scalar.")
        return loss


class Engine:
    """One per wrapped model. Runs each call as a cached graph, or on a graph break through `PythonFallback`."""

    def __init__(self, model: nn.Module, world: World, planner: Planner, reader: Reader | None = None) -> None:
        self.model, self.world, self.planner = model, world, planner
        self.graph_cache = GraphCache(model, world, planner)
        self.reader = reader or Reader(world, world.on_first(lambda: uuid.uuid4().hex))
        self.describe: Callable[[], Plan] | None = None
        self.accumulates = False
        self.unset: list[str] | None = []  # parameters that came without values, until a call has checked them
        self.fallback: PythonFallback | None = None
        self._expects_steps = False
        self._stepper = _Stepper(model)
        self.products: dict[Any, Any] = {}  # torch functions as modules, for the Python fallback
        self._states: dict[nn.Module, tuple[ModelState, str | None]] = {}
        self.breaks: dict[tuple[nn.Module, bool], str] = {}  # why a module, in train or eval mode, runs in Python
        self._register = parameters.Register(world, ())

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine:
        """The copy of a model, or of a submodule, captures its own graphs. Its parameters keep their layouts."""
        original = next((module for module in self.model.modules() if id(module) in memo), self.model)
        twin = memo[id(self)] = Engine(copy.deepcopy(original, memo), self.world, self.planner, self.reader)
        placed = [parameter for parameter in original.parameters() if id(parameter) in self.graph_cache.placed]
        twin.graph_cache.placed = {id(p): p for p in copy.deepcopy(placed, memo)}
        return twin

    def __reduce__(self) -> Any:
        raise OptionError(
            "A parallel model cannot be pickled. Use autopar.save, or save autopar.full_state_dict(model)."
        )

    def call(self, module: nn.Module, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.graph_cache.tracing:
            return forward(*args, **kwargs)
        if self.fallback:
            return self.fallback.enter(module, forward, args, kwargs)
        asked = self.planner.options.outputs
        outputs = "lazy" if self.reader.in_step and asked == "auto" else asked
        request = self.module_call(module, forward, self._accept(args, kwargs), outputs, "call")
        if self._expects_steps and torch.is_grad_enabled():
            # `auto` chose a pipeline from example_inputs, expecting train_step, but the script calls the model itself.
            self._expects_steps = False
            self.graph_cache.clear()
            self.graph_cache.placed.clear()
        try:
            graph, result = self.run(request)
        except GraphBreak as error:
            reason = copy.copy(error)  # without its traceback, which holds tensors
        else:
            if self.describe is None or (graph.trains and len(graph.plan.shapes) == len(self._register.parameters)):
                self.describe = lambda: graph.plan
            return result
        fallback = PythonFallback(self)
        result = fallback.run(request, reason)
        if self.describe is None or torch.is_grad_enabled():
            self.describe = fallback.describer()
        return result

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any], forward: Forward) -> dict[str, Layout]:
        """Plan for a call without running it, and say how to store the parameters. Only shapes have to agree."""
        call = self._accept(args, kwargs)
        self._require_same_structure(call)
        state, hook = ModelState(self.model), hooked_module(self.model)
        request = ModuleCall(self.model, forward, call, state, hook, self.planner.options.outputs, "step")
        if any(self.world.gather_objects(hook)):
            return {}
        try:
            plan = self.graph_cache.build(request, self.world.on_first(rng.peek_seed))[0].plan
        except GraphBreak:
            return {}
        self.describe = lambda: plan
        self._expects_steps = bool(plan.stages) and "pipeline" not in self.planner.options.names
        return plan.stored

    def adopt(self, placed: bool) -> None:
        """Register the model's current parameters. With `placed`, graphs already rely on their layouts."""
        current = [*self.model.parameters()]
        self._register = parameters.Register(self.world, current)
        self.graph_cache.placed = {id(p): p for p in current if placed or id(p) in self.graph_cache.placed}
        install_entries(self.model, self)

    def module_call(self, module: nn.Module, forward: Forward, call: Call, outputs: str, use: str) -> ModuleCall:
        """A call with a snapshot of its module. The snapshot is taken anew only if the module has changed."""
        if (known := self._states.get(module)) is None or not known[0].is_current():
            self._shard_new_parameters()
            known = self._states[module] = ModelState(module), hooked_module(module)
        if self.unset is not None:
            require_values(self.world, self.model, self.unset)
            self.unset = None
        return ModuleCall(module, forward, call, *known, outputs, use)

    def _shard_new_parameters(self) -> None:
        """An adapter or a new head may have been attached since wrapping."""
        named = dict(self.model.named_parameters())
        if [*map(id, named.values())] == [*self._register.parameters]:
            return
        if new := {name: p for name, p in named.items() if not isinstance(p, DTensor)}:
            self.exchange_status(repr([(name, p.shape) for name, p in new.items()]), "hold different new parameters")
            layouts = {name: self.planner.first_layout(name, p.shape) for name, p in new.items()}
            with torch.inference_mode(False):
                self.unset = shard_parameters(self.world, self.model, layouts, self.planner.options.offload)
        self.graph_cache.clear()
        self.adopt(placed=False)

    def exchange_status(self, place: str, problem: str) -> None:
        """Raise on all ranks unless all have reached the same `place`."""
        if len({theirs[0] for theirs in self.world.exchange_status(zlib.crc32(place.encode()))}) > 1:
            self._require_same_place(place, problem)

    def _require_same_place(self, place: str, problem: str) -> None:
        self.world.require_same(
            place, lambda first, other, rank: f"The ranks {problem}: {first} on the first, but {other} on rank {rank}."
        )

    def run(self, request: ModuleCall, place: str = "") -> tuple[CachedGraph, Any]:
        """Run a call as one graph. Raises GraphBreak on every rank if it has to run in Python."""
        graph, step, sources = self._begin(request, place)
        results = graph.executor.run(step, sources, self.reader, request.call.rows)
        return graph, graph.program.finish(results, sources, request.state, request.call, step.sizes)

    def train_step(self, model: nn.Module, args: Any, kwargs: Any, loss_fn: Any, target: Any, scale: Any) -> Tensor:
        """The loss function is captured with the model, so that it is sharded and microbatched with the rest."""
        stepper = self._stepper
        stepper.model, stepper.training, self._expects_steps = model, model.training, False
        vars(stepper)["loss_fn"] = loss_fn
        call = self._accept((args, kwargs, target), {})
        request = self.module_call(stepper, stepper.forward, call, "full", "step")
        try:
            graph, step, sources = self._begin(request, "")
        except GraphBreak as error:
            loss = (fallback := PythonFallback(self)).run(request, copy.copy(error))
            self.describe = fallback.describer()
        else:
            self.describe, program = lambda: graph.plan, graph.program
            if isinstance(graph.executor, PipelineExecutor) and graph.trains:
                loss = graph.executor.train(step, sources, program.loss, scale)
                return program.finish([loss] * program.num_results, sources, request.state, call, None)
            results = graph.executor.run(step, sources, self.reader, call.rows)
            loss = program.finish(results, sources, request.state, call, step.sizes)
        (loss * scale).backward()
        return loss.detach()

    def _begin(self, request: ModuleCall, place: str) -> tuple[CachedGraph, Step, list[Tensor]]:
        call, module, hook = request.call, request.module, request.hook
        digests = checksums(call.tensors) if self.world.size > 1 and request.use != "piece" else []
        reason = hook or self.breaks.get((module, module.training))
        known = [] if reason else self.graph_cache.find(request)
        mine = zlib.crc32(repr((digests, request.numbers, place)).encode()), sum(graph.serial for graph, _ in known)
        everyone = self.world.exchange_status(*mine, rng.peek_seed(), bool(reason))
        inputs, serials, (seed, *_), breaks = zip(*everyone, strict=True)
        if len(set(inputs)) > 1:
            self._explain_inputs(call, digests, place)
        if reason and not hook:
            raise GraphBreak(reason)
        if any(breaks):
            raise HookBreak(hook or "Another rank has a hook on it.")
        sources = [*request.state.tensors, *call.tensors]
        for graph, sizes in known if len(set(serials)) == 1 else ():
            program = graph.program
            if not program.guards or program.serves([*sources, *program.constants], seed, sizes):
                self.graph_cache.note_hit(module)
                break
        else:
            self._require_same_structure(call)
            graph, sizes = self.graph_cache.build(request, seed)
        if graph.program.draws:
            rng.advance()
        return graph, Step(self.world, seed, self.accumulates, sizes), sources + graph.program.constants

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Outputs stay sharded until they are read, weights are all-gathered once, and the ranks sample alike."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(parameters.keeping_gathered(self.world))
            # Ranks with their own rows sample by themselves, and one that has finished reads no more outputs.
            if not self.reader.in_step and self.planner.options.batch == "global":
                stack.enter_context(rng.in_step(self.world))
                stack.enter_context(temporarily(self.reader, "in_step", True))
            yield

    def _accept(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = Call(args, kwargs)
        if any(isinstance(x, _torch.FakeTensor) for x in call.tensors):
            raise GraphBreak("It calls another parallel model.")
        call.tensors = [accept(self.world, x, name) for x, name in zip(call.tensors, call.names, strict=True)]
        if self.planner.options.batch == "per_rank" and self.world.size > 1:
            call.rows = Rows(self.world, call.tensors, call.names)
            call.tensors = call.rows.join(call.tensors)
        return call

    def _explain_inputs(self, call: Call, digests: Sequence[int], place: str) -> None:
        self._require_same_place(place or "the model's start", DIVERGED)
        self._require_same_structure(call)

        def explain(first: dict[str, Any], other: dict[str, Any], rank: int) -> str:
            names = ", ".join(name for name in first if first[name] != other[name])
            problem = f"Rank {rank} passed other values for {names} than the first rank"
            if call.rows:
                return f"{problem}, and they have no rows to join."
            return (
                f'{problem}. With batch="global" every rank passes the same whole batch. If each rank loads its own '
                'rows, pass batch="per_rank".'
            )

        values = {**dict(zip(call.names, digests, strict=False)), "integer arguments": call.integers}
        self.world.require_same(values, explain)
        raise shared(RankError("The ranks passed their arguments in different orders."))

    def _require_same_structure(self, call: Call) -> None:
        self.world.require_same(
            {name: f"{x.dtype} {tuple(x.shape)}" for name, x in zip(call.names, call.tensors, strict=True)},
            lambda first, other, rank: (
                f"The ranks passed different inputs: {first} on the first, but {other} on rank {rank}. With "
                'batch="global" every rank passes the same whole batch; for rows of its own, pass batch="per_rank".'
            ),
        )


def engine_of(model: Any) -> Engine | None:
    """The engine of a wrapped model, of a submodule of one, or of one that `model` holds."""
    return (entry := entry_of(model)) and entry.engine
