"""Turns a plain, lazy or meta model's tensors into each rank's shards, one tensor at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.capture.python_state.held import HeldTensors
from autopar.capture.stand_ins.sharing import storages_of
from autopar.errors import AutoparError, OptionError, listed
from autopar.ir.layout import Layout, local_shape
from autopar.runtime.comm.world import World
from autopar.runtime.params import parameters
from autopar.runtime.params.replaced import Replaced, current
from autopar.runtime.params.shards import own_part
from autopar.runtime.params.store import ParameterStore, resting
from autopar.runtime.params.tensor import ParallelTensor, laid_out, layout_of
from autopar.state.lazy import Deferred, stored_in, value_of, written_at
from autopar.state.parts import boxes
from autopar.state.progress import progress
from autopar.state.tape import settle_generators
from autopar.util import heap
from autopar.util.strides import gaps_of, in_order, order_of, share_memory


def _from_first_rank(world: World, tensor: Tensor) -> Tensor:
    if (tensor := current(tensor)).layout is not torch.strided and not isinstance(tensor, DTensor):
        return world.on_first(tensor.cpu).to(world.device)
    data = tensor.full_tensor().clone() if isinstance(tensor, DTensor) else world.together(lambda: value_of(tensor))
    data = torch.empty_like(data, device=world.device) if data.is_meta else data.detach().to(world.device)
    data = data.contiguous()
    if world.size > 1 and data.numel():
        world.everyone.broadcast(data.view(-1).view(torch.uint8), 0).wait()
    return data


def _shared_buffer(world: World, buffer: Tensor) -> Tensor:
    """One that is on the device already stays in its memory, which it may share with others."""
    first = _from_first_rank(world, buffer)
    if first.layout is not torch.strided:
        return first
    if type(buffer) is not Tensor or buffer.device != first.device or 0 in buffer.stride() or buffer.is_inference():
        return in_order(first, order_of(buffer))
    if not buffer.is_contiguous():  # or it has received the values itself
        buffer.data.copy_(first)
    return buffer


def _within_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor, str, Tensor]]:
    """Each tensor of the model's that shares memory with a parameter: its name, itself, and those of the parameter."""
    held, parameters = HeldTensors(model), dict(model.named_parameters())
    by_storage, names = storages_of([*parameters.values()]), {id(p): name for name, p in parameters.items()}
    for name, tensor in zip(held.names, held.tensors, strict=True):
        for storage in storages_of([tensor]):
            for parameter in by_storage.get(storage, ()):
                if parameter is not tensor and share_memory(parameter, tensor):
                    yield name, tensor, names[id(parameter)], parameter


def require_own_memory(model: nn.Module) -> None:
    """A plain attribute may be a view of a whole parameter, since it can be made from the shards when it is read."""
    stored = set(map(id, (*model.parameters(), *model.buffers())))
    for name, tensor, other, parameter in _within_parameters(model):
        if id(tensor) in stored or gaps_of(parameter) or tensor.dtype != parameter.dtype:
            raise OptionError(
                f"{name} shares its memory with {other}, and sharding would part them. Give both modules one "
                "Parameter, and take the view of it in forward. Or, if they need not stay equal, clone one."
            )


def share_buffers(world: World, model: nn.Module, broadcasts: bool) -> Callable[[], None]:
    """Materialize lazy tensors that are not parameters. If it `broadcasts`, every rank gets the first rank's buffers.

    Returns a function that undoes this.
    """
    state, buffers = HeldTensors(model), dict(model.named_buffers())
    unset = world.on_first(lambda: {name for name, buffer in buffers.items() if buffer.is_meta})
    share = functools.partial(_shared_buffer, world) if broadcasts else lambda x: value_of(x).to(world.device)
    new = {id(x): share(x) for name, x in buffers.items() if name not in unset}
    kept = set(map(id, model.parameters())) | new.keys()
    new |= {id(x): value_of(x) for x in state.tensors if id(x) not in kept}
    return state.replace(lambda tensor: new.get(id(tensor), tensor))


