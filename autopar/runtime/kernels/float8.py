"""A linear layer in float8. Its scales are those of the whole tensor, row or column, however that is split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.comm.float8 import Scaling, largest, largest_on_any_rank

_ALIGNMENT = 16  # of a float8 kernel's depth and columns


class Product(NamedTuple):
    """One of a layer's three matrix products. Without scalings, it runs in the operands' own dtype."""

    left: Scaling | None
    right: Scaling | None
    is_emulated: bool = False
    accumulates_fast: bool = False


class Float8Recipe(NamedTuple):
    output: Product  # input, weight
    input_gradient: Product  # gradient, weight
    weight_gradient: Product  # gradient, input

    @property
    def weight_scaling(self) -> Scaling | None:
        """If the layer only ever sees the weight in one float8 form, which can then travel in its place."""
        scaling = self.output.right
        return scaling if scaling and scaling == self.input_gradient.right and not scaling.by_line else None


Groups = tuple[
    Group | None, Group | None, Group | None
]  # the ranks that split a matrix's rows, its columns, and either


class _Operand:
    """A rank's part of a matrix. It keeps its largest magnitudes, since finding one takes a collective."""

    def __init__(self, x: Tensor, groups: Groups, overall: Tensor | None = None) -> None:
        self.x, self._groups, self.overall = x, groups, overall

    def cast(self, scaling: Scaling, summed: int) -> tuple[Tensor, Tensor]:
        """Its float8 values and their scale, for a product that sums over the dimension `summed`."""
        if scaling.by_line:
            peak = largest_on_any_rank(largest(self.x, summed), self._groups[summed])
        else:
            if self.overall is None:
                self.overall = largest_on_any_rank(largest(self.x), self._groups[2])
            peak = self.overall
        scale = scaling.scale_for(peak)
        return scaling.quantize(self.x, scale), scale


def _multiply(product: Product, left: _Operand, right: _Operand, summed: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """`summed` has each operand's dimension that the product sums over."""

    def as_left(x: Tensor) -> Tensor:
        return x if summed[0] or not x.ndim else x.t()

    def as_right(x: Tensor) -> Tensor:
        return x.t() if summed[1] and x.ndim else x

    if product.left is None or product.right is None:
        return as_left(left.x).to(dtype) @ as_right(right.x).to(dtype)
    a, a_scale = map(as_left, left.cast(product.left, summed[0]))
    b, b_scale = map(as_right, right.cast(product.right, summed[1]))
    if isinstance(a, _torch.FakeTensor) and not torch.compiler.is_compiling():  # only memory counts
        return a.new_empty(len(a), b.shape[1], dtype=dtype)
    if product.is_emulated or not (a.numel() and b.numel()):
        return ((a.float() / a_scale) @ (b.float() / b_scale)).to(dtype)
    return _scaled_product(a, a_scale, b, b_scale, dtype, product.accumulates_fast)


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    if not (rows or columns):
        return x.contiguous()
    return torch.nn.functional.pad(x.view(torch.uint8), (0, columns, 0, rows)).contiguous().view(x.dtype)


def _scaled_product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """A rank's share may miss the alignment that the whole product has. Zeros make up for it."""
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    (depth, columns), is_by_line = b.shape, bool(a_scale.ndim or b_scale.ndim)
    more_depth, more_columns = -depth % _ALIGNMENT, -columns % _ALIGNMENT
    a, b = _padded(a, 0, more_depth), _padded(b.t(), more_columns, more_depth).t()
    if is_by_line:
        a_scale = a_scale.expand(len(a), 1).contiguous()
        b_scale = torch.nn.functional.pad(b_scale.expand(1, columns), (0, more_columns), value=1.0).contiguous()
    return addmm_float8_unwrapped(a, a_scale, b, b_scale, dtype, use_fast_accum=fast)[:, :columns].contiguous()


def _groups_of(groups: Sequence[Any]) -> tuple[Groups, Groups, Groups]:
    """Those of the input, the weight and the output."""
    tokens, inputs, outputs, of_input, of_weight, of_output = groups or [None] * 6
    return (tokens, inputs, of_input), (outputs, inputs, of_weight), (tokens, outputs, of_output)


class _Float8Linear(_torch.Function):
    @staticmethod
    def forward(
        ctx: _torch.Context, x: Tensor, weight: Tensor, recipe: Float8Recipe, dtype: torch.dtype, groups: Sequence[Any]
    ) -> Tensor:
        of_input, of_weight, _ = _groups_of(groups)
        rows, weights = _Operand(torch.atleast_2d(x).flatten(0, -2), of_input), _Operand(weight, of_weight)
        y = _multiply(recipe.output, rows, weights, (1, 1), dtype)
        ctx.save_for_backward(x, weight, rows.overall, weights.overall)
        ctx.recipe, ctx.groups = recipe, groups
        return y.view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, x_peak, weight_peak), recipe = ctx.saved_tensors, ctx.recipe
        of_input, of_weight, of_output = _groups_of(ctx.groups)
        grads, x_grad, weight_grad = _Operand(torch.atleast_2d(grad).flatten(0, -2), of_output), None, None
        if ctx.needs_input_grad[0]:
            weights = _Operand(weight, of_weight, weight_peak)
            x_grad = _multiply(recipe.input_gradient, grads, weights, (1, 0), grad.dtype).view(x.shape).to(x.dtype)
        if ctx.needs_input_grad[1]:
            rows = _Operand(torch.atleast_2d(x).flatten(0, -2), of_input, x_peak)
            weight_grad = _multiply(recipe.weight_gradient, grads, rows, (0, 0), grad.dtype).to(weight.dtype)
        return x_grad, weight_grad, None, None, None


def float8_linear(x: Tensor, weight: Tensor, recipe: Float8Recipe, dtype: torch.dtype, *groups: Group | None) -> Tensor:
    """`groups` split the tokens, the input features and the output features, and then the input, weight and output."""
    return _Float8Linear.apply(x, weight, recipe, dtype, groups)
