"""What the planner knows about devices and the links between them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autopar import _torch
from autopar.ir.layout import Shape
from autopar.util.documents import Field, PathLike, read_document, write_document
from autopar.util.units import parse_bytes

VERSION, MAX_FILE_BYTES = 1, 1 << 20
_CONTEXT_BYTES, _GAPS = 1.5e9, 0.08  # allowances, not measurements
_USUAL_HOST_MEMORY = 3.2  # times that of its GPUs, as NVIDIA's DGX hosts have it
_USABLE_HOST_SHARE = 0.85
_RINGS = ("all_gather", "reduce_scatter", "all_reduce")
_LATER_FIELDS = ("tf32_flops", "attention_flops", "peak_flops", "float8_flops")  # the first release wrote none of these


@dataclass(frozen=True)
class Link:
    """The alpha-beta model of a connection between ranks."""

    latency: float  # seconds for a collective of almost no bytes
    bandwidth: float  # bytes that a rank sends per second
    hop: float = 0  # further seconds for each step around a ring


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
    between: Link  # hosts, through one rank's share of its host's network cards
    # What `autopar calibrate` measured on a mesh of this shape: for each axis, each collective's link.
    mesh: Shape = ()
    measured: tuple[Mapping[str, Link], ...] = ()
    # These are 0 where they are not known.
    tf32_flops: float = 0
    attention_flops: float = 0  # in a fused attention kernel, in 16 bits
    peak_flops: float = 0  # the data sheet's in 16 bits, which MFU refers to
    processors: int = 0  # among which a product's tiles are shared
    float8_flops: float = 0
    host_memory: int = 0  # a device's share of its host's, in bytes

    @property
    def usable_memory(self) -> int:
        """For tensors. On a GPU the context and NCCL's buffers need room too, and the allocator leaves gaps."""
        reserve = 0 if self.device == "cpu" else min(_CONTEXT_BYTES + _GAPS * self.memory, self.memory / 4)
        return self.memory - round(reserve)

    def usable_host_memory(self, num_ranks: int) -> float:
        """For what each of so many ranks offloads."""
        per_device = _USABLE_HOST_SHARE * (self.host_memory or _USUAL_HOST_MEMORY * self.memory)
        return per_device * max(self.devices_per_host / num_ranks, 1)

    def members_per_host(self, mesh: Shape, axes: tuple[int, ...]) -> int:
        """Of the ranks along `axes`. Ranks fill hosts in order, so the last axes are the ones inside a host."""
        steps = ((mesh[axis], math.prod(mesh[axis + 1 :])) for axis in {*axes})
        return math.prod(min(size, max(self.devices_per_host // step, 1)) for size, step in steps)

    def link(self, mesh: Shape, axes: tuple[int, ...], kind: str = "") -> Link:
        """For one kind of collective among the ranks along `axes`. Without a `kind`, from one of them to another."""
        if mesh == self.mesh and len(axes) == 1 and kind in self.measured[axes[0]]:
            return self.measured[axes[0]][kind]
        spans, ranks = math.prod(mesh[min(axes) :]), math.prod(mesh[axis] for axis in {*axes})
        is_inside = math.prod(mesh) <= self.devices_per_host or self.devices_per_host % spans == 0
        near, far = self.inside, self.inside if is_inside else self.between
        if self.device == "cpu" or ranks == 1 or kind not in (*_RINGS, "all_to_all"):
            return far
        local = ranks if is_inside else min(self.members_per_host(mesh, axes), ranks - 1)
        if kind == "all_to_all":  # each rank's own card carries what leaves its host
            crossing = (ranks - local) / (ranks - 1)
            return Link(far.latency + far.hop, 1 / max(crossing / far.bandwidth, (1 - crossing) / near.bandwidth))
        # NCCL runs several rings, each of which leaves a host through another member's card.
        hosts = math.ceil(ranks / local)
        hops = (ranks - hosts) * near.hop + (hosts - 1) * far.hop
        if kind == "all_reduce":  # twice around the ring, or up and down a tree of hosts
            hops = 2 * min(hops, (local - 1) * near.hop + 2 * math.log2(hosts) * far.hop)
        return Link(far.latency + hops, min(near.bandwidth, local * far.bandwidth))

    def rate(self, itemsize: int, convolves: bool = False) -> float:
        """FLOPs per second in matmuls whose elements have `itemsize` bytes. cuDNN has its own switch for TF32."""
        if convolves and itemsize == 4 and self.tf32_flops and _torch.convolves_in_tf32():
            return self.tf32_flops
        return self.half_flops if itemsize < 4 else self.flops

    def attention_rate(self, itemsize: int) -> float:
        """Wider types are taken to lose as much against their products as 16 bits do."""
        return self.rate(itemsize) * (self.attention_flops / self.half_flops or 1)

    def as_torch_is_set(self) -> Hardware:
        """With the rate of TF32 for that of fp32, if the script has allowed it."""
        uses_tf32 = self.tf32_flops and _torch.multiplies_in_tf32()
        return dataclasses.replace(self, flops=self.tf32_flops) if uses_tf32 else self

    def fields(self) -> dict[str, Any]:
        """Without what is not known, so that a profile of the first release is written as it was read."""

        def known(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                key: value
                for key, value in pairs
                if value or key not in (*_LATER_FIELDS, "processors", "host_memory", "hop")
            }

        fields = dataclasses.asdict(self, dict_factory=known)
        return fields | {"mesh": [*self.mesh], "measured": [*fields["measured"]]}

    def save(self, path: PathLike) -> None:
        write_document(path, "hardware", VERSION, self.fields())

    @staticmethod
    def load(path: PathLike) -> Hardware:
        return Hardware.read(read_document(path, "hardware", VERSION, MAX_FILE_BYTES))

    @staticmethod
    def read(root: Field) -> Hardware:
        def link(field: Field) -> Link:
            hop = field.only(["latency", "bandwidth", "hop"]).optional("hop", lambda x: x.number(0, 1e3)) or 0
            return Link(field["latency"].number(0, 1e3), field["bandwidth"].number(1), hop)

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
            processors=root.optional("processors", Field.count) or 0,
            host_memory=root.optional("host_memory", Field.count) or 0,
            **{name: root.optional(name, _rate_or_zero) or 0 for name in _LATER_FIELDS},
        )

    def bucket_bytes(self, mesh: Shape) -> int:
        """Large enough that a collective's latency hardly counts, and small enough to overlap."""
        link, ring = self.link(mesh, (0,)), self.link(mesh, (0,), "" if self.device == "cpu" else "all_gather")
        usual = min(20 * link.latency * link.bandwidth, 64 << 20)
        return round(max(usual, min(2 * ring.latency * ring.bandwidth, 256 << 20)))


def _rate_or_zero(field: Field) -> float:
    return field.number() and field.number(1)
