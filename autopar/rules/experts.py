"""Mixtures of experts, and expert parallelism.

tokens [S(t)]   experts [V]      ->   results [S(t)]     the plain sharding that it derives from: routing stays local
tokens [S(t)]   experts [S(g)]   ->   results [S(t)]     tokens go to their experts by all-to-all, and come back
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from autopar.ir.graph import TensorType
from autopar.ir.layout import Split
from autopar.ir.operators import AlgorithmUse, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site, edges_of, with_placement
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, line
from autopar.runtime.kernels import experts, grouped
from autopar.runtime.kernels.dispatch import dispatched_experts

_OPERATORS = 15  # for each pass: to sort rows and put them back, or for one round of a dispatch


@register(grouped.grouped_mm)
def grouped_mm(x: TensorType, weights: TensorType, ends: TensorType) -> Rule:
    def local(place: Place, x: Hole, weights: Hole, ends: Hole) -> KernelCall | None:
        if place.is_split("g"):
            return call(grouped.own_experts, x, weights, ends, place.offset("m"), place.offset("g"))
        return call(grouped.grouped_mm, x, weights, ends, place.offset("m")) if place.is_split("m") else None

    flops = 2.0 * x.numel * weights.shape[2]
    return Rule("m k, g k n, _ -> m n", kind="matmul", flops=flops, local=local, ranged=("m", "g"))


def _tables(site: Site) -> range:
    """The operands that have an entry for each expert."""
    _, rows, tables, *_ = site.signature.args
    return range(1 + len(rows), 1 + len(rows) + len(tables))


class AllToAll(Algorithm):
    """Its axes are some of those that split the tokens. They split the experts too."""

    name, num_rounds = "expert all-to-all", 1

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        splitting = () if plain.axes("g") or site.factors.sizes["g"] == 1 else plain.axes("t")
        for axes in (each for count in range(len(splitting)) for each in itertools.combinations(splitting, count + 1)):
            if site.factors.sizes["g"] > (self.num_rounds - 1) * math.prod(site.mesh[axis] for axis in axes):
                operands = [*plain.operands]
                for number in _tables(site):
                    operands[number] = with_placement(operands[number], axes, Split(0))
                yield plain._replace(operands=tuple(operands), algorithm=AlgorithmUse(self.name, axes))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """Tokens are taken to spread evenly over the experts, so the rank with the most experts has the most to do."""
        assert sharding.algorithm
        op, axes, hardware, rounds = site.signature, sharding.algorithm.axes, time_model.hardware, self.num_rounds
        count, ranks = site.factors.sizes["g"], math.prod(site.mesh[axis] for axis in axes)
        load = edges_of([count], axes, site.mesh)[1] * ranks / count
        slots = op.operands[0].shape[1]
        going = [sizes[n] * slots / op.operands[n].shape[1] for n in range(1, _tables(site).start)]
        going.append(sizes[-1] * slots / math.prod(op.results[0].shape[1:-1]))
        passes = 1 + any(op.flows)
        trips = (time_model.collective(axes, load * x * (1 - 1 / ranks) / rounds, "all_to_all") for x in going)
        traffic = passes * rounds * sum(trips)
        # Rows are sorted again where they arrive. In rounds they are also joined, as are the experts' gradients.
        copies = 2 * (passes * load + (rounds > 1)) * sum(going)
        copies += (rounds > 1) * 2 * sum(sizes[number] for number in _tables(site) if op.flows[number])
        # Each trip hides but for one round, and the last one wholly, behind the experts' gradients.
        last_trip = any(op.flows[number] for number in _tables(site)) / 2 / passes / rounds
        hidden = min(traffic * hardware.overlap, load * plain) * (1 - 1 / rounds + last_trip)
        overhead = time_model.collective(axes, 0, "all_to_all") + passes * rounds * _OPERATORS * hardware.op_seconds
        return load * plain + traffic - hidden + copies / hardware.memory_bandwidth + overhead

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        assert sharding.algorithm
        axes, (arguments, _) = sharding.algorithm.axes, site.signature.arguments(operands)
        edges = edges_of([site.factors.sizes["g"]], axes, site.mesh)
        return call(dispatched_experts, *arguments, edges, self.num_rounds, Hole(axes))


class OverlappedAllToAll(AllToAll):
    """Each rank's experts take turns in rounds. One round's tokens travel while another's are computed."""

    name, num_rounds = "overlapped expert all-to-all", 2


ALL_TO_ALL = AllToAll(), OverlappedAllToAll()


@register(experts.experts)
def mixture(
    choices: TensorType,
    rows: Sequence[TensorType],
    tables: Sequence[TensorType],
    shared: Sequence[TensorType],
    gates: TensorType | None,
    network: experts.Network,
) -> Rule:
    """Splitting the experts `g` without their tokens, or each one's hidden features `n`, leaves a sum."""
    terms = [["g", *"_" * (x.ndim - 1)] for x in tables]
    for number, (term, split) in enumerate(zip(terms, network.hidden, strict=False)):
        if split:
            term[split.dim] = f"(!outer{number}={split.outer} n !inner{number}={split.inner})"

    def local(place: Place, *operands: object) -> KernelCall | None:
        if not place.is_split("g"):
            return None
        lists = iter(operands[1:])
        arguments = [[next(lists) for _ in each] for each in (rows, tables, shared)]
        return call(
            experts.experts, operands[0], *arguments, next(lists, None), network, place.offset("g"), tables[0].shape[0]
        )

    by_token = [["t", *"_" * (x.ndim - 1)] for x in (choices, *rows)]
    return Rule(
        line([*by_token, *terms, *(["_"] * x.ndim for x in shared), ["t", "_"]], [["t", *"_" * (2 - network.sums)]]),
        kind="matmul",
        flops=choices.numel * network.flops,
        inner_bytes=choices.numel * network.moved_bytes + 2 * choices.shape[1] * rows[0].nbytes / rows[0].shape[1],
        inner_operators=_OPERATORS,
        local=local,
        ranged=("g",),
        algorithms=ALL_TO_ALL,
    )
