"""The layout in which each of the graph's results leaves it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from autopar.ir.graph import outputs_of, type_of
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Layout, Shape, Split, replicated
from autopar.search.propagate import Analysis

# Outputs of up to this many elements are gathered in every call, so that one rank alone may log them.
EAGER_ELEMENTS = 256


class Exit(NamedTuple):
    """The user gets the "whole" tensor, a "sharded" DTensor, or with batch="per_rank" the rank's own "rows"."""

    form: Literal["whole", "sharded", "rows", "part"]  # a "part" is one microbatch's share of the loss
    lazy: bool = False  # it leaves the graph with no reshard, and takes that form when it is read
    per_row: int = 1  # entries of the first dimension for each row of the batch

    def final_layout(self, layout: Layout, mesh: Shape) -> Layout:
        if self.form == "part":
            return PARTIAL if mesh[0] > 1 else REPLICATED, *replicated(mesh[1:])
        if self.form == "sharded":
            return tuple(Split(placement.dim) if isinstance(placement, Split) else REPLICATED for placement in layout)
        return replicated(mesh) if self.form == "whole" else (Split(0, 1, self.per_row),) * len(mesh)

    def graph_layout(self, layout: Layout, mesh: Shape) -> Layout:
        if self.lazy:
            return tuple(REPLICATED if placement == VARYING else placement for placement in layout)
        return self.final_layout(layout, mesh)


def choose_exits(
    analysis: Analysis, num_results: int, loss: int | None, outputs: str, num_rows: int | None
) -> list[Exit]:
    """`num_rows` is the size of the whole batch, if each rank brought its own rows.

    `outputs` is the option, or one of these:

    lazy     everything but scalars is resharded only when it is read
    padded   as "auto", but the call computes what outputs need at padded positions
    pooled   as "auto", for a caller that is known to read no output for each token, even if there is no loss
    """
    values = outputs_of(analysis.graph)
    trains = loss is not None and type_of(values[loss]).requires_grad
    exits = []
    for value in values[:num_results]:
        kind = type_of(value)
        can_wait = trains and outputs in ("auto", "padded", "unpadded") and kind.numel > EAGER_ELEMENTS
        can_wait |= outputs == "pooled" and kind.requires_grad and kind.ndim > 2
        lazy = can_wait or (outputs == "lazy" and kind.ndim > 0)
        exit = Exit("sharded") if outputs == "sharded" else Exit("whole", lazy)
        if num_rows and kind.ndim and kind.numel and kind.shape[0] % num_rows == 0 and outputs != "sharded":
            per_row = kind.shape[0] // num_rows
            meaning = analysis.meaning(value, Split(0, 1, per_row))
            if meaning == "batch" or (per_row == 1 and meaning != "feature"):
                exit = Exit("rows", lazy, per_row)
        exits.append(exit)
    return exits
