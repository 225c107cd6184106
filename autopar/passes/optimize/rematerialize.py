"""Frees gathered values and chosen activations after the forward pass, for the backward pass to make again.

w = all_gather(shard)         w = all_gather(shard)
y = linear(x, w)         ->   y = linear(tapes, x, w)       # saves into boxes, and hooks y to refill them
                              drop(tapes, [shard], [w])     # empties the boxes
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from autopar.cost.saved import SavedTensors
from autopar.ir.graph import ancestors, named, needs_gradient
from autopar.runtime.nodes.replay import Segment, Tapes, rerun
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.search.solve import Recomputed


@dataclass(eq=False)
class _Draft:
    segment: Segment
    members: list[Node]
    inputs: list[Node]
    values: list[Node]
    readers: list[Node]


def _change(node: Node) -> LocalReshard | None:
    target = getattr(node.target, "change", node.target)
    return target if isinstance(target, LocalReshard) else None


class _Pass:
    def __init__(self, graph: Graph, saved_tensors: SavedTensors) -> None:
        self.graph, self.saved_tensors = graph, saved_tensors
        self.step = next(iter(graph.nodes))
        self.member_of: dict[Node, _Draft] = {}
        self.reads: dict[Node, list[Segment]] = {}
        self.drops: dict[Node, _Draft] = {}
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            self.tapes = graph.call_function(Tapes, (self.step,))

    def saves(self, node: Node) -> Sequence[Node]:
        if node in self.drops:
            return self.drops[node].inputs
        if "origin" not in node.meta or node in self.member_of:
            return ()
        if "saves_operands" in node.meta:
            return node.meta["operands"]
        return [node.meta["operands"][number] for number in self.saved_tensors[node.meta["origin"]].operands]

    def readers(self, value: Node) -> list[Node]:
        """The nodes outside any segment that save `value`, or a view of it."""
        found = []
        for user in value.users:
            if value in self.saves(user):
                found.append(user)
            change = _change(user)
            if (
                user.meta.get("view")
                or user.target is operator.getitem
                or (change and not change.moves[0].forward.hops)
            ):
                found += self.readers(user)
        return found

    def recompute(self, block: Recomputed, operators: list[Node]) -> None:
        inside = set(operators)
        for node in operators:  # grows
            for user in node.users:
                if user not in inside and (user.target is operator.getitem or _change(user)):
                    inside.add(user)
                    operators.append(user)

        def near(reader: Node) -> bool:
            return reader not in inside and "origin" in reader.meta and reader.meta["origin"].name in block.others

        tensors = [node for node in sorted(inside) if not any(u.target is operator.getitem for u in node.users)]
        read = {node: readers for node in tensors if (readers := [*filter(near, self.readers(node))])}
        ends = [*read, *(node for node in inside if "origin" in node.meta)]
        members = sorted(ancestors(ends, within=inside.__contains__))
        sources = dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in inside)
        groups = [x for x in sources if x.op == "call_method"]
        inputs = [x for x in sources if x is not self.step and x not in groups]

        graph = Graph()
        twins = {x: graph.placeholder(x.name) for x in (self.step, *inputs)}
        for node in (*groups, *members):
            twins[node] = graph.node_copy(node, twins.__getitem__)
        graph.output([twins[node] for node in read])
        segment = Segment(block.label, rerun(GraphModule(torch.nn.Module(), graph).forward))
        draft = _Draft(segment, members, inputs, [*read], [*dict.fromkeys(itertools.chain(*read.values()))])
        self.member_of |= dict.fromkeys(members, draft)
        self.add(draft)

    def regather(self, node: Node, change: LocalReshard) -> _Draft | None:
        values = sorted(node.users, key=lambda user: user.args[1]) if change.handling.of_parameters else [node]  # type: ignore[arg-type, return-value]
        readers = [*dict.fromkeys(reader for value in values for reader in self.readers(value))]
        if not readers:
            return None
        inputs = node.meta.get("sources") or [node.args[1]]
        return self.add(_Draft(Segment(change.label, change.again), [], inputs, values, readers))

    def add(self, draft: _Draft) -> _Draft:
        for reader in draft.readers:
            needs = self.drops[reader].segment.needs if reader in self.drops else self.reads.setdefault(reader, [])
            needs.append(draft.segment)

        def drop(tapes: Tapes, inputs: list[torch.Tensor], values: list[torch.Tensor]) -> None:
            tapes.drop(draft.segment, inputs, values)

        with self.graph.inserting_after(max([*draft.members, *draft.readers, *draft.values])):
            self.drops[self.graph.call_function(named(drop, "drop"), (self.tapes, draft.inputs, draft.values))] = draft
        return draft

    def wrap(self, node: Node) -> None:
        origin, draft = node.meta.get("origin"), self.member_of.get(node)
        if origin is None or node.meta.get("view") or not needs_gradient(origin):
            return
        target: Any = node.target
        member_of, reads = draft.segment if draft else None, self.reads.get(node, [])

        def saving(tapes: Tapes, *args: Any, **kwargs: Any) -> Any:
            return tapes.saving(member_of, reads, functools.partial(target, *args, **kwargs))

        node.target, node.args = named(saving, target.__name__.split(".")[0]), (self.tapes, *node.args)


def rematerialize(graph: Graph, recomputed: Sequence[Recomputed], saved_tensors: SavedTensors) -> None:
    gathers = [
        (node, change)
        for node in graph.nodes
        if (change := _change(node))
        and change.handling.regathered
        and ("sources" in node.meta or change is node.target)
    ]
    if not gathers and not recomputed:
        return
    work = _Pass(graph, saved_tensors)
    made = {node.meta["origin"].name: node for node in graph.nodes if "origin" in node.meta}
    for block in recomputed:
        if operators := [made[name] for name in block.operators if name in made]:  # a stage has only some
            work.recompute(block, operators)
    for node, change in reversed(gathers):  # the source of a later gather may be the result of an earlier one
        if node not in work.member_of:
            work.regather(node, change)
    ordered = [draft.segment for node in graph.nodes if (draft := work.drops.get(node)) and not draft.members]
    for earlier, later in itertools.pairwise(ordered):
        later.prefetch = earlier
    for node in {*work.member_of, *work.reads}:
        work.wrap(node)
