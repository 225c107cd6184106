"""Gives one source to each decision that several ranks make from their own copies of a float.

Replicas may differ in their last bits: GPU kernels add in any order, and a library picks its kernel on each rank. That
does no harm until a sort, a top-k or a comparison turns it into other indices, with which ranks then work on their
shards. So all but the first rank put zeros in place of the result, and it is summed.

order: R = argsort(score)   ->   own: R = argsort(score)
                                 first: P = reshard own        # zeros, but on the first rank
                                 order: R = reshard first      # an all-reduce

Where backward needs the indices that the operator has found itself, as for the values of a top-k, the same is done to
its operand. It is also done to the graph's `agreed_outputs`. What has come out of a collective is equal already.
"""

from __future__ import annotations

import collections
import dataclasses

from autopar.ir import nodes as ir
from autopar.ir.graph import is_differentiable
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, replaced
from autopar.ir.rounding import is_decision, is_exact, is_users
from autopar.ir.sharded_graph import ShardedGraph
from autopar.search.target import Target


class _Replicas:
    """Walks the graph, and knows along which axes each value may differ."""

    def __init__(self, graph: ShardedGraph) -> None:
        self._graph, self._read = graph, {*ir.users(graph.nodes), *graph.outputs}
        self._axes = {axis for axis in range(graph.pipelined, len(graph.mesh)) if graph.mesh[axis] > 1}
        self._from_floats = {each.value for each in graph.inputs if is_differentiable(each.value.type.dtype)}
        self._unsure: dict[ir.Value, set[int]] = collections.defaultdict(set)
        for each in graph.inputs:
            if graph.pipelined and each.role == "input" and each.value in self._from_floats:  # from another stage
                self._note(each.value, self._axes)
        self.nodes: list[ir.Node] = []
        self.num_agreed = 0

    def _note(self, value: ir.Value, axes: set[int]) -> None:
        self._unsure[value] = {axis for axis in axes if value.layout[axis] in (REPLICATED, VARYING)}

    def _agree(self, own: ir.Value, agreed: ir.Value, axes: set[int], like: ir.Node) -> None:
        first = ir.Value(own.name, own.type, replaced(own.layout, axes, PARTIAL))
        for old, new in ((own, first), (first, agreed)):
            flows = own.type.requires_grad
            self.nodes.append(
                ir.Reshard([old], [new], like.module, mesh=self._graph.mesh, flows=flows, **like.remat_info)
            )
        self._from_floats |= {agreed} if own in self._from_floats else set()
        self._unsure[agreed], self.num_agreed = set(), self.num_agreed + 1

    def agreed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if not (axes := self._unsure[value]):
            return value
        self._agree(value, agreed := ir.Value(value.name, value.type, value.layout), axes, reader)
        return agreed

    def add(self, node: ir.Node) -> None:
        is_from_floats = not self._from_floats.isdisjoint(node.inputs) or getattr(node, "random", None) is not None
        self._from_floats.update(x for x in node.outputs if is_from_floats and is_differentiable(x.type.dtype))
        if isinstance(node, ir.Op):
            return self._add_operator(node, is_from_floats)
        self.nodes.append(node)
        self._note(node.outputs[0], self._unsure[node.inputs[0]])

    def _add_operator(self, node: ir.Op, is_from_floats: bool) -> None:
        target, read = node.signature.target, [x for x in node.outputs if x in self._read]
        decides = is_decision(target, (x.type for x in read), node.signature.kwargs)
        if decides and (node.is_opaque or any(x.type.requires_grad for x in read)):
            node.inputs = [self.agreed(x, node) for x in node.inputs]
        axes = set().union(*(self._unsure[x] for x in node.inputs))
        gives_floats = any(is_differentiable(x.type.dtype) for x in node.outputs)
        if is_users(target) or (is_from_floats and gives_floats and not is_exact(target)):
            axes |= {axis for axis in self._axes if not node.sharding.splits[axis]}
        self.nodes.append(node)
        for number, value in enumerate(node.outputs):
            self._note(value, axes if decides or is_differentiable(value.type.dtype) else set())
            if decides and value in read and self._unsure[value] and not value.type.requires_grad:
                own = node.outputs[number] = dataclasses.replace(value)
                self._agree(own, value, self._unsure[value], node)


def agree_replicas(graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    replicas = _Replicas(graph)
    for node in graph.nodes:
        replicas.add(node)
    makers = ir.producers(graph.nodes)
    for number in graph.agreed_outputs:
        if maker := makers.get(graph.outputs[number]):
            graph.outputs[number] = replicas.agreed(graph.outputs[number], ir.Node([], [], maker.module))
    graph.nodes = replicas.nodes
    weights = sum(isinstance(node, ir.Reshard) and bool(node.handling.replicas) for node in graph.nodes)
    counts = {"value": replicas.num_agreed, "gradient": weights}
    detail = " and ".join(ir.counted(count, noun) for noun, count in counts.items() if count)
    return [ir.Outcome("give replicas the first rank's bits", True, detail)] if detail else []
