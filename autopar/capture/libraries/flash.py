"""Captures FlashAttention's functions as torch's own attention, which has rules, packs, and runs as a ring.

They are known by their parameters' names, which FlashAttention 2, 3 and 4 and the hub's kernels share:

    flash_attn_func(q, k, v, causal=True)               ->   scaled_dot_product_attention(q, k, v, is_causal=True)
    flash_attn_varlen_func(q, k, v, cu_seqlens_q, ...)  ->   varlen_attn(q, k, v, cu_seqlens_q, ...)
    either, with softcap, sinks or ALiBi                ->   flex_attention

A call with any other option goes on to the library's own code.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

from autopar import _torch
from autopar.util.scopes import own_function, running_instead
from autopar.util.versions import warn_unrecognized

_PACKAGES = ("flash_attn", "flash_attn_interface", "flash_attn.cute")
# The packed forms call the kernels themselves.
_FUNCTIONS = [f"flash_attn_{kind}{form}func" for kind in ("", "varlen_") for form in ("", "qkvpacked_", "kvpacked_")]
_TRANSFORMERS = "transformers.modeling_flash_attention_utils"
_TRANSFORMERS_NAMES = ("_flash_attention_forward", "lazy_import_flash_attention")
_UNKNOWN = "The numbers stay the same, but attention may run in Python, and whole on every rank."
# These only tune the kernels, or repeat what the tensors say.
_HINTS = {"num_splits", "pack_gqa", "sm_margin", "max_seqlen", "max_seqlen_q", "max_seqlen_k"}


class Places(NamedTuple):
    """Where the queries or the keys stand. Each tensor has rows, or one for all, and positions."""

    position: Tensor  # within its sequence, with the last query at the last key's
    sequence: Tensor | None = None  # a query sees only the keys with its own number
    is_real: Tensor | None = None  # and not padding


class AttentionOptions(NamedTuple):
    """`left` and `right` are how far a query sees, or None for no limit."""

    scale: float | None
    dropout: float
    left: int | None
    right: int | None
    cap: float
    sinks: Tensor | None
    slopes: Tensor | None

    @property
    def changes_scores(self) -> bool:
        return bool(self.cap) or self.sinks is not None or self.slopes is not None


def _sees(options: AttentionOptions, queries: Places, keys: Places, of_query: Any, of_key: Any) -> Tensor | None:
    """`of_query` and `of_key` pick the entries of a pair from a tensor of Places. None if all pairs see each other."""
    conditions = []
    if options.right is not None:
        conditions.append(of_key(keys.position) <= of_query(queries.position + options.right))
    if options.left is not None:
        conditions.append(of_key(keys.position) >= of_query(queries.position - options.left))
    if keys.sequence is not None:
        conditions.append(of_key(keys.sequence) == of_query(queries.sequence))
    if keys.is_real is not None:
        conditions.append(of_key(keys.is_real))
    return functools.reduce(torch.bitwise_and, conditions) if conditions else None


def _repeated(x: Tensor, num_heads: int) -> Tensor:
    """In the spelling that the passes undo where a kernel takes grouped heads."""
    rows, heads, *rest = x.shape
    return x[:, :, None].expand(rows, heads, num_heads // heads, *rest).reshape(rows, num_heads, *rest)


def _by_flex(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, queries: Places, keys: Places) -> Tensor:
    def picking(row: Tensor, at: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda x: x[row if x.shape[0] > 1 else 0, at]

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = _sees(options, queries, keys, picking(row, query), picking(row, key))
        return key >= 0 if seen is None else seen

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = (score / options.cap).tanh() * options.cap if options.cap else score
        if options.slopes is None:
            return score
        distance = picking(row, query)(queries.position) - picking(row, key)(keys.position)
        return score - picking(row, head)(torch.atleast_2d(options.slopes)) * distance.abs()

    blocks = flex.create_block_mask(mask_mod, q.shape[0], None, q.shape[2], k.shape[2], q.device)
    wanted = flex.AuxRequest(lse=options.sinks is not None)
    out, extra = flex.flex_attention(q, k, v, score_mod, blocks, options.scale, enable_gqa=True, return_aux=wanted)
    if options.sinks is None:
        return out
    assert extra.lse is not None
    return (out * (extra.lse - options.sinks[:, None]).sigmoid()[..., None]).to(out.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, places: tuple[Places, Places] | None) -> Tensor:
    """The tensors have rows, positions, heads and features. Padding gets zeros."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_square = options.right == 0 and q.shape[2] == k.shape[2]
    sees_all = options.right is None or q.shape[2] == 1
    if not places and options.left is None and (is_square or sees_all) and not options.changes_scores:
        causal, grouped = bool(is_square), bool(q.shape[1] != k.shape[1])
        out = scaled_dot_product_attention(
            q, k, v, None, options.dropout, causal, scale=options.scale, enable_gqa=grouped
        )
        return out.transpose(1, 2).contiguous()
    queries, keys = places or _in_line(q.shape[2], k.shape[2], q.device)
    if options.changes_scores:
        out = _by_flex(q, k, v, options, queries, keys)
    else:
        mask = _sees(options, queries, keys, lambda x: x[:, None, :, None], lambda x: x[:, None, None, :])
        k, v = (x if x.shape[1] == q.shape[1] else _repeated(x, q.shape[1]) for x in (k, v))
        out = scaled_dot_product_attention(q, k, v, mask, options.dropout, scale=options.scale)
    out = out.transpose(1, 2).contiguous()
    return out if queries.is_real is None else out.masked_fill(~queries.is_real[:, :, None, None], 0)


