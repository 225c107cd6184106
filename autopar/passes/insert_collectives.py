"""Writes the graph that one rank runs: local operators, with a change of layout wherever two of them disagree.

y = linear(x, w)   ->   y = linear(x, local(w))    # w is split along its input features
z = relu(y)             z = relu(all_reduce(y))
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar.graph import (
    has_one_result,
    is_opaque,
    is_operator,
    named,
    operands,
    operator_name,
    producer,
    result_types,
    type_of,
    with_operands,
)
from autopar.layout import Cut, Layout, Shape, cut_range, cuts, is_storable, local_shape, replicated
from autopar.passes.grid import as_product, block_widths
from autopar.passes.options import Grid, Option, gradient_flows
from autopar.passes.outputs import Exit
from autopar.passes.propagate import Analysis, results
from autopar.passes.search import Solution
from autopar.passes.side_values import only_splits, plan_side_values
from autopar.passes.strategies import Role
from autopar.route import SUM_KINDS, gathered_axes
from autopar.rules.rule import Call, Factors
from autopar.runtime.change import Change, Handling, Move
from autopar.runtime.ops import nothing
from autopar.runtime.step import drawing
from autopar.runtime.summa import summa


@dataclass(frozen=True)
class Rank:
    mesh: Shape
    coordinate: Shape
    device: torch.device
    dry: bool = False  # the graph will run on fake tensors


class Share:
    """One rank's share of one operator, as rules see it."""

    def __init__(self, writer: Writer, node: Node, factors: Factors | None, option: Option) -> None:
        self._writer, self._node, self._factors, self._option = writer, node, factors, option
        self._mesh, self._coordinate, self.device = writer.rank.mesh, writer.rank.coordinate, writer.rank.device
        self.result_shapes: Sequence[Shape] = [
            local_shape(layout, result.shape, self._mesh, self._coordinate)
            for layout, result in zip(option.results, result_types(node), strict=True)
        ]

    def is_split(self, factor: str) -> bool:
        return bool(self._option.axes(factor))

    def size(self, factor: str) -> int:
        assert self._factors
        return self._option.factor_size(self._factors, factor, self._mesh, self._coordinate)

    def offset(self, factor: str) -> int:
        assert self._factors
        size = self._factors.sizes[factor]
        found = [cut for cut in cuts(self._option.factor_layout(factor), (size,), self._mesh) if isinstance(cut, Cut)]
        return cut_range(found[-1], size, self._mesh, self._coordinate).start if found else 0

    def group(self, factor: str) -> Node:
        return self._writer.group(self._option.axes(factor), self._node)


