"""Process groups and DTensors."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed._state_dict_utils import _distribute_tensors
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

Placements = Sequence[Placement]


def as_duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=seconds)


def _default_group() -> torch.distributed.ProcessGroup:
    if torch.distributed.group.WORLD is None:
        raise ValueError("There is no default process group.")
    return torch.distributed.group.WORLD


def default_store() -> torch.distributed.Store:
    return _default_group().get_group_store()


def default_timeout() -> float:
    """The default process group's, in seconds."""
    group = _default_group()
    return group._get_backend(group._device_types[0]).options._timeout.total_seconds()


def binding_for(backend: str) -> dict[str, Any]:
    """The arguments that put a new group on the current GPU.

    From torch 2.15 on, NCCL's communicator is made with its group, and by default on the GPU that LOCAL_RANK suggests.
    Earlier versions make it at its first use, on the tensor's GPU.
    """
    is_eager = "nccl" in backend and torch.__version__ >= "2.15"
    return {"device_id": torch.device("cuda", torch.cuda.current_device())} if is_eager else {}


def named_group(ranks: Sequence[int], name: str, backend: str, timeout: float) -> object:
    """A group that only its members make, whatever else the script has done.

    `new_group` derives a name from the groups that a rank has joined, which differ if the script has made some. And
    where the default group is bound to a GPU it splits that communicator, which all ranks have to do together.
    """
    c10d: Any = torch.distributed.distributed_c10d
    members = len(ranks), ranks.index(c10d.get_rank()), list(ranks)
    with mock.patch.object(c10d, "_get_split_source", lambda _: None):
        group, _ = c10d._new_process_group_helper(
            *members, backend, default_store(), name, timeout=as_duration(timeout), **binding_for(backend)
        )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def forget_aborted(group: torch.distributed.ProcessGroup) -> None:
    torch.distributed.distributed_c10d._abort_process_group(group)


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has started on each of its process groups, by name."""
    names: dict[Any, str] = dict(torch.distributed.distributed_c10d._world.pg_names)
    return {name: group._get_sequence_number_for_group() for group, name in names.items()}


def blocking_collective(frame: FrameType) -> tuple[str, str] | None:
    """The function and the group's name, if `frame` is that of one of torch.distributed's collectives."""
    c10d: Any = torch.distributed.distributed_c10d
    name = frame.f_code.co_name
    if frame.f_globals is not vars(c10d) or name not in c10d.__all__ or "send" in name or "recv" in name:
        return None
    if "group" not in (local := frame.f_locals):
        return None
    group = getattr(local["group"] or torch.distributed.group.WORLD, "group_name", None)
    return (name, group) if group else None


def copies_one_box(frame: FrameType) -> bool:
    """Whether `frame` is that of `set_state_dict(broadcast_from_rank0=True)`, which ignores strided placements."""
    return frame.f_code is _distribute_tensors.__code__


def dtensor_spec(mesh: DeviceMesh, placements: Placements, shape: Sequence[int], dtype: torch.dtype) -> DTensorSpec:
    stride = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), stride, dtype))


def make_dtensor(local: Tensor, spec: DTensorSpec) -> DTensor:
    """Wrap `local` with no checks, no communication and no autograd."""
    return DTensor(local, spec, requires_grad=False)


def local_tensor(tensor: Tensor) -> Tensor:
    """The rank's own shard of `tensor`, outside autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def all_gather(*args: object, **kwargs: object) -> torch.distributed.Work:
    """This and `reduce_scatter` have new names in later versions."""
    dist = torch.distributed
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


def reduce_scatter(*args: object, **kwargs: object) -> object:
    dist = torch.distributed
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)


def mesh_without_groups(device_type: str, ranks: torch.Tensor) -> torch.distributed.DeviceMesh:
    """Only its members make it. No DTensor can communicate on it."""
    return torch.distributed.DeviceMesh(device_type, ranks, _init_backend=False)
