"""Operators that work across a dimension."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.ir.graph import TensorType
from autopar.ir.operators import Hole
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.rules.shapes import along
from autopar.runtime.kernels import ops, statistics

aten = torch.ops.aten
Dims = int | Sequence[int] | None


def _reduced(x: TensorType, dim: Dims) -> set[int]:
    chosen = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return {d % x.ndim for d in chosen} if x.ndim else set()


def _reduction(x: TensorType, dim: Dims, keepdim: bool, summed: bool, num_results: int = 1) -> str:
    gone = _reduced(x, dim)
    kept = ["_" if d in gone else f"d{d}" for d in range(x.ndim) if keepdim or d not in gone]
    return line([dims(x.ndim, [] if summed else list(gone))], [kept] * num_results)


@register(aten.nansum.default, aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def nonlinear_sum(x: TensorType, dim: Dims = None, keepdim: bool = False, **options: object) -> str:
    return _reduction(x, dim, keepdim, summed=True)


@register(aten.sum.default, aten.sum.dim_IntList)
def sum_(x: TensorType, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    # A cast to the requested dtype comes before the sum, and rounds or truncates each part.
    return Rule(_reduction(x, dim, keepdim, summed=True), linear=((0,),) if dtype in (None, x.dtype) else ())


@register(aten.histc.default)
def histogram(x: TensorType, bins: int = 100, low: float = 0, high: float = 0) -> str | None:
    """Without bounds, it takes them from the data."""
    return line([dims(x.ndim)], [["_"]]) if low != high else None


register(ops.histogram)(lambda x, dtype, *settings: histogram(x, *settings))


def share_of_mean(x: Tensor, dim: list[int], keepdim: bool, dtype: torch.dtype | None, own: int, total: int) -> Tensor:
    return aten.mul.Scalar(x.mean(dim, keepdim, dtype=dtype), own / total)


@register(aten.mean.default, aten.mean.dim)
def mean(x: TensorType, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    gone = sorted(_reduced(x, dim))

    def local(place: Place, operand: Hole) -> KernelCall | None:
        own, total = math.prod(place.size(f"d{d}") for d in gone), math.prod(x.shape[d] for d in gone)
        return None if own == total else call(share_of_mean, operand, gone, keepdim, dtype, own, total)

    return dataclasses.replace(sum_(x, dim, keepdim, dtype=dtype), local=local)


@register(aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default)
@register(aten.any.dim, aten.all.dim, aten.any.dims, aten.all.dims, aten.logsumexp.default, aten.prod.dim_int)
@register(aten.hash_tensor.default)
def whole_reduction(x: TensorType, dim: Dims = None, keepdim: bool = False, **options: object) -> str:
    return _reduction(x, dim, keepdim, summed=False)


@register(aten.max.dim, aten.min.dim, aten.median.dim, aten.nanmedian.dim, aten.mode.default)
def extreme(x: TensorType, dim: int = -1, keepdim: bool = False) -> str:
    return _reduction(x, dim, keepdim, summed=False, num_results=2)


@register(aten.var.correction, aten.std.correction)
def spread(x: TensorType, dim: Dims = None, *, correction: object = None, keepdim: bool = False) -> str:
    return _reduction(x, dim, keepdim, summed=False)


@register(aten.var_mean.correction, aten.std_mean.correction, aten.aminmax.default)
def two_statistics(x: TensorType, dim: Dims = None, *, correction: object = None, keepdim: bool = False) -> str:
    return _reduction(x, dim, keepdim, summed=False, num_results=2)


@register(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(x: TensorType, order: object = 2, dim: Dims = None, keepdim: bool = False, **options: object) -> str:
    return _reduction(x, dim, keepdim, summed=False)


register(aten.kthvalue.default)(lambda x, k, dim=-1, keepdim=False: extreme(x, dim, keepdim))
register(aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default)(
    lambda x, dim, **options: along(x, [dim])
)
register(aten.cummax.default, aten.cummin.default)(lambda x, dim: along(x, [dim], num_results=2))
register(aten.multinomial.default)(lambda x, *settings: along(x, [-1]))
register(aten._safe_softmax.default)(lambda x, dim, dtype=None: along(x, [dim]))
register(aten.topk.default)(lambda x, k, dim=-1, *options: along(x, [dim], num_results=2))
register(aten.sort.default)(lambda x, dim=-1, descending=False: along(x, [dim], num_results=2))
register(aten.sort.stable)(lambda x, *, dim=-1, **options: along(x, [dim], num_results=2))
register(aten.glu.default)(lambda x, dim=-1: along(x, [dim]))


def _softmax(x: TensorType, dim: int, dtype: torch.dtype | None, log: bool) -> Rule:
    across = f"d{dim % max(x.ndim, 1)}"

    def local(place: Place, operand: Hole) -> KernelCall | None:
        if not place.is_split(across):
            return None
        return call(statistics.softmax, operand, dim, log, dtype or x.dtype, place.group(across))

    return Rule(along(x, []), local=local, exchanges={across: (1, 1)})


register(aten.softmax.int)(lambda x, dim, dtype=None: _softmax(x, dim, dtype, log=False))
register(aten.log_softmax.int)(lambda x, dim, dtype=None: _softmax(x, dim, dtype, log=True))
register(aten._softmax.default)(lambda x, dim, widens: _softmax(x, dim, torch.float32 if widens else None, log=False))
register(aten._log_softmax.default)(
    lambda x, dim, widens: _softmax(x, dim, torch.float32 if widens else None, log=True)
)


@register(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_gradient(grad: TensorType, result: TensorType, dim: int, dtype: torch.dtype) -> str:
    return line([dims(grad.ndim, [dim])] * 2, [dims(grad.ndim, [dim])])


@register(aten.segment_reduce.default)
def segment_reduce(x: TensorType, reduction: str, *, axis: int = 0, **options: object) -> str:
    """The lengths or offsets have the dimensions in front of `axis`, and one for the segments."""
    names = dims(x.ndim, [axis])
    return line([names, *[names[: axis % x.ndim + 1]] * 3], [names])
