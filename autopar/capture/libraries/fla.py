"""Keeps the rows of a padded batch apart in fla's layers.

They would put the real tokens of all rows end to end, in a tensor that no rule can split. Here each row's real tokens
move to its start instead. The layers are causal, so the padding behind them reaches none of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.errors import GraphBreak
from autopar.util.scopes import own_function, running_instead
from autopar.util.versions import warn_unrecognized

MODULE = "fla.layers.utils"
_NAMES = ("unpad_hidden_states", "repad_hidden_states", "update_layer_cache")
_UNKNOWN = "The numbers stay the same, but on a padded batch its kernels may run whole on every rank."


class _Moved(NamedTuple):
    """Takes the place of fla's indices of the real tokens."""

    is_real: Tensor
    places: Tensor  # of each token, after the move


def _picked(x: Tensor, positions: Tensor) -> Tensor:
    return x.gather(1, positions[:, :, None].expand(x.shape))


@contextlib.contextmanager
def intercepting(module: ModuleType) -> Iterator[None]:
    if not all(hasattr(module, name) for name in _NAMES):
        warn_unrecognized("flash-linear-attention", "the handling of padding", _UNKNOWN)
        yield
        return
    own_unpad, own_repad, own_update = (own_function(getattr(module, name)) for name in _NAMES)
    num_moved = 0  # of the layers that are running

    def unpad(hidden_states: Tensor, cu_seqlens: object, attention_mask: Tensor | None, q_len: int) -> object:
        nonlocal num_moved
        if cu_seqlens is not None or attention_mask is None or hidden_states.ndim != 3 or q_len == 1:
            return own_unpad(hidden_states, cu_seqlens, attention_mask, q_len)
        is_real = (attention_mask if attention_mask.shape[1] == q_len else attention_mask[:, -q_len:]).bool()
        order = torch.argsort((~is_real).int(), dim=1, stable=True)
        num_moved += 1
        return _picked(hidden_states, order), _Moved(is_real, order.argsort(1)), None

    def repad(hidden_states: Tensor, indices: object, batch_size: int, q_len: int) -> Tensor:
        nonlocal num_moved
        if not isinstance(indices, _Moved):
            return own_repad(hidden_states, indices, batch_size, q_len)
        num_moved -= 1
        return _picked(hidden_states, indices.places).masked_fill(~indices.is_real[:, :, None], 0)

    def update(module: object, past_key_values: object, **states: object) -> Any:
        if num_moved and past_key_values is not None:
            raise GraphBreak("It keeps the last state of a linear attention on a padded batch.")
        return own_update(module, past_key_values, **states)

    with contextlib.ExitStack() as stack:
        replacements: list[Any] = [unpad, repad, update]
        for name, replacement in zip(_NAMES, replacements, strict=True):
            stack.enter_context(running_instead(getattr(module, name), replacement))
        yield
