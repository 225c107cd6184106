"""Operators that slide a window over space: convolution, pooling, upsampling and padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar._torch import argument_values
from autopar.ir.graph import TensorType
from autopar.ir.operators import Hole, OpSharding, Signature
from autopar.rules.algorithm import Site
from autopar.rules.halo import Halo
from autopar.rules.registry import Batched, register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import halo
from autopar.runtime.kernels.depthwise import depthwise
from autopar.runtime.kernels.halo import Slab

_TILE = 32  # channels
aten = torch.ops.aten


def _space(count: int, slides: Callable[[int], bool] = lambda dim: True) -> tuple[str, str]:
    """The spatial part of the input's term and of the result's. `slides` takes a dimension, counted from the end."""
    names = [f"s{at}" if slides(at - count) else "_" for at in range(count)]
    return " ".join(name if name == "_" else f"~{name}" for name in names), " ".join(names)


def _each(setting: Any, count: int) -> list[int]:
    """A setting for each spatial dimension, where one number may stand for all."""
    return [setting] * count if isinstance(setting, int) else [*setting] * (count // len(setting))


def _convolution_settings(op: Signature) -> list[Any]:
    return [x if isinstance(x, bool) else _each(x, op.operands[0].ndim - 2) for x in op.args[3:8]]


def _convolution_reach(op: Signature, dim: int, start: int, stop: int) -> Slab:
    """Zeros in the slab take the place of the padding."""
    strides, paddings, dilations, transposed, _ = _convolution_settings(op)
    stride, padding, extent = strides[dim], paddings[dim], dilations[dim] * (op.operands[1].shape[dim] - 1) + 1
    if not transposed:
        first, end = start * stride - padding, (stop - 1) * stride - padding + extent
        return Slab(first, end, first, end, 0, stop - start)
    # Input i adds to the results from i * stride - padding on.
    first_read, end_read = -((extent - 1 - start - padding) // stride), (stop - 1 + padding) // stride + 1
    first = min(first_read, (start + padding) // stride)
    end = max(end_read, first + 1, -((extent - stop - padding) // stride) + 1)
    return Slab(first, end, first_read, end_read, start + padding - first * stride, stop - start)


def _convolution_call(sharding: OpSharding, site: Site, operands: Sequence[object], cuts: object) -> KernelCall:
    op, (x, weight, bias) = site.signature, [*operands, None][:3]
    group_inputs = op.operands[0].shape[1] // op.args[8] if op.args[8] > 1 else 0
    return call(halo.convolution, x, weight, bias, _convolution_settings(op), group_inputs, cuts)


_CONVOLUTION = Halo(_convolution_reach, _convolution_call)


@register(aten.convolution.default)
def convolution(
    x: TensorType,
    weight: TensorType,
    bias: TensorType | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Rule:
    (before, after), kernel = _space(x.ndim - 2, lambda dim: x.shape[dim] > 1), " _" * (x.ndim - 2)
    settings = stride, padding, dilation, transposed, output_padding
    positions = math.prod(x.shape[2:]) / (1 if transposed else math.prod(stride))
    flops = 2 * x.shape[0] * weight.numel * positions
    if groups == 1:
        text = f"n i {before}, {'i o' if transposed else 'o i'}{kernel}, +o -> n o {after}"
        efficiency = min(2 * x.shape[1] / _TILE, 1)  # an image's few channels leave most of a tile empty
        return Rule(text, kind="matmul", flops=flops, efficiency=efficiency, algorithms=(_CONVOLUTION,))

    is_plain = not transposed and {*stride, *dilation} == {1} and x.dtype == torch.float32 and weight.requires_grad
    is_wide_depthwise = is_plain and weight.shape[:2] == (groups, 1) and weight.ndim == 4 and max(weight.shape[2:]) > 3

    def local(place: Place, x: Hole, weight: Hole, bias: Hole | None = None) -> KernelCall:
        if is_wide_depthwise and place.device.type == "cpu":
            return call(depthwise, x, weight, bias, [*padding, *padding][:2])
        return call(aten.convolution.default, x, weight, bias, *settings, place.size("g"))

    text = f"n (g={groups} _) {before}, (g _) _{kernel}, (g _) -> n (g _) {after}"
    # A narrow group, as in a depthwise convolution, cannot fill a product kernel's tiles.
    efficiency = min(weight.shape[1] / _TILE, 1)
    return Rule(text, kind="matmul", flops=flops, efficiency=efficiency, local=local, algorithms=(_CONVOLUTION,))


@register(aten.convolution_backward.default)
def convolution_gradients(grad: TensorType, x: TensorType, weight: TensorType, *settings: Any) -> Rule:
    transposed, wanted = settings[4], settings[-1]
    rows, whole = dims(x.ndim, range(1, x.ndim)), ["_"] * x.ndim
    results = [term for term, is_wanted in zip((rows, whole, ["_"]), wanted, strict=True) if is_wanted]
    flops = 2.0 * sum(wanted[:2]) * weight.numel * math.prod((x if transposed else grad).shape[2:]) * x.shape[0]
    return Rule(line([rows, rows, whole], results), kind="matmul", flops=flops)


def _pool_reach(op: Signature, dim: int, start: int, stop: int) -> Slab:
    """The operator keeps its own padding, which is not zeros. So the slab starts a whole number of strides in."""
    given, count = argument_values(op.target, op.args, op.kwargs), _POOLS[op.target]
    size, stride, padding, dilation = (
        _each(x, count)[dim]
        for x in (
            given["kernel_size"],
            given["stride"] or given["kernel_size"],
            given["padding"],
            given.get("dilation", 1),
        )
    )
    first_read = max(start * stride - padding, 0)
    end = min((stop - 1) * stride - padding + dilation * (size - 1) + 1, op.operands[0].shape[dim])
    # Not all kernels take an input that is shorter than the window, even with padding.
    first = max(min(first_read, end - size), 0) // stride * stride
    return Slab(
        first, max(end, min(size, op.operands[0].shape[dim])), first_read, end, start - first // stride, stop - start
    )


def _pool_call(sharding: OpSharding, site: Site, operands: Sequence[object], cuts: object) -> KernelCall:
    op = site.signature
    return call(halo.pool, op.target, operands[0], op.args[1:], op.operands[0].shape[-_POOLS[op.target] :], cuts)


def _pool(op: Any, count: int) -> Callable[..., Rule]:
    def rule(x: TensorType, *settings: object) -> Rule:
        lead, (before, after) = " ".join(dims(x.ndim - count)), _space(count, lambda dim: x.shape[dim] > 1)
        results = ", ".join([f"{lead} {after}"] * (1 + ("indices" in op.name())))
        return Rule(f"{lead} {before} -> {results}", algorithms=(_POOL,))

    return rule


_POOL = Halo(_pool_reach, _pool_call)
_POOLS = {aten.avg_pool2d.default: 2, aten.max_pool2d_with_indices.default: 2}
_POOLS |= {aten.avg_pool3d.default: 3, aten.max_pool3d_with_indices.default: 3}
for _op, _count in _POOLS.items():
    register(_op)(_pool(_op, _count))

# How many entries to either side of the nearest one an upsampling reads.
_RADII = dict.fromkeys(
    (aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default), 0
)
_RADII |= dict.fromkeys(
    (
        aten._upsample_nearest_exact1d.default,
        aten._upsample_nearest_exact2d.default,
        aten._upsample_nearest_exact3d.default,
    ),
    0,
)
_RADII |= dict.fromkeys(
    (aten.upsample_linear1d.default, aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default), 1
)
_RADII |= {aten.upsample_bicubic2d.default: 2}


def _upsampling_reach(op: Signature, dim: int, start: int, stop: int) -> Slab:
    size, radius = op.operands[0].shape[dim], _RADII[op.target]
    scale = op.results[0].shape[dim] // size
    first, end = max(start // scale - radius, 0), min((stop - 1) // scale + 1 + radius, size)
    return Slab(first, end, first, end, start - first * scale, stop - start)


def _upsampling_call(sharding: OpSharding, site: Site, operands: Sequence[object], cuts: object) -> KernelCall:
    op = site.signature
    return call(halo.upsample, op.target, operands[0], op.args[1], op.args[2:], op.operands[0].shape[2:], cuts)


_UPSAMPLING = Halo(_upsampling_reach, _upsampling_call)


@register(*_RADII)
def upsampling(x: TensorType, size: Sequence[int], *settings: object) -> Rule:
    """Only under a scale that is a power of two does a slab get the very positions and weights of the whole."""
    aligns_corners = any(each is True for each in settings)
    scales = [*(each for each in settings if not isinstance(each, bool)), *[None] * len(size)][: len(size)]

    def slides(dim: int) -> bool:
        scale = size[dim] / x.shape[dim]
        return (
            x.shape[dim] > 1 and scale in (1, 2, 4, 8, 16, 32) and scales[dim] in (None, scale) and not aligns_corners
        )

    before, after = _space(len(size), slides)
    return Rule(f"d0 d1 {before} -> d0 d1 {after}", algorithms=(_UPSAMPLING,))


register(aten.reflection_pad1d.default, aten.replication_pad1d.default)(Batched(1))
register(aten.reflection_pad2d.default, aten.replication_pad2d.default)(Batched(2))
register(aten.reflection_pad3d.default, aten.replication_pad3d.default)(Batched(3))
register(aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default, aten.max_unpool2d.default)(Batched(2))
register(aten._adaptive_avg_pool3d.default, aten.adaptive_max_pool3d.default, aten.max_unpool3d.default)(Batched(3))
register(aten.fractional_max_pool2d.default)(Batched(lambda x, *others: [2, 1] if x.ndim == 4 else None))
register(aten.fractional_max_pool3d.default)(Batched(lambda x, *others: [3, 1] if x.ndim == 5 else None))
register(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)(Batched(2))
register(aten.pixel_shuffle.default, aten.pixel_unshuffle.default, aten.im2col.default)(Batched(3))
register(aten.col2im.default)(Batched(2))
register(aten.avg_pool2d_backward.default, aten._adaptive_avg_pool2d_backward.default)(Batched(2))
register(aten.avg_pool3d_backward.default, aten._adaptive_avg_pool3d_backward.default)(Batched(3))
register(aten.max_pool2d_with_indices_backward.default)(Batched(2))
register(aten.max_pool3d_with_indices_backward.default)(Batched(3))
