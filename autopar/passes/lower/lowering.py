"""Writes the sharded graph as the FX graph that one rank runs. Only from here on is the rank known.

y: P = linear(x, w)         y = F.linear(x, w)
z: R = reshard y       ->   z = all_reduce(step, y)
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from autopar.ir import nodes as ir
from autopar.ir.graph import named
from autopar.ir.layout import Split, local_shape
from autopar.ir.operators import Hole
from autopar.ir.route import communicates, hop_kinds
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import as_planned, map_nest
from autopar.passes.lower.binder import Binder
from autopar.rules import factors_of
from autopar.runtime.call.executor import lazy_output
from autopar.runtime.nodes.local_call import LocalCall
from autopar.runtime.nodes.products import accumulating_linear, products, sharing_a_gather, weight_gradients
from autopar.runtime.nodes.region import CodeCache, Region
from autopar.runtime.nodes.replay import Segment, Tapes, rerun
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.runtime.nodes.tiled import TiledCall, TiledStretch
from autopar.runtime.step import drawing

Call = tuple[Any, Sequence[Any], dict[str, Any]]
aten = torch.ops.aten
_SEVERAL_OPERATORS = ir.Linears, ir.Compiled, ir.Tiled
# The host calls torch's own function in half the time of the same operator in `torch.ops`.
_FUNCTIONS: dict[object, Callable[..., object]] = {
    aten.add.Tensor: torch.add,
    aten.addmm.default: torch.addmm,
    aten.cat.default: torch.cat,
    aten.gelu.default: F.gelu,
    aten.layer_norm.default: torch.layer_norm,
    aten.linear.default: F.linear,
    aten.mul.Tensor: torch.mul,
    aten.permute.default: torch.permute,
    aten.relu.default: torch.relu,
    aten.reshape.default: torch.reshape,
    aten.transpose.int: torch.transpose,
}


def lower(graph: ShardedGraph, binder: Binder, cache: CodeCache, name: str = "GraphModule") -> GraphModule:
    """The result takes a Step and then the graph's inputs. Their placeholders say what a dry run should pass."""
    users = ir.users(graph.nodes)
    inputs = (x.value for x in graph.inputs if x.role == "input" and x.value not in graph.outputs)
    sliced = {x for x in inputs if all(map(ir.only_slices, users[x]))}  # so a rank need upload only its part
    lowering = _Lowering(binder, cache, None, sliced)
    module = lowering.module([each.value for each in graph.inputs], graph.nodes, graph.outputs, name)
    placeholders = module.graph.find_nodes(op="placeholder")[1:]
    for placeholder, (value, role, label, on_host) in zip(placeholders, graph.inputs, strict=True):
        kind, layout = value.planned
        shape = local_shape(layout, kind.shape, graph.mesh, binder.rank.coordinate)
        placeholder.meta = {"role": role, "name": label, "type": kind._replace(shape=shape)}
        placeholder.meta |= {"only_sliced": value in sliced, "on_host": on_host}
    return module


def _method(method: Callable[..., Any], name: str) -> Callable[..., object]:
    return named(lambda *args: method(*args), name)


