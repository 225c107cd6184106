"""A thread on each rank that ends the waits which could never end by themselves.

It acts only on proof, never because a rank is slow:

- This rank is blocked in a collective of the script's own, such as a barrier, and a rank that has not joined it waits
  for this one's status. The watchdog sends a status that says so, and the waiting rank raises.
- This rank is blocked in a step that another rank has left with an exception. The watchdog closes the connections.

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
from autopar.runtime.comm.control import ControlChannel, Report, Role
from autopar.util.frames import users_line

_TICK_SECONDS = 0.25
_TICKS_BEFORE_CLOSING = 8  # a rank that is only a little behind should get to raise the same exception itself
_WATCHED: dict[str, Watchdog] = {}
script_has_ended = threading.Event()  # for a process that stays alive afterwards


class Watchdog(threading.Thread):
    """Watches the thread that last used `channel`."""

    def __init__(self, channel: ControlChannel) -> None:
        super().__init__(name="autopar watchdog", daemon=True)
        self._channel, self._stopped = channel, threading.Event()
        self._key, self._announced = f"{channel.name}/waiting", -1

    @staticmethod
    def watch(channel: ControlChannel) -> None:
        if channel.on_gloo and len(channel.ranks) > 1 and channel.name not in _WATCHED:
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
                frame = sys._current_frames().get(channel.thread)
                place = frame and (channel.count, id(frame), frame.f_lasti)
                last, ticks = place, ticks + 1 if place == last else 0
                if frame and ticks:
                    self._look(frame, ticks)
                del frame  # or its tensors would live for another tick

    def _look(self, frame: FrameType, ticks: int) -> None:
        channel, count = self._channel, self._channel.count
        if channel.lock.locked():
            joined = _torch.collective_counts()
            if self._announced != count and channel.lock.locked() and channel.count == count:
                self._announced = count
                _torch.default_store().set(self._key, json.dumps([count, joined]))
        elif script_has_ended.is_set():
            self._answer(count, "at the end of its script", None)
        elif blocked := _torch.blocking_collective(frame):
            name, group = blocked
            self._answer(count, f"in torch.distributed.{name}{users_line(frame)}", group)
        elif channel.unfinished and ticks >= _TICKS_BEFORE_CLOSING and channel.abort_reason():
            channel.data.disconnect()

    def _answer(self, count: int, doing: str, group: str | None) -> None:
        channel, store = self._channel, _torch.default_store()
        if not store.check([self._key]):
            return
        awaited, joined = json.loads(store.get(self._key))
        if awaited != count or (group and joined.get(group, sys.maxsize) >= _torch.collective_counts()[group]):
            return
        with channel.lock:
            if channel.count == count:
                channel.round("away", Role.AWAY, report=Report(doing))
