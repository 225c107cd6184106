"""Whole, plain copies of sharded tensors, for files that must open anywhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.capture.arguments.structure import Flattener, unflatten
from autopar.runtime.comm.world import Peers
from autopar.runtime.params.replaced import current
from autopar.runtime.params.tensor import ParallelTensor
from autopar.state.lazy import value_of


@torch.no_grad()
def whole_tensor(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else value_of(tensor)).detach()


def is_sharded(nest: object) -> bool:
    """Whether reading some tensor in it takes the other ranks."""
    tensors = (part for x in Flattener.tensors_of(nest) for part in _torch.inner_tensors(current(x)))
    return any(not x.value.base.is_whole if isinstance(x, ParallelTensor) else isinstance(x, DTensor) for x in tensors)


def whole_on_first(nest: object, peers: Peers) -> Any:
    """With plain CPU copies of its DTensors. If any is sharded, all ranks call it, and only the first gets them."""
    flattener = Flattener()
    spec = flattener.flatten(nest)
    tensors = [*map(current, flattener.tensors)]
    if not any(isinstance(part, DTensor) for x in tensors for part in _torch.inner_tensors(x)):
        return nest
    keeps, copies = peers.is_first or not is_sharded(tensors), dict[Any, Any]()

    def plain(x: Tensor) -> Any:
        key = x.value if isinstance(x, ParallelTensor) and x.value is x.value.base else id(x)  # tied weights stay tied
        if key not in copies:
            whole = whole_tensor(x)
            copies[key] = whole.to("cpu", copy=True) if keeps else None
        return copies[key]

    def converted(x: Tensor) -> Any:
        if isinstance(x, DTensor):
            return plain(x)
        if not any(isinstance(part, DTensor) for part in _torch.inner_tensors(x)):
            return x
        inner = {name: plain(part) for name, part in _torch.named_inner_tensors(x).items()}
        return _torch.with_inner_tensors(x, inner) if keeps else None

    return unflatten(spec, [*map(converted, tensors)], {})
