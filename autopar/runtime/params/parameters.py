"""Moves parameters between layouts, with their gradients, and leads optimizers to the new parameters."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.errors import PlanError
from autopar.ir.layout import Layout, Split, replicated
from autopar.runtime.comm.world import World
from autopar.runtime.params.gradients import Reduction
from autopar.runtime.params.replaced import Replaced, replace
from autopar.runtime.params.tensor import ParallelTensor, layout_of, shards_of
from autopar.util import heap

_REGISTRIES: weakref.WeakSet[ParameterRegistry] = weakref.WeakSet()


def settle(parameters: Mapping[str, Tensor], layouts: Mapping[str, Layout]) -> None:
    """Store the parameters in `layouts`, with their gradients."""
    everyone = {id(p): p for registry in _REGISTRIES for p in registry.parameters.values()}
    holders = collections.Counter(p.value for p in everyone.values())
    for name, layout in layouts.items():
        parameter = parameters[name]
        if not isinstance(parameter, ParallelTensor):
            continue
        parameter.value.name = name  # `Module.to` may have made new shards
        if holders[parameter.value] > 1 and layout_of(parameter) != layout:
            raise PlanError(
                f"{name} shares its memory with another parameter through .data, and the plan would move it. Tie the "
                "two by giving both modules one Parameter, or assign a clone."
            )
        for tensor in (parameter, parameter.grad):
            if tensor is not None and layout_of(tensor) != layout:
                tensor.value.relocate(layout)
                heap.release(tensor.nbytes)


def move_to_mesh(world: World, shape: tuple[int, ...], parameters: Iterable[Tensor]) -> None:
    """Give the mesh another shape, before any graph relies on it. Parameters stay sharded on the way."""
    world.reshape(shape)
    for tensor in (x for parameter in parameters for x in (parameter, parameter.grad) if isinstance(x, ParallelTensor)):
        tensor.value.relocate((Split(0),) * len(shape) if tensor.ndim else replicated(shape))
        heap.release(tensor.nbytes)


def is_held(parameter: Tensor) -> bool:
    """Whether `no_sync` has left the gradient as a partial sum, not yet reduced."""
    return isinstance(grad := parameter.grad, ParallelTensor) and grad.value.is_partial


@torch.no_grad()
def reduce_held(parameters: Iterable[Any], label: str) -> None:
    """Reduce what `no_sync` has left partial. Gradients that need the same collectives share a bucket."""
    if held := [*filter(is_held, parameters)]:
        shards, grads = [p.value for p in held], [p.grad.value for p in held]
        reduction = Reduction.of(shards, [x.local for x in grads], [x.layout for x in grads], label, owned=True)
        for grad, total in zip(grads, reduction.wait_for(shards), strict=True):
            grad.place(total.local.detach(), total.layout, total.mesh)


class ParameterRegistry:
    """The parameters of one model, by id. Their shards get their names, and so writes to them are checked."""

    def __init__(self, model: nn.Module) -> None:
        parameters: dict[str, Any] = dict(model.named_parameters())
        self._model, self._holders = model, [x for module in model.modules() for x in _torch.parts_of(module)]
        self._parts = [*self._current_parts()]
        self.parameters = {id(parameter): parameter for parameter in parameters.values()}
        for name, parameter in parameters.items():
            parameter.value = shards_of(parameter)
            parameter.value.name = name
        _REGISTRIES.add(self)

    def _current_parts(self) -> Iterator[object]:
        return itertools.chain.from_iterable(map(dict.values, self._holders))

    def is_current(self, model: nn.Module) -> bool:
        """Whether the model still has the same submodules and parameters."""
        parts = [*self._current_parts()]
        return model is self._model and len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))


def hand_over(pairs: Sequence[tuple[Tensor, Tensor]], convert: Callable[[Any, Any], object]) -> None:
    """Lead the uses of each old parameter to its new one, also in optimizers that predate wrapping.

    `convert` gets each value of their state, and the new parameter.
    """
    for old, new in pairs:
        replace(old, new)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.optim.Optimizer) and hasattr(candidate, "param_groups"):
            adopt_successors(candidate)
            fused = [group for group in candidate.param_groups if group.get("fused") or group.get("capturable")]
            on_device = {id(parameter) for group in fused for parameter in group["params"]}
            for _, new in pairs:
                if state := candidate.state.get(new):
                    state.update({name: convert(value, new) for name, value in state.items()})
                    if id(new) in on_device and isinstance(state.get("step"), Tensor):
                        state["step"] = state["step"].to(new.device)


def adopt_successors(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if type(old) is Replaced:
                new = group["params"][position] = old.successor
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
