"""Makes one operator of a mixture of experts, in which each token's result depends on that token alone.

order = argsort(choices)
rows = x[order // k]
y = grouped_mm(act(grouped_mm(rows, w1, ends)), w2, ends)   ->   out = experts(choices, [x], [w1, w2], ..., network)
out[order] = y

A sort of the whole batch would make every rank gather it. But the sort only permutes rows, and all that follows treats
them alike until they are put back. So each sorted value is replaced by its counterpart in the tokens' own order.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from autopar.capture.builder import Setting
from autopar.capture.operators.counts import SORTS, counted_choices, uncopied
from autopar.ir.graph import ancestors, emit_result, is_operator, operands, producer, type_of
from autopar.ir.nodes import Outcome, counted
from autopar.passes.simplify.expert_networks import Unsupported, absorb_sum, extract_network
from autopar.passes.simplify.rows import (
    SHAPED,
    drop_unread,
    emit_beside,
    emit_like,
    is_same,
    reshaped,
    treats_rows_alike,
    unreshaped,
    with_size,
)
from autopar.runtime.kernels.experts import experts
from autopar.runtime.kernels.grouped import grouped_mm
from autopar.runtime.kernels.ops import histogram

aten = torch.ops.aten
TITLE = "route tokens to experts where they are"
_DIVISIONS = (aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)


class _Unsorted(NamedTuple):
    """Before the sort, a value was `node` with each row repeated. Without a node, it was the rows' numbers."""

    node: Node | None
    repeats: int = 1


def _along_rows(node: Node) -> tuple[Node, Node, Any] | None:
    """The tensor, the index and the source, if any, of an operator that picks or writes whole rows."""
    args: Any = node.args
    if node.target in (aten.index.Tensor, aten.index_put.default):
        return (args[0], args[1][0], (*args, None)[2]) if len(args[1]) == 1 and type_of(args[1][0]).ndim == 1 else None
    by_rows = node.target in (aten.index_select.default, aten.index_copy.default, aten.index_add.default)
    if node.target in (aten.gather.default, aten.scatter.src):
        by_rows = is_same(type_of(args[0]).shape[1:], type_of(args[2]).shape[1:])
    return (args[0], args[2], (*args, None)[3]) if by_rows and args[1] == 0 and not node.kwargs else None


def _numbering(node: Node, rows: object) -> int | None:
    """`k`, if the node is `arange(rows) // k`."""
    source, repeats = uncopied(node), 1
    if source.target is aten.expand.default and type_of(operands(source)[0]).shape[1:] == (1,):
        source, repeats = uncopied(operands(source)[0]), type_of(source).shape[-1]
    counts = source.target is aten.arange.default and type_of(node).ndim == 1 and type(repeats) is int
    return repeats if counts and is_same(type_of(source).numel * repeats, rows) else None


