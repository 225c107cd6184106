"""A linear and the summed cross-entropy of its result, some rows at a time, so that the logits never exist together."""

from __future__ import annotations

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


class _HeadLoss(_torch.Function):
    """The result is a scalar, so the forward pass can compute the gradients but for one factor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Tensor:
        classes, flipped, least_rows, *settings = rest
        rows, losses = x.flatten(0, -2), []
        # Ranks that exchange statistics hold the same rows, so they count the same chunks.
        count = min(max(len(rows) // least_rows, 1), MAX_CHUNKS)
        x_grad, weight_grad = x.new_empty(x.shape), None
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=wide_dtype(bias))
        chunks = (each.tensor_split(count) for each in (rows, target.reshape(-1).long(), x_grad.flatten(0, -2)))
        for some, labels, room in zip(*chunks, strict=True):
            grad = torch.nn.functional.linear(some, weight.T if flipped else weight, bias)
            loss, saved, constants = row_losses(grad, labels, classes, *settings, owned=True)
            logits_gradient(torch.ones_like(loss), grad, grad, saved, constants)
            torch.mm(grad, weight.T if flipped else weight, out=room)
            if ctx.needs_input_grad[1]:
                weight_grad = _add_product(weight_grad, *((some.T, grad) if flipped else (grad.T, some)))
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=bias_grad.dtype)
            losses.append(loss)
            del grad
        ctx.save_for_backward(x_grad, weight_grad, bias_grad, x, weight, bias)
        ctx.rest = target, *rest
        ctx.has_labels = (target != settings[0]).any()
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, lambda *xs: _plain_head_loss(*xs, *ctx.rest), saved[3:], grad)
        grad = torch.where(ctx.has_labels, grad, 0)  # a mean over no labels sends an infinite one
        scaled = [
            None if not wanted else x.mul_(grad) if _torch.is_last_use(x) else x * grad
            for x, wanted in zip(saved[:3], ctx.needs_input_grad, strict=False)
        ]
        return *scaled, *[None] * (len(ctx.needs_input_grad) - 3)


def _plain_head_loss(*args: Any) -> Tensor:
    x, weight, bias, target, classes, flipped, _, *settings = args
    logits = torch.nn.functional.linear(x.flatten(0, -2), weight.T if flipped else weight, bias)
    return plain_row_losses(logits, target.reshape(-1).long(), classes, *settings).sum()


def head_loss(*args: Any) -> Tensor:
    """Takes the linear's input, weight and bias, the labels and the classes' weights.

    Then whether the weight has its input features first, the fewest rows in a chunk, and the rest of `row_losses`.
    """
    return (_plain_head_loss if _torch.is_transforming() else _HeadLoss.apply)(*args)
