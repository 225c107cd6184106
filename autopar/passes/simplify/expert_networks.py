"""Takes the operators from a mixture's first grouped product to its last out of the graph, as the experts' network."""

from __future__ import annotations

import collections
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from autopar.capture.symbols import SYMBOLIC
from autopar.ir.body import Body
from autopar.ir.graph import operands, producer, result_types, type_of
from autopar.ir.layout import Split
from autopar.ir.sizes import map_nest
from autopar.passes.simplify.low_rank import terms_of
from autopar.passes.simplify.rows import SHAPED, emit_beside, is_same, reshaped
from autopar.rules.registry import elementwise, entry_for
from autopar.runtime.kernels.experts import Network
from autopar.runtime.kernels.grouped import grouped_mm, own_entries, own_product

aten = torch.ops.aten


class Unsupported(Exception):
    """Why a mixture keeps its sort."""


def _is_halving(node: Node) -> bool:
    """Whether it cuts the features into equal parts."""
    args: Any = node.args
    return node.target is aten.split_with_sizes.default and len(set(args[1])) == 1 and args[2:] in ((1,), (-1,))


def _refuse_symbol(symbol: object) -> None:
    raise Unsupported("a number in the experts' network changes from call to call")


class _Extractor:
    """Copies operators into a graph whose arguments are the groups, then rows, tables and shared tensors as lists."""

    def __init__(self, inside: Sequence[Node], sorted_values: Collection[Node], choices: Collection[Node]) -> None:
        self._sorted, self._choices, self._count = sorted_values, choices, type_of(operands(inside[-1])[1]).shape[0]
        self.graph = Graph()
        self._groups, *self._lists = map(self.graph.placeholder, ("groups", "rows", "tables", "shared"))
        self.operands: tuple[list[Node], ...] = [], [], []
        self.terms = {node: terms_of(operands(node)[1]) for node in inside if node.target is grouped_mm}
        self._copies: dict[Node, Node] = {}
        for node in inside:
            self._copies[node] = self._copy(node)
        self.graph.output(self._copies[inside[-1]])

    def _argument(self, kind: int, value: Node) -> Node:
        if value not in self.operands[kind]:
            self.operands[kind].append(value)
        return self.graph.call_function(operator.getitem, (self._lists[kind], self.operands[kind].index(value)))

    def table_behind(self, value: Node) -> Node | None:
        """The table, if `value` holds its entry for each row's expert, as a bias does."""
        args: Any = value.args
        looks_up = value.target is aten.index.Tensor and len(args[1]) == 1 and args[1][0] in self._choices
        return (
            args[0] if looks_up and args[0] not in self._sorted and type_of(args[0]).shape[0] == self._count else None
        )

    def _value(self, value: Node) -> Node:
        if value in self._copies:
            return self._copies[value]
        if table := self.table_behind(value):
            return self.graph.call_function(own_entries, (self._argument(1, table), self._groups))
        return self._argument(0 if value in self._sorted else 2, value)

    def _copy(self, node: Node) -> Node:
        if node.target is grouped_mm:
            return self._product(node)
        args: Any = map_arg(node.args, self._value)
        target: Any = node.target
        if target in SHAPED:
            args = args[0], [-1, *type_of(node).shape[1:]]
        elif _is_halving(node):  # so that it also serves for a part of the features
            target, args = aten.tensor_split.sections, (args[0], len(args[1]), 1)
        map_nest((args, dict(node.kwargs)), SYMBOLIC, _refuse_symbol)
        return self.graph.call_function(target, args, map_arg(node.kwargs, self._value))

    def _product(self, node: Node) -> Node:
        x, total = self._value(operands(node)[0]), None
        for factors, scale in self.terms[node]:
            y = x
            for table, flipped in factors:
                y = self.graph.call_function(own_product, (y, self._argument(1, table), flipped, self._groups))
            if total is not None:
                total = self.graph.call_function(aten.add.Tensor, (total, y), {"alpha": scale})
            else:
                total = y if scale == 1 else self.graph.call_function(aten.mul.Tensor, (y, scale))
        assert total is not None
        return total

    def hidden_splits(self, last: Node) -> tuple[Split | None, ...]:
        """How each table is split when the last product's input features are. Empty if they cannot be."""
        found: dict[Node, set[Split | None]] = collections.defaultdict(set)

        def note(product: Node, at: int, split: Split) -> None:
            """In each term, the factor `at` that end has these features. The others stay whole."""
            for term in self.terms[product]:
                for factor in term.factors:
                    own = split._replace(dim=3 - split.dim) if factor.flipped else split
                    found[factor.table].add(own if factor is term.factors[at] else None)

        note(last, 0, Split(1))
        pending = [(operands(last)[0], 1, 1)]
        while pending:
            value, outer, inner = pending.pop()
            node = producer(value)[0]
            args: Any = node.args
            if bias := self.table_behind(value):
                found[bias].add(Split(1, outer, inner))
            elif value not in self._copies or type_of(value).ndim != 2:
                return ()
            elif node.target is grouped_mm and operands(node)[0] not in self._copies:
                note(node, -1, Split(2, outer, inner))
            elif _is_halving(node):
                pending.append((operands(node)[0], outer * len(result_types(node)), inner))
            elif node.target is aten.slice.Tensor and _takes_every_nth(node):
                pending.append((operands(node)[0], outer, inner * args[4]))
            elif entry_for(node.target) is elementwise or torch.Tag.pointwise in getattr(node.target, "tags", ()):
                pending += [(x, outer, inner) for x in operands(node) if type_of(x).shape[-1:] not in ((), (1,))]
            else:
                return ()
        splits = [found.get(table, ()) for table in self.operands[1]]
        return tuple(next(iter(each)) for each in splits) if all(len(each) == 1 for each in splits) else ()


