"""States the choice of layouts as variables and cost tables.

Each operator is a variable over its shardings, and each parameter one over the ways to store it. A value with several
readers gets one more, its hub: the layout that it is resharded to once, and from which each reader takes it. That is
how Q, K and V come to share one collective while every table still links only two variables.

The middle copies of a `Repeat` share their variables, and their tables count once for each. So the search finds the
best plan in which they are laid out alike.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from torch.fx import Node

from autopar.cost.time import Cover, TimeModel, gathers, lean_buckets
from autopar.ir.graph import (
    TensorType,
    ancestors,
    has_one_result,
    is_lazy,
    is_parameter,
    name_of,
    operands,
    outputs_of,
    result_types,
    sent_type,
    stored_type,
    type_of,
)
from autopar.ir.layout import PARTIAL, Layout, replaced
from autopar.ir.operators import OpSharding
from autopar.ir.repeats import Fold
from autopar.rules.algorithm import Saved
from autopar.rules.registry import algorithms_of
from autopar.runtime.kernels.packed_attention import packed_attention
from autopar.search import penalties
from autopar.search.allowed import AllowedShardings
from autopar.search.captured import Captured
from autopar.search.covers import Covers
from autopar.search.eliminate import Table
from autopar.search.exits import Exit
from autopar.search.fusions import Fusions
from autopar.search.prices import GraphPrices, local_bytes
from autopar.search.propagate import results
from autopar.search.strategies import storage_layouts
from autopar.search.target import Constraints

# Costs are whole numbers of these, so that equal blocks tie exactly and get equal layouts.
TICKS_PER_SECOND = 1e10
# How much of its time counts for what runs only if an output is read: just enough to choose among equals.
_LAZY_SHARE = 1e-3
_RULE_FACTS = operator.attrgetter("text", "kind", "linear", "runs_empty", "triangular", "attends", "visible")


@dataclass(frozen=True)
class LayoutSource:
    """A variable, and the layout of one value under each of its values."""

    variable: int
    layouts: tuple[Layout, ...]
    fused: tuple[bool, ...] = ()  # whether each is that of a fused operator; empty if none is
    lazy: bool = False  # its operator runs only if an output is read
    count: int = 1  # the copies that it stands for


class Scope(NamedTuple):
    """A table's variables, and how often it counts."""

    variables: tuple[int, ...]
    weight: int = 1


# The layouts in which an operator takes a value, and whether it sends a gradient back.
Reader = tuple[LayoutSource, bool]
Cached = TypeVar("Cached")


