"""Operators that are captured as kernels of our own, which a rank can run on its share.

Each takes the tracer and the operator's arguments, and returns NotImplemented to keep the original.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar._torch import PAD_PACKED, assert_async
from autopar.capture.builder import GraphBuilder
from autopar.capture.operators.counts import bincount
from autopar.runtime.kernels import bags, grouped, sequences

aten = torch.ops.aten


def _grouped_mm(
    tracer: GraphBuilder, x: Tensor, w: Tensor, offs: object = None, bias: object = None, out_dtype: object = None
) -> object:
    """torch's fake kernel takes only bf16, and its real one only aligned rows, which a shard may not have."""
    if (x.ndim, w.ndim, bias, out_dtype) != (2, 3, None, None):
        return NotImplemented
    if x.shape[1] != w.shape[1]:
        raise RuntimeError("contraction dimension of mat_a and mat_b must match")
    return tracer.call(grouped.grouped_mm, (x, w, offs), tracer.blank([x.shape[0], w.shape[2]], x), needs_data=False)


def _embedding_bag(
    tracer: GraphBuilder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = bags.SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding_idx: int | None = None,
) -> object:
    """Each bag gets a start and an end, so that bags can be split. torch's other results serve only backward."""
    if indices.ndim != 1 or table.ndim != 2:
        return NotImplemented
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    edges = offsets if has_last_offset else torch.cat([offsets, offsets.new_full((1,), indices.shape[0])])
    settings = bags.Settings(mode, by_frequency, sparse, None if padding_idx is None else padding_idx % table.shape[0])
    args = table, indices.to(dtype), edges[:-1].to(dtype), edges[1:].to(dtype), weights, settings
    result = tracer.call(bags.embedding_bag, args, tracer.blank([edges.shape[0] - 1, table.shape[1]], table), False)
    return result, *(tracer.blank([0], indices) for _ in range(3))


def _native_embedding_bag(tracer: GraphBuilder, *args: Any) -> object:
    """Here a padding index below zero means none."""
    return _embedding_bag(tracer, *(args[:8] if args[8:] and args[8] < 0 else args))


def _as_tensor(numbers: Tensor | Sequence[int], like: Tensor) -> Tensor:
    if isinstance(numbers, Tensor):
        return numbers.reshape(-1).to(like.device)
    return torch.stack([torch.scalar_tensor(number, dtype=torch.int64, device=like.device) for number in numbers])