def _in_line(num_queries: int, num_keys: int, device: torch.device) -> tuple[Places, Places]:
    positions = torch.arange(num_keys - num_queries, num_keys, device=device), torch.arange(num_keys, device=device)
    return Places(positions[0][None]), Places(positions[1][None])


def _in_sequences(edges: Tensor, total: int) -> Places:
    """Positions count back from each sequence's end, where queries and keys are aligned."""
    tokens = torch.arange(total, dtype=edges.dtype, device=edges.device)
    sequence = torch.searchsorted(edges[1:-1], tokens, right=True)
    return Places((tokens - edges[1:][sequence])[None], sequence[None])


def _attend_sequences(
    q: Tensor, k: Tensor, v: Tensor, edges: tuple[Tensor, Tensor], options: AttentionOptions
) -> Tensor:
    """The tensors have tokens, heads and features. The counts of tokens bound the lengths, in every batch."""
    if options.changes_scores or options.dropout or not _torch.has_varlen_attention(q, v):
        places = _in_sequences(edges[0], q.shape[0]), _in_sequences(edges[1], k.shape[0])
        return _attend(q[None], k[None], v[None], options, places)[0]
    window = [-1 if side is None else side for side in (options.left, options.right)]
    settings = window == [-1, 0], options.scale, window
    return _torch.varlen_operator()(q, k, v, *edges, q.shape[0], k.shape[0], *settings)[0]


def _take_options(given: dict[str, Any]) -> AttentionOptions:
    left, right = (None if side is None or side < 0 else side for side in given.pop("window_size", (None, None)))
    scale, dropout = given.pop("softmax_scale", None), given.pop("dropout_p", 0.0)
    right = 0 if given.pop("causal", False) else right
    sinks = given.pop("s_aux", given.pop("learnable_sink", None))
    return AttentionOptions(
        scale, dropout, left, right, given.pop("softcap", 0.0), sinks, given.pop("alibi_slopes", None)
    )


def _flash_attention(
    function: Callable[..., object], places: tuple[Places, Places] | None, *args: object, **kwargs: object
) -> Any:
    """Stands for any of the libraries' functions. `places` are those of a batch that transformers would unpad."""
    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs).arguments
    given = {
        name: x for name, x in bound.items() if _is_set(x, signature.parameters[name].default) and name not in _HINTS
    }
    if "qkv" in given:
        given |= zip("qkv", given.pop("qkv").unbind(-3), strict=True)
    if "kv" in given:
        given |= zip("kv", given.pop("kv").unbind(-3), strict=True)
    if torch.are_deterministic_algorithms_enabled() or not given.get("deterministic"):
        given.pop("deterministic", None)
    q, k, v, shared = (given.pop(name, None) for name in ("q", "k", "v", "cu_seqlens"))
    edges, options = (given.pop("cu_seqlens_q", shared), given.pop("cu_seqlens_k", shared)), _take_options(given)
    is_known = (
        not given and q is not None and q.itemsize == 2 and (edges[0] is None) == (edges[1] is None) == (q.ndim == 4)
    )
    if not is_known or (options.dropout and options.changes_scores):
        if places:
            raise NotImplementedError(f"FlashAttention with padding, and with {', '.join(given) or 'these options'}")
        return function(*args, **kwargs)
    with torch.autocast(q.device.type, enabled=False):
        return _attend(q, k, v, options, places) if q.ndim == 4 else _attend_sequences(q, k, v, edges, options)


