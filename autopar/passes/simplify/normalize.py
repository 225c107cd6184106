"""Spells equal things one way, so that few rules cover them, and drops what is repeated.

loss = cross_entropy_loss(x, t)   ->   rows = cross_entropy(x, t)
                                       loss = sum(rows) / sum(label_weights(t))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar._torch import OpOverload, argument_names
from autopar.capture.aliases import RESHAPES
from autopar.capture.builder import Setting
from autopar.ir.graph import (
    TensorType,
    emit,
    has_one_result,
    is_operator,
    is_parameter,
    module_of,
    result_types,
    type_of,
)
from autopar.rules.elementwise import ELEMENTWISE_LOSSES
from autopar.runtime.comm.float8 import Scaling
from autopar.runtime.kernels import bags, vocabulary
from autopar.runtime.kernels.float8 import float8_linear
from autopar.runtime.kernels.ops import check_indices

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)
_REARRANGING = (aten.reshape.default, aten.slice.Tensor, aten.clone.default, aten.transpose.int, aten.permute.default)


class Builder:
    """Adds operators in front of `node`, in its name."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self.node = node
        self.device = device
        self.assertions: list[Node] = []

    @property
    def type(self) -> TensorType:
        return type_of(self.node)

    def add(self, target: object, types: object, *args: object, **kwargs: object) -> Node:
        meta = dict(self.node.meta)
        with self.node.graph.inserting_before(self.node):
            return emit(self.node.graph, target, args, kwargs, types, meta)

    def check(self, indices: Node, size: int, ignored: int | None, what: str) -> None:
        where = f"In {module_of(self.node) or 'the model'}, the {what}"
        self.assertions.append(self.add(check_indices, (), indices, size, ignored, where))


def _reshape(b: Builder, x: Node, *args: object) -> Node:
    if x.target is aten.reshape.default and len(x.users) == 1:
        x = x.args[0]  # type: ignore[assignment]
    return x if type_of(x).shape == b.type.shape else b.add(aten.reshape.default, b.type, x, list(b.type.shape))


def _transposed_back(b: Builder, x: Node) -> Node | None:
    return (
        x.all_input_nodes[0] if x.target is aten.t.default and b.node.graph.output_node() not in b.node.users else None
    )


def _unless_idle(b: Builder, x: Node, *args: object, **kwargs: object) -> Node | None:
    return x if type_of(x).shape == b.type.shape else None


def _cat(b: Builder, xs: list[Node], dim: int = 0) -> Node | None:
    """Of one tensor, or of one and some empty ones that have no gradient."""
    if len(xs) > 1 and b.node.graph.output_node() not in b.node.users:
        full = [x for x in xs if type_of(x).requires_grad or "0" not in map(repr, type_of(x).shape)]
        xs = full if full and type_of(full[0]).dtype == b.type.dtype else xs
    return xs[0] if len(xs) == 1 else None


def _split(b: Builder, x: Node, size: int, dim: int = 0) -> Node:
    types = result_types(b.node)
    return b.add(aten.split_with_sizes.default, types, x, [t.shape[dim] for t in types], dim)


def _filled(value: object = None) -> Callable[..., Node]:
    """A new tensor takes only its shape from an operand, so it need not wait for it or share its layout."""

    def rewrite(b: Builder, *args: object, **kwargs: object) -> Node:
        fill = args[-1] if value is None else value
        device = kwargs.get("device") or b.device
        return b.add(aten.full.default, b.type, list(b.type.shape), fill, dtype=b.type.dtype, device=device)

    return rewrite


def _drawn(op: OpOverload) -> Callable[..., Node]:
    def rewrite(b: Builder, like: Node, *bounds: int, **kwargs: object) -> Node:
        return b.add(
            op, b.type, *bounds, list(b.type.shape), dtype=b.type.dtype, device=kwargs.get("device") or b.device
        )

    return rewrite


def _embedding(b: Builder, table: Node, indices: Node, *options: object) -> Node:
    b.check(indices, type_of(table).shape[0], None, "index")
    return b.add(aten.embedding.default, b.type, table, indices, *options[:3])


def _embedding_bag(b: Builder, table: Node, indices: Node, *others: object) -> Node:
    b.check(indices, type_of(table).shape[0], None, "index")
    return b.add(bags.embedding_bag, b.type, table, indices, *others)


def _classes_last(b: Builder, x: Node, target: Node, ignore_index: int) -> Node:
    kind = type_of(x)
    b.check(target, kind.shape[min(1, kind.ndim - 1)], ignore_index, "label")
    if kind.ndim <= 2:
        return x
    order = [0, *range(2, kind.ndim), 1]
    return b.add(aten.permute.default, kind._replace(shape=tuple(kind.shape[d] for d in order)), x, order)


