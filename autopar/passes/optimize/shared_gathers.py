"""Lets linears that gather the same input in chunks share that gather.

q = linear(x, wq) by overlapped all-gather
k = linear(x, wk) by overlapped all-gather   ->   q, k = gatheringlinears x, wq, wk
"""

from __future__ import annotations

import collections

from autopar.ir import nodes as ir
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.optimize.schedule import Schedule
from autopar.rules.overlapped import OverlappedGather
from autopar.search.target import Target


def share_gathers(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    makers, groups = ir.producers(order), collections.defaultdict(list)
    for node in order.nodes:
        if isinstance(node, ir.Op) and node.sharding.method == OverlappedGather.name:
            activations = [x for x in node.inputs if not x.is_weight]
            if len(activations) == 1:
                groups[activations[0], node.sharding.algorithm, node.block, node.reruns].append(node)
    shared = [group for group in groups.values() if len(group) > 1]
    for first, *others in shared:
        for maker in (makers.get(x) for node in others for x in node.inputs):
            if maker and order[maker] > order[first]:  # a parameter's reshard, which reads nothing else
                order.put_before(first, maker)
        parts = [first, *others]
        inputs, outputs = ([x for node in parts for x in getattr(node, side)] for side in ("inputs", "outputs"))
        order.merge(
            parts,
            ir.GatheringLinears(inputs, outputs, first.module, parts=parts, biased=[], flipped=[], **first.remat_info),
        )
    detail = ir.counted(len(shared), "gather") if shared else "no two linears gather one input in chunks"
    return [ir.Outcome("share an overlapped all-gather", bool(shared), detail)] if groups else []
