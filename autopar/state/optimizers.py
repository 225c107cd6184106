"""An optimizer's state by parameter name, so that it loads under any plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar import _torch
from autopar.errors import CheckpointError, listed
from autopar.ir.layout import Layout, Split, local_shape, replicated
from autopar.runtime.params.shards import Shards
from autopar.runtime.params.tensor import ParallelTensor, laid_out_like, layout_of, stored_like
from autopar.runtime.updates import low_bit
from autopar.state import lazy
from autopar.state.parts import Stored, boxes

# These say how a step is computed and not what it is, so they stay as the running optimizer has them.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


def _named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        {names.get(id(p), f"(group {number}, position {at})"): p for at, p in enumerate(group["params"])}
        for number, group in enumerate(optimizer.param_groups)
    ]


def take_apart(model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, object]]:
    """The tensors to save in shards, and the rest."""
    saved, names = optimizer.state_dict(), [list(group) for group in _named_groups(model, optimizer)]
    tensors: dict[str, Tensor] = {}
    small, groups = {}, []
    for group, members in zip(saved["param_groups"], names, strict=True):
        groups.append(group | {"params": members})
        for number, name in zip(group["params"], members, strict=True):
            if number in saved["state"]:
                state = _flattened(saved["state"][number])
                large = {k: x for k, x in state.items() if isinstance(x, DTensor) or (torch.is_tensor(x) and x.ndim)}
                tensors |= {f"optimizer/{name}/{key}": x for key, x in large.items()}
                small[name] = {key: x for key, x in state.items() if key not in large}, list(large)
    return tensors, {"class": type(optimizer).__name__, "groups": groups, "state": small}


def _entries(x: Any) -> dict[Any, Any] | None:
    """Some optimizers keep tensors in an inner dict or list, or quantized."""
    if low_bit.is_quantized_state(x):
        return _torch.named_inner_tensors(x)
    entries = dict(enumerate(x)) if isinstance(x, list) else x
    return entries if isinstance(entries, dict) and any(map(torch.is_tensor, entries.values())) else None


def _flattened(state: Mapping[object, object]) -> dict[object, object]:
    """The keys of inner entries become pairs. A list leaves a blank one of its length behind."""
    inner = {key: entries for key, x in state.items() if (entries := _entries(x))}
    own = {key: x for key, x in state.items() if key not in inner}
    blanks = {key: [None] * len(inner[key]) for key in inner if isinstance(state[key], list)}
    return own | blanks | {(key, name): x for key, entries in inner.items() for name, x in entries.items()}


def _nested(state: Mapping[object, object]) -> dict[object, Any]:
    result: dict[Any, Any] = {}
    for key, x in state.items():
        if isinstance(key, tuple):
            result.setdefault(key[0], {})[key[1]] = x
        else:
            result[key] = x
    return result


def _layout_at_rest(parameter: Any, shape: Sequence[int]) -> Layout:
    """A matrix of another shape, such as a preconditioner, is split by rows until a step moves it to one rank."""
    store = parameter.value.store
    if tuple(shape) == parameter.shape:
        return layout_of(parameter)
    is_split = len(shape) >= 2 and not store.replicas_may_differ
    return (Split(0),) * len(store.world.mesh) if is_split else replicated(store.world.mesh)


def _as_state(parameter: Tensor, shards: Shards) -> Tensor:
    shards.follows_update = shards.shape != parameter.shape and not shards.is_whole
    return ParallelTensor.of(shards)


def shard_on_loading(optimizer: Optimizer) -> None:
    """Let `load_state_dict` shard whole state at once. It would otherwise put all of it on the device."""

    def shard(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
        numbers = (number for group in loaded["param_groups"] for number in group["params"])
        parameters = dict(zip(numbers, (p for group in optimizer.param_groups for p in group["params"]), strict=False))

        def fit(parameter: Any, x: Any) -> Any:
            if not isinstance(parameter, ParallelTensor):
                return x
            if low_bit.is_quantized_state(x):
                return low_bit.sharded(parameter, x)
            if type(x) is not Tensor or not x.ndim or (x.ndim == 1 and x.shape != parameter.shape):
                return x
            return _as_state(parameter, stored_like(parameter, x, _layout_at_rest(parameter, x.shape)))

        def convert(number: object, state: Mapping[object, object]) -> dict[Any, Any]:
            return _torch.tree_map_only(Tensor, functools.partial(fit, parameters.get(number)), dict(state))

        return loaded | {"state": {number: convert(number, state) for number, state in loaded["state"].items()}}

    optimizer.register_load_state_dict_pre_hook(shard)


def require_fit(model: nn.Module, optimizer: Optimizer, saved: Mapping[str, Any] | None, path: object) -> None:
    if saved is None:
        raise CheckpointError(f"{path} holds no optimizer state. Load it without the optimizer.")
    if saved["class"] != type(optimizer).__name__:
        raise CheckpointError(f"{path} holds the state of {saved['class']}, not of {type(optimizer).__name__}.")
    ours = {(number, name) for number, group in enumerate(_named_groups(model, optimizer)) for name in group}
    theirs = {(number, name) for number, group in enumerate(saved["groups"]) for name in group["params"]}
    if ours != theirs or len(saved["groups"]) != len(optimizer.param_groups):
        names = listed(sorted({name for _, name in ours ^ theirs}))
        raise CheckpointError(
            f"The optimizer in {path} has other parameter groups than this one. They differ in: {names}."
        )


def restore(model: nn.Module, optimizer: Optimizer, saved: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    optimizer.state.clear()
    state, groups, count, named = {}, [], 0, _named_groups(model, optimizer)
    for live, group, members in zip(optimizer.param_groups, saved["groups"], named, strict=True):
        kept = {key: live[key] for key in (*_IMPLEMENTATION, "param_names") if key in live}
        groups.append(group | kept | {"params": list(range(count, count + len(members)))})
        for number, (name, parameter) in enumerate(members.items(), count):
            if name in saved["state"]:
                small, large = saved["state"][name]
                read = {key: _read(tensors[f"optimizer/{name}/{key}"], parameter) for key in large}
                state[number] = _nested(small | read)
                if low_bit.is_low_bit(optimizer):
                    low_bit.requantize(optimizer, parameter, state[number])
        count += len(members)
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _read(stored: Stored, parameter: Tensor) -> Tensor:
    """A tensor of state for a parameter, laid out as the parameter is if it has its shape."""
    if stored.shape != parameter.shape:
        if not isinstance(parameter, ParallelTensor):
            return stored.whole()
        store, layout = parameter.value.store, _layout_at_rest(parameter, stored.shape)
        shape = local_shape(layout, tuple(stored.shape), store.world.mesh, store.world.coordinate)
        part = torch.empty(shape, dtype=stored.dtype, device=parameter.device)
        state = _as_state(parameter, Shards(store, part, layout, tuple(stored.shape)))
        stored.read(boxes(state))
        return state
    if lazy.is_waiting(parameter):
        return lazy.load_later(lazy.empty_like(parameter, stored.dtype), stored)
    part = torch.empty_like(_torch.local_tensor(parameter), dtype=stored.dtype)
    state = laid_out_like(parameter, part) if isinstance(parameter, DTensor) else part
    stored.read(boxes(state))
    return state
