"""The seconds that one operator takes under one sharding, forward and backward together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from autopar.cost.hardware import Hardware
from autopar.cost.products import occupancy, unfolding_seconds
from autopar.cost.time import TimeModel
from autopar.ir.graph import TensorType, is_lazy, operator_name
from autopar.ir.layout import PARTIAL, Layout, Shape, local_shape
from autopar.ir.operators import OpSharding, Signature
from autopar.rules.algorithm import Algorithm, num_passes
from autopar.rules.rule import Factors
from autopar.search.captured import Captured

_ATTENTION_REPEATS = 0.5  # of its forward pass: backward computes the scores again
_KEYS_PER_TILE = 128  # on a GPU, a causal query pays for one tile more than it sees
_MASKED_SPEED = 0.5  # on a GPU, of the kernel that takes a mask, against FlashAttention-2
_UNFUSED_CAST_BYTES = 16  # for each element: an fp32 copy is written, clamped and read
_CAST_KERNELS = 3, 12  # compiled, and not


def local_bytes(value: TensorType, layout: Layout, mesh: Shape) -> int:
    return math.prod(local_shape(layout, value.shape, mesh)) * value.dtype.itemsize


def model_flops(captured: Captured) -> float:
    """What a step's products need, with nothing recomputed and without the scores that a causal mask hides."""
    analysis = captured.analysis

    def flops(node: Node) -> float:
        if analysis.kind(node) != "matmul" or is_lazy(node):
            return 0
        factors = analysis.readings[node][0]
        share = factors.rule.visible / (1 + bool(factors.rule.triangular))
        flows = (each for number, each in enumerate(analysis.signatures[node].flows) if number not in factors.addends)
        return factors.flops * share * (1 + min(sum(flows), 2))

    return float(analysis.per_operator(flops).sum())


def _product_shape(factors: Factors, kept: Mapping[str, int]) -> tuple[int, int, int, int] | None:
    """A rank's batch, rows, columns and depth, if the operator is nothing but a matrix product."""
    terms = [term for number, term in enumerate(factors.operands) if number not in factors.addends]
    if factors.rule.flops is not None or len(terms) != 2:
        return None
    left, right, result = ({*itertools.chain(*term)} for term in (*terms, factors.results[0]))
    groups = left & right & result, left - right, right - left, (left & right) - result
    return (*(math.prod(kept.get(name, factors.sizes[name]) for name in group) for group in groups),)  # type: ignore[return-value]


