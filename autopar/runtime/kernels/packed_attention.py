"""Attention on packed tokens, each sequence by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

from autopar import _torch
from autopar.ir.tokens import Mask
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.attention import attention
from autopar.runtime.kernels.attention_tiles import for_each_head
from autopar.runtime.kernels.derivatives import differentiable_gradients
from autopar.runtime.kernels.idle import Rehearsal, nothing
from autopar.runtime.kernels.packed import fetch, on_device, running_together
from autopar.runtime.packing.arrangement import Arrangement
from autopar.runtime.packing.runs import Keys, Run


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    leaves: Sequence[Tensor],
    mask_number: int,
    dim: int,
    dropout: float,
    length: int,
    group: Group,
    arrangement: Arrangement,
) -> Tensor:
    """The operands have their tokens in `dim`, 0 or 2, and one entry in the other of the two.

    `group` shares the tokens. `leaves` are those of the mask's recipe. The `length` of a row only serves for pricing.
    """
    group = running_together(group, arrangement)
    mask, runs = arrangement.packing.masks[mask_number], arrangement.runs(mask_number, group.index, group.size)
    query, key, value = (x.squeeze(2) if dim == 0 else x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    query_sizes = [run.num_sequences * run.num_queries for run in runs]
    key_sizes = [run.num_sequences * run.num_keys for run in runs]
    if keys := arrangement.keys(mask_number):
        key, value = _fetched(key, value, keys, group)
    elif len(key) > sum(key_sizes):  # it has every rank's keys
        key, value = (x.chunk(group.size)[group.index] for x in (key, value))

    def by_runs(query: Tensor, key: Tensor, value: Tensor, plainly: bool = True) -> Tensor:
        sides = (query, query_sizes), (key, key_sizes), (value, key_sizes)
        parts = zip(runs, *(x[None].split_with_sizes(sizes, 1) for x, sizes in sides), strict=True)
        with sdpa_kernel(SDPBackend.MATH) if plainly else contextlib.nullcontext():
            results = [_attend(run, q, k, v, leaves, mask, dropout) for run, q, k, v in parts]
        return (torch.cat(results, 1) if len(results) > 1 else results[0]).squeeze(0)

    if all(run.pattern in ("filler", "blind") for run in runs) or not query.numel():
        shapes = [((*query.shape[:2], value.shape[-1]), query.dtype)]
        operands = query, key, value, *leaves
        rehearsal = Rehearsal(lambda step, label, *xs: torch.stack(xs).sum().exp(), [((), x.dtype) for x in operands])
        result = nothing(shapes, query.device, True, [x.requires_grad for x in operands], rehearsal, *operands)
        if len(value):  # no live token is at hand, so the filler takes a value as it is
            own = for_each_head(value[None, :1].detach().transpose(1, 2), query[None].transpose(1, 2))[0, :, 0]
            result = result + on_device(~_is_blind(runs), query.device)[:, None, None] * own
    elif _has_kernel(query, value, dropout) and (window := _common_window(runs)):
        result = _in_one_call(query, key, value, runs, mask, dropout, window)
        if mask.spelt_out and not dropout:
            result = _twice_differentiable(result, by_runs, query, key, value)
        result = _with_live_filler(result, runs)
    else:
        result = by_runs(query, key, value, plainly=mask.spelt_out and _torch.is_transforming())
        if mask.spelt_out and not dropout and not any(x.requires_grad for x in leaves):
            result = _twice_differentiable(result, by_runs, query, key, value)
        result = _with_live_filler(result, runs)
    return result.unsqueeze(2) if dim == 0 else result.transpose(0, 1).unsqueeze(0)


def _fetched(key: Tensor, value: Tensor, keys: Keys, group: Group) -> tuple[Tensor, Tensor]:
    """Each run's keys and values in a row of their own. A shared prefix appears once for each of its readers."""
    sources, targets = np.arange(group.size + 1) * len(key), keys.edges[:: (len(keys.edges) - 1) // group.size]
    rows, places = fetch(torch.cat([key, value], -1), keys.places, sources, targets, group)
    key, value = rows.index_select(0, on_device(places, key.device)).split([key.shape[-1], value.shape[-1]], -1)
    return key, value


class _Unfused(_torch.Function):
    """The identity on a fused kernel's result. For a graph of the gradient, it differentiates `plain` instead."""

    @staticmethod
    def forward(ctx: _torch.Context, query: Tensor, key: Tensor, value: Tensor, fused: Tensor, plain: object) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(query, key, value)
        ctx.plain = plain
        return fused.detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, ctx.plain, ctx.saved_tensors, grad)
        return None, None, None, grad, None


