"""Tensors in files, which are read box by box."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ir.layout import Shape
from autopar.runtime.params.boxes import Box, boxes_of
from autopar.runtime.params.tensor import ParallelTensor, shards_of


class Stored(NamedTuple):
    """A tensor in a file. `read` fills boxes, and reads no more than it must."""

    shape: Shape
    dtype: torch.dtype
    read: Callable[[Sequence[Box]], None]

    def whole(self) -> Tensor:
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read(boxes(result))
        return result


def copy_boxes(source: Tensor, targets: Sequence[Box]) -> None:
    for box in targets:
        box.view.copy_(source[box.slices])


def boxes(tensor: Tensor) -> list[Box]:
    if isinstance(tensor, ParallelTensor):
        return boxes_of(shards_of(tensor))
    return [Box((0,) * tensor.ndim, tensor.detach())] if tensor.numel() else []
