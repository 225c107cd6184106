"""Asynchronous collectives on flat, contiguous tensors. Shards may be uneven or empty; `counts` gives their lengths."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError, DeviceMemoryError, RankError
from autopar.ir.layout import Shape
from autopar.runtime.timeline import waiting_for

_TAG = 0xA170  # keeps our sends apart from the user's
_REDUCE_TAG = _TAG + 1  # for receives that are posted late, and so out of order with the others
_IN_PLACE_BYTES = 1 << 20  # above this, gloo's all-reduce wins: it needs no second buffer, and adds half as much
_NOTHING = torch.empty(0, device="cpu")  # the result of messages that fill the caller's tensors
ByPeer = dict[int, Tensor]
Messages = Sequence[tuple[int, Tensor]]  # each with its peer
Result = Callable[[], Tensor]  # gives a collective's result, once its messages have arrived
_NCCL_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_NCCL_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def _sendable(x: Tensor) -> Tensor:
    """The same memory, in a dtype that NCCL has. Each element becomes a row, so counts stay as they are."""
    if x.dtype in _NCCL_DTYPES:
        return x
    return torch.view_as_real(x) if x.is_complex() else x.unsqueeze(-1).view(torch.uint8)


def _summable(x: Tensor) -> Tensor:
    """NCCL adds no 16-bit or unsigned integers and no 8-bit floats, so those are widened."""
    if x.dtype in _NCCL_DTYPES or x.is_complex():
        return x
    return x.to(torch.float32 if x.is_floating_point() else torch.int32 if x.itemsize < 4 else torch.int64)


def _padded(parts: Sequence[Tensor], length: int) -> Tensor:
    """The parts in one flat tensor, each filled up with zeros to `length`."""
    zeros = parts[0].new_zeros(length - min(map(len, parts)))
    return torch.cat([each for part in parts for each in (part, zeros[: length - len(part)])])


def is_out_of_memory(error: BaseException) -> bool:
    """NCCL allocates past torch's allocator, and tells of a failure only in its message."""
    said = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in said or "failed to cuda calloc" in said


def lost(where: str, error: BaseException) -> AutoparError:
    if is_out_of_memory(error):
        return DeviceMemoryError(
            f"Rank {dist.get_rank()} is out of memory on its own device, in {where}. NCCL needs room for its buffers "
            f"beside the tensors, so pass a lower memory_limit. {str(error).strip().splitlines()[-1][:200]}"
        )
    cause = str(error).partition("\n")[0].rpartition("] ")[2][:200]
    return RankError(f"Another rank has died or stalled while rank {dist.get_rank()} waited in {where}. {cause}")


class Pending:
    """A collective in flight. It holds the tensors that the backend is still using."""

    def __init__(self, group: Group, works: list[Any], result: Result, *held: Any) -> None:
        self._group, self._works, self._result, self._held = group, works, result, held
        self._kind = group.kind
        if works:
            group.network.in_flight[id(works)] = works

    def wait(self) -> Tensor:
        try:
            with _torch.outside_any_transform(), waiting_for(self._works):  # gloo copies some results only now
                for work in self._works:
                    work.wait()
        except RuntimeError as error:
            raise self._group.network.lost(self._group.describe(self._kind), error) from error
        self._group.network.in_flight.pop(id(self._works), None)
        self._works, self._held = [], ()
        return self._result()


class Communicator:
    """One rank's place in a mesh. This base class has no peers behind it, and serves for dry runs."""

    traced = False  # torch.compile is recording the calls
    can_send = True  # gloo has collectives for CUDA tensors, but no sends

    def __init__(self, mesh: Shape, coordinate: Shape, device: torch.device, direct: bool) -> None:
        """With `direct`, collectives are made of sends and receives, which is faster on gloo than its own."""
        self.mesh, self.coordinate, self.device, self.direct = mesh, coordinate, device, direct
        self.in_flight: dict[int, list[Any]] = {}  # the handles of the messages that nobody has waited for yet
        self._groups: dict[tuple[tuple[int, ...], str], Group] = {}

    def lost(self, where: str, error: BaseException) -> AutoparError:
        """The error for a collective that has failed."""
        return lost(where, error)

    def group(self, axes: tuple[int, ...], label: str = "") -> Group:
        """The ranks that differ from this one only along `axes`. `label` names the module that they work for."""
        if (axes, label) not in self._groups:
            self._groups[axes, label] = (DirectGroup if self.direct else Group)(self, tuple(sorted(axes)), label)
        return self._groups[axes, label]

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[Any]]) -> list[Any]:
        """Start a collective in which this rank sends `num_bytes`. `launch` takes the process group.

        An empty `kind` continues an earlier collective.
        """
        return []


