"""What the planner knows about devices and the links between them."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autopar.errors import OptionError
from autopar.ir.layout import Shape
from autopar.util.documents import Field, PathLike, read_document, write_document
from autopar.util.units import parse_bytes

VERSION, MAX_FILE_BYTES = 1, 1 << 20
_CONTEXT_BYTES, _GAPS = 1.5e9, 0.08  # allowances, not measurements


@dataclass(frozen=True)
class Link:
    """The alpha-beta model of a connection between ranks."""

    latency: float  # seconds for a collective of almost no bytes
    bandwidth: float  # bytes that a rank sends per second


@dataclass(frozen=True)
class Hardware:
    """A preset or a measured profile: the figures that the cost model reads."""

    name: str
    device: str
    memory: int  # bytes per rank
    flops: float  # per second, in fp32 matmuls
    half_flops: float  # the same in bf16 or fp16
    memory_bandwidth: float
    op_seconds: float  # to dispatch one operator
    overlap: float  # the share of the parameters' communication that overlaps with compute
    devices_per_host: int
    inside: Link  # a host
    between: Link  # hosts
    # What `autopar calibrate` measured on a mesh of this shape: for each axis, each collective's link.
    mesh: Shape = ()
    measured: tuple[Mapping[str, Link], ...] = ()

    @property
    def usable_memory(self) -> int:
        """For tensors. On a GPU the context and NCCL's buffers need room too, and the allocator leaves gaps."""
        reserve = 0 if self.device == "cpu" else min(_CONTEXT_BYTES + _GAPS * self.memory, self.memory / 4)
        return self.memory - round(reserve)

    def link(self, mesh: Shape, axes: tuple[int, ...], kind: str = "") -> Link:
        """Ranks fill hosts in order, so the last axes are the ones inside a host."""
        if mesh == self.mesh and len(axes) == 1 and kind in self.measured[axes[0]]:
            return self.measured[axes[0]][kind]
        spans = math.prod(mesh[min(axes) :])
        inside = math.prod(mesh) <= self.devices_per_host or self.devices_per_host % spans == 0
        return self.inside if inside else self.between

    def rate(self, itemsize: int) -> float:
        """FLOPs per second in matmuls whose elements have `itemsize` bytes."""
        return self.half_flops if itemsize < 4 else self.flops

    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"mesh": [*self.mesh], "measured": [*dataclasses.asdict(self)["measured"]]}

    def save(self, path: PathLike) -> None:
        write_document(path, "hardware", VERSION, self.fields())

    @staticmethod
    def load(path: PathLike) -> Hardware:
        return Hardware.read(read_document(path, "hardware", VERSION, MAX_FILE_BYTES))

    @staticmethod
    def read(root: Field) -> Hardware:
        def link(field: Field) -> Link:
            return Link(field.only(["latency", "bandwidth"])["latency"].number(0, 1e3), field["bandwidth"].number(1))

        root.only(["format", "version", *(field.name for field in dataclasses.fields(Hardware))])
        if (memory := parse_bytes(root["memory"].value)) is None:
            raise root["memory"].error('must be a number of bytes, or text such as "80GB"')
        mesh = root.optional("mesh", lambda field: tuple(size.count(1) for size in field.items())) or ()
        axes = root["measured"].items(len(mesh)) if mesh else []
        return Hardware(
            name=root["name"].text(),
            device=root["device"].text("cpu", "cuda"),
            memory=memory,
            flops=root["flops"].number(1),
            half_flops=root["half_flops"].number(1),
            memory_bandwidth=root["memory_bandwidth"].number(1),
            op_seconds=root["op_seconds"].number(0, 1),
            overlap=root["overlap"].number(0, 1),
            devices_per_host=root["devices_per_host"].count(1),
            inside=link(root["inside"]),
            between=link(root["between"]),
            mesh=mesh,
            measured=tuple({kind: link(field) for kind, field in axis.entries()} for axis in axes),
        )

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


def given_hardware(hardware: PathLike | Hardware | None) -> Hardware | None:
    """The option, or else the variable AUTOPAR_HARDWARE: a preset or a profile's path."""
    hardware = hardware or os.environ.get("AUTOPAR_HARDWARE") or None
    if hardware is None or isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, str) and hardware.lower() in PRESETS:
        return PRESETS[hardware.lower()]
    if not isinstance(hardware, str | os.PathLike) or not Path(hardware).expanduser().exists():
        raise OptionError(f"Unknown hardware {hardware!r}: it is no file, and the presets are {', '.join(PRESETS)}.")
    return Hardware.load(hardware)


def nearest_preset(device: str) -> Hardware:
    if device == "cpu":
        return dataclasses.replace(PRESETS["cpu"], memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if not torch.cuda.is_available():
        return PRESETS["h100"]
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    preset = next((preset for name, preset in PRESETS.items() if name in card.name.lower()), PRESETS["a100"])
    return dataclasses.replace(preset, memory=card.total_memory, devices_per_host=torch.cuda.device_count())
