"""Two ranks that talk over a 1 Gbit link between network namespaces. Making those needs root."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import uuid

import common
import torch.distributed as dist


@contextlib.contextmanager
def _namespaces():
    names = [f"ap{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [f"ip netns add {name}" for name in names]
    commands.append(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands.append(f"ip -n {name} addr add 10.77.0.{number}/24 dev wire")
        commands += [f"ip -n {name} link set {device} up" for device in ("wire", "lo")]
        commands.append(f"tc -n {name} qdisc add dev wire root tbf rate 1gbit burst 128kb latency 50ms")
    try:
        for command in commands:
            try:
                subprocess.run(command.split(), check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError) as error:
                sys.exit(f"Cannot make network namespaces here: {error}")
        yield names
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True)


def _behind_the_link(names, folder, fn, args):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    with open(f"/run/netns/{names[rank]}") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise OSError("Cannot enter the network namespace.")
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    return fn(*args)


def launch(fn, ranks, *args):
    assert ranks == 2, "the link joins two ranks"
    with _namespaces() as names, tempfile.TemporaryDirectory() as folder:
        return common.launch(_behind_the_link, 2, names, folder, fn, args)
