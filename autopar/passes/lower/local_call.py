"""The call that one rank makes for its share of one operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from autopar.ir.graph import has_one_result, is_opaque, operands, result_types, with_operands
from autopar.ir.layout import Cut, Shape, cut_range, cuts, local_shape
from autopar.rules.rule import Call, Factors, call
from autopar.runtime.kernels.ops import nothing
from autopar.runtime.kernels.summa import summa
from autopar.search.grid import as_product, block_widths
from autopar.search.shardings import OpSharding, gradient_flows


@dataclass(frozen=True)
class Rank:
    mesh: Shape
    coordinate: Shape
    device: torch.device
    dry: bool = False  # the graph will run on fake tensors


@dataclass(frozen=True)
class Hole:
    """Stands in a call for an operand, by its number, or for the group of some axes."""

    key: int | tuple[int, ...]


class Share:
    """One rank's share of one operator, as rules see it."""

    def __init__(self, node: Node, factors: Factors | None, sharding: OpSharding, rank: Rank) -> None:
        self._factors, self._sharding = factors, sharding
        self._mesh, self._coordinate, self.device = rank.mesh, rank.coordinate, rank.device
        self.result_shapes: Sequence[Shape] = [
            local_shape(layout, result.shape, self._mesh, self._coordinate)
            for layout, result in zip(sharding.results, result_types(node), strict=True)
        ]

    def is_split(self, factor: str) -> bool:
        return bool(self._sharding.axes(factor))

    def size(self, factor: str) -> int:
        assert self._factors
        return self._sharding.factor_size(self._factors, factor, self._mesh, self._coordinate)

    def offset(self, factor: str) -> int:
        assert self._factors
        size = self._factors.sizes[factor]
        found = [cut for cut in cuts(self._sharding.factor_layout(factor), (size,), self._mesh) if isinstance(cut, Cut)]
        return cut_range(found[-1], size, self._mesh, self._coordinate).start if found else 0

    def group(self, factor: str) -> Hole:
        return Hole(self._sharding.axes(factor))

    @property
    def is_idle(self) -> bool:
        if self._factors is None or self._factors.rule.runs_empty:
            return False
        talks = any(factor in self._factors.rule.exchanges for factor in self._sharding.factors)
        return not talks and any(self.size(factor) == 0 for factor in self._sharding.factors)


def local_call(node: Node, readings: Sequence[Factors], sharding: OpSharding, rank: Rank) -> Call:
    factors = readings[sharding.reading] if readings else None
    share = Share(node, factors, sharding, rank)
    holes: list[Any] = [Hole(number) for number in range(len(operands(node)))]
    if factors and (grid := sharding.grid) and (product := as_product(factors)):
        tensors = [None if number is None else holes[number] for number in (product.x, product.w, product.bias)]
        groups = Hole((grid.rows,)), Hole((grid.columns,))
        return call(summa, *tensors, product.inputs_dim, block_widths(grid, factors, rank.mesh), *groups)
    if share.is_idle or (rank.dry and is_opaque(node)):
        shapes = list(zip(share.result_shapes, (result.dtype for result in result_types(node)), strict=True))
        linked = [hole for hole, flows in zip(holes, gradient_flows(node), strict=True) if flows]
        unread = [hole for hole in holes if hole not in linked]
        return call(nothing, shapes, rank.device, has_one_result(node), unread, *linked)
    special = factors.rule.local(share, *holes) if factors and factors.rule.local else None
    return special or Call(node.target, *with_operands(node, holes))
