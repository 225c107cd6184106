"""Known devices and their hosts. docs/predictions.md gives the source of each figure."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from autopar.cost.hardware import Hardware, Link
from autopar.errors import OptionError
from autopar.util.documents import PathLike

_MEMORY_SHARE, _NVLINK_SHARE, _NETWORK_SHARE = 0.9, 0.82, 0.9  # of a data sheet's bandwidth
_FLOAT8_GAIN = 1402.6 / 794.5  # of an H100's best products in float8 over those in bf16
_SUSTAINED_SHARE = 694 / 794.5  # of an H100's best burst of products: under a long load its clock drops
_OVERLAP = 0.85  # a collective's kernel keeps the other 15% of the processors from computing
_LATENCY, _NVLINK_HOP, _PCIE_HOP, _NETWORK_HOP = 14e-6, 1.9e-6, 2.5e-6, 4e-6
_PCIE_4, _PCIE_5 = Link(_LATENCY, 14e9, _PCIE_HOP), Link(_LATENCY, 28e9, _PCIE_HOP)


class Card(NamedTuple):
    """TFLOP/s and TB/s are a data sheet's, but for sustained `products` and a burst of `attention`, in 16 bits."""

    pattern: str  # of the name that CUDA gives it
    gigabytes: int
    processors: int
    fp32: float
    tf32: float
    half: float
    products: float
    attention: float
    bandwidth: float
    inside: Link
    gigabits: float  # of network, for each card of a host


def _nvlink(gigabytes: float) -> Link:
    return Link(_LATENCY, _NVLINK_SHARE * gigabytes * 1e9, _NVLINK_HOP)


def network(gigabits: float) -> Link:
    """Between hosts that have so many Gbit/s for each of their GPUs."""
    return Link(_LATENCY, _NETWORK_SHARE * gigabits * 1e9 / 8, _NETWORK_HOP)


# The first whose pattern matches a card is taken for it.
_CARDS = {
    "a100-pcie": Card(r"\ba100\b.*pcie", 80, 108, 19.5, 156, 312, 209, 158, 1.935, _PCIE_4, 12.5),
    "a100-40gb": Card(r"\ba100\b.*40gb", 40, 108, 19.5, 156, 312, 243, 205, 1.555, _nvlink(300), 200),
    "a100": Card(r"\ba100\b", 80, 108, 19.5, 156, 312, 243, 205, 2.039, _nvlink(300), 200),
    "h100-pcie": Card(r"\bh100\b.*(pcie|nvl)", 80, 114, 51, 378, 756, 500, 211, 2.0, _PCIE_5, 12.5),
    "h100": Card(r"\bh100\b", 80, 132, 67, 495, 989, 694, 335, 3.35, _nvlink(450), 400),
    "h200": Card(r"\bg?h200\b", 141, 132, 67, 495, 989, 694, 335, 4.8, _nvlink(450), 400),
    "b200": Card(r"\bg?b200\b", 180, 148, 75, 1125, 2250, 1439, 762, 8.0, _nvlink(900), 400),
    "l40s": Card(r"\bl40s\b", 48, 142, 91.6, 183, 362, 252, 191, 0.864, _PCIE_4, 12.5),
    "rtx4090": Card(r"\brtx 4090$", 24, 128, 82.6, 82.6, 165, 165, 125, 1.008, _PCIE_4, 12.5),
}


def _preset(name: str, card: Card) -> Hardware:
    """Wider types reach the same share of their peak as 16 bits do."""
    share = 1e12 * card.products / card.half
    return Hardware(
        name,
        "cuda",
        memory=card.gigabytes * 10**9,
        flops=share * card.fp32,
        half_flops=share * card.half,
        memory_bandwidth=_MEMORY_SHARE * card.bandwidth * 1e12,
        op_seconds=6e-6,
        overlap=_OVERLAP,
        devices_per_host=8,
        inside=card.inside,
        between=network(card.gigabits),
        tf32_flops=share * card.tf32,
        attention_flops=_SUSTAINED_SHARE * card.attention * 1e12,
        peak_flops=card.half * 1e12,
        processors=card.processors,
        float8_flops=0 if name.startswith("a100") else _FLOAT8_GAIN * share * card.half,
    )


PRESETS = {
    "cpu": Hardware("cpu", "cpu", 16 * 10**9, 85e9, 85e9, 20e9, 6e-6, 0.0, 64, Link(3e-4, 1.4e9), Link(5e-4, 1e9)),
    **{name: _preset(name, card) for name, card in sorted(_CARDS.items())},
}


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def given_hardware(hardware: PathLike | Hardware | None) -> Hardware | None:
    """The option, or else the variable AUTOPAR_HARDWARE: a preset or a profile's path."""
    hardware = hardware or os.environ.get("AUTOPAR_HARDWARE") or None
    if hardware is None or isinstance(hardware, Hardware):
        return hardware
    by_letters = {_letters(name): preset for name, preset in PRESETS.items()}
    if isinstance(hardware, str) and _letters(hardware) in by_letters:
        return by_letters[_letters(hardware)]
    if not isinstance(hardware, str | os.PathLike) or not Path(hardware).expanduser().exists():
        raise OptionError(f"Unknown hardware {hardware!r}: it is no file, and the presets are {', '.join(PRESETS)}.")
    return Hardware.load(hardware)


def nearest_preset(device: str, will_measure: bool = False) -> Hardware:
    """For this machine's device. A card that has no preset keeps its name, and is warned of unless it is measured."""
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device == "cpu":
        return dataclasses.replace(PRESETS["cpu"], memory=host_memory)
    if not torch.cuda.is_available():
        return PRESETS["h100"]
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    preset = next((PRESETS[name] for name, each in _CARDS.items() if re.search(each.pattern, card.name.lower())), None)
    if preset is None:
        preset = dataclasses.replace(PRESETS["a100-pcie"], name=card.name, peak_flops=0, processors=0)
        if not will_measure:
            warnings.warn(
                f"autopar has no preset for the {card.name}, so this plan's times are those of an A100 on PCIe. Run "
                "`autopar calibrate` on it, and pass the profile as hardware=.",
                stacklevel=3,
            )
    count = torch.cuda.device_count()
    return dataclasses.replace(
        preset, memory=card.total_memory, devices_per_host=count, host_memory=host_memory // count
    )
