"""Notices writes that reach no operator of a parameter's, since they go through another tensor or an array."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError
from autopar.runtime.params.shards import Shards
from autopar.util.checksums import checksums


def _state_of(x: Tensor) -> int:
    """A GPU's values would have to be waited for, so there only the writes count that autograd sees."""
    return checksums([x])[0] if x.is_cpu else _torch.version(x)


def watch_replica(shards: Shards) -> None:
    """The script has got this rank's copy of a whole parameter. A write to it then has to be the same on all ranks."""
    is_replica = shards.name and shards.is_whole and shards.owner.size > 1
    if not is_replica or shards.is_gradient or shards in shards.store.aliases:
        return
    before = _state_of(shards.local)

    def check() -> bool:
        if _state_of(shards.local) != before:
            shards.note_write(checksums([shards.local]))
        return False

    shards.store.aliases[shards] = check


def watch_source(shards: Shards, source: Tensor, take: Callable[[Tensor], object]) -> None:
    """`source` was assigned to a parameter's `.data`, and copied. On one device, its later writes would reach that."""
    source, store, name = source.detach(), shards.store, shards.name
    state, version = _state_of(source), shards.num_writes

    def check() -> bool:
        nonlocal state, version
        if (now := _state_of(source)) != state:
            if shards.num_writes != version:
                raise AutoparError(
                    f"Both {name} and the tensor that was assigned to its .data have been written to since. They "
                    "cannot share memory, since one is sharded. Assign the tensor again after each write to it."
                )
            take(source)
            state, version = now, shards.num_writes
        return _torch.is_shared(source)

    store.aliases[name] = check
