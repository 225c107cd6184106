"""Reads the softmax of an attention that is spelt out. A head may have a sink: a score whose weight is dropped.

softmax(scores)                                    softmax(cat([scores, sinks]))[..., :-1]
softmax(scores - max(scores))                      softmax(scores) @ v * sigmoid(logsumexp(scores) - sinks)
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Node

from autopar.ir.graph import is_last_dim, operands, producer, type_of
from autopar.passes.pack.recipes import Unsuited

aten = torch.ops.aten
_RESHAPING = (aten._to_copy.default, aten.reshape.default)


class Softmax(NamedTuple):
    """`sinks` has one entry for each head."""

    scores: Node
    num_readers: int  # of the scores
    sinks: Node | None


def _is_along_keys(node: Node, target: object) -> bool:
    return node.target is target and len(node.args) > 1 and is_last_dim(node.args[1], type_of(operands(node)[0]).ndim)


def _without_peak(x: Node) -> tuple[Node, int]:
    """What `x` is but for a shift by its maximum, which a softmax ignores, and how many nodes read that."""
    if x.target is aten.sub.Tensor and len(operands(x)) == 2 and len(x.users) == 1 and not x.kwargs:
        scores, peak = operands(x)[0], producer(operands(x)[1])[0]
        is_peak = _is_along_keys(peak, aten.max.dim) or _is_along_keys(peak, aten.amax.default)
        if is_peak and peak.args[0] is scores and type_of(operands(x)[1]).ndim == type_of(x).ndim:
            return scores, 2
    return x, 1


def _for_each_head(sinks: Node, heads: int) -> Node:
    sinks = operands(sinks)[0] if sinks.target is aten.expand.default else sinks
    if type_of(sinks).numel != heads or type_of(sinks).shape[1:2] != (heads,):
        raise Unsuited
    return sinks


def _sinks_of_factor(factor: Node, scores: Node) -> Node:
    def before_reshaping(x: Node) -> Node:
        return before_reshaping(operands(x)[0]) if x.target in _RESHAPING else x

    gate, leading = before_reshaping(factor), type_of(scores).shape[:3]
    gap = before_reshaping(operands(gate)[0]) if gate.target is aten.sigmoid.default else gate
    if gap is gate or gap.target is not aten.sub.Tensor or gap.kwargs or len(operands(gap)) != 2:
        raise Unsuited
    log_sum, sinks = operands(gap)
    fits = (type_of(gap).shape, type_of(factor).shape, type_of(sinks).ndim) == (leading, (*leading, 1), 3)
    if not (fits and _is_along_keys(log_sum, aten.logsumexp.default) and log_sum.args[0] is scores):
        raise Unsuited
    return _for_each_head(sinks, leading[1])


def read_softmax(weights: Node, scaled: Node | None) -> Softmax:
    """`scaled` multiplies the attention's result, if it is to count as a part of it. Raises Unsuited."""
    drops_last = _is_along_keys(weights, aten.slice.Tensor) and weights.args[2:] in ((0, -1), (None, -1))
    softmax = operands(weights)[0] if drops_last else weights
    if not _is_along_keys(softmax, aten.softmax.int) or len(softmax.users) > 1 or len(weights.users) > 1:
        raise Unsuited
    scores, num_readers = _without_peak(operands(softmax)[0])
    if scaled and (drops_last or len(operands(scaled)) != 2 or type_of(scores).ndim != 4):
        raise Unsuited
    if scaled:
        return Softmax(scores, num_readers + 1, _sinks_of_factor(operands(scaled)[1], scores))
    if not drops_last:
        return Softmax(scores, num_readers, None)
    parts = operands(scores) if _is_along_keys(scores, aten.cat.default) else []
    if len(parts) != 2 or len(scores.users) > num_readers or type_of(parts[1]).shape[3:] != (1,):
        raise Unsuited
    return Softmax(parts[0], 1, _for_each_head(parts[1], type_of(scores).shape[1]))
