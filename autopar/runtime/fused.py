"""Runs of cheap operators as one function each, with fewer passes over memory and less saved for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.runtime.ops import refuse_double_backward


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return x * scale if weight is None else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        """LayerNorm's kernel does the work. Told that the mean is zero, it only takes out one term too many."""
        refuse_double_backward()
        x, weight, scale = ctx.saved_tensors
        grad, scale, wanted = grad.contiguous(), scale.contiguous(), [*ctx.needs_input_grad[:2], False]
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, x.shape[-1:], torch.zeros_like(scale), scale, weight, None, wanted
        )
        if wanted[0]:
            total = grad.sum(-1) if weight is None else torch.mv(grad.view(-1, len(weight)), weight)
            x_grad += total.view(scale.shape).mul_(scale).div_(x.shape[-1])
        return x_grad if wanted[0] else None, weight_grad if wanted[1] else None, None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """For fp32 or wider on a CPU, where torch has no kernel of its own."""
    return _RmsNorm.apply(x, weight, eps)


def _turn(x: Tensor, cos: Tensor, first: Tensor, second: Tensor, sign: int) -> Tensor:
    result = x * cos
    (low, high), (new_low, new_high) = x.chunk(2, -1), result.chunk(2, -1)
    new_low.addcmul_(high, first, value=-sign)
    new_high.addcmul_(low, second, value=sign)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turn(x, cos, first, second, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turn(grad, cos, second, first, -1), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + cat([-high, low]) * sin`, where `low` and `high` are the halves of the last dimension."""
    return _Rotate.apply(x, cos, sin)


def plain_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin
