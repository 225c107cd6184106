"""Prepares every optimizer for its step: gradients and state in the parameters' layouts, and the fastest way to run."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar import _torch
from autopar.runtime.params.host_optimizer import end_host_step, speed_up_host_step
from autopar.runtime.params.parameters import adopt_successors, reduce_held
from autopar.runtime.params.shards import Shards, require_own_shard, shards_of_dtensor
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import ParallelTensor, layout_of, stored_like
from autopar.runtime.signals import SIGNALS
from autopar.runtime.updates import low_bit
from autopar.runtime.updates.compiled import CompiledFunction
from autopar.runtime.updates.functions import iterating_as_one
from autopar.runtime.updates.step import share_steps


@functools.cache
def set_up_process() -> None:
    register_optimizer_step_pre_hook(_torch.outside_compile(lambda optimizer, *_: align_optimizer(optimizer)))
    register_optimizer_step_post_hook(_torch.outside_compile(end_host_step))
    register_optimizer_step_post_hook(_torch.outside_compile(lambda *args: SIGNALS.note_step(*args)))
    _torch.compile_as_plain(ParallelTensor, CompiledFunction)
    _torch.allow_foreach(ParallelTensor)
    _torch.step_sparse_adam_on_local_tensors(ParallelTensor)
    _torch.wrap_newton_schulz(iterating_as_one)
    _torch.patch_older_dtensor()
    _torch.parametrize_without_moving()


def align_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that predates wrapping at the new parameters, and give state and gradients their layouts.

    A fused optimizer does not notice state in another layout, and would update the wrong elements.
    """
    adopt_successors(optimizer)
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
        grads = [(p, grad.value) for p in members if (grad := p.grad) is not None]
        held = [p for p, grad in grads if grad.is_partial]
        for p, grad in grads:
            if grad.is_whole and grad.memory.is_sparse:  # the script has read it
                grad.relocate(layout_of(p))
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
    if type(value) is ParallelTensor and type(shards := value.value) is Shards:
        return not (shards.is_like(parameter.value) or shards.follows_update) and shards.shape == parameter.value.shape
    if type(value) is Tensor and name == "step":
        return False
    if low_bit.is_quantized_state(value):
        return low_bit.needs_sharding(value)
    if isinstance(value, list | tuple):
        return any(type(x) is DTensor for x in value)
    return type(value) is DTensor or (isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape)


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
