"""Holds a signal back until the next training step begins, and then runs the script's handler on all ranks.

Python would run it between any two bytecodes: within a collective on one rank, and halfway through the optimizer's step
on another. No checkpoint could be made there. A rank that holds a signal says so in each of its status messages.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from autopar.util.frames import AUTOPAR, TORCH

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_LEAST_PATIENCE = 5.0  # seconds with no call of a model, after which training is taken to have ended
_ECHO_SECONDS = 1.0  # within which a signal is the same one again, as from the terminal and from the launcher
_LATE_SECONDS = 30.0  # within which it is the one that another rank had got first
_BUSY = (
    *(AUTOPAR + name for name in ("engine", "runtime", "state")),
    *(TORCH + name for name in ("optim", "autograd")),
)

Handler = Callable[[int, FrameType | None], object]


class _Deferring:
    """Takes the place of one of the script's handlers."""

    def __init__(self, own: Handler) -> None:
        self.own = own
        self._process = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_ours = os.getpid() == self._process and signal.getsignal(number) is self  # not a fork, or a later handler's
        if not (is_ours and SIGNALS.holds_back(number, frame)):
            self.own(number, frame)


class Signals:
    """Of this process."""

    def __init__(self) -> None:
        self.held = 0  # the signal that waits
        self.handled_alone = 0  # one whose handler has run here, which the other ranks may not know
        self._held_since = 0.0
        self._is_overdue = False  # the next one comes from `_remind`
        self._expected: dict[int, float] = {}  # those that have been handled before they came, and until when
        self._latest_call = -float("inf")
        self._patience = _LEAST_PATIENCE
        self._has_stepped = False
        self._is_within_step = False

    @property
    def news(self) -> int:
        """What the other ranks are told."""
        return self.held or self.handled_alone

    @property
    def is_between_steps(self) -> bool:
        """Without torch's optimizers, steps cannot be told from calls."""
        return not (self._is_within_step and self._has_stepped)

    def note_call(self, trains: bool) -> None:
        now = time.monotonic()
        if now - self._latest_call < float("inf"):
            self._patience = max(_LEAST_PATIENCE, 2 * (now - self._latest_call), 0.9 * self._patience)
        self._latest_call = now
        self._is_within_step |= trains
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)) and not isinstance(handler, _Deferring):
                    signal.signal(number, _Deferring(handler))

    def note_step(self, *_: object) -> None:
        """An optimizer's."""
        self._has_stepped = True
        self._is_within_step = False

    def holds_back(self, number: int, frame: FrameType | None) -> bool:
        now = time.monotonic()
        is_reminder, self._is_overdue = self._is_overdue, False
        if (is_reminder and not self.held) or now < self._expected.pop(number, 0):
            return True
        is_repeat = bool(self.held) and not is_reminder
        if is_repeat and now < self._held_since + _ECHO_SECONDS:
            return True
        is_busy = any(each.f_code.co_filename.startswith(_BUSY) for each, _ in traceback.walk_stack(frame))
        if is_repeat or not (is_busy or now < self._latest_call + self._patience):
            self.held, self.handled_alone = 0, number
            return False
        if not self.held:
            self.held, self._held_since = number, now
            threading.Thread(target=self._remind, args=[now], name="autopar signal", daemon=True).start()
        return True

    def _remind(self, held_since: float) -> None:
        """In case no further step begins."""
        while self.held and self._held_since == held_since:
            if time.monotonic() > self._latest_call + self._patience and (number := self.held):
                self._is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            time.sleep(0.25)

    def deliver(self, number: int) -> None:
        """Every rank calls it at the same point, also one that has not got the signal yet."""
        is_new, is_early = self.handled_alone != number, self.held != number
        self.held, self.handled_alone = self.held * is_early, 0
        if is_new and isinstance(handler := signal.getsignal(number), _Deferring):
            if is_early:
                self._expected[number] = time.monotonic() + _LATE_SECONDS
            handler.own(number, sys._getframe())


SIGNALS = Signals()
