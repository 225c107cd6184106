"""Attention within a sliding window: each chunk of queries meets only the chunks of keys that its mask can show it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from autopar.ir.operators import AlgorithmUse, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site
from autopar.rules.rule import KernelCall, call
from autopar.runtime.kernels.banded import banded_attention, chunks_around

_OPERATORS = 6  # for one chunk


class BandedAttention(Algorithm):
    """It sends nothing, and needs a rank to hold whole sequences."""

    name, suits_any_strategy = "banded attention", True

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        last = tuple(size - 1 for size in site.mesh)
        is_busy = all(plain.factor_size(site.factors.sizes, f, site.mesh, last) for f in plain.factors)
        if site.window and is_busy and not plain.axes("l"):
            yield plain._replace(algorithm=AlgorithmUse(self.name, (), window=site.window))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        assert site.window
        (size, before, after), hardware = chunks_around(site.window), time_model.hardware
        count, met = math.ceil(site.signature.operands[0].shape[-2] / size), before + 1 + after
        copies = 2 * (met * (sizes[1] + sizes[2]) + sizes[-1]) / hardware.memory_bandwidth
        overhead = (1 + any(site.signature.flows)) * (copies + count * _OPERATORS * hardware.op_seconds)
        return plain * min(met / count, 1) + overhead

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        assert sharding.algorithm
        args, kwargs = site.signature.arguments(operands)
        return call(banded_attention, *sharding.algorithm.window, *args, **kwargs)


BANDED = BandedAttention()
