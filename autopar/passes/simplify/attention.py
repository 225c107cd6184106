"""Gives attention the arguments that its fast kernels need. Model code often spells them out when it is traced.

attention(q, repeat(k), repeat(v), le(keys, queries))   ->   attention(q, k, v, is_causal=True, enable_gqa=True)
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar._torch import tree_leaves
from autopar.capture.guards import Values
from autopar.capture.symbols import SYMBOLIC
from autopar.ir.graph import ancestors, emit, is_opaque, operands, type_of

aten = torch.ops.aten
_OPEN, _CAUSAL = "open", "causal"
_AND = (aten.bitwise_and.Tensor, aten.logical_and.default)
_COPIES = (aten.expand.default, aten.clone.default, aten._to_copy.default, aten.reshape.default)
_ORDERINGS = (aten.le.Tensor, aten.lt.Tensor, aten.ge.Tensor, aten.gt.Tensor)


def _varies(node: Node) -> bool:
    return any(isinstance(x, SYMBOLIC) for x in tree_leaves((node.args, node.kwargs, node.meta["type"])))


class _Masks:
    """Recognises boolean masks that follow from shapes alone, without building them."""

    def __init__(self) -> None:
        self._values = Values(0)
        self.pattern = functools.cache(self._pattern)

    def _vector(self, node: Node) -> torch.Tensor | None:
        """The value of a constant that varies along the queries or the keys, but not both."""
        shape = (1, 1, *type_of(node).shape)
        if min(shape[-2:]) > 1 or any(
            x.op == "placeholder" or "random" in x.meta or is_opaque(x) or _varies(x) for x in ancestors([node])
        ):
            return None
        return torch.atleast_2d(self._values.compute(node))

    def _pattern(self, node: Node, size: tuple[int, ...]) -> str | None:
        if type_of(node).dtype != torch.bool:
            return None
        if (vector := self._vector(node)) is not None:
            return _OPEN if vector.all() else None
        parts = operands(node)
        if node.target in _AND or (node.target in _COPIES and type_of(parts[0]).shape[-2:] == size):
            found = {self.pattern(part, size) for part in parts}
            return None if None in found else _CAUSAL if _CAUSAL in found else _OPEN
        if node.target is aten.expand.default:
            return self.pattern(parts[0], size)
        if node.target not in (*_ORDERINGS, aten.eq.Tensor) or len(parts) != 2:
            return None
        a, b = map(self._vector, parts)
        if a is None or b is None or a.is_floating_point() or b.is_floating_point():
            return None
        compare: Any = node.target
        if all(compare(x, y) for x in a.aminmax() for y in b.aminmax()):
            return _OPEN
        return _CAUSAL if node.target in _ORDERINGS and _is_causal(compare, a, b, size) else None


def _is_causal(compare: Any, a: torch.Tensor, b: torch.Tensor, size: tuple[int, ...]) -> bool:
    """With the keys in strict order, it is enough that each query sees its own key and not the next."""
    keys, queries = (a, b) if a.shape[-2] == 1 else (b, a)
    if size[0] != size[1] or keys.shape[-2:] != (1, size[0]) or queries.shape[-2:] != (size[0], 1):
        return False
    sees = compare if keys is a else lambda key, query: compare(query, key)
    keys, queries = keys[..., 0, :], queries[..., 0]
    beyond = sees(keys[..., 1:], queries[..., :-1])
    return bool((keys.diff() > 0).all() and sees(keys, queries).all() and not beyond.any())


def _unrepeated(heads: Node) -> Node | None:
    """`x`, if `heads` repeats each head of `x`."""
    wide: Any = heads.args[0] if heads.target is aten.reshape.default else None
    while wide is not None and wide.target is aten.clone.default:
        wide = wide.args[0]
    if wide is None or wide.target is not aten.expand.default or wide.args[0].target is not aten.reshape.default:
        return None
    x = wide.args[0].args[0]
    if type_of(x).ndim != 4:
        return None
    rows, count, *rest = type_of(x).shape
    repeats = type_of(heads).shape[1] // count
    expected = [(rows, count, 1, *rest), (rows, count, repeats, *rest), (rows, count * repeats, *rest)]
    return x if [type_of(step).shape for step in (wide.args[0], wide, heads)] == expected else None


def simplify_attention(graph: Graph, device: torch.device) -> None:
    masks = _Masks()
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        arguments: Any = node.args + (None, 0.0, False)[len(node.args) - 3 :]
        query, key, value, mask, dropout, causal = arguments
        if mask is None or causal or type_of(mask).dtype != torch.bool:
            continue
        size = type_of(query).shape[-2], type_of(key).shape[-2]
        pattern = None if _varies(mask) or not all(type(x) is int for x in size) else masks.pattern(mask, size)
        if pattern is None:
            # Each call would make its own additive copy and save it. Spelt out, the layers share one.
            kind = type_of(mask)._replace(dtype=type_of(query).dtype)
            with graph.inserting_before(node):
                meta = {name: node.meta[name] for name in ("module", "source")}
                zero = emit(
                    graph,
                    aten.full.default,
                    ([], 0),
                    {"dtype": kind.dtype, "device": device},
                    kind._replace(shape=()),
                    meta,
                )
                never = emit(graph, aten.full.default, ([], -torch.inf), dict(zero.kwargs), type_of(zero), meta)
                node.update_arg(3, emit(graph, aten.where.self, (mask, zero, never), {}, kind, meta))
            continue
        narrow = _unrepeated(key), _unrepeated(value)
        # On a GPU only the kernels for 16 bits take grouped heads.
        fast = device.type == "cpu" or type_of(query).dtype.itemsize == 2
        if fast and narrow[0] and narrow[1] and type_of(narrow[0]).shape[1] == type_of(narrow[1]).shape[1]:
            key, value = narrow
            node.update_kwarg("enable_gqa", True)
        node.args = (query, key, value, None, dropout, pattern == _CAUSAL)
