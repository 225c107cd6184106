"""Operators that work element by element. Those that torch tags as pointwise need an entry only if they are linear."""

from __future__ import annotations

import torch

from autopar.ir.graph import TensorType
from autopar.rules.registry import Batched, elementwise, register
from autopar.rules.rule import Rule, call
from autopar.runtime.kernels import fused, ops

aten = torch.ops.aten

register(aten.neg.default, aten.mul.Scalar, aten.div.Scalar, aten.clone.default)(Rule("... -> ...", linear=((0,),)))
register(aten.detach.default)(Rule("... -> ...", linear=((0,),), kind="view"))
register(ops.with_value)(Rule("..., ... -> ...", kind="view"))
register(aten._to_copy.default, aten.dropout.default, aten.bernoulli.default, ops.new_leaf)(elementwise)
register(ops.without_history)(elementwise)
register(aten.floor_divide.default, aten.masked_fill.Tensor, aten.rsub.Tensor)(elementwise)
register(aten.gelu.default, aten.hardswish.default, aten.softplus.default)(elementwise)
register(aten.leaky_relu.default, aten._prelu_kernel.default)(elementwise)


@register(aten.add.Tensor, aten.sub.Tensor)
def add(a: object, b: object, *, alpha: float = 1) -> Rule:
    both = isinstance(a, TensorType) and isinstance(b, TensorType)
    return Rule(elementwise(a, b), linear=((0, 1),) if both else ())


@register(aten.mul.Tensor)
def mul(a: object, b: object) -> Rule:
    both = isinstance(a, TensorType) and isinstance(b, TensorType)
    return Rule(elementwise(a, b), linear=((0,), (1,)) if both else ((0,),))


@register(aten.div.Tensor)
def div(a: object, b: object) -> Rule:
    return Rule(elementwise(a, b), linear=((0,),) if isinstance(a, TensorType) else ())


@register(aten.full.default)
def full(size: object, value: object, **options: object) -> Rule:
    return Rule(" -> ...", local=lambda place: call(aten.full.default, list(place.result_shapes[0]), value, **options))


ELEMENTWISE_LOSSES = (
    aten.mse_loss.default,
    aten.smooth_l1_loss.default,
    aten.huber_loss.default,
    aten.soft_margin_loss.default,
    aten.binary_cross_entropy.default,
    aten.binary_cross_entropy_with_logits.default,
)
register(*ELEMENTWISE_LOSSES)(elementwise)  # normalization takes their reductions out

register(aten.complex.default, aten.polar.default, aten.fill.Scalar, aten.copy.default, aten.poisson.default)(
    elementwise
)
register(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, aten.binomial.default)(
    elementwise
)
register(aten._conj.default, aten._neg_view.default)(Rule("... -> ...", linear=((0,),), kind="view"))
register(aten.frexp.Tensor, aten.native_dropout.default, aten.log_sigmoid_forward.default)(Batched(0))
register(aten.rrelu_with_noise_functional.default)(Batched(0))
register(aten.bucketize.Tensor)("..., _ -> ...")
register(aten.isin.Tensor_Tensor)(lambda x, among, **options: f"...,{' _' * among.ndim} -> ...")
register(fused.rotate)("... _, ... _, ... _ -> ... _")

# These appear where `forward` takes a gradient itself.
register(aten.leaky_relu_backward.default, aten.elu_backward.default, aten.softplus_backward.default)(elementwise)
register(aten.hardtanh_backward.default, aten.hardswish_backward.default, aten.hardsigmoid_backward.default)(
    elementwise
)
register(aten.gelu_backward.default, aten.log_sigmoid_backward.default, aten.native_dropout_backward.default)(
    elementwise
)
