"""Lets linears add each microbatch's gradient straight into their weights' sums, at once or when the schedule says.

y = linear(x, w)   ->   y = accumulatinglinear x, w    # backward: x's gradient, and w.grad += ...
"""

from __future__ import annotations

import torch

from autopar.ir import nodes as ir
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.optimize.schedule import Schedule
from autopar.search.fusions import linear_operands
from autopar.search.target import Target

_TITLE = "add weight gradients in place over microbatches"


def accumulate_in_place(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    """The weights have to be inputs of the graph, and so the same tensors for all microbatches."""
    if not graph.pipelined or graph.mesh[0] == 1:
        return []
    resting, count = {each.value for each in graph.inputs if each.value.is_weight}, 0
    for node in order.nodes:
        if isinstance(node, ir.Op) and not node.sharding.algorithm and (numbers := linear_operands(node.signature)):
            x, *weights = (node.inputs[number] for number in numbers if number is not None)
            rows_agree = x.type.shape[:-1] == node.outputs[0].type.shape[:-1]
            if rows_agree and resting.issuperset(weights) and weights[0].type.requires_grad:
                flipped = node.signature.target is torch.ops.aten.addmm.default
                settings = {"biased": [len(weights) > 1], "flipped": [flipped], **node.remat_info}
                order.merge([node], ir.AccumulatingLinear([x, *weights], node.outputs, node.module, **settings))
                count += 1
    idle = "the linears are compiled, frozen, or gather their weights for each microbatch"
    return [ir.Outcome(_TITLE, bool(count), ir.counted(count, "linear") if count else idle)]
