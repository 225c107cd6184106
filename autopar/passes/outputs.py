"""The layout in which each of the graph's outputs leaves it."""

from __future__ import annotations

from typing import Literal

from autopar.layout import REPLICATED, VARYING, Layout, Shape, Split, replicated

# "whole" on every rank; "lazy", as it lies, to be gathered if read; "sharded", as a DTensor's plain shards.
Exit = Literal["whole", "lazy", "sharded"]


def exit_layout(exit: Exit, layout: Layout, mesh: Shape) -> Layout:
    if exit == "whole":
        return replicated(mesh)
    if exit == "lazy":
        return tuple(REPLICATED if placement == VARYING else placement for placement in layout)
    return tuple(Split(placement.dim) if isinstance(placement, Split) else REPLICATED for placement in layout)
