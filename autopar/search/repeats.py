"""Finds the runs of equal blocks, by comparing their nodes one by one.

Blocks are equal if they have the same calls on the same types, wired alike, and each takes from the block before it
what that one takes from its own predecessor. Module paths only say where to look. So layers with alternating masks form
a body of two, and a dense first layer stays out of the run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from autopar.ir.graph import is_parameter, operands, stored_type
from autopar.ir.repeats import Repeat, numbered_module

_LEAST_COPIES = 4  # the first, the last, and one that stands for another
_LONGEST_BODY = 8  # blocks
_FLAGS = frozenset({"random", "region", "lazy", "by_data"})


class BlockNodes(NamedTuple):
    """The searched nodes of one block. Two with equal keys differ at most in which of the `inputs` they read."""

    path: str
    nodes: list[Node]
    parameters: list[Node]
    inputs: list[Node]
    key: Hashable


def _block_of(node: Node) -> str | None:
    return numbered_module(node.meta.get("module", ""))


def _lists_of_blocks(nodes: Sequence[Node]) -> Iterator[list[tuple[str, list[Node]]]]:
    """What a list's owner does between two blocks, such as a residual sum, goes with the block before."""
    blocks: list[tuple[str, list[Node]]] = []
    for path, group in itertools.groupby(nodes, _block_of):
        if path:
            blocks.append((path, [*group]))
        elif blocks:
            blocks[-1][1].extend(group)
    for _, group_of_blocks in itertools.groupby(blocks, lambda block: block[0].rstrip("0123456789")):
        *others, (path, last) = group_of_blocks
        if others:
            between, after = (sum(_block_of(x) is None for x in each) for each in (others[-1][1], last))
            yield [*others, (path, last[: len(last) - max(after - between, 0)])]


def _segment(path: str, nodes: list[Node], searched: Collection[Node], form: Callable[[Node], Hashable]) -> BlockNodes:
    places: dict[Node, Hashable] = {node: at for at, node in enumerate(nodes)}
    parameters, inputs = list[Node](), list[Node]()
    for value in (x for node in nodes for x in node.all_input_nodes if x not in places):
        is_own = _block_of(value) == path and all(_block_of(user) == path for user in value.users)
        if value not in searched:  # a mask that blocks share tells those apart that have another
            places[value] = "its own side value" if is_own else value
        elif is_own and is_parameter(value) and all(user in places for user in value.users):
            places[value] = "parameter", len(parameters), stored_type(value)
            parameters.append(value)
        else:
            places[value] = "input", len(inputs)
            inputs.append(value)
    key = tuple((form(node), _FLAGS.intersection(node.meta), *map(places.get, operands(node))) for node in nodes)
    return BlockNodes(path, nodes, parameters, inputs, key)


def _repeat(bodies: Sequence[Sequence[BlockNodes]]) -> Repeat | None:
    """Of as many of these equal bodies as take their inputs alike."""
    copies = [
        [*(x for each in body for x in each.nodes), *(x for each in body for x in each.parameters)] for body in bodies
    ]
    places = {node: (number, at) for number, copy in enumerate(copies) for at, node in enumerate(copy)}

    def wiring(number: int) -> list[object]:
        """An input is made outside the run, or so many copies back."""
        inputs = (x for segment in bodies[number] for x in segment.inputs)
        return [(number - places[x][0], places[x][1]) if x in places else x for x in inputs]

    first = wiring(1)
    inner = [each for each in first if isinstance(each, tuple)]
    count = next((number for number in range(2, len(bodies)) if wiring(number) != first), len(bodies))
    own = [[at for at, each in enumerate(x) if isinstance(each, tuple) and not each[0]] for x in (wiring(0), first)]
    if count < _LEAST_COPIES or own[0] != own[1] or any(back not in (0, 1) for back, _ in inner):
        return None
    paths = [[segment.path for segment in body] for body in bodies[:count]]
    return Repeat(copies[:count], paths, sorted({at for back, at in inner if back}))


def find_repeats(nodes: Sequence[Node], searched: Collection[Node], form: Callable[[Node], Hashable]) -> list[Repeat]:
    """`nodes` are the searched ones but for placeholders. `form` is equal for nodes that make the same call."""
    found = []
    for blocks in _lists_of_blocks(nodes):
        if len(blocks) < _LEAST_COPIES or len({path for path, _ in blocks}) < len(blocks):
            continue
        segments, numbers = [_segment(*block, searched, form) for block in blocks], dict[Hashable, int]()
        keys, start = [numbers.setdefault(each.key, len(numbers)) for each in segments], 0
        while start < len(keys):
            runs = []
            for size in range(1, _LONGEST_BODY + 1):
                ats = range(start, len(keys) - size + 1, size)
                end = next((at for at in ats if keys[at : at + size] != keys[start : start + size]), ats.stop)
                runs.append([segments[at : at + size] for at in range(start, end, size)])
            runs = sorted((x for x in runs if len(x) >= _LEAST_COPIES), key=lambda run: -len(run) * len(run[0]))
            repeat = next(filter(None, map(_repeat, runs)), None)
            found += [repeat] if repeat else []
            start += sum(map(len, repeat.paths)) if repeat else 1
    return found
