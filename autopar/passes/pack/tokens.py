"""Finds which dimensions of each value hold tokens, and which operators treat every token by itself.

An operator does so if its rule can split those dimensions with no offset, sum or exchange. So the choice of dimensions
need not be right about what a token is: a poor one only leaves more of the graph dense.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from networkx.utils import UnionFind
from torch.fx import Node

from autopar.ir.graph import has_one_result, operands, result_types, role_of, symbolic_type, type_of
from autopar.ir.sizes import as_planned
from autopar.ir.tokens import Grid, Size, Window
from autopar.passes.pack.attention import Attention
from autopar.rules.custom import USER_RULES
from autopar.rules.rule import Term
from autopar.search.propagate import Analysis, results

aten = torch.ops.aten
Dims = tuple[int, ...]


@dataclass(frozen=True)
class TokenView:
    """Where a value has its tokens: rows and positions in two dimensions, or row by row in one."""

    grid: Grid
    dims: Dims
    window: Window

    @property
    def is_flattened(self) -> bool:
        return len(self.dims) == 1 and 1 not in (self.grid.rows, self.grid.length)

    @property
    def is_whole(self) -> bool:
        return self.window == Window(0, self.grid.length)

    def at(self, dims: Dims) -> TokenView:
        return dataclasses.replace(self, dims=dims)

    def matches(self, other: TokenView) -> bool:
        sizes = [(each.grid.rows, each.grid.length) for each in (self, other)]
        return (self.dims, self.window, sizes[0]) == (other.dims, other.window, sizes[1])


@dataclass(frozen=True)
class Reading:
    """How a token-wise operator reads an operand that has tokens.

    A dimension below zero is one that the operand lacks and broadcasts along. A `linked` operand has the operator's
    own tokens, and so may come packed.
    """

    dims: Dims
    linked: bool


def _is_product(size: Any, factors: Sequence[Any]) -> bool:
    """Whether that holds at every shape."""
    difference = getattr(size, "expression", size) - math.prod(getattr(x, "expression", x) for x in factors)
    return (difference if isinstance(difference, int) else difference.expand()) == 0


def _dims_for(grid: Grid, rows: int, positions: int) -> Dims:
    """A dimension of one entry has no factor in a rule, so it is left out."""
    return tuple(dim for dim, size in ((rows, grid.rows), (positions, grid.length)) if size != 1)


class Tokens:
    """`views` has the values with tokens, and `readings` the token-wise operators, with an entry for each operand."""

    def __init__(self, analysis: Analysis, attentions: dict[Node, Attention], may_drop: Callable[[Node], bool]) -> None:
        """`may_drop` says whether an operator gives no gradient to a token that has got none."""
        self._may_drop = may_drop
        self._analysis, self._same = analysis, UnionFind()
        self.views: dict[Node, TokenView] = {}
        self.own_views: dict[Node, TokenView] = {}  # of the token-wise operators' first results
        self.result_dims: dict[Node, list[Dims]] = {}  # of all their results, also those that nothing reads
        self.readings: dict[Node, list[Reading | None]] = {}
        self.windows: set[Node] = set()  # the slices of each row's positions, which leave packed tokens as they are
        self.attentions: dict[Node, Attention] = {}  # those whose operands have their tokens in the right places
        shapes = [symbolic_type(x).shape[:2] for x in analysis.placeholders if role_of(x) == "input"]
        shapes += [symbolic_type(each.query).shape[0:3:2] for each in attentions.values()]
        self._shapes = [
            shape for shape in dict.fromkeys(shapes) if len(shape) == 2 and math.prod(as_planned(shape)) > 1
        ]
        self._num_grids = 0
        for node in analysis.operators:
            if node not in analysis.weights and result_types(node):
                if node in attentions and self._suits(attentions[node]):
                    self.attentions[node], self.views[node] = attentions[node], self.views[attentions[node].query]
                else:
                    self._follow(node)
        for views in (self.views, self.own_views):
            views.update({x: dataclasses.replace(view, grid=self._same[view.grid]) for x, view in views.items()})

    def _suits(self, attention: Attention) -> bool:
        places = (attention.query, 2), (attention.key, 2 + attention.flipped), (attention.value, 2)
        views = [self.views.get(x) for x, _ in places]
        for view, (_, positions) in zip(views, places, strict=True):
            if not view or not view.is_whole or view.dims != _dims_for(view.grid, 0, positions):
                return False
        self._same.union(*(self.views[x].grid for x in (attention.key, attention.value)))
        return True

    def _guesses(self, shape: Sequence[Size]) -> Iterator[TokenView]:
        """For a value that inherits no view: those on a new grid with the shape of an input's."""
        for rows, length in self._shapes:
            self._num_grids += 1
            grid, whole = Grid(self._num_grids, rows, length), Window(0, length)
            for positions in (1, 2):
                if tuple(shape[0 : positions + 1 : positions]) == (rows, length):
                    yield TokenView(grid, _dims_for(grid, 0, positions), whole)
            if shape and _is_product(shape[0], (rows, length)):
                yield TokenView(grid, (0,), whole)

    def _follow(self, node: Node) -> None:
        values, made = operands(node), symbolic_type(node)
        kinds = [made] if has_one_result(node) else made
        if (found := self._rearranged(node)) and node.target is aten.slice.Tensor:
            self.windows.add(node)
        for at, value in enumerate(values):
            if not found and value in self.views:
                found = self._by_rule(node, at, self.views[value])
        for view in () if found else self._guesses(kinds[0].shape):
            if found := self._by_rule(node, len(values), view):
                break
        views: Sequence[TokenView | None] = [next(self._guesses(kind.shape), None) for kind in kinds]
        if found:
            self.readings[node], views = found
            self.own_views[node] = own = found[1][0]
            self.result_dims[node] = [view.dims for view in found[1]]
            pairs = zip(values, found[0], strict=True)
            self._same.union(own.grid, *(self.views[x].grid for x, reading in pairs if reading and reading.linked))
        self.views.update({value: view for value, view in zip(results(node), views, strict=True) if value and view})

    def _rearranged(self, node: Node) -> tuple[list[Reading | None], list[TokenView]] | None:
        """A reshape that keeps the tokens apart from all else, or a slice of each row's positions."""
        view = self.views.get(operands(node)[0]) if node.target in (aten.reshape.default, aten.slice.Tensor) else None
        new = view and (_reshaped(node, view) if node.target is aten.reshape.default else _sliced(node, view))
        return ([Reading(view.dims, True)], [new]) if view and new else None

    def _by_rule(self, node: Node, known: int, view: TokenView) -> tuple[list[Reading | None], list[TokenView]] | None:
        """`view` is that of the tensor number `known`, counting the operands and then the results."""
        if not self._analysis.readings[node] or "by_data" in node.meta or node.target is aten.reshape.default:
            return None
        factors, values = self._analysis.readings[node][0], operands(node)
        rule, terms = factors.rule, factors.operands + factors.results
        if any(len(terms[known][dim]) != 1 for dim in view.dims):
            return None
        names = [terms[known][dim][0] for dim in view.dims]
        builds_its_call = rule.local and getattr(node.target, "function", node.target) in USER_RULES
        if builds_its_call or not {*factors.whole, *rule.ranged, *factors.mixing}.isdisjoint(names):
            return None
        places = [_places(term, names) for term in terms]
        if any(each is None for each in places) or any(None in each for each in places[len(values) :]):
            return None
        readings: list[Reading | None] = []
        for value, dims in zip(values, places, strict=False):
            if all(dim is None for dim in dims):
                if rule.kind == "matmul" and value in self.views:  # attention of one row, which needs a whole mask
                    return None
                readings.append(None)
            elif None not in dims:
                readings.append(Reading(dims, value in self.views and self.views[value].matches(view.at(dims))))
            elif aligned := _broadcast(node, value, dims, places[len(values)], rule.text):
                readings.append(Reading(aligned, False))
            else:
                return None
        return (readings, [view.at(dims) for dims in places[len(values) :]]) if self._may_drop(node) else None


