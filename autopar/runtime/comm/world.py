"""The real ranks behind a mesh: process groups, and how they succeed or fail together."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autopar import _torch
from autopar.errors import AutoparError, OptionError, RankError
from autopar.ir.layout import Shape
from autopar.runtime.comm.collectives import Communicator, Group, is_out_of_memory, lost
from autopar.runtime.comm.control import ControlChannel, Posted
from autopar.runtime.comm.hosts import ranks_per_host
from autopar.runtime.comm.input_checksum import InputChecksum
from autopar.runtime.comm.startup import asks_for_native, make_mesh
from autopar.runtime.comm.statuses import Arrival, StatusReport, portable, shared
from autopar.runtime.comm.watchdog import Watchdog
from autopar.runtime.timeline import Timeline

T = TypeVar("T")
_NO_VALUE: Any = None
_MAX_AGREED_REDUCTIONS = 4096


class Peers:
    """Processes that succeed or fail together. This base class is a process by itself."""

    ranks: Sequence[int] = (0,)
    index, size, is_first = 0, 1, True

    def gather_objects(self, value: T) -> list[T]:
        return [value]

    def exchange_status(self, activity: str, value: T = _NO_VALUE) -> list[T]:
        """Begin a run of collectives. If all ranks are at `activity`, returns the `value` of each."""
        return [value]

    def together(self, work: Callable[[], T]) -> T:
        """Run local `work` on every rank. If it fails on any, raise on all."""
        try:
            result = work()
        except Exception as error:
            self.gather_objects(portable(error))
            shared(error)
            raise
        self._raise_first(self.gather_objects(None))
        return result

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the mesh's first rank, and give every rank its result or its error."""
        return self.gather_objects(self.together(lambda: work() if self.is_first else None))[0]  # type: ignore[return-value]

    def _raise_first(self, errors: Sequence[StatusReport | None]) -> None:
        for rank, error in zip(self.ranks, errors, strict=True):
            if error is not None:
                raise shared(error.kind(f"On rank {rank}: {error.text}"))

    def require_same(self, value: object, explain: Callable[[Any, Any, int], str], activity: str = "") -> None:
        """Raise on all ranks unless all pass an equal value. `explain` gets the first's, another's, and its rank.

        With an `activity`, it also begins a run of collectives.
        """
        values = self.exchange_status(activity, value) if activity else self.gather_objects(value)
        for rank, other in zip(self.ranks, values, strict=True):
            if other != values[0]:
                raise shared(RankError(explain(values[0], other, rank)))


