"""Products that take in the collective beside them, and run both in chunks, so that they overlap.

x [S(rows)]   w [S(outputs)]   ->   y [S(outputs)]     an all-gather, and then a column-parallel linear
x [S(k)]      w [S(k)]         ->   y [S(rows)]        a row-parallel linear, and then a reduce-scatter
x [S(k)]      w [S(k)]         ->   y [R]              the same with an all-reduce
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from autopar.ir.layout import REPLICATED, Layout, Split, local_shape
from autopar.ir.operators import AlgorithmUse, FactorSplit, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site, num_passes, with_placement
from autopar.rules.rule import KernelCall, call, split_of
from autopar.rules.summa import as_product
from autopar.runtime.kernels.overlapped import NUM_CHUNKS, RowSplit, gathering_linear, reducing_linear

_OPERATORS = 8  # for each chunk and pass


class _Overlapped(Algorithm):
    """Its axis is the mesh's last one with several ranks, which is the one inside a host."""

    suits_any_strategy = needs_overlap = True

    def _axis(self, plain: OpSharding, site: Site, role: str) -> tuple[int, ...]:
        """That axis, if it splits the product's "inputs" or "outputs"."""
        axis, product = max(range(len(site.mesh)), key=lambda at: (site.mesh[at] > 1, at)), as_product(site.factors)
        is_plain = product and site.signature.operands[product.x].ndim > 1 and site.signature.results[0].is_floating
        return (axis,) if is_plain and (split := plain.splits[axis]) and split.factor == getattr(product, role) else ()

    def _row_splits(self, layout: Layout, site: Site) -> Iterator[tuple[FactorSplit, Split]]:
        """Of the dimensions before the features, as long as no other axis splits them."""
        taken = {placement.dim for placement in layout if isinstance(placement, Split)}
        for split in site.splits:
            rows = split_of(site.factors.results[0], site.factors, split)
            if rows and rows == Split(rows.dim) and rows.dim not in (*taken, len(site.factors.results[0]) - 1):
                yield split, rows

    def _seconds(
        self, plain: float, traffic: float, chunks: int, site: Site, sizes: Sequence[int], model: Any
    ) -> float:
        """Each chunk reads the weight again, and its result is copied into place. One chunk overlaps with nothing."""
        hardware, passes = model.hardware, 1 + any(site.signature.flows)
        copies = 2 * sizes[-1] + (chunks - 1) * (3 * passes - 2) * sizes[as_product(site.factors).w]
        overhead = copies / hardware.memory_bandwidth + passes * chunks * _OPERATORS * hardware.op_seconds
        return plain + overhead + traffic - min(traffic * hardware.overlap, plain * (1 - 1 / chunks))

    def _call(self, kernel: Any, sharding: OpSharding, site: Site, operands: Sequence[Any]) -> KernelCall:
        assert sharding.algorithm
        (axis,), product, rows = sharding.algorithm.axes, as_product(site.factors), None
        for split in sharding.algorithm.splits:
            size, ranks = site.factors.sizes[split.factor], site.mesh[axis]
            widths = [local_shape((Split(0),), (size,), (ranks,), (rank,))[0] for rank in range(ranks)]
            rows = RowSplit(site.factors.results[0].index((split.factor,)), widths)
        tensors = [None if number is None else operands[number] for number in product[:3]]
        return call(kernel, *tensors, product.inputs_dim == 0, rows, Hole((axis,)))


class OverlappedGather(_Overlapped):
    """Linears that read one input share the gather, once the scheduler has merged them."""

    name = "overlapped all-gather"

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        if axes := self._axis(plain, site, "outputs"):
            operands, x = [*plain.operands], as_product(site.factors).x
            for split, rows in self._row_splits(plain.operands[x], site):
                operands[x] = with_placement(plain.operands[x], axes, rows)
                yield plain._replace(operands=tuple(operands), algorithm=AlgorithmUse(self.name, axes, (split,)))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        assert sharding.algorithm
        axes, product, flows = sharding.algorithm.axes, as_product(site.factors), site.signature.flows
        ranks, trips = site.mesh[axes[0]], 1 + flows[product.x] + flows[product.w]
        traffic = trips * (ranks - 1) * time_model.collective(axes, sizes[product.x], "send") / site.num_sharing
        return self._seconds(plain, traffic, ranks, site, sizes, time_model)

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        return self._call(gathering_linear, sharding, site, operands)


class OverlappedScatter(_Overlapped):
    """Its backward gathers the result's gradient in chunks."""

    name = "overlapped reduce-scatter"

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        if axes := self._axis(plain, site, "inputs"):
            for split, rows in self._row_splits(plain.results[0], site):
                result = with_placement(plain.results[0], axes, rows)
                yield plain._replace(results=(result,), algorithm=AlgorithmUse(self.name, axes, (split,)))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        assert sharding.algorithm
        ranks = site.mesh[(axes := sharding.algorithm.axes)[0]]
        traffic = (1 + any(site.signature.flows)) * (ranks - 1) * time_model.collective(axes, sizes[-1], "send")
        whole = 4 * (ranks - 1) * sizes[-1] / time_model.hardware.memory_bandwidth  # the terms for the other ranks
        return self._seconds(plain + whole, traffic, ranks, site, sizes, time_model)

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        return self._call(reducing_linear, sharding, site, operands)


class OverlappedAllReduce(_Overlapped):
    """Its backward is the plain product's."""

    name = "overlapped all-reduce"

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        if axes := self._axis(plain, site, "inputs"):
            result = with_placement(plain.results[0], axes, REPLICATED)
            yield plain._replace(results=(result,), algorithm=AlgorithmUse(self.name, axes))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        assert sharding.algorithm
        ranks, forward = site.mesh[(axes := sharding.algorithm.axes)[0]], plain / num_passes(site.signature)
        traffic = NUM_CHUNKS * time_model.collective(axes, 2 * sizes[-1] * (1 - 1 / ranks) / NUM_CHUNKS, "all_reduce")
        return plain - forward + self._seconds(forward, traffic, NUM_CHUNKS, site, sizes, time_model)

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        return self._call(reducing_linear, sharding, site, operands)


OVERLAPPED = OverlappedGather(), OverlappedScatter(), OverlappedAllReduce()
