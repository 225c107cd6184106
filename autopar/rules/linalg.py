"""Linear algebra on batches of matrices, distances and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.rules.registry import Batched, register
from autopar.rules.rule import Rule, dims, line
from autopar.rules.shapes import along

aten = torch.ops.aten


def _cubic(a: TensorType, *others: object, **options: object) -> float:
    """A factorization's arithmetic, as the FLOPs of a product that takes about as long."""
    return 20.0 * a.numel * min(a.shape[-2:], default=1)


def _matrices(*cores: object) -> Batched:
    return Batched(*cores, flops=_cubic)


register(aten._linalg_det.default, aten._linalg_slogdet.default, aten.linalg_inv_ex.default)(_matrices(2))
register(aten._linalg_eigh.default, aten.linalg_eig.default)(_matrices(2))
register(aten._linalg_svd.default, aten.linalg_qr.default, aten.geqrf.default)(_matrices(2))
register(aten.linalg_cholesky_ex.default, aten.cholesky_inverse.default)(_matrices(2))
if hasattr(aten, "cholesky"):  # removed in torch 2.14
    register(aten.cholesky.default)(_matrices(2))
register(aten.linalg_lu.default, aten.linalg_lu_factor_ex.default, aten.linalg_ldl_factor_ex.default)(_matrices(2))
register(aten.cholesky_solve.default, aten.linalg_solve_triangular.default, aten.triangular_solve.default)(_matrices(2))
register(aten.linalg_matrix_exp.default)(_matrices(2))
register(aten.linalg_pinv.atol_rtol_tensor)(_matrices(2, 0))
register(aten.linalg_householder_product.default, aten.lu_unpack.default)(_matrices(2, 1))
register(aten.linalg_lu_solve.default, aten.linalg_ldl_solve.default, aten.ormqr.default)(_matrices(2, 1, 2))


@register(aten._linalg_solve_ex.default)
def solve(a: TensorType, b: TensorType, **options: object) -> Rule | None:
    """`b` holds vectors if it has the shape of `a` less one dimension, which a split could bring about by chance."""
    lead = dims(a.ndim - 2)
    vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    if b.shape[: -2 + vectors] != a.shape[:-2]:
        return None
    term = [*lead, *"_" * (2 - vectors)]
    return Rule(line([[*lead, "_", "_"], term], [term, [*lead, "_", "_"], [*lead, "_"], lead]), flops=_cubic(a))


register(aten.mv.default)(Rule("m k, k -> m", kind="matmul"))
register(aten.dot.default, aten.vdot.default)("k, k -> ")
register(aten.linalg_cross.default)(lambda a, b, *, dim=-1: line([dims(a.ndim, [dim])] * 2, [dims(a.ndim, [dim])]))


@register(aten._cdist_forward.default)
def distances(a: TensorType, b: TensorType, *settings: object) -> Rule:
    return Rule("... m _, ... n _ -> ... m n", flops=2.0 * a.numel * b.shape[-2])


register(aten._euclidean_dist.default)(distances)


@register(aten._trilinear.default)
def trilinear(a: TensorType, b: TensorType, c: TensorType, *settings: Any) -> Rule:
    """Each operand gains dimensions of size 1, and their product is summed over some."""
    names = dims(a.ndim + len(settings[0]))
    *operands, result = ([name for dim, name in enumerate(names) if dim not in gone] for gone in settings[:4])
    return Rule(line(operands, [result]), kind="matmul")


@register(aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
def fourier_transform(x: TensorType, transformed: Sequence[int], *settings: object) -> Rule:
    flops = 20.0 * x.numel * math.log2(max(math.prod(x.shape[dim] for dim in transformed), 2))
    return Rule(along(x, transformed), linear=((0,),), flops=flops)
