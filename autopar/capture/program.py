"""Captures one call of a model as a functional FX graph, with all that is needed to stand in for that call."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx import Graph, Node

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.structure import Flattener, Spec, unflatten
from autopar.capture.arguments.unread import refuse_unread
from autopar.capture.builder import SLOT, Setting
from autopar.capture.call_log import LoggedCall, outline_of, with_names
from autopar.capture.guards import Guard, Values
from autopar.capture.python_calls import TakesDerivatives
from autopar.capture.python_state.edits import apply_edits
from autopar.capture.python_state.held import HeldTensors, is_users
from autopar.capture.python_state.reads import Reads
from autopar.capture.running import (
    refuse_escapes,
    run_on_stand_ins,
)
from autopar.capture.stand_ins.effects import Effect
from autopar.capture.stand_ins.sharing import Apartness, OutputView, find_views, storages_of
from autopar.capture.symbols import SYMBOLIC, Symbols
from autopar.capture.tracer import Tracer
from autopar.errors import GraphBreak
from autopar.ir.graph import has_one_result, is_parameter, name_of, outputs_of, role_of, type_of
from autopar.ir.sizes import map_nest
from autopar.runtime.call.backward import Feeds
from autopar.runtime.call.inputs import input_layout
from autopar.runtime.comm.copies import beside_the_queue
from autopar.runtime.params.replaced import current
from autopar.util.strides import Order, gaps_of, order_from

aten = torch.ops.aten


@dataclass(frozen=True)
class Program:
    """A captured call. Its placeholders are the model's tensors, the call's tensors and others, in that order.

    The graph returns the results, then the new values of the placeholders in `written`, then assertions.
    """

    graph: Graph
    state: Reads  # the Python values that the call has read. The graph serves only while they hold.
    # For each of the placeholders before and after the call's: the read that gives it, or else the tensor itself.
    held: list[int | Tensor]
    others: list[int | Tensor]
    constants: list[Tensor]  # the values of `others` at capture, which all ranks must share
    spec: Spec  # of the return value, the edits to the model's attributes, and the call's objects afterwards
    passed_on: dict[int, int]  # tensors in `spec` that are simply a placeholder's tensor, and so are not results
    num_results: int
    written: list[int]
    loss: int | None  # which result
    orders: list[Order]  # per result
    views: list[OutputView]
    apartness: Apartness
    calls: list[LoggedCall]  # with formulas for the symbols
    effects: list[Effect]
    names: list[str]  # per result
    feeds: Feeds
    kept: bool  # whether the call stores a tensor that it has computed on the model
    has_edits: bool  # whether it changes any Python object that outlives it
    draws: bool  # random numbers, from torch's generator
    guards: list[Guard]
    guard_sources: list[Node]
    numbers: list[Any]  # the formulas of the sizes in `spec`
    symbols: Symbols | None
    breaks: list[dict[str, Any]]
    need_gradients: list[int]  # the placeholders on which `forward` calls `requires_grad_`
    num_copied_blocks: int  # those whose nodes are copies of an equal block's

    @functools.cached_property
    def guards_need_ranks(self) -> bool:
        """Whether a guard's value is the first rank's to tell, since it depends on the seed or on rounding."""
        return any(guard.draws or guard.is_rounded for guard in self.guards)

    def sources(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The placeholders' tensors. `state` must have been checked."""
        values = self.state.values
        return [values[x] if isinstance(x, int) else current(x) for x in (*self.held, *inputs, *self.others)]

    def objection(self, call: Call) -> GraphBreak | None:
        """Why the graph cannot serve arguments that are, or overlap, other objects. `state` must have been checked."""
        return self.apartness.objection(call, self.state.ids, lambda: self.sources(call.tensors))

    def check_guards(
        self, sources: Sequence[Tensor], values: Values, numbers: tuple[object, ...]
    ) -> tuple[object, ...] | None:
        """None unless the model's Python code would take the captured path for these tensors.

        Otherwise the call's `numbers`, followed by those that are measured on its data.
        """
        values.sizes = self.symbols.sizes_for(numbers) if self.symbols else None
        values.known.update(zip(self.guard_sources, sources, strict=True))
        with beside_the_queue(values.known[node] for guard in self.guards for node in guard.placeholders):
            return self._check_guards(values, numbers)

    def _check_guards(self, values: Values, numbers: tuple[object, ...]) -> tuple[object, ...] | None:
        for guard in self.guards:
            measured = guard.read(values, numbers)
            if guard.is_symbol and self.symbols:
                numbers = *numbers, measured
                if (sizes := self.symbols.sizes_for(numbers)) is None:
                    return None
                values.sizes = sizes
            elif not guard.holds(measured):
                return None
        return numbers

    def finish(self, results: Sequence[Tensor], sources: Sequence[Tensor], call: Call, sizes: Any) -> Any:
        """Do to the model and the arguments what the call does, and build its return value."""
        remaining = iter(results)
        count = self.num_results + len(self.passed_on)
        tensors = [sources[self.passed_on[i]] if i in self.passed_on else next(remaining) for i in range(count)]
        for view in () if call.rows else self.views:
            (sizes.fill(view) if self.symbols else view).restore(tensors, sources)
        numbers = sizes.fill(self.numbers) if self.numbers else ()
        value, edits, _ = unflatten(self.spec, tensors, dict(enumerate(call.objects)), numbers, call.given)
        apply_edits(edits, self.state)
        for effect in self.effects:
            effect.perform()
        return value


