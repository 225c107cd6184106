"""torch's `TransformerEncoder`, which in inference skips padded positions by nested tensors, and gives zeros there.

It does so only if nothing is tracing it. So its own code is asked whether it would, and the zeros are then put in.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autopar.util.scopes import own_function, running_instead


class _WouldNest(BaseException):
    """Its argument says which positions are kept."""


def _would_nest(source: Tensor, kept: Tensor, **options: object) -> NoReturn:
    raise _WouldNest(kept)


def _is_left_aligned(source: Tensor, kept: Tensor) -> bool:
    return bool((kept[:, 1:] <= kept[:, :-1]).all())


def _forward(
    self: Any, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> Tensor:
    original = own_function(nn.TransformerEncoder.forward)
    if src_key_padding_mask is None or self.layers[0].training:
        return original(self, src, mask, src_key_padding_mask, is_causal)
    # Only its own frame gets these answers. Its layers still see that they are traced.
    answers = {"_nested_tensor_from_mask": _would_nest, "_nested_tensor_from_mask_left_aligned": _is_left_aligned}
    asked = types.FunctionType(original.__code__, original.__globals__ | {"torch": _Torch(answers)})
    try:
        return asked(self, src, mask, src_key_padding_mask, is_causal)
    except _WouldNest as nesting:
        (kept,) = nesting.args
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=kept.logical_not())
    src = src.masked_fill(kept.logical_not().unsqueeze(-1), 0)
    return src if self.norm is None else self.norm(src)


class _Torch:
    """The module `torch`, with some other functions."""

    def __init__(self, answers: Mapping[str, object]) -> None:
        vars(self).update(answers, overrides=self, has_torch_function=lambda tensors: False)

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)


def intercepting() -> contextlib.AbstractContextManager[None]:
    return running_instead(nn.TransformerEncoder.forward, _forward)
