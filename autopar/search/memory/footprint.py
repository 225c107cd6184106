"""Estimates the memory of a choice of layouts, block by block, and what gathering or computing again would free.

The estimate only steers the search. A dry run has the last word.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from autopar.ir.graph import is_operator, is_parameter, operands, producer, sent_type, stored_type, type_of
from autopar.ir.layout import Layout, cuts
from autopar.ir.route import gathered_axes
from autopar.search.blocks import Block
from autopar.search.prices import local_bytes
from autopar.search.problem import Problem
from autopar.search.propagate import results
from autopar.search.solve import Solution, home, stored_bytes


class RematOption(NamedTuple):
    """How a block gets through to its backward pass."""

    kept: float  # bytes, from its forward pass on
    live: float  # bytes, during its backward pass
    seconds: float
    rerun: frozenset[Node]
    regathered: frozenset[Node]


class Footprint:
    """The memory of one choice of layouts, and the cheapest ways to lower it."""

    def __init__(self, problem: Problem, solution: Solution, blocks: list[Block]) -> None:
        self._problem, self.solution, self._blocks = problem, solution, blocks
        self._mesh, self._constraints, self._analysis = problem.mesh, problem.constraints, problem.analysis
        self._models = [block.first_equal if problem.fold.repeats else block for block in blocks]
        hulls = {block: self._hull(block) for block in dict.fromkeys(self._models)}
        self._ways = [hulls[block] for block in self._models]
        # Each step saves more in one block. The cheapest per byte come first, and among those the earliest block.
        steps = [
            (round(math.log(max(b.seconds - a.seconds, 1e-12) / (a.kept - b.kept)), 3), number)
            for number, ways in enumerate(self._ways)
            for a, b in itertools.pairwise(ways)
        ]
        self._steps = [number for _, number in sorted(steps)]

        cpu, optimizer = problem.time_model.hardware.device == "cpu", self._constraints.optimizer
        resident = [] if self._constraints.resting_is_elsewhere else self._analysis.parameters.values()
        size_of = functools.cache(lambda node: stored_bytes(node, solution, self._constraints))
        sizes = {node: size_of(problem.fold(node)) for node in resident}
        trained = {node: size for node, size in sizes.items() if type_of(node).requires_grad and node.users}
        self._fixed = sum(sizes.values()) + sum(optimizer.state_bytes(n, stored_type(x)) for x, n in trained.items())
        self._at_step = sum(trained.values()) + optimizer.scratch_bytes([*trained.values()], cpu)
        new = [sum(trained.pop(x, 0) for x in block.parameters) for block in reversed(blocks)]
        self._in_backward = np.cumsum(new)[::-1] + np.array([*map(functools.cache(self._scratch), self._models)])

    def fastest(self, limit: float = math.inf) -> tuple[Solution, float]:
        """The fastest solution within `limit`, or else the smallest, and its estimated peak."""
        levels, (kept, live) = [0] * len(self._blocks), np.array([x[0][:2] for x in self._ways]).reshape(-1, 2).T.copy()

        def move(number: int, step: int) -> float:
            levels[number] += step
            kept[number], live[number] = self._ways[number][levels[number]][:2]
            return self._peak(kept, live)

        peaks = [self._peak(kept, live)]
        for number in self._steps:
            if peaks[-1] <= limit:
                break
            peaks.append(move(number, 1))
        limit, num_taken = max(limit, min(peaks)), int(np.argmin(peaks))
        for number in self._steps[num_taken : len(peaks) - 1]:
            move(number, -1)
        for number in reversed(self._steps[:num_taken]):  # take back what later steps have made needless
            if move(number, -1) > limit:
                move(number, 1)
        ways = [ways[level] for ways, level in zip(self._ways, levels, strict=True)]
        chosen = [*zip(self._blocks, self._models, ways, strict=True)]
        solution = dataclasses.replace(
            self.solution,
            seconds=self.solution.seconds + sum(way.seconds for way in ways) * self._constraints.repeats,
            recomputed=tuple(block.recomputed(model, way.rerun) for block, model, way in chosen if way.rerun),
            regathered=frozenset().union(*(block.names(model, way.regathered) for block, model, way in chosen)),
        )
        return solution, self._peak(kept, live)

    def _peak(self, kept: np.ndarray, live: np.ndarray) -> float:
        if stages := self._constraints.num_stages:  # the first stage has the most microbatches in flight
            in_flight = min(stages, self._constraints.repeats) * kept.sum()
            return (self._fixed + self._at_step + in_flight) / stages + float(np.max(live - kept, initial=0))
        return self._fixed + float((kept.cumsum() - kept + live + self._in_backward).max(initial=self._at_step))

    def _hull(self, block: Block) -> list[RematOption]:
        """The fastest way, then each way that frees more bytes at the least price per byte."""
        recompute = self._constraints.recompute
        last = block is self._blocks[-1] and any(self._analysis.kind(node) == "loss" for node in block.nodes)
        if block.marked or (recompute is True and not last):
            reruns = [block.everything]
        else:
            reruns = [frozenset(), *([block.cheap, block.everything] if recompute == "auto" and not last else [])]
        kinds = [(), ("weights",), ("weights", "activations")] if self._constraints.may_regather else [()]
        ways = [self._way(block, rerun, optional) for rerun in reruns for optional in kinds]
        hull = ways[:1]
        while smaller := [way for way in ways if way.kept < hull[-1].kept]:
            hull.append(min(smaller, key=lambda way: (way.seconds - hull[-1].seconds) / (hull[-1].kept - way.kept)))
        return hull

    def _way(self, block: Block, rerun: frozenset[Node], optional: tuple[str, ...]) -> RematOption:
        kept: dict[object, float] = {}
        remade: dict[object, float] = {}
        gathers: dict[tuple[Node, Layout], tuple[float, float]] = {}
        seconds = 0.0

        def hold(value: Node, layout: Layout) -> None:
            node, parameter = producer(value)[0], is_parameter(value)
            source = self._source(value, layout)
            before, after = (cuts(x, type_of(value).shape, self._mesh) for x in (source, layout))
            if node not in rerun and self._regathers(value, gathered_axes(before, after), optional):
                # Each microbatch then has its own forward gather too, and its own reduce-scatter.
                trips = 2 + type_of(value).requires_grad if parameter and self._constraints.repeats > 1 else 1
                gathers[value, layout] = (
                    self._bytes(value, layout),
                    trips * self._reshard_seconds(value, source, layout),
                )
                if not parameter:
                    hold(value, source)
            elif before == after and is_operator(node) and self._analysis.kind(node) == "view":
                if operands(node)[0] in self._analysis.searched:
                    hold(operands(node)[0], self.solution.shardings[node.name].operands[0])
            elif before != after or not parameter:
                # Microbatches share a gathered weight, and sum its gradient whole.
                sums = parameter and type_of(value).requires_grad and self._constraints.repeats > 1
                (remade if node in rerun else kept)[value, after] = (1 + sums) * self._bytes(value, layout)

        for node in block.nodes:
            sharding = self.solution.shardings[node.name]
            saved = self._problem.saved(node, sharding)
            for number, (value, layout) in enumerate(zip(operands(node), sharding.operands, strict=True)):
                inner = producer(value)[0] in rerun
                if value in self._analysis.searched and (number in saved.operands or (node in rerun and not inner)):
                    hold(value, layout)
                if inner and (node in rerun or number in saved.operands) and layout != self._home(value):
                    seconds += self._reshard_seconds(value, self._home(value), layout) / len(value.users)
            for number in saved.results:
                if (result := results(node)[number]) is not None:
                    hold(result, sharding.results[number])
            if saved.other_bytes:
                (remade if node in rerun else kept)[node] = saved.other_bytes
            if node in rerun:
                seconds += self._problem.forward_seconds(node, sharding)
        sizes = sorted(size for size, _ in gathers.values())
        return RematOption(
            sum(kept.values()),
            sum(kept.values()) + sum(remade.values()) + sum(sizes if rerun else sizes[-2:]),
            seconds + sum(time + self._problem.time_model.replay() for _, time in gathers.values()),
            rerun,
            frozenset(value for value, _ in gathers),
        )

    def _regathers(self, value: Node, axes: tuple[int, ...], optional: tuple[str, ...]) -> bool:
        kind = "weights" if value in self._analysis.weights else "activations"
        roles = [self._constraints.roles[axis] for axis in axes]
        if (is_parameter(value) and self._constraints.refetches_weights) or any(
            kind in role.regathers for role in roles
        ):
            return True
        return kind in optional and bool(roles) and all(role.is_open for role in roles)

    def _home(self, value: Node) -> Layout:
        return home(value, self.solution, self._constraints)

    def _source(self, value: Node, layout: Layout) -> Layout:
        """The layout from which the last reshard that moves data starts."""
        hub, shape = self.solution.hubs.get(value.name, layout), type_of(value).shape
        direct = cuts(layout, shape, self._mesh) in (cuts(x, shape, self._mesh) for x in (hub, self._home(value)))
        return self._home(value) if direct else hub

    def _bytes(self, value: Node, layout: Layout) -> int:
        return local_bytes(type_of(value), layout, self._mesh)

    def _reshard_seconds(self, value: Node, source: Layout, target: Layout) -> float:
        return self._problem.time_model.reshard(source, target, sent_type(value), is_parameter(value))

    def _scratch(self, block: Block) -> float:
        """The gradients that are alive at once in the backward of the block's widest operator."""
        sizes = [0]
        for node in block.nodes:
            op, sharding = self._analysis.signatures[node], self.solution.shardings[node.name]
            pairs = zip(op.operands + op.results, sharding.operands + sharding.results, strict=True)
            gradients = [local_bytes(kind, layout, self._mesh) if kind.requires_grad else 0 for kind, layout in pairs]
            sizes.append(self._problem.algorithm(node, sharding).scratch(gradients))
        return max(sizes)
