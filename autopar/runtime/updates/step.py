"""Records an optimizer's step, from its start to its end, but for the model's own calls within it."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autopar import _torch
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.updates.recorder import History, StepRecorder
from autopar.runtime.updates.shapes import STEP_CODES
from autopar.util.scopes import temporarily

aten = torch.ops.aten
_FACTORIES = {aten.zeros, aten.ones, aten.full, aten.eye}
_HISTORIES: weakref.WeakKeyDictionary[Optimizer, History] = weakref.WeakKeyDictionary()


class _Open(threading.local):
    mode: _Recording | None = None


OPEN = _Open()


class _Recording(_torch.TorchDispatchMode):
    """It sees new matrices being made. And a mode of the script's, such as a FLOP counter, sees only real work."""

    supports_higher_order_operators = True

    def __init__(self, recorder: StepRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if ParallelTensor in types and len(set(types)) == 1:
            return ParallelTensor.__torch_dispatch__(op, types, args, kwargs)
        if getattr(op, "overloadpacket", None) in _FACTORIES and self._makes_matrix(op, args, kwargs):
            return ParallelTensor.of(self.recorder.make(op, args, kwargs | {"device": _asked_device(kwargs)}))
        return _torch.run_below_mode(op, types, args, kwargs)

    def _makes_matrix(self, op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        recorder = self.recorder
        is_ours = recorder.is_busy or recorder.store.world.control.unfinished or _torch.backward_pass() >= 0
        if is_ours or recorder.history.steps_alone or _torch.written_positions(op) or kwargs.get("pin_memory"):
            return False
        is_dense = kwargs.get("layout") in (None, torch.strided) and _asked_device(kwargs).type != "meta"
        return is_dense and (op.overloadpacket is aten.eye or len(args[0]) >= 2)

    @_torch.outside_compile
    def open(self) -> None:
        self.recorder.store.recorder, OPEN.mode = self.recorder, self
        self.__enter__()

    @_torch.outside_compile
    def close(self) -> None:
        self.__exit__(None, None, None)
        try:
            self.recorder.flush()
        finally:
            self.recorder.store.recorder = OPEN.mode = None


def _asked_device(kwargs: dict[str, Any]) -> torch.device:
    return kwargs.get("device") or torch.device("cpu")


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For a closure, or a call of a model, within a step."""
    if (mode := OPEN.mode) is None:
        yield
    elif _torch.active_modes()[-1:] == [mode]:
        try:
            mode.close()
            yield
        finally:
            mode.open()
    else:  # the step has entered a mode of its own since
        mode.recorder.flush()
        with temporarily(mode.recorder, "is_busy", True), temporarily(OPEN, "mode", None):
            yield


@_torch.outside_compile
def _recording_for(optimizer: Optimizer) -> _Recording | None:
    parameters = (p for group in optimizer.param_groups for p in group["params"] if isinstance(p, ParallelTensor))
    store = next((p.value.base.store for p in parameters), None)
    if store is None or OPEN.mode or store.world.size == 1 or not store.world.can_send:
        return None
    return _Recording(StepRecorder(store, _HISTORIES.setdefault(optimizer, History())))


def _recorded(step: Callable[..., object]) -> Callable[..., object]:
    def recorded_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        if (recording := _recording_for(optimizer)) is None:
            return step(optimizer, *args, **kwargs)
        args = tuple(map(_outside_step, args))
        kwargs = {name: _outside_step(x) for name, x in kwargs.items()}
        recording.open()
        try:
            return step(optimizer, *args, **kwargs)
        finally:
            recording.close()

    STEP_CODES.add(recorded_step.__code__)
    return functools.wraps(step)(recorded_step)


def _outside_step(argument: Any) -> object:
    is_closure = callable(argument) and not isinstance(argument, torch.nn.Module)
    return paused()(argument) if is_closure else argument


def share_steps(optimizer: Optimizer) -> None:
    """From a hook before its step, and for that step too."""
    if not _torch.steps_by_element(optimizer):
        _torch.wrap_steps(optimizer, _recorded)
