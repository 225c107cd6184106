"""Small operators that appear in graphs beside torch's own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """A graph holds autocast's casts already. Entering even a disabled autocast costs as much as an operator."""
    enabled = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if enabled else contextlib.nullcontext()


class _WithValue(torch.autograd.Function):
    """A straight-through estimator: the value of one tensor, and the gradient to another."""

    generate_vmap_rule = True

    @staticmethod
    def forward(old: Tensor, new: Tensor) -> Tensor:
        return new.detach()

    @staticmethod
    def setup_context(ctx: _torch.Context, inputs: object, output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None

    @staticmethod
    def jvp(ctx: _torch.Context, old: Tensor | None, new: Tensor | None) -> Tensor | None:
        """Forward mode sees the writes that `no_grad` hides from backward."""
        return new if new is not None or old is None else torch.zeros_like(old)


def with_value(old: Tensor, new: Tensor) -> Tensor:
    """The value of `new`, with the gradient going to `old`."""
    return _WithValue.apply(old, new)


@torch.no_grad()
def without_history(x: Tensor) -> Tensor:
    """A tensor as `no_grad` reads it. Unlike `detach`, that keeps the tangent of forward-mode AD."""
    return x.clone()


without_history.stops_gradients = True  # type: ignore[attr-defined]


def new_leaf(x: Tensor, requires_grad: bool) -> Tensor:
    return x.detach().requires_grad_(requires_grad)


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj())


def as_complex(x: Tensor) -> Tensor:
    """A plan may have changed the strides, on which `view_as_complex` has demands."""
    suits = x.stride(-1) == 1 and all(step % 2 == 0 for step in (*x.stride()[:-1], x.storage_offset()))
    return torch.view_as_complex(x if suits else x.clone(memory_format=torch.contiguous_format))


def write_into(x: Tensor, part: Tensor, view: str, *where: object) -> Tensor:
    """`slice_scatter` or `select_scatter`, which have no derivative for complex numbers."""
    result = x.clone()
    getattr(torch.ops.aten, view)(result, *where).copy_(part)
    return result


def strided_rows(x: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """`as_strided`, within each row."""
    return x.contiguous().as_strided([x.shape[0], *size[1:]], stride)


def masked_scatter_rows(x: Tensor, mask: Tensor, source: Tensor, first_row: int) -> Tensor:
    """`x` has the rows from `first_row` on, and `mask` all rows."""
    mask = mask[(None,) * (x.ndim - mask.ndim)]
    mask = mask.expand(max(mask.shape[0], first_row + x.shape[0]), *x.shape[1:])
    taken = 0 if isinstance(x, _torch.FakeTensor) else int(mask[:first_row].count_nonzero())
    return x.masked_scatter(mask[first_row : first_row + x.shape[0]], source.reshape(-1)[taken:])


def check_indices(indices: Tensor, size: int, ignored: int | None, what: str) -> None:
    """Refuse indices outside `range(size)`. A rank with a shard of a table would take them for another rank's."""
    if indices.numel() == 0 or isinstance(indices, _torch.FakeTensor):
        return
    if _torch.is_transforming():
        with _torch.outside_transforms():
            return check_indices(_torch.layers_of(indices)[-1], size, ignored, what)
    bad = (indices < 0) | (indices >= size)
    if ignored is not None:
        bad &= indices != ignored
    try:
        _torch.assert_async(~bad.any(), f"{what} is out of range")
    except RuntimeError as error:
        if not indices.is_cpu:  # a GPU stops later, so this is another error
            raise
        raise IndexError(f"{what} {int(indices[bad][0])} is out of range: there are {size}.") from error


def histogram(x: Tensor, dtype: torch.dtype, *settings: Any) -> Tensor:
    """`histc` with its counts cast. Unlike most casts, that may be done to each term of a sum."""
    return x.histc(*settings).to(dtype)
