"""An order of nodes, as the scheduler's policies edit it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from autopar.ir import nodes as ir


class Schedule(dict[ir.Node, tuple[int, ...]]):
    """Maps each node to its position. Positions compare as the nodes run, and placing one node moves no other."""

    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        super().__init__({node: (at, 0) for at, node in enumerate(nodes)})
        self._serials = itertools.count()

    @property
    def nodes(self) -> list[ir.Node]:
        return sorted(self, key=self.__getitem__)

    def last(self, nodes: Iterable[ir.Node]) -> ir.Node:
        return max(nodes, key=self.__getitem__)

    def put_first(self, node: ir.Node, in_front: bool) -> None:
        """At the start, behind those that were put there before, of which those `in_front` come first."""
        self[node] = -2 if in_front else -1, next(self._serials), 0

    def put_before(self, anchor: ir.Node, node: ir.Node) -> None:
        self[node] = *self[anchor][:-1], -1, next(self._serials), 0

    def put_after(self, anchor: ir.Node, node: ir.Node) -> None:
        self[node] = *self[anchor][:-1], 1, -next(self._serials), 0

    def merge(self, nodes: Iterable[ir.Node], new: ir.Node) -> None:
        """`new` takes the place of the first of `nodes`, and the others go."""
        first, *_ = [self.pop(node) for node in nodes]
        self[new] = first

    def split(self, reshard: ir.Reshard) -> tuple[ir.Start, ir.Wait]:
        """Wait for a reshard where it stands, and start it just before. The Start may then move up."""
        token = ir.Value.token()
        start = ir.Start(reshard.inputs, [token], reshard.module, reshard=reshard, **reshard.remat_info)
        wait = ir.Wait([token], reshard.outputs, reshard.module, reshard=reshard, **reshard.remat_info)
        self.merge([reshard], wait)
        self.put_before(wait, start)
        return start, wait