def find_loss(output: object) -> Tensor | None:
    """A model's loss is its scalar return value, its `["loss"]` or its `.loss`."""
    if not isinstance(output, Tensor):
        output = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return output if isinstance(output, Tensor) and output.numel() == 1 and output.is_floating_point() else None


def hooked_module(model: torch.nn.Module) -> str | None:
    """Why a graph of `model` would lose a hook, if it would. A user's hook may do anything, so it runs in Python."""
    for name, module in model.named_modules():
        for hook in filter(is_users, _torch.forward_hooks(module) if name else ()):
            return f"{name} has a forward hook{_place_of(hook)}."
        if name and _torch.has_backward_hooks(module):
            return f"{name} has a backward hook."
    return None


def global_hook(model: torch.nn.Module) -> str | None:
    """As `hooked_module`, for the hooks on all modules."""
    hooks = [hook for hook in _torch.global_hooks() if not _torch.only_watches(hook)]
    return f"There is a hook on all modules{_place_of(hooks[0])}." if hooks and [*model.children()] else None


def _place_of(hook: Callable[..., object]) -> str:
    code = getattr(hook, "__code__", None)
    return f" (at {code.co_filename}:{code.co_firstlineno})" if code else ""


def capture(model: torch.nn.Module, forward: Callable[..., object], call: Call, setting: Setting) -> Program:
    """Trace `forward` under the current grad mode and autocast. The model and the arguments are left as they were."""
    first_effects: list[Effect] = []
    while True:
        try:
            program = _capture(model, forward, call, setting)
            break
        except TakesDerivatives:
            setting = setting._replace(differentiates=True)
        except _TraceAgain as again:
            first_effects += again.effects
            setting = setting._replace(is_repeat=True, has_gaps=again.with_gaps)
        setting = setting._replace(symbols=setting.symbols and setting.symbols.anew())

    repeated = collections.Counter(effect.text for effect in program.effects)
    for effect in first_effects:  # such as a warning that is given once
        repeated[effect.text] -= 1
        if repeated[effect.text] < 0:
            effect.perform()
    if not setting.inline and program.state.hold():
        with _torch.real_tensors():
            objection = program.objection(call) or program.apartness.shared_write(program.sources(call.tensors))
        if objection:
            raise objection
    return program


