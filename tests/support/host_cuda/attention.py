"""torch's fused attention kernels, with the checks of flash_api.cpp, attention.cu and kernel_backward.h."""

import itertools
import math
from typing import NamedTuple

import torch

from host_cuda.kernels import OnHost, kernel, require
from host_cuda.native import GENERATORS


class Attention(NamedTuple):
    """The arithmetic, in fp32, on tensors that end in positions, heads and features."""

    scale: float | None = None
    left: int = -1  # how far a query sees back, or -1 for no limit
    right: int = -1
    from_the_end: bool = True  # the last query is aligned with the last key, and not the first with the first
    bias: torch.Tensor | None = None
    dropout: float = 0.0
    seed: int = 0
    cap: float = 0.0

    def _scores(self, q, k):
        """Also returns their derivative by the products."""
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores, slope = q @ k.mT * scale, scale
        if self.cap:
            scores = (scores / self.cap).tanh() * self.cap
            slope = scale * (1 - (scores / self.cap).square())
        num_queries, num_keys = scores.shape[-2:]
        ahead = (
            torch.arange(num_keys) - torch.arange(num_queries)[:, None] - self.from_the_end * (num_keys - num_queries)
        )
        hidden = ((ahead > self.right) & (self.right >= 0)) | ((-ahead > self.left) & (self.left >= 0))
        return (scores if self.bias is None else scores + self.bias).masked_fill(hidden, -math.inf), slope

    def _kept(self, like):
        if not self.dropout:
            return 1
        drawn = torch.rand(like.shape, generator=torch.Generator().manual_seed(self.seed))
        return (drawn >= self.dropout) / (1 - self.dropout)

    def forward(self, query, key, value):
        """The result, and the log of each query's sum. A query that sees nothing gets zeros."""
        q, k, v = (_heads_first(x, query) for x in (query, key, value))
        scores, _ = self._scores(q, k)
        out = (scores.softmax(-1).nan_to_num() * self._kept(scores)) @ v
        return out.transpose(-3, -2).to(query.dtype), scores.logsumexp(-1)

    def backward(self, grad, query, key, value, out, log_sum):
        """As the kernels, it trusts `out` and `log_sum`, which may come from more keys than these."""
        g, q, k, v, o = (_heads_first(x, query) for x in (grad, query, key, value, out))
        scores, slope = self._scores(q, k)
        weights, kept = (scores - log_sum[..., None]).exp(), self._kept(scores)
        of_scores = weights * (g @ v.mT * kept - (g * o).sum(-1, keepdim=True))
        terms = (of_scores * slope) @ k, (of_scores * slope).mT @ q, (weights * kept).mT @ g
        sums = (
            x.unflatten(-3, (like.shape[-2], -1)).sum(-3) for x, like in zip(terms, (query, key, value), strict=True)
        )
        return *(x.transpose(-3, -2).to(query.dtype) for x in sums), of_scores


