"""Recurrent layers and their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.rules.registry import Batched, register
from autopar.rules.rule import Rule, line
from autopar.runtime.kernels import sequences

aten = torch.ops.aten


@register(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(x: TensorType, state: Any, weights: Sequence[TensorType], *settings: object) -> Rule:
    steps = ["n", "_", "_"] if settings[-1] else ["_", "n", "_"]
    states = [["_", "n", "_"]] * (1 if isinstance(state, TensorType) else len(state))
    flops = 2.0 * x.shape[0] * x.shape[1] * sum(weight.numel for weight in weights)
    text = line([steps, *states, *(["_"] * weight.ndim for weight in weights)], [steps, *states])
    return Rule(text, kind="matmul", flops=flops)


@register(sequences.recurrence)
def recurrence_by_length(
    x: TensorType, lengths: TensorType, states: Sequence[TensorType], weights: Sequence[TensorType], *settings: object
) -> Rule:
    steps, state = ["_", "n", "_"], [["_", "n", "_"]] * len(states)
    flops = 2.0 * x.shape[0] * x.shape[1] * sum(weight.numel for weight in weights)
    text = line([steps, ["n"], *state, *(["_"] * weight.ndim for weight in weights)], [steps, *state])
    return Rule(text, kind="matmul", flops=flops)


# A GPU's cells. On a CPU, torch spells them out.
register(aten._thnn_fused_lstm_cell.default, aten._thnn_fused_gru_cell.default)(Batched(1))
