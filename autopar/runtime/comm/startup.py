"""Joins the ranks that `torchrun` has started: their devices, their process group and their mesh."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import ipaddress
import math
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autopar import _torch
from autopar.errors import OptionError, RankError
from autopar.ir.layout import Shape
from autopar.runtime.comm.hosts import local_rank

_POLL_SECONDS = 0.002
_SIOCGIFADDR = 0x8915  # asks Linux for an interface's IPv4 address
_EXIT_SECONDS = 0.2


def asks_for_native() -> bool:
    """Whether gloo is to take the code path that NCCL takes."""
    if (value := os.environ.get("AUTOPAR_COLLECTIVES", "")) not in ("", "native"):
        raise OptionError(f'AUTOPAR_COLLECTIVES is {value!r}. Set it to "native", or leave it unset.')
    return bool(value)


def fresh_name(store: dist.Store, ranks: Sequence[int], rank: int, timeout: float) -> str:
    """A name that these ranks agree on, and that no earlier meeting has had. Call it on each of them.

    torchrun keeps its store across restarts, with the addresses of ranks that have died, and its count of restarts
    differs between nodes. So each rank asks with a new ticket, and the first answers every ticket that it finds.
    """
    store, ticket = dist.PrefixStore(f"autopar/{hash(tuple(ranks)):x}", store), uuid.uuid4().hex
    if rank != ranks[0]:
        store.set(f"ticket of {rank}", ticket)
        try:
            name = store.get(f"answer to {ticket}").decode()
        except RuntimeError as error:
            raise RankError(f"Rank {ranks[0]} has not come to meet rank {rank}. {_CALL_EVERYWHERE}") from error
        store.set(f"{name} has reached {rank}", "")
        return name
    deadline, missing = time.monotonic() + timeout, [*ranks[1:]]
    while missing := [other for other in missing if not store.check([f"{ticket} has reached {other}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"Rank {missing[0]} has not come within {timeout:g} s. {_CALL_EVERYWHERE}")
        for other in missing:
            if store.check([f"ticket of {other}"]):
                store.compare_set(f"answer to {store.get(f'ticket of {other}').decode()}", "", ticket)
        time.sleep(_POLL_SECONDS)
    return ticket


_CALL_EVERYWHERE = "Call autoparallelize on every rank of the mesh, and see that rank's log for an error."


def _address_towards(host: str) -> str | None:
    """This host's IPv4 address on the route to another. Nothing is sent."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]
    return None


def _address_of(interface: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))[20:24])
    return None


def _interface_with(address: str) -> str | None:
    return next((name for _, name in socket.if_nameindex() if _address_of(name) == address), None)


def listen(interface: str | None) -> socket.socket:
    """Where gloo listens too: on the interface, or else at the host's name, or else on loopback."""
    host = _address_of(interface.split(",")[0]) if interface else None
    with contextlib.suppress(OSError):
        for family, *_, address in socket.getaddrinfo(host or socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError):
                return socket.create_server(address, family=family)
    return socket.create_server(("127.0.0.1", 0))


def find_interface(store: dist.Store, size: int) -> str | None:
    """The network interface over which this rank has reached the others. Call it on all `size` of them.

    gloo would listen on the address of the host's name, which is often a loopback address that no other node reaches.
    """
    address = _address_towards(os.environ["MASTER_ADDR"]) if "MASTER_ADDR" in os.environ else None
    is_outward = address and not ipaddress.ip_address(address).is_loopback
    if address and is_outward:
        store.set("outward address", address)
    if store.add("routed", 1) == size:
        store.set("all routed", "")
    store.wait(["all routed"])
    if address and not is_outward and store.check(["outward address"]):  # this is the host that holds the store
        address = _address_towards(store.get("outward address").decode())
    return os.environ.get("GLOO_SOCKET_IFNAME") or (address and _interface_with(address))


@contextlib.contextmanager
def listening_on(interface: str | None) -> Iterator[None]:
    """For the gloo groups that are made inside."""
    is_given = not interface or "GLOO_SOCKET_IFNAME" in os.environ
    with contextlib.nullcontext() if is_given else mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface):
        yield


def choose_gpu() -> None:
    """A script that starts the process group itself often leaves every rank on the first card."""
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    if bound is not None:
        torch.cuda.set_device(bound)
    elif (index := local_rank()) is not None and not (torch.cuda.is_initialized() and torch.cuda.current_device()):
        torch.cuda.set_device(index % torch.cuda.device_count())


def start_process_group(device_type: str, timeout: float | None = None) -> None:
    """Join the ranks that `torchrun` started, or in a lone process, form a group of one."""
    if device_type == "cuda":
        choose_gpu()
        # Each mesh axis has a communicator. Unless NCCL orders their kernels, two GPUs may each wait in another one.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    binding = _torch.binding_for(backend)
    limit = _torch.as_duration(timeout) if timeout else dist.constants.default_pg_timeout
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        store = dist.PrefixStore(fresh_name(store, range(size), rank, limit.total_seconds()), store)
        with listening_on(find_interface(store, size)):
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit, **binding)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **binding)
    atexit.register(_end_process_group)


def _end_process_group() -> None:
    """gloo's threads need the GIL to drop their last tensors, and abort the process if Python is ending by then."""
    if dist.is_initialized():
        dist.destroy_process_group()
    time.sleep(_EXIT_SECONDS)


def backend_for(device_type: str) -> str:
    """That of the default process group. One that has only NCCL leaves the CPU to gloo."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(",")).get(device_type, "gloo")


def is_nccl(backend: str) -> bool:
    """torch also has it under the names "nccl2" and "nccl-lazy", for two of its implementations."""
    return backend.startswith("nccl")


def make_mesh(shape: Shape, device_type: str, interface: str | None = None) -> DeviceMesh:
    """Only DTensor's own collectives run on its groups. They get the default group's timeout."""
    if math.prod(shape) != dist.get_world_size():
        raise OptionError(
            f"The mesh {shape} has {math.prod(shape)} devices, but {dist.get_world_size()} rank(s) are running. "
            f"Start {math.prod(shape)} with torchrun or autopar.launch, or pass mesh=None to use those there are."
        )
    stays_on_gloo = device_type == "cuda" and dist.get_backend() == "gloo"  # older versions would switch to NCCL
    override = dict.fromkeys(range(len(shape)), "gloo") if stays_on_gloo else None
    with listening_on(interface):
        mesh = init_device_mesh(device_type, shape, backend_override=override)  # type: ignore[arg-type]
    for group in mesh.get_all_groups():
        group.set_timeout(_torch.as_duration(_torch.default_timeout()))
    return mesh
