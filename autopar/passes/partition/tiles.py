"""Gathers a stretch of operators into one node, which runs them in tiles of tokens.

h = silu(linear(x, w1))                 ->   y = in tiles x, w1, w2
y = linear(h, reshard w2)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch.fx import Node

from autopar.ir import nodes as ir
from autopar.search.tiles import Stretch


def with_tiles(
    nodes: list[ir.Node], stretch: Stretch, operators: Mapping[Node, ir.Op], outputs: Sequence[ir.Value]
) -> list[ir.Node]:
    """`nodes` as they are, if one between the stretch's operators reads what these make."""
    body = [operators[node] for node in stretch.dims]
    first, last, inside, made = nodes.index(body[0]), nodes.index(body[-1]), set(body), ir.producers(body)
    between = [node for node in nodes[first:last] if node not in inside]
    if any(x in made for node in between for x in node.inputs):
        return nodes
    dims: dict[ir.Value, int | None] = {}
    for node, own in zip(body, stretch.dims.values(), strict=True):
        if any(dims.setdefault(x, dim) != dim for x, dim in zip(node.inputs + node.outputs, own, strict=True)):
            return nodes
    read = {*outputs, *(x for node in nodes[last + 1 :] for x in node.inputs)}
    if not (leaving := [x for x in made if x in read]):
        return nodes
    product = max(reversed(body), key=lambda node: any(dims[x] is None and x.type.ndim > 1 for x in node.inputs))
    inputs = ir.free_values(body)
    tiled = ir.Tiled([*inputs], leaving, product.module, body=body, arguments=inputs, dims=dims, length=stretch.length)
    tiled.block = body[0].block
    tiled.reruns = all(node.reruns for node in body)
    return [*nodes[:first], *between, tiled, *nodes[last + 1 :]]
