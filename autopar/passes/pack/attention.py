"""Recognises attention, whether it is torch's operator or spelt out, and reads its mask as a recipe.

matmul(softmax(add(div(matmul(q, k.mT), 8), mask)), v)   ->   q, k, v and the recipe add(div(scores, 8), mask)
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from autopar._torch import OpOverload
from autopar.ir.graph import ancestors, is_operator, operands, symbolic_type, type_of
from autopar.ir.operators import Hole
from autopar.ir.sizes import formulas_in, map_nest
from autopar.ir.tokens import Leaf, Recipe, Size, Step
from autopar.passes.simplify.attention import unrepeated
from autopar.search.propagate import Analysis

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.expand.default)
_PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.baddbmm.default)
_SCALES = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}  # the factor's exponent
_HIDING = (aten.add.Tensor, aten.where.self, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten._to_copy.default)
# What scores may pass through: none of these lets a score outweigh a mask.
_BOUNDED = (*_SCALES, *_HIDING, aten.sub.Tensor, aten.tanh.default, aten.maximum.default)


@dataclass(frozen=True)
class Attention:
    """Its operands have rows, heads, positions and features, but a `flipped` key has the last two swapped."""

    query: Node
    key: Node
    value: Node
    recipe: Recipe | None
    causal: bool = False
    scale: float | None = None
    dropout: float = 0.0
    random: int | None = None
    flipped: bool = False
    spelt_out: bool = False
    only_hides: bool = True
    softmax_dtype: torch.dtype | None = None


class _Unsuited(Exception):
    """The operators look like attention, but cannot run sequence by sequence."""


def is_repeatable(value: Node, analysis: Analysis) -> bool:
    """Whether a value follows from plain inputs alone, so that it can be worked out ahead of the graph."""
    return value not in analysis.searched and not any(
        "random" in x.meta or hasattr(x.target, "constants") or "by_data" in x.meta for x in ancestors([value])
    )


class _RecipeWriter:
    """Walks up from a softmax's input or a mask, as long as the operators are pointwise."""

    def __init__(self, analysis: Analysis, rows: Size, heads: int, scores: Collection[Node] = ()) -> None:
        """`scores` are the nodes from the product of queries and keys to the softmax."""
        self._analysis, self._rows, self._heads, self._scores = analysis, rows, heads, scores
        self._leaves: dict[Leaf, Hole] = {}
        self._steps: list[Step] = []
        self.scale, self.only_hides = 1.0, True

    def recipe(self, end: Node) -> Recipe:
        """Until here, leaves count down from -1 and steps up from 1."""
        result, count = self._visit(end, merged=False), len(self._leaves)

        def renumber(hole: Any) -> Hole:
            return Hole(hole.key + count if hole.key > 0 else -hole.key)

        steps = tuple(Step(step.target, *map_nest(step[1:], Hole, renumber)) for step in self._steps)
        return Recipe(tuple(self._leaves), steps, renumber(result).key)  # type: ignore[arg-type]

    def _step(self, target: Any, *args: Any, **kwargs: Any) -> Hole:
        self._steps.append(Step(target, args, kwargs))
        return Hole(len(self._steps))

    def _visit(self, node: Node, merged: bool) -> Hole:
        """With `merged`, the reader of `node` has rows and heads in one dimension."""
        if node in self._scores:
            return self._visit_scores(node)
        kind, target = type_of(node), node.target
        if target in _COPIES and not merged:
            return self._visit(operands(node)[0], merged)
        is_constant = target is aten.full.default and not kind.ndim
        is_pointwise = target in _BOUNDED or (isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags)
        is_matrix = kind.ndim > 1 and min(kind.shape[-2:]) > 1 and not merged
        suits = "random" not in node.meta and (target in _BOUNDED or node not in self._analysis.searched)
        if (is_constant or (is_pointwise and is_matrix)) and suits and not _has_changing_arguments(node):
            self._require_plain_condition(node)
            if _SCALES.get(target) == -1 and node.args[1] in self._analysis.searched:
                raise _Unsuited  # a learnt tensor is taken to be zero when the mask is read
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._visit(x, merged))
            return self._step(target, *args, **kwargs)
        return self._leaf(node, merged)

    def _require_plain_condition(self, node: Node) -> None:
        if any(type_of(x).dtype == torch.bool and x in self._analysis.searched for x in operands(node)):
            raise _Unsuited

    def _leaf(self, node: Node, merged: bool) -> Hole:
        shape, learnt = symbolic_type(node).shape, node in self._analysis.searched
        if merged and len(shape) == 3 and shape[0] != 1:
            shape = self._rows, self._heads, *shape[1:]
        shape = (1,) * (4 - len(shape)) + shape if shape else ()
        # A learnt bias for each row would have to be gathered from all ranks.
        if shape[:1] not in ((), (1,)) if learnt else not is_repeatable(node, self._analysis):
            raise _Unsuited
        self.only_hides &= not learnt
        return self._leaves.setdefault(Leaf(node, shape, learnt), Hole(-1 - len(self._leaves)))

    def _visit_scores(self, node: Node) -> Hole:
        target, merged = node.target, type_of(node).ndim == 3
        if _has_changing_arguments(node) and target is not aten.reshape.default:
            raise _Unsuited
        if target is aten.baddbmm.default:
            alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
            self.scale *= alpha  # type: ignore[operator]
            scaled = self._step(aten.mul.Tensor, Hole(0), alpha)
            if beta == 0:
                return scaled
            return self._step(aten.add.Tensor, scaled, self._visit(operands(node)[0], merged), alpha=beta)
        if target in _PRODUCTS:
            return Hole(0)
        if target in (aten.reshape.default, aten.clone.default):
            return self._visit_scores(operands(node)[0])
        self._require_plain_condition(node)
        factor = _constant(node.args[1]) if target in _SCALES and node.args[0] in self._scores else None
        if factor:
            self.scale *= factor ** _SCALES[target]
        elif target in _SCALES and not self._analysis.searched.isdisjoint(set(operands(node)) - set(self._scores)):
            raise _Unsuited  # a learnt factor could be anything
        else:
            self.only_hides &= target in _HIDING and not node.kwargs.get("alpha") and _reads_once(node, self._scores)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._visit(x, merged))
        return self._step(target, *args, **kwargs)


