"""The ways for one block to get through to its backward pass: to keep, gather again, recompute, tile or offload."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from autopar.ir.graph import is_operator, is_parameter, operands, producer, sent_type, type_of
from autopar.ir.layout import Layout, cuts
from autopar.ir.route import gathered_axes
from autopar.rules.algorithm import Saved
from autopar.search.blocks import Block
from autopar.search.prices import local_bytes
from autopar.search.problem import Problem
from autopar.search.propagate import results
from autopar.search.solve import Solution, home
from autopar.search.tiles import Stretch, StretchFinder

_SMALLEST_OFFLOAD = 1 / 64  # of the block's largest saved value


class RematOption(NamedTuple):
    """How a block gets through to its backward pass."""

    kept: float  # bytes, from its forward pass on
    live: float  # bytes, during its backward pass
    scratch: float  # bytes of the gradients that are alive at once then
    seconds: float
    rerun: frozenset[Node]
    regathered: frozenset[Node]
    stretches: Sequence[Stretch] = ()
    offloaded: frozenset[Node] = frozenset()


class BlockOptions:
    """For one choice of layouts. Each block may put `host_bytes` on the host."""

    def __init__(self, problem: Problem, solution: Solution, host_bytes: float) -> None:
        self._problem, self._solution, self._host_bytes = problem, solution, host_bytes
        self._mesh, self._constraints, self._analysis = problem.mesh, problem.constraints, problem.analysis
        self._finder = StretchFinder(self._analysis, solution.shardings, solution.hubs, self._mesh)

    def of(self, block: Block, is_last: bool) -> list[RematOption]:
        """The first is what the block does where memory is no concern."""
        constraints, recompute = self._constraints, self._constraints.recompute
        is_last = is_last and any(self._analysis.kind(node) == "loss" for node in block.nodes)
        is_bound = (block.marked and constraints.follows_marks) or (recompute is True and not is_last)
        may_rerun = recompute == "auto" and (block.marked or not is_last)
        reruns = [block.everything] if is_bound else [frozenset(), *[block.cheap, block.everything] * may_rerun]
        forms: list[tuple[frozenset[Node], Sequence[Stretch]]] = [(rerun, ()) for rerun in reruns]
        if (is_bound or recompute) and (stretches := self._finder.within(block.nodes)):
            forms += [] if is_bound else [(frozenset(), stretches)]
            forms += [(block.everything_beside(stretches), stretches)] * (is_bound or may_rerun)
        kinds = [(), ("weights",), ("weights", "activations")] if constraints.may_regather else [()]
        return [way for form in forms for optional in kinds for way in self._ways(block, *form, optional)]

    def _ways(
        self, block: Block, rerun: frozenset[Node], stretches: Sequence[Stretch], optional: tuple[str, ...]
    ) -> Iterator[RematOption]:
        """One that keeps its saved values on the device, and then those that offload more and more of them."""
        way, kept = self._way(block, rerun, stretches, optional)
        yield way
        if not self._constraints.offloads_activations or not kept:
            return
        problem, shardings = self._problem, self._solution.shardings
        cover = sum(problem.forward_seconds(node, shardings[node.name]) for node in block.nodes)
        values = sorted(kept, key=lambda value: (-kept[value], value))
        values = [value for value in values if kept[value] >= _SMALLEST_OFFLOAD * kept[values[0]]]
        for count, moved in enumerate(itertools.accumulate(kept[value] for value in values), 1):
            if moved <= self._host_bytes:
                seconds = problem.time_model.offloaded_activations(moved, count, cover)
                live, offloaded = way.live + kept[values[0]], frozenset(values[:count])  # the next one is arriving
                yield way._replace(kept=way.kept - moved, live=live, seconds=way.seconds + seconds, offloaded=offloaded)

    def _way(
        self, block: Block, rerun: frozenset[Node], stretches: Sequence[Stretch], optional: tuple[str, ...]
    ) -> tuple[RematOption, dict[Node, float]]:
        """Also gives the bytes of each activation that it keeps."""
        kept: dict[object, float] = {}
        remade: dict[object, float] = {}
        gathers: dict[tuple[Node, Layout], tuple[float, float]] = {}
        tiled = {node: stretch for stretch in stretches for node in stretch.dims}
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
            elif before == after and is_operator(node) and node not in tiled and self._analysis.kind(node) == "view":
                if operands(node)[0] in self._analysis.searched:
                    hold(operands(node)[0], self._solution.shardings[node.name].operands[0])
            elif before != after or not parameter:
                # Microbatches share a gathered weight, and sum its gradient whole.
                sums = parameter and type_of(value).requires_grad and self._constraints.repeats > 1
                (remade if node in rerun else kept)[value, after] = (1 + sums) * self._bytes(value, layout)

        for node in block.nodes:
            sharding = self._solution.shardings[node.name]
            saved = self._saved(node, tiled.get(node))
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
            if node in rerun or node in tiled:
                seconds += ((node in rerun) + (node in tiled)) * self._problem.forward_seconds(node, sharding)
        sizes = sorted(size for size, _ in gathers.values())
        seconds += sum(map(self._tiling_seconds, stretches))
        way = RematOption(
            sum(kept.values()),
            sum(kept.values()) + sum(remade.values()) + sum(sizes if rerun or tiled else sizes[-2:]),
            max(self._scratch([x for x in block.nodes if x not in tiled]), *map(self._tile_bytes, stretches), 0),
            seconds + sum(time + self._problem.time_model.replay() for _, time in gathers.values()),
            rerun,
            frozenset(value for value, _ in gathers),
            stretches,
        )
        return way, self._activations(kept)

    def _saved(self, node: Node, stretch: Stretch | None) -> Saved:
        if stretch is None:
            return self._problem.saved(node, self._solution.shardings[node.name])
        return Saved(frozenset(at for at, x in enumerate(operands(node)) if producer(x)[0] not in stretch.dims))

    def _activations(self, kept: dict[object, float]) -> dict[Node, float]:
        """Those that an operator of the graph has made, in all of their layouts."""
        sizes: dict[Node, float] = {}
        for key, size in kept.items() if self._constraints.offloads_activations else ():
            if isinstance(key, tuple) and key[0] not in self._analysis.weights and key[0].op != "placeholder":
                sizes[key[0]] = sizes.get(key[0], 0) + size
        return sizes

    def _tiling_seconds(self, stretch: Stretch) -> float:
        """Each tile launches its own kernels, and adds to the weights' gradients. Its results are copied into place."""
        model = self._problem.time_model
        launches = 4 * len(stretch.dims) * model.hardware.op_seconds
        per_tile = launches + model.accumulation(2 * self._trained_bytes(stretch))
        return stretch.num_tiles * per_tile + model.accumulation(self._edge(stretch))

    def _trained_bytes(self, stretch: Stretch) -> float:
        weights = (x for x in stretch.inputs if x in self._analysis.weights and type_of(x).requires_grad)
        return sum(self._bytes(x, self._used(x)) for x in weights)

    def _edge(self, stretch: Stretch) -> float:
        """The bytes of the activations that enter and leave."""
        leaving = (x for node in stretch.dims for x in results(node) if x and not x.users.keys() <= stretch.dims.keys())
        entering = (x for x in stretch.inputs if x in self._analysis.searched and x not in self._analysis.weights)
        return sum(self._bytes(x, self._home(x)) for x in (*entering, *leaving))

    def _tile_bytes(self, stretch: Stretch) -> float:
        """In backward: the gradients at its edge, its weights' sums, and all that one tile saves."""
        problem, shardings = self._problem, self._solution.shardings
        saved = sum(problem.saved_input_bytes(node, shardings[node.name]) for node in stretch.dims)
        sums = 3 * self._trained_bytes(stretch)
        return self._edge(stretch) + sums + (saved + self._scratch([*stretch.dims])) / stretch.num_tiles

    def _used(self, weight: Node) -> Layout:
        return self._solution.hubs.get(weight.name) or self._home(weight)

    def _regathers(self, value: Node, axes: tuple[int, ...], optional: tuple[str, ...]) -> bool:
        kind = "weights" if value in self._analysis.weights else "activations"
        roles = [self._constraints.roles[axis] for axis in axes]
        if (is_parameter(value) and self._constraints.refetches_weights) or any(
            kind in role.regathers for role in roles
        ):
            return True
        return kind in optional and bool(roles) and all(role.is_open for role in roles)

    def _home(self, value: Node) -> Layout:
        return home(value, self._solution, self._constraints)

    def _source(self, value: Node, layout: Layout) -> Layout:
        """The layout from which the last reshard that moves data starts."""
        hub, shape = self._solution.hubs.get(value.name, layout), type_of(value).shape
        direct = cuts(layout, shape, self._mesh) in (cuts(x, shape, self._mesh) for x in (hub, self._home(value)))
        return self._home(value) if direct else hub

    def _bytes(self, value: Node, layout: Layout) -> int:
        return local_bytes(type_of(value), layout, self._mesh)

    def _reshard_seconds(self, value: Node, source: Layout, target: Layout) -> float:
        return self._problem.time_model.reshard(source, target, sent_type(value), is_parameter(value))

    def _scratch(self, nodes: Sequence[Node]) -> float:
        """The gradients that are alive at once in the backward of the widest of these operators."""
        sizes = [0]
        for node in nodes:
            op, sharding = self._analysis.signatures[node], self._solution.shardings[node.name]
            pairs = zip(op.operands + op.results, sharding.operands + sharding.results, strict=True)
            gradients = [local_bytes(kind, layout, self._mesh) if kind.requires_grad else 0 for kind, layout in pairs]
            sizes.append(self._problem.allowed.algorithm(node, sharding).scratch(gradients))
        return max(sizes)
