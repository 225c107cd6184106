"""A backend "nccl" that is gloo underneath. `nccl_model.py` adds NCCL's rules and its streams."""

import contextlib
import datetime

import torch
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_map_only

from host_cuda.kernels import register
from host_cuda.native import host_view

_make_group = c10d._new_process_group_helper
_UNUSED_TAG = 0xAB07
_library = torch.library.Library("c10d", "IMPL")
_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ send recv_ barrier gather_ scatter_ alltoall_base_
    allgather_ _allgather_base_ allgather_into_tensor_coalesced_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_"""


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


def _on_host_views(name):
    """The CPU build's gloo takes no CUDA tensor, so it is given their memory."""

    def kernel(*args, **kwargs):
        originals = {}

        def view(x):
            seen = host_view(x, writes=True)
            originals[id(seen)] = x, seen
            return seen

        results = getattr(torch.ops.c10d, name)(*tree_map_only(torch.Tensor, view, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda x: originals.get(id(x), [x])[0], results)

    return kernel


def install():
    for name in _COLLECTIVES.split():
        register(f"c10d::{name}", _on_host_views(name), library=_library)
    c10d._NCCL_AVAILABLE = True
    c10d._new_process_group_helper = _make_group_on_gloo
    c10d.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {})
    c10d.ProcessGroup.abort = _abort
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no timer for this device
