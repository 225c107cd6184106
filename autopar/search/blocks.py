"""Cuts the graph into blocks for activation checkpointing, and says which operators of a block would run again."""

from __future__ import annotations

import functools
import itertools
import posixpath
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np
from torch.fx import Node

from autopar.cost.saved import SavedTensors
from autopar.ir.graph import (
    ancestors,
    is_lazy,
    is_opaque,
    is_parameter,
    module_of,
    operands,
    producer,
    result_types,
    type_of,
)
from autopar.ir.repeats import numbered_module
from autopar.search.propagate import HEAVY, Analysis, results
from autopar.search.stages import Crossings
from autopar.search.tiles import Stretch

# A block that saves less than this many times the bytes that leave it is too small to be worth a checkpoint.
_SMALL = 8


class Recomputed(NamedTuple):
    """Operators that run again in the backward pass: a `whole` block, or its cheap ones."""

    label: str
    whole: bool
    operators: frozenset[str]
    others: frozenset[str]  # the rest of the block


class Block:
    """Consecutive operators that activation checkpointing treats as one unit."""

    def __init__(self, nodes: Sequence[Node], analysis: Analysis, saved_tensors: SavedTensors) -> None:
        self.nodes, self._analysis, self._saved_tensors = nodes, analysis, saved_tensors
        self.marked = "region" in nodes[0].meta  # by the model itself
        self.values = [x for node in nodes for x in (node, *node.all_input_nodes)]
        self.parameters = [*dict.fromkeys(x for x in self.values if x.op == "placeholder" and is_parameter(x))]
        self.first_equal = self  # among the middle copies of a Repeat
        self._names: dict[tuple[Block, frozenset[Node]], frozenset[str]] = {}
        self._recomputed: dict[tuple[Block, frozenset[Node]], Recomputed] = {}

    def names(self, model: Block, nodes: frozenset[Node]) -> frozenset[str]:
        """Those of this block's counterparts of nodes in an equal one."""
        if (model, nodes) not in self._names:
            fold = self._analysis.fold
            shift = fold.copy_number(self.nodes[0]) - fold.copy_number(model.nodes[0])
            self._names[model, nodes] = frozenset(fold.shifted(node, shift).name for node in nodes)
        return self._names[model, nodes]

    def recomputed(self, model: Block, rerun: frozenset[Node]) -> Recomputed:
        if (model, rerun) not in self._recomputed:
            names = self.names(model, rerun)
            others = frozenset(node.name for node in self.nodes) - names
            is_whole = rerun == model.everything or any(self._analysis.kind(node) in HEAVY for node in rerun)
            self._recomputed[model, rerun] = Recomputed(self.label, is_whole, names, others)
        return self._recomputed[model, rerun]

    @functools.cached_property
    def label(self) -> str:
        paths = [module_of(node) for node in self.nodes if self._analysis.kind(node) in HEAVY]
        paths = paths or [module_of(node) for node in self.nodes]
        common = posixpath.commonpath([path.replace(".", "/") for path in {*paths}]).replace("/", ".")
        return common if numbered_module(common) or paths[0] == paths[-1] else f"{paths[0]} to {paths[-1]}"

    def _saved_values(self) -> Iterable[Node]:
        for node in self.nodes:
            saved = self._saved_tensors[node]
            yield from (operands(node)[number] for number in saved.operands)
            yield from (value for number in saved.results if (value := results(node)[number]) is not None)

    @functools.cached_property
    def everything(self) -> frozenset[Node]:
        """Full recomputation: all that leads to a saved tensor. The last matmul is left out, as its inputs suffice."""
        inside, saved = set(self.nodes), self._saved_tensors
        ends = [node for node in self.nodes if saved[node].results or saved[node].other_bytes]
        ends += [producer(value)[0] for value in self._saved_values()]
        return frozenset(ancestors(ends, within=lambda node: producer(node)[0] in inside) & inside)

    def everything_beside(self, stretches: Sequence[Stretch]) -> frozenset[Node]:
        """The same where `stretches` run in tiles. Each saves just its inputs, and is rerun whole or not at all."""
        inside, saved = set(self.nodes), self._saved_tensors
        tiled = {node: stretch for stretch in stretches for node in stretch.dims}
        ends = [x for stretch in stretches for x in stretch.inputs]
        for node in inside - tiled.keys():
            ends += [node] if saved[node].results or saved[node].other_bytes else []
            ends += [operands(node)[number] for number in saved[node].operands]
        while True:
            found = ancestors(ends, within=lambda node: producer(node)[0] in inside) & inside
            if not (missing := {other for node in found & tiled.keys() for other in tiled[node].dims} - found):
                return frozenset(found)
            ends += missing

    @functools.cached_property
    def cheap(self) -> frozenset[Node]:
        """Selective recomputation: the cheap operators behind the min-cut that keeps the fewest bytes."""
        analysis, flow = self._analysis, nx.DiGraph()
        cheap = [n for n in self.nodes if analysis.readings[n] and analysis.kind(n) not in HEAVY and not is_opaque(n)]
        flow.add_nodes_from(["kept", "needed"])
        flow.add_edges_from(((value, "read"), "needed") for value in self._saved_values())
        for node in cheap:
            flow.add_edges_from(((x, "read"), (node, "run")) for x in operands(node))
            flow.add_edges_from(((node, "run"), (value, "made")) for value in results(node) if value is not None)
        rerun = set(cheap)
        for value in [end[0] for end in flow if end[1] == "read"]:
            free = value not in analysis.searched or is_parameter(value)
            flow.add_edge((value, "made"), (value, "read"), capacity=0 if free else type_of(value).nbytes)
            if producer(value)[0] not in rerun:
                flow.add_edge("kept", (value, "made"))
        behind = nx.minimum_cut(flow, "kept", "needed")[1][1]
        return frozenset(node for node in cheap if (node, "run") in behind)


