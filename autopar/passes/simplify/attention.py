"""Gives attention the arguments that its fast kernels need. Model code often spells them out when it is traced.

attention(q, repeat(k), repeat(v), le(keys, queries))   ->   attention(q, k, v, is_causal=True, enable_gqa=True)
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar import _torch
from autopar.capture.builder import Setting
from autopar.capture.symbols import Symbols
from autopar.ir.graph import ancestors, emit, is_opaque, operands, symbolic_type, type_of
from autopar.ir.nodes import Outcome, counted
from autopar.ir.sizes import Formula, Sizes, map_nest
from autopar.runtime.kernels.banded import chunks_around

aten = torch.ops.aten
_OPEN, _CAUSAL = "open", "causal"
_LEAST_BANDED, _WIDEST_BAND = 128, 0.8  # positions, and the share of them that a chunk of queries meets
_AND = (aten.bitwise_and.Tensor, aten.logical_and.default)
_COPIES = (aten.expand.default, aten.clone.default, aten._to_copy.default, aten.reshape.default)
_ORDERINGS = (aten.le.Tensor, aten.lt.Tensor, aten.ge.Tensor, aten.gt.Tensor)


class _Masks:
    """Recognises boolean masks that follow from shapes alone, without building them."""

    def __init__(self, constants: Collection[Node], sizes: Sizes) -> None:
        """`constants` are the nodes that follow from shapes alone."""
        self._constants, self._sizes = constants, sizes
        self._values: dict[Node, Any] = {}

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._sizes.fill(symbolic_type(node).shape)

    def _value(self, node: Node) -> Any:
        if node not in self._values:
            arguments = node.meta["symbolic"][:2] if "symbolic" in node.meta else (node.args, node.kwargs)
            args, kwargs = map_nest(arguments, Node | Formula, self._argument)
            self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self._values[node]

    def _argument(self, x: Node | Formula) -> object:
        return self._value(x) if isinstance(x, Node) else self._sizes[x]

    def _vector(self, node: Node) -> torch.Tensor | None:
        """The value of a constant that varies along the queries or the keys, but not both."""
        is_vector = node in self._constants and min((1, 1, *self._shape(node))[-2:]) <= 1
        return torch.atleast_2d(self._value(node)) if is_vector else None

    def pattern(self, node: Node, size: tuple[int, ...]) -> str | None:
        if type_of(node).dtype != torch.bool:
            return None
        if (vector := self._vector(node)) is not None:
            return _OPEN if vector.all() else None
        parts = operands(node)
        if node.target in _AND or (node.target in _COPIES and self._shape(parts[0])[-2:] == size):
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
        if compare(torch.stack(a.aminmax())[:, None], torch.stack(b.aminmax())).all():
            return _OPEN
        return _CAUSAL if node.target in _ORDERINGS and _is_causal(compare, a, b, size) else None

    def _positions(self, node: Node) -> torch.Tensor | None:
        """The integers of a vector that counts up by one, alike for all rows and heads."""
        if (vector := self._vector(node)) is None or vector.is_floating_point() or not vector.numel():
            return None
        rows = vector.reshape(-1, max(vector.shape[-2:]))
        return rows[0] if (rows == rows[0]).all() and (rows[0].long().diff() == 1).all() else None

    def window(self, node: Node, length: int) -> tuple[int, int]:
        """How far back and ahead a square mask lets a query see, at most."""
        parts, everything = operands(node), (length, length)
        if type_of(node).dtype != torch.bool or self._shape(node)[-2:] != everything:
            return everything
        if node.target in _AND or (node.target in _COPIES and type_of(parts[0]).dtype == torch.bool):
            return (*map(min, zip(*(self.window(part, length) for part in parts), strict=True)),)
        a, b = map(self._positions, parts) if node.target in _ORDERINGS and len(parts) == 2 else (None, None)
        if a is None or b is None or not len(a) == len(b) == length:
            return everything
        # Both count up by one, so an entry depends only on its diagonal. The first row and column have them all.
        compare: Any = node.target
        is_key_first = self._shape(parts[0])[-1] == length
        edges = compare(a[0], b), compare(a, b[0])
        back, ahead = (int((edge * torch.arange(length, device=edge.device)).max()) for edge in edges)
        return (back, ahead) if is_key_first else (ahead, back)


def _studied(mask: Node, size: object, symbols: Symbols | None) -> tuple[str | None, tuple[int, ...]]:
    """The mask's pattern, or else its window if that is narrow.

    With symbolic sizes, the graph then serves only those shapes at which the same holds.
    """
    graph, copies, constants = Graph(), {}, set()  # type: ignore[var-annotated]
    for node in sorted(ancestors([mask])):
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        computed = node.op != "placeholder" and "random" not in node.meta and not is_opaque(node)
        if computed and constants.issuperset(copy.all_input_nodes):
            constants.add(copy)

    def pattern_at(sizes: Sizes) -> str | None:
        with _torch.real_tensors():
            return _Masks(constants, sizes).pattern(copy, sizes.fill(size))

    def window_at(sizes: Sizes) -> tuple[int, int]:
        with _torch.real_tensors():
            return _Masks(constants, sizes).window(copy, max(sizes.fill(size)))

    if symbols:
        symbols.lower(graph)
        size = symbols.formulate(size)
    planned, checks = (symbols.planned, symbols.checks) if symbols else (Sizes({}), [])
    if found := pattern_at(planned):
        checks.append(lambda sizes: pattern_at(sizes) == found)
        return found, ()
    (chunk, before, after), length = chunks_around(window := window_at(planned)), max(planned.fill(size))
    if length < _LEAST_BANDED or (before + 1 + after) * chunk > _WIDEST_BAND * length:
        return None, ()
    checks.append(lambda sizes: all(map(operator.le, window_at(sizes), window)))
    return None, window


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


def grouped_heads(key: Node, value: Node, dtype: torch.dtype, device: torch.device) -> tuple[Node, Node] | None:
    """The key and value before their heads were repeated, if attention's fast kernels can take them so."""
    keys, values = _unrepeated(key), _unrepeated(value)
    # On a GPU only FlashAttention takes grouped heads.
    width = type_of(key).shape[-1]
    fast = device.type == "cpu" or (
        width == type_of(value).shape[-1] and _torch.has_flash_attention(device, dtype, width)
    )
    return (keys, values) if fast and keys and values and type_of(keys).shape[1] == type_of(values).shape[1] else None


def simplify_attention(graph: Graph, setting: Setting) -> list[Outcome]:
    patterns: dict[object, tuple[str | None, tuple[int, ...]]] = {}
    device, count, reason = setting.device, 0, "no attention has a boolean mask"
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        arguments: Any = node.args + (None, 0.0, False)[len(node.args) - 3 :]
        query, key, value, mask, dropout, causal = arguments
        if mask is None or causal or type_of(mask).dtype != torch.bool:
            continue
        size = type_of(query).shape[-2], type_of(key).shape[-2]
        if (mask, repr(size)) not in patterns:
            patterns[mask, repr(size)] = _studied(mask, size, setting.symbols)
        pattern, window = patterns[mask, repr(size)]
        if pattern is None:
            node.meta |= {"window": window} if window else {}
            reason = "the mask is more than causal, or depends on an input"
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
        if narrow := grouped_heads(key, value, type_of(query).dtype, device):
            key, value = narrow
            node.update_kwarg("enable_gqa", True)
        node.args = (query, key, value, None, dropout, pattern == _CAUSAL)
        count += 1
    return [Outcome("attention without a mask", bool(count), counted(count, "attention") if count else reason)]
