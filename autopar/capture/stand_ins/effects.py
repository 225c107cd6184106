"""What the model prints or logs. A capture holds it back, and every call of the graph then does it."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple, TextIO
from unittest import mock

from autopar.capture.python_state.callers import Treatment, model_frame, treatment_of
from autopar.capture.stand_ins.escapes import of_one_call
from autopar.util.frames import is_library
from autopar.util.scopes import temporarily

_OF_THE_MOMENT = {"created", "msecs", "relativeCreated", "thread", "threadName", "process", "processName", "taskName"}


class Effect(NamedTuple):
    """Equal ones have the same `text`."""

    text: str
    perform: Callable[[], object]
    in_library: bool


class Effects:
    """Of one capture. `add` gets each effect, and `guard` each condition under which there are just these."""

    def __init__(
        self,
        add: Callable[[Effect], None],
        guard: Callable[[Callable[[], bool]], None],
        refuse: Callable[[str], object],
        caches: Collection[Any],
    ) -> None:
        """`caches` comes to hold the functions of `functools.cache` that the model calls."""
        self._caches = caches
        self._add = add
        self._guard = guard
        self._refuse = refuse
        self._thread: int | None = threading.get_ident()
        self._levels: set[tuple[logging.Logger, int]] = set()

    def _caller(self) -> FrameType | None:
        return model_frame(sys._getframe(2)) if threading.get_ident() == self._thread else None

    def _is_cached(self, caller: FrameType) -> bool:
        """Such a function does not run again, not even in Python. So what it does is not held back."""
        codes = {getattr(function.__wrapped__, "__code__", None) for function in self._caches}
        return any(frame.f_code in codes for frame, _ in traceback.walk_stack(caller))

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[None]:
        handle, is_enabled_for = logging.Logger.handle, logging.Logger.isEnabledFor

        def hold_record(logger: logging.Logger, record: logging.LogRecord) -> None:
            if (caller := self._caller()) is None or self._is_cached(caller):
                return handle(logger, record)
            fields = {name: value for name, value in vars(record).items() if name not in _OF_THE_MOMENT}
            if held := of_one_call(tuple(fields.values()), ()) or (record.exc_info and "an exception"):
                # As text, by way of the caller's own frame, in which stand-ins know that the model asks.
                message = eval("record.getMessage()", caller.f_globals, {"record": record})
                fields |= {"msg": message, "args": None}
                if of_one_call(tuple(fields.values()), ()):
                    self._refuse(f"It logs {held} (at {record.pathname}:{record.lineno}).")
            perform = lambda: logger.handle(logging.makeLogRecord(fields))  # noqa: E731
            self._add(Effect(f"{logger.name} {fields['msg']} {fields['args']}", perform, _is_in_library(caller)))

        def guard_level(logger: logging.Logger, level: int) -> bool:
            answer = is_enabled_for(logger, level)
            if self._caller() and (logger, level) not in self._levels:
                self._levels.add((logger, level))
                self._guard(lambda: logger.isEnabledFor(level) == answer)
            return answer

        try:
            with (
                mock.patch.multiple(logging.Logger, handle=hold_record, isEnabledFor=guard_level),
                temporarily(sys, "stdout", sys.stdout and _Stream("stdout", self)),
                temporarily(sys, "stderr", sys.stderr and _Stream("stderr", self)),
            ):
                yield
        finally:
            self._thread = None  # a module that was imported meanwhile may have kept a stream

    def hold_write(self, stream: str, method: str, *text: str) -> bool:
        """Unless it is for a warning, a log's handler or a debugger, or comes from torch."""
        frame = sys._getframe(2)
        is_setup = treatment_of(frame.f_code.co_filename) is Treatment.SKIP_WITH_CALLEES
        if is_setup or threading.get_ident() != self._thread or (caller := model_frame(frame)) is None:
            return False
        if self._is_cached(caller):
            return False
        perform = functools.partial(_call_on_stream, stream, method, *text)
        self._add(Effect(f"{stream} {method} {text}", perform, _is_in_library(caller)))
        return True


def _is_in_library(frame: FrameType) -> bool:
    return is_library(frame.f_code.co_filename)


def _call_on_stream(stream: str, method: str, *text: str) -> None:
    getattr(getattr(sys, stream), method)(*text)


class _Stream:
    """Stands in for `sys.stdout` or `sys.stderr`."""

    def __init__(self, name: str, effects: Effects) -> None:
        self._name = name
        self._real: TextIO = getattr(sys, name)
        self._effects = effects

    def write(self, text: str) -> int:
        return len(text) if self._effects.hold_write(self._name, "write", text) else self._real.write(text)

    def flush(self) -> None:
        if not self._effects.hold_write(self._name, "flush"):
            self._real.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