class Group:
    """The ranks along some mesh axes. It calls the backend's own collectives, within NCCL's rules."""

    def __init__(self, network: Communicator, axes: tuple[int, ...], label: str) -> None:
        self.network, self.axes, self.label = network, axes, label
        self.kind = "a collective"  # the latest one issued, for error messages
        self.size = math.prod(network.mesh[axis] for axis in axes)
        self.index = functools.reduce(lambda i, axis: i * network.mesh[axis] + network.coordinate[axis], axes, 0)

    def describe(self, kind: str) -> str:
        return f"{kind} on axis {', '.join(map(str, self.axes))}, for {self.label or 'the model'}"

    def _native(self, kind: str, sent: float, result: Result, call: Any, *args: Any, **kwargs: object) -> Pending:
        """`sent` counts elements of the first of `args`."""
        num_bytes, args = sent * args[0].itemsize, tuple(_sendable(x) if isinstance(x, Tensor) else x for x in args)
        if args[0].device.type != self.network.device.type:
            args, result = self._on_device(args, args[:1], result)
        works = self.network.issue(self, kind, num_bytes, lambda pg: [call(*args, group=pg, async_op=True, **kwargs)])
        return Pending(self, works, result, args)

    def _on_device(self, args: Sequence[Any], written: Sequence[Tensor], result: Result) -> tuple[Any, Result]:
        """A model on a GPU may compute some values on the host, which NCCL cannot send."""
        copies = {id(x): x.detach().to(self.network.device) for x in args if isinstance(x, Tensor)}

        def copied_back() -> Any:
            for x in written:
                x.detach().copy_(copies[id(x)])
            return result()

        return [copies.get(id(x), x) for x in args], copied_back

    def all_reduce(self, x: Tensor, owned: bool = False) -> Pending:
        """The sum over ranks. An `owned` tensor may be overwritten."""
        out, dtype, sent = _summable(x if owned else x.clone()), x.dtype, 2 * (self.size - 1) / self.size * len(x)
        return self._native("all_reduce", sent, lambda: out.to(dtype), dist.all_reduce, out)

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        """Uneven shards are padded. An all-to-all would make NCCL connect every pair of ranks."""
        most = max(counts)
        out, own = x.new_empty(most * self.size), x if len(x) == most else _padded([x], most)

        def unpadded() -> Tensor:
            if all(count == most for count in counts[:-1]):
                return out[: sum(counts)]
            return torch.cat([row[:count] for row, count in zip(out.view(self.size, most), counts, strict=True)])

        return self._native("all_gather", most * (self.size - 1), unpadded, _torch.all_gather, out, own)

    def all_gather_joined(self, xs: Sequence[Tensor], counts: Sequence[int]) -> Pending:
        """This rank's shard is the concatenation of `xs`."""
        return self.all_gather(torch.cat(list(xs)), counts)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        most, mine, dtype = max(counts), counts[self.index], x.dtype
        terms = _summable(x if min(counts) == most else _padded(x.split_with_sizes(counts), most))
        out, sent = terms.new_empty(most), most * (self.size - 1)
        return self._native("reduce_scatter", sent, lambda: out[:mine].to(dtype), _torch.reduce_scatter, out, terms)

    def all_to_all(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "all_to_all") -> Pending:
        out = x.new_empty(sum(receives))
        sent = len(x) - sends[self.index]
        return self._native(kind, sent, lambda: out, dist.all_to_all_single, out, x, list(receives), list(sends))

    def among_few(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "send") -> Pending:
        """As `all_to_all`, where most counts are zero. NCCL then connects only the ranks that exchange something."""
        if not self.network.can_send:
            return self.all_to_all(x, sends, receives, kind)
        out = x.new_empty(sum(receives))
        going, coming = dict(enumerate(x.split_with_sizes(sends))), dict(enumerate(out.split_with_sizes(receives)))
        coming.pop(self.index).copy_(going.pop(self.index))
        return self.point_to_point(kind, [*going.items()], [*coming.items()], lambda: out)

    def shift(self, x: Tensor, count: int, by: int, kind: str = "send") -> Pending:
        """Send `x` to the rank `by` places on, and receive `count` entries from the one as far back. All take part."""
        sends, receives = [0] * self.size, [0] * self.size
        sends[(self.index + by) % self.size], receives[(self.index - by) % self.size] = len(x), count
        return self.among_few(x, sends, receives, kind)

    def broadcast(self, x: Tensor, root: int) -> Pending:
        """The root's `x`. The others' may be overwritten."""
        sent = len(x) * (self.size - 1) if self.index == root else 0
        return self._native("broadcast", sent, lambda: x, dist.broadcast, x, group_src=root)

    def reduce(self, x: Tensor, root: int) -> Pending:
        """The sum over ranks, which only the root gets. `x` may be overwritten."""
        out, dtype, sent = _summable(x), x.dtype, 0 if self.index == root else len(x)
        return self._native("reduce", sent, lambda: out.to(dtype), dist.reduce, out, group_dst=root)

    def exchange(self, going: Sequence[Tensor], coming: Sequence[Tensor], peer: int, kind: str = "send") -> Pending:
        """Only this rank and `peer` take part. `coming` are contiguous tensors, which are filled with what it sends."""
        sends = [(peer, x.resolve_conj().contiguous()) for x in going]
        return self.point_to_point(kind, sends, [(peer, x) for x in coming])

    def send(self, xs: Sequence[Tensor], peer: int) -> None:
        """Blocks until `peer` has called `receive`."""
        if any(x.numel() for x in xs):
            self.exchange(xs, (), peer).wait()

    def receive(self, xs: Sequence[Tensor], peer: int) -> None:
        if any(x.numel() for x in xs):
            self.exchange((), xs, peer).wait()

    def point_to_point(
        self, kind: str, going: Messages, coming: Messages, result: Result = lambda: _NOTHING
    ) -> Pending:
        """One batch, which NCCL runs as one kernel. So its sends and receives do not wait for one another."""
        sides = (dist.irecv, coming), (dist.isend, going)
        messages = [(call, peer, _sendable(x.detach())) for call, side in sides for peer, x in side if x.numel()]
        if messages and messages[0][2].device.type != self.network.device.type:
            received = [x for call, _, x in messages if call is dist.irecv]
            copies, result = self._on_device([x for _, _, x in messages], received, result)
            messages = [(call, peer, x) for (call, peer, _), x in zip(messages, copies, strict=True)]

        def launch(pg: torch.distributed.ProcessGroup) -> list[Any]:
            batch = [dist.P2POp(call, x, group=pg, group_peer=peer, tag=_TAG) for call, peer, x in messages]
            return dist.batch_isend_irecv(batch) if batch else []

        return Pending(self, self.network.issue(self, kind, sum(x.nbytes for _, x in going), launch), result, messages)


