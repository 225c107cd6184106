"""What the search starts from."""

from dataclasses import dataclass

from torch.fx import Node

from autopar.capture.program import Program
from autopar.cost.saved import SavedTensors
from autopar.search.exits import Exit
from autopar.search.propagate import Analysis


@dataclass(frozen=True)
class Captured:
    """A simplified graph, with all that is known of it before a mesh is chosen."""

    program: Program
    analysis: Analysis
    exits: list[Exit]
    saved_tensors: SavedTensors
    needs_this_mesh: bool  # an input lies on it already

    @property
    def parameters(self) -> dict[str, Node]:
        placeholders = self.program.graph.find_nodes(op="placeholder")
        return {node.meta["name"]: node for node in placeholders if node.meta["role"] == "parameter"}
