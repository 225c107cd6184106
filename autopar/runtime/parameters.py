"""Parameters as DTensors: making them, moving them between layouts, and keeping optimizers in step."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autopar import _torch
from autopar.layout import Layout, from_placements, replicated, to_placements
from autopar.runtime.collectives import Network
from autopar.runtime.transfer import Transfer, fly, land
from autopar.runtime.world import World

_WORLDS = WeakIdKeyDictionary()  # a parameter of ours -> its World
_SUCCESSORS = WeakIdKeyDictionary()  # a parameter from before wrapping -> ours


def layout_of(tensor: DTensor) -> Layout:
    layout = from_placements(tensor.placements, tensor.ndim)
    assert layout is not None
    return layout


def from_first_rank(world: World, tensor: Tensor) -> Tensor:
    """Rank 0's value of `tensor`, on this rank's device."""
    data = tensor.detach().to(world.device).contiguous()
    if world.everyone.size > 1 and data.numel():
        world.everyone.broadcast(data.view(-1).view(torch.uint8), 0).wait()
    return data


def _resting(part: Tensor, offload: bool) -> Tensor:
    if not offload or not part.is_cuda:
        return part
    return torch.empty_like(part, device="cpu", pin_memory=True).copy_(part)


def distribute(world: World, parameter: nn.Parameter, layout: Layout, offload: bool) -> nn.Parameter:
    """The DTensor parameter that takes the place of `parameter`."""

    def spread(tensor: Tensor) -> DTensor:
        shape = tuple(tensor.shape)
        transfer = Transfer.between(replicated(world.mesh), layout, shape, world.mesh)
        part = _resting(transfer(world, from_first_rank(world, tensor)), offload)
        return _torch.make_dtensor(part, world.device_mesh, to_placements(layout), shape)

    new = nn.Parameter(spread(parameter), parameter.requires_grad)
    vars(new).update(vars(parameter))
    if parameter.grad is not None:
        new.grad = spread(parameter.grad)
    _torch.copy_hooks(parameter, new)
    _WORLDS[new] = world
    _watch_optimizers()
    return new


@torch.no_grad()
def relocate(network: Network, tensor: Any, layout: Layout) -> None:
    """Change a DTensor's layout in place."""
    if layout != layout_of(tensor):
        transfer = Transfer.between(layout_of(tensor), layout, tuple(tensor.shape), network.mesh)
        old = _torch.local_tensor(tensor)
        new = _resting(transfer(network, old.to(network.device)), offload=old.is_cpu)
        _torch.replace_local(tensor, new.detach(), to_placements(layout))


def settle(world: World, parameters: Iterable[tuple[str, Any]], layouts: Mapping[str, Layout]) -> None:
    for name, parameter in parameters:
        for tensor in (parameter, parameter.grad):
            if isinstance(tensor, DTensor):
                relocate(world, tensor, layouts[name])


def is_held(parameter: Any) -> bool:
    """Whether `no_sync` has left the gradient as a pending sum."""
    return isinstance(grad := parameter.grad, DTensor) and grad.placements != parameter.placements


@torch.no_grad()
def sum_held_gradients(network: Network, parameters: Iterable[Any], label: str) -> None:
    """Gradients that take the same steps share their collectives."""
    alike = collections.defaultdict(list)
    for parameter in filter(is_held, parameters):
        transfer = Transfer.between(
            layout_of(parameter.grad), layout_of(parameter), tuple(parameter.shape), network.mesh
        )
        alike[transfer.steps, parameter.dtype].append((parameter, transfer))
    for members in alike.values():
        parts = [_torch.local_tensor(parameter.grad) for parameter, _ in members]
        sums = land(fly(network, [transfer for _, transfer in members], parts, label, owned=True))
        for (parameter, _), total in zip(members, sums, strict=True):
            _torch.replace_local(parameter.grad, total.detach(), parameter.placements)


@contextlib.contextmanager
def keeping_gathered(world: World) -> Iterator[None]:
    """Parameters are gathered once, and not in every call, until the block ends or an optimizer steps."""
    outermost = world.gathered is None
    world.gathered = {} if outermost else world.gathered
    try:
        yield
    finally:
        world.gathered = None if outermost else world.gathered


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: align_optimizer(optimizer))


def hand_over(old: Iterable[Tensor], new: Iterable[Tensor]) -> None:
    """An optimizer that predates wrapping must hold the new parameters before its next `zero_grad`."""
    _SUCCESSORS.update(zip(old, new, strict=True))
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.optim.Optimizer) and hasattr(candidate, "param_groups"):
            _adopt_successors(candidate)


def _adopt_successors(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if not isinstance(old, DTensor) and old in _SUCCESSORS:
                new = group["params"][position] = _SUCCESSORS[old]
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def align_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that predates wrapping at the new parameters, and lay state and gradients out as they are.

    A fused optimizer does not notice state in another layout, and would update the wrong elements.
    """
    _adopt_successors(optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, DTensor) and (world := _WORLDS.get(parameter)):
                if world.gathered:
                    world.gathered.clear()
                if is_held(parameter):
                    sum_held_gradients(world, [parameter], "the optimizer")
                _align_state(world, parameter, optimizer.state.get(parameter, {}))


def _align_state(world: World, parameter: DTensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, DTensor):
            aligned = value.placements == parameter.placements
        else:
            aligned = not isinstance(value, Tensor) or name == "step"
        if not aligned and value.shape == parameter.shape:
            if not isinstance(value, DTensor):
                whole = to_placements(replicated(world.mesh))
                value = _torch.make_dtensor(value.to(parameter.device), world.device_mesh, whole, value.shape)
            relocate(world, value, layout_of(parameter))
            state[name] = value
