"""Embeddings, losses, norms, pooling and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.rules.registry import register
from autopar.rules.rule import Call, Place, Rule, call, dims, line
from autopar.rules.shapes import along
from autopar.runtime.kernels import fused, head, statistics, vocabulary

aten = torch.ops.aten


@register(aten.embedding.default)
def embedding(table: TensorType, indices: TensorType, padding_idx: int = -1, by_frequency: bool = False) -> Rule:
    def local(place: Place, table: Any, indices: Any) -> Call | None:
        if not place.is_split("v"):
            return None
        return call(vocabulary.embedding, table, indices, place.offset("v"), padding_idx)

    # Frequencies are counted over all indices and all rows.
    rows = " ".join(dims(indices.ndim, range(indices.ndim) if by_frequency else ()))
    return Rule(f"{'_' if by_frequency else 'v'} h, {rows} -> {rows} h", kind="table", local=local, ranged=("v",))


@register(vocabulary.tied_embedding)
def tied_embedding(table: TensorType, indices: TensorType, offset: int, padding_idx: int) -> Rule:
    def local(place: Place, table: Any, indices: Any) -> Call:
        return call(vocabulary.tied_embedding, table, indices, place.offset("v"), padding_idx)

    return Rule("v h, ... -> ... h, v h", kind="table", local=local, ranged=("v",), runs_empty=True, hands_on={1: 0})


@register(head.head_loss)
def head_loss(x: TensorType, weight: TensorType, bias: Any, target: TensorType, classes: Any, *settings: Any) -> Rule:
    def local(place: Place, *operands: Any) -> Call | None:
        given = iter(operands)
        tensors = [each and next(given) for each in (x, weight, bias, target, classes)]
        if place.is_split("v"):
            return call(head.head_loss, *tensors, *settings, place.offset("v"), place.group("v"))
        return None

    rows, flipped = " ".join(dims(x.ndim - 1)), settings[0]
    terms = [f"{rows} _", "_ v" if flipped else "v _", bias and "v", f"({rows})", classes and "_"]
    text = ", ".join(filter(None, terms)) + " -> "
    return Rule(text, kind="loss", local=local, ranged=("v",), exchanges={"v": (1, 0)}, runs_empty=True)


@register(vocabulary.cross_entropy)
def cross_entropy(logits: TensorType, target: TensorType, weight: TensorType | None, *settings: Any) -> Rule:
    def local(place: Place, logits: Any, target: Any, weight: Any = None) -> Call | None:
        if not place.is_split("v"):
            return None
        return call(vocabulary.cross_entropy, logits, target, weight, *settings, place.offset("v"), place.group("v"))

    return Rule("... v, ..., _ -> ...", kind="loss", local=local, ranged=("v",), exchanges={"v": (1, 0)})


@register(vocabulary.pick)
def pick(x: TensorType, indices: TensorType, ignore_index: int) -> Rule:
    def local(place: Place, x: Any, indices: Any) -> Call:
        return call(vocabulary.pick, x, indices, ignore_index, place.offset("v"))

    return Rule("... v, ... -> ...", kind="loss", local=local, ranged=("v",))


def _norm(x: TensorType, num_dims: int, weight_type: TensorType | None, eps: float, centre: bool) -> Rule:
    if num_dims > 1:
        row = " _" * num_dims
        return Rule(f"...{row},{row},{row} -> ...{row}", kind="norm")

    def local(place: Place, operand: Any, *affine: Any) -> Call | None:
        weight, bias = [*([] if weight_type else [None]), *affine, None, None][:2]
        if place.is_split("h"):
            return call(statistics.norm, operand, weight, bias, eps, centre, x.shape[-1], place.group("h"))
        plain = x.dtype.itemsize >= 4 and x.dtype.is_floating_point and (weight_type or x).dtype == x.dtype
        fusable = plain and not centre and place.device.type == "cpu"
        return call(fused.rms_norm, operand, weight, eps) if fusable else None

    return Rule("... h, h, h -> ... h", kind="norm", local=local, exchanges={"h": (1, 1)})


@register(aten.layer_norm.default)
def layer_norm(
    x: TensorType, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Rule:
    return _norm(x, len(shape), weight, eps, centre=True)


@register(aten.rms_norm.default)
def rms_norm(x: TensorType, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Rule:
    default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _norm(x, len(shape), weight, default if eps is None else eps, centre=False)


register(fused.rotate)("... _, ... _, ... _ -> ... _")


@register(aten.group_norm.default)
def group_norm(x: TensorType, groups: int, weight: Any = None, bias: Any = None, *settings: Any) -> Rule:
    def local(place: Place, x: Any, *affine: Any) -> Call:
        given = iter(affine)
        both = [None if absent is None else next(given) for absent in (weight, bias)]
        return call(aten.group_norm.default, x, place.size("g"), *both, *settings)

    term = f"n (g={groups} !c){' _' * (x.ndim - 2)}"
    return Rule(f"{term}, (g c), (g c) -> {term}", local=local)


@register(aten.batch_norm.default)
def batch_norm_in_eval(x: TensorType, *others: Any) -> str:
    return line([dims(x.ndim), *[["d1"]] * 4], [dims(x.ndim)])


def _spatial(num_dims: int, num_results: int = 1) -> Any:
    return lambda x, *args, **kwargs: along(x, range(-num_dims, 0), num_results)


register(aten.reflection_pad1d.default, aten.replication_pad1d.default)(_spatial(1))
register(aten.upsample_nearest1d.default, aten.upsample_linear1d.default)(_spatial(1))
register(aten.avg_pool2d.default, aten._adaptive_avg_pool2d.default, aten.upsample_nearest2d.default)(_spatial(2))
register(aten.reflection_pad2d.default, aten.replication_pad2d.default)(_spatial(2))
register(aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default)(_spatial(2))
register(aten.avg_pool3d.default, aten._adaptive_avg_pool3d.default, aten.upsample_nearest3d.default)(_spatial(3))
register(aten.max_pool2d_with_indices.default, aten.adaptive_max_pool2d.default)(_spatial(2, num_results=2))
register(aten.max_pool3d_with_indices.default)(_spatial(3, num_results=2))
register(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)(_spatial(3))


@register(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(x: TensorType, state: Any, weights: Sequence[TensorType], *settings: Any) -> Rule:
    steps = ["n", "_", "_"] if settings[-1] else ["_", "n", "_"]
    states = [["_", "n", "_"]] * (1 if isinstance(state, TensorType) else len(state))
    flops = 2.0 * x.shape[0] * x.shape[1] * sum(weight.numel for weight in weights)
    text = line([steps, *states, *(["_"] * weight.ndim for weight in weights)], [steps, *states])
    return Rule(text, kind="matmul", flops=flops)
