"""Finds the stretches of operators that can run on a few tokens at a time, such as an MLP with its norm.

A stretch keeps only its inputs for backward, where each tile is computed again. So its wide values never exist whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from autopar.ir.graph import is_lazy, is_opaque, operands, producer, result_types, symbolic_type, type_of
from autopar.ir.layout import Layout, Shape, local_shape
from autopar.ir.operators import OpSharding
from autopar.rules.rule import Factors, Term
from autopar.runtime.kernels.experts import experts
from autopar.runtime.kernels.float8 import float8_linear
from autopar.runtime.kernels.tiles import SHAPED
from autopar.search.propagate import Analysis, results

_FEWEST_TILES, _MOST_TILES = 4, 32
# Each tile reads the weights and adds to their gradients, which costs little beside products of twice as many rows.
_ROWS_PER_FEATURE, _LEAST_ROWS = 2, 128
Dims = tuple[int | None, ...]


class Stretch(NamedTuple):
    """Consecutive operators with no collective between them."""

    dims: Mapping[Node, Dims]  # for each operator, the tokens' dimension in each operand and result
    length: int  # of a tile, along that dimension
    num_tiles: int  # at the planned sizes

    @property
    def inputs(self) -> list[Node]:
        return [*dict.fromkeys(x for node in self.dims for x in operands(node) if producer(x)[0] not in self.dims)]


def _dim_of(factor: str, term: Term, factors: Factors) -> int | None:
    """Raises if the factor shares its dimension with another."""
    found = [dim for dim, names in enumerate(term) if factor in names]
    if found and any(factors.sizes[name] > 1 for name in term[found[0]] if name != factor):
        raise LookupError(factor)
    return next(iter(found), None)


class StretchFinder:
    """For one choice of layouts."""

    def __init__(
        self, analysis: Analysis, shardings: Mapping[str, OpSharding], hubs: Mapping[str, Layout], mesh: Shape
    ) -> None:
        self._analysis, self._shardings, self._hubs, self._mesh = analysis, shardings, hubs, mesh

    def within(self, nodes: Sequence[Node]) -> list[Stretch]:
        """Those among `nodes` that have a product, and tokens enough for several tiles."""
        return [stretch for run in self._runs(nodes) if (stretch := self._sized(run))]

    def _runs(self, nodes: Sequence[Node]) -> Iterator[dict[Node, Dims]]:
        run: dict[Node, Dims] = {}
        known: dict[Node, int] = {}  # the tokens' dimension of each value that the run reads or makes
        for node in nodes:
            if node in self._analysis.weights:  # it runs ahead of the stretch
                continue
            if run and not ((dims := self._dims(node, known)) and self._continues(run, node, dims)):
                yield run
                run, known = {}, {}
            if dims := self._dims(node, known):
                run[node] = dims
                values = zip([*operands(node), *results(node)], dims, strict=True)
                known |= {x: dim for x, dim in values if x is not None and dim is not None}
        yield run

    def _is_repeatable(self, node: Node) -> bool:
        """Whether it sends nothing, and the very same call serves for any number of tokens, as often as need be."""
        analysis, sharding = self._analysis, self._shardings[node.name]
        if not analysis.readings[node] or sharding.method or is_opaque(node) or is_lazy(node):
            return False
        factors = analysis.readings[node][sharding.reading]
        if "random" in node.meta or node in analysis.decisions or not factors.mixing.isdisjoint(sharding.factors):
            return False
        takes_any_size = node.target in (*SHAPED, experts, float8_linear) or factors.rule.kind == "norm"
        return bool(result_types(node)) and (factors.rule.local is None or takes_any_size)

    def _dims(self, node: Node, known: Mapping[Node, int]) -> Dims | None:
        if not self._is_repeatable(node):
            return None
        sharding, values = self._shardings[node.name], operands(node)
        factors = self._analysis.readings[node][sharding.reading]
        of_weights = (term for x, term in zip(values, factors.operands, strict=True) if x in self._analysis.weights)
        fixed = {*factors.whole, *factors.mixing, *factors.rule.ranged, *(f for x in of_weights for d in x for f in d)}
        names = [name for dim in factors.results[0] for name in dim if name not in fixed]
        for name in sorted(names, key=lambda each: -sharding.factor_size(factors.sizes, each, self._mesh)):
            try:
                dims = tuple(_dim_of(name, term, factors) for term in factors.operands + factors.results)
            except LookupError:
                continue
            is_as_known = all(known.get(x, dim) == dim for x, dim in zip(values, dims, strict=False))
            if is_as_known and None not in dims[len(values) :] and any(dim is not None for dim in dims[: len(values)]):
                return dims
        return None

    def _tokens(self, node: Node, dims: Dims) -> tuple[str, int]:
        """Their number in any call, and on a rank at the planned sizes."""
        dim, kind, layout = dims[len(operands(node))], result_types(node)[0], self._shardings[node.name].results[0]
        symbolic = symbolic_type(node)
        assert dim is not None
        size = (symbolic if hasattr(symbolic, "shape") else symbolic[0]).shape[dim]
        splits = [getattr(placement, "dim", None) == dim and placement[1:] for placement in layout]
        return repr((size, splits)), local_shape(layout, kind.shape, self._mesh)[dim]

    def _continues(self, run: Mapping[Node, Dims], node: Node, dims: Dims) -> bool:
        if self._tokens(node, dims) != self._tokens(*next(iter(run.items()))):
            return False
        for value, layout in zip(operands(node), self._shardings[node.name].operands, strict=True):
            maker, number = producer(value)
            if maker in run and {layout, self._hubs.get(value.name, layout)} != {
                self._shardings[maker.name].results[number]
            }:
                return False
        return True

    def _sized(self, run: dict[Node, Dims]) -> Stretch | None:
        for node in reversed([*run]):  # a view of a value that leaves anyway would be a second copy of it
            source = operands(node)[0]
            is_read_outside = source not in self._analysis.weights and not source.users.keys() <= run.keys()
            if self._analysis.kind(node) == "view" and is_read_outside and run.keys().isdisjoint(node.users):
                del run[node]
        products = [node for node in run if self._analysis.kind(node) == "matmul"]
        if not products or (len(run) < 2 and products[0].target is not experts):
            return None
        first, sharding = products[0], self._shardings[products[0].name]
        rows = math.prod(local_shape(sharding.results[0], result_types(first)[0].shape, self._mesh)[:-1])
        activations = (x for x, dim in zip(operands(first), run[first], strict=False) if dim is not None)
        width = max(type_of(x).shape[-1] for x in activations)
        size = self._tokens(first, run[first])[1]
        count = min(rows // max(_ROWS_PER_FEATURE * width, _LEAST_ROWS), _MOST_TILES, size)
        return Stretch(run, math.ceil(size / count), count) if count >= _FEWEST_TILES else None
