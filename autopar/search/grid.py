"""SUMMA as an option: a product that splits its rows on one axis and its outputs on another, without gathering.

x [S(rows), V]      w [V,         S(outputs)]   ->   y [S(rows), S(outputs)]     the option that it derives from
x [S(rows), S(k)]   w [S(k),      S(outputs)]   ->   y [S(rows), S(outputs)]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from autopar.ir.layout import REPLICATED, Layout, Placement, Shape, Split, local_shape
from autopar.rules.rule import Factors
from autopar.search.propagate import FactorSplit, split_of
from autopar.search.shardings import Grid, OpSharding


class Product(NamedTuple):
    """Operand numbers and factor names of `x @ w + bias`."""

    x: int
    w: int
    bias: int | None
    inputs: str
    outputs: str
    inputs_dim: int  # of w


def as_product(factors: Factors) -> Product | None:
    if not factors.rule.summa:
        return None
    x, w = (number for number in range(len(factors.operands)) if number not in factors.addends)
    bias, last = next(iter(factors.addends), None), factors.operands[x][-1]
    matrix = factors.operands[w]
    if len(matrix) != 2 or not all(matrix) or last not in matrix:
        return None
    inputs_dim = matrix.index(last)
    outputs = matrix[1 - inputs_dim]
    if bias is not None and factors.operands[bias] != (outputs,):
        return None
    return Product(x, w, bias, last[0], outputs[0], inputs_dim)


def grid_options(
    found: Iterable[OpSharding], factors: Factors, splits: Iterable[FactorSplit], pairs: Sequence[tuple[int, int]]
) -> Iterator[OpSharding]:
    """The SUMMA forms of `found`, on each of these pairs of axes of equal size."""
    product = as_product(factors)
    if product is None:
        return
    inputs = [split for split in splits if split.factor == product.inputs]
    for sharding in found:
        names = [split.factor if split else None for split in sharding.splits]
        for rows, columns in pairs:
            if product.inputs in names or names[columns] != product.outputs or names[rows] in (None, product.outputs):
                continue
            yield from (on_grid(sharding, factors, Grid(rows, columns, split)) for split in inputs)


def on_grid(sharding: OpSharding, factors: Factors, grid: Grid) -> OpSharding:
    product, operands = as_product(factors), list(sharding.operands)
    assert product
    for number, axis in ((product.x, grid.columns), (product.w, grid.rows)):
        operands[number] = _with(operands[number], axis, split_of(factors.operands[number], factors, grid.inputs))
    return sharding._replace(operands=tuple(operands), grid=grid)


def _with(layout: Layout, axis: int, placement: Placement | None) -> Layout:
    return (*layout[:axis], placement or REPLICATED, *layout[axis + 1 :])


def block_widths(grid: Grid, factors: Factors, mesh: Shape) -> list[int]:
    """How many of the inputs each step multiplies."""
    layout, size = (Split(0, grid.inputs.outer, grid.inputs.inner),), (factors.sizes[grid.inputs.factor],)
    return [local_shape(layout, size, (mesh[grid.rows],), (at,))[0] for at in range(mesh[grid.rows])]
