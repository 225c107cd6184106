"""Runs as one what the model runs chunk by chunk, since a plan has its own way to split the rows.

cat([f(a, b) for a, b in zip(split(x, n), split(y, n))])              ->   f(x, y)
cat([linear(a, w[e]) for e, a in enumerate(split(x, counts))])        ->   grouped_mm(x, w.mT, cumsum(counts))
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from autopar.capture.builder import Setting
from autopar.capture.operators.counts import CountsAreRead, joined_slices, split_by_counts
from autopar.ir.graph import emit_result, has_one_result, module_of, operands, producer, result_types, type_of
from autopar.passes.simplify.rows import (
    SHAPED,
    drop_unread,
    emit_beside,
    emit_like,
    is_same,
    treats_rows_alike,
    with_size,
)
from autopar.runtime.kernels.grouped import grouped_mm

aten = torch.ops.aten
_PRODUCTS = (aten.linear.default, aten.matmul.default, aten.mm.default)


class _Unlike(Exception):
    """The chunks are not treated alike."""


def _outline(node: Node, dim: int) -> str:
    """All of an operator but its operands and its number of rows."""
    arguments = None if node.target in SHAPED else map_arg((node.args, node.kwargs), lambda x: None)
    shapes = [with_size(kind, dim, 0) for kind in result_types(node)] if node.target in SHAPED else None
    return repr((getattr(node.target, "__name__", node.target), arguments, shapes))


def _swaps_dimensions(matrix: Any) -> bool:
    if matrix.target is aten.permute.default:
        return matrix.args[1][0] % 2 == 1
    return matrix.target is aten.t.default or (matrix.target is aten.transpose.int and sum(matrix.args[1:]) % 2 == 1)


class _Joiner:
    """Builds, for the values of each chunk, the value that they make together."""

    def __init__(self, join: Node, dim: int) -> None:
        self._join, self._dim, self._rows = join, dim, type_of(join).shape[dim]
        self._known: dict[tuple[Node, ...], Node] = {}
        self._counts: Node | None = None

    def whole(self, chunks: Sequence[Node]) -> Node:
        if (key := tuple(chunks)) not in self._known:
            self._known[key] = self._whole(key)
        return self._known[key]

    def _whole(self, chunks: tuple[Node, ...]) -> Node:
        first, dim = chunks[0], self._dim
        if first.op != "call_function" or len({_outline(x, dim) for x in chunks}) > 1:
            return self._source(chunks)
        if first.target is operator.getitem:
            return emit_result(self.whole([producer(x)[0] for x in chunks]), producer(first)[1])
        columns = dict(zip(operands(first), zip(*map(operands, chunks), strict=True), strict=True))
        varying = {x: column for x, column in columns.items() if len(set(column)) > 1}
        if len(set(zip(*map(operands, chunks), strict=True))) > len(columns) or not varying:
            raise _Unlike
        if first.target in _PRODUCTS and len(columns) == len(varying) == 2 and type_of(first).ndim == 2 and not dim:
            return self._grouped(first, *varying.values())
        if any(type_of(x).ndim <= dim for x in varying) or not treats_rows_alike(first, varying, dim):
            raise _Unlike
        wholes = {x: self.whole(column) for x, column in varying.items()}
        return emit_like(first, lambda x: wholes.get(x, x), dim, self._rows)

    def _source(self, chunks: tuple[Node, ...]) -> Node:
        """What was split into these chunks."""
        split = producer(chunks[0])[0]
        if has_one_result(split) or [*map(producer, chunks)] != [(split, n) for n in range(len(result_types(split)))]:
            raise _Unlike
        if split.target is split_by_counts and self._join.target is joined_slices:
            self._counts = operands(split)[1]
            return operands(split)[0]
        sizes = [type_of(x).shape[self._dim] for x in operands(self._join)]
        is_plain = split.target is aten.split_with_sizes.default and self._join.target is aten.cat.default
        dim: Any = (*split.args, 0)[2]
        if not is_plain or dim % type_of(chunks[0]).ndim != self._dim or not is_same([*split.args[1]], sizes):  # type: ignore[misc]
            raise _Unlike
        return operands(split)[0]

    def _grouped(self, product: Node, rows: tuple[Node, ...], weights: tuple[Node, ...]) -> Node:
        x, stacked = self.whole(rows), self._stacked(weights)
        if (counts := self._counts) is None:
            raise _Unlike
        stacked = self._transposed(stacked) if product.target is aten.linear.default else stacked
        kind = type_of(counts)._replace(dtype=torch.int32)
        ends = emit_beside(product, aten.cumsum.default, kind, counts, 0, dtype=kind.dtype)
        return emit_beside(product, grouped_mm, type_of(product), x, stacked, ends)

    def _transposed(self, stacked: Node) -> Node:
        count, rows, columns = (kind := type_of(stacked)).shape
        return emit_beside(self._join, aten.transpose.int, kind._replace(shape=(count, columns, rows)), stacked, 1, 2)

    def _stacked(self, weights: tuple[Node, ...]) -> Node:
        """The tensor whose entries along its first dimension are these matrices."""
        first: Any = weights[0]
        if first.target is aten.select.int and type_of(first.args[0]).shape[:-2] == (len(weights),):
            if [(x.target, x.args) for x in weights] == [
                (first.target, (first.args[0], 0, n)) for n in range(len(weights))
            ]:
                return first.args[0]
        elif first.op == "call_function" and len({_outline(x, 0) for x in weights}) == 1:
            inner = tuple(operands(x)[0] for x in weights)
            if _swaps_dimensions(first):
                return self._transposed(self._stacked(inner))
            if first.target is aten._to_copy.default:
                kind = type_of(stacked := self._stacked(inner))._replace(dtype=type_of(first).dtype)
                return emit_beside(first, first.target, kind, stacked, **first.kwargs)
        raise _Unlike


def join_chunks(graph: Graph, setting: Setting) -> None:
    splits = [x for x in graph.nodes if x.target in (aten.split_with_sizes.default, split_by_counts)]
    if not splits:
        return
    for node in [x for x in graph.nodes if x.target in (aten.cat.default, joined_slices)]:
        dim: Any = (*node.args, 0)[1]
        if len(chunks := operands(node)) == len(set(chunks)) > 1 and not node.kwargs:
            try:
                with graph.inserting_before(node):
                    whole = _Joiner(node, dim % type_of(node).ndim).whole(chunks)
            except _Unlike:
                continue
            if whole.op != "placeholder" and graph.output_node() not in node.users:  # the user gets a new tensor
                node.replace_all_uses_with(whole)
    drop_unread(graph)
    for split in graph.find_nodes(op="call_function", target=split_by_counts):
        where = f"{module_of(split) or 'The model'} (at {split.meta['source']})"
        raise CountsAreRead(f"{where} loops over experts in a way that has no grouped form.")