class World(Communicator, Peers):
    """The running ranks of one model: its device mesh, and a process group for each set of axes."""

    def __init__(self, device_mesh: DeviceMesh, timeout: float | None = None) -> None:
        self.timeout = timeout
        self.num_failures = 0  # errors that have ended a run of collectives
        self._others: dict[Shape, World] = {}
        self._take(device_mesh)
        self._agreed_reductions: set[tuple[str, int]] = set()  # reductions that all ranks have made together

    def _take(self, device_mesh: DeviceMesh) -> None:
        ranks = device_mesh.mesh
        coordinate = device_mesh.get_coordinate()
        if coordinate is None or not bool((ranks.flatten().diff() > 0).all()):
            raise OptionError(f"A mesh must hold this rank, and list its ranks in rising order. Got {ranks.tolist()}.")
        cpu = device_mesh.device_type == "cpu"
        device = torch.device("cpu") if cpu else torch.device("cuda", torch.cuda.current_device())
        Communicator.__init__(self, tuple(ranks.shape), tuple(coordinate), device, cpu and not asks_for_native())
        self.device_mesh = device_mesh
        self.ranks = ranks.flatten().tolist()
        self.control = ControlChannel.of(tuple(self.ranks), device)
        self.in_flight = self.control.data.in_flight
        Watchdog.watch(self.control)
        self._is_asynchronous = self.control.data.backend != "gloo" or asks_for_native()
        self.can_send = cpu or self.control.data.backend != "gloo"
        self._members: dict[tuple[int, ...], tuple[int, ...]] = {}
        self.everyone = self.group(tuple(range(ranks.ndim)), "the check of the inputs")
        self.index, self.size, self.is_first = self.everyone.index, self.everyone.size, self.everyone.index == 0

    def reshape(self, shape: Shape) -> None:
        """Arrange the same ranks in another shape, apply the timeout, and make the group of all and each axis's."""
        if shape != self.mesh:
            self._others[self.mesh] = World(self.device_mesh, self.timeout)
            self._take(make_mesh(shape, self.device.type, self.control.data.interface))
        for axes in (self.everyone.axes, *((axis,) for axis in self.everyone.axes)):
            try:
                self.process_group_of(axes)
            except RuntimeError as error:
                raise self.lost(self.group(axes).describe("the first message"), error) from error
        if self.timeout:
            for group in self.device_mesh.get_all_groups():
                group.set_timeout(_torch.as_duration(self.timeout))  # for DTensor's own collectives

    def arranged(self, shape: Shape, device_mesh: DeviceMesh | None = None) -> World:
        """These ranks in the shape that they have, or had when a tensor was made. A new one needs its mesh."""
        if shape != self.mesh and shape not in self._others:
            assert device_mesh is not None
            self._others[shape] = World(device_mesh, self.timeout)
        return self if shape == self.mesh else self._others[shape]

    def arranged_flat(self) -> World:
        """These ranks along one axis."""
        shape = (self.size,)
        is_known = shape == self.mesh or shape in self._others
        ranks = self.device_mesh.mesh.flatten()
        return self.arranged(shape, None if is_known else _torch.mesh_without_groups(self.device.type, ranks))

    def along(self, axes: tuple[int, ...]) -> World:
        """The ranks that differ from this one only along `axes`, as a world of their own. They call it together."""
        mine = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.coordinate))
        ranks = torch.atleast_1d(self.device_mesh.mesh[mine])
        return World(_torch.mesh_without_groups(self.device.type, ranks), self.timeout)

    @property
    def ranks_per_host(self) -> int:
        return ranks_per_host(self.control.hosts)

    def __deepcopy__(self, memo: dict[int, object]) -> World:
        return self

    def process_group_of(self, axes: tuple[int, ...]) -> object:
        if axes not in self._members:
            mine = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.coordinate))
            self._members[axes] = tuple(np.reshape(self.ranks, self.mesh)[mine].ravel().tolist())
            self.control.confirm()  # making a group blocks until its members have come
        group = self.control.data.get(self._members[axes], self.timeout)
        if not self.direct:
            self.control.data.join(group)
        return group

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[object]]) -> list[object]:
        group.kind = kind or group.kind
        self.queue_input_checksums()
        try:
            works = launch(self.process_group_of(group.axes))
        except AutoparError:
            raise
        except RuntimeError as error:
            raise self.lost(group.describe(group.kind), error) from error
        if Timeline.active:
            Timeline.active.issue(works, group.kind, group.label, self.mesh, group.axes, num_bytes)
        return works

    def exchange_status(self, activity: str, value: T = _NO_VALUE, role: Arrival = Arrival.CALLING) -> list[T]:
        try:
            self.confirm()
            return self.control.exchange(activity, value, role)
        except RankError:
            self.num_failures += 1
            raise

    def distinct_values(self, activity: str, value: T) -> list[T]:
        """As `exchange_status`, for a large value that is usually the same on all ranks. It is then returned once."""
        checksums = self.exchange_status(activity, zlib.crc32(repr(value).encode()))
        return [value] if len(set(checksums)) == 1 else self.gather_objects(value)

    def gather_objects(self, value: T) -> list[T]:
        self.confirm()
        return self.control.gather_objects(value)

    @property
    def may_run_ahead(self) -> bool:
        """On gloo the host waits in every collective, so it runs ahead only to rehearse NCCL's path."""
        return self._is_asynchronous and self.size > 1 and not self.control.aborted

    def run_ahead(
        self,
        activity: str,
        premises: Mapping[str, str],
        value: object = None,
        inputs: Sequence[Tensor] = (),
        explain: Callable[[], None] | None = None,
    ) -> Posted:
        """Begin a run of collectives without waiting for the other ranks. `confirm` raises if they were elsewhere.

        `inputs` are tensors on the device that must be equal on all ranks. If they are not, it calls `explain`.
        """
        self.queue_input_checksums()
        posted = self.control.run_ahead(activity, premises, value)
        if inputs or self.control.data.backend == "gloo":
            with self.running_collectives():
                checksum = InputChecksum(self.everyone, posted.status.digest, inputs, explain)
            self.control.input_checksums.append(checksum)
        return posted

    def queue_input_checksums(self) -> None:
        """Call it before a collective."""
        for checksum in self.control.input_checksums:
            checksum.queue()
            if self.control.data.backend == "gloo" and not checksum.matches:
                return self.confirm()

    def confirm_statuses(self) -> None:
        """Raise if this rank has run ahead of ranks that turn out to be elsewhere. It does not wait for the device."""
        self.control.timeout = self.timeout
        try:
            self.control.confirm()
        except RankError:
            self.control.input_checksums.clear()
            self.num_failures += 1
            raise

    def has_answers(self) -> bool:
        """Whether the other ranks have answered all that this one has posted. It does not wait for them."""
        self.control.collect_arrived()
        if has_arrived := not self.control.open:
            self.confirm_statuses()
        return has_arrived

    def confirm(self) -> None:
        """As `confirm_statuses`, and also if the ranks have had other inputs on the device."""
        self.confirm_statuses()
        checksums, self.control.input_checksums = self.control.input_checksums, []
        for checksum in () if self.control.aborted else checksums:
            if not checksum.matches and checksum.explain:
                checksum.explain()

    @contextlib.contextmanager
    def running_collectives(self) -> Iterator[None]:
        """An exception that leaves this block frees the ranks that wait for this one, and the model stays usable."""
        control = self.control
        control.unfinished += 1
        try:
            yield
        except BaseException as error:
            self.num_failures += 1
            control.abort(portable(error).text)
            shared(error)
            raise
        finally:
            control.unfinished -= 1

    @contextlib.contextmanager
    def reading(self, what: str, value: T = _NO_VALUE) -> Iterator[list[T]]:
        """For the collectives that give every rank a sharded tensor's value. Yields every rank's `value`."""
        everyone = self.exchange_status(f"reading {what}", value, role=Arrival.READING)
        with self.running_collectives():
            yield everyone

    @contextlib.contextmanager
    def reducing(self, what: str, size: int = 0) -> Iterator[None]:
        """As `reading`, for a reduction such as the gradients' norm. One that all ranks have made before runs ahead."""
        if self.may_run_ahead and (what, size) in self._agreed_reductions:
            self.confirm()
            self.run_ahead(f"reading {what}", {"read different amounts": f"{size} bytes"})
        else:
            self.exchange_status(f"reading {what}", size, role=Arrival.READING)
            if len(self._agreed_reductions) < _MAX_AGREED_REDUCTIONS:
                self._agreed_reductions.add((what, size))
        with self.running_collectives():
            yield

    def lost(self, where: str, error: BaseException) -> AutoparError:
        if isinstance(failure := self.control.take_failure(), AutoparError):
            return failure
        if not is_out_of_memory(error) and (reason := self.control.abort_reason()):
            return RankError(f"Another rank has failed while rank {dist.get_rank()} waited in {where}. {reason}")
        return lost(where, error)
