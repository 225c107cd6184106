"""The real ranks behind a mesh: process groups, and the small messages by which ranks agree."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import math
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autopar import _torch
from autopar.errors import AutoparError, OptionError, RankError
from autopar.ir.layout import Shape
from autopar.runtime.comm.collectives import Group, Network, lost

T = TypeVar("T")
FAILED = -1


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


def calm_gloo_threads() -> None:
    """Keep gloo's socket threads out of the ranks' way on a machine that has no idle core.

    They spin on a lock that the thread they preempt holds, so each message would lose a whole time slice. And one that
    wakes on another rank's core waits behind that rank's work.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(thread := int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
                cores = sorted(os.sched_getaffinity(0))
                if os.environ.get("LOCAL_WORLD_SIZE", str(dist.get_world_size())) == str(len(cores)):
                    os.sched_setaffinity(thread, [cores[dist.get_rank() % len(cores)]])


class Peers:
    """Processes that succeed or fail together. This base class is a process by itself."""

    ranks: Sequence[int] = (0,)
    index, size, is_first = 0, 1, True

    def process_group(self) -> Any:
        return None

    def gather_objects(self, value: T) -> list[T]:
        return [value]

    def together(self, work: Callable[[], T]) -> T:
        """Run local `work` on every rank. If it fails on any, raise on all."""
        try:
            result = work()
        except Exception as error:
            self.gather_objects(_portable(error))
            shared(error)
            raise
        self._raise_first(self.gather_objects(None))
        return result

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the mesh's first rank, and give every rank its result or its error."""
        return self.gather_objects(self.together(lambda: work() if self.is_first else None))[0]  # type: ignore[return-value]

    def _raise_first(self, errors: Sequence[tuple[type[Exception], str] | None]) -> None:
        for rank, error in zip(self.ranks, errors, strict=True):
            if error is not None:
                raise shared(error[0](f"On rank {rank}: {error[1]}"))

    def require_same(self, value: Any, explain: Callable[[Any, Any, int], str]) -> None:
        """Raise on all ranks unless all pass an equal value. `explain` gets the first's, another's, and its rank."""
        values = self.gather_objects(value)
        for rank, other in zip(self.ranks, values, strict=True):
            if other != values[0]:
                raise shared(RankError(explain(values[0], other, rank)))


class World(Network, Peers):
    """The running ranks of one model: its device mesh, and a process group for each set of axes."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        self.timeout: float | None = None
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
        self._process_groups: dict[tuple[int, ...], Any] = {}
        self.everyone = self.group(tuple(range(ranks.ndim)), "the check of the inputs")
        self.index, self.size, self.is_first = self.everyone.index, self.everyone.size, self.everyone.index == 0
        for axes in (self.everyone.axes, *((axis,) for axis in self.everyone.axes)):
            self.process_group_of(axes)

    def reshape(self, shape: Shape) -> None:
        """Arrange the same ranks in another shape, and apply the timeout."""
        self._take(self.device_mesh if shape == self.mesh else make_mesh(shape, self.device.type))
        if self.timeout:
            for group in self.device_mesh.get_all_groups():
                _torch.set_timeout(group, self.timeout)  # for DTensor's own collectives

    def __deepcopy__(self, memo: dict[int, Any]) -> World:
        return self

    def process_group_of(self, axes: tuple[int, ...]) -> Any:
        if axes not in self._process_groups:
            mine = tuple(slice(None) if axis in axes else at for axis, at in enumerate(self.coordinate))
            ranks = torch.tensor(self.ranks).view(self.mesh)[mine].flatten().tolist()
            # gloo's sends and receives keep the timeout that their group was made with, so a timeout needs new groups.
            limit = datetime.timedelta(seconds=self.timeout) if self.timeout else None
            if limit is None and len(ranks) == dist.get_world_size():
                self._process_groups[axes] = dist.group.WORLD
            elif limit is None and len(axes) == 1:
                self._process_groups[axes] = self.device_mesh.get_group(axes[0])
            else:
                self._process_groups[axes] = dist.new_group(ranks, limit, use_local_synchronization=True)
            calm_gloo_threads()
        return self._process_groups[axes]

    def process_group(self) -> Any:
        return self.process_group_of(self.everyone.axes) if self.size > 1 else None

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[Any]]) -> list[Any]:
        group.kind = kind or group.kind
        try:
            return launch(self.process_group_of(group.axes))
        except RuntimeError as error:
            raise lost(group.describe(group.kind), error) from error

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's list of integers. All lists have one length."""
        if self.size == 1:
            return [list(numbers)]
        mine = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        rows = self.everyone.all_gather(mine, [len(numbers)] * self.size).wait()
        return rows.view(self.size, -1).tolist()

    def exchange_status(self, *numbers: int) -> list[list[int]]:
        """All-gather up to four numbers. It is always padded to four, so ranks that diverge notice and do not hang."""
        everyone = self.gather_numbers([*numbers, 0, 0, 0][:4])
        if numbers[0] != FAILED and any(theirs[0] == FAILED for theirs in everyone):
            self._raise_first(self.gather_objects(None))
        return everyone

    def report(self, error: Exception) -> None:
        """Tell the ranks that wait in `exchange_status` why this one will not come."""
        self.exchange_status(FAILED)
        self.gather_objects(_portable(error))

    def gather_objects(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).to(self.device)
        counts = [count for (count,) in self.gather_numbers([len(data)])]
        parts = self.everyone.all_gather(data, counts).wait().cpu().split(counts)
        return [pickle.loads(part.numpy().tobytes()) for part in parts]


def _portable(error: Exception) -> tuple[type[Exception], str]:
    if isinstance(error, AutoparError):
        return type(error), str(error)
    return RankError, f"{type(error).__name__}: {error}"


def shared(error: Exception) -> Exception:
    """Mark an error as raised on every rank, so that it need not be reported to the others."""
    vars(error)["_autopar_shared"] = True
    return error


def is_shared(error: Exception) -> bool:
    return "_autopar_shared" in vars(error)
