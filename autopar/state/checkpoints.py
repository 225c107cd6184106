"""`save` and `load`."""

from __future__ import annotations

import os
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.errors import CheckpointError, RankError, listed
from autopar.runtime import rng
from autopar.runtime.comm.world import Peers, World
from autopar.runtime.params.tensor import ParallelTensor, shards_of
from autopar.runtime.signals import SIGNALS
from autopar.state import background, hf_weights, lazy, optimizers
from autopar.state.files import open_weights
from autopar.state.folder import MANIFEST, encode, open_folder, require_shared, write_folder
from autopar.state.hooks import entry_of, peers_of
from autopar.state.hub import resolve
from autopar.state.newest import have_same_values, newer_weights
from autopar.state.parts import Stored, boxes
from autopar.state.progress import progress
from autopar.state.whole import whole_on_first, whole_tensor
from autopar.util import heap
from autopar.util.documents import PathLike

_DDP = "module."  # before every key
_COMPILED = "_orig_mod."  # before the keys of any module that torch.compile has wrapped
_EXTRA_STATE = "_extra_state"  # ends the key of what `get_extra_state` returns, which may have any size
Entries = dict[str, Any]  # by their keys in a state dict


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: object = None,
    *,
    wait: bool = True,
    frozen: bool = True,
) -> Future[None] | None:
    """Write the model, the optimizer, the RNG states and `extra` to the folder `path`. Call it on every rank.

    A checkpoint that is there already stays whole until the new one is. Without `wait`, this returns a future once the
    state is copied aside. Without `frozen`, parameters that need no gradient are left out.
    """
    peers = peers_of(model)
    _meet_for_saving(peers)
    background.finish_saves()
    entries = model.state_dict(keep_vars=True)
    left_out = [key for key, x in entries.items() if not frozen and isinstance(x, nn.Parameter) and not x.requires_grad]
    for key in left_out:
        del entries[key]
    first_keys: dict[int, str] = {}
    sources = {key: first_keys.setdefault(id(x), f"model/{key}") for key, x in entries.items() if _is_dense(x)}
    tensors = {source: entries[key] for key, source in sources.items()}
    state = {
        "keys": sources,
        "values": {key: value for key, value in entries.items() if key not in sources},
        "optimizer": None,
        "rng": peers.gather_objects(rng.get_states()),
        "extra": extra,
        "left_out": left_out,
    }
    if optimizer is not None:
        more, state["optimizer"] = optimizers.take_apart(model, optimizer)
        tensors |= more
    state["empty"] = {key: (tuple(x.shape), x.dtype) for key, x in tensors.items() if not x.numel()}
    if unset := [key for key, x in tensors.items() if x.is_meta]:
        raise CheckpointError(f"These tensors are on the meta device, and have no values to save: {listed(unset)}.")
    peers.require_same(
        (os.fspath(path), [*tensors], wait),
        lambda first, other, rank: f"Rank {rank} saves to another path, or another model or optimizer, than the first.",
    )
    tensors = {key: _savable(x) for key, x in tensors.items()}
    state, folder = whole_on_first(state, peers), Path(path).expanduser().absolute()
    encoded = peers.together(lambda: encode(state) if peers.is_first else b"")
    if not wait:
        require_shared(folder, peers)
        return background.start_save(folder, tensors, encoded, peers)
    write_folder(folder, tensors, encoded, peers)
    return None


def _meet_for_saving(peers: Peers) -> None:
    if isinstance(peers, World) and SIGNALS.handled_alone and (peers.control.unfinished or peers.control.lock.locked()):
        raise CheckpointError(
            "A second signal has interrupted a step, in the midst of which nothing can be saved. After the first "
            "signal, the handler would have run when the step had ended."
        )
    try:
        peers.exchange_status("calling autopar.save")
    except RankError:
        if not SIGNALS.handled_alone:
            raise
        peers.exchange_status("calling autopar.save")  # the others were waiting at a call, and have now heard of it


def _is_dense(value: object) -> bool:
    """A sparse buffer is saved whole, among the values that are not tensors."""
    return torch.is_tensor(value) and value.layout is torch.strided


def _savable(tensor: Tensor) -> Tensor:
    return ParallelTensor.of(shards_of(tensor)) if isinstance(tensor, ParallelTensor) else whole_tensor(tensor)


def load(path: PathLike, model: nn.Module, optimizer: Optimizer | None = None, *, strict: bool = True) -> Any:
    """Read a checkpoint, a Hugging Face folder or name, a `.safetensors` file or a `.pt` state dict.

    Returns the saved `extra`. Nothing changes unless the keys and shapes fit. Without `strict`, keys that only one
    side has are left out.
    """
    peers = peers_of(model)
    peers.exchange_status("calling autopar.load")
    background.finish_saves()
    path = resolve(path, peers)
    state: dict[str, Any] = {}
    if peers.on_first((path / MANIFEST).exists):
        tensors, state = open_folder(path, peers)
        tensors |= {key: Stored(shape, dtype, lambda _: None) for key, (shape, dtype) in state["empty"].items()}
        found = {key: tensors[source] for key, source in state["keys"].items()} | state["values"]
        if newer := _newer_than_checkpoint(path, found, model, peers, wants_optimizer=optimizer is not None):
            found, state = newer, {}
    else:
        found = peers.together(lambda: open_weights(path))
    entries = model.state_dict(keep_vars=True)
    for key in state.get("left_out", ()):
        entries.pop(key, None)
    matched = peers.together(lambda: _match(model, entries, found, path, strict, is_own=bool(state)))
    if optimizer is not None:
        optimizers.require_fit(model, optimizer, state.get("optimizer"), path)

    def read_all() -> None:
        own, rest = set(map(id, [*model.parameters(), *filter(_is_dense, model.buffers())])), {}
        now = [x for key in matched if id(x := entries[key]) in own and not x.is_meta and not lazy.is_waiting(x)]
        with progress("Loading", sum(x.nbytes for x in now), peers.is_first) as advance:
            for key, stored in matched.items():
                if id(entries[key]) in own:
                    _read_into(entries[key], stored, peers.device if isinstance(peers, World) else None)
                    advance(entries[key].nbytes)
                    heap.release(entries[key].nbytes)
                else:  # extra state, or a tensor that a hook has made
                    rest[key] = stored.whole() if isinstance(stored, Stored) else stored
        if rest:
            model.load_state_dict(rest, strict=False)
        if optimizer is not None:
            optimizers.restore(model, optimizer, state["optimizer"], tensors)

    if entry := entry_of(model):
        entry.engine.setup.store.before_write()
    peers.together(read_all)
    if entry:
        entry.engine.setup.store.after_write()
    if state:
        rng.set_states(state["rng"][(dist.get_rank() if dist.is_initialized() else 0) % len(state["rng"])])
    return state.get("extra")


