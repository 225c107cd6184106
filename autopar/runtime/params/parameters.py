"""Parameters as DTensors: resharding them, and keeping their optimizer state in the same layout."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autopar import _torch
from autopar.errors import OptionError
from autopar.ir.layout import REPLICATED, Layout, Split, replicated, to_placements, without_owner
from autopar.runtime.comm.collectives import Network
from autopar.runtime.comm.transfer import PendingTransfer, Transfer
from autopar.runtime.comm.world import World
from autopar.runtime.params.staged import Staged, layout_of, own_part, same_layout, set_layout
from autopar.util import heap
from autopar.util.scopes import temporarily

_REGISTERS: weakref.WeakSet[Register] = weakref.WeakSet()
_SUCCESSORS = WeakIdKeyDictionary()  # a parameter from before wrapping -> ours


def resting(part: Tensor, offload: bool) -> Tensor:
    """The shard where it stays between steps: with `offload`, in pinned host memory."""
    if not offload or not part.is_cuda:
        return part
    return torch.empty_like(part, device="cpu", pin_memory=True).copy_(part)


@torch.no_grad()
def relocate(network: Network, tensor: Any, layout: Layout) -> None:
    """Reshard a DTensor in place."""
    if layout != layout_of(tensor):
        new = own_part(part_in(network, tensor, without_owner(layout)), tensor.device_mesh, layout)
        set_layout(tensor, resting(new, offload=_torch.local_tensor(tensor).is_cpu).detach(), layout)


def part_in(network: Network, tensor: DTensor, layout: Layout) -> Tensor:
    """This rank's shard of a DTensor in another layout, on its device."""
    tensor = tensor.shared() if isinstance(tensor, Staged) else tensor
    transfer = Transfer.between(layout_of(tensor), layout, tuple(tensor.shape), network.mesh)
    return transfer(network, _torch.local_tensor(tensor).detach().to(network.device))


def settle(world: World, parameters: Iterable[tuple[str, Any]], layouts: Mapping[str, Layout]) -> None:
    for name, parameter in parameters:
        for tensor in (parameter, parameter.grad):
            if isinstance(tensor, DTensor) and layout_of(tensor) != layouts[name]:
                relocate(world, tensor, layouts[name])
                heap.release(tensor.nbytes)


@torch.no_grad()
def move_to_mesh(world: World, shape: tuple[int, ...], parameters: Iterable[Tensor]) -> None:
    """Give the mesh another shape, before any graph relies on it. Parameters stay sharded on the way."""
    world.reshape(shape)
    for tensor in (x for parameter in parameters for x in (parameter, parameter.grad) if isinstance(x, DTensor)):
        _replicate_on_mesh(world, tensor)
        relocate(world, tensor, (Split(0),) * len(shape) if tensor.ndim else replicated(shape))
        heap.release(tensor.nbytes)


def _replicate_on_mesh(world: World, tensor: DTensor) -> None:
    whole = resting(tensor.full_tensor().detach(), offload=_torch.local_tensor(tensor).is_cpu)
    _torch.replace_local(tensor, whole, to_placements(replicated(world.mesh)), world.device_mesh)


def is_held(parameter: Any) -> bool:
    """Whether `no_sync` has left the gradient as a partial sum, not yet reduced."""
    return isinstance(grad := parameter.grad, DTensor) and grad.placements != parameter.placements


@torch.no_grad()
def sum_held_gradients(network: Network, parameters: Iterable[Any], label: str) -> None:
    """Reduce what `no_sync` has left partial. Gradients that need the same collectives share a bucket."""
    alike = collections.defaultdict(list)
    for parameter in filter(is_held, parameters):
        source, target = layout_of(parameter.grad), layout_of(parameter)
        transfer = Transfer.between(source, target, tuple(parameter.shape), network.mesh)
        alike[transfer.steps, parameter.dtype].append((parameter, transfer))
    for members in alike.values():
        parts = [_torch.local_tensor(parameter.grad) for parameter, _ in members]
        sums = PendingTransfer(network, [transfer for _, transfer in members], parts, label, owned=True).wait()
        for (parameter, _), total in zip(members, sums, strict=True):
            _torch.replace_local(parameter.grad, total.detach(), parameter.placements)


def keeping_gathered(world: World) -> contextlib.AbstractContextManager[None]:
    """Parameters are all-gathered once, and not in every call, until the block ends or an optimizer steps."""
    return temporarily(world, "gathered", {} if world.gathered is None else world.gathered)


@functools.cache
def _set_up_process() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: align_optimizer(optimizer))
    _torch.share_found_inf()
    _torch.gather_any_stride()


class Register:
    """Lets optimizer hooks find each parameter's World. A weak reference to a parameter would break `Module.to`."""

    def __init__(self, world: World, parameters: Iterable[Tensor]) -> None:
        self.world, self.parameters = world, {id(parameter): parameter for parameter in parameters}
        _REGISTERS.add(self)
        _set_up_process()


def hand_over(pairs: Sequence[tuple[Tensor, Tensor]], convert: Callable[[Any, Any], Any]) -> None:
    """An optimizer that predates wrapping must hold the new parameters before its next `zero_grad`.

    `convert` gets each value of its state, and the new parameter.
    """
    _SUCCESSORS.update(pairs)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.optim.Optimizer) and hasattr(candidate, "param_groups"):
            _adopt_successors(candidate)
            fused = [group for group in candidate.param_groups if group.get("fused") or group.get("capturable")]
            on_device = {id(parameter) for group in fused for parameter in group["params"]}
            for _, new in pairs:
                if state := candidate.state.get(new):
                    state.update({name: convert(value, new) for name, value in state.items()})
                    if id(new) in on_device and isinstance(state.get("step"), Tensor):
                        state["step"] = state["step"].to(new.device)


def _adopt_successors(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if not isinstance(old, DTensor) and old in _SUCCESSORS:
                new = group["params"][position] = _SUCCESSORS[old]
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def align_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that predates wrapping at the new parameters, and give state and gradients their layouts.

    A fused optimizer does not notice state in another layout, and would update the wrong elements.
    """
    _adopt_successors(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    known = {key: register.world for register in _REGISTERS for key in register.parameters}
    ours = [parameter for parameter in parameters if id(parameter) in known]
    for parameter in ours:
        if (world := known[id(parameter)]).gathered:
            world.gathered.clear()
        if is_held(parameter):
            sum_held_gradients(world, [parameter], "the optimizer")
        _align_state(world, parameter, optimizer.state.get(parameter, {}))
    matrices = (layout_of(parameter) for parameter in ours if parameter.ndim > 1)
    if isinstance(optimizer, torch.optim.Adafactor) and any(set(layout) != {REPLICATED} for layout in matrices):
        raise OptionError('Adafactor cannot update a matrix that is stored in shards. Use strategy="dp", or AdamW.')
    if ours and all(id(p) in known or type(p) is nn.Parameter for p in parameters):
        _torch.step_on_local_tensors(optimizer)


def _align_state(world: World, parameter: DTensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, DTensor):
            if value.device_mesh is not parameter.device_mesh and value.device_mesh.shape != world.mesh:
                _replicate_on_mesh(world, value)
            aligned = same_layout(value, parameter)
        else:
            aligned = not isinstance(value, Tensor) or name == "step"
        if not aligned and value.shape == parameter.shape:
            if not isinstance(value, DTensor):
                whole = to_placements(replicated(world.mesh))
                value = _torch.make_dtensor(value.to(parameter.device), world.device_mesh, whole, value.shape)
            relocate(world, value, layout_of(parameter))
            state[name] = value
