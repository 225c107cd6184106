"""A copy of a rank's graph that tells profilers which module it is working for. It runs only while one is on."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from autopar import _torch
from autopar.runtime.timeline import Doing, Timeline

_MARKED = "marked_copy"
_unmarked: weakref.WeakSet[GraphModule] = weakref.WeakSet()


def _enter(scope: contextlib.ExitStack, module: str, computes: bool) -> None:
    if _torch.is_profiling():
        scope.enter_context(torch.profiler.record_function(module or "the model"))
    if Timeline.active:
        scope.enter_context(Timeline.active.during(Doing.FORWARD if computes else Doing.HOST, module))


def _leave(scope: contextlib.ExitStack, module: str, computes: bool, values: Sequence[object]) -> None:
    scope.close()
    if Timeline.active:
        Timeline.active.on_backward(_torch.tree_leaves(values), Doing.BACKWARD if computes else Doing.HOST, module)


def _marked(module: GraphModule) -> Callable[..., Any]:
    graph, copies = Graph(), dict[Node, Node]()
    scope, place = graph.placeholder("scope"), ("", False)

    def place_of(node: Node) -> tuple[str, bool] | None:
        """A node that the lowering has not marked, such as one that picks a result, goes with the one before."""
        nonlocal place
        place = (node.meta.get("module", ""), node.meta["computes"]) if "computes" in node.meta else place
        return None if node.op in ("placeholder", "output") else place

    for where, nodes in itertools.groupby([*module.graph.nodes], place_of):  # FX's own iterator would start over
        if where:
            graph.call_function(_enter, (scope, *where))
        for node in (stretch := [*nodes]):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if where:
            leaving = [copies[node] for node in stretch if not copies.keys() >= node.users.keys()]
            graph.call_function(_leave, (scope, *where, leaving))
    return GraphModule(torch.nn.Module(), graph, type(module).__name__).forward


def mark_graphs() -> None:
    """Copy those that have run so far, so that a profile does not measure the copying."""
    while _unmarked:
        module = _unmarked.pop()
        module.meta[_MARKED] = _marked(module)


def run_graph(module: GraphModule, *args: object) -> Any:
    if _MARKED not in module.meta:
        _unmarked.add(module)
    if not (Timeline.active or _torch.is_profiling()) or _torch.is_transforming():
        return module.forward(*args)
    mark_graphs()
    with contextlib.ExitStack() as scope:
        return module.meta[_MARKED](scope, *args)
