"""What a graph shows about the first dimension of its inputs, along which batch="per_rank" joins the ranks' tensors.

A model may well mix the rows of its batch, as BatchNorm and contrastive losses do. What gives a sequence away is that
attention or a recurrence runs along it, or that another dimension behaves more like a batch than it does.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator

import torch
from torch.fx import Node

from autopar.ir.graph import ancestors, has_one_result, module_of, name_of, operands, operator_name, role_of, type_of
from autopar.ir.layout import Split
from autopar.rules.rule import factor_split
from autopar.runtime.kernels import bags
from autopar.runtime.kernels.flex import flex_attention
from autopar.search.propagate import Analysis

aten = torch.ops.aten
_RECURRENT = {aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input}
_ALONG_SEQUENCES = {aten.scaled_dot_product_attention.default, flex_attention, *_RECURRENT}
_LOOKUPS = {aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.embedding.default}
# These give positions within the joined tensor, whatever their operands are.
_POSITIONS = {"sort", "argsort", "topk", "nonzero", "argmax", "argmin", "max", "min", "cumsum", "arange"}


class BatchEvidence:
    """For one captured graph. `inputs` are its input placeholders, in the call's order."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.inputs = [node for node in analysis.placeholders if role_of(node) == "input"]
        # For each family of splits: the operators and operands at which it cannot go on, and those that pass it on.
        self._blocked: dict[object, list[tuple[Node, Node]]] = collections.defaultdict(list)
        self._passed: dict[object, set[tuple[Node, Node]]] = collections.defaultdict(set)
        self._attended: dict[object, Node] = {}
        for node, readings in analysis.readings.items():
            for position, value in enumerate(operands(node) if readings else ()):
                for split, family in self._families(value).items():
                    ways = [factor_split(x.operands[position], x, at, split) for at, x in enumerate(readings)]
                    if (
                        way := next((x for x in ways if x and x.factor not in readings[x.reading].windows), None)
                    ) is None:
                        self._blocked[family].append((node, value))
                        is_attention = node.target in _ALONG_SEQUENCES
                    else:
                        self._passed[family].add((node, value))
                        is_summed = analysis.kind(node) == "matmul" and readings[way.reading].is_summed(way.factor)
                        is_attention = is_summed and has_one_result(node) and family in self._families(node).values()
                    if is_attention:
                        self._attended.setdefault(family, node)

    def _families(self, value: Node) -> dict[Split, object]:
        """An input's own dimensions count even if no operator can split them."""
        own = map(Split, range(type_of(value).ndim)) if role_of(value) == "input" else ()
        return self._analysis.families(value) | {split: self._analysis.family(value, split) for split in own}

    def _leading(self, position: int) -> object:
        return self._analysis.family(self.inputs[position], Split(0))

    def _lookups(self, position: int) -> Iterator[tuple[Node, list[Node]]]:
        """The operators that pick entries along an input's first dimension, each with its indices."""
        for node, value in self._blocked[self._leading(position)]:
            if node.target in _LOOKUPS and value is operands(node)[0]:
                yield node, operands(node)[1:]

    def goes_with(self, position: int, rows: Collection[int]) -> bool:
        """Whether an input's first dimension is tied to that of the inputs in `rows`, so that it holds rows too."""
        node = self.inputs[position]
        if not node.users:  # such as a mask of ones. A list of numbers may have been summed in Python.
            return type_of(node).ndim > 1 or not type_of(node).dtype.is_floating_point
        if self._leading(position) in map(self._leading, rows):
            return True
        return any(ancestors(indices[:1]).isdisjoint(self.inputs) for _, indices in self._lookups(position))

    def attention_along(self, position: int) -> str | None:
        node = self._attended.get(self._leading(position))
        return None if node is None else f"{_describe(node)} runs along it, as along a sequence"

    def objection(self, position: int, joined: Collection[int]) -> str | None:
        """Why the first dimension of this input is not the batch, if the graph gives a reason."""
        for node in self._analysis.graph.find_nodes(op="call_function", target=bags.embedding_bag):
            if self.inputs[position] in ancestors(operands(node)[2:3]):
                return f"{_describe(node)} takes its offsets from it, which count within one rank's indices"
        for node, indices in self._lookups(position):
            given = ancestors(indices[:1], _keeps_indices).intersection(self.inputs[at] for at in joined)
            if index := next((x for x in given if _keeps_indices(x)), None):
                return f"{_describe(node)} picks from it by {name_of(index)}, which counts within one rank's rows"
        return self.attention_along(position) or self._better_dimension(position)

    def _better_dimension(self, position: int) -> str | None:
        analysis, leading = self._analysis, self._leading(position)
        fixed = {f for x in analysis.placeholders if x not in self.inputs for f in analysis.families(x).values()}
        for dim in range(1, type_of(self.inputs[position]).ndim):
            other = analysis.family(self.inputs[position], Split(dim))
            if other in fixed or other == leading or self._blocked[other] or other in self._attended:
                continue
            if mixing := next((use for use in self._blocked[leading] if use in self._passed[other]), None):
                return f"{_describe(mixing[0])} mixes its entries, and keeps those of dimension {dim} apart"
            if self._layers(other) > self._layers(leading):
                return f"it is summed away before a layer that dimension {dim} goes through"
        return None

    def _layers(self, family: object) -> set[Node]:
        weights = self._analysis.weights
        products = (node for node, _ in self._passed[family] if self._analysis.kind(node) == "matmul")
        return {node for node in products if not weights.isdisjoint(node.all_input_nodes)}


def _keeps_indices(node: Node) -> bool:
    if not has_one_result(node) or (dtype := type_of(node).dtype).is_floating_point or dtype == torch.bool:
        return False
    return node.op == "placeholder" or operator_name(node) not in _POSITIONS


def _describe(node: Node) -> str:
    return f"{operator_name(node)} in {module_of(node) or 'the model'}"
