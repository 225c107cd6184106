"""Matrix products, convolutions and attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.ir.operators import Hole
from autopar.rules.algorithm import Algorithm
from autopar.rules.banded import BANDED
from autopar.rules.overlapped import OVERLAPPED
from autopar.rules.registry import register
from autopar.rules.ring import RING, why_no_ring
from autopar.rules.rule import KernelCall, Place, Rule, call
from autopar.rules.summa import SUMMA
from autopar.runtime.kernels import attention as kernels
from autopar.runtime.kernels.fused import scaled_linear
from autopar.runtime.kernels.quantized import QuantizedLinear

aten = torch.ops.aten


def _product(text: str) -> Rule:
    return Rule(text, kind="matmul", runs_empty=True, algorithms=(SUMMA, *OVERLAPPED))


register(aten.mm.default)(_product("m k, k n -> m n"))
register(aten.bmm.default)(_product("b m k, b k n -> b m n"))


@register(aten.linear.default)
def linear(x: TensorType, weight: TensorType, bias: TensorType | None = None) -> Rule | None:
    if weight.ndim != 2 or (bias and bias.ndim != 1):
        return None
    return _product("... k, n k, +n -> ... n")


register(scaled_linear)(Rule("... k, n k -> ... n", kind="matmul", runs_empty=True))


@register(aten.addmm.default)
def addmm(bias: TensorType, a: TensorType, b: TensorType, **ones: object) -> Rule:
    return _product(f"+{' '.join('mn'[2 - bias.ndim :])}, m k, k n -> m n")


@register(aten.baddbmm.default)
def baddbmm(bias: TensorType, a: TensorType, b: TensorType, **scales: object) -> Rule:
    return Rule(f"+{' '.join('bmn'[3 - bias.ndim :])}, b m k, b k n -> b m n", kind="matmul")


@register(aten.matmul.default)
def matmul(a: TensorType, b: TensorType) -> Rule:
    left, rows = ("... m k", " m") if a.ndim > 1 else ("k", "")
    right, columns = ("... k n", " n") if b.ndim > 1 else ("k", "")
    return Rule(f"{left}, {right} -> ...{rows}{columns}", kind="matmul", algorithms=(SUMMA,))


@register(aten.scaled_dot_product_attention.default)
def attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    mask: TensorType | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Rule] | None:
    flops = 2.0 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    if grouped and key.shape[-3] != value.shape[-3]:
        return None

    algorithms: tuple[Algorithm, ...] = () if why_no_ring(query, key, value, mask, dropout, causal) else (RING,)
    if mask and not mask.requires_grad and mask.shape[-2:] == (query.shape[-2], query.shape[-2]):
        algorithms += (BANDED,)

    def rule(heads: str, key_heads: str) -> Rule:
        def local(place: Place, q: Hole, k: Hole, v: Hole, m: Hole | None = None) -> KernelCall | None:
            picks = heads == "h" and place.is_split("h")
            if not picks and not (causal and place.is_split("l")):
                return None
            return call(
                kernels.attention,
                *(q, k, v, m, dropout, causal),
                scale=scale,
                first_head=place.offset("h") if picks else None,
                heads_per_key=query.shape[-3] // key.shape[-3] if picks else 1,
                first_query=place.offset("l") if causal else 0,
            )

        last = [heads, "l", "_"] if grouped else ["l", "_"]
        masks = "" if mask is None else ("... " if mask.ndim >= len(last) else "") + " ".join(last[-mask.ndim :])
        text = f"... {heads} l _, ... {key_heads} _ _, ... {key_heads} _ _, {masks} -> ... {heads} l _"
        return Rule(
            text,
            kind="matmul",
            flops=flops,
            local=local,
            ranged=("h", "l") if causal else ("h",),
            triangular="l" if causal else "",
            algorithms=() if heads == "h" else algorithms,
            attends=True,
        )

    if not grouped:
        return [rule("", "")]
    # Split the key heads or their groups; or else split the query heads freely, and hand every rank all the keys.
    return [rule(f"(kv={key.shape[-3]} g)", "kv"), rule("h", "_")]


@register(aten._scaled_dot_product_flash_attention_for_cpu.default)
def cpu_attention(
    query: TensorType, key: TensorType, *others: object, attn_mask: TensorType | None = None, **options: object
) -> Rule:
    """The kernel below attention, which a capture meets where `forward` takes a gradient itself."""
    mask = "" if attn_mask is None else "n _ _ _" if attn_mask.ndim == 4 else "_ _"
    flops = 4.0 * query.numel * key.shape[-2]
    return Rule(f"n _ _ _, n _ _ _, n _ _ _, {mask} -> n _ _ _, n _ _", kind="matmul", flops=flops)


@register(QuantizedLinear)
def _quantized_linear(x: Any, packed: object, format: Any) -> Rule:
    return Rule("... _, _ -> ... _", kind="matmul", flops=2.0 * math.prod(x.shape) * format.shape[0])
