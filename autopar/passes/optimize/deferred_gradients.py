"""Computes linears' weight gradients later than their inputs' gradients, while a collective is in flight.

x = reshard h          t = start h                  # backward: wait for the all-reduce of x's gradient
q = linear(x, wq)      g = weight_gradients wq, wk  # backward: the gradients of wq and wk
k = linear(x, wk)  ->  x = wait t                   # backward: start the all-reduce
                       q, k = linears g, x, wq, wk  # backward: x's gradient alone

The head's gradient can be put off in the same way, to cover the all-reduces of the other parameters' gradients.
Otherwise backward begins with it while the links are idle, and ends by waiting for the links.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from autopar.ir import nodes as ir
from autopar.ir.layout import local_shape
from autopar.ir.repeats import times_counted
from autopar.ir.route import communicates
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.optimize.schedule import Schedule
from autopar.search.fusions import linear_operands
from autopar.search.target import Target


class _Deferrer:
    """Finds linears on parameters, and defers their weights' gradients."""

    def __init__(self, order: Schedule) -> None:
        self._order, self.makers, self._users = order, ir.producers(order), ir.users(order.nodes)
        self.linears = {node: found for node in order.nodes if (found := self._operands(node))}

    @staticmethod
    def _operands(node: ir.Node) -> list[Any] | None:
        """The input, weight and bias. Their layouts must suit the plain kernel at every shape."""
        if not isinstance(node, ir.Op) or node.sharding.algorithm or not (numbers := linear_operands(node.signature)):
            return None
        x, *weights = (None if number is None else node.inputs[number] for number in numbers)
        rows_agree = x and x.type.shape[:-1] == node.outputs[0].type.shape[:-1]
        return [x, *weights] if rows_agree and all(each.is_weight for each in weights if each) else None

    def sharing(self, first: ir.Node) -> list[Any]:
        """This linear and the later ones on its input, if any has a weight to train. All are recomputed, or none."""
        users = self._users[self.linears[first][0]]
        group = [x for x in users[users.index(first) :] if x in self.linears and x in self._order]
        group = [x for x in group if x.remat_info == first.remat_info]
        return group if any(x.type.requires_grad for x in self.weights(group) if x) else []

    def weights(self, group: list[ir.Node]) -> list[ir.Value | None]:
        return [weight for node in group for weight in self.linears[node][1:]]

    def defer(self, group: list[Any], anchor: ir.Node, ahead_of: ir.Node) -> None:
        """Their gradients come just after `anchor`'s backward. Their parameters' reshards move `ahead_of` a node."""
        order, first, weights, token = self._order, group[0], self.weights(group), ir.Value.token()
        tensors = [x for x in weights if x]
        makers = [self.makers[x] for x in tensors if x in self.makers]
        for maker in makers:
            if isinstance(maker, ir.Reshard) and order[maker] > order[ahead_of]:
                order.put_before(ahead_of, maker)
        gradients = ir.WeightGradients(tensors, [token], first.module)
        if (latest := order.last([anchor, *makers])) is anchor:
            order.put_before(anchor, gradients)
        else:  # a tied embedding, which hands the weight on
            order.put_after(latest, gradients)
        flipped = [node.signature.target is torch.ops.aten.addmm.default for node in group]
        inputs, outputs = [token, self.linears[first][0], *tensors], [node.outputs[0] for node in group]
        order.merge(
            group,
            ir.Linears(
                inputs, outputs, first.module, biased=[*map(bool, weights[1::2])], flipped=flipped, **first.remat_info
            ),
        )


def _cover_reshards(order: Schedule) -> tuple[int, int]:
    """The numbers of reshards whose backward communicates, and of those that are now covered."""
    deferrer, waiting, total, covered = _Deferrer(order), None, 0, 0
    for node in order.nodes:
        if isinstance(node, ir.Compiled):
            inner = _cover_reshards(body := Schedule(node.body))
            node.body, total, covered = body.nodes, total + inner[0], covered + inner[1]
        elif isinstance(node, ir.Reshard):
            if node.flows and not node.handling.of_parameters and communicates(node.routes[1]):
                waiting, total = node, total + 1
        elif waiting and node in order and node in deferrer.linears and (group := deferrer.sharing(node)):
            start, wait = order.split(waiting)
            deferrer.defer(group, wait, start)
            waiting, covered = None, covered + 1
    return total, covered


