"""A layer in the form of fla's GatedDeltaNet."""

import torch
from fla import ChunkGatedFunction
from fla.layers.utils import repad_hidden_states, unpad_hidden_states, update_layer_cache
from torch import nn


class GatedLinearAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.qkv, self.gate, self.out = nn.Linear(width, 3 * width), nn.Linear(width, heads), nn.Linear(width, width)
        self.A_log = nn.Parameter(torch.randn(heads))

    def forward(self, hidden_states, attention_mask=None, past_key_values=None):
        rows, length, _ = hidden_states.shape
        x, indices, edges = unpad_hidden_states(hidden_states, None, attention_mask, length)
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.A_log), -1)).unbind(2)
        mixed, state = ChunkGatedFunction.apply(q, k, v, self.gate(x), self.A_log, edges)
        update_layer_cache(self, past_key_values, recurrent_state=state)
        return repad_hidden_states(self.out(mixed.flatten(2)), indices, rows, length)
