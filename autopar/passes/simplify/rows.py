"""What the rewrites that reorder or regroup rows share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from autopar import _torch
from autopar.capture.symbols import SYMBOLIC
from autopar.ir.graph import TensorType, emit, is_opaque, operands, result_types, type_of
from autopar.ir.operators import Signature
from autopar.ir.sizes import map_nest
from autopar.rules import factors_of

aten = torch.ops.aten
SHAPED = (aten.reshape.default, aten.expand.default)  # their second argument is the result's shape


def is_same(a: object, b: object) -> bool:
    """Whether two sizes or shapes are equal in every call. Unlike `==`, it puts no condition on the graph."""
    return repr(a) == repr(b)


def treats_rows_alike(node: Node, with_rows: Collection[Node], dim: int = 0) -> bool:
    """Whether each row of its results follows from that row of the operands `with_rows`, by one and the same function.

    Rows are the entries along `dim`. The operator's rule is the proof.
    """
    values = operands(node)
    rows = next(type_of(x).shape[dim] for x in values if x in with_rows)
    if is_opaque(node) or not node.meta["type"]:
        return False
    if not all(kind.ndim > dim and is_same(kind.shape[dim], rows) for kind in result_types(node)):
        return False
    for factors in factors_of(map_nest(Signature.of(node), SYMBOLIC, _torch.present_value)):
        if len(names := factors.results[0][dim]) != 1 or names[0] in {*factors.whole, *factors.mixing}:
            continue
        terms = zip(factors.operands + factors.results, [*values, *[None] * len(factors.results)], strict=True)
        if names[0] not in factors.rule.ranged and all(
            term[dim : dim + 1] == (names,) if x is None or x in with_rows else all(names[0] not in d for d in term)
            for term, x in terms
        ):
            return True
    return False


def with_size(kind: TensorType, dim: int, size: Any) -> TensorType:
    return kind._replace(shape=(*kind.shape[:dim], size, *kind.shape[dim + 1 :]))


def emit_like(node: Node, operand: Callable[[Node], Any], dim: int, size: object) -> Node:
    """`node` on other operands, whose rows along `dim` are `size` many."""
    args, kwargs = map_arg((node.args, node.kwargs), operand)
    kinds = [with_size(kind, dim, size) for kind in result_types(node)]
    args = (args[0], [*kinds[0].shape]) if node.target in SHAPED else args
    types = kinds[0] if isinstance(node.meta["type"], TensorType) else kinds
    return emit(node.graph, node.target, args, kwargs, types, node.meta)


def emit_beside(node: Node, target: object, types: object, *args: object, **kwargs: object) -> Node:
    """An operator for the same module and line as `node`."""
    meta: dict[str, object] = {key: node.meta[key] for key in ("module", "source", "region") if key in node.meta}
    return emit(node.graph, target, args, kwargs, types, meta)


def unreshaped(x: Node) -> Node:
    return unreshaped(operands(x)[0]) if x.target is aten.reshape.default else x


def reshaped(x: Node, shape: Sequence[Any], beside: Node) -> Node:
    x = unreshaped(x)
    kind = type_of(x)._replace(shape=tuple(shape))
    return x if is_same(type_of(x).shape, kind.shape) else emit_beside(beside, aten.reshape.default, kind, x, [*shape])


def drop_unread(graph: torch.fx.Graph) -> None:
    for node in reversed([*graph.nodes]):
        if node.op == "call_function" and not node.users and node.meta["type"]:
            graph.erase_node(node)
