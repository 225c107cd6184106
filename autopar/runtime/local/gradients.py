"""Averages the ranks' gradients in one backward pass, as DDP does, also where they have used different parameters.

Units are reduced from the last to the first, so all ranks start the same collectives in the same order. A rank that has
no gradient for a parameter sends zeros, and one that arrives too late goes into a second reduction at the end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import REPLICATED
from autopar.runtime.comm.sparse import no_rows
from autopar.runtime.local.axes import Axes
from autopar.runtime.local.units import Unit
from autopar.runtime.params.gradients import Reduction
from autopar.runtime.params.parameters import is_held
from autopar.runtime.params.shards import Shards, own_part
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import ParallelTensor, has_own_hooks, laid_out, layout_of, set_first_gradient

_BUCKET_BYTES = 4 << 20


class GradReducer:
    """The gradients of one backward pass. With `no_sync`, they stay on their rank."""

    def __init__(
        self, store: ParameterStore, units: Sequence[Unit], axes: Axes, no_sync: bool, low_memory: bool
    ) -> None:
        """With `low_memory`, each reduction ends when the next begins, so few whole gradients are alive at once."""
        self._store = store
        self._world = store.world
        self._axes = axes
        self.no_sync = no_sync
        self._low_memory = low_memory
        self._order = [unit for unit in reversed(units) if any(p.requires_grad for p in unit.parameters)]
        self._parameters = [p for unit in self._order for p in unit.parameters if p.requires_grad]
        self._sparse = set().union(*(unit.sparse for unit in units))
        self.complete = {unit for unit in self._order if not unit.was_used}  # they expect no more gradients
        self._waiting: dict[int, Tensor] = {}  # this rank's own, by the id of the parameter
        self._summed: set[int] = set()  # those of them that are sums made here, and so may be overwritten
        self._used: set[int] = set()
        self._has_earlier: set[int] = set()  # the parameters whose `.grad` from earlier passes is among the terms
        self._num_started = 0
        self._in_flight: list[tuple[list[Any], Reduction]] = []
        self._averages: dict[int, Shards] = {}
        if not no_sync:
            store.open_passes.add(self)

    @property
    def num_complete(self) -> int:
        """How many units, in the order of their reductions, expect no more gradients on this rank."""
        pending = (at for at, unit in enumerate(self._order) if unit not in self.complete)
        return 0 if self.no_sync else next(pending, len(self._order))

    def add(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        """The gradients of the unit's slices, summed over the calls of this rank's group."""
        for parameter, grad in zip(unit.parameters, grads, strict=True):
            if grad is not None and parameter.requires_grad:
                self._add_term(id(parameter), self._in_own_format(parameter, grad.detach()))
                if self.no_sync:
                    self._hold(parameter)

    def _add_term(self, key: int, grad: Tensor) -> None:
        self._used.add(key)
        if key not in self._waiting:
            self._waiting[key] = grad
            self._summed.discard(key)
        elif key in self._summed:
            self._waiting[key].add_(grad)
        else:
            self._waiting[key] = self._waiting[key] + grad
            self._summed.add(key)

    def add_whole(self, unit: Unit, grads: Sequence[Tensor | None] | None) -> None:
        """Call it on all ranks of a group, when the Python code of some has given them gradients of whole weights."""
        world, own = self._world, grads or [None] * len(unit.parameters)
        group = world.group(self._axes.model, unit.label)
        counts = group.all_reduce(torch.tensor([x is not None for x in own], device=world.device).int()).wait()
        terms: list[Tensor | None] = [None] * len(own)
        for at in counts.nonzero().flatten().tolist():
            parameter, grad = unit.parameters[at], own[at]
            grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=world.device) if grad is None else grad
            total = group.all_reduce(grad.detach().to_dense().reshape(-1)).wait().view(parameter.shape)
            terms[at] = own_part(world, total, self._axes.of_slice(layout_of(parameter)))
        self.add(unit, terms)

    def _in_own_format(self, parameter: Tensor, grad: Tensor) -> Tensor:
        """Sparse or dense, which all ranks must agree on, also one that has no gradient."""
        return grad.to_dense() if id(parameter) not in self._sparse else grad if grad.is_sparse else grad.to_sparse(1)

    def _zeros(self, parameter: Tensor) -> Tensor:
        shape = self._axes.slice_shape(layout_of(parameter), tuple(parameter.shape))
        if id(parameter) in self._sparse:
            return no_rows(torch.empty(shape, dtype=parameter.dtype, device="meta"), self._world.device)
        return torch.zeros(shape, dtype=parameter.dtype, device=self._world.device)

    def _hold(self, parameter: Any) -> None:
        grad, size = self._waiting.pop(id(parameter)), self._world.size
        if not is_held(parameter):
            earlier = self._take_earlier(parameter, always=True)
            share = self._zeros(parameter) if earlier is None else earlier / size
            parameter.grad = laid_out(self._store, share, self._axes.of_term(layout_of(parameter)), parameter.shape)
            parameter.grad.value.reduced = layout_of(parameter)
        parameter.grad.value.local.add_(grad, alpha=1 / size)

    def _take_earlier(self, parameter: Any, always: bool = False) -> Tensor | None:
        """Remove `.grad`, and return it as this rank's term of an average.

        Where the gradient has replicas, all have to give theirs, since one of them may have done so under `no_sync`.
        """
        world, grad = self._world, parameter.grad
        if grad is None:
            return None
        shards = grad.value
        replicas = math.prod(world.mesh[axis] for axis in self._axes.data if shards.layout[axis] == REPLICATED)
        if not (always or shards.is_partial or replicas > 1):
            return None
        parameter.grad = None
        self._used.add(id(parameter))
        return self._axes.to_term(shards)(world, shards.local.detach().to(world.device)) * (world.size / replicas)

    def _add_earlier(self, parameter: Tensor) -> None:
        if (key := id(parameter)) not in self._has_earlier:
            self._has_earlier.add(key)
            if (earlier := self._take_earlier(parameter)) is not None:
                self._waiting[key] = earlier.add_(self._waiting[key]) if key in self._waiting else earlier

    def before_outside_gradient(self, shards: Shards) -> None:
        """One that bypasses the model is averaged by itself, so it must stay out of the terms on every rank.

        Some may have started the parameter's reduction by now, and others not.
        """
        if (parameter := self._by_shards.get(shards)) is not None:
            self._add_earlier(parameter)

    @functools.cached_property
    def _by_shards(self) -> dict[Shards, Tensor]:
        return {parameter.value: parameter for parameter in self._parameters}

    def reduce_up_to(self, count: int) -> None:
        """Small units wait for the next ones, since each collective has a fixed cost."""
        for end in range(self._num_started + 1, min(count, len(self._order)) + 1):
            units = self._order[self._num_started : end]
            if self._low_memory or end == len(self._order) or sum(unit.nbytes for unit in units) >= _BUCKET_BYTES:
                self._start([p for unit in units for p in unit.parameters if p.requires_grad], units[0].label)
                self._num_started = end

    def _start(self, parameters: list[Any], label: str) -> None:
        terms = []
        if self._low_memory:
            self._wait()
        for p in parameters:
            self._add_earlier(p)
            terms.append(self._waiting.pop(id(p)) if id(p) in self._waiting else self._zeros(p))
        transfers = [self._axes.reduce(p.value) for p in parameters]
        with _torch.outside_any_transform():
            reduction = Reduction(self._world, transfers, terms, label, self._store.copier, divisor=self._world.size)
        self._in_flight.append((parameters, reduction))

    def _wait(self) -> None:
        while self._in_flight:
            parameters, reduction = self._in_flight.pop(0)
            with _torch.outside_any_transform():
                averages = reduction.wait_for([p.value for p in parameters])
            for parameter, average in zip(parameters, averages, strict=True):
                if earlier := self._averages.get(id(parameter)):
                    average.local.add_(earlier.local)
                self._averages[id(parameter)] = average

    def finish(self, news: object) -> Sequence[object]:
        """Call it on every rank. It returns their `news`. A parameter that none has used keeps its gradient."""
        self.reduce_up_to(len(self._order))
        mine = [[at for at, p in enumerate(self._parameters) if id(p) in ids] for ids in (self._used, self._waiting)]
        *lists, all_news = zip(*self._world.distinct_values("ending a backward pass", (*mine, news)), strict=True)
        used, late = ([self._parameters[at] for at in sorted(set().union(*each))] for each in lists)
        if late:
            self._start(late, "gradients that came late")
        self._wait()
        self._store.open_passes.discard(self)
        for parameter in used:
            if not set_first_gradient(parameter, average := self._averages.pop(id(parameter))):
                _accumulate(parameter, ParallelTensor.of(average))
        return all_news


def _accumulate(parameter: ParallelTensor, grad: ParallelTensor) -> None:
    if has_own_hooks(parameter):
        _torch.accumulate_gradient(parameter, grad)
    elif parameter.grad is None:
        parameter.grad = grad
    else:
        parameter.grad.value.local.add_(grad.value.local)
