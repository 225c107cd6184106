"""Which rank computes which tile of a ring attention's scores, and when.

In step `d` each rank works with a block from the rank `d` places before it. Under a causal mask the first `d` ranks
would have nothing to do with the keys that come round, so they get queries instead, and return the results:

    step 1 of 4 ranks        rank 0: q3 x k0    rank 1: q1 x k0    rank 2: q2 x k1    rank 3: q3 x k2
    step 2, by halves        rank 0: q2 x k0    rank 1: q3 x k1    rank 2: q2 x k0    rank 3: q3 x k1

So every rank has the same work, in half as many steps, and the sequence stays in its plain order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Tile(NamedTuple):
    """Some of one rank's queries against some of one rank's keys, by their places on those ranks."""

    queries: range
    keys: range
    causal: bool = False

    def __bool__(self) -> bool:
        return bool(self.queries and self.keys)

    def span(self, side: int) -> range:
        return self.keys if side else self.queries


class Task(NamedTuple):
    """What a rank computes in one step, with the queries or the keys that it has borrowed."""

    tile: Tile
    borrows_queries: bool


Tiles = Sequence[Sequence[Tile]]  # by the rank of the queries, and then of the keys: all that the mask leaves open


def _halves(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]


def steps_of(tiles: Tiles) -> dict[int, list[Task]]:
    """For each distance at which there is work, every rank's task."""
    size, steps = len(tiles), {}
    is_causal = not any(tiles[i][j] for i in range(size) for j in range(i + 1, size))
    for distance in range(1, size // 2 + 1 if is_causal else size):
        tasks = []
        for rank in range(size):
            other, helps = (rank - distance) % size, is_causal and rank < distance
            tile = tiles[other][rank] if helps else tiles[rank][other]
            if is_causal and 2 * distance == size:
                tile = tile._replace(keys=_halves(tile.keys)[helps])
            tasks.append(Task(tile, helps))
        if any(task.tile for task in tasks):
            steps[distance] = tasks
    return steps


def own_tiles(tile: Tile) -> tuple[list[Tile], list[Tile]]:
    """A rank's own work, as what covers the first step's transfer and what covers the last step's return."""
    first, second = _halves(tile.queries)
    if tile.causal:
        parts = [Tile(first, first, True), Tile(second, second, True)], [Tile(second, first)]
    else:
        parts = [Tile(first, tile.keys)], [Tile(second, tile.keys)]
    return [*filter(None, parts[0])], [*filter(None, parts[1])]
