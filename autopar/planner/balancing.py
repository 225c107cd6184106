"""Whether a rank's packed graph lets other ranks compute its sequences, and what it offers them for each batch."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from autopar.ir.sizes import Sizes, as_planned
from autopar.ir.tokens import Packing, Selection
from autopar.passes.pack.balancing import BalancePremises, Unbalanceable
from autopar.passes.pack.liveness import Liveness
from autopar.runtime.local.balancer import Balancer
from autopar.runtime.packing.arrangement import Arrangement
from autopar.runtime.packing.balance import Load
from autopar.search.memory.fit import is_roomy
from autopar.search.propagate import Analysis

BALANCING = "balance tokens between the ranks' own batches"
_GROWTHS = 64, 16, 4, 2  # of the planned batch, for which memory may have room by a wide margin


def balanced(packing: Packing) -> Packing:
    """Raises Unbalanceable."""
    attended = [selection for selection in packing.selections if selection.attended]
    if len(attended) != 1 or not packing.masks:
        raise Unbalanceable("its attention does not run on one batch of sequences")
    return dataclasses.replace(packing, balanced=attended[0])


class Offers:
    """For one packed graph."""

    def __init__(
        self, dense: Analysis, liveness: Liveness, balanced: Selection, premises: BalancePremises, limit: int
    ) -> None:
        self._premises, self._balanced = premises, balanced
        flops: dict[Selection, float] = collections.defaultdict(float)  # for each token
        for node in liveness.layers:
            if (level := liveness.levels[node]) and node not in liveness.masks:
                flops[level] += dense.readings[node][0].flops / _planned_tokens(level)
        moving = flops.pop(balanced, 0) or 1
        self._staying = {selection: each / moving for selection, each in flops.items()}
        growth = next((each for each in _GROWTHS if is_roomy(dense, limit // each)), 1)
        self._room = growth * _planned_tokens(balanced)

    def make(
        self, balancer: Balancer, arrangements: Sequence[Arrangement], sources: Sequence[Tensor], sizes: Sizes
    ) -> None:
        """The memory limit has been checked for this batch with no dead token."""
        self._room = max(self._room, math.prod(arrangements[0].survey.shape(self._balanced.grid)))
        loads = []
        for each in arrangements:
            if (trees := each.movable_trees()) is None:
                return
            staying = sum(share * each.num_distinct(selection) for selection, share in self._staying.items())
            loads.append(Load(trees, staying, self._room // len(arrangements)))
        graph = self._premises.digest, *sizes.fill(self._premises.formulas)
        balancer.balance(graph, loads, arrangements, [sources[at] for at in self._premises.sources])


def _planned_tokens(selection: Selection) -> int:
    return math.prod(as_planned((selection.grid.rows, selection.grid.length)))
