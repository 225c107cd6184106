"""In a capture, every argument is an object of its own, with memory of its own. This checks where that counts."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.capture.aliases import Slot
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.unread import was_read
from autopar.errors import GraphBreak
from autopar.util.strides import Gaps, gaps_of, share_memory


def _has_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_meta and x.numel() > 0


def storages_of(tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for x in filter(_has_memory, (_torch.layers_of(x)[-1] for x in tensors)):
        found.setdefault(_torch.storage_id(x), []).append(x)
    return found


def writes_to_shared_memory(written: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """A graph would give the `others`, and the other written ones, their values from before the write."""
    by_storage = storages_of(others)
    for storage, targets in storages_of(written).items():
        for at, target in enumerate(targets):
            if any(share_memory(target, x) for x in (*targets[:at], *by_storage.get(storage, ()))):
                return True
    return False


@dataclass(frozen=True)
class Apartness:
    """What a graph takes for granted of a call's arguments."""

    compares_tensors: bool  # the model's code has an `is` that could tell an input from a tensor that it holds
    gaps: list[Gaps] | None  # of the inputs, if they have decided whether a tensor is a view or a copy
    written: list[int]  # the placeholders, by position
    read: list[int]  # the others that are used
    writes_inputs: bool
    written_storages: Collection[int]  # of the model's own tensors

    def objection(self, call: Call, reached: set[int], sources: Any) -> GraphBreak | None:
        """`reached` has the ids of what the model's code reaches by itself. `sources()` gives the placeholders'."""
        if call.objects and not reached.isdisjoint(map(id, call.objects)):
            return GraphBreak("It is passed an object that it also reaches by another way.")
        for path, value in call.hidden:
            if id(value) in reached and not isinstance(value, int | float | tuple):
                return was_read(path)
        if self.compares_tensors and not reached.isdisjoint(map(id, call.tensors)):
            return GraphBreak("It is passed a tensor that it also holds, and compares objects by identity.")
        if self.gaps is not None and self.gaps != [*map(gaps_of, call.tensors)]:
            return GraphBreak("Its inputs have other gaps in memory.")
        may_share = self.written_storages and any(x in self.written_storages for x in storages_of(call.tensors))
        return self.shared_write(sources()) if self.writes_inputs or may_share else None

    def shared_write(self, sources: Sequence[Tensor]) -> GraphBreak | None:
        if writes_to_shared_memory([sources[at] for at in self.written], [sources[at] for at in self.read]):
            return GraphBreak("It writes to a tensor that shares its memory with another argument or buffer.")
        return None


class OutputView(NamedTuple):
    """A result that is a view of an input, of a buffer or of another result. A graph may have made it a copy."""

    number: int  # among the tensors that the call returns or keeps
    base: int  # likewise, or with `of_source` among the placeholders
    of_source: bool
    steps: list[tuple[Any, Any, Any, int | None]]  # each operator, with its arguments and which of its results

    def restore(self, tensors: list[Tensor], sources: Sequence[Tensor]) -> None:
        view, copy = (sources if self.of_source else tensors)[self.base], tensors[self.number]
        if type(view) is Tensor and view.device == copy.device:
            with contextlib.suppress(RuntimeError):  # a base that was not dense has become so
                for op, args, kwargs, index in self.steps:
                    view = op(view, *args, **kwargs) if index is None else op(view, *args, **kwargs)[index]
                tensors[self.number] = view


def find_views(slots: Sequence[Slot], sources: dict[Slot, int]) -> list[OutputView]:
    """`slots` are those of the tensors that the call returns or keeps."""
    numbers, views = {slot: number for number, slot in enumerate(slots)}, []
    for number, slot in enumerate(slots):
        steps: list[Any] = []
        found = None
        while slot.base and slot.view:
            steps, slot = [(slot.view.op, slot.view.args, slot.view.kwargs, slot.view.index), *steps], slot.base
            if slot in sources or slot in numbers:
                found = OutputView(number, sources[slot] if slot in sources else numbers[slot], slot in sources, steps)
        views += [found] if found else []
    return views
