"""SUMMA: a product that splits its rows on one axis of a square grid and its outputs on the other, without gathering.

x [S(rows), V]      w [V,    S(outputs)]   ->   y [S(rows), S(outputs)]     the plain sharding that it derives from
x [S(rows), S(k)]   w [S(k), S(outputs)]   ->   y [S(rows), S(outputs)]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from autopar.ir.layout import REPLICATED, Split, local_shape
from autopar.ir.operators import AlgorithmUse, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site, num_passes
from autopar.rules.rule import Factors, KernelCall, call, split_of
from autopar.runtime.kernels.summa import summa


class _Product(NamedTuple):
    """Operand numbers and factor names of `x @ w + bias`."""

    x: int
    w: int
    bias: int | None
    inputs: str
    outputs: str
    inputs_dim: int  # of w


def as_product(factors: Factors) -> Any:
    x, w = (number for number in range(len(factors.operands)) if number not in factors.addends)
    bias, last, matrix = next(iter(factors.addends), None), factors.operands[x][-1], factors.operands[w]
    if len(matrix) != 2 or not all(matrix) or last not in matrix:
        return None
    inputs_dim = matrix.index(last)
    outputs = matrix[1 - inputs_dim]
    if bias is not None and factors.operands[bias] != (outputs,):
        return None
    return _Product(x, w, bias, last[0], outputs[0], inputs_dim)


class Summa(Algorithm):
    """Its axes are the grid's rows and its columns."""

    name = "SUMMA"

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        factors, names = site.factors, [split and split.factor for split in plain.splits]
        if not (product := as_product(factors)) or product.inputs in names:
            return
        for rows, columns in itertools.combinations(range(len(site.mesh)), 2):
            suits = names[columns] == product.outputs and names[rows] not in (None, product.outputs)
            for split in site.splits if suits and site.mesh[rows] == site.mesh[columns] else ():
                if split.factor == product.inputs:
                    operands = [list(layout) for layout in plain.operands]
                    for number, axis in ((product.x, columns), (product.w, rows)):
                        operands[number][axis] = split_of(factors.operands[number], factors, split) or REPLICATED
                    use = AlgorithmUse(self.name, (rows, columns), (split,))
                    yield plain._replace(operands=tuple(map(tuple, operands)), algorithm=use)

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """Each step broadcasts a block of both operands. All but the first step's traffic can hide behind products."""
        assert sharding.algorithm
        (rows, columns), product, hardware = sharding.algorithm.axes, as_product(site.factors), time_model.hardware
        steps, passes = site.mesh[rows], num_passes(site.signature)
        blocks = (columns, sizes[product.x]), (rows, sizes[product.w])
        step = sum(time_model.collective((axis,), size * (steps - 1) / steps) for axis, size in blocks)
        hidden = min(passes * (steps - 1) * step * hardware.overlap, plain)
        rereading = 2 * sizes[-1] / hardware.memory_bandwidth + 8 * hardware.op_seconds
        return plain + passes * steps * (step + rereading) - hidden

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[Any]) -> KernelCall:
        assert sharding.algorithm
        (rows, columns), (split,) = sharding.algorithm.axes, sharding.algorithm.splits
        product = as_product(site.factors)
        layout, size, steps = (Split(0, split.outer, split.inner),), site.factors.sizes[split.factor], site.mesh[rows]
        widths = [local_shape(layout, (size,), (steps,), (step,))[0] for step in range(steps)]
        tensors = [None if number is None else operands[number] for number in product[:3]]
        return call(summa, *tensors, product.inputs_dim, widths, Hole((rows,)), Hole((columns,)))


SUMMA = Summa()
