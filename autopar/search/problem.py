"""States the choice of layouts as variables and cost tables.

Each operator is a variable over its options, and each parameter one over the ways to store it. A value with several
readers gets one more, its hub: the layout that it changes to once, and from which each reader takes it. That is how Q,
K and V come to share one collective while every table still links only two variables.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.fx import Node

from autopar.cost.time import TimeModel, gathers, lean_buckets
from autopar.ir.graph import (
    TensorType,
    ancestors,
    has_one_result,
    is_operator,
    operands,
    result_types,
    stored_type,
    type_of,
)
from autopar.ir.layout import (
    PARTIAL,
    REPLICATED,
    VARYING,
    Layout,
    Placement,
    Shape,
    Split,
    cuts,
    gradient_layout,
    is_storable,
    local_shape,
    replicated,
)
from autopar.ir.route import LOCAL_KINDS, route
from autopar.search.eliminate import Table
from autopar.search.exits import Exit
from autopar.search.grid import grid_options
from autopar.search.propagate import HEAVY, Analysis, results
from autopar.search.shardings import (
    Choice,
    OpSharding,
    gradient_flows,
    leaves_a_rank_idle,
    shardings,
    split_choice,
    unsplit_choices,
    whole_choice,
)
from autopar.search.strategies import AUTO, COLUMNS, MICROBATCHES, ROWS, Offer, Role

# Costs are whole numbers of these, so that equal blocks tie exactly and get equal layouts.
TICKS_PER_SECOND = 1e10
# What it costs to go against a strategy's name: more than any step, yet finite, as a model may leave no other way.
_OFF_STRATEGY = 1e12


@dataclass(frozen=True)
class Constraints:
    mesh: Shape
    roles: tuple[Role, ...]
    exits: Sequence[Exit]  # per result
    pins: Mapping[str, Layout] = field(default_factory=dict)
    stored: Mapping[str, Layout] = field(default_factory=dict)  # parameters that an earlier plan has placed
    recompute: bool | str = "auto"
    offload: bool = False
    # In a pipeline, the first axis is the microbatches, which follow one another in time and cannot communicate.
    num_stages: int = 0
    by_microbatch: Mapping[Node, Choice] | None = None  # what that axis does, once that is settled

    @property
    def repeats(self) -> int:
        return self.mesh[0] if self.num_stages else 1

    def arrival(self, placeholder: Node, stored: Layout | None = None) -> Layout:
        """How a placeholder lies. Its gradient adds up over the microbatches."""
        if not self.num_stages:
            return stored or placeholder.meta.get("layout") or replicated(self.mesh)
        rest = (stored or replicated(self.mesh))[1:]
        return VARYING if type_of(placeholder).requires_grad and self.repeats > 1 else REPLICATED, *rest

    @property
    def may_regather(self) -> bool:
        return any(role.is_open for role in self.roles)

    @property
    def asks_for_savings(self) -> bool:
        return self.recompute is True or self.offload or any(role.regathers for role in self.roles)


@dataclass(frozen=True)
class Source:
    """A variable, and the layout of one value under each of its values."""

    variable: int
    layouts: tuple[Layout, ...]


def local_bytes(value: TensorType, layout: Layout, mesh: Shape) -> int:
    return math.prod(local_shape(layout, value.shape, mesh)) * value.dtype.itemsize


class Problem:
    def __init__(self, analysis: Analysis, constraints: Constraints, time_model: TimeModel) -> None:
        self.analysis, self.constraints, self.time_model, self.mesh = (
            analysis,
            constraints,
            time_model,
            constraints.mesh,
        )
        self.sizes: list[int] = []
        self.times: list[Table] = []
        self.penalties: list[Table] = []
        self.overlapped: list[Table] = []  # what shows of the sums that hide behind the backward pass
        self.mixings: list[tuple[Node, Table]] = []
        self.operators: dict[Node, tuple[int, list[OpSharding]]] = {}
        self.sources: dict[Node, Source] = {}
        self.hubs: dict[Node, Source] = {}
        self._cache: dict[Any, Any] = {}
        self._pinned: set[Node] = set()
        # Weights after a cast to a narrower dtype. Their gradients are summed over the ranks before it.
        self._cast: set[Node] = set()
        readers: dict[Node, list[tuple[Source, bool]]] = collections.defaultdict(list)

        nodes = [node for node in analysis.graph.nodes if node in analysis.searched]
        held = [type_of(node).nbytes for node in nodes if node.meta.get("role") == "parameter"]
        time_model.bucket_bytes = min(time_model.bucket_bytes, sum(held) // lean_buckets(len(held))[0])
        for node in nodes:
            if node in analysis.weights and (
                node.meta.get("name") in constraints.pins or any(x in self._pinned for x in node.all_input_nodes)
            ):
                self._pinned.add(node)
            if node in analysis.weights and has_one_result(node):
                sources = [x for x in node.all_input_nodes if x in analysis.weights and has_one_result(x)]
                if any(x in self._cast or type_of(x).dtype.itemsize > type_of(node).dtype.itemsize for x in sources):
                    self._cast.add(node)
            if node.op == "placeholder":
                self._add_placeholder(node)
            elif is_operator(node):
                variable, found = self._add_operator(node)
                for number, (value, flows) in enumerate(zip(operands(node), gradient_flows(node), strict=True)):
                    if value in analysis.searched:
                        readers[value].append((Source(variable, tuple(o.operands[number] for o in found)), flows))
        for value, reading in readers.items():
            self._link(value, reading)
        outputs: Any = analysis.graph.output_node().args[0]
        for value, exit in zip(outputs, constraints.exits, strict=False):
            if value in self.sources:
                self._add_exit(value, exit)

    def pins_behind(self, node: Node) -> list[str]:
        """The pinned parameters that `node` is, or works on."""
        pinned = ancestors(x for x in (node, *node.all_input_nodes) if x in self._pinned)
        return [x.meta["name"] for x in pinned if x.meta.get("name") in self.constraints.pins]

    def _variable(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def memo(self, key: Any, make: Any) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _add_time(self, variables: tuple[int, ...], key: Any, seconds: Any) -> None:
        self.times.append(Table(variables, self.memo(key, lambda: np.round(np.array(seconds()) * TICKS_PER_SECOND))))

    def _add_placeholder(self, node: Node) -> None:
        value = stored_type(node)
        if node.meta["role"] != "parameter":
            self.sources[node] = Source(self._variable(1), (self.constraints.arrival(node),))
            return
        given = self.constraints.stored.get(node.meta["name"]) or self.constraints.pins.get(node.meta["name"])
        splits = tuple(self.analysis.value_splits(node))
        layouts = (given,) if given else self.memo((value, splits), lambda: self._storages(value, splits))
        layouts = tuple(self.constraints.arrival(node, layout) for layout in layouts)
        source = self.sources[node] = Source(self._variable(len(layouts)), layouts)
        if value.requires_grad:
            self._add_time(
                (source.variable,),
                ("optimizer", value, layouts),
                lambda: [
                    self.time_model.optimizer(local_bytes(value, x, self.mesh), self.constraints.offload)
                    for x in layouts
                ],
            )

    def _storages(self, value: TensorType, useful: Sequence[Split]) -> tuple[Layout, ...]:
        plain = [Split(dim) for dim, size in enumerate(value.shape) if size > 1]
        splits = list(dict.fromkeys([*plain[:2], *(Split(split.dim, split.outer) for split in useful)]))

        def allowed(size: int, role: Role) -> Sequence[Placement]:
            if size == 1 or not splits or role.storage == "whole" or (role.storage == "across" and len(plain) < 2):
                return [REPLICATED]
            return splits if role.storage in ("sharded", "across") else [REPLICATED, *splits]

        found = itertools.product(*map(allowed, self.mesh, self.constraints.roles))
        across = [axis for axis, role in enumerate(self.constraints.roles) if role.storage == "across"]
        return tuple(x for x in found if is_storable(x, value.shape, self.mesh) and all(_crosses(x, a) for a in across))

    def _add_operator(self, node: Node) -> tuple[int, list[OpSharding]]:
        readings = self.analysis.readings[node]
        splits = self.analysis.splits(node)
        pinned = any(value in self._pinned for value in node.all_input_nodes)
        rules = tuple(
            (f.rule.text, f.rule.kind, f.rule.linear, f.flops, *f.rule.exchanges, f.rule.runs_empty) for f in readings
        )
        facts = (
            pinned,
            node in self.analysis.weights,
            readings and readings[0].rule.summa,
            (self.constraints.by_microbatch or {}).get(node),
        )
        key = (rules, tuple(map(type_of, operands(node))), result_types(node), tuple(splits.items()), facts)
        found = self.memo(("options", key), lambda: self._shardings(node, pinned))
        variable = self._variable(len(found))
        self._add_time(
            (variable,),
            ("time", key),
            lambda: [self._seconds(node, sharding) * self.constraints.repeats for sharding in found],
        )
        for number, value in enumerate(results(node)):
            if value is not None:
                self.sources[value] = Source(variable, tuple(sharding.results[number] for sharding in found))
        self.operators[node] = variable, found
        return variable, found

    def _shardings(self, node: Node, pinned: bool) -> list[OpSharding]:
        """A pin outranks a strategy's name."""
        readings = self.analysis.readings[node]
        unsplit = unsplit_choices(node, readings)
        splits = {
            split_choice(node, readings[s.reading], s): meaning for s, meaning in self.analysis.splits(node).items()
        }
        roles = [AUTO if pinned and role is not MICROBATCHES else role for role in self.constraints.roles]
        offer = Offer(self.analysis.kind(node), unsplit, splits, node in self.analysis.weights)
        per_axis: list[list[Choice]] = [
            role.narrow(offer) if size > 1 else [whole_choice(node)]
            for size, role in zip(self.mesh, roles, strict=True)
        ]
        if self.constraints.by_microbatch:
            per_axis[0] = [self.constraints.by_microbatch[node]]
        elif self.constraints.num_stages:
            silent = [
                c for c in per_axis[0] if not c.split or c.split.factor not in readings[c.split.reading].rule.exchanges
            ]
            per_axis[0] = silent or unsplit
        found = shardings(node, readings, per_axis, self.mesh)
        if not found:
            return shardings(node, readings, [[*choices, whole_choice(node)] for choices in per_axis], self.mesh)
        if offer.kind in HEAVY and AUTO not in roles:
            found = [
                o for o in found if not any(leaves_a_rank_idle(o, readings[o.reading], f, self.mesh) for f in o.factors)
            ] or found
        if offer.kind != "matmul":
            return found

        def on_grids(first: Role, second: Role) -> list[OpSharding]:
            pairs = [
                (a, b)
                for a, b in itertools.combinations(range(len(roles)), 2)
                if (roles[a], roles[b]) == (first, second) and self.mesh[a] == self.mesh[b] > 1
            ]
            return [*grid_options(found, readings[0], self.analysis.splits(node), pairs)]

        return on_grids(ROWS, COLUMNS) or found + on_grids(AUTO, AUTO)

    def forward_seconds(self, node: Node, sharding: OpSharding) -> float:
        total = self.memo(("seconds", id(sharding)), lambda: (self._seconds(node, sharding), sharding))[0]
        return total / (1 + min(sum(gradient_flows(node)), 2))

    def _seconds(self, node: Node, sharding: OpSharding) -> float:
        types = [*map(type_of, operands(node)), *result_types(node)]
        sizes = [local_bytes(t, x, self.mesh) for t, x in zip(types, sharding.operands + sharding.results, strict=True)]
        kind, flops, seconds = self.analysis.kind(node), 0.0, 0.0
        num_gradients = sum(gradient_flows(node))
        if readings := self.analysis.readings[node]:
            factors = readings[sharding.reading]
            kept = {f: sharding.factor_size(factors, f, self.mesh) for f in sharding.factors}
            flops = factors.flops * math.prod(size / factors.sizes[f] for f, size in kept.items())
            for factor in kept.keys() & factors.rule.exchanges.keys():
                forward, backward = factors.rule.exchanges[factor]
                axes = sharding.axes(factor)
                rows = sizes[0] / types[0].dtype.itemsize / kept[factor]
                exchange = self.time_model.collective(axes, 12 * rows * (math.prod(self.mesh[a] for a in axes) - 1))
                seconds += (forward + backward * bool(num_gradients)) * (
                    exchange + 10 * self.time_model.hardware.op_seconds
                )
            if kind == "table":  # a lookup touches the whole table only to make its gradient, and may mask its result
                sizes[0], sizes[-1] = (
                    sizes[0] // 2 * bool(num_gradients),
                    sizes[-1] * (2 + (PARTIAL in sharding.results[0])),
                )
        itemsize = types[-1].dtype.itemsize if types else 4
        seconds += self.time_model.operator(kind, flops, sum(sizes), itemsize, num_gradients)
        if sharding.grid:
            x, w = (size for number, size in enumerate(sizes[:-1]) if number not in factors.addends)
            seconds += self.time_model.summa(
                sharding.grid.rows, sharding.grid.columns, x, w, sizes[-1], num_gradients, seconds
            )
        return seconds

    def _link(self, value: Node, readers: list[tuple[Source, bool]]) -> None:
        source = self.sources[value]
        stored = value.meta.get("role") == "parameter"
        if stored or len(readers) > 1:
            sides = [reader.layouts for reader, _ in readers] + ([] if stored else [source.layouts])
            layouts = self.memo(("hub", *sides), lambda: tuple(dict.fromkeys(itertools.chain(*sides))))
            hub = self.hubs[value] = Source(self._variable(len(layouts)), layouts)
            self._add_edge(value, source, hub, any(flows for _, flows in readers), stored)
            source = hub
        for reader, flows in readers:
            self._add_edge(value, source, reader, flows, False)

    def _add_edge(self, value: Node, source: Source, target: Source, flows: bool, stored: bool) -> None:
        kind, variables = type_of(value), (source.variable, target.variable)
        key = (source.layouts, target.layouts, kind, flows, self._reading_seconds(value) if stored else None)
        self._add_time(
            variables, key, lambda: self.time_model.changes(*key) * (1 if stored else self.constraints.repeats)
        )
        if stored:
            sums = self.memo(("sums", key), lambda: self.times[-1].costs * ~gathers(source.layouts, target.layouts))
            self.overlapped.append(Table(variables, sums))
        if self.constraints.repeats > 1:
            self._keep_apart(value, variables, source.layouts, target.layouts, flows)
        axes = tuple(axis for axis, role in enumerate(self.constraints.roles) if role.storage == "computed")
        if flows and not stored and value in self._cast:
            self.penalties.append(Table(variables, self.memo(("narrow", key), lambda: _sums_gradient(source, target))))
        if value in self._pinned:
            self.penalties.append(Table(variables, self.memo(("pin", key), lambda: self._moves(source, target, kind))))
        elif value in self.analysis.weights and axes:
            self.penalties.append(Table(variables, self.memo(("role", key), lambda: _regathers(source, target, axes))))

    def _reading_seconds(self, weight: Node) -> float:
        """The forward time of the products that read a weight, if they are split evenly."""
        hardware, analysis = self.time_model.hardware, self.analysis
        if not hardware.overlap:
            return 0
        flops = sum(analysis.readings[x][0].flops for x in weight.users if analysis.readings.get(x))
        own = (
            flops
            * self.constraints.repeats
            / math.prod(self.mesh)
            / hardware.rate(result_types(weight)[0].dtype.itemsize)
        )
        return own + sum(self._reading_seconds(x) for x in weight.users if x in analysis.weights)

    def _keep_apart(
        self, value: Node, variables: tuple[int, ...], sources: Sequence[Layout], targets: Sequence[Layout], flows: bool
    ) -> None:
        """Forbid changes that would communicate between microbatches. With one variable, the two sides go pairwise."""
        shape, mesh = type_of(value).shape, self.mesh[:1]

        @functools.cache
        def mixes(a: Layout, b: Layout) -> bool:
            ways = [(a, b), *[(gradient_layout(b), gradient_layout(a))] * flows]
            return any(
                hop.kind not in LOCAL_KINDS for way in ways for hop in route(*(cuts(x, shape, mesh) for x in way))
            )

        def table() -> np.ndarray:
            starts, ends = ([layout[:1] for layout in side] for side in (sources, targets))
            if len(variables) > 1:
                rows = {a: np.array([mixes(a, b) for b in ends]) for a in set(starts)}
                pairs: list[Any] = [rows[a] for a in starts]
            else:
                pairs = [*map(mixes, starts, ends)]
            return np.array(pairs) * 1e3 * _OFF_STRATEGY

        key = "apart", len(variables), shape, flows, tuple(sources), tuple(targets)
        self.penalties.append(Table(variables, self.memo(key, table)))
        self.mixings.append((value, self.penalties[-1]))

    def _moves(self, source: Source, target: Source, value: TensorType) -> np.ndarray:
        """A pinned weight is computed with as it is stored. A bias that is added once still counts as replicated."""
        a, b = (
            [
                tuple(REPLICATED if cut == PARTIAL else cut for cut in cuts(x, value.shape, self.mesh))
                for x in side.layouts
            ]
            for side in (source, target)
        )
        return np.array([[0 if x == y else np.inf for y in b] for x in a])

    def _add_exit(self, value: Node, exit: Exit) -> None:
        source, kind = self.sources[value], type_of(value)

        def seconds() -> list[float]:
            ends = [exit.graph_layout(layout, self.mesh) for layout in source.layouts]
            distinct = list(dict.fromkeys(ends))
            table = self.time_model.changes(source.layouts, distinct, kind, kind.requires_grad and not exit.lazy)
            return [row[distinct.index(end)] for row, end in zip(table, ends, strict=True)]

        self._add_time((source.variable,), (exit, source.layouts, kind), seconds)
        if self.constraints.repeats > 1:
            ends = [exit.graph_layout(layout, self.mesh) for layout in source.layouts]
            self._keep_apart(value, (source.variable,), source.layouts, ends, kind.requires_grad and not exit.lazy)


def _crosses(layout: Layout, axis: int) -> bool:
    """Whether a grid's two axes, `axis` and the next, split different dimensions."""
    rows, columns = layout[axis : axis + 2]
    return not (isinstance(rows, Split) and isinstance(columns, Split) and rows.dim == columns.dim)


def _sums_gradient(source: Source, target: Source) -> np.ndarray:
    a, b = (np.array([[p == VARYING for p in layout] for layout in side.layouts]) for side in (source, target))
    return (~a[:, None] & b[None]).sum(-1) * _OFF_STRATEGY


def _regathers(source: Source, target: Source, axes: Sequence[int]) -> np.ndarray:
    """Penalises a weight that is stored split and computed with whole, or the other way round."""
    a, b = (
        np.array([[isinstance(x[axis], Split) for axis in axes] for x in side.layouts]) for side in (source, target)
    )
    return (a[:, None] != b[None]).sum(-1) * _OFF_STRATEGY