def _heads_first(x, query):
    return x.float().repeat_interleave(query.shape[-2] // x.shape[-2], -2).transpose(-3, -2)


def draw_seed(dropout):
    return int(torch.randint(1 << 40, (), generator=GENERATORS[torch.cuda.current_device()])) if dropout else 0


def _require_aligned(*tensors):
    for x in tensors:
        require(x.dtype == tensors[0].dtype, "query, key, value and the bias must have the same dtype")
        require(x.stride(-1) == 1 or x.shape[-1] == 1, "Input tensor must have contiguous last dimension")
        strides = [step * x.itemsize for step, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
        require(not any(each % 16 for each in (x.const_data_ptr(), *strides)), "CUDA error: misaligned address")


def _sequences(query, key, value, query_edges, key_edges, longest, longest_keys):
    """Checks a call of FlashAttention, and gives each sequence's queries and keys."""
    _require_aligned(query, key, value)
    require(query.itemsize == 2, "FlashAttention only support fp16 and bf16 data type")
    require(query.shape[-1] % 8 == 0, "head_size must be a multiple of 8, this is ensured by padding!")
    require(query.shape[-1] <= 256, "FlashAttention forward only supports head dimension at most 256")
    require(key.shape == value.shape and key.shape[-1] == query.shape[-1], "k and v must have the same shape")
    require(query.shape[-2] % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    if query_edges is None:
        return [(slice(None), slice(None))]
    for edges, most, x in ((query_edges, longest, query), (key_edges, longest_keys, key)):
        require(edges.dtype == torch.int32 and edges.is_contiguous(), "cu_seqlens must be contiguous and int32")
        require(len(edges) == len(query_edges) > 1, "batch size must be positive")
        require(edges.diff().max() <= most and edges[-1] <= len(x), "CUDA error: an illegal memory access")
    is_decoding = longest == 1 and query.shape[1] > key.shape[1]  # the kernel then takes one query for each sequence
    require(not is_decoding or len(query) == len(query_edges) - 1, "shape is invalid for input")
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (query_edges, key_edges))
    return [*zip(*spans, strict=True)]


def flash_forward(attention, query, key, value, *edges):
    """Queries outside every sequence are left unwritten."""
    out = torch.empty_like(query).fill_(math.nan)
    log_sum = torch.full(query.transpose(-3, -2).shape[:-1], math.nan)
    for queries, keys in _sequences(query, key, value, *edges):
        out[queries], own = attention.forward(query[queries], key[keys], value[keys])
        log_sum[..., queries] = own.masked_fill(own == -math.inf, math.inf)
    return out, log_sum


def flash_backward(attention, grad, query, key, value, out, log_sum, *edges):
    require(log_sum.is_contiguous() and log_sum.dtype == torch.float32, "softmax_lse must be contiguous and fp32")
    require(log_sum.shape == query.transpose(-3, -2).shape[:-1], "softmax_lse has the wrong shape")
    grads = [torch.empty_like(x).fill_(math.nan) for x in (query, key, value)]
    for queries, keys in _sequences(query, key, value, *edges):
        own = grad[queries], query[queries], key[keys], value[keys], out[queries], log_sum[..., queries]
        grads[0][queries], grads[1][keys], grads[2][keys], _ = attention.backward(*own)
    return tuple(grads)


def _flash(dropout, causal, seed, scale=None, window_size_left=None, window_size_right=None, **unused):
    require(all(x is None for x in unused.values()), f"the stand-in has no {[*unused]}")
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return Attention(scale, left, 0 if causal else right, dropout=dropout, seed=seed)


@kernel
def _flash_attention_forward(query, key, value, *others, **options):
    *edges, dropout, causal, _ = others
    seed = draw_seed(dropout)
    out, log_sum = flash_forward(_flash(dropout, causal, seed, **options), query, key, value, *edges)
    state = torch.tensor([seed, 0]).view(torch.uint64)
    return out, log_sum, state, state.new_empty(()), query.new_empty(0)


@kernel
def _flash_attention_backward(*args, **options):
    *tensors_and_edges, dropout, causal, state, _ = args
    return flash_backward(_flash(dropout, causal, int(state.view(torch.int64)[0]), **options), *tensors_and_edges)


def _swapped(*tensors):
    return tuple(x.transpose(1, 2) for x in tensors)


@kernel
def _scaled_dot_product_flash_attention(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    no_edges = None, None, 0, 0
    out, log_sum, *rest = _flash_attention_forward(
        *_swapped(query, key, value), *no_edges, dropout, causal, debug, scale=scale
    )
    return *_swapped(out), log_sum, None, None, query.shape[2], key.shape[2], *rest


@kernel
def _scaled_dot_product_flash_attention_backward(*args, scale=None):
    return _swapped(*_flash_attention_backward(*_swapped(*args[:5]), *args[5:], scale=scale))


def _efficient(query, key, value, bias, dropout, mask_type, seed, scale):
    """`mask_type` is 0 for none, 1 for causal from the start, and 2 for causal from the end."""
    _require_aligned(query, key, value)
    require(query.itemsize <= 4, "Only fp32, half & bf16 supported at the moment")
    require(query.shape[2] == key.shape[2] == value.shape[2], "query, key and value must have equally many heads")
    if bias is not None:
        _require_aligned(query, bias)
        require(bias.shape == (len(query), query.shape[2], query.shape[1], key.shape[1]), "attn_bias: wrong shape")
    return Attention(scale, -1, 0 if mask_type else -1, mask_type == 2, bias, dropout, seed)


@kernel
def _efficient_attention_forward(query, key, value, bias, *others, scale=None):
    query_edges, _, _, _, dropout, mask_type, gives_log_sum = (*others, False)[:7]
    require(query_edges is None, "the stand-in's efficient kernel takes no sequences")
    seed = draw_seed(dropout)
    out, log_sum = _efficient(query, key, value, bias, dropout, mask_type, seed, scale).forward(query, key, value)
    log_sum = log_sum.masked_fill(log_sum == -math.inf, 0)
    log_sum = torch.nn.functional.pad(log_sum, (0, -query.shape[1] % 32), value=math.inf)
    state = OnHost(torch.tensor(seed)), OnHost(torch.tensor(0))
    return out.contiguous(), log_sum if gives_log_sum else log_sum[..., :0], *state, query.shape[1], key.shape[1]


@kernel
def _efficient_attention_backward(grad, query, key, value, bias, out, *others, scale=None):
    *_, log_sum, dropout, seed, _, mask_type, bias_needs_gradient = others
    is_aligned = all(
        size <= 1 or step % 8 == 0 for size, step in zip(log_sum.shape[:2], log_sum.stride(), strict=False)
    )
    require(is_aligned and log_sum.shape[2] >= query.shape[1], "LSE is not correctly aligned (strideH)")
    require(out.shape[1] <= 1 or out.stride(1) == out.shape[2] * out.shape[3], "the kernel takes `out` to be dense")
    attention = _efficient(query, key, value, bias, dropout, mask_type, int(seed), scale)
    *grads, of_bias = attention.backward(grad, query, key, value, out, log_sum[..., : query.shape[1]])
    return *(x.contiguous() for x in grads), of_bias.to(query.dtype) if bias_needs_gradient else None


@kernel
def _scaled_dot_product_efficient_attention(
    query, key, value, bias, gives_log_sum, dropout=0.0, causal=False, *, scale=None
):
    settings = None, None, None, None, dropout, int(causal), gives_log_sum
    out, log_sum, seed, offset, *_ = _efficient_attention_forward(
        *_swapped(query, key, value), bias, *settings, scale=scale
    )
    return *_swapped(out), log_sum, seed, offset


@kernel
def _scaled_dot_product_efficient_attention_backward(grad, query, key, value, bias, out, *others, scale=None):
    if grad is None:
        return None, None, None, None
    log_sum, seed, offset, dropout, wanted, causal = (*others, False)[:6]
    tensors = *_swapped(grad, query, key, value), bias, *_swapped(out)
    *grads, of_bias = _efficient_attention_backward(
        *tensors, log_sum, dropout, seed, offset, int(causal), wanted[3], scale=scale
    )
    return *_swapped(*grads), of_bias