def _twice_differentiable(fused: Tensor, plain: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The model has spelt its attention out, and so may count on second derivatives."""
    return _Unfused.apply(*operands, fused, plain) if fused.requires_grad and not _torch.is_transforming() else fused


def _with_live_filler(result: Tensor, runs: Sequence[Run]) -> Tensor:
    """Filler copies the live token before it in every tensor. So it gives a NaN only where that token does."""
    if any(run.pattern == "filler" and run.num_queries for run in runs):
        sizes = [run.num_sequences * run.num_queries for run in runs]
        is_filler = np.repeat([run.pattern == "filler" for run in runs], sizes)
        live, filler = np.flatnonzero(~is_filler), np.flatnonzero(is_filler)
        sources = on_device(live[np.maximum(np.searchsorted(live, filler) - 1, 0)], result.device)
        rows = on_device(filler, result.device)
        if _torch.is_transforming():
            return result.index_copy(0, rows, result.detach().index_select(0, sources))
        result.data.index_copy_(0, rows, result.data.index_select(0, sources))  # their gradient is zero
    return result


def _is_blind(runs: Sequence[Run]) -> np.ndarray:
    """For each query, whether it sees no key, and so gets zeros."""
    flags = np.array([run.pattern == "blind" for run in runs], bool)
    return flags.repeat([run.num_sequences * run.num_queries for run in runs])


def _padded_width(query: Tensor, value: Tensor) -> int:
    return -(-max(query.shape[-1], value.shape[-1]) // 8) * 8


def _has_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    return _torch.has_flash_attention(query.device, query.dtype, _padded_width(query, value), dropout)


def _common_window(runs: Sequence[Run]) -> tuple[int, int] | None:
    """How far back and ahead the queries of all sequences see, or -1 for no limit. A short one may not reach it."""
    runs = [run for run in runs if run.pattern not in ("filler", "blind")]
    if all(run.pattern == "full" for run in runs):
        return -1, -1
    if any(run.pattern == "masked" for run in runs):
        return None
    limits = np.array([(run.num_keys - 1, run.num_queries - 1) for run in runs])
    own = np.array([run.window or (run.num_keys - 1, (run.num_queries - 1) * (run.pattern == "full")) for run in runs])
    if (np.minimum(own.max(0), limits) != own).any():
        return None
    back, ahead = own.max(0).tolist()
    return -1 if back == limits[:, 0].max() else back, ahead


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, runs: Sequence[Run], mask: Mask, dropout: float, window: Sequence[int]
) -> Tensor:
    """The filler counts as one more sequence. Zeros fill the heads up to a width that the kernel takes."""
    lengths = np.repeat([run[2:4] for run in runs], [run.num_sequences for run in runs], 0).T
    edges = on_device(np.pad(lengths, ((0, 0), (1, 0))).cumsum(1).astype(np.int32, order="C"), query.device)
    longest = lengths.max(1, initial=2).tolist()  # at 1, the kernel takes every sequence to have just one query
    width, scale = _padded_width(query, value), query.shape[-1] ** -0.5 if mask.scale is None else mask.scale
    tensors = [pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (query, key, value)]
    tensors = [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]
    result = _torch.varlen_attention(*tensors, *edges, *longest, dropout, scale=scale, window=window)
    result = result[..., : value.shape[-1]] if value.shape[-1] < width else result
    is_blind = _is_blind(runs)
    return result.masked_fill(on_device(is_blind, query.device)[:, None, None], 0) if is_blind.any() else result


def _attend(run: Run, q: Tensor, k: Tensor, v: Tensor, leaves: Sequence[Tensor], mask: Mask, dropout: float) -> Tensor:
    """Operands and result have one row, and tokens, heads and features."""
    if run.pattern in ("filler", "blind"):
        return q.new_zeros(*q.shape[:3], v.shape[-1])
    if run.num_sequences > 1:
        q, k, v = (x.view(run.num_sequences, -1, *x.shape[2:]) for x in (q, k, v))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if run.origin and mask.spelt_out:
        assert mask.recipe
        scores = mask.recipe.run(q @ for_each_head(k, q).mT, _of_sequence(leaves, run), q.device)
        if mask.has_sinks:
            scores = torch.cat([scores, leaves[0].expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1, mask.softmax_dtype)[..., : run.num_keys]
        weights = torch.dropout(weights.to(v.dtype), dropout, dropout > 0)
        result = weights @ for_each_head(v, q)
    else:
        given = _explicit_mask(mask, run, leaves, q.device) if run.origin else None
        if q.is_cuda and (given is not None or not _torch.has_varlen_attention(q, v, dropout)):
            k, v = for_each_head(k, q), for_each_head(v, q)  # no other fused kernel takes grouped heads
        causal, first = run.pattern == "causal", run.num_keys - run.num_queries
        result = attention(q, k, v, given, dropout, causal, scale=mask.scale, first_query=first)
    result = result.transpose(1, 2)
    return result.reshape(1, -1, *result.shape[2:]) if run.num_sequences > 1 else result


def _explicit_mask(mask: Mask, run: Run, leaves: Sequence[Tensor], device: torch.device) -> Tensor | None:
    assert run.origin
    if mask.recipe:
        return mask.recipe.run(None, _of_sequence(leaves, run), device)
    _, queries, keys = run.origin
    return on_device(np.greater_equal.outer(queries, keys), device) if mask.causal else None


def _of_sequence(leaves: Sequence[Tensor], run: Run) -> list[Tensor]:
    """Each leaf's entries for one sequence's queries and keys."""
    assert run.origin
    row, *positions = run.origin

    def cut(leaf: Tensor) -> Tensor:
        leaf = leaf[row : row + 1] if len(leaf) > 1 else leaf
        for dim, kept in enumerate(positions, 2):
            if leaf.shape[dim] > 1 and kept[-1] - kept[0] + 1 == len(kept):
                leaf = leaf.narrow(dim, int(kept[0]), len(kept))
            elif leaf.shape[dim] > 1:
                leaf = leaf.index_select(dim, on_device(kept, leaf.device))
        return leaf

    return [cut(leaf) if leaf.ndim else leaf for leaf in leaves]
