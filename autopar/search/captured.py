"""What the search starts from."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor
from torch.fx import Node

from autopar.capture.program import Program
from autopar.cost.saved import SavedTensors
from autopar.ir.graph import ancestors, needs_gradient, outputs_of
from autopar.ir.layout import Shape
from autopar.ir.nodes import Outcome
from autopar.ir.operators import OpSharding
from autopar.ir.sizes import Sizes
from autopar.runtime.local.balancer import Balancer
from autopar.runtime.packing.arrangement import Arrangement, Shares
from autopar.runtime.packing.microbatches import Packed
from autopar.runtime.packing.survey import Survey, SurveyRanks
from autopar.search.blocks import Block, find_blocks
from autopar.search.exits import Exit
from autopar.search.kernels import FusedKernels
from autopar.search.propagate import Analysis
from autopar.search.stages import Crossings, Stages


class Decided(Protocol):
    """What a Solution says of the graph that it is for."""

    @property
    def packed(self) -> bool: ...
    @property
    def stages(self) -> Stages | None: ...
    @property
    def mesh(self) -> Shape: ...
    @property
    def shardings(self) -> Mapping[str, OpSharding]: ...


class PackedGraphs(Protocol):
    """Makes the graph that computes only the live tokens, for any counts of them. See `planner/packing.py`."""

    is_required: bool

    @property
    def variant(self) -> tuple[int, ...]: ...
    @property
    def pays(self) -> bool: ...
    @property
    def is_typical(self) -> bool: ...
    @property
    def why_not_in_stages(self) -> str: ...
    def has_come_to_pay(self, sources: Sequence[Tensor], sizes: Sizes | None) -> bool: ...
    def shares(self, solution: Decided | None) -> Shares: ...
    def has_too_few_sequences(self, solution: Decided) -> bool: ...
    def captured(self, solution: Decided | None = None, fullest: bool = False) -> Captured: ...
    def outcomes(self, solution: Decided) -> list[Outcome]: ...
    def left_out(self, survey: Survey) -> dict[int, np.ndarray]: ...
    def fullest_sizes(self, sizes: Sizes, shares: Shares) -> Sizes: ...
    def begin(
        self,
        sources: Sequence[Tensor],
        sizes: Sizes | None,
        balancer: Balancer | None,
        shares: Shares,
        ranks: SurveyRanks,
    ) -> list[Packed]: ...


@dataclass(frozen=True)
class Captured:
    """A simplified graph, with all that is known of it before a mesh is chosen."""

    program: Program
    analysis: Analysis
    exits: list[Exit]
    saved_tensors: SavedTensors
    needs_this_mesh: bool  # an input is sharded over it already
    outcomes: Sequence[Outcome] = ()  # of simplifying it
    rounds_differently: bool = False  # replicas may get other bits, as on GPUs or from an operator of the user's
    packer: PackedGraphs | None = None
    # A packed graph has these: the tokens' places at its sizes, the share of filler that so many bins add, and
    # itself at the sizes that a solution's memory is measured at.
    arrangement: Arrangement | None = None
    fullest: Callable[[Decided], Captured] | None = None
    filler_share: Callable[[int], float] = lambda num_bins: 0

    def solved_by(self, solution: Decided) -> Captured:
        """This graph or its packed form, whichever a Solution is for."""
        return self.packer.captured(solution) if solution.packed and self.packer else self

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.analysis, self.saved_tensors)

    @functools.cached_property
    def fused_kernels(self) -> FusedKernels:
        return FusedKernels(self.analysis)

    @functools.cached_property
    def crossings(self) -> Crossings:
        return Crossings(self.analysis.operators, self.analysis.fold)

    @functools.cached_property
    def side_branches(self) -> dict[Node, tuple[int, ...]]:
        """The results that an operator leads to, if it gets no gradient from the loss, or else from the first one."""
        results, loss = outputs_of(self.program.graph)[: self.program.num_results], self.program.loss
        main = ancestors([*filter(needs_gradient, results)][:1] if loss is None else [results[loss]], needs_gradient)
        branches: dict[Node, tuple[int, ...]] = collections.defaultdict(tuple)
        for number, result in enumerate(results):
            for node in ancestors([result], lambda x: needs_gradient(x) and x not in main):
                branches[node] += (number,)
        return dict(branches)
