"""Measures the hardware. All ranks work at once, as they do in a step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch

from autopar import _torch
from autopar.cost.hardware import Hardware, Link
from autopar.cost.presets import nearest_preset
from autopar.errors import FileError
from autopar.ir.layout import PARTIAL, REPLICATED, Placement, Split, local_shape
from autopar.runtime.comm.collectives import Group
from autopar.runtime.comm.world import World
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.step import Step
from autopar.util.scopes import temporarily
from autopar.util.versions import __version__

# Less overlap than this cannot be told from noise, and the last bucket never hides.
_LEAST_OVERLAP, _MOST_OVERLAP = 0.5, 0.8
_LONG_SECONDS = 0.01  # for one product of a measurement
_SPIN_SECONDS, _LEAST_SHARE = 0.1, 0.7
_DISTURBED: dict[Path, Hardware] = {}  # these serve this process alone
_KINDS: dict[str, tuple[Placement, Placement]] = {
    "all_reduce": (PARTIAL, REPLICATED),
    "all_gather": (Split(0), REPLICATED),
    "reduce_scatter": (PARTIAL, Split(0)),
    "all_to_all": (Split(0), Split(1)),
}


def product_size(world: World) -> int:
    """The side of a square product that is long enough to time: 4,096, or less on a slow device."""
    if world.device.type == "cpu":
        return 384

    def seconds(x: torch.Tensor) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.mm(x, x)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    size = 128
    while (
        size < 4096
        and min(seconds(torch.ones(2 * size, 2 * size, device=world.device)) for _ in range(3)) < _LONG_SECONDS
    ):
        size *= 2
    return max(world.gather_objects(size))


class _Bench:
    """Times work as it occurs in a training step: once, between matmuls, and with the caches cold."""

    def __init__(self, world: World) -> None:
        self.world, self.cpu = world, world.device.type == "cpu"
        self.size = product_size(world)
        self.flops = 6 * self.size**3  # of one `_multiply`
        self._stream = self._ones(2, 1 << 21 if self.cpu else 4 * self.size**2)
        self._weights = self._ones(4, self.size, self.size)
        self._halves = self._ones(2, *[128 if self.cpu else self.size] * 2).bfloat16()
        self._rows = self._ones(2, 8, 16).requires_grad_()

    def _ones(self, *shape: int) -> torch.Tensor:
        return torch.ones(shape, device=self.world.device)

    def _seconds(self, work: Callable[[], object]) -> float:
        synchronize = (lambda: None) if self.cpu else torch.cuda.synchronize
        synchronize()
        start = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - start

    def _multiply(self) -> object:
        """The three matmuls of a linear's forward and backward, each with its transposes."""
        a, b, c, d = self._weights
        return a @ b.T, c @ d, b.T @ c

    def products(self, precision: str = "ieee") -> float:
        """Seconds for each FLOP."""
        with temporarily(torch.backends.cuda.matmul, "fp32_precision", precision):
            return self._seconds(self._multiply) / self.flops

    def attention(self) -> float:
        """Seconds for each FLOP of a causal one, whose backward has two and a half times those of its forward."""
        x = self._ones(1, 32, self.size, 128).bfloat16().requires_grad_()

        def work() -> None:
            torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True), x, x)

        return self._seconds(work) / (3.5 * 2 * x.numel() * self.size)

    def half_products(self) -> float:
        a, b = self._halves
        return self._seconds(lambda: a @ b.T) / (2 * len(a) ** 3)

    def stream(self) -> float:
        """Seconds for each byte of memory traffic."""
        x, y = self._stream
        return self._seconds(lambda: x.add_(y)) / (3 * x.nbytes)

    def operator(self) -> float:
        """Seconds for one operator on a tiny tensor, out of ten different ones forward and backward."""

        def work() -> None:
            x = self._rows
            y = torch.nn.functional.layer_norm(x * x, [16]).transpose(0, 1).reshape(16, 16)
            torch.autograd.grad((torch.nn.functional.silu(y.mm(y)) + y).softmax(-1).tanh().sum(), x)

        return self._seconds(work) / 24

    def collective(self, group: Group, kind: str, large: bool) -> float:
        """Seconds that the runtime's own reshard takes after some matmuls, including the wait for slower ranks."""
        count, repeats = (self.large_elements(group), 1) if large else (group.size**2 * 64, 4)
        shape, mesh = (group.size, count // group.size), self.world.mesh
        source, target = (tuple(x if at in group.axes else REPLICATED for at in range(len(mesh))) for x in _KINDS[kind])
        reshard, total = LocalReshard([Move.between(source, target, shape, mesh)], group.label), 0.0
        for _ in range(repeats):
            x = self._ones(*local_shape(source, shape, mesh, self.world.coordinate))
            self.products()
            total += self._seconds(functools.partial(reshard, Step(self.world), x))
        return total / repeats

    def overlap(self, group: Group, alone: float, run: float) -> float:
        """The share of a large all-reduce that matmuls hide. It takes `alone` seconds, and `_multiply` takes `run`."""
        x = self._ones(self.large_elements(group))

        def compute() -> None:
            for _ in range(math.ceil(1.5 * alone / run)):
                self._multiply()

        def both() -> None:
            pending = group.all_reduce(x, owned=True)
            compute()
            pending.wait()

        seconds = self.means({work: functools.partial(self._seconds, work) for work in (compute, both)}, 6, 3)
        share = round(1 - (seconds[both] - seconds[compute]) / alone, 1)
        return min(share, _MOST_OVERLAP) if share >= _LEAST_OVERLAP else 0.0

    def large_elements(self, group: Group) -> int:
        return group.size**2 * -(-max(1 << 20, self.size**2) // group.size**2)

    def means(self, probes: dict[object, Callable[[], float]], rounds: int, kept: int) -> dict[object, float]:
        """The probes take turns, so that a busy moment hits all alike. Each one's fastest rounds are `kept`."""
        times = []
        for _ in range(rounds):
            for probe in probes.values():
                self.world.exchange_status("measuring the hardware")
                times.append(probe())
        slowest = np.max(self.world.gather_objects(times), 0).reshape(rounds, -1)
        return dict(zip(probes, np.sort(slowest, 0)[:kept].mean(0).tolist(), strict=True))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _measure(world: World, brief: bool) -> tuple[dict[str, Any], tuple[dict[str, Link], ...]]:
    bench, groups = _Bench(world), [world.group((axis,), "calibration") for axis in range(len(world.mesh))]
    probes: dict[Any, Callable[[], float]] = {
        "memory_bandwidth": bench.stream,
        "op_seconds": bench.operator,
        "flops": bench.products,
        "half_flops": bench.half_products,
    }
    if not bench.cpu:
        probes |= {"tf32_flops": functools.partial(bench.products, "tf32"), "attention_flops": bench.attention}
    names = [*probes]
    for key in itertools.product((group for group in groups if group.size > 1), _KINDS, (False, True)):
        probes[key] = functools.partial(bench.collective, *key)
    # A brief measurement is cached, so it keeps fewer of its rounds, in case the machine was busy for a moment.
    seconds = bench.means(probes, *((14, 6) if brief else (32, 24)))

    def link(group: Group, kind: str) -> Link:
        latency, total = seconds[group, kind, False], seconds[group, kind, True]
        passes = {"all_reduce": 2, "all_to_all": 1 / group.size}.get(kind, 1)
        sent = 4 * bench.large_elements(group) * (1 - 1 / group.size) * passes
        return Link(_rounded(latency), _rounded(sent / max(total - latency, total / 4)))

    in_tf32 = not bench.cpu and _torch.multiplies_in_tf32()
    figures = {name: _rounded(seconds[name] if name == "op_seconds" else 1 / seconds[name]) for name in names}
    if not bench.cpu:  # the model of time adds a product's memory traffic, which the measurement holds already
        for name, itemsize in (("flops", 4), ("tf32_flops", 4), ("half_flops", 2)):
            traffic = 3 * itemsize / (2 * bench.size) * seconds["memory_bandwidth"]
            figures[name] = _rounded(1 / max(seconds[name] - traffic, seconds[name] / 2))
    if group := next((group for group in groups if group.size > 1), None):
        figures["overlap"] = bench.overlap(
            group, seconds[group, "all_reduce", True], bench.flops * seconds["tf32_flops" if in_tf32 else "flops"]
        )
    return figures, tuple({kind: link(group, kind) for kind in _KINDS if group.size > 1} for group in groups)


def calibrate(world: World, brief: bool = False) -> Hardware:
    """Call it on every rank. Links that this mesh does not have keep the nearest preset's figures."""
    preset, per_host = nearest_preset(world.device.type, will_measure=True), world.ranks_per_host
    no_autocast = torch.autocast(world.device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, _torch.real_tensors():
        figures, measured = _measure(world, brief)
    axes = [axis.values() for axis in measured if axis]
    links = [Link(median_low(x.latency for x in axis), median_low(x.bandwidth for x in axis)) for axis in axes]
    hardware = dataclasses.replace(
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
    if world.device.type == "cpu" or per_host == world.size:
        return hardware
    # Ranks of one host that are on the measured axis have used their network cards together.
    cards = hardware.members_per_host(world.mesh, (next(axis for axis, size in enumerate(world.mesh) if size > 1),))
    return dataclasses.replace(hardware, between=Link(links[0].latency, links[0].bandwidth / cards))


def _cache_file(world: World) -> Path:
    network = [os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MASTER_ADDR")]
    device = nearest_preset(world.device.type, will_measure=True).name
    key = (
        socket.gethostname(),
        network,
        device,
        world.mesh,
        world.ranks_per_host,
        torch.get_num_threads(),
        torch.__version__,
        __version__,
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "autopar"
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _is_busy(world: World) -> bool:
    """Whether a rank gets much less of a core than its host's ranks leave it."""
    world.exchange_status("measuring the hardware")
    start, used = time.perf_counter(), time.thread_time()
    while time.perf_counter() < start + _SPIN_SECONDS:
        pass
    share = (time.thread_time() - used) / (time.perf_counter() - start)
    return any(world.gather_objects(share < _LEAST_SHARE * min((os.cpu_count() or 1) / world.ranks_per_host, 1)))


def detect(world: World) -> Hardware:
    """A brief measurement. The first rank keeps it for later runs, unless something else was running meanwhile."""

    def cached() -> Hardware | None:
        with contextlib.suppress(FileError):
            return Hardware.load(_cache_file(world))
        return _DISTURBED.get(_cache_file(world))

    if (hardware := world.on_first(cached)) is None:
        was_busy = _is_busy(world)
        hardware = calibrate(world, brief=True)
        if _is_busy(world) or was_busy:
            hardware = dataclasses.replace(hardware, name=f"{hardware.name} while the machine was busy")
            _DISTURBED[_cache_file(world)] = hardware
        elif world.is_first:
            with contextlib.suppress(FileError):  # the folder may be read-only
                hardware.save(_cache_file(world))
    return hardware
