"""Carries all that ranks tell one another apart from tensors, on TCP connections of its own.

In a round, every rank posts one message and collects those of all. Up to 16 ranks send straight to one another. More
take one hop for each factor of 16, as in Bruck's all-gather, and a thread passes the messages on.

gloo would hand every message to a thread. On a busy machine that takes 0.5 ms, and often a whole time slice, which is
too much for a check in every forward and backward pass.
"""

from __future__ import annotations

import collections
import contextlib
import json
import pickle
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import torch.distributed as dist

_RADIX = 16
_BUFFERED_BYTES = 4096  # a socket takes a message of this size without waiting for its reader
_GREETING_SECONDS = 5


class Wire:
    """Every rank's n-th message reaches every rank as its n-th round. A rank may post several before it collects."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], index: int, listener: socket.socket) -> None:
        """Call it on every rank. It waits for the others as long as the `listener`'s timeout says."""
        self._ranks = ranks
        self._index = index
        # In each hop, a rank sends all that it has to the ranks so many places before it.
        self._hops: list[range] = []
        while (reach := _RADIX ** len(self._hops)) < len(ranks):
            self._hops.append(range(reach, min(reach * _RADIX, len(ranks)), reach))
        self._outgoing: dict[int, Connection] = {}  # by that distance
        self._incoming: dict[int, Connection] = {}
        self._awaited = ranks[index]
        self._connect(store, listener)
        self._posted: collections.deque[list[bytes]] = collections.deque()  # each round's messages so far
        self._to_send: queue.Queue[tuple[range, bytes]] = queue.Queue()
        self._to_relay: queue.Queue[bytes] = queue.Queue()
        self._relayed: queue.Queue[list[bytes] | OSError] = queue.Queue()
        _in_background(self._send_large_messages)
        if self._hops[1:]:
            _in_background(self._relay)

    def _connect(self, store: dist.Store, listener: socket.socket) -> None:
        """A rank is let in by a token from the store, so nothing that a stranger sends is unpickled."""
        distances, own_token = [distance for hop in self._hops for distance in hop], secrets.token_hex()
        store.set(f"wire of {self._index}", json.dumps([*listener.getsockname()[:2], own_token]))
        for distance in distances:
            host, port, token = json.loads(store.get(f"wire of {(self._index - distance) % len(self._ranks)}"))
            try:
                peer = socket.create_connection((host, port), listener.gettimeout())
            except OSError as error:
                raise ConnectionError(f"Rank {self._rank_at(-distance)} is out of reach at {host}: {error}.") from error
            peer.sendall(f"{token}{distance:8}".encode())
            self._outgoing[distance] = _framed(peer)
        while len(self._incoming) < len(distances):
            with listener.accept()[0] as peer, contextlib.suppress(OSError):
                peer.settimeout(_GREETING_SECONDS)
                greeting = peer.recv(len(own_token) + 8)
                if secrets.compare_digest(greeting[:-8], own_token.encode()):
                    self._incoming[int(greeting[-8:])] = _framed(peer)

    def _rank_at(self, distance: int) -> int:
        return self._ranks[(self._index + distance) % len(self._ranks)]

    def post(self, message: bytes) -> None:
        """It does not wait for the others."""
        self._send(self._hops[0], [message])
        if self._hops[1:]:
            self._to_relay.put(message)
        else:
            self._posted.append([message])

    def has_arrived(self) -> bool:
        """Whether `collect` would return at once."""
        return not self._relayed.empty() if self._hops[1:] else all(peer.poll() for peer in self._incoming.values())

    def collect(self, timeout: float) -> list[bytes]:
        """The oldest round's messages, in the order of the ranks."""
        try:
            found = self._relayed.get(True, timeout) if self._hops[1:] else self._gather(self._posted[0], timeout)
        except queue.Empty:
            raise ConnectionError(f"Rank {self._awaited} has not answered: timed out.") from None
        if isinstance(found, OSError):
            self._relayed.put(found)
            raise found
        if self._posted:
            self._posted.popleft()
        self._to_send.join()  # or this process might end before the others have its message
        return found

    def _gather(self, messages: list[bytes], timeout: float | None) -> list[bytes]:
        """`messages` has this rank's, and gains those of the ranks that follow it. So an interrupted call can go on."""
        size = len(self._ranks)
        for number, hop in enumerate(self._hops):
            if number:
                self._send(hop, messages)
            for distance in hop if number else hop[len(messages) - 1 :]:
                messages += self._receive(distance, timeout)
        return messages[size - self._index : size] + messages[: size - self._index]

    def _receive(self, distance: int, timeout: float | None) -> list[bytes]:
        peer, self._awaited = self._incoming[distance], self._rank_at(distance)
        if not peer.poll(timeout):
            raise ConnectionError(f"Rank {self._awaited} has not answered: timed out.")
        try:
            return pickle.loads(peer.recv_bytes())
        except (EOFError, OSError):
            raise ConnectionError(f"The connection to rank {self._awaited} has closed.") from None

    def _send(self, hop: range, messages: list[bytes]) -> None:
        """Two ranks that each send a large message before they receive would wait for ever, so a thread sends those."""
        data = pickle.dumps(messages)
        if len(data) > _BUFFERED_BYTES or self._to_send.unfinished_tasks:
            self._to_send.put((hop, data))
        else:
            self._write(hop, data)

    def _write(self, hop: range, data: bytes) -> None:
        for distance in hop:
            with contextlib.suppress(OSError):  # `collect` names the rank
                self._outgoing[distance].send_bytes(data)

    def _send_large_messages(self) -> None:
        while True:
            self._write(*self._to_send.get())
            self._to_send.task_done()

    def _relay(self) -> None:
        try:
            while True:
                self._relayed.put(self._gather([self._to_relay.get()], None))
        except OSError as error:
            self._relayed.put(error)
            for peer in self._outgoing.values():  # the ranks behind this one would wait for it
                peer.close()


def _framed(peer: socket.socket) -> Connection:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setblocking(True)
    return Connection(peer.detach())


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="autopar wire", daemon=True).start()
