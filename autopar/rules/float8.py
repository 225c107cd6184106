"""Linear layers in float8. They split as any other does, and ranks that share a scale exchange their maxima."""

from __future__ import annotations

import math

import torch

from autopar.ir.graph import TensorType
from autopar.ir.operators import Hole
from autopar.rules.registry import register
from autopar.rules.rule import Float8Work, KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels.float8 import Float8Recipe, float8_linear


@register(float8_linear)
def linear(x: TensorType, weight: TensorType, recipe: Float8Recipe, dtype: torch.dtype) -> Rule:
    tokens, inputs, outputs = (tuple(names) for names in (dims(x.ndim - 1), "k", "n"))
    sizes = {tokens: math.prod(x.shape[:-1]), inputs: weight.shape[1], outputs: weight.shape[0]}
    # Each product that runs: what it sums over, and what its two operands keep.
    products = [(recipe.output, inputs, tokens, outputs)]
    products += [(recipe.input_gradient, outputs, tokens, inputs)] * x.requires_grad
    products += [(recipe.weight_gradient, tokens, outputs, inputs)] * weight.requires_grad
    casts = [
        (scaling, summed, kept)
        for product, summed, *sides in products
        for scaling, kept in zip(product[:2], sides, strict=True)
        if scaling
    ]
    scales = {(summed, kept) if x.by_line else (tuple(sorted(summed + kept)), ()) for x, summed, kept in casts}
    elements = sum(sizes[summed] * sizes[kept] for _, summed, kept in casts)

    def local(place: Place, x: Hole, weight: Hole) -> KernelCall:
        sets = tokens, inputs, outputs, tokens + inputs, outputs + inputs, tokens + outputs
        groups = [place.group(*factors) if any(map(place.is_split, factors)) else None for factors in sets]
        return call(float8_linear, x, weight, recipe, dtype, *groups)

    return Rule(
        line([[*tokens, "k"], ["n", "k"]], [[*tokens, "n"]]),
        kind="matmul",
        local=local,
        runs_empty=True,
        linear_backward=False,
        float8=Float8Work(len(casts) / 2 / len(products), elements, tuple(sorted(scales))),
    )
