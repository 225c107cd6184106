"""Builds the sharded graph: the operators with their shardings, and a reshard wherever two of them disagree.

y = linear(x, w)   ->   y: P = linear(x, reshard w)    # w is split along its input features
z = relu(y)             z: R = relu(reshard y)         # an all-reduce
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from autopar.capture.program import Program
from autopar.ir import nodes as ir
from autopar.ir.graph import (
    is_lazy,
    is_opaque,
    is_operator,
    is_parameter,
    module_of,
    name_of,
    operands,
    outputs_of,
    producer,
    symbolic_type,
    type_of,
)
from autopar.ir.layout import PARTIAL, Layout, gradient_layout, is_storable, replicated
from autopar.ir.operators import OpSharding, Signature
from autopar.ir.route import SUM_KINDS, communicates, gathered_axes, hop_kinds
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.partition.side_values import only_splits, plan_side_values
from autopar.passes.partition.symbolic_layouts import SymbolicLayouts, may_differ
from autopar.passes.partition.tiles import with_tiles
from autopar.search.captured import Captured
from autopar.search.fusions import gets_fresh_gradients
from autopar.search.propagate import results
from autopar.search.solve import Solution, home
from autopar.search.target import Constraints
from autopar.search.tiles import StretchFinder

Outputs = Sequence[tuple[Node, Layout | None]]


def leaving(program: Program, solution: Solution, constraints: Constraints) -> Outputs:
    """The graph's outputs, each with the layout in which it leaves: results, new values of placeholders, assertions."""
    placeholders = program.graph.find_nodes(op="placeholder")
    values = outputs_of(program.graph)
    layouts = [
        x.graph_layout(home(value, solution, constraints), constraints.mesh)
        for value, x in zip(values, constraints.exits, strict=False)
    ]
    for number in program.written:  # each microbatch gives a term of the new value
        layout = home(placeholders[number], solution, constraints)
        layouts.append((PARTIAL, *layout[1:]) if constraints.repeats > 1 else layout)
    return [*itertools.zip_longest(values, layouts)]