def cover_activation_gradients(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    title = "overlap activations' collectives with weight gradients"
    if graph.zero_bubble:
        return [ir.Outcome(title, False, "the pipeline's schedule fills its bubbles with them")]
    total, covered = _cover_reshards(order)
    detail = f"{covered} of {ir.counted(total, 'collective')}" if covered else "no trained linear layer follows one"
    detail = detail if total else "no reshard of an activation communicates in backward"
    return [ir.Outcome(title, bool(covered), detail)]


def _all_reduce_seconds(node: ir.Node, target: Target) -> float:
    """The time of a parameter's gradient all-reduces, which are not waited for until the end of backward."""
    if not isinstance(node, ir.Reshard) or not node.handling.of_parameters or not node.flows:
        return 0
    (kind, layout), mesh = node.inputs[0].planned, node.mesh
    size = math.prod(local_shape(layout, kind.shape, mesh)) * node.outputs[0].type.dtype.itemsize
    return sum(
        2 * size * (1 - 1 / math.prod(mesh[axis] for axis in axes)) / target.hardware.link(mesh, axes, what).bandwidth
        for what, axes, *_ in node.routes[1]
        if what == "all_reduce"
    )


def _cover_all_reduces(order: Schedule, graph: ShardedGraph, target: Target) -> list[str] | str:
    """The modules whose gradients are put off, or why none is. Each then holds its result's gradient until the end."""
    if graph.pipelined:
        return "the parameters' gradients are reduced once, after the last microbatch"
    times = {node: _all_reduce_seconds(node, target) for node in order.nodes}
    sums = {node: seconds * times_counted(graph.elisions, node.module) for node, seconds in times.items() if seconds}
    if not sums:
        return "no parameter's gradient is all-reduced"
    if graph.tight:
        return "it would hold the head's activations for all of backward, and memory is tight"
    if not target.hardware.overlap:
        return "on this hardware no communication overlaps compute"
    deferrer, first, last, deferred = _Deferrer(order), next(iter(sums)), order[[*sums][-1]], []

    def gradient_seconds(node: ir.Node) -> float:
        result, x = node.outputs[0].planned[0], deferrer.linears[node][0].planned[0]
        flops = 2 * result.numel * x.shape[-1] * times_counted(graph.elisions, node.module)
        return flops / math.prod(graph.mesh) / target.hardware.rate(result.dtype.itemsize)

    def stays_put(weight: ir.Value | None) -> bool:
        maker = weight and deferrer.makers[weight]
        if isinstance(maker, ir.Op):  # a tied embedding
            return stays_put(maker.inputs[0])
        return not isinstance(maker, ir.Reshard) or not (maker.routes[0] or communicates(maker.routes[1]))

    # Only as much is put off as the all-reduces would outlast backward by.
    uncovered = target.hardware.overlap * sum(sums.values())
    uncovered -= 2 * sum(gradient_seconds(node) for node in deferrer.linears if order[node] < last)
    if uncovered <= 0:
        return "the rest of backward hides them already"
    for node in {deferrer.linears[x][0]: x for x in reversed(deferrer.linears) if order[x] > last}.values():
        if uncovered > 0 and (group := deferrer.sharing(node)) and all(map(stays_put, deferrer.weights(group))):
            uncovered -= sum(map(gradient_seconds, group))
            deferrer.defer(group, first, first)
            deferred.append(node.module or "the model")
    return deferred or "no unfused linear layer with sharded weights follows the last of them"


def cover_parameter_gradients(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    found = _cover_all_reduces(order, graph, target)
    detail = found if isinstance(found, str) else ", ".join(found)
    return [ir.Outcome("overlap the last all-reduces with the head's gradient", isinstance(found, list), detail)]