def _ctc_loss(
    tracer: GraphBuilder,
    log_probs: Tensor,
    targets: Tensor,
    lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> object:
    if log_probs.ndim != 3:
        return NotImplemented
    lengths, target_lengths = (_as_tensor(x, log_probs) for x in (lengths, target_lengths))
    args = log_probs, targets, lengths, target_lengths, target_lengths.cumsum(0), blank, zero_infinity
    rows = tracer.call(sequences.ctc_loss, args, tracer.blank(log_probs.shape[1:2], log_probs))
    return rows if reduction == 0 else (rows / target_lengths.clamp(min=1)).mean() if reduction == 1 else rows.sum()


def _with_tensors_for_lengths(tracer: GraphBuilder, *args: Any, **kwargs: Any) -> Tensor:
    """Calls `ctc_loss`."""
    given = (
        dict(
            zip(
                ("log_probs", "targets", "input_lengths", "target_lengths", "blank", "reduction", "zero_infinity"),
                args,
                strict=False,
            )
        )
        | kwargs
    )
    for name in ("input_lengths", "target_lengths"):
        if isinstance(given[name], list | tuple):
            given[name] = _as_tensor(given[name], given["log_probs"])
    return torch.nn.functional.ctc_loss(**given)


def _gaussian_loss(
    tracer: GraphBuilder,
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """torch's own checks the variances in Python, which a graph cannot do if they are learnt."""
    shapes = input.shape, input.shape[:-1], (*input.shape[:-1], 1)
    if not isinstance(var, Tensor) or var.shape not in shapes or reduction not in ("none", "mean", "sum"):
        return torch.nn.functional.gaussian_nll_loss(input, target, var, full, eps, reduction)
    assert_async(~(var < 0).any(), "var has negative entry/entries")
    var = (var if var.ndim == input.ndim else var[..., None]).clone()
    var.detach().clamp_(min=eps)
    each = (var.log() + (input - target).square() / var + full * math.log(2 * math.pi)) / 2
    return each if reduction == "none" else getattr(each, reduction)()


def _is_live(counts: Tensor, size: Any) -> Tensor:
    """For each of the `counts`, a row that is true at so many of its first entries."""
    return torch.arange(size, device=counts.device) < counts[:, None]


def _packed(steps: Tensor, batch_sizes: Tensor, columns: Tensor) -> Tensor:
    """Of each step, the rows that have not ended yet. `columns` says where each row is."""
    step, row = _is_live(batch_sizes.to(steps.device), steps.shape[1]).nonzero().unbind(1)
    return steps[step, columns[row]]


def _unpacked(data: Tensor, batch_sizes: Tensor, rows: Tensor) -> Tensor:
    """These rows, step by step. What stands past a row's end is some other entry."""
    starts = (batch_sizes.cumsum(0) - batch_sizes).to(data.device)
    return data[(starts[:, None] + rows).clamp(max=data.shape[0] - 1)]


def _pack(tracer: GraphBuilder, x: Tensor, lengths: Tensor, batch_first: bool) -> object:
    steps, lengths = x.transpose(0, 1) if batch_first else x, lengths.cpu()  # as an input, it has moved
    is_valid = (lengths[:-1] >= lengths[1:]).all() & (lengths[-1] > 0) & (lengths[0] <= steps.shape[0])
    if lengths.shape[0] != steps.shape[1] or not is_valid.item():
        raise tracer.error("packs sequences whose lengths are not valid")
    batch_sizes = _is_live(lengths, lengths[0].item()).sum(0)
    return _packed(steps, batch_sizes, torch.arange(steps.shape[1], device=x.device)), batch_sizes


def _pad_packed(
    tracer: GraphBuilder, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, length: int
) -> object:
    live = _is_live(batch_sizes, batch_sizes[0].item())
    steps = _unpacked(data, batch_sizes, torch.arange(live.shape[1], device=data.device))
    steps = steps.masked_fill(~live.to(data.device).view(*live.shape, *[1] * (data.ndim - 1)), value)
    if length > steps.shape[0]:
        steps = torch.nn.functional.pad(steps, (0, 0) * data.ndim + (0, length - steps.shape[0]), value=value)
    return steps.transpose(0, 1) if batch_first else steps, live.sum(0).cpu()


def _recurrence(
    layer: str, tracer: GraphBuilder, data: Tensor, batch_sizes: Tensor, state: Any, weights: Any, *settings: Any
) -> object:
    """Rows come sorted by length. Multiples of the golden ratio shuffle them, so each rank gets as many steps."""
    states = [state] if isinstance(state, Tensor) else state
    num_rows, (_, _, dropout, trains, both_ways) = states[0].shape[1], settings
    rows = (torch.arange(num_rows, device=data.device, dtype=torch.float64) * (math.sqrt(5) - 1) / 2).frac().argsort()
    steps, lengths = _unpacked(data, batch_sizes, rows), _is_live(batch_sizes.to(data.device), num_rows).sum(0)[rows]
    shapes = [*steps.shape[:2], states[0].shape[2] * (1 + both_ways)], *(x.shape for x in states)
    args = steps, lengths, [x[:, rows] for x in states], weights, layer, *settings
    blanks = [tracer.blank(shape, data) for shape in shapes]
    outputs, *states = tracer.call(sequences.recurrence, args, blanks, random=bool(dropout and trains))
    columns = rows.argsort()
    return _packed(outputs, batch_sizes, columns), *(x[:, columns] for x in states)


KERNELS: dict[object, Callable[..., object]] = {
    aten._grouped_mm.default: _grouped_mm,
    aten.bincount.default: bincount,
    **dict.fromkeys((aten.embedding_bag.default, aten.embedding_bag.padding_idx), _embedding_bag),
    **dict.fromkeys((aten.ctc_loss.Tensor, aten.ctc_loss.IntList), _ctc_loss),
    aten._embedding_bag.default: _native_embedding_bag,
    aten._pack_padded_sequence.default: _pack,
    **{getattr(aten, x).data: functools.partial(_recurrence, x) for x in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
# These are caught above the dispatcher, which would fix their integers at their present values, or never see them.
BY_FUNCTION: dict[object, Callable[..., object]] = {
    PAD_PACKED: _pad_packed,
    torch.nn.functional.gaussian_nll_loss: _gaussian_loss,
    torch.nn.functional.ctc_loss: _with_tensors_for_lengths,
}
