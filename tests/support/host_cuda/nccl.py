"""A backend "nccl" that is gloo underneath. `nccl_model.py` adds NCCL's rules and its streams."""

import contextlib
import datetime

import torch
from torch.distributed import distributed_c10d as c10d

_make_group = c10d._new_process_group_helper
_UNUSED_TAG = 0xAB07


def _make_group_on_gloo(size, rank, ranks, backend, *args, backend_options=None, device_id=None, **options):
    config = "cuda:nccl" if backend == c10d.Backend.UNDEFINED else str(c10d.BackendConfig(backend))
    group, store = _make_group(size, rank, ranks, c10d.Backend("gloo"), *args, **options)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = backend, store
        c10d._world.pg_backend_config[group] = config
        if device_id is not None:
            group.bound_device_id = device_id
    return group, store


def _abort(group):
    """gloo has no abort, but closes a connection on which a receive times out."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            work = group._get_backend(torch.device("cpu")).recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            work.wait(datetime.timedelta(milliseconds=1))


def install():
    c10d._NCCL_AVAILABLE = True
    c10d._new_process_group_helper = _make_group_on_gloo
    c10d.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {})
    c10d.ProcessGroup.abort = _abort