def _reduce_rows(b: Builder, rows: Node, target: Node, weight: Node | None, reduction: int, ignore_index: int) -> Node:
    result, kind = rows, type_of(rows)
    if reduction != _NONE:
        scalar = kind._replace(shape=())
        result = b.add(aten.sum.default, scalar, rows)
        if reduction == _MEAN:
            weights = b.add(vocabulary.label_weights, kind, target, weight, ignore_index, kind.dtype)
            result = b.add(aten.div.Tensor, scalar, result, b.add(aten.sum.default, scalar, weights))
    return result if kind.dtype == b.type.dtype else b.add(aten._to_copy.default, b.type, result, dtype=b.type.dtype)


def _row_type(x: Node, target: Node) -> TensorType:
    return TensorType(type_of(target).shape, torch.promote_types(type_of(x).dtype, torch.float32))


def _before_widening(b: Builder, x: Node) -> Node | None:
    """`x` without an earlier cast to fp32, if it has one. The loss widens a few rows at a time."""
    source: Any = x.args[0] if x.args else None
    if x.target is aten._to_copy.default and x.kwargs == {"dtype": torch.float32}:
        return source if type_of(source).dtype in (torch.bfloat16, torch.float16) else None
    if x.target in _REARRANGING and (narrow := _before_widening(b, source)):
        return b.add(x.target, type_of(x)._replace(dtype=type_of(narrow).dtype), narrow, *x.args[1:], **x.kwargs)
    return None


