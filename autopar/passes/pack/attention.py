"""Recognises attention, whether it is torch's operator or spelt out, and reads its mask as a recipe.

matmul(softmax(add(div(matmul(q, k.mT), 8), mask)), v)   ->   q, k, v and the recipe add(div(scores, 8), mask)
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from autopar.ir.graph import is_operator, operands, symbolic_type, type_of
from autopar.ir.tokens import Recipe
from autopar.passes.pack.recipes import BOUNDED, PRODUCTS, RecipeWriter, Unsuited, constant, has_changing_arguments
from autopar.passes.pack.softmax import read_softmax
from autopar.passes.simplify.attention import grouped_heads
from autopar.search.propagate import Analysis

aten = torch.ops.aten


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
    has_sinks: bool = False


def _fused(node: Node, analysis: Analysis) -> Attention:
    arguments: Any = node.args + (None, 0.0, False)[len(node.args) - 3 :]
    query, key, value, mask, dropout, causal = arguments
    if any(type_of(x).ndim != 4 for x in (query, key, value)) or (mask and causal) or has_changing_arguments(node):
        raise Unsuited
    if mask and mask.target is aten.where.self and [*map(constant, mask.args[1:])] == [0, -math.inf]:
        mask = mask.args[0]
    writer = RecipeWriter(analysis, symbolic_type(query).shape[0], type_of(query).shape[1])
    recipe, scale = mask and writer.recipe(mask), node.kwargs.get("scale")
    random = node.meta.get("random")
    return Attention(query, key, value, recipe, causal, constant(scale), dropout, random, only_hides=writer.only_hides)


def _with_heads(x: Node) -> Node:
    """The tensor of four dimensions that `x` is, or whose rows and heads it has merged."""
    shape = type_of(x).shape
    if len(shape) == 3 and x.target is aten.reshape.default and type_of(operands(x)[0]).shape[2:] == shape[1:]:
        x = operands(x)[0]
    if type_of(x).ndim != 4:
        raise Unsuited
    return x


def _path_to_product(end: Node, analysis: Analysis, num_users: int = 1) -> list[Node] | None:
    """The nodes from `end` up to a product of two activations. No other node reads any of the earlier ones."""
    if len(end.users) > num_users or not is_operator(end) or end not in analysis.searched:
        return None
    if end.target in PRODUCTS:
        return [end]
    keeps_matrix = (
        end.target is aten.reshape.default and type_of(end).shape[-2:] == type_of(operands(end)[0]).shape[-2:]
    )
    if end.target in (*BOUNDED, aten.clone.default) or keeps_matrix:
        for x in operands(end):
            if type_of(x).numel == type_of(end).numel and (path := _path_to_product(x, analysis)):
                return [end, *path]
    return None


def _spelt_out(end: Node, analysis: Analysis) -> Attention:
    """`end` is the product with the values, the reshape that parts its rows from its heads, or a sink's factor."""
    product = end if end.target in PRODUCTS else operands(end)[0]
    if product.target not in PRODUCTS[:2] or (product is not end and len(product.users) > 1):
        raise Unsuited
    (weights, value), dropouts = operands(product), []
    while weights.target in (aten._to_copy.default, aten.clone.default, aten.reshape.default, aten.dropout.default):
        if len(weights.users) > 1 or type_of(weights).shape[-2:] != type_of(operands(weights)[0]).shape[-2:]:
            raise Unsuited
        dropouts += [weights] if "random" in weights.meta else []
        weights = operands(weights)[0]
    softmax = read_softmax(weights, end if end.target is aten.mul.Tensor else None)
    path = _path_to_product(softmax.scores, analysis, softmax.num_readers)
    if not path or len(dropouts) > 1:
        raise Unsuited
    query, key = operands(path[-1])[-2:]
    dims: Any = key.args[1:] if key.target is aten.transpose.int else ()
    transposed = {dim % type_of(key).ndim - type_of(key).ndim for dim in dims} == {-1, -2}
    query, key, value = map(_with_heads, (query, operands(key)[0] if transposed else key, value))
    rows, heads, *_ = type_of(query).shape
    fits = all(type_of(x).shape[:-2] in ((rows, heads), (rows * heads,)) for x in (*path, weights))
    if not fits or type_of(end).shape != (*type_of(query).shape[:3], type_of(value).shape[3]):
        raise Unsuited
    writer = RecipeWriter(analysis, symbolic_type(query).shape[0], heads, path)
    if softmax.sinks:
        writer.add_sinks(softmax.sinks)
    recipe = writer.recipe(path[0])
    dropout: Any = (dropouts[0].args[1], dropouts[0].meta["random"]) if dropouts else (0.0, None)
    traits = not transposed, True, writer.only_hides and writer.scale > 0, type_of(weights).dtype, bool(softmax.sinks)
    return Attention(query, key, value, recipe, False, writer.scale, dropout[0], dropout[1], *traits)


def find_attention(end: Node, analysis: Analysis, num_ranks: int, device: torch.device) -> Attention | None:
    """The attention whose result is `end`, if it can run on each sequence by itself."""
    try:
        if end.target is aten.scaled_dot_product_attention.default:
            found = _fused(end, analysis)
        elif end.target in (aten.matmul.default, aten.reshape.default, aten.mul.Tensor) and type_of(end).ndim == 4:
            found = _spelt_out(end, analysis)
        else:
            return None
    except Unsuited:
        return None
    rows, heads = symbolic_type(found.query).shape[:2]
    (key_rows, key_heads), of_values = (symbolic_type(x).shape[:2] for x in (found.key, found.value))
    if (key_rows, key_heads) != of_values or key_rows != rows or not isinstance(heads, int):
        return None
    narrow = grouped_heads(found.key, found.value, type_of(end).dtype, device)
    if narrow and type_of(narrow[0]).shape[1] % num_ranks == 0:  # every rank should get key heads of its own
        return dataclasses.replace(found, key=narrow[0], value=narrow[1])
    return found
