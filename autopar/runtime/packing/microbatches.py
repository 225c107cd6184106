"""Cuts a batch into microbatches of about equally many live tokens. Each is packed at its own counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from autopar.ir.sizes import Sizes
from autopar.ir.tokens import Packing
from autopar.runtime.packing.arrangement import Arrangement, Shares
from autopar.runtime.packing.bins import fill_bins
from autopar.runtime.packing.survey import Survey


class Packed(NamedTuple):
    """What a packed graph needs for one microbatch, or for a batch that is not cut.

    The graph splits its tokens evenly among the microbatches. So it is told that all have this one's.
    """

    arrangement: Arrangement
    sizes: Sizes  # with the counts of tokens
    indices: Sequence[Tensor]  # the graph's further inputs


def arrange(packing: Packing, survey: Survey, shares: Shares) -> list[Arrangement]:
    """One for each microbatch."""
    if shares.num_microbatches == 1:
        return [Arrangement(packing, survey, shares)]
    numbers = _microbatch_of_rows(packing, survey, shares)
    return [Arrangement(packing, survey.of_rows(numbers == n), shares) for n in range(shares.num_microbatches)]


def _microbatch_of_rows(packing: Packing, survey: Survey, shares: Shares) -> np.ndarray:
    shapes = [survey.shape(grid) for grid in dict.fromkeys(selection.grid for selection in packing.selections)]
    rows_each = -(-shapes[0][0] // shares.num_microbatches)
    as_dense = np.arange(shapes[0][0]) // rows_each
    if shares.by_rows:
        return as_dense
    whole = Arrangement(packing, survey, Shares(1))
    if (order := whole.rows_by_prefix()) is not None:
        return as_dense[order.argsort()]
    numbers = fill_bins(loads := whole.row_loads(), shares.num_microbatches, as_dense)
    fits = np.bincount(numbers, loads).max() <= rows_each * min(length for _, length in shapes)
    return numbers if fits else as_dense
