"""Makes `load_state_dict` and torch's own checkpoint tools work on a wrapped model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import CheckpointError, OptionError
from autopar.runtime.comm.world import Peers
from autopar.runtime.params.shards import require_own_shard
from autopar.runtime.params.tensor import NO_BROADCAST, ParallelTensor, is_one_box, layout_of, stored_like
from autopar.state import lazy


def _require_own_shards(module: nn.Module, entries: dict[str, object]) -> None:
    """Before any weight changes, and on every rank."""
    if given := {key: x for key, x in entries.items() if type(x) is DTensor}:
        peers = peers_of(module)
        peers.exchange_status("loading a state dict")

        def check() -> None:
            for key, x in given.items():
                require_own_shard(x, f"{key} in the state dict")

        peers.together(check)


def _shard_entries(module: nn.Module, entries: dict[str, Any], prefix: str, *others: object) -> None:
    """Reshard the values that `load_state_dict` brings for this module to the layouts of its own tensors."""
    if not prefix or module is entry_of(module).engine.model:
        _require_own_shards(module, entries)
    for name, ours in module.named_parameters(recurse=False, remove_duplicate=False):
        theirs = entries.get(prefix + name)
        if not isinstance(ours, ParallelTensor) or not torch.is_tensor(theirs) or theirs.shape != ours.shape:
            continue
        if theirs is ours and not is_one_box(ours):  # torch has written into it already
            raise CheckpointError(NO_BROADCAST)
        entries[prefix + name] = ParallelTensor.of(stored_like(ours, theirs, layout_of(ours)))
    for name, buffer in module.named_buffers() if not prefix else ():
        if buffer.is_meta and prefix + name in entries:
            lazy.replace_meta(buffer, torch.empty_like(buffer, device=entries[prefix + name].device))


def install_state_hooks(module: nn.Module) -> None:
    module.register_load_state_dict_pre_hook(_shard_entries)


def without_state_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """From a module's `vars`."""
    hooks = attributes[name := _torch.LOAD_HOOKS].copy()
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", None) is _shard_entries]:
        del hooks[key]
    return attributes | {name: hooks}


def entry_of(model: object) -> Any:
    """The `Entry` that replaces the `forward` of a wrapped model, of a submodule of one, or of one within `model`."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    return next((vars(module)["_autopar"] for module in model.modules() if "_autopar" in vars(module)), None)


def peers_of(model: torch.nn.Module) -> Peers:
    return entry.engine.world if (entry := entry_of(model)) else Peers()
