"""Proves that a dense value at each token depends only on that token's row, up to the token itself.

Two rows that are equal up to a position then have equal values there, though a causal convolution or a shift has mixed
their tokens. The proof goes backwards from the value, and follows where each operand has its rows and its positions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from autopar.ir.graph import has_one_result, operands, producer, symbolic_type, type_of
from autopar.ir.sizes import formulas_in
from autopar.ir.tokens import Grid, Source, Window
from autopar.passes.pack.liveness import Liveness
from autopar.passes.pack.recipes import is_repeatable
from autopar.passes.pack.tokens import TokenView
from autopar.rules.custom import USER_RULES
from autopar.search.propagate import Analysis

aten = torch.ops.aten


class Unproved(Exception):
    """The value may depend on another row, or on a later token."""


class _Claim(NamedTuple):
    """Entry `i` along `positions` depends on no token behind `i + ahead`. Without that dimension, on none at all."""

    value: Node
    rows: int
    positions: int | None
    ahead: int


class Causality:
    """For one grid."""

    def __init__(self, analysis: Analysis, liveness: Liveness, grid: Grid, is_linear: Callable[[Node], bool]) -> None:
        self._analysis, self._liveness, self._grid, self._is_linear = analysis, liveness, grid, is_linear
        self._proved: set[_Claim] = set()

    def prove(self, value: Node, view: TokenView) -> list[Source]:
        """Returns the inputs that it reads besides packed values, which earlier proofs have not. Raises Unproved."""
        if len(view.dims) != 2 or view.dims[0] < 0:
            raise Unproved
        positions = view.dims[1] if view.dims[1] >= 0 else None
        open_claims, sources = [_Claim(value, view.dims[0], positions, view.window.start)], []
        while open_claims:
            claim = open_claims.pop()
            if claim in self._proved or symbolic_type(claim.value).shape[claim.rows] == 1:  # one row serves all
                continue
            self._proved.add(claim)
            if self._liveness.levels.get(producer(claim.value)[0]):
                self._require_own_tokens(claim)
            elif source := self._as_source(claim):
                sources.append(source)
            else:
                open_claims += self._of_operands(claim)
        return sources

    def _require_own_tokens(self, claim: _Claim) -> None:
        view = self._liveness.tokens.views.get(claim.value)
        if not view or (view.grid, view.dims) != (self._grid, claim[1:3]) or view.window.start > claim.ahead:
            raise Unproved

    def _as_source(self, claim: _Claim) -> Source | None:
        """A value that follows from the inputs is compared in each batch."""
        grid, shape = self._grid, symbolic_type(claim.value).shape
        if claim.positions is None or claim.ahead < 0 or not is_repeatable(claim.value, self._analysis):
            return None
        dims = claim.rows, claim.positions
        has_tokens = (shape[dims[0]], shape[dims[1]]) == (grid.rows, grid.length)
        return Source(claim.value, grid, Window(0, grid.length), dims, True) if has_tokens else None

    def _of_operands(self, claim: _Claim) -> Iterator[_Claim]:
        node = producer(claim.value)[0]
        if not self._analysis.readings.get(node) or "random" in node.meta or "by_data" in node.meta:
            raise Unproved
        if not self._is_linear(node) or getattr(node.target, "function", node.target) in USER_RULES:
            raise Unproved
        values, shifts = operands(node), _shifts(node, claim.positions)
        rows = self._dims_in_operands(claim.value, claim.rows)
        positions = [claim.positions] * len(values) if shifts else self._dims_in_operands(claim.value, claim.positions)
        for at, value in enumerate(values):
            if (own_rows := rows[at]) is not None:
                yield _Claim(value, own_rows, positions[at], claim.ahead - (shifts[at] if shifts else 0))

    def _dims_in_operands(self, value: Node, dim: int | None) -> list[int | None]:
        """Where each operand has this dimension of `value`. The operator must treat its entries apart and alike."""
        node, number = producer(value)
        factors, shapes = self._analysis.readings[node][0], [symbolic_type(x).shape for x in operands(node)]
        if dim is None or (size := symbolic_type(value).shape[dim]) == 1:
            return [None] * len(shapes)
        names = {name for name in factors.results[number][dim] if factors.sizes[name] > 1}
        if len(names) != 1 or names & {*factors.whole, *factors.rule.ranged, *factors.mixing}:
            raise Unproved
        found = [next((at for at, each in enumerate(term) if names & {*each}), None) for term in factors.operands]
        if any(at is not None and shape[at] != size for at, shape in zip(found, shapes, strict=True)):
            raise Unproved
        if node.target is aten.reshape.default:  # its rule may hold only at the planned sizes
            before = symbolic_type(value).shape[:dim], shapes[0][: found[0]]
            if formulas_in(before[0]) != formulas_in(before[1]):
                raise Unproved
        return found


def _shifts(node: Node, dim: int | None) -> list[int] | None:
    """For an operator that works along `dim`: how far ahead of its own index an entry reads each operand at most."""
    args: Any = node.meta["symbolic"].args if "symbolic" in node.meta else node.args
    shifts: list[Any] = []
    if dim is None or not has_one_result(node):
        return None
    ndim = type_of(node).ndim
    if node.target is aten.slice.Tensor:
        _, along, start, _, step = args + (None, 0, None, None, 1)[len(args) :]
        is_from_the_front = isinstance(start or 0, int) and (start or 0) >= 0
        shifts = [start or 0] if along % ndim == dim and step == 1 and is_from_the_front else []
    elif node.target is aten.constant_pad_nd.default:
        before = [*args[1][::2], *[0] * ndim][ndim - 1 - dim]
        shifts = [-before] if isinstance(before, int) else []
    elif (
        node.target is aten.cat.default
        and (*args, 0)[1] % ndim == dim
        and all(type_of(x).ndim == ndim for x in args[0])
    ):
        lengths = [symbolic_type(x).shape[dim] for x in args[0]]
        shifts = [-sum(x for x in lengths[:at] if isinstance(x, int)) for at in range(len(lengths))]
    elif node.target is aten.convolution.default and (ndim, dim) == (3, 2):
        _, weight, _, (stride,), (padding,), (dilation,), is_transposed, *_ = args
        width = symbolic_type(weight).shape[2]
        if stride == 1 and not is_transposed and all(isinstance(x, int) for x in (width, padding, dilation)):
            shifts = [dilation * (width - 1) - padding] * len(operands(node))
    return shifts or None
