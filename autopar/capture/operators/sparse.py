"""Captures what a model does with a sparse input or buffer, such as a graph's adjacency.

A dense fake tensor stands for it, so every use is caught here, above the dispatcher. One that is not known is a graph
break, and then runs in Python on the real tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.capture.arguments.structure import tensors_in
from autopar.capture.builder import GraphBuilder
from autopar.runtime.kernels.bags import sparse_product

_METADATA = {
    "shape",
    "size",
    "dim",
    "ndim",
    "dtype",
    "device",
    "requires_grad",
    "is_floating_point",
    "is_cuda",
    "__len__",
}
_CONVERSIONS = {"to", "float", "double", "cpu", "cuda", "type_as"}
_PRODUCTS = {"mm", "spmm", "dsmm", "matmul", "__matmul__", "_sparse_mm"}


def call_on_sparse(tracer: GraphBuilder, function: Any, args: Any, kwargs: dict[str, Any]) -> object:
    """NotImplemented unless one of the arguments is sparse."""
    found = [x for x in tensors_in((args, kwargs)) if id(x) in tracer.sparse or x.layout is not torch.strided]
    if not found:
        return NotImplemented
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    if len(found) == 1 and args and args[0] is found[0]:
        matrix, others = tracer.fake(args[0]), args[1:]
        layout = vars(matrix)["sparse_layout"]
        facts = {"layout": layout, "is_sparse": layout == torch.sparse_coo, "is_sparse_csr": layout == torch.sparse_csr}
        if name in facts:
            return facts[name]
        if name in _METADATA:
            return function(matrix, *others, **kwargs)
        if name in _CONVERSIONS and _changes_nothing(tracer, function, matrix, others, kwargs):
            return args[0]
        if name in _PRODUCTS and len(others) == 1 and not kwargs and _multiplies(tracer, matrix, others[0]):
            return _product(tracer, matrix, others[0])
        if name == "linear" and not kwargs and _multiplies(tracer, matrix, weight := others[0].t()):
            result = _product(tracer, matrix, weight)
            return result if len(others) < 2 or others[1] is None else result + others[1]
    raise tracer.error(f"calls {name} on a sparse tensor")


def _product(tracer: GraphBuilder, matrix: Tensor, x: Tensor) -> Tensor:
    result = tracer.blank([matrix.shape[0], x.shape[1]], matrix)
    return tracer.call(sparse_product, (matrix, tracer.fake(x), matrix.shape[0]), result)


def _changes_nothing(
    tracer: GraphBuilder,
    function: Callable[..., object],
    matrix: Tensor,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> bool:
    with _torch.real_tensors(), tracer.fake_mode:
        return function(matrix, *args, **kwargs) is matrix


def _multiplies(tracer: GraphBuilder, matrix: Tensor, x: Tensor) -> bool:
    is_plain = not tracer.differentiates and not torch.is_autocast_enabled(tracer.device.type)
    return is_plain and matrix.ndim == x.ndim == 2 and matrix.dtype == x.dtype and bool(matrix.shape[1] == x.shape[0])
