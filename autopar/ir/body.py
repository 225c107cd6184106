"""A small function of tensors that an operator takes as a constant, such as one expert's network."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule


class Body:
    """Two are equal if their code is, so that equal layers share their search and their calls."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        numbers = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
        targets = [(getattr(x.target, "__name__", x.op), getattr(x.target, "constants", None)) for x in graph.nodes]
        lines = targets, [torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__) for node in graph.nodes]
        self._digest = hashlib.sha256(repr(lines).encode()).hexdigest()[:16]

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return GraphModule(torch.nn.Module(), self.graph).forward

    def reads(self, argument: int) -> bool:
        return bool(self.graph.find_nodes(op="placeholder")[argument].users)

    @property
    def is_identity(self) -> bool:
        """Whether it returns its first argument."""
        return self.graph.output_node().args[0] is self.graph.find_nodes(op="placeholder")[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<body {self._digest}>"
