"""Custom autograd functions that are never run on fake tensors, since their kernels need data or fix the sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# For each such function: one that takes its arguments, and returns empty tensors like its results.
EMPTY_RESULTS: dict[type, Callable[..., Any]] = {}


class Pretend(torch.autograd.Function):
    """Stands for one of them in a dry run. It is taken to save its tensor arguments."""

    @staticmethod
    def forward(ctx: Any, function: type, *args: Any) -> Any:
        ctx.positions = [at for at, x in enumerate(args, 1) if isinstance(x, Tensor)]
        ctx.save_for_backward(*(args[at - 1] for at in ctx.positions))
        return EMPTY_RESULTS[function](*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.positions, ctx.saved_tensors, strict=True))
        return tuple(torch.empty_like(saved[at]) if needs else None for at, needs in enumerate(ctx.needs_input_grad))
