"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.ir.operators import Hole
from autopar.rules.registry import Batched, register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import batch_norm, fused, statistics

aten = torch.ops.aten


def _norm(x: TensorType, num_dims: int, weight_type: TensorType | None, eps: float, centre: bool) -> Rule:
    if num_dims > 1:
        row = " _" * num_dims
        return Rule(f"...{row},{row},{row} -> ...{row}", kind="norm")

    def local(place: Place, operand: Hole, *affine: object) -> KernelCall | None:
        weight, bias = [*([] if weight_type else [None]), *affine, None, None][:2]
        if place.is_split("h"):
            return call(statistics.norm, operand, weight, bias, eps, centre, x.shape[-1], place.group("h"))
        plain = x.dtype.itemsize >= 4 and x.dtype.is_floating_point and (weight_type or x).dtype == x.dtype
        fusable = plain and not centre and place.device.type == "cpu"
        return call(fused.rms_norm, operand, weight, eps) if fusable else None

    return Rule("... h, h, h -> ... h", kind="norm", local=local, exchanges={"h": (1, 1)})


@register(aten.layer_norm.default)
def layer_norm(
    x: TensorType, shape: Sequence[int], weight: Any = None, bias: object = None, eps: float = 1e-5, cudnn: bool = True
) -> Rule:
    return _norm(x, len(shape), weight, eps, centre=True)


@register(aten.rms_norm.default)
def rms_norm(x: TensorType, shape: Sequence[int], weight: TensorType | None = None, eps: float | None = None) -> Rule:
    default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _norm(x, len(shape), weight, default if eps is None else eps, centre=False)


register(aten.native_layer_norm.default)(Batched(lambda x, shape, *others: [len(shape)]))


@register(aten.native_layer_norm_backward.default)
def layer_norm_gradients(grad: TensorType, x: TensorType, shape: Sequence[int], *others: Any) -> str:
    rows, row, wanted = dims(x.ndim, range(-len(shape), 0)), ["_"] * len(shape), others[-1]
    results = [term for term, is_wanted in zip((rows, row, row), wanted, strict=True) if is_wanted]
    return line([rows] * 4 + [row] * 2, results)


@register(aten.group_norm.default)
def group_norm(
    x: TensorType, groups: int, weight: object = None, bias: object = None, eps: float = 1e-5, cudnn: bool = True
) -> Rule:
    space = dims(x.ndim)[2:]

    def local(place: Place, x: Hole, *affine: object) -> KernelCall:
        given = iter(affine)
        both = [None if absent is None else next(given) for absent in (weight, bias)]
        if any(map(place.is_split, space)):
            return call(batch_norm.group_norm, x, place.size("g"), *both, eps, place.group(*space))
        return call(aten.group_norm.default, x, place.size("g"), *both, eps, cudnn)

    term = f"n (g={groups} !c) {' '.join(space)}"
    return Rule(f"{term}, (g c), (g c) -> {term}", local=local, exchanges=dict.fromkeys(space, (1, 1)))


@register(aten.native_group_norm.default)
def native_group_norm(x: TensorType, weight: object, bias: object, rows: int, *settings: object) -> Rule:
    def local(place: Place, x: Hole, *affine: object) -> KernelCall:
        given = iter(affine)
        both = [None if absent is None else next(given) for absent in (weight, bias)]
        return call(batch_norm.native_group_norm, x, *both, place.size("d0"), *settings)

    term = dims(x.ndim, range(1, x.ndim))
    return Rule(line([term, ["_"], ["_"]], [term, ["d0", "_"], ["d0", "_"]]), local=local)


@register(aten.batch_norm.default)
def batch_norm_in_eval(x: TensorType, *others: object) -> str:
    return line([dims(x.ndim), *[["d1"]] * 4], [dims(x.ndim)])


@register(aten._native_batch_norm_legit.no_stats)
def batch_norm_in_training(
    x: TensorType, weight: object, bias: object, training: bool, momentum: float, eps: float
) -> Rule:
    """Gives the batch's mean and inverse deviation too. Ranks exchange three numbers a channel, and two in backward."""
    names = dims(x.ndim)
    across = [name for name in names if name != "d1"]

    def local(place: Place, x: Hole, *affine: object) -> KernelCall | None:
        given = iter(affine)
        both = [None if absent is None else next(given) for absent in (weight, bias)]
        return (
            call(batch_norm.batch_norm, x, *both, eps, place.group(*across))
            if any(map(place.is_split, across))
            else None
        )

    text = line([names, ["d1"], ["d1"]], [names, ["d1"], ["d1"]])
    return Rule(text, local=local, exchanges=dict.fromkeys(across, (1, 1)))
