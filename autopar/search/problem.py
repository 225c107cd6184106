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
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from autopar.cost.time import Cover, TimeModel, gathers, lean_buckets, split_axes
from autopar.ir.graph import (
    TensorType,
    ancestors,
    has_one_result,
    is_lazy,
    is_parameter,
    name_of,
    operands,
    result_types,
    sent_type,
    stored_type,
    type_of,
)
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Layout, cuts, gradient_layout, replaced
from autopar.ir.operators import AlgorithmUse, OpSharding, are_equivalent
from autopar.ir.repeats import Fold
from autopar.ir.route import LOCAL_KINDS, route
from autopar.rules.algorithm import Algorithm, Saved
from autopar.rules.registry import algorithms_of
from autopar.runtime.kernels.packed_attention import packed_attention
from autopar.search.captured import Captured
from autopar.search.covers import Covers
from autopar.search.eliminate import Table
from autopar.search.exits import Exit
from autopar.search.fusions import Fusions
from autopar.search.prices import GraphPrices, local_bytes
from autopar.search.propagate import HEAVY, results
from autopar.search.shardings import by_algorithms, leaves_a_rank_idle, plain_choice, shardings, whole_choice
from autopar.search.strategies import AUTO, MICROBATCHES, Role, named_shardings, offer_of, storage_layouts
from autopar.search.target import Constraints

# Costs are whole numbers of these, so that equal blocks tie exactly and get equal layouts.
TICKS_PER_SECOND = 1e10
# What it costs to go against a strategy's name: more than any step, yet finite, as a model may leave no other way.
_OFF_STRATEGY = 1e12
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


