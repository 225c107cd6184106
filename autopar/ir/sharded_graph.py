"""The graph that the optimizing passes work on, in which every value has a layout and every collective is a node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from autopar.ir.layout import Shape
from autopar.ir.nodes import Input, Node, Outcome, Value
from autopar.ir.printing import render
from autopar.ir.repeats import Elision


@dataclass
class ShardedGraph:
    """The nodes in the order that they run."""

    mesh: Shape
    inputs: list[Input]
    nodes: list[Node]
    outputs: list[Value]
    blocks: Sequence[str] = ()  # labels of those that are recomputed
    tight: bool = False  # the memory limit has shaped the plan
    pipelined: bool = False  # it is one chunk of a pipeline, and its first mesh axis is the microbatches
    offloaded: frozenset[str] = frozenset()  # names of the values that rest on the host until backward
    zero_bubble: bool = False  # its schedule puts the weights' gradients off
    agreed_outputs: Sequence[int] = ()  # those that must be equal to the bit on all replicas
    elisions: Sequence[Elision] = ()  # in a graph that has been shortened for a dry run
    unfused: dict[str, str] = field(default_factory=dict)  # for each fused operator, what keeps the search from it
    outcomes: list[Outcome] = field(default_factory=list)

    def __str__(self) -> str:
        return render(self.inputs, self.nodes, self.outputs)
