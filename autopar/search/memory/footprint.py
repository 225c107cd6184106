"""Estimates the memory of a choice of layouts, block by block, and finds the cheapest ways to lower it.

The estimate only steers the search. A dry run has the last word.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from autopar.ir.graph import stored_type, type_of
from autopar.search.blocks import Block
from autopar.search.memory.block_options import BlockOptions, RematOption
from autopar.search.problem import Problem
from autopar.search.solve import Solution, stored_bytes


def _hull(ways: Sequence[RematOption]) -> list[RematOption]:
    """The first way, then each way that frees more bytes at the least price per byte."""
    hull = [ways[0]]
    while smaller := [way for way in ways if way.kept < hull[-1].kept]:
        hull.append(min(smaller, key=lambda way: (way.seconds - hull[-1].seconds) / (hull[-1].kept - way.kept)))
    return hull


class _Ladder:
    """Each block's hull, and their steps in the order to take them."""

    def __init__(self, ways: list[list[RematOption]]) -> None:
        self.ways = ways
        # Each step saves more in one block. The cheapest per byte come first, and among those the earliest block.
        steps = [
            (round(math.log(max(b.seconds - a.seconds, 1e-12) / (a.kept - b.kept)), 3), number)
            for number, hull in enumerate(ways)
            for a, b in itertools.pairwise(hull)
        ]
        self.steps = [number for _, number in sorted(steps)]


class Footprint:
    """The memory of one choice of layouts, and the cheapest ways to lower it."""

    def __init__(self, problem: Problem, solution: Solution, blocks: list[Block]) -> None:
        self.solution, self._blocks, self._constraints = solution, blocks, problem.constraints
        self._models = [block.first_equal if problem.fold.repeats else block for block in blocks]
        constraints, hardware, optimizer = problem.constraints, problem.time_model.hardware, self._constraints.optimizer
        size_of = functools.cache(lambda node: stored_bytes(node, solution, constraints))
        sizes = {node: size_of(problem.fold(node)) for node in problem.analysis.parameters.values()}
        on_host = constraints.offload * sum(optimizer.resting_bytes(n, stored_type(x)) for x, n in sizes.items())
        options = BlockOptions(problem, solution, (constraints.host_memory_limit - on_host) / max(len(blocks), 1))
        ways = {block: options.of(block, block is blocks[-1]) for block in dict.fromkeys(self._models)}
        self._ladders = [self._ladder(ways)]
        # Tiles also lower what a block needs during its own backward pass, which a step of the first ladder ignores.
        if any(way.stretches for each in ways.values() for way in each):
            tiled = {block: [way for way in each if way.stretches] or each for block, each in ways.items()}
            self._ladders.append(self._ladder(tiled))

        sizes = {} if constraints.resting_is_elsewhere else sizes
        trained = {node: size for node, size in sizes.items() if type_of(node).requires_grad and node.users}
        self._fixed = sum(sizes.values()) + sum(optimizer.state_bytes(n, stored_type(x)) for x, n in trained.items())
        self._at_step = sum(trained.values()) + optimizer.scratch_bytes([*trained.values()], hardware.device == "cpu")
        new = [sum(trained.pop(x, 0) for x in block.parameters) for block in reversed(blocks)]
        self._gradients = np.cumsum(new)[::-1]

    def _ladder(self, ways: dict[Block, list[RematOption]]) -> _Ladder:
        hulls = {block: _hull(each) for block, each in ways.items()}
        return _Ladder([hulls[block] for block in self._models])

    def fastest(self, limit: float = math.inf) -> tuple[Solution, float]:
        """The fastest solution within `limit`, or else the smallest, and its estimated peak."""
        offers = [self._climb(ladder, limit) for ladder in self._ladders[: 1 if limit == math.inf else None]]
        ways, peak = min(offers, key=lambda offer: (max(offer[1], limit), sum(way.seconds for way in offer[0])))
        chosen = [*zip(self._blocks, self._models, ways, strict=True)]
        solution = dataclasses.replace(
            self.solution,
            seconds=self.solution.seconds + sum(way.seconds for way in ways) * self._constraints.repeats,
            recomputed=tuple(block.recomputed(model, way.rerun) for block, model, way in chosen if way.rerun),
            regathered=frozenset().union(*(block.names(model, way.regathered) for block, model, way in chosen)),
            tiled=tuple(block.names(model, frozenset(x.dims)) for block, model, way in chosen for x in way.stretches),
            offloaded=frozenset().union(*(block.names(model, way.offloaded) for block, model, way in chosen)),
        )
        return solution, peak

    def _climb(self, ladder: _Ladder, limit: float) -> tuple[list[RematOption], float]:
        levels = [0] * len(self._blocks)
        sizes = np.array([hull[0][:3] for hull in ladder.ways], dtype=float).reshape(-1, 3).T.copy()

        def move(number: int, step: int) -> float:
            levels[number] += step
            sizes[:, number] = ladder.ways[number][levels[number]][:3]
            return self._peak(*sizes)

        peaks = [self._peak(*sizes)]
        for number in ladder.steps:
            if peaks[-1] <= limit:
                break
            peaks.append(move(number, 1))
        limit, num_taken = max(limit, min(peaks)), int(np.argmin(peaks))
        for number in ladder.steps[num_taken : len(peaks) - 1]:
            move(number, -1)
        for number in reversed(ladder.steps[:num_taken]):  # take back what later steps have made needless
            if move(number, -1) > limit:
                move(number, 1)
        return [hull[level] for hull, level in zip(ladder.ways, levels, strict=True)], self._peak(*sizes)

    def _peak(self, kept: np.ndarray, live: np.ndarray, scratch: np.ndarray) -> float:
        if stages := self._constraints.num_stages:  # the first stage has the most microbatches in flight
            in_flight = min(stages, self._constraints.repeats) * kept.sum()
            return (self._fixed + self._at_step + in_flight) / stages + float(np.max(live - kept, initial=0))
        return self._fixed + float((kept.cumsum() - kept + live + self._gradients + scratch).max(initial=self._at_step))
