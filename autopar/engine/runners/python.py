"""Runs a module that no single graph can hold.

Its own Python code runs eagerly, on replicated tensors and alike on every rank. Each child that it calls, and each
matmul, convolution, attention or embedding, is a subgraph, which is captured and sharded as usual.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.structure import Flattener, unflatten
from autopar.capture.libraries import nested
from autopar.capture.python_state.held import own_parameters
from autopar.capture.python_state.reads import is_atom
from autopar.capture.python_state.recorder import DrawsInPython, SetsGenerator, UncheckableState
from autopar.cost.dry_run import Collective, Usage
from autopar.engine.call_checks import CallChecks
from autopar.engine.capturing import Capturer
from autopar.engine.runners import Ran, finish_step
from autopar.engine.runners.graph import GraphRunner
from autopar.engine.state import Forward, ModelState, ModuleCall
from autopar.errors import GraphBreak, PlanError, RankError
from autopar.ir.layout import REPLICATED, replicated
from autopar.ir.nodes import Outcome
from autopar.ir.rounding import decides, decides_in_place, is_users
from autopar.ir.sizes import map_nest
from autopar.planner import accumulation
from autopar.planner.describe import blank_plan
from autopar.planner.targets import CallKind
from autopar.plans.contents import Code
from autopar.plans.plan import Plan, join
from autopar.runtime import rng
from autopar.runtime.call.backward import with_entries
from autopar.runtime.call.inputs import accept, as_dtensor, input_checksums, whole_input
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.replicas import first_ranks
from autopar.runtime.comm.statuses import is_shared
from autopar.runtime.kernels.ops import with_value
from autopar.runtime.nodes.reshard import Handling, LocalReshard, Move
from autopar.runtime.params.replaced import Replaced, current
from autopar.runtime.params.tensor import expect_gradients, layout_of
from autopar.runtime.step import Step
from autopar.runtime.timeline import Doing, during
from autopar.search.exits import EAGER_ELEMENTS
from autopar.util.frames import users_line
from autopar.util.scopes import own_function, running_instead

_LAYERS = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.scaled_dot_product_attention, F.embedding}
_MATMULS = {torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, Tensor.matmul, Tensor.__matmul__}
_READ_ON_HOST = ("_pack_padded_sequence", "tensor_split")  # their second argument, which as an input has moved
_PRODUCTS = {*_LAYERS, *_MATMULS, torch.einsum}
_DATA: Any = Tensor.data
# These concern the parameter itself and not its values, so they need no all-gather.
_METADATA = {"__get__", "size", "dim", "numel", "is_floating_point", "register_hook", "requires_grad_", "__hash__"}
_VIEWS = {"T", "mT", "H", "mH", "data"}


class _FunctionModule(nn.Module):
    """A torch function as a module, which holds the parameters among its arguments."""

    def __init__(self, function: Callable[..., Any], held: dict[int, nn.Parameter]) -> None:
        super().__init__()
        self.function, self.positions, self.held = function, tuple(held), nn.ParameterList(held.values())

    def forward(self, *args: object, **kwargs: object) -> Any:
        held = dict(zip(self.positions, self.held, strict=True))
        return self.function(*(held.get(at, x) for at, x in enumerate(args)), **kwargs)


class PythonRunner(TorchFunctionMode):
    """Runs one call eagerly. As a mode, it hands torch functions all-gathered copies of the parameters."""

    def __init__(
        self,
        state: ModelState,
        graphs: GraphRunner,
        capturer: Capturer,
        checks: CallChecks,
        function_modules: dict[Hashable, nn.Module],
        reason: GraphBreak,
        taking_calls: Callable[[PythonRunner], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`reason` says why no graph holds the call. Inside `taking_calls`, the submodules' go to `call_child`."""
        super().__init__()
        self._state = state
        self._world = state.world
        self._graphs = graphs
        self._capturer = capturer
        self._checks = checks
        self._function_modules = function_modules
        self._reason = reason
        self._taking_calls = taking_calls
        self._names = {id(parameter): name for name, parameter in own_parameters(state.model).items()}
        self._paths = {module: path for path, module in state.model.named_modules()}
        self._step = Step(state.world)
        self._copies: dict[int, tuple[Any, Tensor, int]] = {}
        self._sources: dict[int, Any] = {}  # the shards behind each copy, which assigning `.data` replaces
        self._plans: list[Plan] = []
        self._rows: Rows | None = None
        self._breaks: dict[nn.Module, GraphBreak] = {}
        self._suspended, self._trains = False, torch.is_grad_enabled()
        self._has_seeded = False
        self._rounds_differently = not state.world.direct  # or else, once an operator of the user's has run

    @property
    def may_differ(self) -> bool:
        """Whether the Python code reads state that could be another on each rank."""
        return any(isinstance(reason, UncheckableState) for reason in self._breaks.values())

    def train_step(self, request: ModuleCall, scale: float | Tensor) -> Ran:
        return finish_step(self.run(request), scale)

    def run(self, request: ModuleCall) -> Ran:
        call, reason = request.call, self._reason
        if self._state.is_pipelined:
            problem = "A pipeline is cut from one graph, which cannot hold this model."
            raise PlanError(f"{problem} {reason} Use another strategy.")
        tensors = [whole_input(self._world, x) for x in call.tensors]
        # The caller's own containers are refilled only if they need no other tensors, and are otherwise copied.
        same = all(map(operator.is_, tensors, call.tensors)) and call.rows is None
        refilled = dict(enumerate(call.objects)) if same or self._state.setup.reader.in_step else {}
        args, kwargs = call.rebuild(tensors, call.scalars, refilled, call.given)
        self._breaks[request.module], self._rows = reason, call.rows
        # Another thread's draws would be repeated if its generator were put back.
        has_python_draws = isinstance(reason, DrawsInPython) or not rng.has_other_threads()
        with (
            rng.in_step(self._world, has_python_draws) as may_have_drawn,
            self._taking_calls(self),
            during(Doing.FORWARD),
        ):
            try:
                with self, _torch.intercept_functions(self._call_function), self._noting_seeds(), nested.intercepting():
                    result = request.forward(*args, **kwargs)
            except Exception as error:
                if not is_shared(error) and not isinstance(error, RankError):
                    self._world.control.report(error)
                raise
        for x in Flattener.tensors_of(result) if self._rounds_differently else ():
            is_small = type(x) is Tensor and x.numel() <= EAGER_ELEMENTS  # a script may branch on it
            if is_small and not self.may_differ and (first := first_ranks(self._world, "an output", x)) is not x:
                x.data.copy_(first)
        self._require_same_place("the model's end")
        if self.may_differ or (not has_python_draws and any(self._world.gather_objects(may_have_drawn()))):
            self._world.require_same(
                input_checksums(Flattener.tensors_of(result)),
                lambda *_: f"The ranks have computed different outputs. {reason} Seed it alike on every rank.",
            )
        for module, why in self._breaks.items():
            self._graphs.fallback_reasons.note(module, why)
        return Ran(self._deliver(result, call, request.outputs), self._describer(), torch.is_grad_enabled())

    @contextlib.contextmanager
    def _noting_seeds(self) -> Iterator[None]:
        """What follows a seed has to draw one device's very numbers, which a graph's shards do not."""

        def noting(function: Callable[..., object], *args: object, **kwargs: object) -> object:
            self._has_seeded = True
            return function(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for function in (torch.manual_seed, torch.set_rng_state, torch.cuda.manual_seed, torch.cuda.set_rng_state):
                function = inspect.unwrap(function)
                stack.enter_context(running_instead(function, functools.partial(noting, own_function(function))))
            yield

    def _require_same_place(self, place: str) -> None:
        """Raises on all ranks unless the model's Python code has brought all of them to the same `place`."""
        self._checks.require_same_place(place, self._state.activity(self._state.model, CallKind.SUBGRAPH))

    @contextlib.contextmanager
    def _suspend(self) -> Iterator[None]:
        before, self._suspended = self._suspended, True
        try:
            with _torch.without_mode(self):
                yield
        finally:
            self._suspended = before

    def _subgraph(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object], place: str
    ) -> object:
        with self._suspend():
            call = Call(args, kwargs, self._capturer.varying(module))
            named = zip(call.tensors, call.names, strict=True)
            call.tensors = [accept(self._world, self._whole(x), name) for x, name in named]
            # Python code that has read an iterator or an RNG of its own may have got other values on each rank.
            request = ModuleCall(
                module,
                forward,
                call,
                "full",
                CallKind.SUBGRAPH,
                rows=self._rows,
                place=place,
                compares_inputs=self.may_differ,
                may_draw=not (self._has_seeded or any(isinstance(x, SetsGenerator) for x in self._breaks.values())),
            )
            ran = self._graphs.run(request)
            self._plans.append(ran.describe())
            return ran.result

    def call_child(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        try:
            return self._subgraph(module, forward, args, kwargs, self._paths.get(module) or "the model")
        except GraphBreak as error:
            self._breaks[module] = copy.copy(error)  # without its traceback, which holds tensors
        return forward(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, object] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if Replaced in types:
            args, kwargs = _torch.tree_map_only(Replaced, current, (args, kwargs))
        is_view = name == "__get__" and getattr(func.__self__, "__name__", "") in _VIEWS
        if self._suspended or (name in _METADATA and not is_view):
            return func(*args, **kwargs)
        if name in _READ_ON_HOST and len(args) > 1 and type(args[1]) is Tensor:
            args = args[0], args[1].cpu(), *args[2:]
        if func in _PRODUCTS and self._world.size > 1 and "out" not in kwargs:
            held = {at: x for at, x in enumerate(args) if id(x) in self._names}
            key = func, *((at, id(x)) for at, x in held.items())
            with self._suspend():
                if key not in self._function_modules:
                    self._function_modules[key] = _FunctionModule(func, held)
            product = self._function_modules[key]
            with contextlib.suppress(GraphBreak):
                rest = [None if at in held else x for at, x in enumerate(args)]
                return self._subgraph(product, product.forward, rest, kwargs, name)
        # Unlike `.data`, `detach` shares the version counter, by which `_on_whole` notices a write.
        func = Tensor.detach if func == _DATA.__get__ and id(args[0]) in self._names else func
        self._rounds_differently |= is_users(getattr(func, "default", func))
        if self._rounds_differently and decides_in_place(name) and type(args[0]) is Tensor:
            with self._suspend():
                if (first := first_ranks(self._world, f"the operand of {name}", args[0])) is not args[0]:
                    args[0].data.copy_(first)
        result = self._on_whole(func, args, kwargs)
        if not (self._rounds_differently and decides(name, result, kwargs)):
            return result
        with self._suspend():
            agreed = self._first_ranks(name, (args, kwargs))
        return self._on_whole(func, *agreed) if agreed else result

    def _first_ranks(self, name: str, arguments: object) -> Any:
        """The arguments with the first rank's values, or None if all ranks have those. Parameters always do."""
        what, changed = f"the operands of {name}{users_line(sys._getframe())}", []

        def first(x: Tensor) -> Tensor:
            if type(x) is not Tensor or (theirs := first_ranks(self._world, what, x)) is x:
                return x
            changed.append(x)
            return with_value(x, theirs)

        agreed = map_nest(arguments, Tensor, first)
        return agreed if changed else None

    def _call_function(self, cls: object, run: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A function that is given code may rerun it in backward, and must then find the parameters that it used."""
        if self._suspended:
            return run(*args, **kwargs)
        self._rounds_differently = True
        args, kwargs = _torch.tree_map_only(Replaced, current, (args, kwargs))
        leaves = _torch.tree_leaves((args, kwargs))
        expect_gradients([x for x in leaves if id(x) in self._names])
        if all(isinstance(x, Tensor) or is_atom(x) for x in leaves):
            return self._on_whole(run, args, kwargs)
        return run(*args, **kwargs)

    def _on_whole(self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> Any:
        if any(id(x) in self._names for x in _torch.tree_leaves((args, kwargs))):
            args, kwargs = map_nest((args, kwargs), Tensor, self._whole)
        result = function(*args, **kwargs)
        with self._suspend():
            for key, (parameter, whole, version) in self._copies.items():
                if _torch.version(whole) != version:
                    parameter.value.write_back(whole)
                    self._state.setup.store.after_write()
                    self._copies[key] = parameter, whole, _torch.version(whole)
        return result

    def _gather(self, parameter: DTensor) -> LocalReshard:
        mesh, stored = self._world.mesh, layout_of(parameter)
        replicas = tuple(axis for axis, placement in enumerate(stored) if placement == REPLICATED)
        handling = Handling(True, offloaded=self._state.setup.options.offloads_weights, replicas=replicas)
        move = Move.between(stored, replicated(mesh), tuple(parameter.shape), mesh, replicas=replicas)
        return LocalReshard([move], self._names[id(parameter)], handling)

    def _whole(self, tensor: Any) -> Tensor:
        if id(tensor := current(tensor)) not in self._names:
            return tensor
        if self._sources.get(id(tensor)) is not tensor.value:
            self._sources[id(tensor)] = tensor.value
            with self._suspend(), torch.set_grad_enabled(self._trains):
                self._require_same_place(self._names[id(tensor)])
                self._state.placed[id(tensor)] = tensor
                with self._world.running_collectives():
                    (whole,) = self._gather(tensor)(self._step, tensor)
                self._copies[id(tensor)] = tensor, whole, _torch.version(whole)
        return self._copies[id(tensor)][1]

    def _deliver(self, result: Any, call: Call, outputs: str) -> Any:
        rows = call.rows
        if rows is None and outputs != "sharded":
            return result

        def convert(x: Tensor) -> Tensor:
            if outputs == "sharded":
                return as_dtensor(self._world, x.contiguous(), replicated(self._world.mesh), tuple(x.shape))
            return rows.own_of_whole(self._step, x, "an output") if x.ndim and len(x) == rows.total else rows.shared(x)

        flattener = Flattener()
        spec = flattener.flatten(result)
        feeds: dict[int, list[int]] = {number: [] for number in range(len(flattener.tensors))}
        tensors = with_entries(self._world, [*map(convert, flattener.tensors)], flattener.paths, feeds)
        return unflatten(spec, tensors, dict(enumerate(flattener.objects)))

    def _describer(self) -> Callable[[], Plan]:
        """A function that makes this call's Plan, and keeps none of its tensors alive."""
        breaks = tuple((self._paths.get(module, ""), str(why)) for module, why in self._breaks.items())
        copied = [self._names[key] for key in self._copies]
        return functools.cache(functools.partial(_describe, self._state, self._plans, breaks, copied))


def _describe(state: ModelState, plans: list[Plan], breaks: tuple[tuple[str, str], ...], copied: list[str]) -> Plan:
    target, world = state.setup.target, state.world
    named: dict[str, Any] = own_parameters(state.model)
    sizes = {name: _torch.local_tensor(p).nbytes for name, p in named.items()}
    memory = target.optimizer.resting_memory(
        [(sizes[name], p) for name, p in named.items()], world.device.type == "cpu"
    )
    memory["gathered weights"] = sum(named[name].nbytes for name in copied if named[name].nbytes > sizes[name])
    axes = tuple(range(len(world.mesh)))
    gathers = [Collective(name, "forward", "all_gather", axes, named[name].nbytes - sizes[name]) for name in copied]
    stays_whole = Outcome(accumulation.TITLE, False, "a model that runs partly in Python takes its batch whole")
    rest = dataclasses.replace(
        blank_plan(target),
        shapes={name: tuple(p.shape) for name, p in named.items()},
        stored={name: layout_of(p) for name, p in named.items()},
        computed=dict.fromkeys(copied, replicated(world.mesh)),
        breaks=breaks,
        measure=lambda: Usage(tuple(each for each in gathers if each.sent_bytes), memory, 0),
        generate=lambda: Code(optimizations=(stays_whole,) if target.accumulation else ()),
    )
    return join(plans, rest)
