"""Reads a stack of weights as a sum of products, so that a low-rank update need never be formed.

w = baddbmm(frozen, left, right, alpha=s)
y = grouped_mm(x, w)                        ->   y = grouped_mm(x, frozen) + s * grouped_mm(grouped_mm(x, left), right)
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autopar.ir.graph import operands, type_of
from autopar.passes.simplify.rows import emit_beside

aten = torch.ops.aten


class Factor(NamedTuple):
    """A table with a matrix for each expert."""

    table: Node
    flipped: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one matrix, as it is multiplied."""
        return type_of(self.table).shape[1:][:: -1 if self.flipped else 1]


class Term(NamedTuple):
    factors: tuple[Factor, ...]
    scale: float = 1

    @property
    def size(self) -> int:
        return sum(x.shape[0] * x.shape[1] for x in self.factors)

    def transposed(self) -> Term:
        return Term(tuple(x._replace(flipped=not x.flipped) for x in reversed(self.factors)), self.scale)


def _is_transpose(node: Node) -> bool:
    dims: Any = node.args[1:]
    if node.target is aten.permute.default:
        return [dim % 3 for dim in dims[0]] == [0, 2, 1]
    return node.target is aten.transpose.int and {dim % 3 for dim in dims} == {1, 2}


def _factor(node: Node) -> Factor:
    if _is_transpose(node):
        table, flipped = _factor(operands(node)[0])
        return Factor(table, not flipped)
    return Factor(node)


def _cast(factor: Factor, like: Node) -> Factor:
    kind = type_of(factor.table)._replace(dtype=type_of(like).dtype)
    with like.graph.inserting_before(like):
        return factor._replace(table=emit_beside(like, like.target, kind, factor.table, dtype=kind.dtype))


def _scaled(terms: list[Term], scale: Any) -> list[Term]:
    return [term._replace(scale=term.scale * scale) for term in terms]


def _parts(node: Node) -> list[Term] | None:
    """One step back from `node`, if that is linear in stacks of as many matrices."""
    sources, target = operands(node), node.target
    numbers = [x for x in (*node.args, *node.kwargs.values()) if not isinstance(x, Node)]
    if not all(type_of(x).ndim == 3 and type_of(x).shape[0] == type_of(node).shape[0] for x in sources):
        return None
    if _is_transpose(node):
        return [term.transposed() for term in _terms(sources[0])]
    if target is aten._to_copy.default and node.kwargs.keys() == {"dtype"}:
        terms = _terms(sources[0])
        return [Term(tuple(_cast(x, node) for x in term.factors), term.scale) for term in terms] if terms[1:] else None
    if not all(type(x) in (int, float) for x in numbers) or len({type_of(x).dtype for x in (node, *sources)}) > 1:
        return None
    if target in (aten.bmm.default, aten.matmul.default, aten.baddbmm.default):
        product = Term(tuple(map(_factor, sources[-2:])), node.kwargs.get("alpha", 1))  # type: ignore[arg-type]
        if any(type_of(x).shape != type_of(node).shape for x in sources[:-2]):
            return None
        return [*(term for x in sources[:-2] for term in _scaled(_terms(x), node.kwargs.get("beta", 1))), product]
    if any(type_of(x).shape != type_of(node).shape for x in sources):
        return None
    if target is aten.add.Tensor and len(sources) == 2:
        return [*_terms(sources[0]), *_scaled(_terms(sources[1]), node.kwargs.get("alpha", 1))]
    if target in (aten.mul.Tensor, aten.mul.Scalar) and len(sources) == 1:
        return _scaled(_terms(sources[0]), numbers[0])
    return _terms(sources[0]) if target in (aten.clone.default, aten.reshape.default) else None


def _terms(node: Node) -> list[Term]:
    parts = _parts(node) if node.op == "call_function" else None
    return parts if parts and any(len(term.factors) > 1 for term in parts) else [Term((_factor(node),))]


def terms_of(weights: Node) -> list[Term]:
    """Just the weights themselves, unless their updates' factors are smaller than they are."""
    whole, terms = Term((_factor(weights),)), _terms(weights)
    return terms if sum(term.size for term in terms) < 2 * whole.size else [whole]
