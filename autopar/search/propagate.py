"""Finds the splits worth considering, by passing each operator's factors on to its neighbours.

    q = linear(x, w)             splitting h of the reshape asks for q in units of d,
    heads = reshape(q, (h, d))   and so for w's rows in units of d

Splits that pass into one another form a family, such as "the batch" or "this layer's heads".
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable

import numpy as np
import torch
from networkx.utils import UnionFind
from torch.fx import Graph, Node

from autopar.ir.graph import (
    call_key,
    has_one_result,
    is_operator,
    is_parameter,
    name_of,
    operands,
    result_types,
    role_of,
    type_of,
)
from autopar.ir.layout import Shape, Split
from autopar.ir.operators import FactorSplit, Signature
from autopar.ir.repeats import Fold
from autopar.ir.rounding import Rounding
from autopar.rules import factors_of
from autopar.rules.algorithm import Site
from autopar.rules.rule import Term, factor_split, split_of
from autopar.runtime.kernels.packed import move_tokens
from autopar.search.repeats import find_repeats

HEAVY = frozenset({"matmul", "table", "loss"})


def results(node: Node) -> list[Node | None]:
    """The value of each of an operator's results, or None where nothing reads it."""
    if has_one_result(node):
        return [node]
    read = {user.args[1]: user for user in node.users if user.op != "output"}
    return [read.get(index) for index in range(len(node.meta["type"]))]