Reader = tuple[
    LayoutSource, bool
]  # the layouts in which an operator takes a value, and whether it sends a gradient back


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
        outputs: Any = analysis.graph.output_node().args[0]
        for value, exit in zip(outputs, constraints.exits, strict=False):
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

    def algorithm(self, node: Node, sharding: OpSharding) -> Algorithm:
        """What runs the operator under this sharding."""
        if sharding.fusion:
            return self.fusions[node]
        use = sharding.algorithm
        return algorithms_of(self.analysis.readings[node][sharding.reading].rule)[use.name] if use else Algorithm()

    def saved(self, node: Node, sharding: OpSharding) -> Saved:
        """What the operator keeps for backward under this sharding, with one rank's share of the `other_bytes`."""
        if is_lazy(node):
            return Saved()
        saved = self.algorithm(node, sharding).saved(self.saved_tensors[node])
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

    def memo(self, key: Any, make: Callable[..., object]) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _add_time(self, where: Scope, key: Any, seconds: Any) -> None:
        costs = self.memo(key, lambda: np.round(np.array(seconds()) * TICKS_PER_SECOND))
        self.times.append(Table(where.variables, costs, where.weight))

    def _add_penalty(self, where: Scope, key: object, costs: Callable[[], np.ndarray]) -> None:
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
        found = self.memo(("shardings", key), lambda: self._shardings(node, pinned))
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

    def _shardings(self, node: Node, pinned: bool) -> list[OpSharding]:
        """A pin outranks a strategy's name."""
        op, readings, mesh = self.analysis.signatures[node], self.analysis.readings[node], self.mesh
        offer, whole = offer_of(self.analysis, node), whole_choice(op)
        unsplit, splits = offer.unsplit, offer.splits
        roles = [AUTO if pinned and role is not MICROBATCHES else role for role in self.constraints.roles]
        per_axis = [role.narrow(offer) if size > 1 else [whole] for size, role in zip(mesh, roles, strict=True)]
        if settled := (self.constraints.by_microbatch or {}).get(node):
            per_axis[0] = [plain_choice(op, readings, settled)]
        elif self.constraints.num_stages:
            talking = [x for x in splits if x.split and x.split.factor in readings[x.split.reading].mixing]
            per_axis[0] = [choice for choice in per_axis[0] if choice not in talking] or unsplit
        found = shardings(op, readings, per_axis, mesh)
        needs_algorithm = settled and settled.algorithm  # to keep the microbatches apart
        if not found and not needs_algorithm:
            return shardings(op, readings, [[*choices, whole] for choices in per_axis], mesh)
        if offer.kind in HEAVY and AUTO not in roles:
            busy = [x for x in found if not any(leaves_a_rank_idle(x, readings[x.reading], f, mesh) for f in x.factors)]
            found = busy or found
        found = self._with_algorithms(node, found, roles) if readings else found
        if needs_algorithm and not any(each.algorithm for each in found):  # the other axes' splits rule it out
            whole_on_others = shardings(op, readings, [per_axis[0], *([whole] for _ in mesh[1:])], mesh)
            return found + self._with_algorithms(node, whole_on_others, roles)
        return found

    def _with_algorithms(self, node: Node, plain: list[OpSharding], roles: Sequence[Role]) -> list[OpSharding]:
        """A strategy that names an algorithm for its axes gets only that. Axes that are left open may use any."""
        sites = [self.analysis.site(node, reading, self.mesh) for reading in range(len(self.analysis.readings[node]))]
        offered = [(x, x.algorithm) for each in plain for x in by_algorithms(each, sites[each.reading]) if x.algorithm]

        named = named_shardings(self.analysis.signatures[node], plain, [x for x, _ in offered], roles, self.mesh)

        def is_allowed(sharding: OpSharding, use: AlgorithmUse) -> bool:
            algorithm = self.algorithm(node, sharding)
            if algorithm.needs_overlap and (self.constraints.compile or not self.time_model.hardware.overlap):
                return False
            return algorithm.suits_any_strategy or all(roles[axis] is AUTO for axis in use.axes)

        alone = [x for x in plain if sites[x.reading].factors.windows.isdisjoint(x.factors)]
        found = named or alone + [x for x, use in offered if is_allowed(x, use)]
        if part := self.fusions.get(node):
            return found + [x for each in found for x in part.shardings(each, sites[each.reading])]
        return found

    def forward_seconds(self, node: Node, sharding: OpSharding) -> float:
        total = self.memo(("seconds", id(sharding)), lambda: (self._seconds(node, sharding), sharding))[0]
        return total / self.prices.passes(node)

    def _seconds(self, node: Node, sharding: OpSharding) -> float:
        return self.prices.seconds(node, sharding, self.algorithm(node, sharding))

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
        if any(target.fused) or any(source.fused):
            joined = "fused", key, source.fused, target.fused
            self._add_penalty(where, joined, lambda: self._parts_fusion(source, target, kind))
        if self.constraints.repeats > 1:
            self._keep_apart(value, where, source.layouts, target.layouts, flows)
        axes = tuple(axis for axis, role in enumerate(self.constraints.roles) if role.storage == "computed")
        if flows and not stored and value in self._cast:
            self._add_penalty(where, ("narrow", key), lambda: _all_reduces_gradient(source, target))
        if value in self._pinned:
            self._add_penalty(where, ("pin", key), lambda: self._moves(source, target, kind))
        elif value in self.analysis.weights and axes:
            self._add_penalty(where, ("role", key), lambda: _regathers(source, target, axes))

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
        """Forbid reshards that would communicate between microbatches. With one variable, the two sides go pairwise."""
        shape, mesh = type_of(value).shape, self.mesh[:1]

        @functools.cache
        def mixes(a: Layout, b: Layout) -> bool:
            ways = [(a, b), (gradient_layout(b), gradient_layout(a))] if flows else [(a, b)]
            routes = (route(cuts(start, shape, mesh), cuts(end, shape, mesh)) for start, end in ways)
            return any(hop.kind not in LOCAL_KINDS for hops in routes for hop in hops)

        def table() -> np.ndarray:
            starts, ends = ([layout[:1] for layout in side] for side in (sources, targets))
            if len(where.variables) > 1:
                rows = {a: np.array([mixes(a, b) for b in ends]) for a in set(starts)}
                pairs: list[object] = [rows[a] for a in starts]
            else:
                pairs = [*map(mixes, starts, ends)]
            return np.array(pairs) * 1e3 * _OFF_STRATEGY

        key = "apart", len(where.variables), shape, flows, tuple(sources), tuple(targets)
        self._add_penalty(where, key, table)
        self.mixings.append((value, self.penalties[-1]))

    def _parts_fusion(self, source: LayoutSource, target: LayoutSource, kind: TensorType) -> np.ndarray:
        """Penalises fusing only one end of an edge within a fused operator, and a reshard in front of a fused end."""
        starts, ends = ([*dict.fromkeys(side.layouts)] for side in (source, target))
        moves = np.array([[not are_equivalent(a, b, kind, self.mesh) for b in ends] for a in starts])
        moves = moves[np.ix_([*map(starts.index, source.layouts)], [*map(ends.index, target.layouts)])]
        parted = np.not_equal.outer(source.fused, target.fused) if source.fused else False
        return (parted | (moves & np.array(target.fused))) * _OFF_STRATEGY

    def _moves(self, source: LayoutSource, target: LayoutSource, value: TensorType) -> np.ndarray:
        """A pinned weight is computed with as it is stored. A bias that is added once still counts as replicated."""

        def held(layout: Layout) -> list[Any]:
            return [REPLICATED if cut == PARTIAL else cut for cut in cuts(layout, value.shape, self.mesh)]

        starts, ends = ([*map(held, side.layouts)] for side in (source, target))
        return np.array([[0 if start == end else np.inf for end in ends] for start in starts])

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


def _all_reduces_gradient(source: LayoutSource, target: LayoutSource) -> np.ndarray:
    a, b = (np.array([[p == VARYING for p in layout] for layout in side.layouts]) for side in (source, target))
    return (~a[:, None] & b[None]).sum(-1) * _OFF_STRATEGY


def _regathers(source: LayoutSource, target: LayoutSource, axes: Sequence[int]) -> np.ndarray:
    """Penalises a weight that is stored split and computed with whole, or the other way round."""
    a, b = (split_axes(side.layouts)[:, list(axes)] for side in (source, target))
    return (a[:, None] != b[None]).sum(-1) * _OFF_STRATEGY
