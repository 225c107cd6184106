"""Hands each block to torch.compile, with its collectives. Equal blocks are compiled once.

y = linear(rms_norm(x, g), w)
z = add(x, all_reduce(y))      ->   z = region(x, g, w)
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from autopar._torch import OpOverload
from autopar.capture.program import Program
from autopar.ir.graph import ancestors, is_opaque, needs_gradient, operands, producer, replace
from autopar.passes.lower.local_call import Rank
from autopar.passes.optimize.overlap_products import is_parameter, overlap_products
from autopar.rules.custom import USER_RULES
from autopar.runtime.comm.collectives import Network
from autopar.runtime.kernels import fused, vocabulary
from autopar.runtime.nodes.region import Code, Region, make_code
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.search.memory.blocks import numbered_module
from autopar.search.solve import Recomputed

aten = torch.ops.aten
# A lookup gains nothing, and may add its gradient into another in place. A recurrent layer would be unrolled.
_KEPT_OUT = (aten.embedding.default, aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_OURS = (fused.rotate, vocabulary.cross_entropy, vocabulary.label_weights, vocabulary.pick)
# Inductor fuses these better when they are spelt out.
_SPELT_OUT: dict[Any, Any] = {fused.rms_norm: fused.plain_rms_norm, fused.rotate: fused.plain_rotate}


def _is_compilable(origin: Node) -> bool:
    """It goes by the captured operator, and not by one rank's share of it, so that all ranks cut alike."""
    target = origin.target
    known = (isinstance(target, OpOverload) and target not in USER_RULES) or target in _OURS
    plain = bool(origin.meta["type"]) and not is_opaque(origin) and "random" not in origin.meta
    return known and plain and target not in _KEPT_OUT


def _side_branches(program: Program) -> dict[Node, list[int]]:
    """The results that an operator leads to, if no gradient comes to it from the loss, or else the first result.

    A compiled backward runs whole, so an unused head would cost its share of it.
    """

    results = operands(program.graph.output_node())[: program.num_results]
    main = ancestors(
        [results[program.loss]] if program.loss is not None else [*filter(needs_gradient, results)][:1], needs_gradient
    )
    branches = collections.defaultdict(list)
    for number, result in enumerate(results):
        for node in ancestors([result], lambda x: needs_gradient(x) and x not in main):
            branches[node].append(number)
    return branches


class _Cutter:
    """A region lies in one block and on one branch. It is recomputed as a whole or not at all."""

    def __init__(self, program: Program, recomputed: Sequence[Recomputed]) -> None:
        self._branches = _side_branches(program)
        self._fates = {
            name: (number, again)
            for number, block in enumerate(recomputed)
            for again, names in ((True, block.operators), (False, block.others))
            for name in names
        }

    def _fate(self, node: Node) -> tuple[int, bool]:
        node = producer(node)[0]
        if isinstance(node.target, LocalReshard):
            return self._fate(node.all_input_nodes[1])
        return self._fates.get(node.meta["origin"].name, (-1, False)) if "origin" in node.meta else (-1, False)

    def place(self, node: Node) -> Any:
        """What the nodes of one region have in common, or None for a node that stays outside."""
        if "origin" in node.meta:
            origin = node.meta["origin"]
            place = numbered_module(node.meta["module"]), self._fate(node), self._branches.get(origin)
            return place if _is_compilable(origin) else None
        if (
            not isinstance(change := node.target, LocalReshard)
            or change.handling.of_parameters
            or change.handling.regathered
        ):
            return None
        if not node.users or (reader := min(node.users)).op == "output":
            return self.place(producer(node.all_input_nodes[1])[0])
        place = self.place(reader)
        return None if place and self._fate(node)[1] > place[1][1] else place

    def runs(self, graph: Graph) -> list[list[Node]]:
        """A parameter's change ends no run. It moves ahead of the run, as does all else that does not read it."""
        runs: list[list[Node]] = [[]]
        members: set[Node] = set()
        current = None
        for node in graph.nodes:
            reads_run = any(x in members for x in node.all_input_nodes)
            place = current if reads_run and node.target is operator.getitem else self.place(node)
            if place != current and (place or reads_run or "origin" in node.meta):
                runs.append([])
                members, current = set(), place
            if place:
                runs[-1].append(node)
                members.add(node)
        return [run for run in runs if sum("origin" in node.meta for node in run) > 2]