class Writer:
    def __init__(
        self, analysis: Analysis, solution: Solution, rank: Rank, roles: Sequence[Role] = (), offload: bool = False
    ) -> None:
        self.analysis, self.solution, self.rank, self._roles, self._offload = analysis, solution, rank, roles, offload
        self.graph = Graph()
        self.step = self.graph.placeholder("step")
        self._homes: dict[Node, Layout] = {}
        self._made: dict[tuple[Node, Layout], Node] = {}
        self._side_options: dict[Node, dict[Layout, Option]] = {}

    def write(self, exits: Sequence[Exit], written: Sequence[int]) -> list[Layout]:
        """Returns the layout of each result."""
        graph, mesh, searched = self.analysis.graph, self.rank.mesh, self.analysis.searched
        placeholders = graph.find_nodes(op="placeholder")
        outputs: Any = graph.output_node().args[0]
        for node in placeholders:
            stored = self.solution.storage[node.meta["name"]] if node.meta["role"] == "parameter" else None
            layout = self._homes[node] = stored or node.meta.get("layout") or replicated(mesh)
            new = self._made[node, layout] = self.graph.placeholder(node.name)
            new.meta = node.meta | {"local": local_shape(layout, type_of(node).shape, mesh, self.rank.coordinate)}

        wanted = [(value, replicated(mesh)) for value in outputs]
        for node in filter(is_operator, graph.nodes):
            if node in searched:
                wanted += zip(operands(node), self.solution.options[node.name].operands, strict=True)
        self._side_options = plan_side_values(self.analysis, wanted, mesh)

        assertions = []
        for node in filter(is_operator, graph.nodes):
            ways = [self.solution.options[node.name]] if node in searched else self._side_options[node].values()
            for option in dict.fromkeys(ways):
                new = self._operator(node, option)
                if not result_types(node):
                    assertions.append(new)

        layouts = [
            exit.graph_layout(self._homes[value] if value in searched else replicated(mesh), mesh)
            for value, exit in zip(outputs, exits, strict=False)
        ]
        targets = layouts + [self._homes[placeholders[number]] for number in written]
        values = [self._output(value, layout) for value, layout in zip(outputs, targets, strict=False)]
        self.graph.output([*values, *assertions])
        return layouts

    def _add(self, origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        new = self.graph.call_function(target, args, kwargs)
        new.meta = {key: origin.meta[key] for key in ("module", "source", "region") if key in origin.meta}
        return new

    def group(self, axes: tuple[int, ...], origin: Node) -> Node:
        return self.graph.call_method("group", (self.step, axes, origin.meta["module"]))

    def _operator(self, node: Node, option: Option) -> Node:
        needs = zip(operands(node), option.operands, gradient_flows(node), strict=True)
        values = [self._fetch(value, layout, flows, node) for value, layout, flows in needs]
        factors = self.analysis.readings[node][option.reading] if option.factors else None
        share = Share(self, node, factors, option)
        shapes = list(zip(share.result_shapes, (result.dtype for result in result_types(node)), strict=True))
        if factors and option.grid:
            new = self._summa(node, factors, option.grid, values)
        elif (factors and self._is_idle(factors, option, share)) or (self.rank.dry and is_opaque(node)):
            linked = [x for x, flows in zip(values, gradient_flows(node), strict=True) if flows]
            new = self._add(node, nothing, shapes, self.rank.device, has_one_result(node), *linked)
        else:
            special = factors.rule.local(share, *values) if factors and factors.rule.local else None
            target, args, kwargs = special or Call(node.target, *with_operands(node, values))
            if "random" in node.meta:
                # Replicas draw alike, and shards do not.
                shard = [at for at, split in zip(self.rank.coordinate, option.splits, strict=True) if split]
                target, args = (
                    named(drawing(target, (node.meta["random"], *shard)), operator_name(node)),
                    (self.step, *args),
                )
            new = self._add(node, target, *args, **kwargs)
        new.meta |= {"origin": node, "operands": values, "view": self.analysis.kind(node) == "view"}
        for number, (value, layout) in enumerate(zip(results(node), option.results, strict=True)):
            if value is not None:
                self._homes[value] = layout
                self._made[value, layout] = new if value is node else self._add(node, operator.getitem, new, number)
        return new

    def _summa(self, node: Node, factors: Factors, grid: Grid, values: list[Node]) -> Node:
        product = as_product(factors)
        assert product
        tensors = [None if number is None else values[number] for number in (product.x, product.w, product.bias)]
        groups = [self.group((axis,), node) for axis in (grid.rows, grid.columns)]
        return self._add(
            node, summa, *tensors, product.inputs_dim, block_widths(grid, factors, self.rank.mesh), *groups
        )

    @staticmethod
    def _is_idle(factors: Factors, option: Option, share: Share) -> bool:
        talks = any(factor in factors.rule.exchanges for factor in option.factors)
        return not talks and not factors.rule.runs_empty and any(share.size(factor) == 0 for factor in option.factors)

    def _fetch(self, value: Node, layout: Layout, flows: bool, reader: Node) -> Node:
        """`value` in `layout`, by way of its hub."""
        if value not in self.analysis.searched:
            node, number = producer(value)
            made = (
                self._side_options[node][only_splits(layout)].results[number]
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
                self._offload and parameter.name in self.solution.regathered
            )
            handling = Handling(True, regathered, self._offload, not regathered and self._may_hold(move))
            change = self._add(parameter, Change([move], parameter.meta["name"], handling), self.step, new)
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
            and not self._offload
            and is_storable(move.arriving, move.backward.shape, self.rank.mesh)
            and all(self._roles[axis].holds_gradients for axis in scattered)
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
        if move.forward.hops or (flows and move.backward.hops):
            # A sum belongs to the module that made its parts, and anything else to the one that asks for it.
            sums = any(kind in SUM_KINDS for kind, _ in move.forward.steps)
            handling = Handling(regathered=self._is_regathered(value, move))
            new = self._add(
                reader, Change([move], (value if sums else reader).meta["module"], handling), self.step, new
            )
        elif not flows and type_of(value).requires_grad:
            return new  # fit only for readers that send no gradient
        self._made[value, target] = new
        return new
