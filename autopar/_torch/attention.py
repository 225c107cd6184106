"""torch's fused kernels for attention, called directly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from autopar._torch.modes import no_dispatch_modes


def has_varlen_attention(query: Tensor, value: Tensor, dropout: float = 0.0) -> bool:
    """Whether FlashAttention can take these tensors as they are, also in backward. It looks only at their features."""
    width = query.shape[-1]
    return (
        width == value.shape[-1] and width % 8 == 0 and has_flash_attention(query.device, query.dtype, width, dropout)
    )


def has_flash_attention(device: torch.device, dtype: torch.dtype, width: int, dropout: float = 0.0) -> bool:
    """For heads of this width. Cards with little shared memory lack the backward kernels for some of the widest."""
    suits = device.type == "cuda" and dtype.itemsize == 2 and width <= 256
    if not (suits and torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()):
        return False
    capability = torch.cuda.get_device_capability(device)
    is_small = (8, 6) <= capability <= (8, 9) or capability >= (12, 0)
    return capability >= (8, 0) and not (is_small and width > 192 and (width <= 224 or dropout > 0))


def varlen_attention(*args: object, scale: float | None, window: Sequence[int]) -> Tensor:
    """Takes query, key and value, their sequences' edges and greatest lengths, and dropout.

    `window` is how far a query sees back and ahead, or -1 for no limit.
    """
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    return torch.ops.aten._flash_attention_forward(*args, window[1] == 0, False, scale=scale, **sides)[0]


TAKE_GROUPED_HEADS = ("cpu", "flash")


def attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    """The fused kernel that gives the log of each query's sum for these operands, if one does."""
    if query.device.type == "cpu":
        return "cpu"
    if not query.is_cuda or query.dtype == torch.float64 or query.shape[-1] % 8:
        return None
    return "flash" if mask is None and has_varlen_attention(query, value) else "efficient"


def _dense_features(*xs: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in xs]


def _aligned_mask(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """The efficient kernel takes a mask for every head, whose rows start at multiples of 16."""
    if mask is None:
        return None
    padded = mask.new_empty(*mask.shape[:3], -(-mask.shape[3] // 16) * 16, dtype=query.dtype)
    return padded[..., : mask.shape[3]].copy_(mask).expand(*query.shape[:3], -1)


def attention_forward(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    aten, xs = torch.ops.aten, _dense_features(query, key, value)
    if kernel == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(*xs, 0.0, causal, attn_mask=mask, scale=scale)
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(*xs, 0.0, causal, scale=scale)[:2]
    bias = _aligned_mask(mask, query)
    out, log_sum, *_ = aten._scaled_dot_product_efficient_attention(*xs, bias, True, 0.0, causal, scale=scale)
    return out, log_sum[..., : query.shape[2]]


def attention_backward(kernel: str, *arguments: Any) -> Sequence[Tensor]:
    """Takes the gradient, query, key, value, result, log of the sums, mask, causality and scale."""
    aten, xs, (log_sum, mask, causal, scale) = torch.ops.aten, _dense_features(*arguments[:5]), arguments[5:]
    if kernel == "cpu":
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*xs, log_sum, 0.0, causal, attn_mask=mask, scale=scale)
    grad, query, key, value, out = xs
    seed = torch.zeros(2, dtype=torch.int64, device=query.device)
    if kernel == "flash":
        lengths = None, None, query.shape[2], key.shape[2]
        backward = aten._scaled_dot_product_flash_attention_backward
        return backward(*xs, log_sum.contiguous(), *lengths, 0.0, causal, seed.view(torch.uint64), seed[0], scale=scale)
    grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
    log_sum = torch.nn.functional.pad(log_sum, (0, -query.shape[2] % 32), value=math.inf).contiguous()
    rest = out, log_sum, seed[0], seed[1], 0.0, [True, True, True, False], causal
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(grad, query, key, value, _aligned_mask(mask, query), *rest, scale=scale)[:3]


def varlen_operator() -> OpOverload:
    """What `torch.nn.attention.varlen.varlen_attn` calls."""
    import torch.nn.attention.varlen

    return torch.ops.torch_attn._varlen_attn.default


def causal_lower_right(num_queries: int, num_keys: int) -> Tensor:
    """torch's own function takes these numbers for a shape too, and allocates that much on the host."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # slow to import

    with no_dispatch_modes():  # a fake tensor cannot be of its class
        mask = Tensor._make_subclass(CausalBias, torch.empty(0, device="cpu"))
    vars(mask).update(variant=CausalVariant.LOWER_RIGHT, seq_len_q=num_queries, seq_len_kv=num_keys)
    return mask