def _reads_once(node: Node, scores: Collection[Node]) -> bool:
    return sum(x in scores for x in operands(node)) == 1


def _has_changing_arguments(node: Node) -> bool:
    return "symbolic" in node.meta and bool(formulas_in(node.meta["symbolic"][:2]))


def _constant(x: Any) -> Any:
    """The number that an argument is, or that a tensor of no dimensions is filled with."""
    if isinstance(x, Node):
        is_filled = x.target is aten.full.default and not type_of(x).ndim and not _has_changing_arguments(x)
        return x.args[1] if is_filled else None
    return x


def _fused(node: Node, analysis: Analysis) -> Attention:
    arguments: Any = node.args + (None, 0.0, False)[len(node.args) - 3 :]
    query, key, value, mask, dropout, causal = arguments
    if any(type_of(x).ndim != 4 for x in (query, key, value)) or (mask and causal) or _has_changing_arguments(node):
        raise _Unsuited
    if mask and mask.target is aten.where.self and [*map(_constant, mask.args[1:])] == [0, -math.inf]:
        mask = mask.args[0]
    writer = _RecipeWriter(analysis, symbolic_type(query).shape[0], type_of(query).shape[1])
    recipe, scale = mask and writer.recipe(mask), node.kwargs.get("scale")
    settings: Any = causal, scale, dropout, node.meta.get("random")
    return Attention(query, key, value, recipe, *settings, only_hides=writer.only_hides)


def _with_heads(x: Node) -> Node:
    """The tensor of four dimensions that `x` is, or whose rows and heads it has merged."""
    shape = type_of(x).shape
    if len(shape) == 3 and x.target is aten.reshape.default and type_of(operands(x)[0]).shape[2:] == shape[1:]:
        x = operands(x)[0]
    if type_of(x).ndim != 4:
        raise _Unsuited
    return x


