"""`index_select` and `index_add` along a dimension that stays split, as the nodes of a graph network do.

x [R]     index [S]   ->   picked [S]      the plain sharding that it derives from, after an all-gather of x
x [S]     index [R]   ->   picked [S]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from autopar.ir.layout import REPLICATED, Split, is_legal
from autopar.ir.operators import AlgorithmUse, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site, edges_of, with_placement
from autopar.rules.rule import KernelCall, call
from autopar.runtime.kernels.needed_rows import add_rows, pick_rows

_OPERATORS = 40  # to work out which rows travel


class NeededRows(Algorithm):
    """The operators' first three arguments are the tensor, the dimension and the index, whose factor is `e`."""

    name, suits_any_strategy = "needed rows", True

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        op, axes = site.signature, plain.axes("e")
        rows, in_ranges = (
            Split(op.args[1] % op.operands[0].ndim),
            all(x[2:] == (1, 1) for x in plain.splits if x and x.factor == "e"),
        )
        if (
            axes
            and in_ranges
            and op.operands[0].shape[rows.dim] > 1
            and is_legal(x := with_placement(plain.operands[0], axes, rows), op.operands[0].shape)
        ):
            operands = x, with_placement(plain.operands[1], axes, REPLICATED), *plain.operands[2:]
            yield plain._replace(
                operands=operands,
                results=(with_placement(plain.results[0], axes, rows),),
                algorithm=AlgorithmUse(self.name, axes),
            )

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """What travels depends on the data. It is at most what an all-gather would send, and is taken to be a tenth.

        An index into nodes usually follows their order, as that of a batch of graphs does.
        """
        axes, hardware = sharding.axes("e"), time_model.hardware
        sent = min(sizes[0] * (math.prod(site.mesh[axis] for axis in axes) - 1), sizes[2]) / 10
        each_way = time_model.collective(axes, sent, "all_to_all") + 2 * sizes[0] / hardware.memory_bandwidth
        each_way -= time_model.wait / 2  # picking and adding follow one another, so the ranks wait once for both
        return plain + _OPERATORS * hardware.op_seconds + (1 + any(site.signature.flows)) * each_way

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[Any]) -> KernelCall:
        op, axes = site.signature, sharding.axes("e")
        (x, index, *source), dim = operands, op.args[1]
        edges = [edges_of([size], axes, site.mesh) for size in (op.operands[0].shape[dim], op.operands[1].numel)]
        if not source:
            return call(pick_rows, x, dim, index, edges, Hole(axes))
        return call(add_rows, x, dim, index, *source, op.kwargs.get("alpha", 1), edges, Hole(axes))


NEEDED_ROWS = NeededRows()