class _TraceAgain(Exception):
    """Only a second trace tells what happens in every call from what happens in the first."""

    def __init__(self, effects: list[Effect], with_gaps: bool) -> None:
        self.effects = effects
        self.with_gaps = with_gaps


def _capture(model: torch.nn.Module, forward: Callable[..., object], call: Call, setting: Setting) -> Program:
    held, symbols = HeldTensors(model), setting.symbols
    trace = run_on_stand_ins(model, forward, call, setting, held)
    tracer, watcher, output, edits, objects, given, conditions = trace
    recorder = watcher.recorder

    if tracer.expert_loops:
        tracer.expert_loops.require_none_kept()
    if tracer.holds_objects:  # a hook or a custom function may read any of them later
        refuse_unread(given)
    flattener = Flattener(known=objects, opaque=recorder.numbers, given=given)
    spec = flattener.flatten((output, edits, tuple(objects)))
    refuse_escapes(trace, flattener)
    tensors = [tracer.fake(x) for x in flattener.tensors]
    pinned = {*map(id, flattener.passed_along), *(id(holder) for holder, _ in call.variables)}

    placeholders = list(tracer.sources)
    position = {id(fake): number for number, fake in enumerate(tracer.sources.values())}
    passed_on = {i: position[id(x)] for i, x in enumerate(tensors) if id(x) in position}
    results = [x for i, x in enumerate(tensors) if i not in passed_on]
    written = [i for i, fake in enumerate(tracer.sources.values()) if tracer.slot(fake).version]
    slots = {tracer.slot(fake): at for at, (x, fake) in enumerate(tracer.sources.items()) if not is_parameter(x)}
    views = find_views([*map(tracer.slot, tensors)], slots)
    inputs = range(len(held.tensors), len(held.tensors) + len(call.tensors))
    aliased = [*written, *passed_on.values(), *(view.base for view in views if view.of_source)]
    gaps = [*map(gaps_of, call.tensors)] if tracer.reads_strides or any(at in inputs for at in aliased) else None
    needs_gaps = any(gaps or ())
    is_unsure = bool(tracer.effects or watcher.library_looked_outside) and not setting.is_repeat
    if is_unsure or (needs_gaps and not setting.has_gaps):
        raise _TraceAgain([] if setting.is_repeat else tracer.effects, needs_gaps)
    updates = [tracer.read(tracer.sources[placeholders[i]]) for i in written]
    tracer.graph.output([*map(tracer.read, results), *updates, *tracer.assertions])
    for node in placeholders:
        real, role, name = tracer.values.known[node], role_of(node), name_of(node)
        if isinstance(real, DTensor) and role == "state" and node.users:
            raise GraphBreak(f"The model uses a DTensor that is neither a parameter nor an argument: {name}.")
        if node.users and len(_torch.layers_of(real)) > 1:
            raise GraphBreak("The model uses a tensor of a torch.func transform that is not an argument.")
        if role == "input" and (layout := input_layout(real)):
            node.meta["layout"] = layout

    # Passes change the graph, so the guards get a copy of their own.
    copied: dict[Node, Node] = {}
    if tracer.guards:
        (guard_graph := Graph()).graph_copy(tracer.graph, copied)
        if symbols:
            symbols.lower(guard_graph)
    for number in written:
        _read_from_copy(tracer, placeholders[number])
    loss, first_other = find_loss(output), len(held.tensors) + len(call.tensors)

    def origin(position: int) -> int | Tensor:
        node = placeholders[position]
        if (read := recorder.numbers.get(id(real := tracer.real(tracer.sources[node])))) is not None:
            value = tracer.values.known[node]
            return read if value is real else value  # a tensor that was built lazily has been computed
        is_needed = node.users or is_parameter(node) or position in passed_on.values()
        return tracer.values.known[node] if is_needed else torch.empty(0, dtype=real.dtype)

    state = recorder.finish(None if tracer.holds_objects else pinned)
    state.conditions += conditions
    calls = _logged_calls(tracer, output)
    apartness = Apartness(
        compares_tensors=watcher.compares_identity,
        gaps=gaps,
        written=written,
        read=[at for at, node in enumerate(placeholders) if node.users and at not in written],
        writes_inputs=any(at in inputs for at in written),
        written_storages={*storages_of([tracer.values.known[placeholders[at]] for at in written if at not in inputs])},
    )
    return Program(
        graph=tracer.graph,
        state=state,
        held=[*map(origin, range(len(held.tensors)))],
        others=[*map(origin, range(first_other, len(placeholders)))],
        constants=[
            tracer.values.known[x]
            for x in placeholders[first_other:]
            if role_of(x) == "state" and len(_torch.layers_of(tracer.values.known[x])) == 1
        ],
        feeds=_feeds(outputs_of(tracer.graph)[: len(results)]),
        spec=spec,
        has_edits=bool(edits),
        passed_on=passed_on,
        num_results=len(results),
        written=written,
        kept=any(path.startswith("[1]") for i, path in enumerate(flattener.paths) if i not in passed_on),
        loss=next((i for i, x in enumerate(results) if x is loss), None),
        orders=[order_from(*map_nest(([*x.shape], x.stride()), SYMBOLIC, _torch.present_value)) for x in results],
        views=symbols.formulate(views) if symbols else views,
        apartness=apartness,
        calls=symbols.formulate(calls) if symbols else calls,
        effects=tracer.effects,
        names=[_result_name(path) for i, path in enumerate(flattener.paths) if i not in passed_on],
        draws=any("random" in node.meta for node in tracer.graph.nodes),
        guards=[dataclasses.replace(guard, node=copied[guard.node]) for guard in tracer.guards],
        guard_sources=[copied[node] for node in placeholders] if copied else [],
        numbers=symbols.formulate(flattener.numbers) if symbols else [],
        symbols=symbols,
        breaks=tracer.breaks,
        need_gradients=[at for at, node in enumerate(placeholders) if "sets_requires_grad" in node.meta],
        num_copied_blocks=tracer.num_copied_blocks,
    )


