"""Lets parameters share their collectives, and starts each bucket one bucket early.

w1 = backward_all_reduce(p1)        begun = begin(p1, p2)    # backward waits here, a bucket later
w2 = backward_all_reduce(p2)   ->   ...
                                    w1, w2 = end(begun)      # backward starts the sum here
"""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from autopar.cost.time import lean_buckets
from autopar.ir.graph import named, type_of
from autopar.runtime.nodes.reshard import LocalReshard

# The fewest buckets for a model, so that sums overlap, and the smallest.
_USUAL = 3, 1 << 20


def bucket_parameters(graph: Graph, bucket_bytes: int, tight: bool) -> None:
    """A sum that frees no memory is waited for at the end of the backward pass, unless memory is `tight`."""
    step, front = next(iter(graph.nodes)), graph.find_nodes(op="placeholder")[-1]
    anchor = next((node for node in graph.nodes if node.op != "placeholder"), None)
    for bucket in _buckets(graph, bucket_bytes):
        changes: list[Any] = [node.target for node in bucket]
        more = f" and {len(bucket) - 1} more" if len(bucket) > 1 else ""
        change = LocalReshard([c.moves[0] for c in changes], changes[0].label + more, changes[0].handling)
        parameters = [node.args[1] for node in bucket]
        first = bucket[0]
        first.meta["sources"] = parameters
        move, fetches = change.moves[0], change.moves[0].forward.communicates or change.handling.offloaded
        if fetches or move.backward.communicates:
            patient = not (tight or fetches) and [kind for kind, _ in move.backward.steps] == ["all_reduce"]
            with graph.inserting_after(front) if patient else graph.inserting_before(anchor):
                begun = graph.call_function(
                    _half(change.begin, f"begin_{change.__name__}", change), (step, *parameters)
                )
            first.target, first.args = _half(change.end, f"end_{change.__name__}", change), (begun,)
            anchor, front = first.next, begun if patient else front
        else:
            first.target, first.args = change, (step, *parameters)
        for position, node in enumerate(bucket[1:], 1):
            (result,) = node.users
            result.args = (first, position)
            anchor = result if anchor is node else anchor
            graph.erase_node(node)


def _half(method: Any, name: str, change: LocalReshard) -> Any:
    return named(lambda *args: method(*args), name, change=change)


def _buckets(graph: Graph, bucket_bytes: int) -> list[list[Node]]:
    """In order of first use. A parameter that fills a bucket by itself travels alone, and is not copied."""
    changes = {
        n: n.target for n in graph.nodes if isinstance(n.target, LocalReshard) and n.target.handling.of_parameters
    }
    total = sum(node.meta["bytes"] for node in changes)
    limits = _USUAL, lean_buckets(len(changes))
    bucket_bytes, lean_bytes = (min(bucket_bytes, max(total // count, least)) for count, least in limits)
    buckets: list[list[Node]] = []
    filling: dict[Any, list[Node]] = {}
    for node, change in changes.items():
        (move,), kind = change.moves, type_of(node.args[1])
        key = move.forward.steps, move.backward.steps, kind.dtype, kind.requires_grad, change.handling
        bucket = filling.get(key, [])
        limit = bucket_bytes if change.handling.may_hold or not move.backward.hops else lean_bytes
        if node.meta["bytes"] >= limit:
            buckets.append([node])
        elif bucket and sum(member.meta["bytes"] for member in bucket) + node.meta["bytes"] / 2 < limit:
            bucket.append(node)
        else:
            filling[key] = [node]
            buckets.append(filling[key])
    return buckets
