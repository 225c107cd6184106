"""The process groups that carry tensors, and how they recover from a step that ended halfway."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autopar import _torch
from autopar.runtime.comm.startup import backend_for, is_nccl, listening_on

_UNUSED_TAG = 0xDEAD


def calm_gloo_threads(neighbours: Sequence[int]) -> None:
    """Keep gloo's socket threads out of the ranks' way on a machine that has no idle core.

    They spin on a lock that the thread they preempt holds, so each message would lose a whole time slice. And one that
    wakes on another rank's core waits behind that rank's work. `neighbours` are the ranks on this host.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(thread := int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
                cores = sorted(os.sched_getaffinity(0))
                if len(neighbours) == len(cores):
                    os.sched_setaffinity(thread, [cores[neighbours.index(dist.get_rank())]])


def _is_nccl(group: torch.distributed.ProcessGroup) -> bool:
    return is_nccl(dist.get_backend(group))


def abort_together(groups: Sequence[dist.ProcessGroup]) -> None:
    """Ends the kernels of these NCCL groups.

    An abort frees memory, and so waits for the other groups' kernels, which only their own aborts end. So each gets
    a thread. That holds for both of torch's NCCL backends, which have no common way to group aborts.
    """
    if groups:
        with ThreadPoolExecutor(len(groups)) as threads:
            for abort in [threads.submit(group.abort) for group in groups]:
                abort.result()


class Groups:
    """The groups that all models on one set of ranks share.

    They are autopar's own, so no collective of the script's can be taken for one of ours, and we may close them.
    """

    def __init__(self, name: str, device: torch.device, interface: str | None) -> None:
        self._name, self._device, self.interface, self.generation = name, device, interface, 0
        self.backend = backend_for(device.type)
        self._groups: dict[tuple[tuple[int, ...], float | None], Any] = {}
        self.neighbours: Sequence[int] = ()  # the ranks on this host, once they are known
        self._joined: set[object] = set()
        # The messages that nobody has waited for yet. gloo would cancel one whose handle an exception has dropped,
        # and a slower rank would wait for it, instead of going on to the same exception.
        self.in_flight: dict[int, list[Any]] = {}

    def get(self, ranks: tuple[int, ...], timeout: float | None) -> Any:
        """Only its members make it. Without `timeout` it has the default group's."""
        if (key := (ranks, timeout)) not in self._groups:
            name = f"{self._name}/data {self.generation}/{self.backend}/{ranks[0]}-{hash((ranks, timeout or 0)):x}"
            with listening_on(self.interface):
                self._groups[key] = _torch.named_group(ranks, name, self.backend, timeout or _torch.default_timeout())
            calm_gloo_threads(self.neighbours)
        return self._groups[key]

    def join(self, group: torch.distributed.ProcessGroup) -> None:
        """Before torch 2.15 a communicator is made at its first use, by all its members. A send has only two."""
        if group not in self._joined and group.size() > 1:
            self._joined.add(group)
            with _torch.real_tensors():
                dist.all_reduce(torch.zeros(1, device=self._device), group=group)

    def disconnect(self) -> None:
        """End every wait on these groups. gloo has no abort, but closes a group on which a receive times out."""
        groups = [*self._groups.values()]
        abort_together([*filter(_is_nccl, groups)])
        for group in itertools.filterfalse(_is_nccl, groups):
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError), _torch.real_tensors():
                    work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    work.wait(_torch.as_duration(0.001))

    def renew(self) -> None:
        """Replace the groups, in which messages of an unfinished step may be left. Call it on every rank."""
        self.disconnect()
        old, self._groups, joined, self._joined = self._groups, {}, self._joined, set()
        self.generation += 1
        self.in_flight.clear()
        for key, group in old.items():
            _torch.forget_aborted(group) if _is_nccl(group) else dist.destroy_process_group(group)
            new = self.get(*key)
            if group in joined:
                self.join(new)
