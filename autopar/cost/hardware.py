"""What the planner knows about devices and the links between them."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass

import torch

from autopar.errors import OptionError
from autopar.layout import Shape


@dataclass(frozen=True)
class Link:
    latency: float  # seconds for a collective of almost no bytes
    bandwidth: float  # bytes that a rank sends per second


@dataclass(frozen=True)
class Hardware:
    name: str
    device: str
    memory: int  # bytes per rank
    flops: float  # per second, in fp32 matmuls
    half_flops: float  # the same in bf16 or fp16
    memory_bandwidth: float
    op_seconds: float  # to dispatch one operator
    overlap: float  # the share of the parameters' traffic that hides behind compute
    devices_per_host: int
    inside: Link
    between: Link

    def link(self, mesh: Shape, axes: tuple[int, ...]) -> Link:
        """Ranks fill hosts in order, so the last axes are the ones inside a host."""
        spans = math.prod(mesh[min(axes) :])
        inside = math.prod(mesh) <= self.devices_per_host or self.devices_per_host % spans == 0
        return self.inside if inside else self.between

    def bucket_bytes(self, mesh: Shape) -> int:
        """Large enough that a collective's latency hardly counts, and small enough to overlap."""
        link = self.link(mesh, (0,))
        return min(round(20 * link.latency * link.bandwidth), 64 << 20)


def _gpu(
    name: str, gigabytes: int, fp32: float, half: float, bandwidth: float, nvlink: float, network: float
) -> Hardware:
    """From a data sheet's peaks, of which real kernels reach about these shares."""
    return Hardware(
        name,
        "cuda",
        memory=gigabytes * 10**9,
        flops=0.8 * fp32 * 1e12,
        half_flops=0.7 * half * 1e12,
        memory_bandwidth=0.8 * bandwidth * 1e12,
        op_seconds=6e-6,
        overlap=0.7,
        devices_per_host=8,
        inside=Link(15e-6, 0.8 * nvlink * 1e9),
        between=Link(40e-6, 0.9 * network * 1e9),
    )


PRESETS = {
    "cpu": Hardware("cpu", "cpu", 16 * 10**9, 85e9, 85e9, 20e9, 6e-6, 0.0, 64, Link(3e-4, 1.4e9), Link(5e-4, 1e9)),
    "a100": _gpu("a100", 80, fp32=19.5, half=312, bandwidth=2.039, nvlink=300, network=25),
    "h100": _gpu("h100", 80, fp32=67, half=989, bandwidth=3.35, nvlink=450, network=50),
    "h200": _gpu("h200", 141, fp32=67, half=989, bandwidth=4.8, nvlink=450, network=50),
    "b200": _gpu("b200", 180, fp32=75, half=2250, bandwidth=8.0, nvlink=900, network=50),
}


def find_hardware(hardware: str | Hardware | None, device: str) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if hardware is not None:
        if hardware not in PRESETS:
            raise OptionError(f"Unknown hardware {hardware!r}. The presets are {', '.join(PRESETS)}.")
        return PRESETS[hardware]
    if device == "cpu":
        return dataclasses.replace(PRESETS["cpu"], memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if not torch.cuda.is_available():
        return PRESETS["h100"]
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    preset = next((preset for name, preset in PRESETS.items() if name in card.name.lower()), PRESETS["a100"])
    return dataclasses.replace(preset, memory=card.total_memory, devices_per_host=torch.cuda.device_count())
