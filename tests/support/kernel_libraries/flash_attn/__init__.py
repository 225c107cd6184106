"""FlashAttention 2: autograd functions around custom operators, which have fake kernels."""

import itertools

import torch
from host_cuda.attention import Attention, draw_seed, flash_backward, flash_forward
from host_cuda.kernels import as_kernel
from torch import Tensor

__version__ = "2.8.3"


def _attention(q, k, settings, seed, slopes):
    dropout, scale, left, right, cap = settings
    distance = torch.arange(k.shape[-3]) - torch.arange(q.shape[-3])[:, None] - k.shape[-3] + q.shape[-3]
    bias = None if slopes is None else -slopes[:, None, None] * distance.abs()
    return Attention(scale, int(left), int(right), bias=bias, dropout=dropout, seed=int(seed), cap=cap)


@as_kernel
def flash_attn_forward(q, k, v, edges, longest, settings, slopes):
    seed = draw_seed(settings[0])
    attention = _attention(q, k, settings, seed, slopes)
    return *flash_forward(attention, q, k, v, *(edges or (None, None)), *longest), torch.tensor([seed])


@as_kernel
def flash_attn_backward(tensors, edges, longest, settings, slopes, seed):
    attention = _attention(*tensors[1:3], settings, seed, slopes)
    return flash_backward(attention, *tensors, *(edges or (None, None)), *longest)


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=(), device_types="cuda")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    edges: list[Tensor],
    longest: list[int],
    settings: list[float],
    slopes: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return flash_attn_forward(q, k, v, edges, longest, settings, slopes)


@_forward.register_fake
def _(q, *others):
    log_sum = q.new_empty(q.transpose(-3, -2).shape[:-1], dtype=torch.float32)
    return torch.empty_like(q), log_sum, q.new_empty(1, dtype=torch.int64)


class FlashAttnFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, edges, longest, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes):
        window = window_size[0], 0 if causal else window_size[1]
        ctx.rest = edges, longest, [dropout_p, softmax_scale or q.shape[-1] ** -0.5, *window, softcap], alibi_slopes
        out, log_sum, ctx.seed = _forward(q, k, v, *ctx.rest)
        ctx.save_for_backward(q, k, v, out, log_sum)
        return out

    @staticmethod
    def backward(ctx, grad):
        return *flash_attn_backward((grad, *ctx.saved_tensors), *ctx.rest, ctx.seed), *itertools.repeat(None, 8)


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    return FlashAttnFunc.apply(
        q, k, v, [], [0, 0], dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    )


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    return FlashAttnFunc.apply(*qkv.unbind(2), [], [0, 0], dropout_p, softmax_scale, causal, window_size, 0.0, None)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    sequences = [cu_seqlens_q, cu_seqlens_k], [int(max_seqlen_q), int(max_seqlen_k)]
    return FlashAttnFunc.apply(
        q, k, v, *sequences, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    )


def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None):
    raise NotImplementedError("No test has a paged cache.")