def _newer_than_checkpoint(
    path: Path, saved: Entries, model: nn.Module, peers: Peers, wants_optimizer: bool
) -> Entries | None:
    """The entries of a file of weights beside the checkpoint, if it is newer and holds other values."""
    if (newer := peers.on_first(lambda: newer_weights(path))) is None:
        return None
    file, is_certain = newer
    found = peers.together(lambda: open_weights(file))
    renamed = hf_weights.rename(model, found, model.state_dict()) if hf_weights.is_pretrained(model) else found
    keys = sorted(saved.keys() & renamed.keys())[peers.index :: peers.size]
    if all(peers.gather_objects(peers.together(lambda: have_same_values(saved, renamed, keys)))):
        return None
    if wants_optimizer or not is_certain:
        raise CheckpointError(
            f"{path} holds a checkpoint and also {file.name}, with other weights that "
            f"{'are' if is_certain else 'may be'} newer. Load that file by its name, or move it away to resume from "
            "the checkpoint."
        )
    return found


def _match(model: nn.Module, entries: Entries, found: Entries, path: Path, strict: bool, is_own: bool) -> Entries:
    """What to read for each key. Of tied keys, one is enough. A file that `is_own` has the model's own keys."""
    own_keys = {key.replace(_COMPILED, ""): key for key in entries}
    found = {key if key in entries else key.replace(_COMPILED, ""): value for key, value in found.items()}
    if found.keys().isdisjoint(own_keys) and all(key.startswith(_DDP) for key in found):
        found = {key.removeprefix(_DDP): value for key, value in found.items()}
    found = {own_keys.get(key, key): value for key, value in found.items()}
    optional: Collection[str] = ()
    if hf_weights.is_pretrained(model) and (not is_own or found.keys() - entries.keys()):
        hf_weights.require_same_quantization(model, path)
        found, optional = hf_weights.rename(model, found, entries), hf_weights.may_be_missing(model, entries)

    def identity(key: str) -> object:
        return id(entries[key]) if torch.is_tensor(entries[key]) else key

    chosen = {identity(key): key for key in entries if key in found}
    problems = {
        "Missing from the file": [
            key for key in entries if identity(key) not in chosen and strict and key not in optional
        ],
        "Not in the model": [key for key in found if key not in entries and (strict or not chosen)],
        "Of another shape": [
            f"{key} ({getattr(found[key], 'shape', 'no tensor')} in the file, {tuple(x.shape)} in the model)"
            for key, x in entries.items()
            if key in found and torch.is_tensor(x) and not key.endswith(_EXTRA_STATE)
            if getattr(found[key], "shape", None) != x.shape
        ],
    }
    if not any(problems.values()):
        pairs = [(key, chosen[identity(key)]) for key in entries if key in found]
        problems["Tied in the model, but different in the file (set tie_word_embeddings=False to keep both)"] = [
            f"{key} and {other}"
            for key, other in pairs
            if found[key] is not found[other] and not have_same_values({key: found[key]}, {key: found[other]}, [key])
        ]
        problems["Quantized, with scales that the model has no place for"] = _scaled(entries, found)
    if any(problems.values()):
        lines = "".join(f"\n{title}: {listed(keys)}" for title, keys in problems.items() if keys)
        raise CheckpointError(f"{path} does not fit this {type(model).__name__}, and nothing was loaded.{lines}")
    return {key: found[key] for key in chosen.values()}


def _scaled(entries: Entries, found: Entries) -> list[str]:
    """The weights that the file keeps as 8-bit floats or as integers, beside further tensors of their module."""
    owners = {key.rpartition(".")[0] for key in found if key not in entries}
    return [
        key
        for key, x in entries.items()
        if isinstance(stored := found.get(key), Stored) and isinstance(x, nn.Parameter) and x.is_floating_point()
        if stored.dtype != x.dtype and (stored.dtype.itemsize == 1 or not stored.dtype.is_floating_point)
        if key.rpartition(".")[0] in owners
    ]


def _read_into(tensor: Tensor, stored: Stored, device: torch.device | None) -> None:
    """`device` is that of a wrapped model. Until a lazy or meta model is wrapped, its weights stay in the file."""
    if tensor.is_meta:
        empty = lazy.empty_like(tensor) if device is None else torch.empty_like(tensor, device=device)
        lazy.replace_meta(tensor, empty)
    if lazy.is_waiting(tensor):
        lazy.load_later(tensor, stored)
    else:
        stored.read(boxes(lazy.value_of(tensor)))
