"""Lets parameters share their collectives, and starts each bucket one bucket early.

w1 = reshard p1        t = start p1, p2    # backward waits for the gradients here, a bucket later
w2 = reshard p2   ->   ...
                       w1, w2 = wait t     # backward starts their all-reduce here
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from autopar.cost.time import USUAL_BUCKETS, lean_buckets
from autopar.ir import nodes as ir
from autopar.ir.repeats import Elision, numbered_module, times_counted
from autopar.ir.route import communicates, hop_kinds
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.optimize.schedule import Schedule
from autopar.search.target import Target


def _size(reshards: Sequence[ir.Reshard]) -> int:
    return sum(node.outputs[0].type.nbytes for node in reshards)


def fill_buckets(
    reshards: Sequence[ir.Reshard],
    limit: float = math.inf,
    lean_limit: float = math.inf,
    elisions: Sequence[Elision] = (),
) -> list[list[ir.Reshard]]:
    """In order of first use. A parameter that fills a bucket by itself travels alone, and is not copied.

    `lean_limit` is for buckets whose whole gradients would otherwise not be alive together. The stretches of
    `elisions` get buckets of their own, so that each one does the same.
    """
    stretches = {path: part[0] for x in elisions for part in (x.before, x.counted, x.after) for path in part}
    buckets: list[list[ir.Reshard]] = []
    filling: dict[object, list[ir.Reshard]] = {}
    for node in reshards:
        routes = tuple(tuple(hop[:2] for hop in hops) for hops in node.routes)
        key = routes, node.outputs[0].type[1:], node.handling, stretches.get(numbered_module(node.module) or "")
        most = limit if node.handling.may_hold or not node.routes[1] else lean_limit
        if _size([node]) >= most:
            buckets.append([node])
        elif key in filling and _size(filling[key]) + _size([node]) / 2 < most:
            filling[key].append(node)
        else:
            filling[key] = [node]
            buckets.append(filling[key])
    return buckets


def joined(bucket: Sequence[ir.Reshard]) -> ir.Reshard:
    return dataclasses.replace(
        bucket[0],
        inputs=[node.inputs[0] for node in bucket],
        outputs=[node.outputs[0] for node in bucket],
        module=bucket[0].module + (f" and {len(bucket) - 1} more" if len(bucket) > 1 else ""),
        fresh=frozenset().union(*(node.fresh for node in bucket)),
    )


def bucket_parameters(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    """An all-reduce frees no memory, so it is waited for only at the end of backward, unless memory is tight."""
    if target.refetches_weights:  # a bucket would keep the weights of several blocks whole
        return []
    reshards = [node for node in order.nodes if isinstance(node, ir.Reshard) and node.handling.of_parameters]
    counts = [times_counted(graph.elisions, node.module) for node in reshards]
    most = target.hardware.bucket_bytes(target.mesh)
    total = sum(count * _size([node]) for count, node in zip(counts, reshards, strict=True))
    kinds = USUAL_BUCKETS, lean_buckets(sum(counts))
    limit, lean_limit = (min(most, max(total // count, least)) for count, least in kinds)
    previous, count = None, 0
    for bucket in fill_buckets(reshards, limit, lean_limit, graph.elisions):
        order.merge(bucket, reshard := joined(bucket))
        fetches = communicates(reshard.routes[0]) or reshard.handling.offloaded
        if fetches or communicates(reshard.routes[1]):
            start, wait = order.split(reshard)
            patient = not (graph.tight or fetches) and hop_kinds(reshard.routes[1]) == ["all_reduce"]
            if previous and not patient:
                order.put_after(previous, start)
            else:
                order.put_first(start, in_front=patient)
            previous, count = wait, count + 1
    idle = "microbatches share buckets, once a step" if graph.pipelined else "no parameter or gradient has to travel"
    return [ir.Outcome("bucket and prefetch parameters", bool(count), ir.counted(count, "bucket") if count else idle)]