def find_blocks(analysis: Analysis, saved_tensors: SavedTensors) -> list[Block]:
    """A block is a region that the model marks, or else a member of a list of modules, split or merged to size.

    With blocks that save `s` bytes of a total `t` and output `c`, the peak is about `s + c t / s`. So halving them
    pays where `c t < s s / 2`.
    """
    runs = np.array([not is_lazy(node) for node in analysis.operators], dtype=bool)
    nodes = [*itertools.compress(analysis.operators, runs)]
    if not nodes:
        return []
    crossing = Crossings(nodes, analysis.fold).costs(lambda x: 0 if x in analysis.weights else type_of(x).nbytes)
    saved = np.cumsum(
        [0.0, *analysis.per_operator(lambda node: saved_bytes(node, analysis, saved_tensors))[runs]]
    ).tolist()

    def pays(start: int, cut: int, stop: int) -> bool:
        return 2 * crossing[cut] * saved[-1] < (saved[stop] - saved[start]) ** 2

    def halves(start: int, stop: int) -> list[int]:
        quarter = (saved[stop] - saved[start]) / 4
        middle = [at for at in range(start + 1, stop) if saved[start] + quarter <= saved[at] <= saved[stop] - quarter]
        cut = min(middle, key=lambda at: (crossing[at], abs(saved[at] - saved[start] - 2 * quarter)), default=0)
        if "region" in nodes[start].meta or not cut or not pays(start, cut, stop):
            return [stop]
        return halves(start, cut) + halves(cut, stop)

    units = [node.meta.get("region", numbered_module(module_of(node))) for node in nodes]
    edges = [0, *(at for at in range(1, len(nodes)) if units[at] != units[at - 1]), len(nodes)]
    edges = [0, *(cut for pair in itertools.pairwise(edges) for cut in halves(*pair))]
    cuts = [0]
    for cut, stop in itertools.pairwise(edges[1:]):
        marked = "region" in nodes[cut].meta or "region" in nodes[cut - 1].meta
        if marked or saved[cut] - saved[cuts[-1]] >= _SMALL * crossing[cut] or pays(cuts[-1], cut, stop):
            cuts.append(cut)
    blocks = [Block(nodes[a:b], analysis, saved_tensors) for a, b in itertools.pairwise([*cuts, len(nodes)])]
    firsts: dict[object, Block] = {}
    for block in blocks[:-1]:
        block.first_equal = firsts.setdefault((*map(analysis.fold, block.values),), block)
    return blocks


def saved_bytes(node: Node, analysis: Analysis, saved_tensors: SavedTensors) -> float:
    saved, values = saved_tensors[node], operands(node)
    read = [values[n] for n in saved.operands if values[n] in analysis.searched and values[n] not in analysis.weights]
    made = sum(result_types(node)[number].nbytes for number in saved.results)
    return sum(type_of(value).nbytes / len(value.users) for value in read) + made + saved.other_bytes
