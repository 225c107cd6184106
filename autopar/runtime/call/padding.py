"""Outputs at padded positions, which a call leaves out until one of them is read.

The packed graph gives such an output zeros there. A read runs the dense graph on the weights as they were at the call,
and takes those positions from it. The weights are copied only if they change while an output is still held.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError
from autopar.runtime.call.outputs import DROPPED_UNREAD, LazyTensor, Reader
from autopar.runtime.kernels.derivatives import linear_map
from autopar.runtime.kernels.ops import with_value
from autopar.runtime.kernels.packed import on_device
from autopar.runtime.params.tensor import ParallelTensor, laid_out_like

RunDense = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from plain tensors for the graph's inputs to its results


class _Recorded:
    """What a backward pass needs of the reads. Until there is one, it keeps no tensor alive."""

    def __init__(self, hidden: Sequence[np.ndarray]) -> None:
        self.hidden = hidden
        self.sources: Sequence[Tensor] = ()  # of the dense graph
        self.results: Sequence[Tensor] = ()
        self.run: RunDense | None = None


class _Padding:
    """Lives as long as one of the call's outputs does."""

    def __init__(self, recorded: _Recorded, sources: Sequence[Tensor], run: RunDense) -> None:
        self._recorded, self._sources, self._run = recorded, sources, run
        self._copies = [_torch.copy_on_write(_torch.local_tensor(x).detach()) for x in sources]

    def compute(self) -> Sequence[Tensor]:
        if not self._recorded.results:
            with _torch.above_autograd():
                self._recorded.sources = [*map(_as_it_was, self._sources, self._copies)]
                self._recorded.results, self._recorded.run = self._run(self._recorded.sources), self._run
        return self._recorded.results


def _as_it_was(source: Tensor, copy: Tensor) -> Tensor:
    if not source.requires_grad:
        return copy
    return with_value(source.to_local() if isinstance(source, ParallelTensor) else source, copy)


class _Complete(_torch.Function):
    """Takes the packed graph's outputs and then its sources. Its results are LazyTensors."""

    @staticmethod
    def forward(
        ctx: _torch.Context, recorded: _Recorded, compute: Callable[[], Sequence[Tensor]], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        count = len(recorded.hidden)
        ctx.recorded, ctx.compute = recorded, weakref.ref(compute)
        ctx.parameters = [x if isinstance(x, ParallelTensor) else None for x in tensors[count:]]

        def complete(number: int, x: Tensor) -> Tensor:
            @functools.cache
            def read() -> Tensor:
                whole = LazyTensor.values_of(x).detach()
                hidden = on_device(recorded.hidden[number], whole.device)
                return torch.where(hidden, compute()[number].detach(), whole, out=torch.empty_like(whole))

            return LazyTensor.reading(read, x)

        results = tuple(complete(number, x) for number, x in enumerate(tensors[:count]))
        ctx.mark_non_differentiable(*(new for new, x in zip(results, tensors, strict=False) if not x.requires_grad))
        return results

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recorded, keeps_graph = ctx.recorded, torch.is_grad_enabled()
        at_padding = {
            number: grad.masked_fill(~on_device(recorded.hidden[number], grad.device), 0)
            for number, grad in enumerate(grads)
            if grad is not None
        }
        at_padding = {number: grad for number, grad in at_padding.items() if keeps_graph or grad.any()}
        if not at_padding:
            return None, None, *grads, *[None] * len(ctx.parameters)
        if not recorded.results and (ctx.compute() is None or not ctx.compute()()):
            raise AutoparError(DROPPED_UNREAD)
        # A graph for second derivatives gets a run of its own, since the pass through it frees what that has saved.
        results = recorded.run(recorded.sources) if keeps_graph else recorded.results
        ends, wanted = [results[number] for number in at_padding], [x for x in recorded.sources if x.requires_grad]
        found = iter(torch.autograd.grad(ends, wanted, [*at_padding.values()], True, keeps_graph, allow_unused=True))
        of_sources = [next(found) if x.requires_grad else None for x in recorded.sources]
        _torch.before_gradients_are_added()
        return None, None, *grads, *map(_for_source, ctx.parameters, of_sources)


def _for_source(parameter: ParallelTensor | None, grad: Tensor | None) -> Any:
    if parameter is None or grad is None:
        return grad
    return linear_map(grad, lambda x: laid_out_like(parameter, x.detach().contiguous()), _torch.local_tensor)


def with_padding(
    results: Sequence[Tensor],
    hidden: Mapping[int, np.ndarray],
    sources: Sequence[Tensor],
    run: RunDense,
    reader: Reader,
) -> list[Tensor]:
    """`hidden` flags the entries that the packed graph has left out of some of its `results`."""
    recorded = _Recorded([*hidden.values()])
    padding = _Padding(recorded, sources, lambda xs: [*map(run(xs).__getitem__, hidden)])
    compute = reader.together(padding.compute, "an output at its padded positions")
    complete = dict(
        zip(hidden, _Complete.apply(recorded, compute, *map(results.__getitem__, hidden), *sources), strict=True)
    )
    return [complete.get(number, x) for number, x in enumerate(results)]
