"""A linear layer whose frozen, quantized weight is one vector of bytes, which can be sharded like any parameter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from autopar import _torch
from autopar.runtime.kernels.opaque import EMPTY_RESULTS
from autopar.util.checksums import as_bytes

_ALIGNMENT = 16


def pack(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([F.pad(as_bytes(x), (0, -x.nbytes % _ALIGNMENT)) for x in parts])


@dataclass(frozen=True, eq=False)
class Format:
    """How a library's quantized weight is made again from its packed parts: the codes, the scales and so on."""

    shape: tuple[int, ...]
    parts: Sequence[tuple[torch.Size, torch.dtype]]
    dequantize: Callable[[Sequence[Tensor]], Tensor]
    entries: Callable[[Sequence[Tensor]], dict[str, Tensor]]  # of the state dict, by what follows the weight's key

    def unpack(self, packed: Tensor) -> list[Tensor]:
        packed, start, found = packed.clone() if packed.storage_offset() % _ALIGNMENT else packed, 0, []
        for shape, dtype in self.parts:
            size = shape.numel() * dtype.itemsize
            found.append(packed[start : start + size].view(dtype).view(shape))
            start += size + -size % _ALIGNMENT
        return found

    def __deepcopy__(self, memo: object) -> Format:
        return self


class QuantizedLinear(torch.autograd.Function):
    """It dequantizes in both passes, and so saves only the packed bytes."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, packed: Tensor, format: Format) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.format = format
        return F.linear(x, format.dequantize(format.unpack(packed)).to(x.dtype))

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.format.dequantize(ctx.format.unpack(*ctx.saved_tensors)).to(grad.dtype), None, None


def _empty_result(x: Tensor, packed: Tensor, format: Format) -> Tensor:
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    return x.new_empty(*x.shape[:-1], format.shape[0], dtype=dtype)


EMPTY_RESULTS[QuantizedLinear] = _empty_result
