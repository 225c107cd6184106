"""The properties that passes need and keep. Each function asserts one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from torch.fx import Graph

from autopar.ir import nodes as ir
from autopar.ir.graph import is_operator
from autopar.ir.layout import Shape
from autopar.ir.operators import are_equivalent
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import as_planned
from autopar.rules import factors_of
from autopar.search.shardings import derive

_CHECKED: WeakKeyDictionary[ir.Op, object] = WeakKeyDictionary()  # most passes leave most operators as they were


def is_functional(graph: Graph) -> None:
    """Every value of a logical graph has a type, and is made before it is read."""
    graph.lint()
    assert all("type" in node.meta for node in graph.nodes if is_operator(node)), "an operator has no type"


def is_unscheduled(graph: ShardedGraph) -> None:
    """Each reshard moves one tensor, at once, and no gradient is deferred or tensor freed."""
    for node in graph.nodes:
        alone = isinstance(node, ir.Reshard) and len(node.inputs) == 1
        assert alone or isinstance(node, ir.Op | ir.Lazy | ir.Tiled), f"a {type(node).__name__} is scheduled already"


def is_well_sharded(graph: ShardedGraph) -> None:
    """Values are made once and before they are read, each token is used once, and layouts agree with the rules."""
    _check_scope([each.value for each in graph.inputs], graph.nodes, graph.outputs, graph)


def _check_scope(
    inputs: Iterable[ir.Value], nodes: Sequence[ir.Node], outputs: Iterable[ir.Value], graph: ShardedGraph
) -> None:
    made, users = set(inputs), ir.users(nodes)
    for node in nodes:
        what = f"a {type(node).__name__} of {node.module or 'the model'}"
        assert made.issuperset(node.inputs), f"{what} reads a value before it is made"
        assert made.isdisjoint(node.outputs), f"{what} makes a value a second time"
        assert all(x.layout or len(users[x]) == 1 for x in node.outputs), f"the token of {what} is not used once"
        made.update(node.outputs)
        if isinstance(node, ir.Op):
            _check_operator(node, graph.mesh, what)
        elif isinstance(node, ir.Reshard | ir.Start | ir.Wait):
            reshard = node if isinstance(node, ir.Reshard) else node.reshard
            shapes = [[x.type.shape for x in side] for side in (reshard.inputs, reshard.outputs)]
            assert shapes[0] == shapes[1], f"{what} changes a shape"
        elif isinstance(node, ir.Compiled | ir.Lazy | ir.Tiled):
            _check_scope(node.arguments if isinstance(node, ir.Tiled) else node.inputs, node.body, node.outputs, graph)
    assert made.issuperset(outputs), "an output is never made"


def _check_operator(node: ir.Op, mesh: Shape, what: str) -> None:
    parts = node.signature, node.sharding, mesh, *(x.planned for x in node.inputs + node.outputs)
    if _CHECKED.get(node) == parts:
        return
    op, sharding = as_planned((node.signature, node.sharding))
    derived = derive(op, factors_of(op), sharding, mesh)
    assert derived and derived.factors == sharding.factors, f"{what} is sharded against its rule"
    values, kinds = node.inputs + node.outputs, op.operands + op.results
    flows = [*op.flows, *(kind.requires_grad for kind in op.results)]
    for x, kind, layout, flow in zip(values, kinds, sharding.operands + sharding.results, flows, strict=True):
        alike = are_equivalent(x.planned[1], layout, kind._replace(requires_grad=flow), mesh)
        assert alike and x.planned[0][:2] == kind[:2], f"{what} meets {x.name} in another layout or type"
    _CHECKED[node] = parts
