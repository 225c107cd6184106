"""Checks and prepares the tensors of a call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.fx import Node

from autopar import _torch
from autopar.errors import OptionError
from autopar.ir.layout import Layout, Shape, from_placements, gradient_layout, replicated, to_placements
from autopar.runtime.call.outputs import LazyTensor, Resident
from autopar.runtime.comm.copies import upload
from autopar.runtime.comm.world import World
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.params.replaced import current
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.step import Step
from autopar.util.checksums import checksums


def input_layout(tensor: Tensor) -> Layout | None:
    """An input's layout, or None for a plain tensor."""
    if isinstance(tensor, DTensor):
        return from_placements(tensor.placements, tensor.ndim)
    return tensor.mesh_layout if isinstance(tensor, Resident) else None


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor | Resident)


def input_checksums(tensors: Sequence[Tensor]) -> list[int]:
    """A sharded input differs between the ranks by design, and counts as an empty one."""
    return checksums([torch.empty(0) if is_sharded(x) else x for x in tensors])


def accept(world: World, tensor: Tensor, name: str) -> Tensor:
    """An argument in a form that the graph can take."""
    if isinstance(tensor, LazyTensor):
        return tensor.as_input(world)
    if isinstance(tensor := current(tensor), ParallelTensor):
        return tensor.full_tensor()
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.mesh.tolist() != world.device_mesh.mesh.tolist():
        raise OptionError(f"The input {name} is on {tensor.device_mesh}, but the model on {world.device_mesh}.")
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
    return upload(tensor, world.device)


def may_stay_on_host(tensor: Tensor, readers: Iterable[Node]) -> bool:
    """Whether all the placeholders that read it upload only their rank's slices."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
    return is_plain and not _torch.is_transforming() and all(x.meta["only_sliced"] for x in readers)


def as_dtensor(world: World, part: Tensor, layout: Layout, shape: Shape) -> DTensor:
    """Wrap each rank's shard as a DTensor, differentiably."""
    stride = torch.empty(shape, device="meta").stride()
    placements = to_placements(layout)
    tensor = DTensor.from_local(part, world.device_mesh, placements, shape=torch.Size(shape), stride=stride)
    # `from_local` would move a gradient of another layout outside autograd, and a second derivative would lose terms.
    return tensor.redistribute(placements=placements) if tensor.requires_grad else tensor


def whole_input(world: World, tensor: Tensor) -> Tensor:
    layout, local = input_layout(tensor), local_input(world, tensor)
    if layout is None:
        return local
    move = Move.between(layout, replicated(world.mesh), tuple(tensor.shape), world.mesh)
    return LocalReshard([move], "an input")(Step(world), local)
