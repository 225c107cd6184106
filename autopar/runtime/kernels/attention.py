"""Attention on one rank's shard of the query heads or of the query positions."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from autopar import _torch
from autopar.runtime.kernels.attention_tiles import kernel_for, tile_backward, tile_forward
from autopar.runtime.kernels.derivatives import differentiable_gradients


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    first_query: int,
    first_head: int | None = None,
    heads_per_key: int = 1,
) -> Tensor:
    """`first_head` is given where the query heads are sharded and the key and value heads are replicated."""
    if first_head is not None:
        needed = [(first_head + head) // heads_per_key for head in range(query.shape[-3])]
        if needed[0] == needed[-1]:
            key, value = key.narrow(-3, needed[0], 1), value.narrow(-3, needed[0], 1)
        else:
            index = torch.tensor(needed, device="cpu").to(key.device, non_blocking=True)
            key, value = key.index_select(-3, index), value.index_select(-3, index)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": query.ndim > 2 and query.shape[-3] != key.shape[-3]}
    if causal:
        seen = min(first_query + query.shape[-2], key.shape[-2])
        if seen < key.shape[-2]:
            key, value = key.narrow(-2, 0, seen), value.narrow(-2, 0, seen)
        if first_query and query.is_cuda and seen == first_query + query.shape[-2]:
            if not dropout and _suits_two_tiles(query, key, value):
                return _TwoTiles.apply(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale)
            mask, causal = _torch.causal_lower_right(query.shape[-2], seen), False
        elif first_query:
            return _with_reversed_queries(query, key, value, first_query, dropout, **options)
    return scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options)


def _with_reversed_queries(
    query: Tensor, key: Tensor, value: Tensor, first_query: int, dropout: float, **options: Any
) -> Tensor:
    """In reverse, an entry of the causal mask depends only on the sum of its indices. So one vector holds them all."""
    num_queries, num_keys = query.shape[-2], key.shape[-2]
    diagonals = query.new_zeros(num_queries + num_keys)
    diagonals[first_query + num_queries :] = -torch.inf
    mask = diagonals.as_strided((num_queries, num_keys), (1, 1))
    return scaled_dot_product_attention(query.flip(-2), key, value, mask, dropout, **options).flip(-2)


def _suits_two_tiles(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the memory-efficient kernel has to serve, and can. Cards before Ampere lack it for bf16."""
    is_plain = query.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0] and not _torch.is_transforming()
    is_allowed = torch.backends.cuda.mem_efficient_sdp_enabled() and query.dtype != torch.bfloat16
    return is_plain and is_allowed and kernel_for(query, key, value, None) == "efficient"


class _TwoTiles(_torch.Function):
    """Causal attention for the last queries of a sequence: the earlier keys in full, and the queries' own causally.

    torch can do this in one call of the memory-efficient kernel, but its own FLOP counter raises at that call.
    """

    @staticmethod
    def forward(ctx: _torch.Context, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        tiles = [tile_forward(query, k, v, None, causal, scale) for k, v, causal in _tiles(query, key, value)]
        (earlier, earlier_log_sum), (own, own_log_sum) = tiles
        share = (own_log_sum - earlier_log_sum).sigmoid()[..., None]
        out = earlier.to(share.dtype).lerp_(own.to(share.dtype), share).to(query.dtype)
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, out, earlier_log_sum.logaddexp(own_log_sum))
        return out

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_sum = ctx.saved_tensors
        if torch.is_grad_enabled():
            options = {"scale": ctx.scale, "enable_gqa": True}
            first_query = key.shape[2] - query.shape[2]
            plain = functools.partial(_with_reversed_queries, first_query=first_query, dropout=0.0, **options)
            with sdpa_kernel(SDPBackend.MATH):
                return differentiable_gradients(ctx, plain, (query, key, value), grad)
        tiles = _tiles(query, key, value)
        grads = [tile_backward(query, grad, out, log_sum, k, v, None, causal, ctx.scale) for k, v, causal in tiles]
        of_query, of_key, of_value = zip(*grads, strict=True)
        return of_query[0] + of_query[1], torch.cat(of_key, 2), torch.cat(of_value, 2), None


def _tiles(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    """The keys and values of each tile, and whether it is causal."""
    first = key.shape[2] - query.shape[2]
    return [(key[:, :, :first], value[:, :, :first], False), (key[:, :, first:], value[:, :, first:], True)]
