"""Carries status messages. They have one short length, and a rank may post several before it collects the first."""

from __future__ import annotations

import abc
import collections
import contextlib
import secrets
import selectors
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autopar import _torch

GatherNumbers = Callable[[Sequence[int]], list[list[int]]]


def _address(token: Sequence[int]) -> str:
    return f"\0autopar-{'-'.join(map(str, token))}"  # in Linux's abstract namespace, so it leaves no file


class Wire(abc.ABC):
    """Every rank's n-th message reaches every rank as its n-th round."""

    @abc.abstractmethod
    def post(self, message: bytes) -> None:
        """It does not wait for the others."""

    @abc.abstractmethod
    def has_arrived(self) -> bool:
        """Whether `collect` would return at once."""

    @abc.abstractmethod
    def collect(self, timeout: float) -> bytes:
        """The oldest round's messages, in the order of the ranks."""


class HostSockets(Wire):
    """Within one host: a Unix socket to each of the other ranks, by their index.

    gloo hands every message to a thread of its own. On a busy machine that takes 0.5 ms, and often a whole time slice,
    which is too much for a check in every forward and backward pass.
    """

    def __init__(self, index: int, ranks: Sequence[int], peers: dict[int, socket.socket]) -> None:
        self._ranks = ranks
        self._index, self._peers, self._own = index, peers, collections.deque[bytes]()

    @staticmethod
    def connect(index: int, ranks: Sequence[int], gather: GatherNumbers) -> HostSockets | None:
        """Call it on every rank. None unless they can all reach one another this way."""
        token, peers = [secrets.randbits(32) for _ in range(4)], {}
        size = len(ranks)
        with socket.socket(socket.AF_UNIX) as listener:
            with contextlib.suppress(OSError):
                listener.bind(_address(token))
                listener.listen(size)
            tokens, reached = gather(token), True
            try:
                for other in range(index):
                    peers[other] = socket.socket(socket.AF_UNIX)
                    peers[other].connect(_address(tokens[other]))
                    peers[other].sendall(bytes([index]))
            except OSError:
                reached = False
            if not all(theirs for (theirs,) in gather([reached])):
                for peer in peers.values():
                    peer.close()
                return None
            for _ in range(index + 1, size):
                peer = listener.accept()[0]
                peers[peer.recv(1)[0]] = peer
        return HostSockets(index, ranks, peers)

    def post(self, message: bytes) -> None:
        self._own.append(message)
        for peer in self._peers.values():
            with contextlib.suppress(ConnectionError):  # `collect` names the rank
                peer.sendall(message)

    def has_arrived(self) -> bool:
        with selectors.DefaultSelector() as selector:
            for peer in self._peers.values():
                selector.register(peer, selectors.EVENT_READ)
            return len(selector.select(0)) == len(self._peers)

    def collect(self, timeout: float) -> bytes:
        messages = {self._index: (own := self._own.popleft())}
        for other, peer in self._peers.items():
            peer.settimeout(timeout)
            try:
                messages[other] = peer.recv(len(own), socket.MSG_WAITALL)
            except OSError as error:
                raise ConnectionError(f"Rank {self._ranks[other]} has not answered: {error}.") from error
            if len(messages[other]) < len(own):
                raise ConnectionError(f"The connection to rank {self._ranks[other]} has closed.")
        return b"".join(messages[at] for at in sorted(messages))


class GlooWire(Wire):
    """Between hosts. It has a process group to itself."""

    def __init__(self, group: Any) -> None:
        self._group, self._open = group, collections.deque[tuple[Any, bytearray]]()

    def post(self, message: bytes) -> None:
        arriving = bytearray(len(message) * self._group.size())
        with _torch.real_tensors():
            out, own = (torch.frombuffer(data, dtype=torch.uint8) for data in (arriving, bytearray(message)))
            self._open.append((_torch.all_gather(out, own, group=self._group, async_op=True), arriving))

    def has_arrived(self) -> bool:
        return self._open[0][0].is_completed()

    def collect(self, timeout: float) -> bytes:
        work, arriving = self._open.popleft()
        work.wait(_torch.as_duration(timeout))
        return bytes(arriving)
