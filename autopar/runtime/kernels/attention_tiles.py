"""Attention on one tile of the scores, with the log of each query's sum, by which tiles are merged.

Tensors have rows, heads, positions and features. The keys may have fewer heads. A mask is added to the scores.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autopar import _torch


def kernel_for(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    if not query.numel() or query.shape[-1] != value.shape[-1]:
        return None
    return _torch.attention_kernel(query, key, value, mask)


def for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _over_groups(grad: Tensor, like: Tensor) -> Tensor:
    return grad if grad.shape[1] == like.shape[1] else grad.unflatten(1, (like.shape[1], -1)).sum(2)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1), -math.inf)
    return scores if mask is None else scores.add_(mask)


def tile_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """A query that sees no key gets zeros, and minus infinity as its log."""
    kernel = kernel_for(query, key, value, mask)
    if kernel not in _torch.TAKE_GROUPED_HEADS:
        key, value = for_each_head(key, query), for_each_head(value, query)
    if kernel:
        out, log_sum = _torch.attention_forward(kernel, query, key, value, mask, causal, scale)
    else:
        scores = _scores(query.to(wide(query.dtype)), key.to(wide(key.dtype)), mask, causal, scale)
        out, log_sum = (scores.softmax(-1) @ value.to(scores.dtype)).to(query.dtype), scores.logsumexp(-1)
    if mask is not None:
        is_blind = mask.amax(-1) == -math.inf
        out, log_sum = out.masked_fill(is_blind[..., None], 0), log_sum.masked_fill(is_blind, -math.inf)
    return out, log_sum


def tile_backward(
    query: Tensor,
    grad: Tensor,
    out: Tensor,
    log_sum: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tile's terms of the gradients of query, key and value. `out` and `log_sum` are those over all tiles."""
    kernel, k, v = kernel_for(query, key, value, mask), key, value
    if kernel not in _torch.TAKE_GROUPED_HEADS:
        k, v = for_each_head(key, query), for_each_head(value, query)
    if kernel:
        grads = _torch.attention_backward(kernel, grad, query, k, v, out, log_sum, mask, causal, scale)
    else:
        q, k, v, grad, out = (x.to(log_sum.dtype) for x in (query, k, v, grad, out))
        weights = _scores(q, k, mask, causal, scale).sub_(log_sum[..., None]).exp_()
        scores_grad = (grad @ v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
        grads = tuple(x.to(query.dtype) for x in (scores_grad @ k, scores_grad.mT @ q, weights.mT @ grad))
    return grads[0], _over_groups(grads[1], key), _over_groups(grads[2], value)
