"""Puts in the fused operators that the search has chosen.

logits = linear(x, w)                      loss = head_loss(x, w, t)
loss = sum(cross_entropy(logits, t))  ->   logits = lazy x, w                # only if the model returns them

x = embedding(w, ids)                      x, w2 = tied_embedding(w, ids)    # backward adds rows into w2's gradient
y = linear(h, w)                      ->   y = linear(h, w2)
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch

from autopar.ir import nodes as ir
from autopar.ir.layout import Shape
from autopar.ir.operators import Hole, OpSharding, Signature
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import as_planned, map_nest
from autopar.rules import factors_of
from autopar.runtime.kernels import head, vocabulary
from autopar.search.fusions import HEAD_LOSS, TIED_EMBEDDING, chunk_rows, linear_operands
from autopar.search.shardings import derive
from autopar.search.target import Target


def _outcome(graph: ShardedGraph, title: str, fusion: str, fused: list[ir.Op]) -> list[ir.Outcome]:
    names = ", ".join(node.module or "the model" for node in fused)
    return [ir.Outcome(title, bool(fused), names or graph.unfused[fusion])]


def _is_part(node: object, fusion: str) -> bool:
    return isinstance(node, ir.Op) and node.sharding.fusion == fusion


def fused_node(target: object, args: list[object], outputs: list[ir.Value], like: ir.Op, mesh: Shape) -> ir.Op | None:
    """An operator on values as they are laid out, which splits on the axes that `like` does, if its rule allows."""
    inputs, numbers = [x for x in args if isinstance(x, ir.Value)], itertools.count()
    holes, kinds = map_nest(tuple(args), ir.Value, lambda _: Hole(next(numbers))), tuple(x.type for x in inputs)
    op = Signature(target, holes, {}, kinds, tuple(x.type for x in outputs), len(outputs) == 1)
    sharding = OpSharding(tuple(x.layout for x in inputs), tuple(x.layout for x in outputs), like.sharding.splits)
    found = derive(planned := as_planned(op), factors_of(planned), as_planned(sharding), mesh)
    return found and ir.Op(inputs, outputs, like.module, signature=op, sharding=sharding._replace(splits=found.splits))


def fuse_head_loss(graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    makers, users, fused = ir.producers(graph.nodes), ir.users(graph.nodes), []
    for loss in [x for x in graph.nodes if _is_part(x, HEAD_LOSS)]:
        if not isinstance(loss, ir.Op) or loss.signature.target is not vocabulary.cross_entropy:
            continue
        reader: Any = next(iter(users[loss.outputs[0]]), None)
        weighs = reader if _is_part(reader, HEAD_LOSS) and len(reader.inputs) == 2 else None
        chain: list[Any] = [*users[(weighs or loss).outputs[0]], loss]
        while _is_part(chain[-1], HEAD_LOSS) and not linear_operands(chain[-1].signature):
            chain.append(makers.get(chain[-1].inputs[0]))
        # A pipeline's cut or an edited plan may have parted them.
        if not all(_is_part(x, HEAD_LOSS) for x in chain) or chain[0] is loss:
            continue
        total, linear = chain[0], chain[-1]
        leaving = [x for node in chain[2:] for x in users[node.outputs[0]] if x not in chain]
        unmade = [*reversed(chain[2:]), *leaving]
        x, weight, bias = (None if n is None else linear.inputs[n] for n in linear_operands(linear.signature) or ())
        _, labels, classes, *settings = loss.signature.arguments(loss.inputs)[0]
        least_rows, _ = chunk_rows(
            as_planned(linear.signature), as_planned(linear.sharding), graph.mesh, target.hardware
        )
        flipped = linear.signature.target is torch.ops.aten.addmm.default
        args = [x, weight, bias, labels, classes, weighs and weighs.inputs[1], flipped, least_rows, *settings]
        if not (new := fused_node(head.head_loss, args, total.outputs, linear, graph.mesh)):
            continue
        fused.append(new)
        bodies = {x: ir.needed_for([x], unmade) for x in graph.outputs}
        lazy = [ir.Lazy(linear.inputs, [x], linear.module, body=body) for x, body in bodies.items() if body]
        at = graph.nodes.index(total)
        graph.nodes[at : at + 1] = [new, *lazy]
        graph.nodes = [node for node in graph.nodes if node not in (loss, weighs, *unmade)]
    return _outcome(graph, "fuse the head with its loss", HEAD_LOSS, fused)


def tie_embeddings(graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    fused = []
    for at, lookup in enumerate(graph.nodes):
        if isinstance(lookup, ir.Op) and _is_part(lookup, TIED_EMBEDDING) and lookup.inputs[0].is_weight:
            (table, indices), padding_idx = lookup.inputs, (*lookup.signature.args, -1)[2]
            handed_on, args = dataclasses.replace(table), [table, indices, 0, padding_idx]
            new = fused_node(vocabulary.tied_embedding, args, [*lookup.outputs, handed_on], lookup, graph.mesh)
            assert new, "it splits as any embedding does"
            fused.append(new)
            graph.nodes[at] = new
            for later in graph.nodes[at + 1 :]:
                for node in (later, *(later.body if isinstance(later, ir.Lazy) else ())):
                    node.inputs = [handed_on if x is table else x for x in node.inputs]
    return _outcome(graph, "one gradient for a tied embedding", TIED_EMBEDDING, fused)
