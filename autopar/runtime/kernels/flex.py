"""`flex_attention` on one rank's rows, heads and queries.

On a GPU it is torch's compiled kernel, with a block mask made for this share. Elsewhere torch's has no backward, so the
mask is spelt out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autopar import _torch
from autopar.ir.body import Body
from autopar.runtime.kernels.attention_tiles import for_each_head, wide

_LEAST_FEATURES = 16  # of a head, for the compiled kernel


class Flex(NamedTuple):
    """A call's settings. Each body takes what torch gives its function, and then the tensors that it reads."""

    score: Body | None
    mask: Body | None
    scale: float | None
    gives_lse: bool
    block_size: tuple[int, ...]
    kernel_options: tuple[tuple[str, object], ...]


def indexed(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """The spelling for which torch's kernel has a gradient."""
    return x[tuple(indices)]


@functools.cache
def _compiled() -> tuple[Callable[..., Any], Callable[..., Any]]:
    from torch.nn.attention import flex_attention as module  # slow to import

    return torch.compile(module.flex_attention), torch.compile(module.create_block_mask)


def fused_flex(qkv: Sequence[Tensor], reads: Sequence[Sequence[Tensor]], flex: Flex, firsts: Sequence[int]) -> Any:
    from torch.nn.attention.flex_attention import AuxRequest

    (query, key, _), (attend, make_block_mask), (score_reads, mask_reads) = qkv, _compiled(), reads
    # As numbers, they would be compiled in.
    first_row, first_head, first_query = (torch.full((), n, dtype=torch.int32, device=query.device) for n in firsts)
    bodies: list[Any] = [body and body.function for body in flex[:2]]
    score_body, mask_body = bodies

    def score_mod(score: Tensor, row: Tensor, head: Tensor, at: Tensor, key_at: Tensor) -> Tensor:
        return score_body(score, row + first_row, head + first_head, at + first_query, key_at, *score_reads)

    def mask_mod(row: Tensor, head: Tensor, at: Tensor, key_at: Tensor) -> Tensor:
        return mask_body(row + first_row, head + first_head, at + first_query, key_at, *mask_reads)

    blocks = None
    if flex.mask:
        counts = [query.shape[dim] if flex.mask.reads(dim) else None for dim in (0, 1)]
        blocks = make_block_mask(mask_mod, *counts, query.shape[2], key.shape[2], query.device, flex.block_size)
    options = {
        "kernel_options": dict(flex.kernel_options),
        "return_aux": AuxRequest(lse=True) if flex.gives_lse else None,
    }
    result = attend(*qkv, flex.score and score_mod, blocks, flex.scale, query.shape[1] != key.shape[1], **options)
    return (result[0], result[1].lse) if flex.gives_lse else (result,)


def _everywhere(body: Body, reads: Sequence[Tensor], positions: Sequence[Tensor], *scores: Tensor) -> Tensor:
    """The body at all combinations of the positions."""

    def function(*arguments: Tensor) -> Tensor:
        return body.function(*arguments, *reads)

    for dim in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if at == dim else None for at in range(4))))
    with _torch.indexing_by_scalars():
        return function(*scores, *positions)


def _spelt_out(qkv: Sequence[Tensor], reads: Sequence[Sequence[Tensor]], flex: Flex, firsts: Sequence[int]) -> Any:
    (query, key, value), mask = qkv, None
    sizes = zip((*firsts, 0), (*query.shape[:3], key.shape[2]), strict=True)
    positions = [torch.arange(first, first + size, device=query.device) for first, size in sizes]
    if flex.mask:
        mask = _everywhere(
            flex.mask, reads[1], [x if flex.mask.reads(dim) else x[:1] for dim, x in enumerate(positions)]
        )
    if not (flex.score or flex.gives_lse):
        grouped = query.shape[1] != key.shape[1]
        return (scaled_dot_product_attention(query, key, value, mask, scale=flex.scale, enable_gqa=grouped),)
    scale, dtype = query.shape[3] ** -0.5 if flex.scale is None else flex.scale, wide(query.dtype)
    scores = query.to(dtype) @ for_each_head(key, query).to(dtype).mT * scale
    scores = _everywhere(flex.score, reads[0], positions, scores) if flex.score else scores
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    out = scores.softmax(-1).masked_fill(is_blind, 0).to(query.dtype) @ for_each_head(value, query)
    return (out, scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)) if flex.gives_lse else (out,)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_reads: Sequence[Tensor],
    mask_reads: Sequence[Tensor],
    flex: Flex,
    firsts: Sequence[int] = (0, 0, 0),
) -> Sequence[Tensor]:
    """`firsts` are the numbers of this rank's first row, head and query."""
    qkv = query, *(x.expand(len(query), -1, -1, -1) for x in (key, value))
    if isinstance(query, _torch.FakeTensor):  # it saves what a fused kernel does
        out = scaled_dot_product_attention(query, qkv[1], qkv[2], enable_gqa=query.shape[1] != key.shape[1])
        return (out, out.sum(-1, dtype=wide(out.dtype)))[: 1 + flex.gives_lse]
    can_fuse = query.is_cuda and query.dtype != torch.float64 and min(query.shape[3], value.shape[3]) >= _LEAST_FEATURES
    is_plain = not (_torch.count_dispatch_modes() or _torch.is_transforming())
    return (fused_flex if can_fuse and is_plain else _spelt_out)(qkv, (score_reads, mask_reads), flex, firsts)
