"""The operators of a packed graph. In their rules, `t` is the tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from autopar.ir.graph import TensorType
from autopar.ir.layout import Layout, Split
from autopar.ir.operators import ARRANGEMENT, AlgorithmUse, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site, edges_of
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import packed
from autopar.runtime.kernels.packed_attention import packed_attention


def _with_split(layout: Layout, axes: Sequence[int], dim: int) -> Layout:
    return tuple(Split(dim) if axis in axes else placement for axis, placement in enumerate(layout))


class _TakeAcrossRanks(Algorithm):
    """The operand's tokens are split too. Those that change ranks travel by all-to-all, in place of an all-gather."""

    name, suits_any_strategy = "all-to-all", True

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        axes, dim = plain.axes("t"), site.signature.args[2][0]
        in_ranges = all(split[2:] == (1, 1) for split in plain.splits if split and split.factor == "t")
        if axes and in_ranges and not plain.axes("u") and site.signature.operands[0].shape[dim] > 1:
            operands = _with_split(plain.operands[0], axes, dim), plain.operands[1]
            yield plain._replace(operands=operands, algorithm=AlgorithmUse(self.name, axes))

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """About half of the tokens are taken to stay where they are, and all of them if none is left out."""
        if site.signature.operands[0].shape == site.signature.results[0].shape:
            return plain
        exchange = time_model.collective(sharding.axes("t"), min(sizes[0], sizes[-1]) / 2, "all_to_all")
        return plain + (1 + site.signature.flows[0]) * (exchange + 5 * time_model.hardware.op_seconds)

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        (x, index), settings, axes = site.signature.operands, site.signature.args[2:], sharding.axes("t")
        edges = edges_of([x.shape[dim] for dim in settings[0]], axes, site.mesh), edges_of(index.shape, axes, site.mesh)
        return call(packed.take_across_ranks, *operands, *settings, edges, Hole(axes), Hole(ARRANGEMENT))


class _OwnKeys(Algorithm):
    """Cross-attention's keys are split as its queries are, since a rank's bins hold the same rows of both."""

    name, suits_any_strategy = "own rows", True

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        if axes := plain.axes("t"):
            query, key, value, *leaves = plain.operands
            keys = (_with_split(layout, axes, site.signature.args[5]) for layout in (key, value))
            yield plain._replace(operands=(query, *keys, *leaves), algorithm=AlgorithmUse(self.name, axes))

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        return _attention_call(operands, site.signature.args[4:8], Hole(sharding.axes("t")))


_ACROSS_RANKS, _OWN_KEYS = _TakeAcrossRanks(), _OwnKeys()


@register(packed.take)
def take(x: TensorType, index: TensorType, token_dims: Sequence[int], *settings: object) -> Rule:
    source, tokens = dims(x.ndim, token_dims), dict(zip(token_dims, "tu", strict=False))
    result = [tokens.get(dim, name) for dim, name in enumerate(source)]
    return Rule(line([source, [*tokens.values()]], [result]), algorithms=(_ACROSS_RANKS,))


@register(packed.move_tokens)
def move_tokens(x: TensorType, dim: int, *settings: object) -> Rule:
    """Only microbatches split it. At the planned counts no token moves."""

    def local(place: Place, operand: object) -> KernelCall:
        return call(packed.move_tokens, operand, dim, *settings, Hole(ARRANGEMENT))

    term = ["t" if at == dim else "_" for at in range(x.ndim)]
    return Rule(line([term], [term]), local=local, ranged=("t",))


def _attention_call(operands: Sequence[object], settings: Sequence[object], group: object) -> KernelCall:
    return call(packed_attention, *operands[:3], [*operands[3:]], *settings, group, Hole(ARRANGEMENT))


@register(packed_attention)
def attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    leaves: Sequence[TensorType],
    *settings: Any,
    crosses: bool,
) -> Rule:
    _, dim, _, length = settings

    def local(place: Place, *operands: object) -> KernelCall:
        return _attention_call(operands, settings, place.group("t"))

    def term(tokens: str, heads: str) -> list[str]:
        return [tokens, heads, "_", "_"] if dim == 0 else ["_", heads, tokens, "_"]

    heads = f"(kv={key.shape[1]} g)"
    queries, keys = term("t", heads), term("_" if crosses else "t", "kv")
    masks = [["_", heads if leaf.shape[1] > 1 else "_", "_", "_"] if leaf.ndim else [] for leaf in leaves]
    flops = 2.0 * math.prod(query.shape[:-1]) * length * (query.shape[-1] + value.shape[-1])
    text, algorithms = line([queries, keys, keys, *masks], [queries]), (_OWN_KEYS,) if crosses else ()
    return Rule(text, kind="matmul", flops=flops, local=local, ranged=("t",), algorithms=algorithms, attends=True)