def _shard(store: ParameterStore, tensor: Tensor, layout: Layout, origin: str) -> ParallelTensor:
    """`origin` says where the values come from: the first "rank", a "file", or "nowhere"."""
    world = store.world
    if origin == "rank":
        part = own_part(world, _from_first_rank(world, tensor), layout)
    else:
        shape = local_shape(layout, tuple(tensor.shape), world.mesh, world.coordinate)
        part = torch.empty(shape, dtype=tensor.dtype, device=world.device)
    shard = laid_out(store, resting(part, offload=bool(store.copier)), layout, tensor.shape, order_of(tensor))
    if origin == "file" and (stored := stored_in(tensor)):
        world.together(lambda: stored.read(boxes(shard)))
    elif origin != "rank":
        _torch.local_tensor(shard).fill_(_blank(shard.dtype))
    return shard


def shard_parameters(store: ParameterStore, model: nn.Module, layouts: Mapping[str, Layout]) -> list[str]:
    """Make the parameters in `layouts` DTensors. Returns the names of the tensors that have no values yet."""
    world = store.world
    old = {name: parameter for name, parameter in model.named_parameters() if name in layouts}
    mine = {name: "file" if stored_in(p) else "nowhere" if p.is_meta else "rank" for name, p in old.items()}
    everyone = world.gather_objects((mine, sorted(old, key=lambda name: written_at(old[name]))))
    origins, order = everyone[0]
    origins |= {n: "rank" for n in old if origins[n] == "file" and any(theirs[n] != "file" for theirs, _ in everyone)}
    new: dict[int, nn.Parameter] = {}
    lazy_bytes = sum(p.nbytes for p in old.values() if isinstance(p, Deferred))
    with progress("Loading" if "file" in origins.values() else "Initialising", lazy_bytes, world.is_first) as advance:
        for name in order:
            parameter, layout = old[name], layouts[name]
            shard = nn.Parameter(_shard(store, parameter, layout, origins[name]), parameter.requires_grad)
            vars(shard).update(
                {key: value for key, value in vars(parameter).items() if key not in ("_meta", "successor")}
            )
            if parameter.grad is not None:
                shard.grad = _shard(store, parameter.grad, layout, "rank")
            _torch.copy_hooks(parameter, shard)
            new[id(parameter)] = shard
            advance(parameter.nbytes)
            heap.release(parameter.nbytes)
    settle_generators(draw="file" not in mine.values())
    views: dict[int, Tensor] = {}
    for _, x, _, base in _within_parameters(model):
        if id(base) in new and id(x) not in new:
            whole = new[id(base)] if x.requires_grad else new[id(base)].detach()
            views[id(x)] = whole.as_strided(x.shape, x.stride(), x.storage_offset() - base.storage_offset())
    HeldTensors(model).replace(lambda tensor: new.get(id(tensor), views.get(id(tensor), tensor)))

    def shard_state(value: Any, parameter: DTensor) -> object:
        """An optimizer that was loaded along with a lazy model has state that is still in the file too."""
        if not isinstance(value, Deferred) or value.shape != parameter.shape or not stored_in(value):
            return value_of(value)
        return _shard(store, value, layout_of(parameter), "file")

    parameters.hand_over([(p, new[id(p)]) for p in old.values() if not isinstance(p, Replaced | DTensor)], shard_state)
    buffers = (
        name for theirs in world.gather_objects([n for n, x in model.named_buffers() if x.is_meta]) for name in theirs
    )
    return [*(name for name in old if origins[name] == "nowhere"), *buffers]


def _blank(dtype: torch.dtype) -> Any:
    """What marks an element that nothing has set."""
    return torch.nan if dtype.is_floating_point or dtype.is_complex else dtype == torch.bool or torch.iinfo(dtype).max


def require_values(world: World, model: nn.Module, suspects: list[str]) -> None:
    """Refuse to run a model from the meta device until something has set its tensors."""

    def is_blank(parameter: Tensor) -> bool:
        part = _torch.local_tensor(parameter)
        return bool(part.isnan().any() or (part.numel() and (part == _blank(part.dtype)).all()))

    mine = [name for name, parameter in model.named_parameters() if name in suspects and is_blank(parameter)]
    mine += [name for name, buffer in model.named_buffers() if buffer.is_meta]
    if names := [*dict.fromkeys(name for theirs in world.gather_objects(mine) for name in theirs)]:
        raise AutoparError(
            f"These tensors were built on the meta device, and nothing has set their values: {listed(names)}. Load "
            "them with autopar.load, or build under autopar.lazy_init(), which also sets what no checkpoint holds."
        )
