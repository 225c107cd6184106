"""Runs a graph that `torch.compile` has made of a function on parameters, gradients or an optimizer's state.

Dynamo traces them as one device's tensors. Each call then takes the first of four ways that suits it:

1. Within an optimizer's step, a graph with products of one matrix is compiled for the rank that gets this matrix.
2. An elementwise graph is compiled for the rank's shards.
3. One on whole tensors is compiled for those. So is one whose numbers depend on being compiled, since it draws random
   numbers or rounds to quantized state. Its operands are gathered.
4. Any other runs operator by operator, as it would without `torch.compile`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.runtime.params.operators import drawing_alike, flat, is_elementwise, works_on_lists
from autopar.runtime.params.shards import Shards, own_part, whole_shards
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.updates.functions import MatrixFunction
from autopar.runtime.updates.low_bit import shards_behind
from autopar.runtime.updates.step import paused

aten = torch.ops.aten
_ALIASES = {aten.detach.default, aten.alias.default, aten.view.dtype}
_Likes = list[Shards | None]  # for each input or output, shards that it is laid out like


@dataclasses.dataclass
class _Facts:
    """What a graph does with inputs of certain shapes and layouts."""

    draws: bool = False
    is_elementwise: bool = True
    returns_view: bool = False
    written: list[int] = dataclasses.field(default_factory=list)
    drawn: dict[fx.Node, int] = dataclasses.field(default_factory=dict)  # each with the input that it is laid out like
    outputs: list[int | None] = dataclasses.field(default_factory=list)  # likewise


class _Survey(_torch.TorchDispatchMode):
    """Follows which input each tensor is laid out like. Tensors that have met elementwise share one list."""

    def __init__(self, facts: _Facts, fakes: Sequence[object], likes: _Likes) -> None:
        super().__init__()
        self.facts, self._likes = facts, likes
        self.inputs_behind = {x: [at] for at, x in enumerate(fakes) if isinstance(x, Tensor) and likes[at]}

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = op(*args, **(kwargs or {}))
        operands, results = flat([*args, *(kwargs or {}).values()]), flat([result])
        draws = torch.Tag.nondeterministic_seeded in op.tags
        self.facts.draws |= draws
        if op.namespace == "prim" or not _matrices([*operands, *results]):
            self.facts.is_elementwise &= not draws
        elif works_on_lists(op):
            for together in zip(*(x for x in (*args, result) if isinstance(x, list | tuple) and x), strict=True):
                self._meet(together)
        elif is_elementwise(op) or op in _ALIASES:
            self._meet([*operands, *results])
        else:
            self.facts.is_elementwise &= draws and not any(isinstance(x, Tensor) for x in operands)
        return result

    def _meet(self, values: Sequence[object]) -> None:
        tensors = _matrices(values)
        inputs = sorted({at for x in tensors for at in self.inputs_behind.get(x, ())})
        likes = [like for at in inputs if (like := self._likes[at])]
        is_alike = all(x.shape == tensors[0].shape for x in tensors) and all(x.is_like(likes[0]) for x in likes)
        self.facts.is_elementwise &= is_alike and (bool(inputs) or not tensors)
        self.inputs_behind |= dict.fromkeys(tensors, inputs[:1])


def _matrices(values: Sequence[object]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and x.ndim]


def _survey(graph: fx.GraphModule, inputs: Sequence[object], likes: _Likes) -> _Facts:
    facts, interpreter = _Facts(), fx.Interpreter(graph, garbage_collect_values=False)
    with _torch.no_dispatch_modes(), _torch.fake_mode(), torch.set_grad_enabled(torch.is_grad_enabled()):
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=x.device) if isinstance(x, Tensor) else x for x in inputs]
        drawing: list[fx.Node] = []
        with _Survey(facts, fakes, likes) as survey:
            interpreter.args_iter = iter(fakes)
            for node in graph.graph.nodes:
                drew, facts.draws = facts.draws, False
                outputs = interpreter.env[node] = interpreter.run_node(node)
                drawing += [node] * facts.draws
                facts.draws |= drew

    def input_behind(x: object) -> int | None:
        return next(iter(survey.inputs_behind.get(x, ())), None) if isinstance(x, Tensor) else None

    storages = {_torch.storage_id(x) for x in fakes if isinstance(x, Tensor)}
    made = [x for x in outputs if isinstance(x, Tensor) and not any(x is each for each in fakes)]
    facts.returns_view = any(_torch.storage_id(x) in storages for x in made)
    facts.written = [at for at, x in enumerate(fakes) if isinstance(x, Tensor) and _torch.version(x)]
    facts.outputs = [*map(input_behind, outputs)]
    facts.drawn = {node: at for node in drawing if (at := input_behind(interpreter.env[node])) is not None}
    facts.is_elementwise &= len(facts.drawn) == len(drawing) and not any(node.all_input_nodes for node in drawing)
    return facts


def _with_last_inputs(module: fx.GraphModule, nodes: Iterable[fx.Node]) -> fx.GraphModule:
    """A copy that is given the values of `nodes`, after its own inputs."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for node in nodes:
        with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
            copies[node].replace_all_uses_with(graph.placeholder(f"{node.name}_input"))
        graph.erase_node(copies[node])
    for node in graph.nodes:
        node.meta = {}
    return fx.GraphModule(module, graph)


