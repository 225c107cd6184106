"""A thread on each rank that ends the waits which could never end by themselves.

It acts only on proof, never because a rank is slow:

- This rank is blocked in a collective of the script's own, such as a barrier, and a rank that has not joined it waits
  for this one's status. The watchdog sends a status that says so, and the waiting rank raises.
- This rank is blocked in a step that another rank has left with an exception. The watchdog closes the connections.
- This rank has run ahead, and stands still. The watchdog collects the answers, and cancels the run if they differ.

The watchdogs talk through the process group's store, and only while their rank stands still.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import sys
import threading
from types import FrameType

import torch.distributed as dist

from autopar import _torch
from autopar.runtime.comm.control import ControlChannel
from autopar.util.frames import users_line

_TICK_SECONDS = 0.25
_TICKS_BEFORE_CLOSING = 8  # a rank that is only a little behind should get to raise the same exception itself
_WATCHED: dict[str, Watchdog] = {}
script_has_ended = threading.Event()  # for a process that stays alive afterwards


def _running_frame(channel: ControlChannel) -> FrameType | None:
    """Autograd's thread has a frame only while it runs Python.

    In a variable, the dict of frames would form a cycle with this one, and keep the other threads' tensors alive.
    """
    return sys._current_frames().get(channel.backward_thread) or sys._current_frames().get(channel.thread)


class Watchdog(threading.Thread):
    """Watches the thread that last used `channel`."""

    def __init__(self, channel: ControlChannel) -> None:
        super().__init__(name="autopar watchdog", daemon=True)
        self._channel, self._stopped = channel, threading.Event()
        self._key, self._announced = f"{channel.name}/waiting", -1

    @staticmethod
    def watch(channel: ControlChannel) -> None:
        if len(channel.ranks) > 1 and channel.name not in _WATCHED:
            watchdog = _WATCHED[channel.name] = Watchdog(channel)
            watchdog.start()
            atexit.register(watchdog.stop)

    def stop(self) -> None:
        self._stopped.set()
        self.join(1)

    def run(self) -> None:
        channel, last, ticks = self._channel, None, 0
        with contextlib.suppress(RuntimeError, ValueError):  # the store or the process group has gone
            while not self._stopped.wait(_TICK_SECONDS) and dist.group.WORLD is channel.default_group:
                frame = _running_frame(channel)
                place = frame and (channel.rounds, channel.count, id(frame), frame.f_lasti)
                last, ticks = place, ticks + 1 if place == last else 0
                if channel.open and (ticks or not frame):
                    channel.collect_arrived()
                if ticks or not frame:
                    self._look(frame, ticks)
                del frame  # or its tensors would live for another tick

    def _look(self, frame: FrameType | None, ticks: int) -> None:
        channel, rounds = self._channel, self._channel.rounds
        if channel.open:
            joined = _torch.collective_counts()
            if self._announced != rounds and channel.open and channel.rounds == rounds:
                self._announced = rounds
                _torch.default_store().set(self._key, json.dumps([rounds, joined]))
        elif channel.lock.locked():
            return
        elif script_has_ended.is_set():
            self._answer(rounds, "at the end of its script", None)
        elif frame and (blocked := _torch.blocking_collective(frame)):
            name, group = blocked
            self._answer(rounds, f"in torch.distributed.{name}{users_line(frame)}", group)
        # On NCCL an optimizer's step may be queued behind the collectives, and would take what an abort leaves.
        is_stuck = channel.unfinished and ticks >= _TICKS_BEFORE_CLOSING and not channel.lock.locked()
        if is_stuck and channel.data.backend == "gloo" and channel.abort_reason():
            channel.data.disconnect()

    def _answer(self, rounds: int, doing: str, group: str | None) -> None:
        store = _torch.default_store()
        if store.check([self._key]):
            awaited, joined = json.loads(store.get(self._key))
            if awaited == rounds and not (
                group and joined.get(group, sys.maxsize) >= _torch.collective_counts()[group]
            ):
                self._channel.report_absence(rounds, doing)
