"""How the shape of a matrix product or a convolution decides its speed."""

from __future__ import annotations

import functools
import math

from autopar.ir.layout import Shape

_TILE, _FRAGMENT, _LEAST_DEPTH = 128, 16, 512
_MOST_UNFOLDED = 20480  # torch's bound on the product of a volume's channels, depth and height
_UNFOLD_SECONDS = 3e-9  # for each element of each window, in each pass


@functools.lru_cache(maxsize=1 << 14)
def occupancy(batch: int, rows: int, columns: int, depth: int, processors: int) -> float:
    """The result is cut into tiles, which the processors take in waves. Partial tiles and waves cost as full ones do.

    With fewer tiles than processors, each tile's sum is split among several.
    """
    if not processors or not batch * rows * columns * depth:
        return 1
    sides = [min(_TILE, math.ceil(size / _FRAGMENT) * _FRAGMENT) for size in (rows, columns)]
    tiles = batch * math.ceil(rows / sides[0]) * math.ceil(columns / sides[1])
    parts = max(min(processors // tiles, depth // _LEAST_DEPTH), 1)
    waves = math.ceil(tiles * parts / processors) / parts
    return batch * rows * columns / (waves * processors * math.prod(sides))


def unfolding_seconds(x: Shape, weight: Shape, stride: Shape, transposed: bool, groups: int) -> float:
    """For one pass of a convolution on a CPU. torch hands a lone, small volume to a kernel that copies every window.

    That is up to ten times slower than oneDNN, so half of a volume may take longer than the whole.
    """
    if len(x) != 5 or x[0] > 1 or groups > 1 or min(weight[-2:]) > 3 or math.prod(x[:4]) > _MOST_UNFOLDED:
        return 0
    positions = math.prod(x[2:]) / (1 if transposed else math.prod(stride))
    return _UNFOLD_SECONDS * positions * math.prod(weight[1:])
