"""Writes the graph that one rank runs: local operators, with a change of layout wherever two of them disagree.

y = linear(x, w)   ->   y = linear(x, local(w))    # w is split along its input features
z = relu(y)             z = relu(all_reduce(y))
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from autopar.capture.program import Program
from autopar.ir.graph import is_operator, named, operands, operator_name, producer, result_types, type_of
from autopar.ir.layout import Layout, is_storable, local_shape, replicated
from autopar.ir.route import SUM_KINDS, gathered_axes
from autopar.ir.sizes import map_nest
from autopar.passes.lower.local_call import Hole, Rank, local_call
from autopar.passes.lower.resize import Resizer, is_symbolic
from autopar.passes.partition.side_values import only_splits, plan_side_values
from autopar.rules.rule import call
from autopar.runtime.nodes.reshard import Handling, LocalReshard, Move
from autopar.runtime.step import drawing
from autopar.search.problem import Constraints
from autopar.search.propagate import Analysis, results
from autopar.search.shardings import OpSharding, gradient_flows
from autopar.search.solve import Solution, home


def leaving(program: Program, solution: Solution, constraints: Constraints) -> list[tuple[Node, Layout | None]]:
    """The graph's outputs, each with the layout in which it leaves: results, new values of placeholders, assertions."""
    placeholders = program.graph.find_nodes(op="placeholder")
    values: Any = program.graph.output_node().args[0]
    layouts = [
        x.graph_layout(home(value, solution, constraints), constraints.mesh)
        for value, x in zip(values, constraints.exits, strict=False)
    ]
    layouts += [home(placeholders[number], solution, constraints) for number in program.written]
    return [*itertools.zip_longest(values, layouts)]


