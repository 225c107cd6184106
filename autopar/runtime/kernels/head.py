"""A linear and the summed cross-entropy of its result, some rows at a time, so that the logits never exist together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.ops import refuse_double_backward, without_autocast
from autopar.runtime.kernels.statistics import wide_dtype
from autopar.runtime.kernels.vocabulary import logits_gradient, row_losses


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor:
    return torch.nn.functional.linear(x, weight.T if flipped else weight, bias)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Narrow products are added up in fp32."""
    if total is None:
        return a.mm(b).to(wide_dtype(a))
    return torch.addmm(total, a, b, out=total) if total.dtype == a.dtype else total.add_(a.mm(b))


class _HeadLoss(_torch.Function):
    """The result is a scalar, so the forward pass can compute the gradients but for one factor."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool, count: int, target: Tensor, *rest: Any
    ) -> Tensor:
        rows, losses = x.flatten(0, -2), []
        x_grad, weight_grad = x.new_empty(x.shape), None
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=wide_dtype(bias))
        chunks = (each.tensor_split(count) for each in (rows, target.reshape(-1).long(), x_grad.flatten(0, -2)))
        for some, labels, room in zip(*chunks, strict=True):
            grad = _linear(some, weight, bias, flipped)
            loss, saved, constants = row_losses(grad, labels, *rest, owned=True)
            logits_gradient(torch.ones_like(loss), grad, grad, saved, constants)
            torch.mm(grad, weight.T if flipped else weight, out=room)
            if ctx.needs_input_grad[1]:
                weight_grad = _add_product(weight_grad, *((some.T, grad) if flipped else (grad.T, some)))
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=bias_grad.dtype)
            losses.append(loss)
            del grad
        ctx.save_for_backward(x_grad, weight_grad, bias_grad)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        scaled = [
            None if not wanted else x.mul_(grad) if _torch.is_last_use(x) else x * grad
            for x, wanted in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        ]
        return *scaled, *[None] * (len(ctx.needs_input_grad) - 3)


def head_loss(*args: Any) -> Tensor:
    """Takes a linear's arguments, whether its weight has the inputs first, the count of chunks, and the loss's."""
    return _HeadLoss.apply(*args)


class LazyLogits(NamedTuple):
    """Logits that are computed only if somebody reads them, from copies that keep their forward-time values."""

    operands: Sequence[Tensor]
    flipped: bool
    shape: Sequence[int] | None

    def make(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        with without_autocast(x.device.type):
            logits = _linear(x, weight, bias, self.flipped)
        return logits if self.shape is None else logits.view(self.shape)


def lazy_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool, shape: Sequence[int] | None
) -> LazyLogits:
    return LazyLogits([each.clone() for each in (x, weight, bias) if each is not None], flipped, shape)
