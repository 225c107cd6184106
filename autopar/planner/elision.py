"""Shortens the runs of equal blocks for a dry run, where the plan treats them alike too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from autopar.ir.graph import is_operator, is_parameter, name_of, type_of
from autopar.ir.repeats import Elision, Repeat
from autopar.search.propagate import Analysis
from autopar.search.solve import Solution


class Shortened(NamedTuple):
    """Each node that is left out, with the one that its readers take in its place, and how the rest is counted."""

    stand_ins: dict[Node, Node]
    elisions: list[Elision]


class Treatments:
    """All that a solution says of a node, in a form that is equal for nodes that it treats alike."""

    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        self._reruns = frozenset().union(*(block.operators for block in solution.recomputed))
        self._in_blocks = self._reruns.union(*(block.others for block in solution.recomputed))
        self.offloads = bool(solution.offloaded)
        self._tiled = frozenset().union(*solution.tiled)

    def of(self, nodes: Sequence[Node]) -> list[Any]:
        solution, names = self._solution, [node.name for node in nodes]
        stored = [solution.storage[name_of(node)] for node in nodes if node.op == "placeholder"]
        chosen = ([*map(table.get, names)] for table in (solution.shardings, solution.hubs))
        sets = solution.regathered, self._reruns, self._in_blocks, self._tiled
        marked = ([*map(each.__contains__, names)] for each in sets)
        return [stored, *chosen, *marked]


def _runs(repeat: Repeat, treatments: Treatments, operators: Collection[Node]) -> list[list[int]]:
    """The numbers of consecutive copies that are treated alike, and lie wholly among `operators`."""
    ends = [at for at, x in enumerate(repeat.copies[0]) if is_operator(x)]
    within = [n for n, copy in enumerate(repeat.copies) if copy[ends[0]] in operators and copy[ends[-1]] in operators]
    return [[*run] for _, run in itertools.groupby(within, lambda number: treatments.of(repeat.copies[number]))]


def shorten(
    analysis: Analysis, treatments: Treatments, operators: Sequence[Node], eager: Collection[Node], bucket_bytes: int
) -> Shortened:
    """`eager` are the outputs that are resharded as they leave. A stretch is long enough to fill a bucket."""
    found, chosen = Shortened({}, []), set(operators)
    # Copies to and from the host overlap other blocks' work, so memory need not grow evenly.
    for repeat in () if treatments.offloads else analysis.fold.repeats:
        size = sum(type_of(x).nbytes for x in repeat.copies[0] if is_parameter(x))
        stretch = max(math.ceil(bucket_bytes / size), 1) if size else 1
        for run in _runs(repeat, treatments, chosen):
            parts = [run[at : at + stretch] for at in range(0, len(run) - stretch + 1, stretch)]
            if len(parts) < 4:
                continue
            copies = [repeat.copies[number] for part in parts[2:-1] for number in part]
            models = itertools.cycle(repeat.copies[number] for number in parts[1])
            stand_ins = {
                a: b for copy, like in zip(copies, models, strict=False) for a, b in zip(copy, like, strict=True)
            }
            readers = {user for node in stand_ins for user in node.users}.difference(
                stand_ins, repeat.copies[parts[-1][0]]
            )
            if all(user.op == "output" for user in readers) and stand_ins.keys().isdisjoint(eager):
                paths = [[path for number in part for path in repeat.paths[number]] for part in parts]
                found.stand_ins.update(stand_ins)
                found.elisions.append(Elision(paths[0], paths[1], paths[2:-1], paths[-1]))
    return found
