"""Cuts a graph's operators, in order, into chunks that a pipeline's stages take in turn."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from autopar.ir.graph import is_parameter, name_of, operands, producer
from autopar.ir.repeats import Fold
from autopar.ir.schedules import ChunkCost, TimeSlot, most_in_flight, order_of, schedule_name, simulate
from autopar.search.propagate import results

MAX_MICROBATCHES = 1 << 16
_MAX_CANDIDATES = 400
_TOO_FULL = 1e6


class Scheduled(NamedTuple):
    """A step's time under a schedule, and how much of it a stage idles on average."""

    schedule: str
    step_seconds: float
    idle_seconds: float


@dataclass(frozen=True)
class Stages:
    """A pipeline's partition of the graph. With more chunks than stages, it is interleaved.

    Gradient accumulation is one stage on no axis.
    """

    axis: int | None
    count: int
    edges: tuple[int, ...]  # where each chunk starts among the searched operators, and where the last one ends
    owners: Mapping[str, int]  # each parameter's stage
    microbatches: int
    stepping: bool  # planned for `train_step`
    whole_batch_because: str = ""
    labels: tuple[str, ...] = ()  # of the chunks
    zero_bubble: bool = False
    costs: tuple[ChunkCost, ...] = ()  # a plan of the first release has none
    compared: tuple[Scheduled, ...] = ()  # the schedules that were weighed, each with its own cut

    @staticmethod
    def single(num_operators: int, parameters: Iterable[str], microbatches: int, why_whole: str = "") -> Stages:
        return Stages(None, 1, (0, num_operators), dict.fromkeys(parameters, 0), microbatches, True, why_whole)

    @property
    def num_chunks(self) -> int:
        return len(self.edges) - 1

    @property
    def schedule(self) -> str:
        return schedule_name(self.count, self.num_chunks, self.microbatches, self.zero_bubble)

    def in_flight(self, chunk: int) -> int:
        order = order_of(self.schedule, chunk % self.count, self.count, self.num_chunks, self.microbatches)
        return most_in_flight(order, chunk)

    def timeline(self) -> list[list[TimeSlot]]:
        """What each stage does when, as predicted."""
        return simulate(self.schedule, self.count, self.microbatches, self.costs) if self.costs else []


@dataclass(frozen=True)
class Loads:
    """Costs per operator, or for `crossing_seconds` per cut. Seconds and activations are for one microbatch."""

    seconds: np.ndarray
    resting_bytes: np.ndarray  # held all the time, unlike the activations in `saved_bytes`
    saved_bytes: np.ndarray
    crossing_seconds: np.ndarray
    heavy: np.ndarray
    forward_seconds: np.ndarray
    weight_seconds: np.ndarray  # of the gradients that a zero-bubble schedule can put off


def balance(loads: Loads, num_chunks: int, num_stages: int, microbatches: int, limit: int, last_cut: int) -> list[int]:
    """The edges up to `last_cut` that fit, and make the slowest chunk fastest, its sends included."""
    count = len(loads.seconds)
    windows = np.array_split(np.arange(1, last_cut + 1), min(_MAX_CANDIDATES, max(last_cut, 1)))
    at = np.array([0, *(window[np.argmin(loads.crossing_seconds[window])] for window in windows if len(window)), count])

    def between(values: np.ndarray) -> np.ndarray:
        totals = np.concatenate([[0], np.cumsum(values)])[at]
        return totals[None] - totals[:, None]

    crossing = loads.crossing_seconds[at]
    seconds = between(loads.seconds) + crossing[None] + crossing[:, None]
    # A chunk without a heavy operator is a last resort.
    seconds += (between(loads.heavy) == 0) * (2 * loads.seconds.sum() + 2 * crossing.max())
    seconds[np.tril_indices(len(at), -1)] = np.inf
    best, choices = np.where(at == 0, 0.0, np.inf), []
    for chunk in range(num_chunks):
        size = between(loads.resting_bytes) + between(loads.saved_bytes) * min(microbatches, num_chunks - chunk)
        costs = seconds + _TOO_FULL * np.maximum(size * num_chunks / num_stages / limit - 1, 0)
        # A high power stands for the maximum, and still evens out the chunks that are not the slowest.
        totals = best[:, None] + (costs / max(loads.seconds.sum(), 1e-12)) ** 8
        best = totals.min(0)
        choices.append(totals.argmin(0))
    path = [len(at) - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return [int(at[index]) for index in reversed(path)]


def follow(operators: Sequence[Node], owners: Mapping[str, int], num_stages: int, crossing: np.ndarray) -> list[int]:
    """Edges that put each operator on the stage that owns its parameters, as an earlier plan has placed them."""
    edges, seen, previous = [0], set(), 0
    for at, node in enumerate(operators):
        for name in (name_of(x) for x in node.all_input_nodes if is_parameter(x)):
            if name in owners and name not in seen:
                seen.add(name)
                while (len(edges) - 1) % num_stages != owners[name]:
                    low = min(max(previous + 1, edges[-1]), at)
                    edges.append(low + int(np.argmin(crossing[low : at + 1])))
                previous = at
    last = max(previous + 1, edges[-1]) if len(edges) % num_stages else 0
    return [*edges, *[min(last, len(operators))] * (-len(edges) % num_stages), len(operators)]


def on_axis(per_axis: Sequence[object], axis: int | None, entry: object) -> tuple[Any, ...]:
    """A mesh, layout or coordinate with `entry` for the pipeline's axis."""
    return tuple(entry if at == axis else each for at, each in enumerate(per_axis))


def chunks_of(operators: list[Node], edges: Sequence[int]) -> list[list[Node]]:
    return [operators[start:stop] for start, stop in itertools.pairwise(edges)]


def reading_stages(chunks: Sequence[Sequence[Node]], num_stages: int) -> dict[Node, list[int]]:
    """For any value, the stage of each operator that reads it, in order."""
    found = collections.defaultdict(list)
    for chunk, nodes in enumerate(chunks):
        for value in (x for node in nodes for x in node.all_input_nodes):
            found[value].append(chunk % num_stages)
    return found


class Crossings:
    """The values that operators make before each position, and that operators from it on still read."""

    def __init__(self, operators: Sequence[Node], fold: Fold) -> None:
        position, distinct = {node: at for at, node in enumerate(operators)}, dict[Node, int]()
        lives = [
            (distinct.setdefault(fold(x), len(distinct)), at, max([at, *(position.get(user, at) for user in x.users)]))
            for at, node in enumerate(operators)
            for x in filter(None, results(node))
        ]
        self._values, self._length = [*distinct], len(operators) + 1
        self._numbers, self._made, self._last_read = np.array(lives, dtype=int).reshape(-1, 3).T

    def costs(self, cost: Callable[[Node], float]) -> np.ndarray:
        """Their total `cost` at each position."""
        sizes = np.array([*map(cost, self._values)], dtype=float)[self._numbers]
        starts, ends = (np.bincount(at + 1, sizes, self._length) for at in (self._made, self._last_read))
        return np.cumsum(starts - ends)


def crossing_values(operators: Sequence[Node], edge: int) -> list[Node]:
    """What the operators before `edge` make and later ones read. A stage in between hands it on."""
    later = {x for node in operators[edge:] for x in operands(node)}
    return [value for node in operators[:edge] for value in results(node) if value in later]


def chunk_of(value: Node, operators: Sequence[Node], edges: Sequence[int]) -> int | None:
    """The chunk that makes `value`. None for a placeholder or an unsearched value, which every stage has."""
    node = producer(value)[0]
    return int(np.searchsorted(edges, operators.index(node), side="right")) - 1 if node in operators else None
