"""Puts off the last linears' weight gradients, so that they cover the sums of the other parameters' gradients.

                                       ticket = owed(head)      # backward: dhead, with the sums in flight
w = backward_all_reduce(p)             w = backward_all_reduce(p)
y = linear(linear(x, w), head)    ->   y = products(ticket, linear(x, w), head)

Otherwise the backward pass begins with these while the links are idle, and ends by waiting for the links.
"""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Graph, Node

from autopar.cost.hardware import Hardware
from autopar.ir.graph import operands, type_of
from autopar.ir.layout import Shape
from autopar.passes.optimize.overlap_products import Linear, as_linear, merge, sharing, unwrapping, weights_before
from autopar.runtime.nodes.products import owed
from autopar.runtime.nodes.reshard import LocalReshard


def _gradient_seconds(linear: Linear, hardware: Hardware, mesh: Shape) -> float:
    """Takes the work as evenly split."""
    origin = linear.node.meta["origin"]
    x, result = type_of(operands(origin)[linear.flipped]), type_of(origin)
    return 2 * result.numel * x.shape[-1] / math.prod(mesh) / hardware.rate(result.dtype.itemsize)


def _sum_seconds(node: Node, hardware: Hardware, mesh: Shape) -> float:
    """The time that a parameter's change spends on sums that are not waited for until the end."""
    change, args = node.target, node.all_input_nodes
    if not isinstance(change, LocalReshard) or not change.handling.of_parameters or not type_of(args[1]).requires_grad:
        return 0
    size = math.prod(args[1].meta["local"]) * type_of(args[1]).dtype.itemsize
    return sum(
        2 * size * (1 - 1 / math.prod(mesh[axis] for axis in axes)) / hardware.link(mesh, axes, kind).bandwidth
        for kind, axes in change.moves[0].backward.steps
        if kind == "all_reduce"
    )


def _stays_put(weight: Any) -> bool:
    change = weight and unwrapping(weight)
    return not change or not (change.moves[0].forward.hops or change.moves[0].backward.communicates)


def cover_last_sums(graph: Graph, hardware: Hardware, mesh: Shape) -> None:
    """Puts off no more than the sums outlast the backward pass, since each linear then holds its result's gradient."""
    sums = {node: seconds for node in graph.nodes if (seconds := hardware.overlap * _sum_seconds(node, hardware, mesh))}
    if not sums:
        return
    first, last = min(sums), max(sums)
    linears = [each for node in graph.nodes if (each := as_linear(node))]
    uncovered = sum(sums.values()) - 2 * sum(_gradient_seconds(x, hardware, mesh) for x in linears if x.node < last)
    for linear in {each.x: each for each in reversed(linears) if each.node > last}.values():
        group = sharing(linear) if uncovered > 0 else []
        if group and all(_stays_put(each.weight) and _stays_put(each.bias) for each in group):
            uncovered -= sum(_gradient_seconds(each, hardware, mesh) for each in group)
            weights = weights_before(first, group)
            with graph.inserting_before(first):
                ticket = graph.call_function(owed, tuple(weights))
            merge(ticket, group)
