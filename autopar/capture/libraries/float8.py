"""torchao's float8 linear layer, which a graph holds as one operator of ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar.capture.tracer import Tracer
from autopar.runtime.comm.float8 import Scaling
from autopar.runtime.kernels.float8 import Float8Recipe, Product, float8_linear
from autopar.util.scopes import temporarily


def is_float8_product(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("torchao.float8.float8_linear", "matmul_with_hp_or_float8_args")


def scaling_of(config: Any, operand: str) -> Scaling | None:
    cast = getattr(config, f"cast_config_{operand}")
    if cast.scaling_type.value == "disabled":
        return None
    return Scaling(cast.target_dtype, cast.scaling_granularity.value == "axiswise", config.round_scales_to_power_of_2)


def _recipe(kernels: Any, config: Any) -> Float8Recipe:
    operands = [
        ("input", "weight"),
        ("grad_output", "weight_for_grad_input"),
        ("grad_output_for_grad_weight", "input_for_grad_weight"),
    ]
    products = (
        Product(scaling_of(config, left), scaling_of(config, right), kernel.emulate, kernel.use_fast_accum)
        for (left, right), kernel in zip(operands, kernels, strict=True)
    )
    return Float8Recipe(*products)


def record_product(tracer: Tracer, x: Tensor, transposed_weight: Tensor, kernels: Any, config: Any) -> Tensor:
    device, weight = tracer.device.type, transposed_weight.t()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    with temporarily(tracer, "inside_function", []):
        result = x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)
    arguments = tracer.fake(x), weight, _recipe(kernels, config), dtype
    tracer.bind_results(result, tracer.record(float8_linear, arguments, {}, result, False))
    return result
