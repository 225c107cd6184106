"""Lets go of tensors that autograd has saved, and makes them again when the backward pass comes near.

A segment is what is made again in one go: a gather, a run of operators, or a copy from the host. What its operators and
its readers save goes into boxes, which `drop` empties. Hooks refill them ahead of their first use. Unlike a refill on
demand, a hook runs on every rank, also on one whose share is empty and which saved nothing, so all ranks meet the same
collectives.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from autopar import _torch
from autopar.errors import AutoparError
from autopar.runtime.comm.copies import Copier
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.step import Step

Replay = Callable[[], Sequence[Tensor]]  # finishes a replay that has been started, and returns the segment's values


@dataclass(eq=False)
class Segment:
    """What is made again in one go. `replay` starts that, from the step and the segment's inputs.

    Without a `replay`, its values are copied to the host and back.
    """

    label: str
    replay: Callable[[Step, list[Tensor]], Replay] | None
    needs: list[Segment] = field(default_factory=list)  # those that make its inputs
    prefetch: Segment | None = None  # the gather that backward needs after this one


class SavedBox:
    """One saved tensor. It lives as long as autograd needs that tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._version = _torch.version(tensor)

    def fill(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, _torch.version(tensor)

    def open(self) -> Tensor:
        assert self.tensor is not None
        if _torch.version(self.tensor) != self._version:
            raise AutoparError(
                f"A tensor of shape {tuple(self.tensor.shape)} was changed in place between forward and backward, "
                "which needs its old value. Change a clone of the model's input or output."
            )
        return self.tensor


class Tape:
    """One call's state of one segment."""

    def __init__(self) -> None:
        self.own: list[weakref.ref[SavedBox]] = []  # saved by the segment's operators, in order
        self.read: list[weakref.ref[SavedBox]] = []  # saved by its readers
        self.views: list[tuple[weakref.ref[SavedBox], int, Any]] = []  # those of `read` that are views of its values
        self.inputs: list[tuple[SavedBox, bool]] | None = None  # set from `drop` until the replay begins
        self.parameters: dict[int, Tensor] = {}  # those of the inputs, by position. Their boxes only watch for writes.
        self.pending: Replay | None = None


class Tapes:
    """Hooks hold this and it holds no autograd graph, so both end with the call's outputs."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._tapes: dict[Segment, Tape] = {}

    def _tape(self, segment: Segment) -> Tape:
        return self._tapes.get(segment) or self._tapes.setdefault(segment, Tape())

    def saving(self, member_of: Segment | None, reads: Sequence[Segment], call: Callable[[], object]) -> object:
        """Run an operator that belongs to a segment, or that saves values of the segments in `reads`."""
        if _torch.is_transforming():  # `torch.func` allows no hooks on saved tensors, so all of them are kept
            return call()
        lists = [self._tape(member_of).own] if member_of else [self._tape(segment).read for segment in reads]

        def pack(tensor: Tensor) -> SavedBox:
            box = SavedBox(tensor)
            for boxes in lists:
                boxes.append(weakref.ref(box))
            return box

        with saved_tensors_hooks(pack, SavedBox.open):
            result = call()
        prepare = functools.partial(self._prepare, [member_of] if member_of else reads)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if tensor.requires_grad:
                tensor.register_hook(prepare)
        return result

    def drop(self, segment: Segment, inputs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        if _torch.is_transforming():
            return
        tape = self._tape(segment)
        if segment.replay is None:
            values = self._saved_storages(tape, values)
            inputs = self._copier.put_aside(values)
        tape.inputs = [(SavedBox(_torch.local_tensor(x)), x.requires_grad) for x in inputs]
        tape.parameters = {at: x for at, x in enumerate(inputs) if isinstance(x, ParallelTensor)}
        for earlier in segment.needs:
            self._tape(earlier).read += [weakref.ref(box) for box, _ in tape.inputs]
        numbers = {
            (_torch.storage_id(x), x.dtype): number for number, x in enumerate(values) if x.layout is torch.strided
        }
        for ref in tape.read:
            x = box.tensor if (box := ref()) else None
            if box and x is not None and x.layout is torch.strided and (_torch.storage_id(x), x.dtype) in numbers:
                number = numbers[_torch.storage_id(x), x.dtype]
                tape.views.append((ref, number, (x.shape, x.stride(), x.storage_offset())))
                box.tensor = None
        for ref in tape.own:
            if box := ref():
                box.tensor = None

    @functools.cached_property
    def _copier(self) -> Copier:
        return Copier(self._step.network.device if not _torch.is_faking() else torch.device("cpu"))

    @staticmethod
    def _saved_storages(tape: Tape, values: Sequence[Tensor]) -> list[Tensor]:
        """All of the memory of each value that something has saved, as a flat tensor."""
        boxed = (box.tensor for ref in tape.read if (box := ref()))
        saved = {_torch.storage_id(x) for x in boxed if x is not None and x.layout is torch.strided}
        distinct = {_torch.storage_id(x): x.detach() for x in values if x.layout is torch.strided}
        chosen = (x for storage, x in distinct.items() if storage in saved)
        return [x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0) for x in chosen]

    def _prepare(self, segments: Sequence[Segment], grad: object = None) -> None:
        for segment in segments:
            if (tape := self._tapes[segment]).inputs is not None:
                self._begin(segment)
            if tape.pending is not None:
                self._finish(segment)
                # A source of weights looks ahead by itself.
                if segment.prefetch and not (segment.replay and self._step.weights) and self._begin(segment.prefetch):
                    # The backward pass may never reach its readers.
                    _torch.after_backward(lambda ahead=segment.prefetch: self._finish(ahead))  # type: ignore[misc]

    def _begin(self, segment: Segment) -> bool:
        tape = self._tapes[segment]
        if tape.inputs is None:
            return False
        self._prepare(segment.needs)
        if tape.inputs is None:  # it was the prefetch of one that it needs
            return False
        inputs, tape.inputs = [box.open().detach().requires_grad_(flag) for box, flag in tape.inputs], None
        if segment.replay is None:
            tape.pending = self._copier.bring_back(inputs, self._step.network.device)
        else:
            tape.pending = segment.replay(self._step, [tape.parameters.get(at, x) for at, x in enumerate(inputs)])
        return True

    def _finish(self, segment: Segment) -> None:
        tape = self._tapes[segment]
        pending, tape.pending, own = tape.pending, None, iter(tape.own)
        if pending is None:
            return

        def refill(tensor: Tensor) -> None:
            if box := next(own)():
                box.fill(tensor.detach())

        with saved_tensors_hooks(refill, lambda _: torch.empty(0)):
            values = pending()
        for ref, number, geometry in tape.views:
            if box := ref():
                box.fill(values[number].detach().as_strided(*geometry))


def rerun(graph: Callable[..., Sequence[Tensor]]) -> Callable[[Step, list[Tensor]], Replay]:
    def run(step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
        with torch.enable_grad(), torch.autocast(step.network.device.type, enabled=False):
            return graph(step, *inputs)

    return lambda step, inputs: functools.partial(run, step, inputs)