class Analysis:
    """What the search needs to know about a graph, whatever the mesh."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.placeholders = graph, graph.find_nodes(op="placeholder")
        self.parameters = {name_of(node): node for node in self.placeholders if is_parameter(node)}
        firsts: dict[Hashable, Node] = {}
        alike = {node: firsts.setdefault(call_key(node), node) for node in graph.nodes if node.op == "call_function"}
        signatures = {node: Signature.of(node) for node in firsts.values() if is_operator(node)}
        readings = {node: factors_of(signature) for node, signature in signatures.items()}
        self.signatures = {node: signatures[first] for node, first in alike.items() if first in signatures}
        self.readings = {node: readings[alike[node]] for node in self.signatures}
        # Masks, positions and the like follow from plain inputs alone. They are left out of the search, and each
        # rank computes the shards that it needs.
        self.searched: set[Node] = set()
        # Parameters, and what is made from them alone at no greater size.
        self.weights = set(self.parameters.values())
        # These are searched even where they follow from inputs alone, so that each is made once for all its readers.
        self.decisions = Rounding(graph.nodes).decisions
        self._find_roles()
        # The operators whose sharding the search chooses, in order.
        self.operators = [node for node in self.readings if node in self.searched]
        self.fold = Fold(
            find_repeats(
                [node for node in alike if node in self.searched],
                self.searched,
                lambda node: (alike[node], node in self.weights, node in self.decisions, node.meta.get("window")),
            )
        )
        self._families = UnionFind()
        self._splits: dict[Node, dict[FactorSplit, tuple[Node, Split]]] = {
            node: {} for node in self.readings if node not in self.fold.stand_ins
        }
        self._propagate()
        self._classify()

    def per_operator(self, measure: Callable[[Node], object]) -> np.ndarray:
        """An entry for each of the `operators`, which is worked out once for all copies in a Repeat."""
        distinct, numbers = self._distinct_operators
        return np.array([*map(measure, distinct)], dtype=float)[numbers]

    @functools.cached_property
    def _distinct_operators(self) -> tuple[list[Node], np.ndarray]:
        distinct: dict[Node, int] = {}
        numbers = [distinct.setdefault(self.fold(node), len(distinct)) for node in self.operators]
        return [*distinct], np.array(numbers, dtype=int)

    @functools.cached_property
    def total_bytes(self) -> int:
        """Of all the graph's values."""
        return sum(kind.nbytes for node in self.graph.nodes if node.op != "output" for kind in result_types(node))

    @functools.cached_property
    def num_products(self) -> int:
        return sum(self.kind(node) == "matmul" for node in self.operators)

    def site(self, node: Node, reading: int, mesh: Shape) -> Site:
        context = self.splits(node), mesh, self.num_sharing(node), node.meta.get("window", ())
        return Site(self.signatures[node], self.readings[node][reading], *context)

    def num_sharing(self, node: Node) -> int:
        """The linears that read this one's input, and have parameters for weights."""
        if node.target is not torch.ops.aten.linear.default or not all(map(is_parameter, operands(node)[1:])):
            return 1
        x = operands(node)[0]
        return sum(user.target is node.target and all(map(is_parameter, operands(user)[1:])) for user in x.users)

    def kind(self, node: Node) -> str:
        return self.readings[node][0].rule.kind if self.readings.get(node) else ""

    def splits(self, node: Node) -> dict[FactorSplit, str]:
        """An operator's useful splits, each with its family's meaning: "batch", "sequence", "feature" or "other"."""
        members = self._splits[self.fold(node)]
        found = {split: self._meanings.get(self._families[member]) for split, member in members.items()}
        return {split: meaning for split, meaning in sorted(found.items()) if meaning}

    def splits_experts(self, node: Node, split: FactorSplit) -> bool:
        """Whether the split passes into that of a stack of weights, along the stack."""
        return self._families[self._splits[self.fold(node)][split]] in self._stack_families

    @functools.cached_property
    def _stack_families(self) -> set[object]:
        return {self.family(x, Split(0)) for x in self.parameters.values() if type_of(x).ndim == 3}

    def meaning(self, value: Node, split: Split) -> str | None:
        return self._meanings.get(self.family(value, split))

    def family(self, value: Node, split: Split) -> object:
        return self._families[self.fold(value), split]

    def families(self, value: Node) -> dict[Split, object]:
        """Of every split that has reached this value, useful or not."""
        return {split: self.family(value, split) for split in self._seen[self.fold(value)]}

    def value_splits(self, value: Node) -> list[Split]:
        return sorted(split for split in self._seen[self.fold(value)] if self.meaning(value, split))

    def _find_roles(self) -> None:
        from_inputs: set[Node] = set()
        for node in (node for node in self.graph.nodes if node.op != "output"):
            sources = node.all_input_nodes
            if node.op == "placeholder":
                if role_of(node) == "input":
                    from_inputs.add(node)
            elif any(source in from_inputs for source in sources):
                from_inputs.add(node)
            elif self.kind(node) not in HEAVY:
                learnt = [source for source in sources if source in self.searched]
                sizes = [type_of(source).numel if has_one_result(source) else math.inf for source in learnt]
                small = not has_one_result(node) or type_of(node).numel <= sum(sizes)
                if learnt and small and all(source in self.weights for source in learnt):
                    self.weights.add(node)
            trained = has_one_result(node) and type_of(node).requires_grad
            is_seed = trained or node in self.weights or node in self.decisions or "layout" in node.meta
            is_seed |= node.target is move_tokens  # it communicates, so it must run once
            if is_seed or not self.searched.isdisjoint(sources):
                self.searched.add(node)

    def _propagate(self) -> None:
        ends: dict[tuple[Node, int], list[tuple[Node, Term]]] = {}
        touching: dict[Node, list[tuple[Node, int, Term]]] = collections.defaultdict(list)
        work: list[tuple[Node, FactorSplit]] = []
        for node in self._splits:
            for reading, factors in enumerate(self.readings[node]):
                pairs = zip([*operands(node), *results(node)], factors.operands + factors.results, strict=True)
                ends[node, reading] = [(self.fold(value), term) for value, term in pairs if value is not None]
                for value, term in ends[node, reading]:
                    touching[value].append((node, reading, term))
                free = [name for name, size in factors.sizes.items() if size > 1 and name not in factors.whole]
                work += [(node, FactorSplit(reading, name)) for name in free]

        self._seen: dict[Node, set[Split]] = collections.defaultdict(set)
        self._refused: list[tuple[Node, Split]] = []  # splits that a product cannot take
        while work:
            node, split = work.pop()
            if split in self._splits[node]:
                continue
            factors = self.readings[node][split.reading]
            members = [(v, s) for v, term in ends[node, split.reading] if (s := split_of(term, factors, split))]
            if not members:
                continue
            self._splits[node][split] = members[0]
            self._families.union(*members)
            for value, part in members:
                if part not in self._seen[value]:
                    self._seen[value].add(part)
                    for other, reading, term in touching[value]:
                        if passed := factor_split(term, self.readings[other][reading], reading, part):
                            work.append((other, passed))
                        is_refused = not passed or passed.factor in self.readings[other][reading].windows
                        if is_refused and other is not value and self.kind(other) == "matmul":
                            self._refused.append((value, part))

    def _classify(self) -> None:
        """A family is useful if it has a contiguous split of a placeholder or a heavy operator, or links heavy ones."""
        family = self._families.__getitem__
        useful, feature, inner_dims = set(), set(), set()
        made, consumed = collections.defaultdict(set), collections.defaultdict(set)
        for value, parts in self._seen.items():
            for part in parts:
                plain = part == Split(part.dim)
                if plain and value.op == "placeholder":
                    useful.add(family((value, part)))
                if plain and part.dim > 0:
                    inner_dims.add(family((value, part)))
        for node, found in self._splits.items():
            if (kind := self.kind(node)) not in HEAVY and kind != "norm":
                continue
            for split, member in found.items():
                factors, root = self.readings[node][split.reading], family(member)
                if split.outer == split.inner == 1:
                    useful.add(root)
                if not factors.is_summed(split.factor):
                    made[root].add(node)
                if split.factor in factors.rule.exchanges or (kind == "loss" and factors.is_summed(split.factor)):
                    feature.add(root)
                for number, (value, term) in enumerate(zip(operands(node), factors.operands, strict=True)):
                    if split_of(term, factors, split) and number not in factors.addends:
                        feature.add(root) if value in self.weights else consumed[root].add(node)
        useful |= {root for root, nodes in consumed.items() if root in made and len(nodes | made[root]) > 1}

        kinds = {"batch": self._batch_families(feature), "feature": feature, "sequence": inner_dims, "other": useful}
        self._meanings = {root: next(name for name, roots in kinds.items() if root in roots) for root in useful}

    def _batch_families(self, feature: set[object]) -> set[object]:
        """An input's batch is its first dimension, or its second if only that stays sharded through attention."""
        blocked = {self._families[member] for member in self._refused}
        clear, leading = set(), set()
        for node in self.placeholders:
            if role_of(node) == "input" and "tokens" not in node.meta:
                roots = [self._families[node, s] for s in (Split(0), Split(1)) if s in self._seen[node]]
                roots = [root for root in roots if root not in feature]
                if Split(0) in self._seen[node]:
                    clear.update([root for root in roots if root not in blocked][:1])
                    leading.update(roots[:1])
        packed = {self._families[node, Split(0)] for node in self.placeholders if "tokens" in node.meta}
        return (clear or leading) | packed
