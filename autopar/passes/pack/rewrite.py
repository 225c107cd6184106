"""Writes the packed graph: each operator at the tokens that liveness has found for it.

h: [B, S, H] = embedding(w, ids)           h: [T, 1, H] = embedding(w, take(ids, attended))
a = attention(h, h, h, mask)          ->   a = packed_attention(h, h, h)
y: [B, S, V] = linear(a, head)             y: [L, 1, V] = linear(take(a, labelled), head)
loss = sum(cross_entropy(y, labels))       loss = sum(cross_entropy(y, take(labels, labelled)))

The counts T and L are symbols. The indices are further inputs, after all others.

Where ranks balance their own batches, `move_tokens` follows each take into the attended tokens, and comes before each
take out of them. In between they have a count of their own.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar.capture.symbols import SymbolicNode
from autopar.ir.graph import (
    TensorType,
    has_one_result,
    is_operator,
    operands,
    outputs_of,
    producer,
    symbolic_type,
    type_of,
)
from autopar.ir.sizes import Formula, Sizes, as_planned, formulas_in, map_nest
from autopar.ir.tokens import Index, Need, Packing, Selection, Size
from autopar.passes.pack.liveness import DENSE, IGNORING, Level, Liveness, covers
from autopar.passes.pack.tokens import Reading, TokenView
from autopar.runtime.kernels.packed import move_tokens, take
from autopar.runtime.kernels.packed_attention import packed_attention
from autopar.search.captured import Captured

aten = torch.ops.aten
_PLACE = ("module", "source", "region", "lazy")


def _place_of(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _PLACE if key in node.meta}


def _with_sizes(shape: Sequence[Size], dims: Sequence[int], sizes: Sequence[Size]) -> tuple[Size, ...]:
    replaced = dict(zip(dims, sizes, strict=False))
    return tuple(replaced.get(dim, size) for dim, size in enumerate(shape))


class Rewriter:
    """`graph` is the result, at these `counts` of tokens. It takes the `indices` after the dense graph's inputs."""

    def __init__(self, dense: Captured, liveness: Liveness, packing: Packing, counts: Sequence[int]) -> None:
        self._liveness, self._tokens, self._packing, self.graph = liveness, liveness.tokens, packing, Graph()
        planned = Sizes(dict(zip(packing.count_names, counts, strict=True)))
        formulas = [Formula(name, None, planned) for name in packing.count_names]
        self._own_counts = dict(zip(packing.selections, formulas, strict=False))
        self._counts = self._own_counts | ({packing.balanced: formulas[-1]} if packing.balanced else {})
        self._exchanges = itertools.count()
        self.indices: dict[Index, Node] = {}
        self._made: dict[Node, Node] = {}  # each value of the dense graph, at its level
        self._deferred: dict[Node, Node] = {}  # or dense, and computed only if an output is read
        self._moved: dict[object, Node] = {}
        self._place: dict[str, Any] = {}  # of the operator that is being written
        for node in dense.analysis.placeholders:
            self._made[node] = self._last_input = self.graph.node_copy(node)
        nodes = [node for node in dense.analysis.graph.nodes if is_operator(node)]
        for node in nodes:
            if node in liveness.levels:
                self._place = _place_of(node)
                self._write(node)
        values = outputs_of(dense.analysis.graph)
        for node in nodes:
            if node in liveness.deferred:
                self._place = {key: node.meta[key] for key in _PLACE[:2]} | {"lazy": True}
                inputs = [*map(self._for_output, operands(node))]
                self._copy(node, inputs, self._deferred)
        outputs = []
        for number, value in enumerate(values):
            is_lazy = number < len(dense.exits) and dense.exits[number].lazy
            self._place = {key: value.meta.get(key, "") for key in _PLACE[:2]} | ({"lazy": True} if is_lazy else {})
            outputs.append(self._output(value, liveness.shown.get(number), is_lazy))
        self.graph.output(outputs)
        for node in reversed([*self.graph.nodes]):
            if node.op == "call_function" and not node.users:
                self.graph.erase_node(node)

    def _add(self, target: Any, args: Any, kwargs: Any, kind: Any, name: str | None = None, **meta: object) -> Node:
        """Arguments and type are symbolic."""
        template = SymbolicNode(tuple(args), dict(kwargs), kind)
        planned = as_planned(template)
        node = self.graph.create_node("call_function", target, planned.args, planned.kwargs, name)
        node.meta = (
            meta | self._place | {"type": planned.type} | ({"symbolic": template} if formulas_in(template) else {})
        )
        return node

    def _reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        kind = symbolic_type(x)._replace(shape=tuple(shape))
        if kind == symbolic_type(x):
            return x
        if (key := (x, kind, "lazy" in self._place)) not in self._moved:
            self._moved[key] = self._add(aten.reshape.default, (x, [*shape]), {}, kind)
        return self._moved[key]

    def _packed_type(self, kind: TensorType, dims: Sequence[int], level: Selection) -> TensorType:
        return kind._replace(shape=_with_sizes(kind.shape, dims, (self._counts[level], 1)))  # type: ignore[arg-type]

    def _level(self, value: Node) -> Level:
        return self._liveness.levels.get(producer(value)[0], DENSE)

    def _write(self, node: Node) -> None:
        level, values = self._liveness.levels[node], operands(node)
        if level and node in self._tokens.attentions:
            self._made[node] = self._attention(node, level)
        elif level:
            view = self._tokens.own_views[node]
            fills = {1: node.args[IGNORING[node.target]]} if node.target in IGNORING else {}
            pairs = enumerate(zip(values, self._tokens.readings[node], strict=True))
            inputs = [self._operand(x, reading, view, level, fills.get(at)) for at, (x, reading) in pairs]
            if node in self._tokens.windows:
                self._made[node] = inputs[0]
            else:
                self._copy(node, inputs, self._made, level)
        elif node.target is aten.sum.default and values[0] in self._liveness.zero_elsewhere and self._level(values[0]):
            self._copy(node, [self._terms(values[0])], self._made)
        else:
            self._copy(node, [self._at(x, DENSE) for x in values], self._made)

    def _terms(self, value: Node) -> Node:
        """A packed value that has the sum of the dense one. A loss is zero at filler by itself."""
        x, level, view = self._made[value], self._liveness.levels[value], self._tokens.views[value]
        if level == self._packing.balanced:
            x = self._exchanged(x, view, combines=True)
        elif value.target in IGNORING and level not in self._packing.shared:
            return x
        counts = self._index(Index(view.grid, view.window, None, level, 1, counts=True))
        shape = [size if dim == view.dims[0] else 1 for dim, size in enumerate(symbolic_type(x).shape)]
        return self._add(aten.mul.Tensor, (x, self._reshape(counts, shape)), {}, symbolic_type(x), "counted")

    def _copy(self, node: Node, inputs: Sequence[Node], into: dict[Node, Node], level: Level = DENSE) -> None:
        given, kind = iter(inputs), symbolic_type(node)
        arguments = node.meta["symbolic"][:2] if "symbolic" in node.meta else (node.args, node.kwargs)
        args, kwargs = map_nest(tuple(arguments), Node, lambda _: next(given))
        if level:
            kinds = [kind] if has_one_result(node) else kind
            dims = self._tokens.result_dims[node]
            kinds = [self._packed_type(each, own, level) for each, own in zip(kinds, dims, strict=True)]
            kind = kinds[0] if has_one_result(node) else tuple(kinds)
            if node.target in (aten.reshape.default, aten.expand.default):
                args = args[0], [*kinds[0].shape]
        meta = {key: x for key, x in node.meta.items() if key not in ("symbolic", "type", *_PLACE)}
        into[node] = new = self._add(node.target, args, kwargs, kind, node.name, **meta)
        for user in node.users:
            if user.target is operator.getitem and not has_one_result(node):
                into[user] = self._add(operator.getitem, (new, user.args[1]), {}, kind[user.args[1]], user.name)

    def _operand(self, value: Node, reading: Reading | None, view: TokenView, level: Selection, fill: object) -> Node:
        if reading is None:
            return self._at(value, DENSE)
        if reading.linked and fill is None:
            return self._at(value, level)
        x, missing = self._at(value, DENSE), max(-min(reading.dims), 0)
        x = self._reshape(x, (1,) * missing + symbolic_type(x).shape)
        return self._take(x, view.at(tuple(dim + missing for dim in reading.dims)), DENSE, level, fill)

    def _at(self, value: Node, level: Level) -> Node:
        """`value` at the tokens of `level`. Those that it was not computed at are zero."""
        x, own = self._made[value], self._level(value)
        if own == level:
            return x
        if not covers(own, level):
            x, own = self._take(x, self._tokens.views[value], own, DENSE, 0), DENSE
        return x if own == level else self._take(x, self._tokens.views[value], own, level, None)

    def _take(
        self, x: Node, view: TokenView, source: Level, target: Level, fill: object, only: Need | None = None
    ) -> Node:
        x = self._exchanged(x, view, combines=True) if source and source == self._packing.balanced else x
        x = self._take_own(x, view, source, target, fill, only)
        return self._exchanged(x, view, combines=False) if target and target == self._packing.balanced else x

    def _exchanged(self, x: Node, view: TokenView, combines: bool) -> Node:
        """It is never lazy, since one rank may read an output by itself."""
        assert self._packing.balanced
        if (key := (x, combines)) not in self._moved:
            count = (self._own_counts if combines else self._counts)[self._packing.balanced]
            kind = symbolic_type(x)._replace(shape=_with_sizes(symbolic_type(x).shape, view.dims, (count,)))
            self._moved[key] = self._add(move_tokens, (x, view.dims[0], next(self._exchanges), combines), {}, kind)
            self._moved[key].meta.pop("lazy", None)
        return self._moved[key]

    def _take_own(
        self, x: Node, view: TokenView, source: Level, target: Level, fill: object, only: Need | None
    ) -> Node:
        kind, grid = symbolic_type(x), view.grid
        if view.is_flattened and not (source and target):  # a dense tensor is split by its rows
            (dim,), dense = view.dims, (grid.rows, view.window.length)
            sizes = (self._own_counts[source], 1) if source else dense
            x = self._reshape(x, (*kind.shape[:dim], *sizes, *kind.shape[dim + 1 :]))
            x = self._take_own(x, view.at((dim, dim + 1)), source, target, fill, only)
            size = self._own_counts[target] if target else self._product(dense)
            return self._reshape(x, _with_sizes(kind.shape, (dim,), (size,)))
        in_two = len(view.dims) == 2
        broadcast: Any = tuple(in_two and not source and kind.shape[dim] == 1 for dim in (view.dims * 2)[:2])
        index = Index(grid, view.window, source, target, len(view.dims), broadcast, fill is not None, only)
        if (key := (x, index, view.dims, fill, "lazy" in self._place)) not in self._moved:
            placeholder = self._index(index)
            kind = kind._replace(shape=_with_sizes(kind.shape, view.dims, symbolic_type(placeholder).shape))
            self._moved[key] = self._add(
                take, (x, placeholder, view.dims, fill, [*self.indices].index(index)), {}, kind
            )
        return self._moved[key]

    @staticmethod
    def _product(sizes: Sequence[Size]) -> Size:
        rows, length = sizes
        if not (formulas := formulas_in(sizes)):
            return rows * length  # type: ignore[operator]
        source = " * ".join(f"({getattr(size, 'source', size)})" for size in sizes)
        expression = getattr(rows, "expression", rows) * getattr(length, "expression", length)  # type: ignore[operator]
        return Formula(source, expression, formulas[0].planned)

    def _index(self, index: Index) -> Node:
        if index not in self.indices:
            shape: Any = (self._own_counts[index.target], 1) if index.target else (index.grid.rows, index.window.length)
            if index.ndim == 1:
                shape = (shape[shape[0] == 1],)
            kind, name = TensorType(shape, torch.int64), f"token_index_{len(self.indices)}"
            with self.graph.inserting_after(self._last_input):
                node = self.indices[index] = self._last_input = self.graph.placeholder(name)
            node.meta = {"role": "input", "name": name, "module": "", "source": "", "tokens": True, "on_host": True}
            node.meta |= {"type": as_planned(kind)} | (
                {"symbolic": SymbolicNode((), {}, kind)} if formulas_in(kind) else {}
            )
        return self.indices[index]

    def _attention(self, node: Node, level: Selection) -> Node:
        attention, mask, views = self._tokens.attentions[node], self._liveness.masks[node], self._tokens.views
        tensors = attention.query, attention.key, attention.value
        query, key, value = (self._at(x, Selection(views[x].grid, attended=True)) for x in tensors)
        if attention.flipped:
            *leading, features, positions = (kind := symbolic_type(key)).shape
            key = self._add(aten.transpose.int, (key, 2, 3), {}, kind._replace(shape=(*leading, positions, features)))
        recipe = attention.recipe
        leaves = [self._reshape(self._at(x.value, DENSE), x.shape) for x in recipe.leaves] if recipe else []
        settings = (
            self._packing.masks.index(mask),
            views[node].dims[0],
            attention.dropout,
            type_of(attention.value).shape[2],
        )
        kind = self._packed_type(symbolic_type(node), views[node].dims, level)
        meta = {} if attention.random is None else {"random": attention.random}
        crosses = {"crosses": mask.queries != mask.keys}
        return self._add(packed_attention, (query, key, value, leaves, *settings), crosses, kind, node.name, **meta)

    def _for_output(self, value: Node) -> Node:
        """`value`, dense, for an output that is computed only if it is read."""
        is_known = value in self._made and self._level(value) is DENSE
        return self._deferred[value] if value in self._deferred and not is_known else self._at(value, DENSE)

    def _output(self, value: Node, shown: Need | None, is_lazy: bool) -> Node:
        if shown is None:
            return self._for_output(value) if is_lazy else self._at(value, DENSE)
        if value in self._deferred and is_lazy:
            return self._take(self._deferred[value], self._tokens.views[value], DENSE, DENSE, 0, shown)
        return self._take(self._made[value], self._tokens.views[value], self._level(value), DENSE, 0, shown)
