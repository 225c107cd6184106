"""Puts off the weights' gradients of the linears behind a change, so that they cover its backward collective.

x = backward_all_reduce(h)          x, ticket = backward_all_reduce(h, wq, wk)   # backward: send, dwq, dwk, wait
q = linear(x, wq)              ->   q, k = products(ticket, x, wq, wk)           # backward: dx alone
k = linear(x, wk)
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from autopar.ir.graph import ancestors, named, needs_gradient, operands, producer, replace, take_apart, type_of
from autopar.runtime.nodes.products import covered, products
from autopar.runtime.nodes.reshard import LocalReshard

aten = torch.ops.aten


class Linear(NamedTuple):
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    flipped: bool


def as_linear(node: Node) -> Linear | None:
    """A plain product of a value that needs a gradient with parameters."""
    args: Any = node.args
    if node.target is aten.linear.default and not node.kwargs:
        found, at = Linear(node, args[0], args[1], args[2] if len(args) > 2 else None, False), 0
    elif node.target is aten.addmm.default and not node.kwargs:
        found, at = Linear(node, args[1], args[2], args[0], True), 1
    else:
        return None
    types = [*map(type_of, operands(node.meta["origin"]))]
    x = types.pop(at)
    plain = x.ndim > 1 and x.dtype.is_floating_point and sorted(kind.ndim for kind in types) in ([2], [1, 2])
    stored = all(is_parameter(value) for value in (found.weight, found.bias) if value)
    return found if plain and stored and x.requires_grad else None


def unwrapping(value: Node) -> LocalReshard | None:
    """The change that has made `value` out of a parameter, if one has."""
    target = producer(value)[0].target
    change = getattr(target, "change", target)
    return change if isinstance(change, LocalReshard) and change.handling.of_parameters else None


def is_parameter(value: Node) -> bool:
    return value.meta.get("role") == "parameter" or unwrapping(value) is not None


def _feeds(change: Node, x: Node) -> bool:
    """Whether a gradient of `x` reaches the change. If not, the ticket would wake a part of the graph that has none."""

    def carries(node: Node) -> bool:
        origin = node.meta.get("origin")
        return node >= change and (origin is None or needs_gradient(origin))

    return change in ancestors([x], carries)


def sharing(first: Linear) -> list[Linear]:
    """This linear and the later ones with its input, if any of their weights needs a gradient."""
    group = [each for user in sorted(first.x.users) if (each := as_linear(user)) and user >= first.node]
    trains = sum(type_of(x).requires_grad for each in group for x in operands(each.node.meta["origin"])) > len(group)
    return group if trains else []


def overlap_products(graph: Graph) -> None:
    waiting = None
    for node in [*graph.nodes]:
        if isinstance(change := node.target, LocalReshard) and node.meta.get("flows"):
            if change.moves[0].backward.communicates and not change.handling.regathered:
                waiting = node
        elif waiting and node.users and (first := as_linear(node)) and _feeds(waiting, first.x):
            if group := sharing(first):
                _cover(waiting, group)
            waiting = None if group else waiting


def weights_before(place: Node, group: list[Linear]) -> list[Node | None]:
    """Each linear's weight and bias in turn, which are moved ahead of `place`."""
    weights = [value for each in group for value in (each.weight, each.bias)]
    for value in filter(None, weights):
        for node in (*value.all_input_nodes, value):
            if node > place:
                place.prepend(node)
    return weights


def _cover(waiting: Node, group: list[Linear]) -> None:
    graph, weights = waiting.graph, weights_before(waiting, group)
    change: Any = waiting.target
    with graph.inserting_before(waiting):
        both = graph.call_function(
            named(lambda *args: covered(change, *args), change.__name__, change=change), (*waiting.args, *weights)
        )
        both.meta = waiting.meta
        value, ticket = take_apart(both, 2)
    merge(ticket, group)
    replace(waiting, value, [*waiting.users])
    graph.erase_node(waiting)


def merge(ticket: Node, group: list[Linear]) -> None:
    graph, first = ticket.graph, group[0]
    weights = [value for each in group for value in (each.weight, each.bias)]
    with graph.inserting_before(first.node):
        merged = graph.call_function(products, (ticket, [each.flipped for each in group], first.x, *weights))
        merged.meta = first.node.meta | {"operands": [first.x, *weights[::2]], "saves_operands": True}
        results = take_apart(merged, len(group))
    for each, new in zip(group, results, strict=True):
        replace(each.node, new, [*each.node.users])
        graph.erase_node(each.node)