class Partitioner:
    """Builds one sharded graph: of the whole model, or of one chunk of a pipeline."""

    def __init__(
        self,
        captured: Captured,
        solution: Solution,
        constraints: Constraints,
        symbolic: SymbolicLayouts,
        stand_ins: Mapping[Node, Node],
    ) -> None:
        """The nodes that have `stand_ins` are left out."""
        self._stand_ins = stand_ins
        self._captured, self._analysis, self._solution = captured, captured.analysis, solution
        self._constraints, self._mesh, self._symbolic = constraints, constraints.mesh, symbolic
        self._nodes: list[ir.Node] = []
        self._operators: dict[Node, Any] = {}
        self._homes: dict[Node, Layout] = {}
        self._stored: dict[Node, ir.Value] = {}  # the parameters that have not been read yet
        self._made: dict[tuple[Node, Layout], ir.Value] = {}
        self._side_shardings: dict[Node, dict[Layout, OpSharding]] = {}
        # A second run may round otherwise, and backward must meet the indices that forward has used.
        kept = {node.name for node in captured.analysis.decisions if captured.rounds_differently}
        left_out = {node.name for node in stand_ins}
        self._fates = {
            name: {"block": number, "reruns": name in block.operators and name not in kept}
            for number, block in enumerate(solution.recomputed)
            for name in (block.operators | block.others) - left_out
        }

    def partition(self, outputs: Outputs, operators: Sequence[Node], received: Sequence[Node] = ()) -> ShardedGraph:
        """Run these searched `operators`, and return each output in its layout. An assertion has none.

        The graph takes every placeholder, and the values `received` from an earlier stage.
        """
        solution, inputs, stand_ins = self._solution, [], self._stand_ins
        operators = [node for node in operators if node not in stand_ins]
        outputs = [(stand_ins.get(value, value), layout) for value, layout in outputs]
        for node in (*(x for x in self._analysis.placeholders if x not in stand_ins), *received):
            layout = self._homes[node] = home(node, solution, self._constraints)
            value, role = self._value(node, layout, node.meta.get("stored")), node.meta.get("role", "input")
            inputs.append(ir.Input(value, role, node.meta.get("name", node.name), node.meta.get("on_host", False)))
            if role == "parameter":
                self._stored[node] = value
            else:
                self._made[node, layout] = value

        wanted = [(value, replicated(self._mesh)) for value, _ in outputs]
        for node in operators:
            wanted += zip(operands(node), solution.shardings[node.name].operands, strict=True)
        self._side_shardings = plan_side_values(self._analysis, wanted, self._mesh)
        chosen = set(operators)
        for node in sorted({*operators, *self._side_shardings}):
            if node in chosen:
                self._operator(node, solution.shardings[node.name])
            for sharding in dict.fromkeys(self._side_shardings.get(node, {}).values()):
                self._operator(node, sharding)
        values = [self._output(value, layout) for value, layout in outputs if layout]
        finder = StretchFinder(self._analysis, solution.shardings, solution.hubs, self._mesh)
        by_name = {node.name: node for node in operators} if solution.tiled else {}
        for names in solution.tiled:
            for stretch in finder.within(sorted(by_name[name] for name in names if name in by_name)):
                self._nodes = with_tiles(self._nodes, stretch, self._operators, values)
        blocks, pipelined = [block.label for block in solution.recomputed], bool(self._constraints.num_stages)
        return ShardedGraph(
            self._mesh, inputs, self._nodes, values, blocks, solution.tight, pipelined, solution.offloaded
        )

    def _value(self, value: Node, layout: Layout, kind: Any = None) -> ir.Value:
        kind = kind or symbolic_type(value)
        return ir.Value(value.name, kind, self._symbolic(kind, layout))

    def _operator(self, node: Node, sharding: OpSharding) -> None:
        op, solution = Signature.of(node, symbolic=True), self._solution
        needs = zip(operands(node), sharding.operands, op.flows, strict=True)
        inputs = [self._fetch(self._stand_ins.get(value, value), layout, flows, node) for value, layout, flows in needs]
        outputs = []
        for value, kind, layout in zip(results(node), op.results, sharding.results, strict=True):
            outputs.append(self._value(value or node, layout, kind))
            if value is not None:
                self._homes[value], self._made[value, layout] = layout, outputs[-1]
        layouts = tuple(map(self._symbolic, op.operands, sharding.operands))
        frees = (solution.recomputed or solution.regathered or solution.offloaded) and node in self._analysis.searched
        self._nodes.append(
            ir.Op(
                inputs,
                outputs,
                module_of(node),
                signature=op,
                sharding=sharding._replace(operands=layouts, results=tuple(x.layout for x in outputs)),
                is_view=self._analysis.kind(node) == "view",
                is_opaque=is_opaque(node),
                is_lazy=is_lazy(node),
                random=node.meta.get("random"),
                saves=self._captured.saved_tensors[node].operands if frees else frozenset(),
                branch=self._captured.side_branches.get(node, ()),
                **self._fate(node),
            )
        )
        self._operators[node] = self._nodes[-1]

    def _fate(self, value: Node) -> dict[str, Any]:
        """A reshard is recomputed along with the operator that makes its value."""
        return self._fates.get(producer(value)[0].name, {})

    def _fetch(self, value: Node, layout: Layout, flows: bool, reader: Node) -> ir.Value:
        """`value` in `layout`, by way of its hub."""
        if value not in self._analysis.searched:
            node, number = producer(value)
            ways = self._side_shardings[node] if is_operator(node) else None
            made = ways[only_splits(layout)].results[number] if ways else self._homes[node]
            return self._reshard(value, made, layout, False, reader)
        source, hub = self._homes[value], self._solution.hubs.get(value.name)
        if is_parameter(value):
            source = self._unwrap(value, self._solution.hubs[value.name])
        elif hub and (value, layout) not in self._made:
            self._reshard(value, source, hub, type_of(value).requires_grad, reader)
            source = hub
        return self._reshard(value, source, layout, flows, reader)

    def _output(self, value: Node, layout: Layout) -> ir.Value:
        if is_parameter(value):
            source = self._unwrap(value, self._solution.hubs.get(value.name, layout))
        elif value in self._analysis.searched:
            source = self._homes[value]
        else:
            self._fetch(value, source := replicated(self._mesh), False, value)
        return self._reshard(value, source, layout, type_of(value).requires_grad, value)

    def _unwrap(self, parameter: Node, layout: Layout) -> Layout:
        """A parameter is a DTensor until its one reshard from storage, which later joins a bucket."""
        if stored := self._stored.pop(parameter, None):
            kind, offload = type_of(parameter), self._constraints.offload
            weight = self._made[parameter, layout] = ir.Value(parameter.name, kind, layout, is_weight=True)
            agrees = self._captured.rounds_differently and kind.requires_grad
            replicas = self._constraints.replica_axes(stored.layout, layout) if agrees else ()
            reshard = ir.Reshard([stored], [weight], name_of(parameter), mesh=self._mesh, flows=kind.requires_grad)
            reshard.handling = ir.Handling(replicas=replicas)
            reshard.fresh = frozenset([weight] if gets_fresh_gradients(self._analysis, parameter) else [])
            refetches = self._constraints.refetches_weights
            again = parameter.name in self._solution.regathered and (refetches or _gathers(reshard))
            cast = (stored.type.dtype, kind.dtype) if "stored" in parameter.meta else None
            float8 = parameter.meta.get("float8") if _gathers(reshard) and not self._constraints.num_stages else None
            may_hold = not again and self._may_hold(reshard)
            reshard.handling = ir.Handling(True, again, offload, may_hold, cast, replicas, float8)
            self._nodes.append(reshard)
        return layout

    def _may_hold(self, reshard: ir.Reshard) -> bool:
        """Whether `no_sync` may leave a parameter's gradient unsummed. That takes more memory if it is stored split."""
        (weight,), backward = reshard.outputs, reshard.routes[1]
        scattered = [hop.axes[0] for hop in backward if hop.kind == "reduce_scatter"]
        return (
            communicates(backward)
            and not (self._constraints.offload or self._constraints.num_stages)
            and is_storable(gradient_layout(weight.layout), weight.type.shape, self._mesh)
            and all(self._constraints.roles[axis].holds_gradients for axis in scattered)
            and not (scattered and self._solution.tight)
        )

    def _reshard(self, value: Node, source: Layout, target: Layout, flows: bool, reader: Node) -> ir.Value:
        if (value, target) in self._made:
            return self._made[value, target]
        old, new = self._made[value, source], self._value(value, target)
        reshard = ir.Reshard([old], [new], mesh=self._mesh, flows=flows and new.type.requires_grad, **self._fate(value))
        forward, backward = reshard.routes
        if forward or (flows and backward) or may_differ(value, source, target):
            # A reduction belongs to the module that made its parts, and anything else to the one that asks for it.
            reshard.module = (reader if SUM_KINDS.isdisjoint(hop_kinds(forward)) else value).meta["module"]
            reshard.handling = ir.Handling(regathered=value.name in self._solution.regathered and _gathers(reshard))
            self._nodes.append(reshard)
        elif not flows and new.type.requires_grad:
            return old  # fit only for readers that send no gradient
        else:
            new = old
        return self._made.setdefault((value, target), new)


def _gathers(reshard: ir.Reshard) -> bool:
    forward = reshard.routes[0]
    return bool(forward and gathered_axes(forward[0].before, forward[-1].after))
