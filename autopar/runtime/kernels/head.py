"""A linear and the summed cross-entropy of its result, some rows at a time, so that the logits never exist together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.derivatives import differentiable_gradients
from autopar.runtime.kernels.statistics import wide_dtype
from autopar.runtime.kernels.vocabulary import logits_gradient, plain_row_losses, row_losses

MAX_CHUNKS = 16


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Narrow products are added up in fp32."""
    if total is None:
        return a.mm(b).to(wide_dtype(a))
    return torch.addmm(total, a, b, out=total) if total.dtype == a.dtype else total.add_(a.mm(b))


class _Gradients:
    """Of the linear's input, weight and bias, filled in chunk by chunk."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool, count: int, trains: bool) -> None:
        self._weight, self._flipped, self._trains = weight.T if flipped else weight, flipped, trains
        self.of_input, self.of_weight = x.new_empty(x.shape), None
        self.of_bias = None if bias is None else torch.zeros_like(bias, dtype=wide_dtype(bias))
        self._chunks = zip(_chunks(x, count), _chunks(self.of_input, count), strict=True)

    def add(self, grad: Tensor) -> None:
        """Takes the gradient of the next chunk's logits."""
        rows, room = next(self._chunks)
        torch.mm(grad, self._weight, out=room)
        if self._trains:
            factors = (rows.T, grad) if self._flipped else (grad.T, rows)
            self.of_weight = _add_product(self.of_weight, *factors)  # type: ignore[assignment]
        if self.of_bias is not None:
            self.of_bias += grad.sum(0, dtype=self.of_bias.dtype)


def _chunks(x: Tensor, count: int) -> Sequence[Tensor]:
    return x.flatten(0, -2).tensor_split(count)


def computes_logits_twice(dtype: torch.dtype) -> bool:
    """fp16 would lose a gradient that is formed before the loss has been scaled."""
    return dtype == torch.float16


class _HeadLoss(_torch.Function):
    """The result is a scalar, so the forward pass can compute the gradients but for one factor."""

    @staticmethod
    def forward(
        ctx: _torch.Context, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
    ) -> Tensor:
        classes, factors, flipped, least_rows, *settings = rest
        # Ranks that exchange statistics hold the same rows, so they count the same chunks.
        count = min(max(target.numel() // least_rows, 1), MAX_CHUNKS)
        waits = computes_logits_twice(x.dtype)
        grads = None if waits else _Gradients(x, weight, bias, flipped, count, ctx.needs_input_grad[1])
        losses, all_statistics = [], []
        factors = torch.ones_like(target, dtype=wide_dtype(x)) if factors is None else factors.to(wide_dtype(x))
        ctx.factors = factors.reshape(-1).tensor_split(count)
        for rows, labels, own in zip(
            _chunks(x, count), target.reshape(-1).long().tensor_split(count), ctx.factors, strict=True
        ):
            logits = torch.nn.functional.linear(rows, weight.T if flipped else weight, bias)
            loss, *statistics = row_losses(logits, labels, classes, *settings, owned=True)
            if grads:
                grads.add(logits_gradient(own, logits, logits, *statistics))
            else:
                all_statistics.append(statistics)
            losses.append(loss * own)
            del logits
        ctx.save_for_backward(x, weight, bias, *((grads.of_input, grads.of_weight, grads.of_bias) if grads else ()))
        ctx.rest = target, *rest
        ctx.statistics = all_statistics
        ctx.has_labels = (target != settings[0]).any()
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, *unscaled = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, lambda *xs: _plain_head_loss(*xs, *ctx.rest), (x, weight, bias), grad)
        grad = torch.where(ctx.has_labels, grad, 0)  # a mean over no labels sends an infinite one
        nothing_for_the_rest = [None] * (len(ctx.needs_input_grad) - 3)
        if unscaled:
            scaled = [
                None if not wanted else each.mul_(grad) if _torch.is_last_use(each) else each * grad
                for each, wanted in zip(unscaled, ctx.needs_input_grad, strict=False)
            ]
            return *scaled, *nothing_for_the_rest
        count, flipped = len(ctx.statistics), ctx.rest[3]
        grads = _Gradients(x, weight, bias, flipped, count, ctx.needs_input_grad[1])
        for rows, statistics, own in zip(_chunks(x, count), ctx.statistics, ctx.factors, strict=True):
            logits = torch.nn.functional.linear(rows, weight.T if flipped else weight, bias)
            grads.add(logits_gradient(grad * own, logits, logits, *statistics))
            del logits
        return grads.of_input, grads.of_weight, grads.of_bias, *nothing_for_the_rest


def _plain_head_loss(*args: Any) -> Tensor:
    x, weight, bias, target, classes, factors, flipped, _, *settings = args
    logits = torch.nn.functional.linear(x.flatten(0, -2), weight.T if flipped else weight, bias)
    losses = plain_row_losses(logits, target.reshape(-1).long(), classes, *settings)
    return (losses if factors is None else losses * factors.reshape(-1).to(losses.dtype)).sum()


def head_loss(*args: object) -> Tensor:
    """Takes the linear's input, weight and bias, the labels, the classes' weights and a factor for each row's loss.

    Then whether the weight has its input features first, the fewest rows in a chunk, and the rest of `row_losses`.
    """
    return (_plain_head_loss if _torch.is_transforming() else _HeadLoss.apply)(*args)
