"""Checksums by which ranks compare tensors without sending them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar import _torch

_COLUMNS, _MIXER = 1021, 0x2545F4914F6CDD1D


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Numbers that differ, short of a rare collision, if any element differs or two change places.

    The host synchronizes with the GPU once, and not for each tensor.
    """
    sums = [*map(_checksum, tensors)]
    pending = [x for x in sums if isinstance(x, Tensor)]
    read = iter(torch.stack([x.to(pending[0].device) for x in pending]).tolist() if pending else ())
    return [next(read) if isinstance(x, Tensor) else x for x in sums]


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in order, in a dtype that every backend can send."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone element may have any stride


def joint_checksum(tensors: Sequence[Tensor], start: Tensor) -> Tensor:
    """One number for all these tensors, which stays on the device of `start`."""
    for tensor in filter(Tensor.numel, tensors):
        start = start * _MIXER + _on_device(_bytes_of(tensor))
    return start


def _bytes_of(tensor: Tensor) -> Tensor:
    parts = [tensor] if tensor.layout is torch.strided else _torch.sparse_parts(tensor.detach())
    return as_bytes(tensor) if len(parts) == 1 else torch.cat([*map(as_bytes, parts)])


def _checksum(tensor: Tensor) -> int | Tensor:
    if tensor.is_meta or tensor.numel() == 0:
        return 0
    data = _bytes_of(tensor)
    return zlib.crc32(data.numpy(force=True).data) if data.is_cpu else _on_device(data)


def _on_device(data: Tensor) -> Tensor:
    words = torch.nn.functional.pad(data, (0, -len(data) % (8 * _COLUMNS))).view(torch.int64).view(-1, _COLUMNS)
    sums = torch.cat([words.sum(0), words.sum(1)])
    weights = torch.arange(1, 2 * len(sums), 2, device=data.device) * _MIXER
    return ((sums ^ (sums >> 29)) * weights).sum()