class CompiledFunction:
    def __init__(self, graph: fx.GraphModule, backend: _torch.Backend) -> None:
        # Dynamo keeps tensors whose address is fixed, such as an optimizer's, in the graph.
        attributes = {node: operator.attrgetter(node.target)(graph) for node in graph.graph.find_nodes(op="get_attr")}
        self._held = {node: x for node, x in attributes.items() if isinstance(x, Tensor)}
        self._graph = _with_last_inputs(graph, self._held)
        self._backend = backend
        self._facts: dict[Hashable, _Facts | None] = {}
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._of_matrix = MatrixFunction(self._graph, lambda *inputs: self._compile([])(*inputs))

    def __call__(self, *given: object) -> object:
        inputs = [*given, *self._held.values()]
        if (results := self._of_matrix.record(*inputs)) is not None:
            return results
        values = [x.value for each in inputs for x in _torch.inner_tensors(each) if isinstance(x, ParallelTensor)]
        if not (values and _may_compile(inputs, values)):
            return self._graph(*inputs)
        likes = [*map(shards_behind, inputs)]
        if (facts := self._facts_for(inputs, likes)) is None or facts.returns_view:
            return self._graph(*inputs)
        recorder, is_whole = values[0].store.recorder, all(x.is_whole for x in values)
        must_compile = facts.draws or any(map(_torch.wraps_tensors, inputs))
        are_numbers = all(like or not getattr(x, "shape", ()) for x, like in zip(inputs, likes, strict=True))
        on_shards = facts.is_elementwise and are_numbers and not is_whole
        is_recorded = recorder and (recorder.has_work or not facts.is_elementwise)
        if not must_compile and (is_recorded or not (on_shards or is_whole)):
            return self._graph(*inputs)
        with paused():
            return self._run(inputs, values, facts, likes if on_shards else None)

    def _facts_for(self, inputs: Sequence[Any], likes: _Likes) -> _Facts | None:
        sizes = (x.shape if isinstance(x, Tensor) else x if isinstance(x, int) else None for x in inputs)
        key = *sizes, *(like and (like.layout, like.mesh) for like in likes)
        if key not in self._facts:
            try:
                self._facts[key] = _survey(self._graph, inputs, likes)
            except Exception:  # it reads a value, or has control flow of its own
                self._facts[key] = None
        return self._facts[key]

    def _run(self, inputs: Sequence[Any], values: list[Shards], facts: _Facts, likes: _Likes | None) -> list[object]:
        """On shards that are laid out as `likes`, or else on whole tensors."""
        first = values[0]
        written = [x for at in facts.written for x in _torch.inner_tensors(inputs[at]) if isinstance(x, ParallelTensor)]
        if written:
            first.store.before_write()
        plain = {x: x.local if likes else x.read() for x in dict.fromkeys(values)}

        def unwrap(x: object) -> object:
            return plain[x.value] if isinstance(x, ParallelTensor) else x

        def operand_for(x: Any, like: Shards | None) -> object:
            if like and _torch.wraps_tensors(x) and not like.local.numel():  # quantized state cannot be empty
                return like.local.new_empty(like.local.shape, dtype=x.dtype)
            return _torch.map_inner_tensors(unwrap, x, like.local.shape if like else None)

        operands = [*map(operand_for, inputs, likes or [None] * len(inputs))]
        with drawing_alike(first) if facts.draws and not all(x.is_own for x in values) else contextlib.nullcontext():
            drawn = self._draw(facts, likes) if likes and facts.drawn else []
            outputs = self._compile([*facts.drawn] if drawn else [])(*operands, *drawn)
        for x in written:
            if not (likes or x.value.is_whole):
                x.value.write_back(plain[x.value])
            x.value.note_write("compiled")
            torch.autograd.graph.increment_version(x)

        def wrap(x: object, behind: int | None) -> object:
            if same := [given for given, operand in zip(inputs, operands, strict=True) if operand is x]:
                return same[0]
            if not isinstance(x, Tensor) or (likes and behind is None):
                return x
            like = likes[behind] if likes and behind is not None else None
            return ParallelTensor.of(like.like(x.contiguous()) if like else whole_shards(first.store, x))

        return [*map(wrap, outputs, facts.outputs)]

    def _draw(self, facts: _Facts, likes: _Likes) -> list[Tensor]:
        """The rank's shards of the random numbers. Inductor's depend on just a seed and an element's index."""
        if (key := ("draws", *facts.drawn)) not in self._compiled:
            graph = fx.Graph()
            graph.output([graph.node_copy(node) for node in facts.drawn])
            self._compiled[key] = torch.compile(fx.GraphModule(self._graph, graph).forward, backend=self._backend)
        shards = [like for at in facts.drawn.values() if (like := likes[at])]
        return [own_part(x.world, whole, x.layout) for x, whole in zip(shards, self._compiled[key](), strict=True)]

    def _compile(self, drawn: Sequence[fx.Node]) -> Callable[..., Any]:
        if (key := (*drawn,)) not in self._compiled:
            self._compiled[key] = torch.compile(_with_last_inputs(self._graph, drawn).forward, backend=self._backend)
        return self._compiled[key]


def _may_compile(inputs: Sequence[object], values: Sequence[object]) -> bool:
    """Only the operators of a parallel tensor know of views, gradients, and values that differ between the ranks."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    if any(x.ndim and not (isinstance(x, ParallelTensor) or _torch.wraps_tensors(x)) for x in tensors):
        return False
    return all(
        type(x) is Shards and not (x.is_partial or x.per_rank or x.order or x.follows_update or x.local.is_sparse)
        for x in values
    )
