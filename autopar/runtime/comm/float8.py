"""Casts to float8 as torchao's training recipes do, by a scale that all ranks agree on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.runtime.comm.collectives import Group

_SMALLEST_PEAK = 1e-12
WIRE_SCALING = "autopar_float8"  # an attribute of a parameter that its model has asked to have gathered in float8


class Scaling(NamedTuple):
    dtype: torch.dtype
    by_line: bool = False  # each row or column that a product sums over has a scale of its own
    is_power_of_two: bool = False

    def scale_for(self, peak: Tensor) -> Tensor:
        scale = (torch.finfo(self.dtype).max / peak.double().clamp(min=_SMALLEST_PEAK)).float()
        return torch.exp2(torch.floor(torch.log2(scale))) if self.is_power_of_two else scale

    def quantize(self, x: Tensor, scale: Tensor) -> Tensor:
        limit, scale = torch.finfo(self.dtype).max, scale if scale.ndim else scale.expand([1] * x.ndim)
        return (x * scale).float().clamp_(-limit, limit).to(self.dtype)


def largest(x: Tensor, dim: int | None = None) -> Tensor:
    """The largest magnitude in fp32: of all entries, or of each line along `dim`."""
    if not x.numel():
        return x.new_zeros(() if dim is None else (*x.shape[:dim], 1, *x.shape[dim + 1 :]), dtype=torch.float32)
    least, most = torch.aminmax(x) if dim is None else torch.aminmax(x, dim=dim, keepdim=True)
    return torch.maximum(-least, most).float()


def largest_on_any_rank(peaks: Tensor, group: Group | None) -> Tensor:
    if group is None or group.size == 1 or not peaks.numel():
        return peaks
    everyone = group.all_gather(peaks.flatten(), [peaks.numel()] * group.size).wait()
    return everyone.view(group.size, *peaks.shape).amax(0)


class Float8Wire:
    """Weights travel as float8, and are widened on arrival. A layer that casts them gets the same 8 bits again."""

    def __init__(self, everyone: Group, shards: Sequence[Tensor], scalings: Sequence[Scaling | None]) -> None:
        chosen = {at: scaling for at, scaling in enumerate(scalings) if scaling}
        peaks = largest_on_any_rank(torch.stack([largest(shards[at].detach()) for at in chosen]), everyone)
        self.shards = [*shards]
        self._widenings = {}
        for (at, scaling), peak in zip(chosen.items(), peaks, strict=True):
            scale = scaling.scale_for(peak)
            self.shards[at] = scaling.quantize(shards[at].detach(), scale).view(torch.uint8)
            self._widenings[at] = scaling.dtype, scale, shards[at].dtype

    def widened(self, arrived: list[Tensor]) -> list[Tensor]:
        for at, (narrow, scale, wide) in self._widenings.items():
            arrived[at] = arrived[at].view(narrow).float().div_(scale).to(wide)
        return arrived