def _places(term: Term, names: Sequence[str]) -> Any:
    """Each factor's dimension, or None where the term lacks it. None in all if one shares a dimension."""
    if any(len(dim) > 1 and not set(dim).isdisjoint(names) for dim in term):
        return None
    return tuple(term.index((name,)) if (name,) in term else None for name in names)


def _broadcast(node: Node, value: Node, dims: Sequence[int | None], of_result: Dims, rule: str) -> Dims | None:
    """The token dimensions of an operand that has the rows or the positions, and broadcasts along the other."""
    shape = type_of(value).shape
    aligned = tuple(dim - result_types(node)[0].ndim + len(shape) for dim in of_result)
    agree = all(
        at == dim if dim is not None else at < 0 or shape[at] == 1 for at, dim in zip(aligned, dims, strict=True)
    )
    return aligned if agree and all(term.strip().startswith("...") for term in rule.split(",")) else None


def _reshaped(node: Node, view: TokenView) -> TokenView | None:
    old, new = symbolic_type(operands(node)[0]).shape, symbolic_type(node).shape
    planned, grid = type_of(node).shape, view.grid
    sizes = [size for size, whole in ((grid.rows, grid.rows), (view.window.length, grid.length)) if whole != 1]
    # How many entries lie before the rows, and before the positions.
    before = [math.prod(as_planned(old[:dim])) for dim in view.dims]
    before += [before[0] * as_planned(grid.rows)] if view.is_flattened else []

    def find(count: int, factors: Sequence[Size]) -> int | None:
        dims = (dim for dim in range(len(new)) if math.prod(planned[:dim]) == count and planned[dim] > 1)
        return dim if (dim := next(dims, None)) is not None and _is_product(new[dim], factors) else None

    dims: Any = tuple(find(count, [size]) for count, size in zip(before, sizes, strict=True))
    if None in dims and len(sizes) == 2 and before[1] == before[0] * as_planned(grid.rows):
        dims = (find(before[0], sizes),)
    others = [
        size for shape, own in ((old, view.dims), (new, dims)) for dim, size in enumerate(shape) if dim not in own
    ]
    return view.at(dims) if None not in dims and all(isinstance(size, int) for size in others) else None


def _sliced(node: Node, view: TokenView) -> TokenView | None:
    given: Any = node.meta["symbolic"].args if "symbolic" in node.meta else node.args
    _, dim, start, _, step = given + (None, 0, None, None, 1)[len(given) :]
    dim, start = dim % type_of(node).ndim, start or 0
    if view.is_flattened or view.grid.length == 1 or dim != view.dims[-1] or step != 1 or type_of(node).shape[dim] < 2:
        return None
    if isinstance(start, int) and start < 0 and isinstance(view.window.length, int):
        start = max(start + view.window.length, 0)
    if not isinstance(start, int) or start < 0:
        return None
    return dataclasses.replace(view, window=Window(view.window.start + start, symbolic_type(node).shape[dim]))