class Problem:
    """The variables and tables of one search. `times` are predictions, and `penalties` enforce the constraints."""

    def __init__(self, captured: Captured, constraints: Constraints, time_model: TimeModel) -> None:
        analysis = captured.analysis
        self.captured, self.analysis, self.saved_tensors = captured, analysis, captured.saved_tensors
        self.constraints, self.time_model, self.mesh = constraints, time_model, constraints.mesh
        self._filler_share, self._rounds_differently = captured.filler_share, captured.rounds_differently
        self.prices = GraphPrices(captured, time_model, constraints.compile)
        self._covers = Covers(analysis, constraints, time_model.hardware, self.prices)
        self.sizes: list[int] = []
        self.times: list[Table] = []
        self.penalties: list[Table] = []
        self.overlapped: list[Table] = []  # the part of the gradient all-reduces that `times` takes as hidden
        self.regathers: list[Table] = []  # they steer the search, and the estimate of memory adds them to the time
        self.mixings: list[tuple[Node, Table]] = []
        self.operators: dict[Node, tuple[int, list[OpSharding]]] = {}
        self.sources: dict[Node, LayoutSource] = {}
        self.hubs: dict[Node, LayoutSource] = {}
        self.fusions = Fusions(analysis, constraints.exits, time_model.hardware, constraints.num_stages > 1)
        can_overlap = time_model.hardware.overlap > 0 and not constraints.compile
        self.allowed = AllowedShardings(analysis, constraints, self.fusions, can_overlap)
        self.fold = analysis.fold if self._treats_copies_alike() else Fold()
        self._cache: dict[object, object] = {}
        self._pinned: set[Node] = set()
        # Weights after a cast to a narrower dtype. Their gradients are all-reduced before it.
        self._cast: set[Node] = set()
        readers: dict[Node, list[Reader]] = collections.defaultdict(list)

        held = [type_of(node).nbytes for node in analysis.parameters.values()]
        self.parameter_bytes = sum(held)
        time_model.bucket_bytes = min(time_model.bucket_bytes, sum(held) // lean_buckets(len(held))[0])
        for node in itertools.filterfalse(self.fold.stand_ins.__contains__, analysis.graph.nodes):
            if node in analysis.weights:
                self._note_weight(node)
            if node in analysis.searched and node.op == "placeholder":
                self._add_placeholder(node)
            elif node in analysis.searched and node in analysis.signatures:
                self._add_operator(node, readers)
        for value, reading in readers.items():
            self._link([*(first for first, second in self.fold.merged.items() if second is value), value], reading)
        for value, exit in zip(outputs_of(analysis.graph), constraints.exits, strict=False):
            if self.fold(value) in self.sources:
                self._add_exit(self.fold(value), exit)

    def _treats_copies_alike(self) -> bool:
        """A pin, or an earlier plan, may have set one block's parameters apart."""
        fold, given = self.analysis.fold, (self.constraints.pins, self.constraints.stored)
        parameters = self.analysis.parameters.items() if any(given) else ()
        pairs = [(name, fold(node).meta["name"]) for name, node in parameters]
        is_fused = any(node in fold.stand_ins or fold.count(node) > 1 for node in self.fusions)
        return not is_fused and all(layouts.get(a) == layouts.get(b) for layouts in given for a, b in pairs)

    def pins_behind(self, node: Node) -> list[str]:
        """The pinned parameters that `node` is, or works on."""
        pinned = ancestors(x for x in (node, *node.all_input_nodes) if x in self._pinned)
        return [name_of(x) for x in pinned if x.meta.get("name") in self.constraints.pins]

    def saved(self, node: Node, sharding: OpSharding) -> Saved:
        """What the operator keeps for backward under this sharding, with one rank's share of the `other_bytes`."""
        if is_lazy(node):
            return Saved()
        saved = self.allowed.algorithm(node, sharding).saved(self.saved_tensors[node])
        if not saved.other_bytes:
            return saved
        kind = result_types(node)[0]
        share = local_bytes(kind, sharding.results[0], self.mesh) / max(kind.nbytes, 1)
        return saved._replace(other_bytes=saved.other_bytes * share)

    def saved_input_bytes(self, node: Node, sharding: OpSharding) -> float:
        """A rank's bytes of the activations that the operator reads and keeps. Each is shared among its readers."""
        values, weights = operands(node), self.analysis.weights
        kept = [(values[number], sharding.operands[number]) for number in self.saved(node, sharding).operands]
        return sum(local_bytes(type_of(x), layout, self.mesh) / len(x.users) for x, layout in kept if x not in weights)

    def _variable(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def memo(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        if key not in self._cache:
            self._cache[key] = make()
        return cast(Cached, self._cache[key])

    def _add_time(self, where: Scope, key: Hashable, seconds: Callable[[], ArrayLike]) -> None:
        costs = self.memo(key, lambda: np.round(np.array(seconds()) * TICKS_PER_SECOND))
        self.times.append(Table(where.variables, costs, where.weight))

    def _add_penalty(self, where: Scope, key: Hashable, costs: Callable[[], np.ndarray]) -> None:
        self.penalties.append(Table(where.variables, self.memo(key, costs), where.weight))

    def _note_weight(self, node: Node) -> None:
        """A weight is pinned, or cast, if one that it is made from is."""
        if node.meta.get("name") in self.constraints.pins or not self._pinned.isdisjoint(node.all_input_nodes):
            self._pinned.add(node)
        if has_one_result(node):
            sources = [x for x in node.all_input_nodes if x in self.analysis.weights and has_one_result(x)]
            if any(x in self._cast or type_of(x).dtype.itemsize > type_of(node).dtype.itemsize for x in sources):
                self._cast.add(node)

    def _add_placeholder(self, node: Node) -> None:
        value, constraints = stored_type(node), self.constraints
        if not is_parameter(node):
            self.sources[node] = LayoutSource(self._variable(1), (constraints.arrival(node),))
            return
        given = constraints.stored.get(name_of(node)) or constraints.pins.get(name_of(node))
        splits = tuple(self.analysis.value_splits(node))
        storages = functools.partial(storage_layouts, value.shape, splits, self.mesh, constraints.roles)
        allowed = [given] if given else self.memo((value, splits), storages)
        layouts = tuple(constraints.arrival(node, layout) for layout in allowed)
        source = self.sources[node] = LayoutSource(self._variable(len(layouts)), layouts, count=self.fold.count(node))
        where = Scope((source.variable,), source.count)

        def seconds() -> list[float]:
            model, optimizer, offload = self.time_model, constraints.optimizer, constraints.offload
            return [
                model.optimizer(optimizer, size, offload)
                + model.matrix_update(optimizer, value, size < value.nbytes, offload)
                for size in (local_bytes(value, x, self.mesh) for x in layouts)
            ]

        if value.requires_grad:
            self._add_time(where, ("optimizer", value, layouts), seconds)
        if constraints.offload:
            cover, sizes = self._covers.layer_seconds(node), [local_bytes(value, x, self.mesh) for x in layouts]
            copies = [self.time_model.offloaded_weight(size, cover) for size in sizes]
            self._add_time(where, ("offload", *copies), lambda: copies)

    def _add_operator(self, node: Node, readers: dict[Node, list[Reader]]) -> None:
        analysis, constraints, part = self.analysis, self.constraints, self.fusions.get(node)
        op, readings = analysis.signatures[node], analysis.readings[node]
        pinned = not self._pinned.isdisjoint(map(self.fold, node.all_input_nodes))
        # Operators that agree in all of this share their shardings and their table.
        rules = tuple((_RULE_FACTS(f.rule), f.flops, f.rule.float8, *f.rule.exchanges) for f in readings)
        algorithms = tuple(each for factors in readings for each in algorithms_of(factors.rule).values())
        lazy = is_lazy(node)
        context = pinned, node in analysis.weights, part, (constraints.by_microbatch or {}).get(node), lazy
        context += analysis.num_sharing(node), node.meta.get("window"), self.prices.traffic(node)  # type: ignore[assignment]
        repeats = _LAZY_SHARE if lazy else constraints.repeats
        key = rules, algorithms, op.operands, op.results, tuple(analysis.splits(node).items()), context
        found = self.memo(("shardings", key), lambda: self.allowed.of(node, pinned))
        variable = self._variable(len(found))
        self.operators[node] = variable, found
        where = Scope((variable,), self.fold.count(node))
        self._add_time(where, key, lambda: [self._seconds(node, each) * repeats for each in found])
        if node.target is packed_attention:
            self._add_time(where, ("filler", key), lambda: [*map(self._filler_seconds, found)])

        def source(value: Node, layouts: list[Layout]) -> LayoutSource:
            in_place = part and self.fusions.needs_in_place(node, value)
            fused = tuple(bool(each.fusion) for each in found) if in_place else ()
            return LayoutSource(variable, tuple(layouts), fused, lazy, where.weight)

        for number, value in enumerate(results(node)):
            if value is not None:
                self.sources[value] = source(value, [each.results[number] for each in found])
        for number, (value, flows) in enumerate(zip(operands(node), op.flows, strict=True)):
            if value in analysis.searched:
                reader, read = source(value, [each.operands[number] for each in found]), self.fold(value)
                readers[self.fold.merged.get(read, read)].append((reader, flows))

    def _filler_seconds(self, attention: OpSharding) -> float:
        """Sequences that do not share out evenly cost filler in every layer. Each attention bears a part of that."""
        axes = [axis for axis in attention.axes("t") if axis or not self.constraints.num_stages]  # not microbatches
        analysis, ways = self.analysis, math.prod(self.mesh[axis] for axis in axes)
        layers = [x for x in analysis.operators if analysis.kind(x) == "matmul" and not is_lazy(x)]
        attentions = [x for x in layers if x.target is packed_attention]
        flops = 3 * sum(analysis.readings[x][0].flops for x in layers if x <= attentions[-1]) / math.prod(self.mesh)
        rate = self.time_model.hardware.rate(type_of(attentions[0]).dtype.itemsize)
        return self._filler_share(ways) * flops / rate / len(attentions)

    def forward_seconds(self, node: Node, sharding: OpSharding) -> float:
        total = self.memo(("seconds", id(sharding)), lambda: (self._seconds(node, sharding), sharding))[0]
        return total / self.prices.passes(node)

    def _seconds(self, node: Node, sharding: OpSharding) -> float:
        return self.prices.seconds(node, sharding, self.allowed.algorithm(node, sharding))

    def _link(self, values: list[Node], readers: list[Reader]) -> None:
        """There are two `values` for what a Repeat's copies hand on: the first copy's, and that of the middle ones."""
        value, sources = values[-1], [self.sources[x] for x in values]
        source, stored = sources[-1], is_parameter(value)
        cover = self._covers.of_parameter(value) if stored else self._covers.of_activation(value)
        if stored or len(readers) > 1 or len(values) > 1:
            sides = [reader.layouts for reader, _ in readers] + ([] if stored else [x.layouts for x in sources])
            layouts = self.memo(("hub", *sides), lambda: tuple(dict.fromkeys(itertools.chain(*sides))))
            source = LayoutSource(self._variable(len(layouts)), layouts, lazy=source.lazy)
            for each, maker in zip(values, sources, strict=True):
                self.hubs[each] = source
                self._add_edge(each, maker, source, any(flows for _, flows in readers), cover, maker.count)
            cover = Cover()
        for reader, flows in readers:
            self._add_edge(value, source, reader, flows, cover, reader.count)

    def _add_edge(
        self, value: Node, source: LayoutSource, target: LayoutSource, flows: bool, cover: Cover, count: int
    ) -> None:
        """Only the edge on which a parameter leaves its stored layout is bucketed."""
        where, stored = Scope((source.variable, target.variable), count), cover.bucketed
        kind = sent_type(value) if stored else type_of(value)
        widening = stored_type(value).dtype.itemsize / kind.dtype.itemsize if stored else 1
        key = source.layouts, target.layouts, kind, flows
        repeats = 1 if stored else _LAZY_SHARE if target.lazy else self.constraints.repeats

        def ticks() -> list[np.ndarray]:
            exposed, hidden = self.time_model.exposed_and_hidden(*key, cover, widening)
            parts = [exposed, hidden * ~gathers(source.layouts, target.layouts)] if stored else [exposed]
            return [np.round(each * repeats * TICKS_PER_SECOND) for each in parts]

        exposed, *hidden = self.memo((key, cover, widening, repeats), ticks)
        self.times.append(Table(where.variables, exposed, count))
        self.overlapped += [Table(where.variables, each, count) for each in hidden if cover.waits_last]
        if not stored and cover.backward:
            self._add_regather(where, source.layouts, target.layouts, kind)
        if stored and flows and self._rounds_differently:
            self._add_time(where, ("replicas", key), lambda: self._replica_seconds(source, target, kind))
        self._constrain_edge(value, where, source, target, kind, flows, stored)

    def _constrain_edge(
        self,
        value: Node,
        where: Scope,
        source: LayoutSource,
        target: LayoutSource,
        kind: TensorType,
        flows: bool,
        stored: bool,
    ) -> None:
        ends, fused, mesh = (source.layouts, target.layouts), (source.fused, target.fused), self.mesh
        key = ends, kind, flows
        if any(source.fused) or any(target.fused):
            self._add_penalty(
                where, ("fused", key, fused), lambda: penalties.parting_a_fusion(*ends, fused, kind, mesh)
            )
        if self.constraints.repeats > 1:
            self._keep_apart(value, where, *ends, flows)
        axes = tuple(axis for axis, role in enumerate(self.constraints.roles) if role.storage == "computed")
        if flows and not stored and value in self._cast:
            self._add_penalty(where, ("narrow", key), lambda: penalties.all_reducing_a_gradient(*ends))
        if value in self._pinned:
            self._add_penalty(where, ("pin", key), lambda: penalties.moving_a_pinned_weight(*ends, kind.shape, mesh))
        elif value in self.analysis.weights and axes:
            self._add_penalty(where, ("role", key), lambda: penalties.regathering_a_weight(*ends, axes))

    def _add_regather(
        self, where: Scope, sources: Sequence[Layout], targets: Sequence[Layout], kind: TensorType
    ) -> None:
        """Where a strategy frees a linear's gathered input, a plain all-gather runs again in backward."""
        axes = [axis for axis, role in enumerate(self.constraints.roles) if "activations" in role.regathers]

        def ticks() -> np.ndarray:
            seconds = self.time_model.reshards(sources, targets, kind, False) * gathers(sources, targets, axes)
            return np.round(seconds * self.constraints.repeats * TICKS_PER_SECOND)

        if axes:
            self.regathers.append(
                Table(where.variables, self.memo(("again", sources, targets, kind), ticks), where.weight)
            )

    def _replica_seconds(self, stored: LayoutSource, computed: LayoutSource, kind: TensorType) -> list[list[float]]:
        """Where replicas each compute a weight's whole gradient, they all take the first one's."""

        def seconds(layout: Layout, other: Layout) -> float:
            axes = self.constraints.replica_axes(layout, other)
            return self.time_model.reshard(replaced(layout, axes, PARTIAL), layout, kind, True) if axes else 0

        return [[seconds(layout, other) for other in computed.layouts] for layout in stored.layouts]

    def _keep_apart(
        self, value: Node, where: Scope, sources: Sequence[Layout], targets: Sequence[Layout], flows: bool
    ) -> None:
        """Forbids reshards that would communicate between microbatches."""
        facts = tuple(sources), tuple(targets), type_of(value).shape, self.mesh[0], flows, len(where.variables) == 1
        self._add_penalty(where, ("apart", facts), lambda: penalties.mixing_microbatches(*facts))
        self.mixings.append((value, self.penalties[-1]))

    def _add_exit(self, value: Node, exit: Exit) -> None:
        source, kind = self.sources[value], type_of(value)
        ends = [exit.graph_layout(layout, self.mesh) for layout in source.layouts]
        flows = kind.requires_grad and not exit.lazy

        def seconds() -> list[float]:
            distinct = list(dict.fromkeys(ends))
            table = self.time_model.reshards(source.layouts, distinct, kind, flows)
            return [row[distinct.index(end)] for row, end in zip(table, ends, strict=True)]

        self._add_time(Scope((source.variable,)), (exit, source.layouts, kind), seconds)
        if self.constraints.repeats > 1:
            self._keep_apart(value, Scope((source.variable,)), source.layouts, ends, flows)
