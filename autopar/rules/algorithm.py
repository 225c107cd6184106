"""Another way to run an operator than one local call on the shards that its rule gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from autopar.ir.layout import Layout, Placement, Shape, Split, local_shape
from autopar.ir.operators import FactorSplit, OpSharding, Signature
from autopar.rules.rule import Factors, KernelCall


class Saved(NamedTuple):
    """What autograd keeps of an operator for the backward pass, by the numbers of its operands and results."""

    operands: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()
    other_bytes: float = 0  # such as a dropout mask, for the whole operator


class Rates(Protocol):
    """What an algorithm's price needs of the hardware."""

    @property
    def overlap(self) -> float: ...
    @property
    def memory_bandwidth(self) -> float: ...
    @property
    def op_seconds(self) -> float: ...


class Prices(Protocol):
    """The model of time, as `cost/time.py` implements it."""

    wait: float  # for the slowest rank, which the price of each collective includes

    @property
    def hardware(self) -> Rates: ...
    def collective(self, axes: tuple[int, ...], sent_bytes: float, kind: str = "all_gather") -> float: ...


class Site(NamedTuple):
    """An operator on a mesh, with the splits of its factors that are worth considering."""

    signature: Signature
    factors: Factors
    splits: Iterable[FactorSplit]
    mesh: Shape
    num_sharing: int = 1  # the operators like it that read its first activation, itself included
    window: tuple[int, ...] = ()  # of an attention whose mask is a band: how far back and ahead a query sees


def num_passes(signature: Signature) -> int:
    """An operator's work in a step, in forward passes: one more for each gradient that it computes, up to two."""
    return 1 + min(sum(signature.flows), 2)


def edges_of(shape: Sequence[int], axes: Sequence[int], mesh: Shape) -> list[int]:
    """Where each rank's entries start, and where the last one's end, if `axes` split the first dimension of `shape`."""
    sizes = tuple(mesh[axis] for axis in axes)
    ranks, layout = itertools.product(*map(range, sizes)), (Split(0),) * len(axes)
    return [0, *itertools.accumulate(math.prod(local_shape(layout, tuple(shape), sizes, at)) for at in ranks)]


def with_placement(layout: Layout, axes: Sequence[int], placement: Placement) -> Layout:
    return tuple(placement if axis in axes else other for axis, other in enumerate(layout))


class Algorithm:
    """Has its own layouts, cost, saved tensors and kernel. The defaults are those of the plain operator.

    `sizes` holds the bytes of a rank's operands and then of its results.
    """

    name = ""
    suits_any_strategy = False  # otherwise it is offered only on axes that are left open, or that name it
    needs_overlap = False  # it is offered only where communication overlaps compute, and nothing is compiled

    def shardings(self, plain: OpSharding, site: Site) -> Iterable[OpSharding]:
        """Those that it derives from one of the rule's own, each marked with the algorithm's name."""
        raise NotImplementedError

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """Forward and backward, given the time of the plain local call."""
        return plain

    def saved(self, plain: Saved) -> Saved:
        return plain

    def scratch(self, sizes: Sequence[int]) -> int:
        """The bytes of gradients that are alive at once in its backward. A tensor that has none counts as zero."""
        return sum(sizes)

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        """The call that every rank makes, also one whose share is empty. `Hole(axes)` stands for a process group."""
        raise NotImplementedError
