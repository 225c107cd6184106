"""Moves parameters between layouts, and keeps their gradients and optimizer state in the same one."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar import _torch
from autopar.errors import PlanError
from autopar.ir.layout import Layout, Split, replicated
from autopar.runtime.comm.world import World
from autopar.runtime.params.gradients import Reduction
from autopar.runtime.params.host_optimizer import end_host_step, speed_up_host_step
from autopar.runtime.params.replaced import Replaced, replace
from autopar.runtime.params.shards import require_own_shard, shards_of_dtensor
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import ParallelTensor, layout_of, shards_of, stored_like
from autopar.runtime.signals import SIGNALS
from autopar.runtime.updates import low_bit
from autopar.runtime.updates.compiled import CompiledFunction
from autopar.runtime.updates.step import share_steps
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


@functools.cache
def _set_up_process() -> None:
    register_optimizer_step_pre_hook(_torch.outside_compile(lambda optimizer, *_: align_optimizer(optimizer)))
    register_optimizer_step_post_hook(_torch.outside_compile(end_host_step))
    register_optimizer_step_post_hook(_torch.outside_compile(lambda *args: SIGNALS.note_step(*args)))
    _torch.compile_as_plain(ParallelTensor, CompiledFunction)
    _torch.allow_foreach(ParallelTensor)
    _torch.step_sparse_adam_on_local_tensors(ParallelTensor)
    _torch.patch_older_dtensor()
    _torch.parametrize_without_moving()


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
        _set_up_process()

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
            if type(old) is Replaced:
                new = group["params"][position] = old.successor
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


def align_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that predates wrapping at the new parameters, and give state and gradients their layouts.

    A fused optimizer does not notice state in another layout, and would update the wrong elements.
    """
    _adopt_successors(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_store: dict[ParameterStore, list[Any]] = collections.defaultdict(list)
    for parameter in parameters:
        if type(parameter) is ParallelTensor:
            by_store[parameter.value.base.store].append(parameter)
    rates = [
        float(group["lr"])
        for group in optimizer.param_groups
        if isinstance(group.get("lr"), float) or getattr(group.get("lr"), "is_cpu", False)
    ]
    for store, members in by_store.items():
        world = store.world
        store.before_write()
        members[0].value.base.note_write("step", rates)
        store.note_scalars(group.get("lr") for group in optimizer.param_groups)
        for p in members if store.aliases else ():
            p.value.base.num_writes += 1
        held = [*filter(is_held, members)]
        for p in members:
            if (grad := p.grad) is not None and grad.is_sparse and grad.value.is_whole:  # the script has read it
                grad.value.relocate(layout_of(p))
        stray = [(p, name) for p in members for name, x in optimizer.state.get(p, {}).items() if _is_stray(p, name, x)]
        if held or stray:
            world.require_same(
                [p.value.name for p in held],
                lambda *_: "The ranks hold other unsummed gradients. End with a backward pass outside no_sync.",
                "stepping an optimizer",
            )
            world.together(functools.partial(_require_own_shards, [optimizer.state[p][name] for p, name in stray]))
            with world.running_collectives():
                reduce_held(held, "the optimizer")
        for parameter, name in stray:
            state = optimizer.state[parameter]
            state[name] = _laid_out_for(parameter, state[name])
    if by_store and all(type(p) in (ParallelTensor, nn.Parameter) for p in parameters):
        _torch.step_on_local_tensors(optimizer)
        share_steps(optimizer)
        low_bit.keep_whole_blocks(optimizer)
        if offloading := [store.world for store in by_store if store.copier]:
            speed_up_host_step(optimizer, offloading[0])


def _is_stray(parameter: Any, name: str, value: Any) -> bool:
    """Whether this entry of an optimizer's state belongs in the parameter's layout, and is not there."""
    if type(value) is ParallelTensor and value.value is value.value.base:
        shards = value.value
        return shards.shape == parameter.value.shape and not (shards.is_like(parameter.value) or shards.follows_update)
    if low_bit.is_quantized_state(value):
        return low_bit.needs_sharding(value)
    if isinstance(value, list | tuple):
        return any(type(x) is DTensor for x in value)
    is_shaped_alike = isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape
    return type(value) is DTensor or (is_shaped_alike and name != "step")


def _laid_out_for(parameter: Any, value: Any) -> object:
    """A stock DTensor of another shape is a matrix optimizer's, from a file of this rank's own."""
    if low_bit.is_quantized_state(value):
        return low_bit.sharded(parameter, value)
    if isinstance(value, list | tuple):
        return type(value)(_laid_out_for(parameter, x) if type(x) is DTensor else x for x in value)
    if value.shape == parameter.shape:
        return ParallelTensor.of(stored_like(parameter, value, layout_of(parameter)))
    shards = shards_of_dtensor(parameter.value.store, value)
    shards.follows_update = not shards.is_whole
    return ParallelTensor.of(shards)


def _require_own_shards(values: Iterable[Tensor]) -> None:
    for value in _torch.tree_leaves([*values]):
        if type(value) is DTensor:
            require_own_shard(value, "The optimizer's state")