class _Lowering:
    """Lowers a graph and the smaller ones within it. Those of one region look their calls up in `slots`."""

    def __init__(
        self, binder: Binder, cache: CodeCache, slots: list[Any] | None = None, sliced_inputs: Container[ir.Value] = ()
    ) -> None:
        self._binder, self._cache, self._slots = binder, cache, slots
        self._sliced_inputs = sliced_inputs
        # A recomputation runs the very objects that the forward pass has run.
        self.reshard, self._region = functools.cache(self._local_reshard), functools.cache(self._make_region)

    def _key(self, bound: Any) -> object:
        if self._slots is None:
            return bound
        self._slots.append(bound)
        return len(self._slots) - 1

    def _local_reshard(self, node: ir.Reshard) -> LocalReshard:
        pairs = zip(node.inputs, node.outputs, strict=True)
        moves = [
            self._key(self._binder.move(old, new, new in node.fresh, node.handling.replicas)) for old, new in pairs
        ]
        return LocalReshard(moves, node.module, node.handling)

    def _make_region(self, node: ir.Compiled) -> Region:
        slots: list[Any] = []
        inner = _Lowering(self._binder, self._cache, slots)
        graph = inner.module(node.inputs, node.body, node.outputs)
        reshards = [x for each in node.body if isinstance(x := getattr(each, "reshard", each), ir.Reshard)]
        moved = {inner.reshard(x).moves[0]: x.outputs[0].type.shape for x in reshards}
        shapes = [x.type.shape for x in node.inputs], moved
        numbers = {x: n for n, x in enumerate([*node.inputs, *ir.producers(node.body)])}
        links = [(type(x), [*map(numbers.get, x.inputs)], getattr(x, "flipped", 0)) for x in node.body]
        wiring = repr((links, [x.type[1:] for x in node.inputs], [*map(numbers.get, node.outputs)]))
        return Region(graph.forward, slots, wiring, node.module, node.sources, shapes, self._cache)

    def _tiled(self, node: ir.Tiled) -> TiledStretch:
        numbers = {x: number for number, x in enumerate([*node.arguments, *ir.producers(node.body)])}
        last_use = {x: op for op in node.body for x in op.inputs + op.outputs if x not in node.outputs}
        calls = [
            TiledCall(
                self._binder.operator(op),
                [numbers[x] for x in op.inputs],
                [numbers[x] for x in op.outputs],
                node.dims[op.outputs[0]] or 0,
                [numbers[x] for x, last in last_use.items() if last is op],
            )
            for op in node.body
        ]
        outputs, flows = [numbers[x] for x in node.outputs], [x.type.requires_grad for x in node.outputs]
        dims = [node.dims[x] for x in node.arguments], [node.dims[x] or 0 for x in node.outputs]
        return TiledStretch(calls, outputs, flows, *dims, node.length, node.module)

    def _segments(self, frees: Sequence[ir.Free]) -> dict[ir.Node, Segment]:
        segments: dict[Any, Segment] = {}
        for free in frees:
            if free.offloads:
                segments[free] = Segment(free.module, None)
            elif free.regathers:
                segments[free] = Segment(free.module, self.reshard(free.replay[0]).again)
            else:
                segments[free] = Segment(
                    free.module, rerun(self.module(free.sources, free.replay, free.values).forward)
                )
        for free in frees:
            segments[free].prefetch = segments.get(free.prefetch)
        return segments

    def module(
        self, inputs: Sequence[ir.Value], nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], name: str = "Part"
    ) -> GraphModule:
        graph = Graph()
        step = graph.placeholder("step")
        env: dict[ir.Value, Any] = {x: graph.placeholder(x.name) for x in inputs}
        for placeholder in env.values():
            placeholder.target = placeholder.name  # two layouts of one value have one name
        frees = [node for node in nodes if isinstance(node, ir.Free)]
        segments, tapes = self._segments(frees), graph.call_function(Tapes, (step,)) if frees else None
        member_of = {node: segments[free] for free in frees if not free.regathers for node in free.replay}
        reads: dict[ir.Node, list[Segment]] = collections.defaultdict(list)
        for free in frees:
            for reader in free.readers:
                (segments[reader].needs if reader in segments else reads[reader]).append(segments[free])

        read = {*outputs, *(x for node in nodes for x in node.inputs)}
        for node in nodes:
            if isinstance(node, ir.Free):
                sources, values = ([env[x] for x in side] for side in (node.sources, node.values))
                graph.call_function(_dropping(segments[node]), (tapes, sources, values))
                continue
            # A recomputation lacks the tokens of deferred gradients.
            target, args, kwargs = self._call(node, step, [env[x] if x.layout else env.get(x) for x in node.inputs])
            if (node in member_of or node in reads) and _may_save(node):
                target, args = _saving(target, member_of.get(node), reads[node]), (tapes, *args)
            new = graph.call_function(target, tuple(args), kwargs)
            handling = getattr(getattr(node, "reshard", node), "handling", ir.Handling())
            new.meta = {"of_parameters": handling.of_parameters} if handling.of_parameters else {"module": node.module}
            new.meta["computes"] = isinstance(node, ir.Op | ir.Linears | ir.Compiled | ir.Tiled)
            for number, value in enumerate(node.outputs):
                if value in read:
                    env[value] = graph.call_function(operator.getitem, (new, number)) if _is_tuple(node) else new
                    env[value].meta |= {"value": value} if isinstance(node, ir.Op | ir.Linears) else {}
        graph.output([env[x] for x in outputs])
        return GraphModule(torch.nn.Module(), graph, name)

    def _call(self, node: ir.Node, step: Node, xs: list[Any]) -> Call:
        match node:
            case ir.Op():
                return self._operator(node, step, xs)
            case ir.Reshard() if node.inputs[0] in self._sliced_inputs:
                return _method(self.reshard(node).and_upload, _reshard_name(node)), (step, *xs), {}
            case ir.Reshard():
                return _method(self.reshard(node), _reshard_name(node)), (step, *xs), {}
            case ir.Start(reshard=reshard):
                return _method(self.reshard(reshard).start, f"start_{_reshard_name(reshard)}"), (step, *xs), {}
            case ir.Wait(reshard=reshard):
                return _method(self.reshard(reshard).wait, f"wait_{_reshard_name(reshard)}"), xs, {}
            case ir.WeightGradients():
                return weight_gradients, xs, {}
            case ir.GatheringLinears():
                calls = [(self._binder.operator(part), len(part.inputs)) for part in node.parts]
                return (
                    _method(functools.partial(sharing_a_gather, calls, node.module), "gathering_linears"),
                    (step, *xs),
                    {},
                )
            case ir.AccumulatingLinear():
                return accumulating_linear, (step, node.flipped[0], *xs), {}
            case ir.Linears():
                return products, (xs[0], node.flipped, node.biased, *xs[1:]), {}
            case ir.Compiled():
                return self._region(node), (step, *xs), {}
            case ir.Tiled():
                return _method(self._tiled(node).run, "in_tiles"), (step, *xs), {}
        assert isinstance(node, ir.Lazy)
        body = self.module([*dict.fromkeys(node.inputs)], node.body, node.outputs).forward
        frozen = [x.is_weight and not x.type.requires_grad for x in dict.fromkeys(node.inputs)]
        dtype, needs_all_ranks = node.outputs[0].type.dtype, any(map(_communicates, node.body))
        defer = functools.partial(lazy_output, body, frozen, dtype, needs_all_ranks)
        return _method(defer, "lazy_output"), (step, *dict.fromkeys(xs)), {}

    def _operator(self, node: ir.Op, step: Node, xs: list[Node]) -> Call:
        def fill(hole: Hole) -> Node:
            is_operand = isinstance(hole.key, int)
            return xs[hole.key] if is_operand else step.graph.call_method("fill", (step, hole.key, node.module))  # type: ignore[index]

        key, name = self._key(self._binder.operator(node)), node.signature.target.__name__.split(".")[0]
        if isinstance(key, LocalCall) and not _can_be_written(key.args):
            target, args, kwargs = _method(key, name), (step, node.module, *xs), {}
        elif isinstance(key, LocalCall):
            target, (args, kwargs) = key.target, map_nest((key.args, key.kwargs), Hole, fill)
            target = _FUNCTIONS.get(target, target)
        else:
            target, args, kwargs = (
                named(lambda step, *xs: step.lookup(key)(step, *xs), name),
                (step, node.module, *xs),
                {},
            )
        if node.random is None:
            return target, args, kwargs
        # Replicas draw alike, and shards do not.
        axes = [axis for axis, split in enumerate(node.sharding.splits) if split]
        return named(drawing(target, node.random, axes), name), (step, *args), kwargs


