"""Halo exchange: a convolution, pooling or upsampling whose input and result are both split in space.

x [S(y)]   ->   exchange the faces of the cuts with the neighbours   ->   result [S(y)]
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from autopar.ir.operators import AlgorithmUse, Hole, OpSharding, Signature
from autopar.rules.algorithm import Algorithm, Prices, Site, edges_of
from autopar.rules.rule import KernelCall
from autopar.runtime.kernels.halo import HaloSplit, Slab

# From an operator, one of its spatial dimensions (counted from the end) and a range of its result there: the input.
Reach = Callable[[Signature, int, int, int], Slab]


class Halo(Algorithm):
    """`make_call` gets the sharding, the site, the operands and the cuts, and gives a rank's call."""

    name, suits_any_strategy = "halo exchange", True

    def __init__(self, reach: Reach, make_call: Callable[..., KernelCall]) -> None:
        self._reach, self._make_call = reach, make_call

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        if axes := tuple(sorted(axis for factor in site.factors.windows for axis in plain.axes(factor))):
            yield plain._replace(algorithm=AlgorithmUse(self.name, axes))

    def _cuts(self, sharding: OpSharding, site: Site) -> list[tuple[tuple[int, ...], HaloSplit]]:
        op, found = site.signature, []
        for dim, term in enumerate(site.factors.results[0], -op.results[0].ndim):
            if term and term[0] in site.factors.windows and (axes := sharding.axes(term[0])):
                held, made = (edges_of([kind.shape[dim]], axes, site.mesh) for kind in (op.operands[0], op.results[0]))
                slabs = [self._reach(op, dim, a, b) if a < b else Slab() for a, b in itertools.pairwise(made)]
                found.append((axes, HaloSplit(dim, held, slabs)))
        return found

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """Each cut costs a copy of the input, and the faces that the busiest rank receives."""
        hardware, extra = time_model.hardware, 0.0
        for axes, cut in self._cuts(sharding, site):
            faces = max(sum(map(len, cut.parts(rank))) - len(cut.parts(rank)[rank]) for rank in range(len(cut.slabs)))
            if faces:
                extra += time_model.collective(axes, sizes[0] * faces / cut.edges[1], "send")
            if not all(map(cut.is_own, range(len(cut.slabs)))):
                extra += 2 * sizes[0] / hardware.memory_bandwidth + 10 * hardware.op_seconds
        return plain + (1 + site.signature.flows[0]) * extra

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        cuts = [(cut, Hole(axes)) for axes, cut in self._cuts(sharding, site)]
        return self._make_call(sharding, site, operands, cuts)
