"""Operators that are captured as other operators. A rewrite returns NotImplemented to keep the original."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar._torch import OpOverload, argument_values, overloads_of, spelt_out, tree_map_only, written_positions
from autopar.capture.operators.gradient_rewrites import GRADIENT_REWRITES

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return x if p == 0 or not train else NotImplemented


def _dropout_in_place(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(torch.dropout(x, p, train)) if p and train else x


@torch.no_grad()
def _update_statistics(x: Tensor, *others: Any) -> None:
    running_mean, running_var, mean, variance, momentum = others
    count = x.numel() // x.shape[1]
    for running, batch, weight_of_batch in (
        (running_mean, mean, momentum),
        (running_var, variance, momentum * count / max(count - 1, 1)),
    ):
        if running is not None:
            running.copy_(running * (1 - momentum) + batch.view(-1) * weight_of_batch)


def _native_batch_norm(x: Tensor, *others: Any) -> Any:
    """In training the native operator hides its writes to the buffers. Here they are operators of their own."""
    weight, bias, running_mean, running_var, training, momentum, eps = others[:7]
    if not training:
        result = aten.batch_norm.default(x, weight, bias, running_mean, running_var, False, momentum, eps, False)
        return result, x.new_empty(0), x.new_empty(0)
    if x.itemsize < 4:  # the statistics have the weight's dtype
        weight = x.new_ones(x.shape[1], dtype=torch.float32) if weight is None else weight.float()
        bias = None if bias is None else bias.float()
    result, mean, inverse = aten._native_batch_norm_legit.no_stats(x, weight, bias, True, 0.0, eps)
    if running_mean is not None or running_var is not None:
        with torch.no_grad():
            _update_statistics(x, running_mean, running_var, mean, (inverse.pow(-2) - eps).clamp(min=0), momentum)
    return result, mean, inverse


def _batch_norm(x: Tensor, *others: object) -> Tensor:
    return _native_batch_norm(x, *others)[0] if others[4] else NotImplemented


def _without_reduction(op: _torch.OpOverload, position: int) -> Callable[..., Any]:
    """A loss whose argument at `position` is the reduction, as its rows' losses and their mean or sum."""

    def rewrite(*args: object) -> object:
        given = [*argument_values(op, args, {}).values()]
        if not given[position]:
            return NotImplemented
        result = op(*given[:position], 0)
        rows, *others = [result] if isinstance(result, Tensor) else result
        total = rows.mean() if given[position] == 1 else rows.sum()
        return (total, *others) if others else total

    return rewrite


def _rrelu(x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * noise.copy_(torch.where(x > 0, 1, torch.rand_like(x) * (upper - lower) + lower))


def _copy_of(view: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: tree_map_only(Tensor, Tensor.clone, view(*args, **kwargs))


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """Class indices stay one operator. Class probabilities are a log-softmax and a weighted sum."""
    if not target.is_floating_point() or target.shape != logits.shape:
        return NotImplemented
    dim = min(1, logits.ndim - 1)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / logits.shape[dim]
    terms = logits.log_softmax(dim) * target
    rows = -(terms if weight is None else terms * weight.view(-1, *[1] * (logits.ndim - dim - 1))).sum(dim)
    return (rows, rows.mean(), rows.sum())[reduction]


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == 1 and alpha == 1:
        return NotImplemented
    return a @ b * alpha + bias * beta if beta else a @ b * alpha


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`cat` ignores operands of shape (0,), whatever the others' shapes."""
    kept = [x for x in tensors if x.shape != (0,)]
    if not kept or len(kept) == len(tensors):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors], kept[0].dtype)
    return torch.cat([x.to(dtype) for x in kept], dim)


def _upsampling(op: _torch.OpOverload) -> Callable[..., Tensor]:
    """The form that `interpolate` calls works out the result's size in C++, where that cannot be a symbol."""

    def rewrite(x: Tensor, size: Sequence[int] | None, *others: Any) -> Tensor:
        *align_corners, scales = others
        if size is None:
            pairs = zip(x.shape[2:], scales, strict=True)
            size = [n * int(scale) if scale.is_integer() else torch.sym_int(n * scale) for n, scale in pairs]
        return op(x, size, *align_corners, *(scales or ()))

    return rewrite


def _functional(name: str) -> list[Any]:
    return [op for op in overloads_of(getattr(aten, name)) if not written_positions(op)]


_UPSAMPLINGS = [f"{kind}{dims}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)]
_UPSAMPLINGS += ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_UPSAMPLINGS += ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_VIEWS = ("alias", "diagonal", "expand", "permute", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold")
_SPELT_OUT = "addmv", "addr", "nll_loss_forward", "nll_loss2d_forward", "_chunk_cat"
SPELLINGS: dict[OpOverload, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.dropout_.default: _dropout_in_place,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.addmm.default: _addmm,
    aten.cat.default: _cat,
    aten.batch_norm.default: _batch_norm,
    aten.native_batch_norm.default: _native_batch_norm,
    aten._native_batch_norm_legit.default: _native_batch_norm,
    aten._native_batch_norm_legit_no_training.default: lambda x, w, b, mean, var, *more: _native_batch_norm(
        x, w, b, mean, var, False, *more
    ),
    aten.multi_margin_loss.default: _without_reduction(aten.multi_margin_loss.default, 5),
    aten.multilabel_margin_loss_forward.default: _without_reduction(aten.multilabel_margin_loss_forward.default, 2),
    aten.rrelu_with_noise.default: _rrelu,
    **{getattr(aten, name).vec: _upsampling(getattr(aten, name).default) for name in _UPSAMPLINGS},
    aten.narrow_copy.default: _copy_of(aten.narrow),
    **{
        op: _copy_of(getattr(aten, name))
        for name in (*_VIEWS, "unsqueeze", "view")
        for op in _functional(f"{name}_copy")
    },
    **{getattr(aten, name).default: spelt_out(getattr(aten, name).default) for name in _SPELT_OUT},
    **GRADIENT_REWRITES,
}


# For in-place operators whose out-of-place forms have no derivative: the value that they write.
WRITTEN_VALUES: dict[object, Callable[..., Tensor]] = {
    aten.copy_.default: lambda x, source, non_blocking=False: source.to(x.device, x.dtype).expand(x.shape).clone(),
    aten.fill_.Tensor: lambda x, value: value.to(x.device, x.dtype).expand(x.shape).clone(),
    aten.fill_.Scalar: torch.full_like,
    aten.zero_.default: torch.zeros_like,
}