class GraphPrices:
    """For one graph on one mesh."""

    def __init__(self, captured: Captured, time_model: TimeModel, compiles: bool) -> None:
        self._analysis, self._time_model, self._mesh = captured.analysis, time_model, time_model.mesh
        self._hardware, self._kernels = time_model.hardware, captured.fused_kernels if compiles else None

    def traffic(self, node: Node) -> tuple[bool, ...] | None:
        """Which of its tensors pass through memory, if it is compiled into a kernel with others."""
        return self._kernels.traffic(node) if self._kernels else None

    def passes(self, node: Node) -> float:
        """Its time in a step, as a multiple of its forward pass."""
        op, readings = self._analysis.signatures[node], self._analysis.readings[node]
        return num_passes(op) + _ATTENTION_REPEATS * bool(readings and readings[0].rule.attends and any(op.flows))

    def seconds(self, node: Node, sharding: OpSharding, algorithm: Algorithm) -> float:
        op, time_model, analysis = self._analysis.signatures[node], self._time_model, self._analysis
        types, layouts = op.operands + op.results, sharding.operands + sharding.results
        sizes = [local_bytes(kind, layout, self._mesh) for kind, layout in zip(types, layouts, strict=True)]
        kind, traffic, num_gradients = analysis.kind(node), self.traffic(node), sum(op.flows)
        moved, arithmetic, seconds = sum(sizes if traffic is None else itertools.compress(sizes, traffic)), 0.0, 0.0
        if readings := analysis.readings[node]:
            factors = readings[sharding.reading]
            kept = {f: sharding.factor_size(factors.sizes, f, self._mesh) for f in sharding.factors}
            share = math.prod(size / factors.sizes[f] for f, size in kept.items())
            arithmetic = self._arithmetic(node, factors, share, kept, bool(sharding.algorithm))
            moved += round(share * factors.rule.inner_bytes)
            seconds += factors.rule.inner_operators * self._hardware.op_seconds * (1 + bool(num_gradients))
            seconds += self._exchanges(op, factors, sharding, kept, sizes)
            if factors.rule.float8:
                seconds += self._casts(op, factors, sharding, sizes)
            if node.target is torch.ops.aten.convolution.default and self._hardware.device == "cpu":
                arithmetic += self._unfolding(op, sharding)
            if kind == "table":  # a lookup touches the whole table only to make its gradient, and may mask its result
                result = sizes[-1] * (2 + (PARTIAL in sharding.results[0]))
                moved = sizes[0] // 2 * bool(num_gradients) + sum(sizes[1:-1]) + result
        launches = traffic is None or any(traffic[len(op.operands) :])
        plain = arithmetic + time_model.operator(kind, moved, num_gradients, launches)
        if sharding.algorithm or sharding.fusion:
            site = analysis.site(node, sharding.reading, self._mesh)
            return seconds + algorithm.seconds(plain, sharding, site, sizes, time_model)
        return seconds + plain

    def least_seconds(self, node: Node) -> float:
        """The least that all ranks together spend on it under any sharding, without the launches of its kernels."""
        op, analysis, traffic = self._analysis.signatures[node], self._analysis, self.traffic(node)
        if is_lazy(node) or not (readings := analysis.readings[node]):
            return 0
        arithmetic = self._arithmetic(node, readings[0], 1, None, True) if "window" not in node.meta else 0
        if analysis.kind(node) in ("table", "loss") or "window" in node.meta:
            return arithmetic
        sizes = [x.nbytes for x in op.operands + op.results]
        moved = sum(sizes if traffic is None else itertools.compress(sizes, traffic))
        return arithmetic + self._time_model.operator(analysis.kind(node), moved, sum(op.flows), False)

    def _arithmetic(
        self, node: Node, factors: Factors, share: float, kept: Mapping[str, int] | None, is_even: bool
    ) -> float:
        """`kept` has a rank's part of each factor that is split. An algorithm shares causal work out evenly."""
        op, hardware, rule = self._analysis.signatures[node], self._hardware, factors.rule
        if not (flops := share * factors.flops / rule.efficiency):
            return 0
        itemsize = (op.operands + op.results)[0 if rule.attends else -1].dtype.itemsize
        if rule.attends:
            if queries := rule.triangular:
                own = 1 if is_even or not kept else kept.get(queries, factors.sizes[queries]) / factors.sizes[queries]
                spare = 0 if hardware.device == "cpu" else _KEYS_PER_TILE / factors.sizes[queries]
                flops *= min(1 - own / 2 + spare, 1)
            if hardware.device != "cpu":
                has_mask = node.target is torch.ops.aten.scaled_dot_product_attention.default and len(op.operands) > 3
                flops *= 1 / _MASKED_SPEED if has_mask else rule.visible
            return self.passes(node) * flops / hardware.attention_rate(itemsize)
        rate = hardware.rate(itemsize, convolves="conv" in operator_name(node))
        if rule.float8 and hardware.float8_flops:
            rate = 1 / (rule.float8.share / hardware.float8_flops + (1 - rule.float8.share) / rate)
        if kept is None or not hardware.processors or not (shape := _product_shape(factors, kept)):
            return num_passes(op) * flops / rate
        batch, rows, columns, depth = shape
        flows = [each for number, each in enumerate(op.flows) if number not in factors.addends]
        products = [
            (rows, columns, depth),
            *itertools.compress([(rows, depth, columns), (depth, columns, rows)], flows),
        ]
        return sum(flops / rate / occupancy(batch, *each, hardware.processors) for each in products)

    def _unfolding(self, op: Signature, sharding: OpSharding) -> float:
        x, weight = (local_shape(sharding.operands[at], op.operands[at].shape, self._mesh) for at in (0, 1))
        return num_passes(op) * unfolding_seconds(
            x, weight, stride=op.args[3], transposed=op.args[6], groups=op.args[8]
        )

    def _casts(self, op: Signature, factors: Factors, sharding: OpSharding, sizes: Sequence[int]) -> float:
        """To float8: each reads its operand for the largest magnitude, and again to scale it."""
        assert factors.rule.float8
        work, hardware, kinds = factors.rule.float8, self._hardware, op.operands + op.results
        own = sum(size / kind.dtype.itemsize for size, kind in zip(sizes, kinds, strict=True))
        elements, itemsize = work.cast_elements * own / sum(x.numel for x in kinds), op.operands[0].dtype.itemsize
        moved = 2 * itemsize + 1 + (0 if self._kernels else _UNFUSED_CAST_BYTES)
        launches = len(work.scales) * (_CAST_KERNELS[0] if self._kernels else _CAST_KERNELS[1])
        seconds = elements * moved / hardware.memory_bandwidth + launches * hardware.op_seconds
        for over, along in work.scales:
            if axes := tuple(sorted(axis for factor in over for axis in sharding.axes(factor))):
                count = math.prod(sharding.factor_size(factors.sizes, factor, self._mesh) for factor in along)
                seconds += self._time_model.collective(axes, 4 * count * (math.prod(self._mesh[a] for a in axes) - 1))
        return seconds

    def _exchanges(
        self, op: Signature, factors: Factors, sharding: OpSharding, kept: Mapping[str, int], sizes: Sequence[int]
    ) -> float:
        """Of the statistics that a norm or a loss gathers across a split factor."""
        if not (exchanged := sorted(kept.keys() & factors.rule.exchanges.keys())):
            return 0
        forward, backward = factors.rule.exchanges[exchanged[0]]
        axes = tuple(sorted(axis for factor in exchanged for axis in sharding.axes(factor)))
        row = math.prod(kept.get(f, factors.sizes.get(f, 1)) for f in factors.rule.exchanges)
        rows = sizes[0] / op.operands[0].dtype.itemsize / row
        exchange = self._time_model.collective(axes, 12 * rows * (math.prod(self._mesh[a] for a in axes) - 1))
        return (forward + backward * any(op.flows)) * (exchange + 10 * self._hardware.op_seconds)


def least_step_seconds(captured: Captured, time_model: TimeModel, compiles: bool) -> float:
    """A bound for any plan on this mesh: every operator is split evenly, and nothing is sent."""
    seconds = captured.analysis.per_operator(GraphPrices(captured, time_model, compiles).least_seconds)
    return float(seconds.sum()) / math.prod(time_model.mesh)


def time_model_for(captured: Captured, hardware: Hardware, mesh: Shape, ranks: Shape | None = None) -> TimeModel:
    seconds = least_step_seconds(captured, TimeModel(hardware, mesh, ranks), False)
    return TimeModel(hardware, mesh, ranks, seconds / max(captured.analysis.num_products, 1))
