"""Checks and prepares the tensors of a call."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from autopar.errors import OptionError
from autopar.ir.layout import Layout, Shape, from_placements, gradient_layout, replicated, to_placements
from autopar.runtime.call.outputs import LazyTensor, Resident
from autopar.runtime.comm.world import World
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.step import Step

_COLUMNS = 1021


def input_layout(tensor: Tensor) -> Layout | None:
    """An input's layout, or None for a plain tensor."""
    if isinstance(tensor, DTensor):
        return from_placements(tensor.placements, tensor.ndim)
    return tensor.mesh_layout if isinstance(tensor, Resident) else None


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Numbers that differ, short of a rare collision, if any element differs or two change places.

    The host synchronizes with the GPU once, and not for each tensor.
    """
    sums = [*map(_checksum, tensors)]
    pending = [x for x in sums if isinstance(x, Tensor)]
    read = iter(torch.stack([x.to(pending[0].device) for x in pending]).tolist() if pending else ())
    return [next(read) if isinstance(x, Tensor) else x for x in sums]


def _checksum(tensor: Tensor) -> int | Tensor:
    if isinstance(tensor, DTensor | Resident) or tensor.is_meta or tensor.numel() == 0:
        return 0
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.device.type == "cpu":
        return zlib.crc32(data.numpy().data)
    words = torch.nn.functional.pad(data, (0, -len(data) % (8 * _COLUMNS))).view(torch.int64).view(-1, _COLUMNS)
    sums = torch.cat([words.sum(0), words.sum(1)])
    weights = torch.arange(1, 2 * len(sums), 2, device=data.device) * 0x2545F4914F6CDD1D
    return ((sums ^ (sums >> 29)) * weights).sum()


def accept(world: World, tensor: Tensor, name: str) -> Tensor:
    """An argument in a form that the graph can take."""
    if isinstance(tensor, LazyTensor):
        return tensor.as_input(world)
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.mesh.tolist() != world.device_mesh.mesh.tolist():
        raise OptionError(f"The input {name} lies on {tensor.device_mesh}, but the model on {world.device_mesh}.")
    if from_placements(tensor.placements, tensor.ndim) is None:
        known = [p if from_placements((p,), tensor.ndim) else Replicate() for p in tensor.placements]
        return tensor.redistribute(placements=known)
    return tensor


def local_input(world: World, tensor: Tensor) -> Tensor:
    """The plain tensor that the graph runs on. A DTensor's gradient will keep its layout."""
    if isinstance(tensor, Resident):
        return tensor.part
    if isinstance(tensor, DTensor):
        layout = from_placements(tensor.placements, tensor.ndim)
        assert layout is not None
        tensor = tensor.to_local(grad_placements=to_placements(gradient_layout(layout)))
    return tensor.to(world.device)


def as_dtensor(world: World, part: Tensor, layout: Layout, shape: Shape) -> DTensor:
    """Wrap each rank's shard as a DTensor, differentiably."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, world.device_mesh, to_placements(layout), shape=torch.Size(shape), stride=stride)


def whole_input(world: World, tensor: Tensor) -> Tensor:
    layout, local = input_layout(tensor), local_input(world, tensor)
    if layout is None:
        return local
    move = Move.between(layout, replicated(world.mesh), tuple(tensor.shape), world.mesh)
    return LocalReshard([move], "an input")(Step(world), local)
