"""Makes symbols answer the model's code as the numbers that they stand for."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from autopar import _torch
from autopar.capture.python_state.bytecode import is_for_a_message
from autopar.capture.python_state.callers import model_frame

_REAL: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Numbers:
    """`isinstance` finds the real class. A symbol's text has its present value, so the graph holds only for that.

    The message of a check or of a log line is seldom shown, so it fixes its symbols only if it is.
    """

    def __init__(self) -> None:
        self._in_messages: list[Any] = []

    def fix_messages(self) -> None:
        while self._in_messages:
            _REAL[type(symbol := self._in_messages.pop())](symbol)

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for cls in _REAL:
                stack.enter_context(mock.patch.object(cls, "__getattribute__", _with_real_class))
                stack.enter_context(mock.patch.object(cls, "__repr__", self._as_text(cls.__repr__, repr)))
                stack.enter_context(mock.patch.object(cls, "__format__", self._as_text(cls.__format__, format)))
            yield

    def _as_text(self, own: Callable[..., str], real: Callable[..., str]) -> Callable[..., str]:
        def method(symbol: Any, *format_spec: str) -> str:
            if (frame := model_frame(sys._getframe(1))) is None:
                return own(symbol, *format_spec)
            if is_for_a_message(frame.f_code, frame.f_lasti):
                self._in_messages.append(symbol)
                return real(_REAL[type(symbol)](_torch.present_value(symbol)), *format_spec)
            return real(_REAL[type(symbol)](symbol), *format_spec)

        return method


def _with_real_class(symbol: object, name: str) -> object:
    if name == "__class__" and model_frame(sys._getframe(1)):
        return _REAL[type(symbol)]
    return object.__getattribute__(symbol, name)
