"""A tensor's storage and version, subclasses without data, and sparse tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    FakeTensor,
)
from torch.nn.utils import parametrize

from autopar._torch.modes import real_tensors

SPARSE_METHODS = ["to_dense", "to_sparse", "coalesce", "is_coalesced", "indices", "values", "sparse_dim", "dense_dim"]
SPARSE_METHODS += ["_indices", "_values", "_nnz", "new"]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    """How often the tensor has been written to in place."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_last_use(saved: Tensor) -> bool:
    """From inside a backward pass: whether no other tensor and no later pass can see this one's memory."""
    return not is_shared(saved) and not torch._C._autograd._get_current_graph_task_keep_graph()


def is_shared(x: Tensor) -> bool:
    """Whether another tensor or an array can see this one's memory."""
    storage = x.untyped_storage()  # counts as one more use
    # Memory that is shared with numpy or with another process cannot be resized.
    return torch._C._storage_Use_Count(storage._cdata) > 2 or not storage.resizable()


def copy_on_write(x: Tensor) -> Tensor:
    """A copy that shares its memory until either tensor is written to. Memory that numpy or a file owns cannot."""
    if isinstance(x, FakeTensor):
        return x.detach()
    return torch._lazy_clone(x) if x.untyped_storage().resizable() else x.clone()


def wrapper_tensor(cls: type[Tensor], shape: Sequence[int], like: Tensor, strides: Sequence[int] | None = None) -> Any:
    """An instance of the tensor subclass `cls` that has a shape and no data."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=like.dtype, device=like.device)


def wrapper_like(cls: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """As `wrapper_tensor`, with the shape and strides of `like`."""
    geometry = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)


def intercept_truncated_normal(wrap: Callable[[Any], object]) -> contextlib.AbstractContextManager[object]:
    """Replace the function behind `nn.init.trunc_normal_` and all its aliases with `wrap(function)`."""
    return mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", wrap(torch.nn.init._no_grad_trunc_normal_))


def sparse_parts(x: Tensor) -> tuple[Tensor, ...]:
    """The plain tensors that a sparse one is stored in: its indices, and last its values."""
    if x.is_sparse:
        return x._indices(), x._values()
    by_rows = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    return *((x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())), x.values()


def num_stored(x: Tensor) -> int:
    """How many entries a sparse tensor holds."""
    with real_tensors():
        return x._nnz()


def divide_all(tensors: list[Tensor], divisor: int) -> None:
    """In place. On a GPU it is one kernel."""
    torch._foreach_div_(tensors, divisor)


@functools.cache
def parametrize_without_moving() -> None:
    """For the rest of the process. A parametrization begins by setting the tensor's memory to the tensor's own.

    That changes nothing, but a graph cannot hold it, and a parallel tensor would be swapped with itself.
    """
    set_memory = parametrize._maybe_set
    vars(parametrize)["_maybe_set"] = lambda target, source: None if target is source else set_memory(target, source)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements one after another, in one call from Python."""
    return torch._utils._flatten_dense_tensors(tensors)
