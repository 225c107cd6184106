"""Operators on rows of different lengths, which each rank runs on its own rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def ctc_loss(
    log_probs: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, target_ends: Tensor, *settings: Any
) -> Tensor:
    """Each row's loss. Where the targets are joined in one dimension, each row's stop at `target_ends`."""
    if targets.ndim == 1:
        targets = targets[int(target_ends[0] - target_lengths[0]) : int(target_ends[-1])]
    blank, zero_infinity = settings
    return torch.ctc_loss(log_probs, targets, lengths, target_lengths, blank, 0, zero_infinity)


def recurrence(
    x: Tensor, lengths: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], layer: str, *settings: object
) -> tuple[Tensor, ...]:
    """torch's recurrent `layer` on padded steps, of which it skips those past each row's length.

    Gives the padded outputs and the last states.
    """
    packed: Any = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
    states = [state.index_select(1, packed.sorted_indices) for state in states]
    run = getattr(torch, layer)
    data, *states = run(packed.data, packed.batch_sizes, states if len(states) > 1 else states[0], weights, *settings)
    padded, _ = pad_packed_sequence(PackedSequence(data, *packed[1:]), total_length=len(x))
    return padded, *(state.index_select(1, packed.unsorted_indices) for state in states)
