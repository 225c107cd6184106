"""Checks the ranks' software, their devices, the links between them and the shared folder. Call each on every rank."""

from __future__ import annotations

import math
import os
import platform
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import autopar
from autopar.cost.calibration import product_size
from autopar.cost.presets import nearest_preset
from autopar.runtime.comm.startup import is_nccl
from autopar.runtime.comm.world import World
from autopar.state.folder import require_shared
from autopar.tools.doctor.report import Finding
from autopar.util.units import format_bytes, format_seconds
from autopar.util.versions import __version__

_SETTINGS = ("NCCL_", "GLOO_", "TORCH_NCCL_", "AUTOPAR_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_SLOW = 0.5  # of the median rank's speed
_ROUNDS = 5


def seconds_of(work: Callable[[], object], world: World) -> list[float]:
    """Each round's time on this rank. The ranks start each together."""
    times, synchronize = [], torch.get_device_module(world.device).synchronize
    for _ in range(_ROUNDS):
        synchronize()
        world.exchange_status("timing a check")
        start = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - start)
    return times


def _description(world: World) -> dict[str, Any]:
    own: dict[str, object] = {"host": socket.gethostname(), "python": platform.python_version(), "autopar": __version__}
    own |= {"torch": str(torch.__version__), "backend": world.control.data.backend, "device": platform.machine()}
    if world.device.type == "cuda":
        card = torch.cuda.get_device_properties(world.device)
        own |= {"device": card.name, "card": str(card.uuid), "CUDA": torch.version.cuda}
        own |= {"NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    return own | {"interface": world.control.data.interface, "settings": settings}


def check_ranks(world: World) -> list[Finding]:
    everyone, found = world.gather_objects(_description(world)), []
    first, cards = everyone[0], dict[Any, int]()
    for rank, own in enumerate(everyone):
        for name in ("autopar", "torch", "python", "NCCL", "device"):
            if own.get(name) != first.get(name):
                verdict: Any = "warning" if name in ("python", "device") else "FAILED"
                found.append(Finding(verdict, f"Its {name} is {own.get(name)}, and rank 0's {first.get(name)}.", rank))
        other = cards.setdefault((own.get("card", rank), own["settings"].get("NCCL_HOSTID")), rank)
        if other != rank and is_nccl(own["backend"]):
            found.append(Finding("FAILED", f"It has the GPU of rank {other}. Start one rank for each GPU.", rank))
    hosts = len({own["host"] for own in everyone})
    text = f"{world.size} on {hosts} host(s); {first['device']}, torch {first['torch']}, {first['backend']}"
    return [Finding("ok", text, figures={"ranks": everyone}), *found]


def _laggards(speeds: Sequence[float], ranks: Sequence[int]) -> list[tuple[int, float]]:
    """Each of `ranks` that is much slower than the others, with its share of their speed."""
    usual = statistics.median_high(speeds[rank] for rank in ranks) if ranks else 0
    return [(rank, speeds[rank] / usual) for rank in ranks if speeds[rank] < _SLOW * usual]


def check_devices(world: World) -> list[Finding]:
    size = 512 if world.device.type == "cpu" else 2 * product_size(world)

    def prepare() -> tuple[torch.Tensor, bool, float]:
        """Small integers multiply and add exactly, in any order and precision."""
        x = torch.randint(-2, 3, (size, size), generator=torch.Generator().manual_seed(0)).float()
        expected, x = x.double() @ x.double().sum(1), x.to(world.device)
        free, total = torch.cuda.mem_get_info(world.device) if x.is_cuda else (1, 1)
        return x, (x @ x).double().sum(1).cpu().equal(expected), free / total

    x, is_right, free = world.together(prepare)
    speed = 2 * size**3 / min(seconds_of(lambda: x @ x, world))
    rights, frees, speeds = zip(*world.gather_objects((is_right, free, speed)), strict=True)
    found = [Finding("FAILED", "A matrix product comes out wrong.", rank) for rank, x in enumerate(rights) if not x]
    for rank, share in _laggards(speeds, range(world.size)):
        found.append(Finding("warning", f"It multiplies at {share:.0%} of the others' speed.", rank))
    for rank in (rank for rank, share in enumerate(frees) if share < 0.8):
        found.append(Finding("warning", f"Only {frees[rank]:.0%} of its memory is free.", rank))
    text = f"{min(speeds) / 1e9:,.0f} to {max(speeds) / 1e9:,.0f} GFLOP/s in fp32"
    return [Finding("ok", text, figures={"FLOP/s": speeds}), *found]


def check_links(world: World) -> list[Finding]:
    """Around the ring of ranks, and then through an all-reduce."""
    if world.size == 1:
        return [Finding("skipped", "There is one rank.")]
    world.reshape(world.mesh)
    group, size, count = world.group((0,), "the check of the links"), world.size, 1 << 22

    def pattern(rank: int) -> torch.Tensor:
        return (torch.arange(count, device=world.device) % 251 + rank % size).float()

    def receive() -> torch.Tensor:
        return group.shift(own, count, 1).wait()

    own, hosts = pattern(world.index), world.gather_objects(socket.gethostname())
    has_arrived = receive().equal(pattern(world.index - 1))
    is_summed = group.all_reduce(own).wait().equal(size * pattern(0) + size * (size - 1) // 2)
    speed = own.nbytes / min(seconds_of(receive, world))
    latency = min(seconds_of(lambda: group.all_reduce(own[:1]).wait(), world))
    arrivals, sums, speeds = zip(*world.gather_objects((has_arrived, is_summed, speed)), strict=True)
    found = []
    for rank in range(size):
        if not arrivals[rank]:
            found.append(Finding("FAILED", f"What rank {(rank - 1) % size} has sent it has arrived changed.", rank))
        if not sums[rank]:
            found.append(Finding("FAILED", "An all-reduce has given it a wrong sum.", rank))
    # A rank's time includes its send, so both ends of a link between hosts count as such.
    crossing = [rank for rank in range(size) if len({hosts[rank - 1], hosts[rank], hosts[(rank + 1) % size]}) > 1]
    for alike in (crossing, sorted({*range(size)} - {*crossing})):
        for rank, share in _laggards(speeds, alike):
            found.append(Finding("warning", f"Its links to its neighbours run at {share:.0%} of others' speed.", rank))
    text = f"{format_bytes(min(speeds))}/s to {format_bytes(max(speeds))}/s; an all-reduce in {format_seconds(latency)}"
    return [Finding("ok", text, figures={"bytes/s": speeds, "latency": latency}), *found]


def check_folder(world: World, folder: Path, timeout: float) -> list[Finding]:
    """A checkpoint goes there and comes back."""
    require_shared(folder, world)
    scratch = Path(world.on_first(lambda: tempfile.mkdtemp(prefix="autopar-doctor-", dir=folder.absolute())))
    try:
        options: dict[str, Any] = {
            "strategy": "zero3",
            "hardware": nearest_preset(world.device.type, will_measure=True),
            "timeout": timeout,
        }
        saved, loaded = (autopar.autoparallelize(torch.nn.Linear(8, 8 * world.size), **options) for _ in range(2))
        autopar.save(scratch, saved)
        autopar.load(scratch, loaded)
        pairs = zip(saved.parameters(), loaded.parameters(), strict=True)
        outcomes = world.gather_objects(math.prod(a.equal(b) for a, b in pairs))
    finally:
        if world.is_first:
            shutil.rmtree(scratch, ignore_errors=True)
    found = [Finding("FAILED", "A checkpoint has come back changed.", rank) for rank, x in enumerate(outcomes) if not x]
    return found or [Finding("ok", f"{folder} is shared, and has {format_bytes(shutil.disk_usage(folder).free)} free")]
