"""Copies between the host and the device that keep neither waiting. On a CPU, torch's streams and events do nothing."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch


def mark_queue(device: torch.device) -> torch.Event:
    """An event behind all the work in the device's current stream."""
    api = torch.get_device_module(device)
    (event := api.Event()).record(api.current_stream(device))  # a new thread's current GPU is the first
    return event


def upload(x: Tensor, device: torch.device) -> Tensor:
    """By way of a pinned copy, so the host does not wait for the queue, and may write to `x` right away."""
    is_plain = type(x) is Tensor and x.layout is torch.strided and not (_torch.is_transforming() or _torch.is_faking())
    if not (x.is_cpu and device.type == "cuda" and is_plain):
        return x.to(device)
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)


def start_download(x: Tensor) -> Tensor:
    """A copy on the host, which is filled once the current stream gets there."""
    if x.is_sparse:
        return x.to("cpu", copy=True)
    pinned = x.is_cuda and type(x) is Tensor
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=pinned).copy_(x, non_blocking=True)


@functools.cache
def _stream_aside(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def beside_the_queue(sources: Iterable[Tensor]) -> contextlib.AbstractContextManager[object]:
    """For a little work whose result the host reads. If its `sources` are on the host, it overtakes queued steps."""
    if torch.cuda.is_initialized() and all(x.is_cpu for x in sources):
        return torch.cuda.stream(_stream_aside(torch.cuda.current_device()))
    return contextlib.nullcontext()


class Copier:
    """Moves offloaded weights, gradients and activations between host and device, on a stream for each direction.

    Such a stream first waits for the compute stream. So it runs only as far ahead as the graph has placed the copy, and
    never writes to memory that earlier work still reads.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._streams: dict[str, Any] = collections.defaultdict(self._api.Stream)
        self._latest: dict[str, Any] = {}  # for each direction, an event behind its copies
        self._leaving: Sequence[Tensor] = ()  # the gradients that are being copied

    @contextlib.contextmanager
    def _on_stream(self, direction: str) -> Iterator[None]:
        (stream := self._streams[direction]).wait_stream(self._api.current_stream())
        with self._api.stream(stream):
            yield
            self._latest[direction] = mark_queue(self._device)

    def uploading(self) -> contextlib.AbstractContextManager[None]:
        """What is queued inside may be used once the compute stream has waited for `uploaded`."""
        return self._on_stream("up")

    @property
    def uploaded(self) -> torch.Event:
        return self._latest["up"]

    def download(self, grads: Sequence[Tensor]) -> tuple[list[Tensor], torch.Event]:
        """From inside a backward pass. Returns copies on the host, and the event after which they are filled.

        The device keeps one bucket's gradients while it computes the next.
        """
        if self._leaving:
            self._latest["down"].wait()
        with self._on_stream("down"):
            copies, self._leaving = [*map(start_download, grads)], grads
        _torch.after_backward(self.finish)
        return copies, self._latest["down"]

    def put_aside(self, xs: Sequence[Tensor]) -> list[Tensor]:
        """Start to copy activations to the host. The device keeps them until the next ones leave."""
        if not xs:
            return []
        if self._leaving:
            self._latest["down"].wait()
        with self._on_stream("down"):
            self._leaving = xs
            # A dry run counts the device's memory alone.
            return [x.new_empty(()).expand(x.shape) if _torch.is_faking() else start_download(x) for x in xs]

    def bring_back(self, copies: Sequence[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
        """Start to copy them back. The result makes the compute stream wait for that."""
        if self._leaving:
            self._latest["down"].wait()
            self._leaving = ()
        xs = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in copies]
        with self._on_stream("up"):
            for x, copy in zip(xs, copies, strict=True):
                x.copy_(copy, non_blocking=True)
        arrived = self._latest["up"]

        def wait() -> list[Tensor]:
            arrived.wait()
            return xs

        return wait

    def finish(self) -> None:
        """Wait until the host may read its gradients and write to its weights."""
        while self._latest:
            self._latest.popitem()[1].synchronize()
        self._leaving = ()
