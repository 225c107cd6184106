"""Measures the hardware. All ranks work at once, as they do in a step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import socket
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autopar import _torch
from autopar.cost.hardware import Hardware, Link, nearest_preset
from autopar.errors import FileError
from autopar.runtime.collectives import Group
from autopar.runtime.world import World

_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class _Bench:
    def __init__(self, world: World, repeats: int) -> None:
        self.world, self.repeats, self.cpu = world, repeats, world.device.type == "cpu"

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.world.device)

    def seconds(self, work: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> float:
        """The median time, averaged over the ranks. The first run warms up."""
        times = []
        for _ in range(self.repeats + 1):
            self.world.gather_numbers([0])
            before()
            start = time.perf_counter()
            work()
            if not self.cpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.mean(self.world.gather_objects(statistics.median(times[1:])))

    def flops(self, dtype: torch.dtype) -> float:
        size = 4096 if not self.cpu else 512 if dtype == torch.float32 else 192
        x, out = self.zeros(size, size, dtype=dtype) + 1, self.zeros(size, size, dtype=dtype)
        return 2 * size**3 / self.seconds(lambda: torch.mm(x, x, out=out))

    def memory_bandwidth(self) -> float:
        x, y = (self.zeros(1 << (21 if self.cpu else 26)) for _ in range(2))
        return 3 * x.nbytes / self.seconds(lambda: x.add_(y))

    def op_seconds(self) -> float:
        """Of a few different operators, forward and backward, with the caches as cold as a product leaves them."""
        x, large = self.zeros(2, 4).requires_grad_(), self.zeros(1 << 20)

        def work() -> None:
            y = x
            for _ in range(4):
                y = (y * x).t().reshape(2, 4).tanh() + x
            y.sum().backward()

        return self.seconds(work, large.zero_) / 42

    def link(self, group: Group, kind: str) -> Link:
        def run(x: torch.Tensor) -> None:
            counts = [len(x) // group.size] * group.size
            if kind == "all_reduce":
                group.all_reduce(x, owned=True).wait()
            elif kind == "all_gather":
                group.all_gather(x[: counts[0]], counts).wait()
            else:
                (
                    group.reduce_scatter(x, counts) if kind == "reduce_scatter" else group.all_to_all(x, counts, counts)
                ).wait()

        small, large = (
            self.zeros(group.size * -(-count // group.size)) for count in (256, 1 << (19 if self.cpu else 24))
        )
        latency, total = (self.seconds(functools.partial(run, x)) for x in (small, large))
        sent = large.nbytes * (1 - 1 / group.size) * (2 if kind == "all_reduce" else 1)
        return Link(_rounded(latency), _rounded(sent / max(total - latency, total / 4)))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def calibrate(world: World, brief: bool = False) -> Hardware:
    """Call it on every rank. Links that this mesh does not have keep the nearest preset's figures."""
    bench, preset = _Bench(world, 3 if brief else 15), nearest_preset(world.device.type)
    hosts = world.gather_objects(socket.gethostname())
    per_host = hosts.count(hosts[0])
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(world.device.type, enabled=False),
        _torch.real_tensors(),
    ):
        measured = tuple(
            {kind: bench.link(world.group((axis,), "calibration"), kind) for kind in _KINDS} if size > 1 else {}
            for axis, size in enumerate(world.mesh)
        )
        figures: dict[str, Any] = {
            "flops": _rounded(bench.flops(torch.float32)),
            "half_flops": _rounded(bench.flops(torch.bfloat16)),
            "memory_bandwidth": _rounded(bench.memory_bandwidth()),
            "op_seconds": _rounded(bench.op_seconds()),
        }
    links = [
        Link(
            *(statistics.median_low(getattr(link, name) for link in axis.values()) for name in ("latency", "bandwidth"))
        )
        for axis in measured
        if axis
    ]
    return dataclasses.replace(
        preset,
        name=f"{preset.name}, measured",
        memory=world.on_first(lambda: preset.memory),
        devices_per_host=per_host if world.size > 1 else preset.devices_per_host,
        inside=links[-1] if links else preset.inside,
        between=links[0] if per_host < world.size else preset.between,
        mesh=world.mesh,
        measured=measured,
        **figures,
    )


def _cache_file(world: World) -> Path:
    network = [os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MASTER_ADDR")]
    device = nearest_preset(world.device.type).name
    key = socket.gethostname(), network, device, world.mesh, torch.get_num_threads(), torch.__version__
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "autopar"
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def detect(world: World) -> Hardware:
    """A brief measurement, which the first rank keeps for later runs."""

    def cached() -> Hardware | None:
        with contextlib.suppress(FileError):
            return Hardware.load(_cache_file(world))
        return None

    if (hardware := world.on_first(cached)) is None:
        hardware = calibrate(world, brief=True)
        if world.is_first:
            with contextlib.suppress(FileError):  # the folder may be read-only
                hardware.save(_cache_file(world))
    return hardware