def _takes_every_nth(node: Node) -> bool:
    args: Any = node.args
    width = type_of(args[0]).shape[1]
    return (
        len(args) == 5
        and args[1] in (1, -1)
        and 0 <= (args[2] or 0) < args[4]
        and type_of(node).shape[1] * args[4] == width
    )


def extract_network(
    inside: Sequence[Node], sorted_values: Collection[Node], choices: Collection[Node]
) -> tuple[Network, list[Node], list[Node], list[Node]]:
    """The network, and its operands: those with a row for each token, an entry for each expert, and neither.

    `choices` are the sorted values that hold each row's expert.
    """
    members = set(inside)
    if any(user not in members and user.users for node in inside[:-1] for user in node.users):
        raise Unsupported(f"a value between the products is read elsewhere (at {inside[0].meta['source']})")
    extractor = _Extractor(inside, sorted_values, choices)
    flops = sum(2 * term.size for terms in extractor.terms.values() for term in terms)
    work = [node for node in inside if node.target is not operator.getitem and not getattr(node.target, "is_view", 0)]
    kinds = [kind for node in work for kind in (*result_types(node), type_of(operands(node)[0]))]
    moved = sum(kind._replace(shape=kind.shape[1:]).nbytes for kind in kinds)
    network = Network(Body(extractor.graph), extractor.hidden_splits(inside[-1]), flops, moved)
    return network, *extractor.operands  # type: ignore[return-value]


def _only_reader(value: Node) -> tuple[Any, Node]:
    """The one operator that reads `value` or a reshape of it, if there is just one, and what it reads."""
    while len(value.users) == 1 and (reader := next(iter(value.users))).target is aten.reshape.default:
        value = reader
    return (next(iter(value.users)) if len(value.users) == 1 else None), value


def absorb_sum(mixture: Node) -> None:
    """sum(mul(experts(...), gates), 1)   ->   experts(..., gates)"""
    (tokens, slots, width), (reader, value), gates = type_of(mixture).shape, _only_reader(mixture), None
    if reader and reader.target in (aten.mul.Tensor, aten.bmm.default) and len(reader.all_input_nodes) == 2:
        (gates,) = (x for x in reader.all_input_nodes if x is not value)
        shape = type_of(value).shape
        expected = (tokens, 1, slots) if reader.target is aten.bmm.default else (*shape[:-1], 1)
        if not is_same((type_of(gates)[:2], shape[-1]), ((expected, type_of(value).dtype), width)):
            return
        if reader.target is aten.mul.Tensor:
            reader, value = _only_reader(reader)
        elif reader.args[1] is not value:
            return
    elif not reader or reader.target is not aten.sum.dim_IntList:
        return
    adds_slots = reader and reader.target is aten.sum.dim_IntList and [*reader.args[1]] in ([1], [-2])
    is_product = reader and reader.target is aten.bmm.default and gates is reader.args[0]
    if not (adds_slots or is_product) or not is_same(type_of(value).shape, (tokens, slots, width)):
        return
    if type_of(reader).dtype == type_of(mixture).dtype and reader.meta.get("region") == mixture.meta.get("region"):
        *arguments, _, network = mixture.args
        with mixture.graph.inserting_before(reader):
            gates = gates and reshaped(gates, (tokens, slots), mixture)
            kind, network = type_of(mixture)._replace(shape=(tokens, width)), network._replace(sums=True)  # type: ignore[union-attr]
            total = emit_beside(mixture, mixture.target, kind, *arguments, gates, network)
            reader.replace_all_uses_with(reshaped(total, type_of(reader).shape, mixture))
