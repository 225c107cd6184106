"""What the search starts from."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from autopar.capture.program import Program
from autopar.cost.saved import SavedTensors
from autopar.ir.graph import ancestors, needs_gradient, operands
from autopar.ir.nodes import Outcome
from autopar.search.exits import Exit
from autopar.search.propagate import Analysis


@dataclass(frozen=True)
class Captured:
    """A simplified graph, with all that is known of it before a mesh is chosen."""

    program: Program
    analysis: Analysis
    exits: list[Exit]
    saved_tensors: SavedTensors
    needs_this_mesh: bool  # an input is sharded over it already
    outcomes: Sequence[Outcome] = ()  # of simplifying it

    @functools.cached_property
    def side_branches(self) -> dict[Node, tuple[int, ...]]:
        """The results that an operator leads to, if it gets no gradient from the loss, or else from the first one."""
        results, loss = operands(self.program.graph.output_node())[: self.program.num_results], self.program.loss
        main = ancestors([*filter(needs_gradient, results)][:1] if loss is None else [results[loss]], needs_gradient)
        branches: dict[Node, tuple[int, ...]] = collections.defaultdict(tuple)
        for number, result in enumerate(results):
            for node in ancestors([result], lambda x: needs_gradient(x) and x not in main):
                branches[node] += (number,)
        return dict(branches)