class _Unsorter:
    """Follows one sort. It adds the unsorted values as it goes, and the graph reads them only if all goes well."""

    def __init__(self, sort: Node) -> None:
        self._sort, (self._choices,) = sort, operands(sort)
        self._rows = type_of(self._choices).shape[0]
        self._unsorted = {x: _Unsorted(None if producer(x)[1] else self._choices) for x in sort.users}
        self._inverses: set[Node] = set()  # of the sort's permutation
        self._replaced: dict[Node, Node] = {}
        self._waiting: set[Node] = set()  # sorted values between two products, which get no unsorted form
        self.count = 0

    def run(self) -> None:
        pending = {user for x in self._unsorted for user in x.users}
        while pending:
            pending.remove(node := min(pending))
            with node.graph.inserting_before(node):
                self._visit(node)
            if node not in self._replaced:
                pending.update(node.users)
        for old, new in self._replaced.items():
            old.replace_all_uses_with(new)
            for user in [x for x in new.users if x.target is aten.reshape.default]:
                with user.graph.inserting_before(user):
                    user.replace_all_uses_with(reshaped(new, type_of(user).shape, user))

    def _is_sorted(self, node: Node) -> bool:
        return node in self._unsorted or node in self._waiting

    def _visit(self, node: Node) -> None:
        if node.op == "output":
            raise Unsupported("the model returns a tensor in the experts' order")
        if node.target is grouped_mm:
            return self._product(node)
        if not self._waiting.isdisjoint(node.all_input_nodes):
            return self._between_products(node)
        if node.target is operator.getitem:
            return self._result(node)
        if node.target in SORTS and self._unsorted.get(operands(node)[0]) == _Unsorted(None) and _is_ascending(node):
            return self._inverses.add(node)
        if (parts := _along_rows(node)) and self._by_position(node, *parts):
            return None
        if not self._inverses.isdisjoint(node.all_input_nodes):
            raise Unsupported(f"the sort's inverse is put to another use (at {node.meta['source']})")
        return self._row_by_row(node)

    def _result(self, node: Node) -> None:
        source, number = producer(node)
        if source in self._inverses and number == 1:
            self._inverses.add(node)
        elif source in self._unsorted:
            results, repeats = self._unsorted[source]
            assert results
            self._unsorted[node] = _Unsorted(emit_result(results, number), repeats)
        elif node.users:
            raise Unsupported(f"the sorted order is sorted again (at {node.meta['source']})")

    def _by_position(self, node: Node, x: Node, index: Node, source: Node | None) -> bool:
        """Sorting, by `x[order]`, and putting back, by `x[order] = y`, `y[inverse]` or adding into the tokens."""
        if source is None and index in self._inverses and x in self._unsorted:
            self._replaced[node] = self._spelt_out(x)
            return True
        unsorted, kind = self._unsorted.get(index), type_of(x)
        if (
            unsorted is None
            or unsorted.node
            or self._is_sorted(x)
            or not is_same(kind.shape[0] * unsorted.repeats, self._rows)
        ):
            return False
        adds = node.target is aten.index_add.default or node.args[3:] == (True,)
        if source is None:
            repeats = _numbering(x, self._rows)
            self._unsorted[node] = _Unsorted(None, repeats) if repeats else _Unsorted(x, unsorted.repeats)
        elif not adds and unsorted.repeats == 1 == _numbering(source, self._rows):
            self._inverses.add(node)
        elif source not in self._unsorted or not is_same(type_of(source).shape[1:], kind.shape[1:]):
            return False
        elif adds:
            total = self._spelt_out(source)
            if unsorted.repeats > 1 or type_of(total).dtype != kind.dtype:
                parts = reshaped(total, (kind.shape[0], unsorted.repeats, *kind.shape[1:]), node)
                total = emit_beside(node, aten.sum.dim_IntList, kind, parts, [1], dtype=kind.dtype)
            is_zero = x.target is aten.full.default and x.args[1] == 0
            self._replaced[node] = total if is_zero else emit_beside(node, aten.add.Tensor, kind, x, total)
        elif unsorted.repeats == 1 and not kind.requires_grad:
            self._replaced[node] = self._spelt_out(source)
        else:
            return False
        return True

    def _row_by_row(self, node: Node) -> None:
        sources = {x: self._unsorted[x] for x in node.all_input_nodes if x in self._unsorted}
        first = next(iter(sources.values()))
        if node.target is aten.histc.default:
            self._replaced[node] = emit_beside(
                node, node.target, type_of(node), self._spelt_out(*sources), *node.args[1:]
            )
        elif not treats_rows_alike(node, sources):
            raise Unsupported(f"an operator mixes the sorted tokens (at {node.meta['source']})")
        elif first.node is None and node.target in _DIVISIONS and type(by := node.args[1]) is int and by > 0:
            if node.kwargs.get("rounding_mode", "floor") is None:
                raise Unsupported(f"it computes with the tokens' positions (at {node.meta['source']})")
            self._unsorted[node] = _Unsorted(None, first.repeats * by)
        elif first.node is None and node.target in SHAPED:
            self._unsorted[node] = first
        elif "random" not in node.meta and all(x.node and x.repeats == first.repeats for x in sources.values()):
            rows = self._rows // first.repeats
            new = emit_like(node, lambda x: sources[x].node if x in sources else x, 0, rows)
            self._unsorted[node] = _Unsorted(new, first.repeats)
        else:
            self._unsorted[node] = _Unsorted(
                emit_like(node, lambda x: self._spelt_out(x) if x in sources else x, 0, self._rows)
            )

    def _spelt_out(self, value: Node) -> Node:
        """The unsorted value with all of its rows."""
        (node, repeats), kind = self._unsorted[value], type_of(value)
        if node is None:
            raise Unsupported(f"it computes with the tokens' positions (at {value.meta['source']})")
        if repeats == 1:
            return node
        column = reshaped(node, (type_of(node).shape[0], 1, *type_of(node).shape[1:]), value)
        wide = with_size(type_of(column), 1, repeats)
        return reshaped(emit_beside(value, aten.expand.default, wide, column, [*wide.shape]), kind.shape, value)

    def _between_products(self, node: Node) -> None:
        with_rows = [x for x in node.all_input_nodes if self._is_sorted(x)]
        if is_operator(node) and ("random" in node.meta or not treats_rows_alike(node, with_rows)):
            raise Unsupported(f"an operator between the products draws or mixes rows (at {node.meta['source']})")
        self._waiting.add(node)

    def _product(self, node: Node) -> None:
        x, weights, ends = operands(node)
        if not self._is_sorted(x) or self._is_sorted(weights) or _sort_behind(ends) is not self._sort:
            raise Unsupported(f"a grouped product's rows are not in the order of its groups (at {node.meta['source']})")
        if self._leads_to_product(node):
            return self._waiting.add(node)
        inside = ancestors([node], lambda each: each is node or each in self._waiting)
        choices = {
            x
            for x, unsorted in self._unsorted.items()
            if unsorted.node and uncopied(unsorted.node) is uncopied(self._choices)
        }
        network, rows, tables, shared = extract_network(sorted(inside), self._unsorted, choices)
        repeats = max(self._unsorted[each].repeats for each in rows)
        repeats = self._choices_per_token() if repeats == 1 else repeats
        tokens = self._rows // repeats

        def by_token(value: Node) -> Node:
            unsorted = self._unsorted[value]
            source, slots = (unsorted.node, 1) if unsorted.repeats == repeats else (None, repeats)
            return reshaped(source or self._spelt_out(value), (tokens, slots, *type_of(value).shape[1:]), node)

        kind = type_of(node)._replace(shape=(tokens, repeats, type_of(node).shape[1]))
        chosen = reshaped(self._choices, (tokens, repeats), node)
        result = emit_beside(node, experts, kind, chosen, [*map(by_token, rows)], tables, shared, None, network)
        self._unsorted[node] = _Unsorted(reshaped(result, type_of(node).shape, node))
        self.count += 1
        return None

    def _choices_per_token(self) -> int:
        """For rows that come apart already, such as the heads of an attention whose projections are experts."""
        shape = type_of(unreshaped(self._choices)).shape
        return shape[-1] if len(shape) > 1 and type(shape[-1]) is int else 1

    def _leads_to_product(self, node: Node) -> bool:
        """Whether another product reads what follows from it, before the rows are put back."""
        moves_rows = (parts := _along_rows(node)) and (parts[2] is not None or parts[1] in self._inverses)
        if node.op == "output" or moves_rows or (parts and parts[1] > self._sort and not self._is_sorted(parts[1])):
            return False
        return any(user.target is grouped_mm or self._leads_to_product(user) for user in node.users)


