"""Sums a step's gradients over its microbatches, and hands them on once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.pipeline.run import PipelineCall


class HandOver(torch.autograd.Function):
    """The identity on `token`. Its backward gives `grads` away to `values`, so each is freed once it is reduced."""

    @staticmethod
    def forward(ctx: _torch.Context, grads: list[Tensor | None], token: Tensor, *values: Tensor) -> Tensor:
        ctx.grads = grads
        return token.detach()

    @staticmethod
    def backward(ctx: _torch.Context, token: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads[:] = [*ctx.grads], []
        return None, token, *grads


class GradientSums:
    """The microbatches add into leaves, from which one more backward pass goes on to the parameters."""

    def __init__(self, run: PipelineCall, sources: Sequence[Tensor]) -> None:
        self._run, self._grads = run, list[Tensor | None]()
        self._keys = [key for key, x in run.values.items() if x.requires_grad]
        self._root = HandOver.apply(self._grads, run.token, *map(run.values.__getitem__, self._keys))
        run.values = {key: x.detach().requires_grad_(x.requires_grad) for key, x in run.values.items()}
        for key in self._keys:  # a weight that autocast has narrowed still sums its gradient in its own dtype
            run.values[key].grad_dtype = sources[key[0]].dtype

    def finish(self, loss: int) -> None:
        run = self._run
        self._grads += [run.values[key].grad for key in self._keys]
        for key in self._keys:
            run.values[key].grad = None
        run.release()
        run.used.add(loss)
        if self._root.requires_grad:
            self._root.backward(run.token.detach())
