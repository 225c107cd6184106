"""The first collective of a run ahead. It has one size whatever the run, so it is safe among ranks that differ.

It carries a checksum of the inputs that are on the device, which the host could read only by waiting for the queue.
gloo ends the process if two messages differ in size, so there it also keeps the next collective back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group, Pending
from autopar.runtime.comm.copies import mark_queue, start_download
from autopar.util.checksums import joint_checksum


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """A checksum is made, queued and read in different places, each under the script's own modes."""
    with _torch.outside_any_transform(), _torch.real_tensors(), torch.inference_mode(False):
        yield


class InputChecksum:
    """`explain` raises the error for inputs that differ, on every rank."""

    def __init__(self, group: Group, digest: int, inputs: Sequence[Tensor], explain: Callable[[], None] | None) -> None:
        self._device, self._size, self.explain = group.network.device, group.size, explain
        with _plainly():
            # `queue` may run on another stream than this one, so both buffers are kept for as long as this object.
            self._own = joint_checksum(inputs, torch.full((1,), digest, dtype=torch.int64, device=self._device))
            self._pending: Pending | None = group.all_gather(self._own, [1] * group.size)

    def queue(self) -> None:
        """Put the wait for the other ranks, and the copy of their answers, into the device's queue."""
        if pending := self._pending:
            self._pending = None
            with _plainly():
                self._gathered = pending.wait()
                self._answers, self._copied = start_download(self._gathered), mark_queue(self._device)

    @functools.cached_property
    def matches(self) -> bool:
        """The host waits until the device has come as far as `queue`, and not for the work behind that."""
        self.queue()
        self._copied.synchronize()
        with _plainly():
            return len({*self._answers.tolist()}) == 1
