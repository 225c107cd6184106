"""Writes checkpoints in a thread, one after another, while training goes on."""

from __future__ import annotations

import atexit
import functools
import pickle
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from autopar.errors import CheckpointError
from autopar.runtime.comm.control import ControlChannel
from autopar.runtime.comm.world import Peers, World
from autopar.runtime.params.tensor import ParallelTensor, laid_out_like
from autopar.state.folder import write_folder

T = TypeVar("T")
_TIMEOUT_SECONDS = 3600  # for the slowest rank's disk


class _Writers(Peers):
    """The ranks' writing threads. They have a wire of their own, since the model's is in use."""

    def __init__(self, control: ControlChannel) -> None:
        self.ranks = control.ranks
        self.size = len(self.ranks)
        self.index = self.ranks.index(dist.get_rank())
        self.is_first = self.index == 0
        self._wire = control.connect("writers")

    def gather_objects(self, value: T) -> list[T]:
        self._wire.post(pickle.dumps(value))
        try:
            return [*map(pickle.loads, self._wire.collect(_TIMEOUT_SECONDS))]
        except OSError as error:
            raise CheckpointError(
                f"Another rank has died or stalled during a save in the background. {error}"
            ) from error


class _Save(Future[None]):
    """It notes whether the script has asked how it went."""

    was_asked = False

    def result(self, timeout: float | None = None) -> None:
        try:
            return super().result(timeout)
        finally:
            self.was_asked = self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.was_asked = super().exception(timeout), True
        return error


_writers = functools.cache(_Writers)
_unfinished: list[_Save] = []


@functools.cache
def _thread() -> ThreadPoolExecutor:
    """Python waits for it before it exits. An error that nobody has seen is printed then."""
    atexit.register(finish_saves)
    return ThreadPoolExecutor(1, "autopar save")


def _copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ParallelTensor):
        return tensor.to("cpu", copy=True)
    tensor.value.reduce()
    return laid_out_like(tensor, tensor.value.local.to("cpu", copy=True))


def start_save(path: Path, tensors: Mapping[str, Tensor], encoded: bytes, peers: Peers) -> Future[None]:
    copies, future = {key: _copy(x) for key, x in tensors.items()}, _Save()
    writers = _writers(peers.control) if isinstance(peers, World) and peers.size > 1 else Peers()

    def write() -> None:
        try:
            write_folder(path, copies, encoded, writers)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    future.set_running_or_notify_cancel()  # so that no rank can cancel it alone
    _unfinished.append(future)
    _thread().submit(write)
    return future


def finish_saves() -> None:
    """Wait for the save that is under way. Raises its error, unless the script has seen that."""
    while _unfinished:
        if not (future := _unfinished.pop(0)).was_asked:
            future.result()
