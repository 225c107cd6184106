"""Spares a tied table a second dense gradient.

x = embedding(w, ids)          x, w2 = tied_embedding(w, ids)   # backward adds rows into the gradient of w2
y = linear(h, w)         ->    y = linear(h, w2)
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from autopar.ir.graph import replace, take_apart, type_of
from autopar.passes.optimize.overlap_products import unwrapping
from autopar.runtime.kernels import vocabulary


def _lookup(node: Node) -> tuple[Any, ...] | None:
    """The arguments of `vocabulary.embedding` that do the same."""
    if node.target is torch.ops.aten.embedding.default and not any(node.args[3:]):
        return *node.args[:2], 0, node.args[2] if len(node.args) > 2 else -1
    return node.args if node.target is vocabulary.embedding else None


def _gets_fresh_gradients(table: Node) -> bool:
    change = unwrapping(table)
    return change is not None and change.moves[0].fresh_gradient and not change.handling.regathered


def tie_gradients(graph: Graph) -> None:
    for node in [*graph.nodes]:
        if not (args := _lookup(node)) or not _gets_fresh_gradients(table := args[0]):
            continue
        kind, later = type_of(node.meta["origin"]), [user for user in table.users if user > node]
        if later and kind.requires_grad and kind.dtype.itemsize >= 4:  # narrow sums would round at every row
            with graph.inserting_before(node):
                both = graph.call_function(vocabulary.tied_embedding, args)
                both.meta = node.meta
                rows, passed_on = take_apart(both, 2)
            replace(table, passed_on, later)
            replace(node, rows, [*node.users])
            graph.erase_node(node)