def _can_be_written(argument: Any) -> bool:
    """Whether FX can write it into a graph's code, which knows none of our classes."""
    if isinstance(argument, list | tuple) and not hasattr(argument, "_fields"):
        return all(map(_can_be_written, argument))
    return isinstance(argument, Hole) or not type(argument).__module__.startswith("autopar.")


def _reshard_name(node: ir.Reshard) -> str:
    forward, backward = ("_".join(hop_kinds(hops)) for hops in node.routes)
    return forward or (f"backward_{backward}" if backward else "local")


def _communicates(node: ir.Node) -> bool:
    """Whether it may at any sizes. Two splits that agree at the planned ones may part at others."""
    if isinstance(node, ir.Reshard):
        pairs = zip(node.inputs[0].layout, node.outputs[0].layout, strict=True)
        return communicates(node.routes[0]) or any(a != b and type(a) is type(b) is Split for a, b in pairs)
    assert isinstance(node, ir.Op)
    readings = factors_of(as_planned(node.signature)) if node.sharding.factors else ()
    mixing = readings[node.sharding.reading].mixing if readings else frozenset()
    return bool(node.sharding.algorithm) or not mixing.isdisjoint(node.sharding.factors)


def _is_tuple(node: ir.Node) -> bool:
    """Whether the node's call returns a sequence of its outputs."""
    if isinstance(node, ir.Reshard | ir.Wait):
        return (node.reshard if isinstance(node, ir.Wait) else node).handling.of_parameters
    return not node.signature.single if isinstance(node, ir.Op) else isinstance(node, _SEVERAL_OPERATORS)


def _may_save(node: ir.Node) -> bool:
    computes = isinstance(node, _SEVERAL_OPERATORS) or (isinstance(node, ir.Op) and not node.is_view)
    return computes and any(x.type.requires_grad for x in node.outputs)


def _saving(
    target: Callable[..., object], member_of: Segment | None, reads: Sequence[Segment]
) -> Callable[..., object]:
    def saving(tapes: Tapes, *args: object, **kwargs: object) -> object:
        return tapes.saving(member_of, reads, functools.partial(target, *args, **kwargs))

    return named(saving, target.__name__.split(".")[0])


def _dropping(segment: Segment) -> Callable[..., None]:
    return named(lambda tapes, sources, values: tapes.drop(segment, sources, values), "drop")


def lower_reshard(node: ir.Reshard, binder: Binder) -> LocalReshard:
    """For a reshard that runs outside any graph."""
    return _Lowering(binder, CodeCache()).reshard(node)
