"""Takes what only a lazy output needs out of the step. A packed graph has dense copies of its last operators for that.

y = linear(take(h, labelled), w)        y = linear(take(h, labelled), w)
logits = linear(h, w)              ->   logits = lazy h, w
"""

from __future__ import annotations

from autopar.ir import nodes as ir
from autopar.ir.sharded_graph import ShardedGraph
from autopar.search.target import Target


def defer_outputs(graph: ShardedGraph, target: Target) -> None:
    lazy = [node for node in graph.nodes if isinstance(node, ir.Op) and node.is_lazy]
    if not lazy:
        return
    later = set(ir.producers(lazy))
    for node in graph.nodes:
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)

    def is_eager(node: ir.Node) -> bool:
        return node.handling.of_parameters if isinstance(node, ir.Reshard) else later.isdisjoint(node.outputs)

    eager = ir.needed_for([x for x in graph.outputs if x not in later], graph.nodes, is_eager)
    kept = set(eager)
    rest = [node for node in graph.nodes if node not in kept]
    bodies = {x: ir.needed_for([x], rest) for x in graph.outputs if x in later}
    graph.nodes = eager + [ir.Lazy(ir.free_values(body), [x], body[-1].module, body=body) for x, body in bodies.items()]
