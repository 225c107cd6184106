"""The process groups that carry tensors, and how they recover from a step that ended halfway."""

from __future__ import annotations

import contextlib
import datetime
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar import _torch

_UNUSED_TAG = 0xDEAD


def calm_gloo_threads() -> None:
    """Keep gloo's socket threads out of the ranks' way on a machine that has no idle core.

    They spin on a lock that the thread they preempt holds, so each message would lose a whole time slice. And one that
    wakes on another rank's core waits behind that rank's work.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(thread := int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
                cores = sorted(os.sched_getaffinity(0))
                if os.environ.get("LOCAL_WORLD_SIZE", str(dist.get_world_size())) == str(len(cores)):
                    os.sched_setaffinity(thread, [cores[dist.get_rank() % len(cores)]])


def gloo_group(ranks: tuple[int, ...], name: str, timeout: float | None) -> Any:
    """A new group, which only its members make. Without `timeout` it has the default group's."""
    limit = datetime.timedelta(seconds=timeout) if timeout else _torch.default_timeout()
    group = _torch.named_gloo_group(ranks, f"{name}/{ranks[0]}-{hash((ranks, timeout or 0)):x}", limit)
    calm_gloo_threads()
    return group


class DataGroups:
    """The gloo groups that all models on one set of ranks share. They are autopar's own, so it may close them."""

    def __init__(self, name: str) -> None:
        self._name, self.generation = name, 0
        self._groups: dict[tuple[tuple[int, ...], float | None], Any] = {}
        # The messages that nobody has waited for yet. gloo would cancel one whose handle an exception has dropped,
        # and a slower rank would wait for it, instead of going on to the same exception.
        self.in_flight: dict[int, list[Any]] = {}

    def get(self, ranks: tuple[int, ...], timeout: float | None) -> Any:
        if (ranks, timeout) not in self._groups:
            self._groups[ranks, timeout] = gloo_group(ranks, f"{self._name}/data/{self.generation}", timeout)
        return self._groups[ranks, timeout]

    def disconnect(self) -> None:
        """Make every wait on these groups raise. gloo has no abort, but closes a group on which a receive times out."""
        for group in [*self._groups.values()]:
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    work.wait(datetime.timedelta(milliseconds=1))

    def renew(self) -> None:
        """Replace the groups, in which messages of an unfinished step may be left. Call it on every rank."""
        with _torch.real_tensors():
            self.disconnect()
        old, self._groups = self._groups, {}
        self.generation += 1
        self.in_flight.clear()
        for key, group in old.items():
            dist.destroy_process_group(group)
            self.get(*key)
