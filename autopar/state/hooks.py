"""Makes `state_dict`, `load_state_dict` and torch's own checkpoint tools work on a wrapped model."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopar import _torch
from autopar.errors import CheckpointError, OptionError
from autopar.runtime.comm.world import Peers
from autopar.runtime.params.staged import Staged, laid_out_like, same_layout
from autopar.state import lazy
from autopar.state.chunks import chunk_of, view_at, write_items
from autopar.state.parts import boxes, copy_boxes

_WATCHED: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_NO_BROADCAST = (
    "broadcast_from_rank0=True puts the wrong rows into a fused weight's shards. Use autopar.load, or pass the whole "
    "state dict on every rank."
)


class _Boxes:
    """Tells torch.distributed.checkpoint a shard's boxes. It would assume one box of an even split."""

    def __create_write_items__(self: Any, fqn: str, object: Any) -> list[Any]:
        return write_items(fqn, self)

    def __create_chunk_list__(self: Any) -> list[Any]:
        return [*map(chunk_of, boxes(self))]

    def __get_tensor_shard__(self: Any, index: Any) -> Tensor:
        return view_at(self, index)


class BoxedStaged(_Boxes, Staged):
    """A pipeline stage's tensor in a `state_dict`."""


class BoxedTensor(_Boxes, DTensor):
    """A strided shard, such as a fused QKV weight's, in a `state_dict`."""

    def to_local(self, **options: Any) -> Tensor:
        if sys._getframe(1).f_code.co_name == _torch.COPIES_ONE_BOX:
            raise CheckpointError(_NO_BROADCAST)
        return super().to_local(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _torch.dtensor_like(self, _torch.local_tensor(self)).__reduce_ex__(protocol)


def _is_strided(value: Any) -> bool:
    return type(value) is DTensor and any(isinstance(placement, _torch.StridedShard) for placement in value.placements)


def _boxed(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return value
    if type(value) is Staged:
        (value := value.detach()).__class__ = BoxedStaged
    return _torch.dtensor_like(value, _torch.local_tensor(value), BoxedTensor) if _is_strided(value) else value


def _box_values(module: nn.Module, entries: dict[str, Any], prefix: str, metadata: Any) -> None:
    keys = [prefix + name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
    entries.update({key: _boxed(entries[key]) for key in keys if key in entries})


def _box_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    saved["state"] = {key: {k: _boxed(x) for k, x in state.items()} for key, state in saved["state"].items()}


def _unbox_state(optimizer: torch.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        boxed: dict[str, Any] = {key: x for key, x in state.items() if isinstance(x, _Boxes)}
        state.update({key: laid_out_like(x, _torch.local_tensor(x)) for key, x in boxed.items()})


def watch_optimizer(optimizer: torch.optim.Optimizer, *step_arguments: Any) -> None:
    if optimizer not in _WATCHED and any(isinstance(p, DTensor) for g in optimizer.param_groups for p in g["params"]):
        _WATCHED.add(optimizer)
        optimizer.register_state_dict_post_hook(_box_state)
        optimizer.register_load_state_dict_post_hook(_unbox_state)


def _shard_entries(module: nn.Module, entries: dict[str, Any], prefix: str, *others: Any) -> None:
    """Reshard the values that `load_state_dict` brings for this module to the layouts of its own tensors."""
    for name, ours in module.named_parameters(recurse=False, remove_duplicate=False):
        theirs = entries.get(prefix + name)
        if theirs is ours and (_is_strided(ours) or isinstance(ours, Staged)):  # torch has written into it already
            raise CheckpointError(_NO_BROADCAST)
        if isinstance(ours, DTensor) and torch.is_tensor(theirs) and theirs.shape == ours.shape:
            if isinstance(theirs, DTensor) and theirs.device_mesh == ours.device_mesh and same_layout(theirs, ours):
                entries[prefix + name] = laid_out_like(ours, _torch.local_tensor(theirs))
            else:
                shard = entries[prefix + name] = laid_out_like(ours, torch.empty_like(_torch.local_tensor(ours)))
                copy_boxes((theirs.full_tensor() if isinstance(theirs, DTensor) else theirs).detach(), boxes(shard))
    for name, buffer in module.named_buffers() if not prefix else ():
        if buffer.is_meta and prefix + name in entries:
            lazy.replace_meta(buffer, torch.empty_like(buffer, device=entries[prefix + name].device))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(watch_optimizer)


def install_state_hooks(module: nn.Module, is_root: bool) -> None:
    _watch_optimizers()
    if is_root or [*module.parameters(recurse=False)]:
        module.register_load_state_dict_pre_hook(_shard_entries)
        module.register_state_dict_post_hook(_box_values)


def entry_of(model: Any) -> Any:
    """The `Entry` that replaces the `forward` of a wrapped model, of a submodule of one, or of one within `model`."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    return next((vars(module)["_autopar"] for module in model.modules() if "_autopar" in vars(module)), None)


def peers_of(model: torch.nn.Module) -> Peers:
    return entry.engine.world if (entry := entry_of(model)) else Peers()