def _is_view(node: Node) -> bool:
    return bool(producer(node)[0].meta.get("view"))


def _extract(step: Node, run: list[Node], inputs: list[Node], outputs: list[Node]) -> Graph:
    """The run as a graph, in which nothing names its place in the model."""
    part = Graph()
    twins = {x: part.placeholder(f"x{number}") for number, x in enumerate([step, *inputs])}
    for x in filter(is_parameter, inputs):
        twins[x].meta["role"] = "parameter"

    def twin(x: Node) -> Node:
        return twins.get(x) or part.call_method("group", (twins[step], x.args[1], ""))

    for number, node in enumerate(run):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), twin)
        twins[node] = part.create_node(node.op, _SPELT_OUT.get(node.target, node.target), args, kwargs, f"v{number}")
        twins[node].meta = dict(node.meta)
    part.output([twins[node] for node in outputs])
    return part


def _sources(output: Node, inside: set[Node], inputs: list[Node]) -> list[int]:
    read = {x for node in ancestors([output], inside.__contains__) for x in node.all_input_nodes}
    return [number for number, x in enumerate(inputs) if x in read]


def _identity(part: Graph, network: Network) -> Any:
    """Equal for parts that do the same on this rank."""

    def doing(node: Node) -> Any:
        if isinstance(node.target, LocalReshard):
            return tuple(way.outline(network) for way in (node.target.moves[0].forward, node.target.moves[0].backward))
        return node.target, "origin" in node.meta and node.meta["origin"].meta["type"]

    return tuple((doing(node), repr((node.args, node.kwargs))) for node in part.nodes)


def compile_regions(
    graph: Graph, program: Program, rank: Rank, recomputed: Sequence[Recomputed], known: dict[Any, Code]
) -> None:
    """`known` holds the code of earlier regions, which may be another graph's."""
    step, network = next(iter(graph.nodes)), Network(rank.mesh, rank.coordinate, rank.device, direct=False)
    for run in _Cutter(program, recomputed).runs(graph):
        inside = set(run)
        sources = dict.fromkeys(x for node in run for x in node.all_input_nodes if x not in inside and x is not step)
        inputs = [x for x in sources if x.op != "call_method"]
        # Views that leave are taken outside, since torch mishandles results that share memory.
        views: list[Node] = []
        for node in reversed(run):
            if _is_view(node) and any(user not in inside or user in views for user in node.users):
                views.append(node)
        outputs = [x for x in run if x not in views and any(user not in inside or user in views for user in x.users)]
        if not outputs:
            continue
        part = _extract(step, run, inputs, outputs)
        if (key := _identity(part, network)) not in known:
            if not recomputed:
                overlap_products(part)
            known[key] = make_code(
                GraphModule(torch.nn.Module(), part).forward, rank.mesh, rank.coordinate, rank.device
            )
        operators = [node for node in run if "origin" in node.meta]
        last = max(operators, key=lambda x: (needs_gradient(x.meta["origin"]), x))
        label = numbered_module(last.meta["module"]) or last.meta["module"]
        with graph.inserting_after(run[-1]):
            region = Region(known[key], label, [_sources(x, inside, inputs) for x in outputs])
            call = graph.call_function(region, (step, *inputs))
        call.meta = last.meta | {"operands": inputs, "saves_operands": True, "view": False}
        for node in views:
            call.append(node)
        for number, node in enumerate(outputs):
            with graph.inserting_after(call):
                replace(node, graph.call_function(operator.getitem, (call, number)), [*node.users])
        for node in (*reversed(run), *sources):
            if not node.users and (node in inside or node.op == "call_method"):
                graph.erase_node(node)
