"""Ring attention: queries, keys and values all stay split along the sequence, and blocks of them take turns.

q [S(l)]   k, v [V]      ->   out [S(l)]     the plain sharding that it derives from, after an all-gather
q [S(l)]   k, v [S(l)]   ->   out [S(l)]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from autopar.ir.graph import TensorType
from autopar.ir.layout import Split
from autopar.ir.operators import READ_MASKS, AlgorithmUse, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Saved, Site, edges_of, with_placement
from autopar.rules.rule import KernelCall, call
from autopar.runtime.kernels.ring import Ring, ring_attention

_OPERATORS = 30  # of one step


def why_no_ring(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    mask: TensorType | None = None,
    dropout: float = 0.0,
    causal: bool = False,
) -> str:
    """What keeps an attention from it, if anything does."""
    if dropout:
        return "the attention has dropout"
    if mask and (mask.requires_grad or causal):
        return "the mask is learnt" if mask.requires_grad else "the attention has both a mask and is_causal"
    if (
        not query.ndim == key.ndim == value.ndim == 4
        or key.shape[:3] != value.shape[:3]
        or key.shape[0] != query.shape[0]
    ):
        return "its operands do not all have rows, heads, positions and features"
    if key.shape[2] == 1 or (causal and key.shape[2] != query.shape[2]):
        return "it has one key, or is causal with more keys than queries"
    return "" if query.shape[1] % key.shape[1] == 0 else "the heads of its queries broadcast"


def _is_causal(site: Site) -> bool:
    return any(site.signature.args[5:6])


class RingAttention(Algorithm):
    """Its axes are those that split the queries."""

    name = "ring attention"

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        axes = plain.axes("l")
        if axes and all(plain.operands[0][axis] == Split(2) for axis in axes):
            keys = [with_placement(layout, axes, Split(2)) for layout in plain.operands[1:3]]
            operands = plain.operands[0], *keys, *plain.operands[3:]
            yield plain._replace(operands=operands, algorithm=AlgorithmUse(self.name, axes))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """The busiest rank of a causal ring sends queries and takes results back, or else sends keys and values."""
        axes, hardware, trains = sharding.axes("l"), time_model.hardware, any(site.signature.flows)
        ranks, queries, keys = math.prod(site.mesh[axis] for axis in axes), sizes[0], sizes[1] + sizes[2]
        steps, sent = ranks - 1, keys * (1 + 2 * trains)
        if _is_causal(site):
            steps, sent = ranks // 2, max(sent, queries * (1 + 3 * trains))
        traffic = (
            steps
            * (1 + trains)
            * (time_model.collective(axes, sent / (1 + trains), "send") + time_model.collective(axes, 0, "send"))
        )
        merging = (1 + trains) * (6 * sizes[-1] / hardware.memory_bandwidth + _OPERATORS * hardware.op_seconds)
        return plain + traffic - min(traffic * hardware.overlap, plain) + (steps + 2) * merging

    def saved(self, plain: Saved) -> Saved:
        return Saved(frozenset(range(3)), frozenset([0]))

    def scratch(self, sizes: Sequence[int]) -> int:
        return 3 * sum(sizes[:3])

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        op, axes = site.signature, sharding.axes("l")
        queries, keys = (edges_of([kind.shape[2]], axes, site.mesh) for kind in op.operands[:2])
        ring = Ring(queries, keys, _is_causal(site), op.kwargs.get("scale"))
        return call(ring_attention, *[*operands, None][:4], ring, Hole(axes), Hole(READ_MASKS))


RING = RingAttention()
