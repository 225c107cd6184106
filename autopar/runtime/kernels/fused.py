"""Fused chains of cheap operators, with fewer passes over memory and less saved for backward."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.derivatives import differentiable_gradients

# Below so many elements, an autograd function in Python costs the host more time than it saves the device.
_LEAST_ON_A_CPU, _LEAST_ON_A_GPU = 1 << 10, 1 << 21


def _is_worth_fusing(x: Tensor) -> bool:
    """It also saves fewer tensors, each of which costs two calls of Python where there are hooks on them."""
    is_large = x.numel() >= (_LEAST_ON_A_CPU if x.is_cpu else _LEAST_ON_A_GPU)
    return (is_large or _torch.saved_tensor_hooks() is not None) and not _torch.is_transforming()


class _RmsNorm(_torch.Function):
    """RMSNorm that saves only its input, its weight and one scale per row."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        ctx.eps = eps
        return x * scale if weight is None else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Uses LayerNorm's kernel with a mean of zero. That still subtracts the mean's term, which is added back."""
        x, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiable_gradients(
                ctx, lambda x, weight: plain_rms_norm(x, weight, ctx.eps), (x, weight), grad
            )
        grad, scale, wanted = grad.contiguous(), scale.contiguous(), [*ctx.needs_input_grad[:2], False]
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, x, x.shape[-1:], torch.zeros_like(scale), scale, weight, None, wanted
        )
        if wanted[0]:
            total = grad.sum(-1) if weight is None else grad @ weight
            x_grad.add_(total.view_as(scale).mul_(scale), alpha=1 / x.shape[-1])
        return x_grad if wanted[0] else None, weight_grad if wanted[1] else None, None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """For fp32 or wider on a CPU, where torch has no kernel of its own."""
    return (_RmsNorm.apply if _is_worth_fusing(x) else plain_rms_norm)(x, weight, eps)


def _halves(x: Tensor) -> Sequence[Tensor]:
    return x.split_with_sizes([x.shape[-1] // 2] * 2, -1)


def _rotate_halves(x: Tensor, cos: Tensor, first: Tensor, second: Tensor, sign: int) -> Tensor:
    result = x * cos
    (low, high), (new_low, new_high) = _halves(x), _halves(result)
    new_low.addcmul_(high, first, value=-sign)
    new_high.addcmul_(low, second, value=sign)
    return result


class _Rotate(_torch.Function):
    """Rotary embedding, whose backward is the inverse rotation and so needs no saved input."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = _halves(sin)
        ctx.save_for_backward(cos, first, second)
        return _rotate_halves(x, cos, first, second, 1)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, first, second = ctx.saved_tensors
        if torch.is_grad_enabled():
            return plain_rotate(grad, cos, -torch.cat([second, first], -1)), None, None
        return _rotate_halves(grad, cos, second, first, -1), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + cat([-high, low]) * sin`, where `low` and `high` are the halves of the last dimension."""
    if _is_worth_fusing(x):
        return _Rotate.apply(x, cos, sin)
    if _torch.is_transforming() or type(x) is not Tensor:
        return plain_rotate(x, cos, sin)
    width = x.shape[-1]
    return torch.addcmul(x * cos, x.roll(width // 2, -1), sin * _signs(width, x.dtype, x.device))


@functools.lru_cache(maxsize=16)
def _signs(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (torch.arange(width, device=device) >= width // 2).to(dtype) * 2 - 1


def scaled_linear(x: Tensor, weight: Tensor, factor: float) -> Tensor:
    return torch.nn.functional.linear(x if factor == 1 else x * factor, weight)


def plain_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin
