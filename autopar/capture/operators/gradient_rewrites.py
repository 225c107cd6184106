"""Rewrites the operators of autograd's formulas, which a capture meets where `forward` takes derivatives itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autopar._torch import ZERO_TENSOR, spelt_out

aten = torch.ops.aten


def _batch_norm_backward(grad: Tensor, x: Tensor, *others: Any) -> object:
    """The statistics are computed again, since the saved ones have no history for a second derivative to follow."""
    weight, mean, variance, _, _, training, eps, wanted = others
    dims, per_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - (wide.mean(dims) if training else mean).view(per_channel)
    scale = ((centred.square().mean(dims) if training else variance).view(per_channel) + eps).rsqrt()
    product, x_grad = grad * centred * scale, grad
    if training:
        x_grad = grad - grad.mean(dims, keepdim=True) - centred * scale * product.mean(dims, keepdim=True)
    x_grad = (x_grad * (scale if weight is None else scale * weight.view(per_channel))).to(x.dtype)
    return x_grad, *(
        term.sum(dims).to(weight.dtype) if wants else None
        for term, wants in zip((product, grad), wanted[1:], strict=True)
    )


def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *others: Any) -> object:
    """`inverse` has no history, and eps is not given. So its derivative comes from the variance, computed again."""
    weight, rows, channels, _, groups, wanted = others
    grouped = x.reshape(rows, groups, -1).to(inverse.dtype)
    centred = grouped - grouped.mean(2, keepdim=True)
    variance = centred.square().mean(2, keepdim=True)
    scale = (variance - variance.detach() + inverse[..., None].pow(-2)).rsqrt()
    normed, grad = centred * scale, grad.reshape(rows, channels, -1)
    weighed = (grad if weight is None else grad * weight[:, None]).reshape(grouped.shape)
    x_grad = weighed - weighed.mean(2, keepdim=True) - normed * (weighed * normed).mean(2, keepdim=True)
    weight_grad = (grad * normed.view(grad.shape)).sum((0, 2)) if wanted[1] else None
    return (x_grad * scale).reshape(x.shape).to(x.dtype), weight_grad, grad.sum((0, 2)) if wanted[2] else None


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *others: Any) -> object:
    """The input's gradient alone is the opposite convolution, which has all of a convolution's ways to be split."""
    _, stride, padding, dilation, transposed, output_padding, groups, wanted = others
    if [*wanted] != [True, False, False] or any(output_padding):
        return NotImplemented
    stride, padding, dilation = ([*each] * ((x.ndim - 2) // len(each)) for each in (stride, padding, dilation))
    sizes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    unread = [0 if transposed else (n + 2 * pad - gap * (k - 1) - 1) % step for n, k, step, pad, gap in sizes]
    return torch.convolution(grad, weight, None, stride, padding, dilation, not transposed, unread, groups), None, None


_LOSSES = "nll_loss", "nll_loss2d", "mse_loss", "smooth_l1_loss", "huber_loss"
_SPELT_OUT = [
    getattr(aten, f"{x}_backward").default for x in (*_LOSSES, "select", "slice", "diagonal", "glu", "_prelu_kernel")
]
GRADIENT_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten.convolution_backward.default: _convolution_backward,
    ZERO_TENSOR: torch.zeros,  # forward mode's, which has no memory
    **{op: spelt_out(op) for op in _SPELT_OUT},
}
