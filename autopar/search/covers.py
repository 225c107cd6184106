"""The compute behind which the runtime hides a value's collectives."""

from __future__ import annotations

import collections
import functools
import math

from torch.fx import Node

from autopar.cost.hardware import Hardware
from autopar.cost.time import Cover
from autopar.ir.graph import is_lazy, operands, result_types, type_of
from autopar.search.fusions import linear_operands
from autopar.search.prices import GraphPrices
from autopar.search.propagate import Analysis
from autopar.search.target import Constraints


class Covers:
    """For one graph on one mesh. All work is taken to be split evenly."""

    def __init__(self, analysis: Analysis, constraints: Constraints, hardware: Hardware, prices: GraphPrices) -> None:
        self._analysis, self._constraints, self._hardware, self._prices = analysis, constraints, hardware, prices
        self._ranks = math.prod(constraints.mesh) / constraints.repeats

    def of_parameter(self, weight: Node) -> Cover:
        """Microbatches wait for their parameters, and reduce the gradients after the last one."""
        if self._constraints.num_stages:
            return Cover(bucketed=True)
        return Cover(seconds := self.layer_seconds(weight), 2 * seconds, bucketed=True, waits_last=True)

    def of_activation(self, value: Node) -> Cover:
        """Its gradient is sent while the linears that read it compute their weights' gradients.

        A pipeline may need those for its bubbles.
        """
        if not self._hardware.overlap or self._constraints.num_stages > 1:
            return Cover()
        seconds = sum(self._matmul_seconds(x, value) for x in value.users if self._trains_on(x, value))
        return Cover(backward=seconds / self._constraints.repeats)

    def layer_seconds(self, weight: Node) -> float:
        """The forward time of the matmuls that read a weight, with their share of all other work."""
        return self._reading_seconds(weight) * self._work_per_matmul if self._hardware.overlap else 0

    def _trains_on(self, node: Node, value: Node) -> bool:
        numbers = node in self._analysis.signatures and linear_operands(self._analysis.signatures[node])
        if not numbers or operands(node)[numbers[0]] is not value:
            return False
        return (weight := operands(node)[numbers[1]]) in self._analysis.weights and type_of(weight).requires_grad

    def _matmul_seconds(self, node: Node, operand: Node) -> float:
        if not (readings := self._analysis.readings.get(node)) or is_lazy(node):
            return 0
        return readings[0].flops / self._ranks / self._hardware.rate(result_types(operand)[0].dtype.itemsize)

    def _reading_seconds(self, weight: Node) -> float:
        own = sum(self._matmul_seconds(x, weight) for x in weight.users)
        return own + sum(self._reading_seconds(x) for x in weight.users if x in self._analysis.weights)

    @functools.cached_property
    def _work_per_matmul(self) -> float:
        analysis, prices = self._analysis, self._prices
        forward = analysis.per_operator(lambda x: prices.least_seconds(x) / prices.passes(x)).sum() / self._ranks
        counts = collections.Counter(map(analysis.fold, analysis.parameters.values()))
        matmuls = sum(count * self._reading_seconds(weight) for weight, count in counts.items())
        return max(round(float(forward / matmuls), 2), 1) if matmuls else 1
