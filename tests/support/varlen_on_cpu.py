"""torch's `varlen_attn` has kernels only for GPUs. Importing this gives it plain ones for the CPU."""

import itertools
import sys

import torch
from torch.nn.attention.varlen import varlen_attn

__all__ = ["varlen_attn"]


def weights_of(q, k, causal, scale, window):
    """As in FlashAttention, the last query is aligned with the last key."""
    left, right = window or (-1, -1)
    right, distance = (
        0 if causal else right,
        torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - k.shape[1] + q.shape[1],
    )
    closed = ((distance > right) & (right >= 0)) | ((-distance > left) & (left >= 0))
    return (q @ k.mT * scale).masked_fill(closed, -torch.inf).softmax(-1).nan_to_num()


def sequences(query, key, value, query_edges, key_edges):
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (query_edges, key_edges))
    for rows, keys in zip(*spans, strict=True):
        k, v = (x[keys].repeat_interleave(query.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (key, value))
        yield rows, keys, query[rows].transpose(0, 1), k, v


@torch.library.register_kernel("torch_attn::_varlen_attn", "cpu")
def forward(query, key, value, query_edges, key_edges, most, most_keys, causal=False, scale=None, window=None, *rest):
    out, scale = torch.zeros_like(query), scale or query.shape[-1] ** -0.5
    for rows, _, q, k, v in sequences(query, key, value, query_edges, key_edges):
        out[rows] = (weights_of(q, k, causal, scale, window) @ v).transpose(0, 1)
    return out, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


@torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu")
def backward(
    grad, query, key, value, out, lse, query_edges, key_edges, most, most_keys, causal, state, scale=None, window=None
):
    grads, scale = [torch.zeros_like(x) for x in (query, key, value)], scale or query.shape[-1] ** -0.5
    for rows, keys, q, k, v in sequences(query, key, value, query_edges, key_edges):
        weights, own = weights_of(q, k, causal, scale, window), grad[rows].transpose(0, 1)
        scores = weights * (own @ v.mT - (own * (weights @ v)).sum(-1, keepdim=True)) * scale
        grads[0][rows] = (scores @ k).transpose(0, 1)
        for total, term in zip(grads[1:], (scores.mT @ q, weights.mT @ own), strict=True):
            total[keys] = term.unflatten(0, (total.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(grads)


if host_cuda := sys.modules.get("host_cuda"):  # the random programs are in fp64, which FlashAttention does not take
    torch.library.register_kernel("torch_attn::_varlen_attn", "cuda", host_cuda.kernels.as_kernel(forward))
    torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cuda", host_cuda.kernels.as_kernel(backward))