def _path_to_product(end: Node, analysis: Analysis) -> list[Node] | None:
    """The nodes from `end` up to a product of two activations. No other node reads any of them."""
    if len(end.users) > 1 or not is_operator(end) or end not in analysis.searched:
        return None
    if end.target in _PRODUCTS:
        return [end]
    keeps_matrix = (
        end.target is aten.reshape.default and type_of(end).shape[-2:] == type_of(operands(end)[0]).shape[-2:]
    )
    if end.target in (*_BOUNDED, aten.clone.default) or keeps_matrix:
        for x in operands(end):
            if type_of(x).numel == type_of(end).numel and (path := _path_to_product(x, analysis)):
                return [end, *path]
    return None


def _spelt_out(end: Node, analysis: Analysis) -> Attention:
    """`end` is the product with the values, or the reshape that parts its rows from its heads again."""
    product = operands(end)[0] if end.target is aten.reshape.default else end
    if product.target not in _PRODUCTS[:2] or (product is not end and len(product.users) > 1):
        raise _Unsuited
    (weights, value), dropouts = operands(product), []
    while weights.target in (aten._to_copy.default, aten.clone.default, aten.reshape.default, aten.dropout.default):
        if len(weights.users) > 1 or type_of(weights).shape[-2:] != type_of(operands(weights)[0]).shape[-2:]:
            raise _Unsuited
        dropouts += [weights] if "random" in weights.meta else []
        weights = operands(weights)[0]
    is_softmax = weights.target is aten.softmax.int and weights.args[1] in (-1, type_of(weights).ndim - 1)
    path = is_softmax and len(weights.users) == 1 and _path_to_product(operands(weights)[0], analysis)
    if not path or len(dropouts) > 1:
        raise _Unsuited
    query, key = operands(path[-1])[-2:]
    dims: Any = key.args[1:] if key.target is aten.transpose.int else ()
    transposed = {dim % type_of(key).ndim - type_of(key).ndim for dim in dims} == {-1, -2}
    query, key, value = map(_with_heads, (query, operands(key)[0] if transposed else key, value))
    rows, heads, *_ = type_of(query).shape
    fits = all(type_of(x).shape[:-2] in ((rows, heads), (rows * heads,)) for x in (*path, weights))
    if not fits or type_of(end).shape != (*type_of(query).shape[:3], type_of(value).shape[3]):
        raise _Unsuited
    writer = _RecipeWriter(analysis, symbolic_type(query).shape[0], heads, path)
    recipe = writer.recipe(path[0])
    dropout: Any = (dropouts[0].args[1], dropouts[0].meta["random"]) if dropouts else (0.0, None)
    traits = not transposed, True, writer.only_hides and writer.scale > 0, type_of(weights).dtype
    return Attention(query, key, value, recipe, False, writer.scale, dropout[0], dropout[1], *traits)


def find_attention(end: Node, analysis: Analysis, num_ranks: int, device: torch.device) -> Attention | None:
    """The attention whose result is `end`, if it can run on each sequence by itself."""
    try:
        if end.target is aten.scaled_dot_product_attention.default:
            found = _fused(end, analysis)
        elif end.target in (aten.matmul.default, aten.reshape.default) and type_of(end).ndim == 4:
            found = _spelt_out(end, analysis)
        else:
            return None
    except _Unsuited:
        return None
    rows, heads = symbolic_type(found.query).shape[:2]
    (key_rows, key_heads), of_values = (symbolic_type(x).shape[:2] for x in (found.key, found.value))
    if (key_rows, key_heads) != of_values or key_rows != rows or not isinstance(heads, int):
        return None
    key, value = unrepeated(found.key), unrepeated(found.value)
    # On a GPU only the kernels for 16 bits take grouped heads. And every rank should get key heads of its own.
    fast = device.type == "cpu" or type_of(end).dtype.itemsize == 2
    if (
        key
        and value
        and fast
        and type_of(key).shape[1] == type_of(value).shape[1]
        and type_of(key).shape[1] % num_ranks == 0
    ):
        return Attention(**vars(found) | {"key": key, "value": value})
    return found
