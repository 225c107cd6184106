"""Tables that hold a search to its constraints. Each prices every pair of layouts at the two ends of an edge."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from autopar.cost.time import split_axes
from autopar.ir.graph import TensorType
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Layout, Shape, cuts, gradient_layout
from autopar.ir.operators import are_equivalent
from autopar.ir.route import LOCAL_KINDS, route

# What it costs to go against a strategy's name: more than any step, yet finite, as a model may leave no other way.
OFF_STRATEGY = 1e12

Layouts = Sequence[Layout]


def mixing_microbatches(
    sources: Layouts, targets: Layouts, shape: Shape, microbatches: int, flows: bool, pairwise: bool
) -> np.ndarray:
    """For reshards that communicate along the first axis. The ends go `pairwise` if one variable decides both."""
    mesh = (microbatches,)

    @functools.cache
    def mixes(a: Layout, b: Layout) -> bool:
        ways = [(a, b), (gradient_layout(b), gradient_layout(a))] if flows else [(a, b)]
        routes = (route(cuts(start, shape, mesh), cuts(end, shape, mesh)) for start, end in ways)
        return any(hop.kind not in LOCAL_KINDS for hops in routes for hop in hops)

    starts, ends = ([layout[:1] for layout in side] for side in (sources, targets))
    if pairwise:
        mixed = np.array([*map(mixes, starts, ends)])
    else:
        rows = {a: np.array([mixes(a, b) for b in ends]) for a in set(starts)}
        mixed = np.array([rows[a] for a in starts])
    return mixed * 1e3 * OFF_STRATEGY


def parting_a_fusion(
    sources: Layouts, targets: Layouts, fused: tuple[Sequence[bool], Sequence[bool]], kind: TensorType, mesh: Shape
) -> np.ndarray:
    """For fusing only one end of an edge within a fused operator, and for a reshard in front of a fused end."""
    fused_sources, fused_targets = fused
    starts, ends = ([*dict.fromkeys(side)] for side in (sources, targets))
    moves = np.array([[not are_equivalent(a, b, kind, mesh) for b in ends] for a in starts])
    moves = moves[np.ix_([*map(starts.index, sources)], [*map(ends.index, targets)])]
    parted = np.not_equal.outer(fused_sources, fused_targets) if fused_sources else False
    return (parted | (moves & np.array(fused_targets))) * OFF_STRATEGY


def moving_a_pinned_weight(sources: Layouts, targets: Layouts, shape: Shape, mesh: Shape) -> np.ndarray:
    """A pinned weight is computed with as it is stored. A bias that is added once still counts as replicated."""

    def held(layout: Layout) -> list[object]:
        return [REPLICATED if cut == PARTIAL else cut for cut in cuts(layout, shape, mesh)]

    starts, ends = ([*map(held, side)] for side in (sources, targets))
    return np.array([[0 if start == end else np.inf for end in ends] for start in starts])


def all_reducing_a_gradient(sources: Layouts, targets: Layouts) -> np.ndarray:
    """For a value that begins to vary on an axis, since its gradient is summed there."""
    a, b = (np.array([[p == VARYING for p in layout] for layout in side]) for side in (sources, targets))
    return (~a[:, None] & b[None]).sum(-1) * OFF_STRATEGY


def regathering_a_weight(sources: Layouts, targets: Layouts, axes: Sequence[int]) -> np.ndarray:
    """For a weight that is stored split and computed with whole, or the other way round."""
    a, b = (split_axes(side)[:, list(axes)] for side in (sources, targets))
    return (a[:, None] != b[None]).sum(-1) * OFF_STRATEGY
