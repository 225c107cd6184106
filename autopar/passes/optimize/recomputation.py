"""Frees gathered values and chosen activations after the forward pass, for the backward pass to make again.

w = reshard shard         w = reshard shard       # an all-gather
y = linear(x, w)     ->   y = linear(x, w)
                          free, and in backward gather again w
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from autopar.ir import nodes as ir
from autopar.ir.sharded_graph import ShardedGraph
from autopar.passes.optimize.schedule import Schedule
from autopar.runtime.kernels import vocabulary
from autopar.search.target import Target


class _Freer:
    """Places each Free behind the last node that saves what it frees."""

    def __init__(self, order: Schedule) -> None:
        self._order, self._users = order, ir.users(order.nodes)
        self._makers = ir.producers(order.nodes)
        self.replayed: set[ir.Node] = set()

    def _saves(self, node: ir.Node) -> Sequence[ir.Value]:
        if node in self.replayed:
            return ()
        if isinstance(node, ir.Op):
            return [node.inputs[number] for number in node.saves]
        return (
            node.sources
            if isinstance(node, ir.Free)
            else node.inputs
            if isinstance(node, ir.Linears | ir.Compiled | ir.Tiled)
            else ()
        )

    @staticmethod
    def _aliases(node: ir.Node, value: ir.Value) -> Sequence[ir.Value]:
        """The results of `node` that may share the memory of its input `value`."""
        if isinstance(node, ir.Op):
            hands_on = node.signature.target is vocabulary.tied_embedding and value is node.inputs[0]
            return node.outputs if node.is_view else node.outputs[1:] if hands_on else ()
        reshard = node.reshard if isinstance(node, ir.Start | ir.Wait) else node
        return node.outputs if isinstance(reshard, ir.Reshard) and not reshard.routes[0] else ()

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """The nodes that are not replayed themselves and save `value`, or a view of it."""
        found = [user for user in self._users[value] if value in self._saves(user)]
        aliases = (x for user in self._users[value] for x in self._aliases(user, value))
        return found + [reader for alias in aliases for reader in self.readers(alias)]

    def free(self, replay: list[ir.Node], read: dict[ir.Value, list[ir.Node]], label: str, last: ir.Node) -> ir.Free:
        sources = [x for x in ir.free_values(replay) if x.layout]
        readers = [*dict.fromkeys(itertools.chain(*read.values()))]
        free = ir.Free([*sources, *read], [], label, replay=replay, sources=sources, values=[*read], readers=readers)
        self._order.put_after(self._order.last([last, *readers]), free)
        for value in sources:
            self._users[value].append(free)
        return free

    def recompute(self, nodes: list[ir.Node], label: str) -> bool:
        """`nodes` may run again. A reshard among them does only if an operator of the block needs its result."""
        block = nodes[0].block
        read = {
            value: readers
            for value in ir.producers(nodes)
            if value.layout and (readers := [x for x in self.readers(value) if x.block == block and not x.reruns])
        }
        if replay := ir.needed_for(read, nodes, lambda node: isinstance(node, ir.Op | ir.Linears | ir.Compiled)):
            self.replayed.update(replay)
            self.free(replay, read, label, replay[-1])
        return bool(replay)

    def offload(self, value: ir.Value, maker: ir.Node) -> ir.Free | None:
        """With its views, one of which may be a copy. Its maker may have saved it too."""
        values = self._with_aliases(value)
        readers = [*self.readers(value), *([maker] if isinstance(maker, ir.Op | ir.Compiled) else [])]
        if not (readers := [node for node in readers if node not in self.replayed]):
            return None
        last = self._order.last([*readers, *(self._makers[x] for x in values)])
        free = self.free([], dict.fromkeys(values, readers), maker.module, last)
        free.offloads = True
        return free

    def _with_aliases(self, value: ir.Value) -> list[ir.Value]:
        aliases = (x for user in self._users[value] for x in self._aliases(user, value) if x.layout)
        return [value, *(x for alias in aliases if self.readers(alias) for x in self._with_aliases(alias))]


def _offload_saved_tensors(order: Schedule, graph: ShardedGraph, freer: _Freer) -> list[ir.Free]:
    """Backward starts to bring each one back as soon as the one that it needs before has arrived."""
    frees: list[ir.Free] = []
    for value, maker in ir.producers(order.nodes).items():
        reshard = maker.reshard if isinstance(maker, ir.Wait) else maker
        is_freed = maker in freer.replayed or (isinstance(reshard, ir.Reshard) and reshard.handling.regathered)
        is_alias = isinstance(reshard, ir.Reshard) and not reshard.routes[0]
        if value.name in graph.offloaded and value.layout and not (value.is_weight or is_freed or is_alias):
            frees += filter(None, [freer.offload(value, maker)])
    for earlier, later in itertools.pairwise(sorted(frees, key=order.__getitem__)):
        later.prefetch = earlier
    return frees


def _memory_outcomes(order: Schedule, offloads: Sequence[ir.Free], target: Target) -> list[ir.Outcome]:
    outcomes = []
    if tiled := [node for node in order if isinstance(node, ir.Tiled)]:
        lengths = " or ".join(f"{length:,}" for length in sorted({node.length for node in tiled}))
        outcomes.append(
            ir.Outcome("run in tiles", True, f"{len(tiled)} runs of operators, {lengths} positions at a time")
        )
    if offloads or target.offloads_activations:
        idle = "the step fits without it" if target.hardware.device != "cpu" else "the ranks compute on the host"
        detail = ir.counted(len(offloads), "saved tensor") if offloads else idle
        outcomes.append(ir.Outcome("offload activations to the host", bool(offloads), detail))
    return outcomes


def free_saved_tensors(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    nodes, freer, blocks = order.nodes, _Freer(order), collections.defaultdict(list)
    for node in nodes:
        if node.reruns and node.block is not None:
            blocks[node.block].append(node)
    count = sum(freer.recompute(members, graph.blocks[block]) for block, members in blocks.items())
    gathers = []
    for node in reversed(nodes):  # the source of a later gather may be the result of an earlier one
        reshard = node.reshard if isinstance(node, ir.Wait) else node
        if isinstance(reshard, ir.Reshard) and reshard.handling.regathered and node not in freer.replayed:
            read = {value: freer.readers(value) for value in node.outputs}
            if any(read.values()):
                gathers.append(freer.free([reshard], read, reshard.module, node))
                gathers[-1].regathers = True
    for earlier, later in itertools.pairwise(sorted(gathers, key=order.__getitem__)):
        later.prefetch = earlier
    unasked = "the step fits without it, and neither recompute=True nor the model asks for it"
    unasked = unasked if target.recompute == "auto" else "no block is marked for it, or saves anything to recompute"
    again = ir.counted(len(gathers), "gather") if gathers else "the plan keeps all that it gathers until backward"
    return [
        ir.Outcome("recompute activations", bool(count), ir.counted(count, "block") if count else unasked),
        ir.Outcome("free gathered tensors, and gather them again", bool(gathers), again),
        *_memory_outcomes(order, _offload_saved_tensors(order, graph, freer) if graph.offloaded else [], target),
    ]
