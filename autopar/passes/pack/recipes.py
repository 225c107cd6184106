"""Writes down the pointwise steps that make an attention's mask, or that take its scores to its softmax."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from autopar._torch import OpOverload
from autopar.ir.graph import ancestors, is_opaque, operands, symbolic_type, type_of
from autopar.ir.operators import Hole
from autopar.ir.sizes import formulas_in, map_nest
from autopar.ir.tokens import Leaf, Recipe, RecipeStep, Size
from autopar.search.propagate import Analysis

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.expand.default)
PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.baddbmm.default)
_SCALES: dict[object, int] = {
    aten.mul.Tensor: 1,
    aten.mul.Scalar: 1,
    aten.div.Tensor: -1,
    aten.div.Scalar: -1,
}  # the factor's exponent
_HIDING = (aten.add.Tensor, aten.where.self, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten._to_copy.default)
# What scores may pass through: none of these lets a score outweigh a mask.
BOUNDED = (*_SCALES, *_HIDING, aten.sub.Tensor, aten.tanh.default, aten.maximum.default)


class Unsuited(Exception):
    """The operators look like attention, but cannot run sequence by sequence."""


def is_repeatable(value: Node, analysis: Analysis) -> bool:
    """Whether a value follows from plain inputs alone, so that it can be worked out ahead of the graph."""
    return value not in analysis.searched and not any("random" in x.meta or is_opaque(x) for x in ancestors([value]))


class RecipeWriter:
    """Walks up from a softmax's input or a mask, as long as the operators are pointwise."""

    def __init__(self, analysis: Analysis, rows: Size, heads: int, scores: Collection[Node] = ()) -> None:
        """`scores` are the nodes from the product of queries and keys to the softmax."""
        self._analysis, self._rows, self._heads, self._scores = analysis, rows, heads, scores
        self._leaves: dict[Leaf, Hole] = {}
        self._steps: list[RecipeStep] = []
        self.scale, self.only_hides = 1.0, True

    def recipe(self, end: Node) -> Recipe:
        """Until here, leaves count down from -1 and steps up from 1."""
        result, count = self._visit(end, merged=False), len(self._leaves)

        def renumber(hole: Any) -> Hole:
            return Hole(hole.key + count if hole.key > 0 else -hole.key)

        steps = tuple(RecipeStep(step.target, *map_nest(step[1:], Hole, renumber)) for step in self._steps)
        return Recipe(tuple(self._leaves), steps, renumber(result).key)  # type: ignore[arg-type]

    def add_sinks(self, sinks: Node) -> None:
        """Call it first."""
        self.only_hides = False
        self._leaves[Leaf(sinks, (1, self._heads, 1, 1), sinks in self._analysis.searched)] = Hole(-1)

    def _step(self, target: object, *args: object, **kwargs: object) -> Hole:
        self._steps.append(RecipeStep(target, args, kwargs))
        return Hole(len(self._steps))

    def _repeat(self, node: Node, merged: bool) -> Hole:
        args, kwargs = map_nest((node.args, node.kwargs), Node, lambda x: self._visit(x, merged))
        return self._step(node.target, *args, **kwargs)

    def _visit(self, node: Node, merged: bool) -> Hole:
        """With `merged`, the reader of `node` has rows and heads in one dimension."""
        if node in self._scores:
            return self._visit_scores(node)
        kind, target = type_of(node), node.target
        if target in _COPIES and not merged:
            return self._visit(operands(node)[0], merged)
        is_constant = target is aten.full.default and not kind.ndim
        is_pointwise = target in BOUNDED or (isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags)
        is_matrix = kind.ndim > 1 and min(kind.shape[-2:]) > 1 and not merged
        suits = "random" not in node.meta and (target in BOUNDED or node not in self._analysis.searched)
        if (is_constant or (is_pointwise and is_matrix)) and suits and not has_changing_arguments(node):
            self._require_plain_condition(node)
            if _SCALES.get(target) == -1 and node.args[1] in self._analysis.searched:
                raise Unsuited  # a learnt tensor is taken to be zero when the mask is read
            return self._repeat(node, merged)
        return self._leaf(node, merged)

    def _require_plain_condition(self, node: Node) -> None:
        if any(type_of(x).dtype == torch.bool and x in self._analysis.searched for x in operands(node)):
            raise Unsuited

    def _leaf(self, node: Node, merged: bool) -> Hole:
        shape, learnt = symbolic_type(node).shape, node in self._analysis.searched
        if merged and len(shape) == 3 and shape[0] != 1:
            shape = self._rows, self._heads, *shape[1:]
        shape = (1,) * (4 - len(shape)) + shape if shape else ()
        # A learnt bias for each row would have to be gathered from all ranks.
        if shape[:1] not in ((), (1,)) if learnt else not is_repeatable(node, self._analysis):
            raise Unsuited
        self.only_hides &= not learnt
        return self._leaves.setdefault(Leaf(node, shape, learnt), Hole(-1 - len(self._leaves)))

    def _visit_scores(self, node: Node) -> Hole:
        target, merged = node.target, type_of(node).ndim == 3
        if has_changing_arguments(node) and target is not aten.reshape.default:
            raise Unsuited
        if target is aten.baddbmm.default:
            alpha, beta = (constant(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
            self.scale *= alpha
            scaled = self._step(aten.mul.Tensor, Hole(0), alpha)
            if beta == 0:
                return scaled
            return self._step(aten.add.Tensor, scaled, self._visit(operands(node)[0], merged), alpha=beta)
        if target in PRODUCTS:
            return Hole(0)
        if target in (aten.reshape.default, aten.clone.default):
            return self._visit_scores(operands(node)[0])
        self._require_plain_condition(node)
        factor = constant(node.args[1]) if target in _SCALES and node.args[0] in self._scores else None
        if factor:
            self.scale *= factor ** _SCALES[target]
        elif target in _SCALES and not self._analysis.searched.isdisjoint(set(operands(node)) - set(self._scores)):
            raise Unsuited  # a learnt factor could be anything
        else:
            self.only_hides &= target in _HIDING and not node.kwargs.get("alpha") and _reads_once(node, self._scores)
        return self._repeat(node, merged)


def _reads_once(node: Node, scores: Collection[Node]) -> bool:
    return sum(x in scores for x in operands(node)) == 1


def has_changing_arguments(node: Node) -> bool:
    return "symbolic" in node.meta and bool(formulas_in(node.meta["symbolic"][:2]))


def constant(x: object) -> Any:
    """The number that an argument is, or that a tensor of no dimensions is filled with."""
    if isinstance(x, Node):
        is_filled = x.target is aten.full.default and not type_of(x).ndim and not has_changing_arguments(x)
        return x.args[1] if is_filled else None
    return x