class DirectGroup(Group):
    """Collectives built from sends and receives: each rank sends each peer just the bytes that it needs."""

    def _exchange(self, kind: str, sends: ByPeer, receives: ByPeer, result: Result, tag: int = _TAG) -> Pending:
        going = [(peer, x) for peer, x in sends.items() if peer != self.index and x.numel()]
        coming = [(peer, x) for peer, x in receives.items() if peer != self.index and x.numel()]

        def launch(pg: torch.distributed.ProcessGroup) -> list[Any]:
            return [pg.recv([x], peer, tag) for peer, x in coming] + [pg.send([x], peer, tag) for peer, x in going]

        works = self.network.issue(self, kind, sum(x.nbytes for _, x in going), launch)
        return Pending(self, works, result, going, coming)

    def all_reduce(self, x: Tensor, owned: bool = False) -> Pending:
        if self.size != 2 or (owned and x.nbytes > _IN_PLACE_BYTES):
            return super().all_reduce(x, owned)
        peer, out = 1 - self.index, torch.empty_like(x)
        return self._exchange("all_reduce", {peer: x}, {peer: out}, lambda: out.add_(x))

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        return self._send_to_each("all_gather", [x] * self.size, counts)

    def all_gather_joined(self, xs: Sequence[Tensor], counts: Sequence[int]) -> Pending:
        out = xs[0].new_empty(sum(counts))
        parts = dict(enumerate(out.split_with_sizes(counts)))
        mine = torch.cat(list(xs), out=parts[self.index])
        return self._exchange("all_gather", dict.fromkeys(parts, mine), parts, lambda: out)

    def all_to_all(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "all_to_all") -> Pending:
        return self._send_to_each(kind, x.split_with_sizes(sends), receives)

    def among_few(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "send") -> Pending:
        return self.all_to_all(x, sends, receives, kind)

    def _send_to_each(self, kind: str, sends: Sequence[Tensor], counts: Sequence[int]) -> Pending:
        out = sends[0].new_empty(sum(counts))
        parts = out.split_with_sizes(counts)
        pending = self._exchange(kind, dict(enumerate(sends)), dict(enumerate(parts)), lambda: out)
        parts[self.index].copy_(sends[self.index])
        return pending

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        parts = x.split_with_sizes(counts)
        mine = parts[self.index]
        theirs = {peer: torch.empty_like(mine) for peer in range(self.size) if peer != self.index}
        sends, addends = dict(enumerate(parts)), [*theirs.values(), mine]
        return self._exchange("reduce_scatter", sends, theirs, lambda: functools.reduce(Tensor.add_, addends))

    def broadcast(self, x: Tensor, root: int) -> Pending:
        if self.index == root:
            return self._exchange("broadcast", dict.fromkeys(range(self.size), x), {}, lambda: x)
        return self._exchange("broadcast", {}, {root: x}, lambda: x)

    def reduce(self, x: Tensor, root: int) -> Pending:
        if self.index != root:
            return self._exchange("reduce", {root: x}, {}, lambda: x, _REDUCE_TAG)
        # The peers' tensors arrive one after another in one buffer.
        first, *others = (peer for peer in range(self.size) if peer != root)
        part = torch.empty_like(x)

        def add_up() -> Tensor:
            for peer in others:
                x.add_(part)
                self._exchange("", {}, {peer: part}, lambda: part, _REDUCE_TAG).wait()
            return x.add_(part)

        return self._exchange("reduce", {}, {first: part}, add_up, _REDUCE_TAG)
