"""`flex_attention`, and attention on sequences of varying lengths that are packed end to end."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from autopar import _torch
from autopar.ir.body import Body
from autopar.ir.graph import TensorType
from autopar.ir.layout import Split
from autopar.ir.operators import AlgorithmUse, Hole, OpSharding
from autopar.rules.algorithm import Algorithm, Prices, Site, edges_of, with_placement
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, line
from autopar.runtime.kernels.flex import Flex, flex_attention
from autopar.runtime.kernels.varlen import varlen_for_queries, varlen_with_needed_keys

_OPERATORS = 20  # to work out which keys travel
_SAMPLES, _BLOCK = 509, 128
_AND = (torch.ops.aten.bitwise_and.Tensor, torch.ops.aten.logical_and.default)


def _heads(num_heads: int, num_key_heads: int) -> tuple[str, int]:
    """The query heads' term, and their count for each `h`. A group stays whole, unless it is the only one."""
    return ("h", 1) if num_key_heads in (1, num_heads) else (f"(h={num_key_heads} !g)", num_heads // num_key_heads)


@functools.lru_cache(maxsize=256)
def _visible_share(mask: Body, num_queries: int, num_keys: int) -> float:
    """The share of blocks that a mask function leaves, from a sample. What depends on other tensors hides nothing."""
    known: dict[Node, Any] = {}
    with _torch.real_tensors():
        queries, keys = (
            torch.linspace(0, n - 1, min(n, _SAMPLES), device="cpu").long() for n in (num_queries, num_keys)
        )
        known.update(zip(mask.graph.find_nodes(op="placeholder")[2:], (queries[:, None], keys), strict=False))
        for node in mask.graph.nodes:
            given = [known[x] for x in node.all_input_nodes if x in known]
            if node.op == "call_function" and given and len(given) == len(node.all_input_nodes):
                args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
                with contextlib.suppress(RuntimeError):  # it was traced on scalars, and may name their shape
                    known[node] = node.target(*args, **{k: x for k, x in kwargs.items() if k != "device"})
            elif given and node.target in _AND:
                known[node] = given[0]
        seen = known.get(mask.graph.output_node().all_input_nodes[0])
        return 1.0 if seen is None else min(float(seen.float().mean()) + _BLOCK / num_keys, 1.0)


@register(flex_attention)
def flex(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    score_reads: Sequence[TensorType],
    mask_reads: Sequence[TensorType],
    settings: Flex,
) -> Rule:
    """What the score and mask functions read stays whole, and they get each rank's own indices."""
    heads, per_head = _heads(query.shape[1], key.shape[1])

    def local(place: Place, *operands: object) -> KernelCall:
        reads = [*operands[3 : 3 + len(score_reads)]], [*operands[3 + len(score_reads) :]]
        firsts = [place.offset(factor) * times for factor, times in (("b", 1), ("h", per_head), ("l", 1))]
        return call(flex_attention, *operands[:3], *reads, settings, firsts)

    queries, keys, reads = (
        ["b", heads, "l"],
        ["b", "h", "_", "_"],
        (["_"] * x.ndim for x in (*score_reads, *mask_reads)),
    )
    return Rule(
        line([[*queries, "_"], keys, keys, *reads], [[*queries, "_"], queries][: 1 + settings.gives_lse]),
        kind="matmul",
        flops=2.0 * math.prod(query.shape[:3]) * key.shape[2] * (query.shape[3] + value.shape[3]),
        local=local,
        ranged=("b", "h", "l"),
        attends=True,
        visible=_visible_share(settings.mask, query.shape[2], key.shape[2]) if settings.mask else 1.0,
    )


class NeededKeys(Algorithm):
    """Keys and values stay split as the queries are, and only those of a sequence that crosses a cut travel."""

    name, suits_any_strategy = "needed keys", True

    def shardings(self, plain: OpSharding, site: Site) -> Iterator[OpSharding]:
        if (axes := plain.axes("t")) and all(plain.operands[0][axis] == Split(0) for axis in axes):
            keys = [with_placement(layout, axes, Split(0)) for layout in plain.operands[1:3]]
            yield plain._replace(
                operands=(plain.operands[0], *keys, *plain.operands[3:]), algorithm=AlgorithmUse(self.name, axes)
            )

    def seconds(
        self, plain: float, sharding: OpSharding, site: Site, sizes: Sequence[int], time_model: Prices
    ) -> float:
        """A rank is taken to need half of an average sequence from the others."""
        axes, hardware = sharding.axes("t"), time_model.hardware
        ranks, sequences = math.prod(site.mesh[axis] for axis in axes), site.signature.operands[3].numel - 1
        each_way = (
            time_model.collective(axes, sizes[1] * ranks / max(sequences, 1) / 2, "send")
            + 4 * sizes[1] / hardware.memory_bandwidth
        )
        return plain + _OPERATORS * hardware.op_seconds + 2 * (1 + any(site.signature.flows)) * each_way

    def kernel(self, sharding: OpSharding, site: Site, operands: Sequence[object]) -> KernelCall:
        op, axes = site.signature, sharding.axes("t")
        args, cuts = op.arguments(operands)[0], [edges_of(x.shape[:1], axes, site.mesh) for x in op.operands[:2]]
        return call(varlen_with_needed_keys, *args[:3], [*args[3:5]], [*args[7:]], cuts, Hole(axes))


NEEDED_KEYS = NeededKeys()


@register(_torch.varlen_operator())
def varlen(query: TensorType, key: TensorType, value: TensorType, *others: Any) -> Rule | None:
    """A paged cache, or counts of the keys in use, have no rule."""
    (query_edges, _, _, longest), settings = others[:4], others[4:]
    if any(isinstance(x, TensorType) for x in settings) or query.ndim != 3:
        return None

    def local(place: Place, q: Hole, k: Hole, v: Hole, *edges: object) -> KernelCall | None:
        if not place.is_split("t"):
            return None
        return call(varlen_for_queries, q, k, v, [*edges, None][:2], [*settings], place.offset("t"), query.shape[0])

    heads = _heads(query.shape[1], key.shape[1])[0]
    keys_seen = min(longest, key.shape[0] / max(query_edges.numel - 1, 1))
    is_causal, _, window = (*settings, None, None, None)[:3]
    window = window or (-1, -1)
    width = 1 + sum(keys_seen if side < 0 else side for side in (window[0], 0 if is_causal else window[1]))
    return Rule(
        f"t {heads} _, _ h _, _ h _, _, _ -> t {heads} _, {heads} t, _",
        kind="matmul",
        flops=4.0 * query.numel * keys_seen,
        local=local,
        ranged=("t",),
        algorithms=(NEEDED_KEYS,),
        attends=True,
        visible=min(0.5 if is_causal or window[1] == 0 else 1.0, width / max(keys_seen, 1)),
    )