def _is_ascending(sort: Node) -> bool:
    return type_of(operands(sort)[0]).ndim == 1 and not sort.kwargs.get("descending") and not any(sort.args[2:])


def _sort_behind(ends: Node) -> Node | None:
    """The sort of the experts' numbers, if `ends` says where each expert's rows stop after it."""
    total = uncopied(ends)
    choices = counted_choices(operands(total)[0]) if total.target is aten.cumsum.default else None
    pending = [choices] if choices else []
    while pending:
        for user in pending.pop().users:
            if user.target in SORTS and _is_ascending(user):
                return user
            if user.op != "output" and uncopied(user) is choices:
                pending.append(user)
    return None


def route_experts(graph: Graph, setting: Setting) -> list[Outcome]:
    products = graph.find_nodes(op="call_function", target=grouped_mm)
    if not products:
        return []
    count, reason = 0, "the groups of a product do not come from a sort and a count of the same numbers"
    for sort in filter(None, dict.fromkeys(_sort_behind(operands(x)[2]) for x in products)):
        try:
            (unsorter := _Unsorter(sort)).run()
            count += unsorter.count
        except Unsupported as error:
            reason = str(error)
    drop_unread(graph)
    for node in graph.find_nodes(op="call_function", target=experts):
        absorb_sum(node)
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if (counts := operands(node)[0]).target is aten.histc.default and uncopied(node) is counts:
            with graph.inserting_before(node):
                arguments = counts.args[0], type_of(node).dtype, *counts.args[1:]
                node.replace_all_uses_with(emit_beside(node, histogram, type_of(node), *arguments))
    drop_unread(graph)
    left = len(graph.find_nodes(op="call_function", target=grouped_mm))
    detail = [counted(count, "mixture")] * bool(count) + [f"{counted(left, 'product')} left, as {reason}"] * bool(left)
    return [Outcome(TITLE, bool(count), "; ".join(detail))]