class Partitioner:
    def __init__(
        self,
        analysis: Analysis,
        solution: Solution,
        rank: Rank,
        constraints: Constraints,
        resizer: Resizer | None = None,
    ) -> None:
        self.analysis, self.solution, self.rank, self._constraints = analysis, solution, rank, constraints
        self.graph, self.resizer = Graph(), resizer
        self.step = self.graph.placeholder("step")
        self._homes: dict[Node, Layout] = {}
        self._made: dict[tuple[Node, Layout], Node] = {}
        self._side_shardings: dict[Node, dict[Layout, OpSharding]] = {}

    def write(
        self, outputs: Sequence[tuple[Node, Layout | None]], operators: Sequence[Node], received: Sequence[Node] = ()
    ) -> None:
        """Run these searched `operators`, and return each output in its layout. An assertion has none.

        The graph takes the step, every placeholder, and the values `received` from an earlier stage.
        """
        mesh, searched = self.rank.mesh, self.analysis.searched
        for node in (*self.analysis.graph.find_nodes(op="placeholder"), *received):
            layout = self._homes[node] = home(node, self.solution, self._constraints)
            new = self._made[node, layout] = self.graph.placeholder(node.name)
            shape = local_shape(layout, type_of(node).shape, mesh, self.rank.coordinate)
            new.meta = {"role": "input"} | node.meta | {"local": shape, "value": node}

        wanted = [(value, replicated(mesh)) for value, _ in outputs]
        for node in operators:
            wanted += zip(operands(node), self.solution.shardings[node.name].operands, strict=True)
        self._side_shardings = plan_side_values(self.analysis, wanted, mesh)

        chosen, assertions = set(operators), []
        for node in filter(is_operator, self.analysis.graph.nodes):
            ways = (
                [self.solution.shardings[node.name]] * (node in chosen)
                if node in searched
                else self._side_shardings[node].values()
            )
            for sharding in dict.fromkeys(ways):
                new = self._operator(node, sharding)
                if not result_types(node):
                    assertions.append(new)
        self.graph.output([*(self._output(value, layout) for value, layout in outputs if layout), *assertions])

    def _add(self, origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        new = self.graph.call_function(target, args, kwargs)
        new.meta = {key: origin.meta[key] for key in ("module", "source", "region") if key in origin.meta}
        return new

    def _operator(self, node: Node, sharding: OpSharding) -> Node:
        needs = zip(operands(node), sharding.operands, gradient_flows(node), strict=True)
        values = [self._fetch(value, layout, flows, node) for value, layout, flows in needs]
        readings, label = self.analysis.readings[node], node.meta["module"]

        def fill(hole: Hole) -> Node:
            return (
                values[hole.key]
                if isinstance(hole.key, int)
                else self.graph.call_method("group", (self.step, hole.key, label))
            )

        if self.resizer and self.resizer.is_late(node, readings, sharding):
            target, args, kwargs = call(self.resizer.operator(node, sharding), self.step, label, *values)
        else:
            target, args, kwargs = map_nest(local_call(node, readings, sharding, self.rank), Hole, fill)
        if "random" in node.meta:
            # Replicas draw alike, and shards do not.
            shard = [at for at, split in zip(self.rank.coordinate, sharding.splits, strict=True) if split]
            target, args = (
                named(drawing(target, (node.meta["random"], *shard)), operator_name(node)),
                (self.step, *args),
            )
        new = self._add(node, target, *args, **kwargs)
        new.meta |= {"origin": node, "operands": values, "view": self.analysis.kind(node) == "view"}
        for number, (value, layout) in enumerate(zip(results(node), sharding.results, strict=True)):
            if value is not None:
                self._homes[value] = layout
                self._made[value, layout] = new if value is node else self._add(node, operator.getitem, new, number)
        return new

    def _fetch(self, value: Node, layout: Layout, flows: bool, reader: Node) -> Node:
        """`value` in `layout`, by way of its hub."""
        if value not in self.analysis.searched:
            node, number = producer(value)
            made = (
                self._side_shardings[node][only_splits(layout)].results[number]
                if is_operator(node)
                else self._homes[node]
            )
            return self._change(value, made, layout, False, reader)
        source = self._homes[value]
        if value.meta.get("role") == "parameter":
            source = self._unwrap(value, self.solution.hubs[value.name])
        elif value.name in self.solution.hubs and (value, layout) not in self._made:
            self._change(value, source, self.solution.hubs[value.name], type_of(value).requires_grad, reader)
            source = self.solution.hubs[value.name]
        return self._change(value, source, layout, flows, reader)

    def _output(self, value: Node, layout: Layout) -> Node:
        flows = type_of(value).requires_grad
        if value.meta.get("role") == "parameter":
            source = self._unwrap(value, self.solution.hubs.get(value.name, layout))
            return self._change(value, source, layout, flows, value)
        if value in self.analysis.searched:
            return self._change(value, self._homes[value], layout, flows, value)
        self._fetch(value, replicated(self.rank.mesh), False, value)
        return self._change(value, replicated(self.rank.mesh), layout, False, value)

    def _unwrap(self, parameter: Node, layout: Layout) -> Layout:
        """A parameter is a DTensor until its one change from storage, which later joins a bucket."""
        stored = self._homes[parameter]
        if (new := self._made.get((parameter, stored))) and new.op == "placeholder":
            del self._made[parameter, stored]
            move = Move.between(stored, layout, type_of(parameter).shape, self.rank.mesh, self._gets_fresh(parameter))
            regathered = self._is_regathered(parameter, move) or (
                self._constraints.offload and parameter.name in self.solution.regathered
            )
            cast = (parameter.meta["stored"].dtype, type_of(parameter).dtype) if "stored" in parameter.meta else None
            handling = Handling(
                True, regathered, self._constraints.offload, not regathered and self._may_hold(move), cast
            )
            change = self._add(parameter, LocalReshard([move], parameter.meta["name"], handling), self.step, new)
            change.meta["bytes"] = type_of(parameter).nbytes
            self._made[parameter, layout] = self._add(parameter, operator.getitem, change, 0)
        return layout

    def _is_regathered(self, value: Node, move: Move) -> bool:
        hops = move.forward.hops
        return value.name in self.solution.regathered and bool(hops and gathered_axes(hops[0].before, hops[-1].after))

    def _may_hold(self, move: Move) -> bool:
        """Whether `no_sync` may leave a parameter's gradient unsummed. That takes more memory if it is stored split."""
        scattered = [axes[0] for kind, axes in move.backward.steps if kind == "reduce_scatter"]
        return (
            move.backward.communicates
            and not (self._constraints.offload or self._constraints.num_stages)
            and is_storable(move.arriving, move.backward.shape, self.rank.mesh)
            and all(self._constraints.roles[axis].holds_gradients for axis in scattered)
            and not (scattered and self.solution.tight)
        )

    def _gets_fresh(self, parameter: Node) -> bool:
        """Whether every reader computes a new tensor for its gradient, and does not pass its own along."""

        def multiplies(reader: Node) -> bool:
            if self.analysis.kind(reader) not in ("matmul", "table") or "function" in vars(reader.target):
                return False
            return all(
                operands(reader)[number] is not parameter for number in self.analysis.readings[reader][0].addends
            )

        return all(map(multiplies, parameter.users))

    def _change(self, value: Node, source: Layout, target: Layout, flows: bool, reader: Node) -> Node:
        if (value, target) in self._made:
            return self._made[value, target]
        move = Move.between(source, target, type_of(value).shape, self.rank.mesh)
        new = self._made[value, source]
        # Splits that hold the same indices at the planned shapes may differ at others.
        varies = self.resizer and is_symbolic(value) and only_splits(source) != only_splits(target)
        if move.forward.hops or (flows and move.backward.hops) or varies:
            # A sum belongs to the module that made its parts, and anything else to the one that asks for it.
            sums = any(kind in SUM_KINDS for kind, _ in move.forward.steps)
            late = self.resizer.move(value, source, target) if self.resizer and is_symbolic(value) else None
            handling = Handling(regathered=self._is_regathered(value, move))
            new = self._add(
                reader, LocalReshard([move], (value if sums else reader).meta["module"], handling, late), self.step, new
            )
            new.meta["flows"] = flows and type_of(value).requires_grad
        elif not flows and type_of(value).requires_grad:
            return new  # fit only for readers that send no gradient
        self._made[value, target] = new
        return new
