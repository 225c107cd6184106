"""The operators that a constructor ran, kept so that any one tensor can be computed later, by itself.

A recorded random operator, or draw, does not run. It advances its generator by one number, and that state is its mark.
A draw that starts at a mark will start where the real one ends; any other state, such as a new seed, is used as it is.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.state.parts import Stored
from autopar.util import heap

_MARKS: weakref.WeakValueDictionary[bytes, TapeEntry] = weakref.WeakValueDictionary()
# The latest draw on each generator. A draw that no tensor keeps still counts for those that follow.
_LATEST: dict[torch.Generator, TapeEntry] = {}


class Cell:
    """One storage: the last entry that wrote to it, or its data once it is materialized."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        self.key, self.num_bytes, self.device = object(), num_bytes, device
        self.writer: TapeEntry | None = None
        self.real: torch.UntypedStorage | None = None


class Ref(NamedTuple):
    """A view of a cell. It names the cell by its key, so that entries and cells form no cycle."""

    key: object
    num_bytes: int
    device: torch.device
    dtype: torch.dtype
    geometry: tuple[int, torch.Size, tuple[int, ...]]

    @staticmethod
    def to(cell: Cell, like: Tensor) -> Ref:
        return Ref(cell.key, cell.num_bytes, cell.device, like.dtype, _geometry(like))

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)


@dataclass(eq=False, repr=False)
class TapeEntry:
    """One recorded operator. `parents` wrote what it reads; `before` and `after` are RNG states, if it is random."""

    run: Callable[..., Any]  # takes the operands and returns the results
    operands: list[Ref]
    results: list[Ref | None]
    parents: list[TapeEntry | None]
    stored: Stored | None = None  # set if it only reads a file
    time: int = field(default_factory=itertools.count().__next__)
    generator: torch.Generator | None = None
    before: TapeEntry | Tensor | None = None
    after: Tensor | None = None

    def draws_from(self, generator: torch.Generator) -> None:
        with _torch.real_tensors():
            state = generator.get_state()
            self.generator, self.before = generator, _MARKS.get(state.numpy().tobytes(), state)
            torch.rand((), generator=generator, device=generator.device)
            _MARKS[generator.get_state().numpy().tobytes()] = _LATEST[generator] = self


def _state_after(last: TapeEntry | Tensor | None) -> Tensor:
    """The generator's real state after a draw, which may have to run first. A state is returned as it is."""
    pending, earlier = [], last
    while isinstance(earlier, TapeEntry) and earlier.after is None:
        pending.append(earlier)
        earlier = earlier.before
    for draw in reversed(pending):
        _replay(draw, None)
        heap.release(sum(ref.num_bytes for ref in (*draw.operands, *draw.results) if ref))
    state = last.after if isinstance(last, TapeEntry) else last
    assert state is not None
    return state


def _replay(last: TapeEntry | None, wanted: object) -> torch.UntypedStorage | None:
    """Run `last` and all that it reads, in order, and free each storage after its last use."""
    needed, stack = set(), [last] if last else []
    while stack:
        if (entry := stack.pop()) not in needed:
            needed.add(entry)
            stack += filter(None, entry.parents)
    entries = sorted(needed, key=lambda entry: entry.time)
    last_use = {ref.key: entry for entry in entries for ref in (*entry.operands, *entry.results) if ref}
    storages: dict[object, torch.UntypedStorage] = {}
    for entry in entries:
        _execute(entry, storages)
        for ref in (*entry.operands, *entry.results):
            if ref and ref.key is not wanted and last_use[ref.key] is entry:
                storages.pop(ref.key, None)
    return storages.get(wanted)


def _execute(entry: TapeEntry, storages: dict[object, torch.UntypedStorage]) -> None:
    start = _state_after(entry.before) if entry.generator else None  # first, since it may allocate a tensor itself
    for ref in entry.operands:
        if ref.key not in storages:
            storages[ref.key] = torch.UntypedStorage(ref.num_bytes, device=ref.device)
    operands = [ref.on(storages[ref.key]) for ref in entry.operands]
    if entry.generator and start is not None:
        outer = entry.generator.get_state()
        try:
            entry.generator.set_state(start)
            results = entry.run(*operands)
            entry.after = entry.generator.get_state()
        finally:
            entry.generator.set_state(outer)
    else:
        results = entry.run(*operands)
    for made, result in zip(entry.results, results, strict=False):
        if made and (made.num_bytes, made.geometry) == (result.untyped_storage().nbytes(), _geometry(result)):
            storages[made.key] = result.untyped_storage()
        elif made:  # a real kernel may choose other strides than the meta kernel
            storages[made.key] = torch.UntypedStorage(made.num_bytes, device=made.device)
            made.on(storages[made.key]).copy_(result)


def _geometry(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def compute(cell: Cell) -> torch.UntypedStorage:
    """The cell's data. It is the caller's own, unless the cell is materialized."""
    if cell.real is not None:
        return cell.real
    with _torch.real_tensors(), torch.no_grad(), torch.autocast(cell.device.type, enabled=False):
        storage = _replay(cell.writer, cell.key)
        return torch.UntypedStorage(cell.num_bytes, device=cell.device) if storage is None else storage


def settle_generators(draw: bool = True) -> None:
    """With `draw`, move each generator whose state is a mark to where the real draws would have left it."""
    with _torch.real_tensors(), torch.no_grad():
        for generator in list(_LATEST):
            if draw and (entry := _MARKS.get(generator.get_state().numpy().tobytes())):
                generator.set_state(_state_after(entry))
            del _LATEST[generator]