def _cross_entropy(
    b: Builder,
    x: Node,
    target: Node,
    weight: Node | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Node | None:
    if type_of(target).ndim != type_of(x).ndim - 1 or (weight and type_of(weight).requires_grad):
        return None
    x = _classes_last(b, _before_widening(b, x) or x, target, ignore_index)
    settings = ignore_index, smoothing, type_of(x).shape[-1]
    rows = b.add(vocabulary.cross_entropy, _row_type(x, target), x, target, weight, *settings)
    return _reduce_rows(b, rows, target, weight, reduction, ignore_index)


def _nll(
    b: Builder, x: Node, target: Node, weight: Node | None = None, reduction: int = _MEAN, ignore_index: int = -100
) -> Node | None:
    if type_of(target).ndim != type_of(x).ndim - 1 or (weight and type_of(weight).requires_grad):
        return None
    x, kind = _classes_last(b, x, target, ignore_index), _row_type(x, target)
    picked = b.add(vocabulary.pick, kind._replace(dtype=type_of(x).dtype), x, target, ignore_index)
    weights = b.add(vocabulary.label_weights, kind, target, weight, ignore_index, kind.dtype)
    rows = b.add(aten.neg.default, kind, b.add(aten.mul.Tensor, kind, picked, weights))
    return _reduce_rows(b, rows, target, weight, reduction, ignore_index)


def _elementwise_loss(b: Builder, *args: object) -> Node | None:
    op: Any = b.node.target
    at = argument_names(op).index("reduction")
    reduction = args[at] if len(args) > at else _MEAN
    if reduction == _NONE:
        return None
    shape = torch.broadcast_shapes(*(type_of(x).shape for x in args if isinstance(x, Node)))
    before = [*args[:at], *[None] * (at - len(args))]
    each = b.add(op, b.type._replace(shape=tuple(shape)), *before, _NONE, *args[at + 1 :])
    return b.add(aten.mean.default if reduction == _MEAN else aten.sum.default, b.type, each)


def _scatter_add(b: Builder, x: Node, dim: int, index: Node, source: Node) -> Node | None:
    """Graph libraries spell `index_add` this way, with an index that is repeated along all other dimensions."""
    if index.target is not aten.expand.default or type_of(index).shape != type_of(source).shape:
        return None
    (column,), kind = index.all_input_nodes, type_of(source)
    length, others = kind.shape[dim], [at for at in range(kind.ndim) if at != dim % kind.ndim]
    if type_of(column).ndim != kind.ndim or type_of(column).shape[dim] != length:
        return None
    if any(type_of(column).shape[at] != 1 or type_of(x).shape[at] != kind.shape[at] for at in others):
        return None
    flat = b.add(aten.reshape.default, type_of(column)._replace(shape=(length,)), column, [length])
    return b.add(aten.index_add.default, b.type, x, dim, flat, source)


def _rows_first(by_rows: OpOverload) -> Callable[..., Node | None]:
    """A reduction of everything that is not a sum. Each row is reduced where it is, and only those results travel."""

    def rewrite(b: Builder, x: Node, *args: object, **kwargs: object) -> Node | None:
        kind, op = type_of(x), b.node.target
        # The gradient of an extreme is shared among all its ties.
        if kind.ndim < 2 or kind.numel == 0 or (kind.requires_grad and by_rows in _EXTREMES):
            return None
        if by_rows is aten.linalg_vector_norm.default and (
            args not in ((), (1,), (2,)) or kwargs or kind.dtype.itemsize < 4
        ):
            return None
        if by_rows is aten.prod.dim_int:
            x = b.add(
                aten.reshape.default,
                kind._replace(shape=(shape := (kind.shape[0], math.prod(kind.shape[1:])))),
                x,
                [*shape],
            )
        dims = 1 if by_rows is aten.prod.dim_int else [*range(1, kind.ndim)]
        order = args or (2,) if by_rows is aten.linalg_vector_norm.default else ()
        rows = b.add(by_rows, b.type._replace(shape=kind.shape[:1]), x, *order, dims, **kwargs)
        return b.add(op, b.type, rows, *args)

    return rewrite


_EXTREMES = aten.amax.default, aten.amin.default
REWRITES: dict[object, Callable[..., Node | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((aten.slice.Tensor, aten.expand.default), _unless_idle),
    aten.t.default: _transposed_back,
    aten.cat.default: _cat,
    aten.split.Tensor: _split,
    aten.unsafe_split.Tensor: _split,
    **dict.fromkeys((aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default), _filled(0)),
    **dict.fromkeys((aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default), _filled(0)),
    **dict.fromkeys((aten.ones.default, aten.ones_like.default, aten.new_ones.default), _filled(1)),
    **dict.fromkeys((aten.full_like.default, aten.new_full.default), _filled()),
    aten.rand_like.default: _drawn(aten.rand.default),
    aten.randn_like.default: _drawn(aten.randn.default),
    aten.randint_like.default: _drawn(aten.randint.default),
    aten.randint_like.low_dtype: _drawn(aten.randint.low),
    aten.scatter_add.default: _scatter_add,
    aten.any.default: _rows_first(aten.any.dims),
    aten.all.default: _rows_first(aten.all.dims),
    aten.max.default: _rows_first(aten.amax.default),
    aten.min.default: _rows_first(aten.amin.default),
    aten.prod.default: _rows_first(aten.prod.dim_int),
    aten.linalg_vector_norm.default: _rows_first(aten.linalg_vector_norm.default),
    aten.embedding.default: _embedding,
    bags.embedding_bag: _embedding_bag,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.nll_loss_nd.default: _nll,
    **dict.fromkeys(ELEMENTWISE_LOSSES, _elementwise_loss),
}


def normalize(graph: Graph, setting: Setting) -> None:
    """Results keep their positions in the output. Checks of indices join the assertions at its end."""
    output = graph.output_node()
    for node in list(graph.nodes):
        if is_operator(node) and node.target in REWRITES:
            builder = Builder(node, node.meta.get("device", setting.device))
            if (new := REWRITES[node.target](builder, *node.args, **node.kwargs)) is not None:
                node.replace_all_uses_with(new)
                graph.erase_node(node)
                output.args = ([*output.args[0], *builder.assertions],)  # type: ignore[misc]


def _scaling_of(weight: Node, user: Node) -> Scaling | None:
    args: Any = user.args
    return args[2].weight_scaling if user.target is float8_linear and args[0] is not weight else None


def narrow_parameters(graph: Graph, setting: Setting) -> None:
    """Autocast's weights are cast as they leave storage: they travel narrow, and their gradients are summed wide.

    So do those of float8 layers.
    """
    for node in graph.find_nodes(op="placeholder"):
        for unread in [user for user in node.users if user.target is aten.t.default and not user.users]:
            graph.erase_node(unread)
        kind, casts = type_of(node), [*node.users]
        if is_parameter(node) and len(scalings := {_scaling_of(node, user) for user in node.users}) == 1:
            node.meta |= {"float8": scaling} if (scaling := scalings.pop()) else {}
        plain = all(cast.target is aten._to_copy.default and cast.kwargs.keys() == {"dtype"} for cast in casts)
        if is_parameter(node) and plain and len({cast.kwargs["dtype"] for cast in casts}) == 1:
            narrow = type_of(casts[0]).dtype
            if narrow.is_floating_point and kind.dtype.is_floating_point and narrow.itemsize < kind.dtype.itemsize:
                node.meta |= {"stored": kind, "type": kind._replace(dtype=narrow)}
                for cast in casts:
                    cast.replace_all_uses_with(node)
                    graph.erase_node(cast)


def merge_repeats(graph: Graph, setting: Setting) -> None:
    """Under autocast, Q, K and V each cast their input. One cast lets them share one collective too."""
    output = graph.output_node()
    first: dict[object, Node] = {}
    for node in list(graph.nodes):
        pure = isinstance(node.target, OpOverload) and "random" not in node.meta and has_one_result(node)
        if pure and node.target is not aten.clone.default and output not in node.users:
            earlier = first.setdefault((node.target, repr((node.args, node.kwargs)), node.meta.get("region")), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
