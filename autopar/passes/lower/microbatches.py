"""Lowers a graph once for all microbatches. What differs between them is looked up in each one's sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from autopar.ir import nodes as ir
from autopar.ir.graph import TensorType
from autopar.ir.layout import Layout, Shape, cuts, gradient_layout, local_shape
from autopar.ir.route import LOCAL_KINDS, route
from autopar.ir.sizes import MICROBATCH, PerShape, Sizes, formulas_in
from autopar.passes.lower.binder import Binder, Rank, fitted, sharding_at_new_shape
from autopar.runtime.nodes.local_call import LocalCall


class _ByMicrobatch(PerShape[Any]):
    """Made once for each microbatch's sizes, which keep it."""

    def __init__(self, make: Callable[[Sizes], Any]) -> None:
        self.bind = make  # type: ignore[method-assign, assignment]


class MicrobatchBinder(Binder):
    """For a rank whose first mesh axis is the microbatches. Moves need nothing more, since they know no rank."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        coordinates = [(number, *rank.coordinate[1:]) for number in range(rank.mesh[0])]
        self._binders = [Binder(dataclasses.replace(rank, coordinate=each)) for each in coordinates]
        self._merged: dict[int, Any] = {}

    def operator(self, node: ir.Op) -> LocalCall | PerShape[Any]:
        first = self._binders[0].operator(node)
        if not node.sharding.splits[0]:
            return first
        if id(first) not in self._merged:
            calls = [binder.operator(node) for binder in self._binders]
            are_fixed = all(isinstance(each, LocalCall) for each in calls)
            alike = are_fixed and len({repr(vars(each)) for each in calls}) == 1

            def pick(sizes: Sizes) -> Any:
                call = calls[sizes.symbols[MICROBATCH]]
                return sizes[call] if isinstance(call, PerShape) else call

            self._merged[id(first)] = first if alike else _ByMicrobatch(pick)
        return self._merged[id(first)]

    def parts(self, values: Sequence[tuple[TensorType, Layout]]) -> PerShape[list[TensorType]]:
        """The types of this rank's parts of some tensors."""

        def make(sizes: Sizes) -> list[TensorType]:
            mesh, at = self.rank.mesh, (sizes.symbols[MICROBATCH], *self.rank.coordinate[1:])
            return [x._replace(shape=local_shape(fitted(p, x.shape), x.shape, mesh, at)) for x, p in sizes.fill(values)]

        return _ByMicrobatch(make)


def keeps_apart(nodes: Iterable[ir.Node], mesh: Shape) -> PerShape[bool]:
    """Whether, at a call's sizes, these nodes need nothing of one microbatch in another."""
    moves: dict[object, None] = {}
    operators = {}
    for node in nodes:
        if isinstance(node, ir.Reshard):
            moves[node.outputs[0].type.shape, node.inputs[0].layout, node.outputs[0].layout, node.flows] = None
        elif isinstance(node, ir.Op) and node.sharding.splits[0]:
            operators[repr((node.signature, node.sharding))] = node.signature, node.sharding

    def mixes(shape: Shape, source: Layout, target: Layout, flows: bool) -> bool:
        ways = [(source, target), (gradient_layout(target), gradient_layout(source))][: 1 + flows]
        hops = (hop for way in ways for hop in route(*(cuts(fitted(x, shape), shape, mesh) for x in way)))
        return any(0 in hop.axes and hop.kind not in LOCAL_KINDS for hop in hops)

    changing = [each for each in moves if formulas_in(each)], [each for each in operators.values() if formulas_in(each)]

    def holds(sizes: Sizes) -> bool:
        moved, run = sizes.fill(changing)
        return not any(mixes(*each) for each in moved) and all(sharding_at_new_shape(op, x, mesh) for op, x in run)

    return PerShape(formulas_in(changing), holds)