def _logged_calls(tracer: Tracer, output: object) -> list[LoggedCall]:
    end = outline_of(output, lambda x: vars(x).get(SLOT, "a tensor")), [effect.text for effect in tracer.effects]
    named = {
        tracer.slot(x): name_of(node) for node, x in tracer.sources.items() if not name_of(node).startswith("constant")
    }
    return with_names([*tracer.calls, LoggedCall("return", end, "the end of forward")], named)


def _result_name(path: str) -> str:
    """From its path in `spec`: its place in the return value, or the attribute that keeps it."""
    return re.sub(r"^\[0\]|^\[1\]\.\d+\[1\]", "", path).lstrip(".")


def _feeds(results: Any) -> Feeds:
    numbers = {node: number for number, node in enumerate(results)}
    nearest: dict[Node, frozenset[int]] = {}
    for node in results[0].graph.nodes if results else ():
        if node.op != "output" and (not has_one_result(node) or type_of(node).requires_grad):
            inputs = (x for x in node.all_input_nodes if x in nearest)
            nearest[node] = frozenset().union(*({numbers[x]} if x in numbers else nearest[x] for x in inputs))
    in_order = sorted(enumerate(results), key=lambda pair: pair[1])
    return {number: sorted(nearest[node]) for number, node in in_order if node in nearest}


def _read_from_copy(tracer: Tracer, placeholder: Node) -> None:
    """The tensor will be overwritten after the forward pass, and backward may still need its old value."""
    with tracer.graph.inserting_after(next(reversed(tracer.sources))):
        copy = tracer.emit(aten.clone.default, (placeholder,), {}, type_of(placeholder))
    placeholder.replace_all_uses_with(copy, lambda user: user is not copy)
