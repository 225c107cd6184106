"""Joins a head and its loss where the logits outweigh the head.

logits = linear(x, w)                         loss = head_loss(x, w, t)
loss = sum(cross_entropy(logits, t))     ->   logits = unmade(x, w)       # only as a lazy output
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar.cost.hardware import Hardware
from autopar.ir.graph import operands, replace, type_of
from autopar.ir.layout import Shape, local_shape
from autopar.passes.optimize.overlap_products import Linear, as_linear
from autopar.runtime.kernels import vocabulary
from autopar.runtime.kernels.head import head_loss, lazy_logits
from autopar.search.solve import Solution

aten = torch.ops.aten
_MOST_CHUNKS = 16
# A chunk's products take at least as long as this many operators and collectives, so that its own hardly count.
_OPERATORS, _COLLECTIVES = 200, 10


def _count_chunks(linear: Linear, loss: Node, solution: Solution, hardware: Hardware, mesh: Shape) -> int:
    """The same on every rank, and zero if the chunks would save too little.

    A chunk has at least as many rows as the head has inputs, so it is as large as the head, whose copy and gradient
    are alive beside it. A narrow head's gradient is held in fp32. In fp16 it would underflow before it is scaled.
    """
    origin, product = loss.meta["origin"], linear.node.meta["origin"]
    kind, layout = type_of(operands(origin)[0]), solution.shardings[origin.name].operands[0]
    if kind.ndim != 2 or kind.dtype == torch.float16:
        return 0
    rows, classes = local_shape(layout, kind.shape, mesh, tuple(size - 1 for size in mesh))  # the smallest share
    width = type_of(operands(product)[linear.flipped]).shape[-1]
    least = _OPERATORS * hardware.op_seconds + _COLLECTIVES * hardware.inside.latency
    seconds = 6 * rows * classes * width / hardware.rate(kind.dtype.itemsize)
    count = min(rows // max(width, 128), int(seconds / max(least, 1e-6)), _MOST_CHUNKS)
    return count if count >= (4 if kind.dtype.itemsize >= 4 else 8) else 0


def fuse_head(graph: Graph, solution: Solution, hardware: Hardware, mesh: Shape, lazy: Collection[int]) -> None:
    """`lazy` holds the positions of the outputs that may stay unmade."""
    output = graph.output_node()
    for loss in graph.find_nodes(op="call_function", target=vocabulary.cross_entropy):
        chain: list[Any] = [loss, loss.args[0]]
        while chain[-1].target is aten.reshape.default:
            chain.append(chain[-1].args[0])
        if [user.target for user in loss.users] != [aten.sum.default] or not (linear := as_linear(chain[-1])):
            continue
        (total,) = loss.users
        leaving = {at: x for at, x in enumerate(operands(output)) if x in chain[1:]}
        if any(user not in (*chain, output) for x in chain[1:] for user in x.users) or leaving.keys() - set(lazy):
            continue
        if total.kwargs or not (count := _count_chunks(linear, loss, solution, hardware, mesh)):
            continue
        head = linear.x, linear.weight, linear.bias, linear.flipped
        with graph.inserting_before(total):
            fused = graph.call_function(head_loss, (*head, count, *loss.args[1:]))
            fused.meta["module"] = linear.node.meta["module"]
            for x in dict.fromkeys(leaving.values()):
                replace(x, graph.call_function(lazy_logits, (*head, None if x is linear.node else x.args[1])), [output])
        replace(total, fused, [*total.users])
        for node in (total, *chain):
            graph.erase_node(node)