def _is_set(value: object, default: object) -> bool:
    return isinstance(value, Tensor | torch.SymInt) or (value is not None and value != default)


def _padded(mask: Tensor, num_queries: int, causal: bool, counts: bool) -> tuple[Places, Places]:
    """As transformers unpads: the queries are the last of the keys, unless this is cross-attention.

    Only a window or ALiBi `counts` the real tokens between two. Causality needs just their order.
    """
    is_real, num_keys = mask.bool(), mask.shape[1]
    position = is_real.cumsum(1) if counts else torch.arange(num_keys, device=mask.device)[None]
    keys = Places(position, None, is_real)
    if num_queries == num_keys:
        return keys, keys
    if causal and num_queries > 1:
        return Places(position[:, -num_queries:], None, is_real[:, -num_queries:]), keys
    return Places(position[:, -1:] + torch.arange(1 - num_queries, 1, device=mask.device)), keys


def _documents(position_ids: Tensor) -> tuple[Places, Places]:
    """A document starts at each of the lowest positions."""
    starts = position_ids == position_ids.min()
    places = Places(torch.arange(position_ids.shape[1], device=position_ids.device)[None], starts.cumsum(1))
    return places, places


def _transformers_attention(
    module: ModuleType, function: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """transformers would read the mask or the positions on the host, and pick tokens from all rows. Here it goes on as
    for a batch with no padding, so its own code still chooses the options that its kernel is given."""
    call = inspect.signature(function).bind(*args, **kwargs)
    given, places = call.arguments, None
    mask, position_ids = given["attention_mask"], given.get("position_ids")
    rows, length = given["query_states"].shape[:2]
    has_positions = position_ids is not None and position_ids.ndim == 2 and given.get("cu_seq_lens_q") is None
    if mask is not None:
        places = _padded(mask, length, given["is_causal"], given.get("sliding_window") is not None)
        given |= {name: given[name][:, : mask.shape[1]] for name in ("key_states", "value_states")}
        given |= dict.fromkeys(("attention_mask", "position_ids", "cu_seq_lens_q"))
    elif has_positions and rows == 1 and length == given["key_states"].shape[1]:
        places, given["position_ids"] = _documents(given["position_ids"]), None
    import_kernels = own_function(module.lazy_import_flash_attention)

    def import_ours(*args: object, **kwargs: object) -> object:
        (dense, varlen, *others), *rest = import_kernels(*args, **kwargs)
        ours = (x and functools.partial(_flash_attention, own_function(x), places) for x in (dense or varlen, varlen))
        return (*ours, *others), *rest

    with running_instead(module.lazy_import_flash_attention, import_ours):
        return function(*call.args, **call.kwargs)


def _whole_mask(function: Callable[..., object], *args: object, **kwargs: object) -> Tensor | None:
    """transformers would ask on the host whether the mask hides anything."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    mask = given.get("attention_mask")
    return mask if mask is None or mask.shape[1] == given["kv_length"] else mask[:, -given["kv_length"] :]


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    found = (getattr(sys.modules.get(package), name, None) for package in _PACKAGES for name in _FUNCTIONS)
    replaced: dict[Any, Any] = {
        function: functools.partial(_flash_attention, own_function(function), None)
        for function in filter(inspect.isfunction, found)
    }
    if (module := sys.modules.get(_TRANSFORMERS)) and all(hasattr(module, name) for name in _TRANSFORMERS_NAMES):
        attention = module._flash_attention_forward
        replaced[attention] = functools.partial(_transformers_attention, module, own_function(attention))
        if make_mask := getattr(sys.modules.get("transformers.masking_utils"), "flash_attention_mask", None):
            replaced[make_mask] = functools.partial(_whole_mask, own_function(make_mask))
    elif module:
        warn_unrecognized("transformers", "the calls of FlashAttention", _UNKNOWN)
    with contextlib.ExitStack() as stack:
        for function, replacement in replaced.items():
            stack.enter_context(running_instead(function, replacement))
        yield
