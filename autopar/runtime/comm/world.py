"""The real ranks behind a mesh: process groups, and how they succeed or fail together."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autopar import _torch
from autopar.errors import OptionError, RankError
from autopar.ir.layout import Shape
from autopar.runtime.comm.collectives import Group, Network, lost
from autopar.runtime.comm.control import ControlChannel, Report, Role, portable, shared
from autopar.runtime.comm.watchdog import Watchdog

T = TypeVar("T")


def start_process_group(device_type: str) -> None:
    """Join the ranks that `torchrun` started, or in a lone process, form a group of one."""
    if dist.is_initialized():
        return
    if device_type == "cuda" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        # torchrun keeps its store across restarts, and with it the addresses of the ranks that have died.
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(backend, store=attempt, rank=rank, world_size=size)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def make_mesh(shape: Shape, device_type: str) -> DeviceMesh:
    if math.prod(shape) != dist.get_world_size():
        raise OptionError(
            f"The mesh {shape} has {math.prod(shape)} devices, but {dist.get_world_size()} rank(s) are running. "
            f"Start {math.prod(shape)} with torchrun or autopar.launch, or pass mesh=None to use those there are."
        )
    if device_type == "cuda" and dist.get_backend() == "gloo":  # older versions would switch to NCCL unasked
        return init_device_mesh(device_type, shape, backend_override=dict.fromkeys(range(len(shape)), "gloo"))
    return init_device_mesh(device_type, shape)


class Peers:
    """Processes that succeed or fail together. This base class is a process by itself."""

    ranks: Sequence[int] = (0,)
    index, size, is_first = 0, 1, True

    def process_group(self) -> Any:
        return None

    def gather_objects(self, value: T) -> list[T]:
        return [value]

    def exchange_status(self, activity: str, *numbers: int) -> list[list[int]]:
        """Begin a run of collectives. If all ranks are at `activity`, returns the 32-bit `numbers` of each."""
        return [[*numbers]]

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

    def _raise_first(self, errors: Sequence[Report | None]) -> None:
        for rank, error in zip(self.ranks, errors, strict=True):
            if error is not None:
                raise shared(error.kind(f"On rank {rank}: {error.text}"))

    def require_same(self, value: Any, explain: Callable[[Any, Any, int], str]) -> None:
        """Raise on all ranks unless all pass an equal value. `explain` gets the first's, another's, and its rank."""
        values = self.gather_objects(value)
        for rank, other in zip(self.ranks, values, strict=True):
            if other != values[0]:
                raise shared(RankError(explain(values[0], other, rank)))


class World(Network, Peers):
    """The running ranks of one model: its device mesh, and a process group for each set of axes."""

    def __init__(self, device_mesh: DeviceMesh, timeout: float | None = None) -> None:
        self.timeout = timeout
        self.num_writes = 0  # after which gathered copies of the weights were out of date
        self.averagers: weakref.WeakSet[Any] = weakref.WeakSet()  # with batch="local": those that hold gradients back
        self._others: dict[Shape, World] = {}
        self._take(device_mesh)

    def _take(self, device_mesh: DeviceMesh) -> None:
        ranks = device_mesh.mesh
        coordinate = device_mesh.get_coordinate()
        if coordinate is None or not bool((ranks.flatten().diff() > 0).all()):
            raise OptionError(f"A mesh must hold this rank, and list its ranks in rising order. Got {ranks.tolist()}.")
        cpu = device_mesh.device_type == "cpu"
        device = torch.device("cpu") if cpu else torch.device("cuda", torch.cuda.current_device())
        Network.__init__(self, tuple(ranks.shape), tuple(coordinate), device, direct=cpu)
        self.device_mesh = device_mesh
        self.ranks = ranks.flatten().tolist()
        self.control = ControlChannel.of(tuple(self.ranks), device)
        self.in_flight = self.control.data.in_flight
        Watchdog.watch(self.control)
        self._process_groups: dict[tuple[int, ...], Any] = {}
        self._members: dict[tuple[int, ...], tuple[int, ...]] = {}
        self.everyone = self.group(tuple(range(ranks.ndim)), "the check of the inputs")
        self.index, self.size, self.is_first = self.everyone.index, self.everyone.size, self.everyone.index == 0
        for axes in (self.everyone.axes, *((axis,) for axis in self.everyone.axes)):
            self.process_group_of(axes)

    def reshape(self, shape: Shape) -> None:
        """Arrange the same ranks in another shape, and apply the timeout."""
        if shape != self.mesh:
            self._others[self.mesh] = World(self.device_mesh, self.timeout)
        self._take(self.device_mesh if shape == self.mesh else make_mesh(shape, self.device.type))
        if self.timeout:
            for group in self.device_mesh.get_all_groups():
                _torch.set_timeout(group, self.timeout)  # for DTensor's own collectives

    def arranged(self, shape: Shape, device_mesh: DeviceMesh | None = None) -> World:
        """These ranks in the shape that they have, or had when a tensor was made. A new one needs its mesh."""
        if shape != self.mesh and shape not in self._others:
            assert device_mesh is not None
            self._others[shape] = World(device_mesh, self.timeout)
        return self if shape == self.mesh else self._others[shape]

    def __deepcopy__(self, memo: dict[int, Any]) -> World:
        return self

    def process_group_of(self, axes: tuple[int, ...]) -> Any:
        if axes not in self._members:
            mine = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.coordinate))
            self._members[axes] = tuple(np.reshape(self.ranks, self.mesh)[mine].ravel().tolist())
        ranks = self._members[axes]
        if self.control.data_on_gloo:
            return self.control.data.get(ranks, self.timeout)
        if axes not in self._process_groups:
            limit = datetime.timedelta(seconds=self.timeout) if self.timeout else None
            if limit is None and len(ranks) == dist.get_world_size():
                self._process_groups[axes] = dist.group.WORLD
            elif limit is None and len(axes) == 1:
                self._process_groups[axes] = self.device_mesh.get_group(axes[0])
            else:
                self._process_groups[axes] = dist.new_group(list(ranks), limit, use_local_synchronization=True)
        return self._process_groups[axes]

    def process_group(self) -> Any:
        return self.process_group_of(self.everyone.axes) if self.size > 1 else None

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[Any]]) -> list[Any]:
        group.kind = kind or group.kind
        try:
            return launch(self.process_group_of(group.axes))
        except RuntimeError as error:
            raise self.lost(group.describe(group.kind), error) from error

    def exchange_status(self, activity: str, *numbers: int, role: Role = Role.CALLING) -> list[list[int]]:
        self.control.timeout = self.timeout
        try:
            return self.control.exchange(activity, numbers, role)
        except RankError:
            self.forget_gathered()  # a write on only some ranks has done so there
            raise

    def gather_objects(self, value: T) -> list[T]:
        self.control.timeout = self.timeout
        return self.control.gather_objects(value)

    def forget_gathered(self) -> None:
        self.num_writes += 1
        if self.gathered:
            self.gathered.clear()

    @contextlib.contextmanager
    def running_collectives(self) -> Iterator[None]:
        """An exception that leaves this block frees the ranks that wait for this one, and the model stays usable."""
        control = self.control
        control.unfinished += 1
        try:
            yield
        except BaseException as error:
            self.forget_gathered()
            control.abort(portable(error).text)
            shared(error)
            raise
        finally:
            control.unfinished -= 1

    @contextlib.contextmanager
    def reading(self, what: str, *numbers: int) -> Iterator[list[list[int]]]:
        """For the collectives that give every rank a sharded tensor's value. Yields every rank's `numbers`."""
        everyone = self.exchange_status(f"reading {what}", *numbers, role=Role.READING)
        with self.running_collectives():
            yield everyone

    def lost(self, where: str, error: BaseException) -> RankError:
        if reason := self.control.abort_reason():
            return RankError(f"Another rank has failed while rank {dist.get_rank()} waited in {where}. {reason}")
        return lost(where, error)
