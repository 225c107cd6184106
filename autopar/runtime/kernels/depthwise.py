"""A depthwise convolution for CPUs, where torch's kernel for the weight's gradient is slow above a width of three."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar import _torch


class _Depthwise(_torch.Function):
    """The weight's gradient is itself a depthwise convolution: of each input plane, with its result's gradient."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return plain_depthwise(x, weight, bias, padding)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grads = ctx.saved_tensors, list[Tensor | None]([None] * 4)
        if ctx.needs_input_grad[0]:
            settings = None, [1, 1], ctx.padding, [1, 1], False, [0, 0], len(weight), [True, False, False]
            grads[0] = torch.ops.aten.convolution_backward.default(grad, x, weight, *settings)[0]
        if ctx.needs_input_grad[1]:
            planes = plain_depthwise(x.flatten(0, 1)[None], grad.flatten(0, 1)[:, None], None, ctx.padding)
            grads[1] = planes.view(len(x), *weight.shape).sum(0)
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum((0, 2, 3))
        return tuple(grads)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    """In two dimensions, with one filter for each channel, and no stride or dilation."""
    return (plain_depthwise if _torch.is_transforming() else _Depthwise.apply)(x, weight, bias, padding)


def plain_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    return torch.conv2d(x, weight, bias, 1, padding, 1, weight.shape[0])
