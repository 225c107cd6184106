"""Carries status messages between the ranks of one host.

gloo hands every message to a thread of its own. On a busy machine that takes 0.5 ms, and often a whole time slice,
which is too much for a check in every forward and backward pass. Unix sockets need no thread.
"""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Callable, Sequence

GatherNumbers = Callable[[Sequence[int]], list[list[int]]]


def _address(token: Sequence[int]) -> str:
    return f"\0autopar-{'-'.join(map(str, token))}"  # in Linux's abstract namespace, so it leaves no file


class HostSockets:
    """A connection to each of the other ranks, by their index."""

    def __init__(self, index: int, peers: dict[int, socket.socket]) -> None:
        self._index, self._peers = index, peers

    @staticmethod
    def connect(index: int, size: int, gather: GatherNumbers) -> HostSockets | None:
        """Call it on every rank. None unless they can all reach one another this way."""
        token, peers = [secrets.randbits(32) for _ in range(4)], {}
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
        return HostSockets(index, peers)

    def all_gather(self, message: bytes, timeout: float) -> bytes:
        """Every rank's message, in order. They have one length, which fits into a socket's buffer."""
        messages = {self._index: message}
        for peer in self._peers.values():
            peer.settimeout(timeout)
            peer.sendall(message)
        for other, peer in self._peers.items():
            messages[other] = peer.recv(len(message), socket.MSG_WAITALL)
            if len(messages[other]) < len(message):
                raise ConnectionError("Its connection has closed.")
        return b"".join(messages[at] for at in sorted(messages))
