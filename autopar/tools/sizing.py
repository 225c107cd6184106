"""On how many devices a job fits."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import OPTIMIZERS
from autopar.errors import OptionError, PlanError
from autopar.planner.options import Options
from autopar.plans.plan import Plan
from autopar.plans.report.scaling import Point
from autopar.search.memory.fit import DoesNotFit
from autopar.util.units import format_bytes


class Least(NamedTuple):
    """The plan on the fewest devices, and what rules out the next smaller count."""

    plan: Plan
    why_not_fewer: str


def attempt(plan_for: Callable[[int], Plan], count: int) -> Point:
    try:
        return Point(count, plan_for(count))
    except DoesNotFit as error:
        return Point(count, None, min(error.least_bytes, error.least_bytes_in_any_way))


def _hardware(options: Options) -> Hardware:
    assert options.hardware
    return options.hardware


def _counts(options: Options, most: int) -> list[int]:
    """Any part of one host, and then whole hosts, as far as the strategy can form a mesh of them."""
    per_host, found = _hardware(options).devices_per_host, []
    for count in (*range(1, min(per_host, most + 1)), *range(per_host, most + 1, per_host)):
        with contextlib.suppress(OptionError):
            options.mesh_shapes(count, count, per_host)
            found.append(count)
    return found


def _resting_bytes(model: nn.Module, options: Options) -> tuple[int, int]:
    """What all devices together hold for certain, and what they hold if every parameter gets a gradient."""
    if options.offloads_weights and _hardware(options).device != "cpu":
        return 0, 0
    optimizer, parameters = OPTIMIZERS[options.optimizer], [*model.parameters()]
    return sum(p.nbytes for p in parameters), sum(optimizer.resting_bytes(p.nbytes, p) for p in parameters)


def least_devices(plan_for: Callable[[int], Plan], model: nn.Module, given: Mapping[str, object], most: int) -> Least:
    """A job that fits on some devices is taken to fit on more. Counts double until one fits, and are then bisected."""
    options = Options.parse(given)
    limit, counts = options.memory_limit or _hardware(options).usable_memory, _counts(options, most)
    if not counts:
        raise OptionError(f"strategy={options.strategy!r} has no mesh of up to {most:,} devices.")
    refusal = f"It does not fit on up to {counts[-1]:,} devices of {format_bytes(limit)}"
    floor, guess = (bisect.bisect_left(counts, size / limit) for size in _resting_bytes(model, options))
    if floor == len(counts):
        raise PlanError(f"{refusal}: the weights alone are too large.")
    point = functools.cache(lambda at: attempt(plan_for, counts[at]))
    low, high = floor, min(guess, len(counts) - 1)
    while not point(high).plan:
        if high == len(counts) - 1:
            raise PlanError(f"{refusal}: each would need {format_bytes(point(high).least_bytes)}.")
        low, high = high + 1, min(bisect.bisect_left(counts, 2 * counts[high]), len(counts) - 1)
    if low == floor < high and not point(high - 1).plan:  # the guess is usually right
        low = high
    at = bisect.bisect_left(range(high), True, low, key=lambda at: point(at).plan is not None)
    plan = point(at).plan
    assert isinstance(plan, Plan)
    if at == floor:
        return Least(plan, f"On {counts[at - 1]:,}, the weights alone are too large." if at else "")
    return Least(plan, f"On {counts[at - 1]:,}, each would need {format_bytes(point(at - 1).least_bytes)}.")
