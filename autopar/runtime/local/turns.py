"""How a call gets from its owner to the owner's group, and its results and their gradients between the two.

Inputs are broadcast, and results are whole on all ranks of the group. So in each pass only one side communicates.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import AutoparError, GraphBreak
from autopar.ir.layout import Shape
from autopar.runtime.call.backward import OpenPass
from autopar.runtime.comm.world import World
from autopar.util.checksums import as_bytes
from autopar.util.strides import Order, order_of, strides_for

_NO_SECOND_DERIVATIVE = (
    'With batch="local", a model that is split over a group of ranks has only first derivatives from outside. Take the '
    'derivative inside its forward, or use a data-parallel strategy or batch="global".'
)


class Kind(NamedTuple):
    """All of a tensor but its values."""

    shape: Shape
    dtype: torch.dtype
    order: Order
    requires_grad: bool
    is_cpu: bool

    @staticmethod
    def of(x: Tensor) -> Kind:
        return Kind((*x.shape,), x.dtype, order_of(x), x.requires_grad, x.is_cpu)


def from_owner(world: World, owner: int, kinds: Sequence[Kind], own: Sequence[Tensor]) -> list[Tensor]:
    """The owner's tensors, in one broadcast. It passes them as `own`, and gets them back."""
    sizes = [torch.Size(kind.shape).numel() * kind.dtype.itemsize for kind in kinds]
    is_owner, data = world.index == owner, torch.empty(0, dtype=torch.uint8, device=world.device)
    if sum(sizes):
        data = torch.cat([as_bytes(x).to(world.device) for x in own]) if is_owner else data.new_empty(sum(sizes))
        with world.running_collectives():
            data = world.everyone.broadcast(data, owner).wait()
    if is_owner:
        return [*own]
    received = []
    for kind, part in zip(kinds, data.split(sizes), strict=True):
        strides, device = strides_for(kind.shape, kind.order), "cpu" if kind.is_cpu else world.device
        x = torch.empty_strided(kind.shape, strides, dtype=kind.dtype, device=device)
        values = part.clone().view(kind.dtype).view(kind.shape) if x.numel() else x
        received.append(x.copy_(values).requires_grad_(kind.requires_grad))
    return received


def pickled(value: object, names: Mapping[nn.Module, str]) -> tuple[bytes, list[Tensor]]:
    """Without its tensors. The model's modules go by their `names`."""
    tensors: dict[int, tuple[int, Tensor]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            if not isinstance(obj, Tensor):
                return names.get(obj) if isinstance(obj, nn.Module) else None
            if obj.layout is not torch.strided or obj.is_nested or obj.is_quantized or type(obj) not in _PLAIN:
                raise TypeError("one is not a plain dense tensor")
            return tensors.setdefault(id(obj), (len(tensors), obj))[0]

    try:
        Pickler(data := io.BytesIO()).dump(value)
    except Exception as error:
        raise GraphBreak(f"Its arguments cannot be sent to the other ranks of its group: {error}.") from error
    return data.getvalue(), [x for _, x in tensors.values()]


_PLAIN = (Tensor, nn.Parameter)


def unpickled(data: bytes, tensors: Sequence[Tensor], model: nn.Module) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int | str) -> object:
            return tensors[key] if isinstance(key, int) else model.get_submodule(key)

    return Unpickler(io.BytesIO(data)).load()


class _Attach(_torch.Function):
    """The identity. It also has edges to `others`, so that it runs if their gradient is asked for."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def attached(x: Tensor, own_inputs: Sequence[Tensor]) -> Tensor:
    """A rank that asks only for its own inputs' gradients has to go back through the others' calls too."""
    return _Attach.apply(x, *own_inputs) if x.requires_grad and torch.is_grad_enabled() else x


class Forget(_torch.Function):
    """Another rank's result, of which only the place in autograd's graph is kept."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_empty(()).expand(x.shape).detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> Tensor | None:
        return grad


class Deal(_torch.Function):
    """From the results of all of a group's calls to a token and this rank's own. Backward shares their gradients."""

    @staticmethod
    def forward(ctx: _torch.Context, world: World, owners: Sequence[int], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.constants = world, owners, [Kind((*x.shape,), x.dtype, None, False, x.is_cpu) for x in results]
        own = [x.detach() for x, owner in zip(results, owners, strict=True) if owner == world.index]
        return torch.empty(0, device=world.device), *own

    @staticmethod
    def backward(ctx: _torch.Context, token: object, *own: Tensor | None) -> tuple[Tensor | None, ...]:
        world, owners, kinds = ctx.constants
        everyone = world.exchange_status("sharing gradients", ([x is not None for x in own], torch.is_grad_enabled()))
        if any(creates_graph for _, creates_graph in everyone):
            raise AutoparError(_NO_SECOND_DERIVATIVE)
        _torch.after_backward(OpenPass(world))
        grads: list[Tensor | None] = [None] * len(owners)
        for owner, (has_gradient, _) in enumerate(everyone):
            theirs = [at for at, each in enumerate(owners) if each == owner]
            given = [at for at, exists in zip(theirs, has_gradient, strict=True) if exists]
            sent = [x.to_dense() for x in own if x is not None] if owner == world.index else []
            for at, grad in zip(given, from_owner(world, owner, [kinds[at] for at in given], sent), strict=True):
                grads[at] = grad
        return None, None, *grads


class AwaitGroup(_torch.Function):
    """The identity on what `Deal` gives. Its backward calls `wait`, which returns when the whole group will go on."""

    @staticmethod
    def forward(ctx: _torch.Context, wait: Callable[[], None], *dealt: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.wait = wait
        return tuple(x.detach() for x in dealt)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.wait()
        return None, *grads
