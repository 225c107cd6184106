"""Keeps two dimensions apart that the model merges only for a few cheap operators, as tokens and their experts.

y = add(reshape(x, [T * k, H]), index(bias, reshape(ids, [T * k])))   ->   z = add(x, index(bias, ids))
z = reshape(y, [T, k, H])

The tokens then have a dimension of their own throughout, so dead ones can be dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from autopar._torch import OpOverload
from autopar.capture.builder import Setting
from autopar.ir.graph import emit, operands, type_of
from autopar.passes.simplify.rows import drop_unread, emit_beside, is_same, reshaped, unreshaped

aten = torch.ops.aten


def _merged_operands(x: Node, sizes: Sequence[Any]) -> list[Node] | None:
    """Those that have the merged dimension too. None if `x` cannot be computed with the two `sizes` apart."""
    values, shape = operands(x), type_of(x).shape
    if x.target is aten.reshape.default:
        return [] if is_same(type_of(unreshaped(x)).shape[:2], tuple(sizes)) else None
    if x.target is aten.repeat.default:
        return [] if is_same(type_of(values[0]).shape, (sizes[1], *shape[1:])) else None
    if len(x.users) > 1 or "random" in x.meta:
        return None
    if x.target is aten.index.Tensor:
        is_lookup = len(x.args[1]) == 1 and type_of(values[1]).ndim == 1 and type_of(values[1]).dtype == torch.int64  # type: ignore[arg-type]
        return values[1:] if is_lookup else None
    is_pointwise = isinstance(x.target, OpOverload) and torch.Tag.pointwise in x.target.tags
    if not (is_pointwise or x.target is aten._to_copy.default):
        return None
    aligned = all(type_of(each).ndim == len(shape) and is_same(type_of(each).shape[0], shape[0]) for each in values)
    return values if aligned else None


def _can_part(x: Node, sizes: Sequence[Any]) -> bool:
    merged = _merged_operands(x, sizes) if x.op == "call_function" else None
    return merged is not None and all(_can_part(each, sizes) for each in merged)


def _parted(x: Node, sizes: Sequence[Any]) -> Node:
    kind = type_of(x)._replace(shape=(*sizes, *type_of(x).shape[1:]))
    if x.target is aten.reshape.default:
        return reshaped(x, kind.shape, x)
    if x.target is aten.repeat.default:
        return emit_beside(
            x, aten.expand.default, kind, reshaped(operands(x)[0], (1, *kind.shape[1:]), x), [*kind.shape]
        )
    merged = _merged_operands(x, sizes) or ()
    args, kwargs = map_arg((x.args, x.kwargs), lambda each: _parted(each, sizes) if each in merged else each)
    return emit(x.graph, x.target, args, kwargs, kind, x.meta)


def unflatten(graph: Graph, setting: Setting) -> None:
    has_changed = False
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        (x,), shape = operands(node), type_of(node).shape
        parts_first = len(shape) == type_of(x).ndim + 1 > 1 and is_same(shape[2:], type_of(x).shape[1:])
        if parts_first and x.target is not aten.reshape.default and _can_part(x, shape[:2]):
            with graph.inserting_before(node):
                node.replace_all_uses_with(_parted(x, shape[:2]))
            has_changed = True
    if has_changed:
        drop_unread(graph)
