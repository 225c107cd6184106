"""Finds, from the outputs backwards, the tokens at which each value has to be computed.

A token is dead where it can reach neither the loss, nor a buffer, nor an output. Most readers need all of a value. A
few are known to need less, such as a loss that ignores labels. Token-wise operators pass that on to their operands, and
attention adds the tokens that are attended to. Any other operator needs its operands dense.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Final

import torch
from torch.fx import Node

from autopar.ir.graph import has_one_result, is_operator, operands, outputs_of, producer, symbolic_type, type_of
from autopar.ir.tokens import Mask, Need, Packing, Selection, Window
from autopar.passes.pack.attention import Attention
from autopar.passes.pack.recipes import is_repeatable
from autopar.passes.pack.tokens import Tokens, TokenView
from autopar.runtime.kernels import vocabulary
from autopar.search.captured import Captured

aten = torch.ops.aten
DENSE: Final = None
Level = Selection | None  # the tokens at which a value is computed
# Losses that are zero where the label is ignored, and the position of that argument.
IGNORING: dict[object, int] = {vocabulary.cross_entropy: 3, vocabulary.pick: 2}
_MASKING = (aten.mul.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
_FILLING = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_KEEPING_ZEROS = (aten.linear.default, aten._to_copy.default, aten.clone.default)  # a linear only without a bias


def covers(level: Level, wanted: Level) -> bool:
    return level is DENSE or (wanted is not DENSE and level.covers(wanted))


def _add(levels: dict[Node, Level], node: Node, more: Level) -> None:
    known = levels.get(node, more)
    levels[node] = DENSE if known is DENSE or more is DENSE else known | more


class Liveness:
    """`levels` has every operator that a call runs. Those in `deferred` run again, dense, if an output is read."""

    def __init__(self, captured: Captured, tokens: Tokens, unpadded: Collection[int], packs_all: bool = False) -> None:
        """The `unpadded` outputs need only the tokens that attention's masks show.

        With `packs_all`, operators are packed even if no token of theirs is dead, since some may be equal.
        """
        self.tokens, self._analysis = tokens, captured.analysis
        self.levels: dict[Node, Level] = {}
        self.deferred: set[Node] = set()
        self.zero_elsewhere: set[Node] = set()  # these are known also at the tokens that they skip
        self.shown: dict[int, Need] = {}  # for each output that is zero at hidden tokens, the others
        self.masks: dict[Node, Mask] = {}
        self._later: dict[Node, Level] = {}  # what is wanted of a value only if an output is read
        self._needs: dict[Need, None] = {}
        self._known_masks: dict[object, Mask] = {}
        self.packs_all = packs_all
        self._packed_grids = {tokens.views[node].grid for node in tokens.attentions} if packs_all else set()
        self._start(captured, unpadded)
        for node in reversed(self._analysis.graph.nodes):
            if is_operator(node) and (node in self.levels or node in self._later):
                self._visit(node)
        self._widen()

    @property
    def layers(self) -> list[Node]:
        """The packed products."""
        return [x for x in self._analysis.operators if self.levels.get(x) and self._analysis.kind(x) == "matmul"]

    @property
    def packing(self) -> Packing:
        packed = [x for x in self._analysis.operators if self.levels.get(x)]
        masks = [self.masks[x] for x in packed if x in self.masks]
        masks += [mask for mask in self._known_masks.values() if any(x.grid == mask.keys for x in self.shown.values())]
        attended = (Selection(grid, attended=True) for mask in masks for grid in (mask.queries, mask.keys))
        selections = dict.fromkeys([*filter(None, map(self.levels.get, packed)), *attended])
        return Packing(tuple(self._needs), tuple(dict.fromkeys(masks)), tuple(selections))

    def _start(self, captured: Captured, unpadded: Collection[int]) -> None:
        self.masks = {node: self._mask(attention) for node, attention in self.tokens.attentions.items()}
        masked = {x.keys for x in self.masks.values() if x.queries == x.keys and x.recipe and x.recipe.leaves}
        for number, value in enumerate(outputs_of(self._analysis.graph)):
            exit, view = captured.exits[number] if number < len(captured.exits) else None, self.tokens.views.get(value)
            level = DENSE
            if number in unpadded and view and view.grid in masked:
                self.shown[number] = Need("visible", view.grid, Window(0, view.grid.length))
                level = self._select(self.shown[number])
            can_wait = exit and exit.lazy and not self._gated(producer(value)[0])  # a masked one has live tokens only
            _add(self._later if can_wait else self.levels, producer(value)[0], level)

    def _select(self, need: Need) -> Selection:
        self._needs[need] = None
        return Selection(need.grid, frozenset([need]))

    def _mask(self, attention: Attention) -> Mask:
        grids, recipe = [self.tokens.views[x].grid for x in (attention.query, attention.key)], attention.recipe
        traits: Any = attention.causal, attention.scale, attention.spelt_out, attention.only_hides
        traits += attention.softmax_dtype, attention.has_sinks
        leaves = recipe and tuple(leaf.shape if leaf.learnt else leaf for leaf in recipe.leaves)
        key = *grids, traits, leaves, recipe and repr((recipe.steps, recipe.result))
        return self._known_masks.setdefault(key, Mask(grids[0], grids[1], recipe, *traits))

    def _want(self, value: Node, level: Level) -> None:
        _add(self.levels, producer(value)[0], level)

    def _visit(self, node: Node) -> None:
        readings = self.tokens.readings.get(node)
        if node in self._later and not (node in self.levels and covers(self.levels[node], self._later[node])):
            if readings and "random" not in node.meta and node.target not in IGNORING:
                self.deferred.add(node)
                for value, reading in zip(operands(node), readings, strict=True):
                    _add(self._later, producer(value)[0], self._later[node] if reading and reading.linked else DENSE)
            else:
                self._want(node, self._later[node])
        if node not in self.levels:
            return
        if self.levels[node] is DENSE and (need := self._nonzero(node)):
            self.levels[node] = self._select(need)
            self.zero_elsewhere.add(node)
        if self.levels[node] is DENSE and self._packs_anyway(node):
            grid = (self.tokens.own_views.get(node) or self.tokens.views[node]).grid
            self._select(Need("all", grid, Window(0, grid.length)))
            self.levels[node] = Selection(grid, attended=True)
        if self.levels[node] and (attention := self.tokens.attentions.get(node)):
            self._visit_attention(node, attention)
        elif self.levels[node] and readings:
            for value, reading in zip(operands(node), readings, strict=True):
                self._want(value, self.levels[node] if reading and reading.linked else DENSE)
        else:
            self.levels[node] = DENSE
            for number, value in enumerate(operands(node)):
                need = self._read_in_part(node, number)
                self._want(value, self._select(need) if need else DENSE)

    def _visit_attention(self, node: Node, attention: Attention) -> None:
        self.levels[node] = Selection(self.tokens.views[node].grid, attended=True)
        for value in (attention.query, attention.key, attention.value):
            self._want(value, Selection(self.tokens.views[value].grid, attended=True))
        for leaf in attention.recipe.leaves if attention.recipe else ():
            self._want(leaf.value, DENSE)

    def _packs_anyway(self, node: Node) -> bool:
        view = self.tokens.views[node] if node in self.tokens.attentions else self.tokens.own_views.get(node)
        return bool(view and view.grid in self._packed_grids and node in self._analysis.searched)

    def _nonzero(self, node: Node) -> Need | None:
        """The tokens outside which a loss is zero, or a product of a masked value with a weight."""
        if node.target in IGNORING:
            return self._labelled(node)
        if node.target is not aten.linear.default:
            return None
        while node in self.tokens.readings and node.target in _KEEPING_ZEROS and len(operands(node)) <= 2:
            node = operands(node)[0]
        is_zeroed = node.target is aten.mul.Tensor or (node.target is aten.masked_fill.Scalar and node.args[2] == 0)
        return self._gated(node) if is_zeroed and node in self.tokens.readings else None

    def _gated(self, node: Node) -> Need | None:
        """The tokens that a mask lets through, if the node applies one."""
        found = (self._read_in_part(node, at) for at in range(len(operands(node))) if _gate(node, at))
        return next(filter(None, found), None)

    def _labelled(self, loss: Node) -> Need | None:
        labels, readings = operands(loss)[1], self.tokens.readings.get(loss)
        if not readings or not readings[1] or not self._has_tokens(labels, self.tokens.own_views[loss]):
            return None
        view, ignored = self.tokens.own_views[loss], loss.args[IGNORING[loss.target]]
        return Need("unequal", view.grid, view.window, (labels,), view.dims, ignored)  # type: ignore[arg-type]

    def _has_tokens(self, value: Node, view: TokenView) -> bool:
        """Whether `value` is known ahead of the graph, and has an entry for each token of `view`."""
        return is_repeatable(value, self._analysis) and type_of(value).ndim > max(view.dims)

    def _read_in_part(self, node: Node, number: int) -> Need | None:
        """The tokens that a dense operator reads of an operand, if the others cannot change its result."""
        values = operands(node)
        view = self.tokens.views.get(values[number])
        if view is None or node.target in IGNORING:
            return None
        by_row = len(view.dims) == 2 or view.grid.rows == 1
        leading = symbolic_type(values[number]).shape[0] if view.dims in ((0, 1), (1,)) and by_row else None
        if node.target is aten.select.int and by_row and node.args[1] % type_of(values[0]).ndim == view.dims[-1]:  # type: ignore[operator]
            is_fixed = "symbolic" not in node.meta or isinstance(node.meta["symbolic"].args[2], int)
            return Need("position", view.grid, view.window, constant=node.args[2]) if is_fixed else None  # type: ignore[arg-type]
        if node.target is aten.index.Tensor and number == 0 and view.dims[-1] == 1 and leading == view.grid.rows:
            indices: Any = node.args[1][:2]  # type: ignore[index]
            known = all(x and type_of(x).dtype == torch.int64 and is_repeatable(x, self._analysis) for x in indices)
            return Need("indexed", view.grid, view.window, tuple(indices)) if known and len(indices) == 2 else None
        if weights := self._weights_of_votes(node, view):
            return Need("unequal", view.grid, view.window, (weights,), (0,))
        if not has_one_result(node) or not (gate := _gate(node, number)):
            return None
        mask, closed = gate
        shapes = [symbolic_type(x).shape for x in (mask, values[number])]
        aligned = len(shapes[0]) == len(shapes[1]) == type_of(node).ndim
        if (
            not aligned
            or any(shapes[0][dim] != shapes[1][dim] for dim in view.dims)
            or not self._has_tokens(mask, view)
        ):
            return None
        return Need("unequal", view.grid, view.window, (mask,), view.dims, closed)

    def _weights_of_votes(self, node: Node, view: TokenView) -> Node | None:
        """What is added at a flattened index, as when a balance loss counts each expert's tokens under a mask."""
        if node.target is not aten.reshape.default or type_of(node).ndim != 1 or len(node.users) != 1:
            return None
        (user,) = node.users
        is_index = user.target in (aten.scatter_add.default, aten.index_add.default) and user.args[2] is node
        if not is_index or view.dims not in ((0,), (0, 1)) or type_of(operands(user)[2]).shape != type_of(node).shape:
            return None
        return operands(user)[2] if is_repeatable(operands(user)[2], self._analysis) else None

    def _widen(self) -> None:
        """A cheap operator on values that are dense anyway stays dense. So does a loss on logits that are returned."""
        for node in self._analysis.operators:
            if (
                self.levels.get(node)
                and node in self.tokens.readings
                and self._analysis.kind(node) not in ("matmul", "table")
            ):
                pairs = zip(operands(node), self.tokens.readings[node], strict=True)
                linked = [producer(value)[0] for value, reading in pairs if reading and reading.linked]
                is_lookup = self._analysis.searched.isdisjoint(linked)
                if linked and not is_lookup and all(self.levels[x] is DENSE for x in linked):
                    self.levels[node] = DENSE


def _gate(node: Node, number: int) -> tuple[Node, int] | None:
    """A mask among the operands, and the value at which it shuts the operand `number` out."""
    values = operands(node)
    if node.target in _MASKING and len(values) == 2:
        return values[1 - number], 0
    if node.target in _FILLING and number == 0:
        return values[1], 1
    if node.target is aten.where.self and number > 0:
        return values[0], number - 1
    return None
