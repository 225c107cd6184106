"""Records the operators whose results' sizes depend on data, such as `nonzero`. Each call measures those sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar._torch import OpOverload, tree_leaves
from autopar.capture.builder import GraphBuilder
from autopar.capture.guards import count
from autopar.ir.graph import set_types

aten = torch.ops.aten


def record(tracer: GraphBuilder, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> object:
    result: Any = _from_masks(tracer, op, *args)
    node = tracer.record(op, args, kwargs, () if result is None else result, False)
    node.meta["by_data"] = True
    if result is None:
        real = tracer.values.compute(node, tracer.error)
        results = [
            tracer.blank([tracer.read_data(node, functools.partial(_size, number, dim)) for dim in range(x.ndim)], x)
            for number, x in enumerate(tree_leaves(real))
        ]
        set_types(node, result := results[0] if isinstance(real, Tensor) else tuple(results))
        node.meta |= {"device": real.device} if isinstance(real, Tensor) else {}
    tracer.bind_results(result, node)
    return result


def _size(number: int, dim: int, results: object) -> int:
    return tree_leaves(results)[number].shape[dim]


def _from_masks(tracer: GraphBuilder, op: OpOverload, x: Any, *others: Any) -> Tensor | None:
    """A blank result, where only a mask's count decides its shape. What is picked may then depend on parameters."""
    if op is aten.nonzero.default:
        return tracer.blank([tracer.read_data(tracer.read(x), count), x.ndim], x, torch.int64)
    if op is aten.masked_select.default:
        repeats = (x * others[0]).numel() // torch.sym_max(others[0].numel(), 1)
        return tracer.blank([tracer.read_data(tracer.read(others[0]), count) * repeats], x)
    if op is not aten.index.Tensor:
        return None
    indices: list[Tensor | None] = []
    for index in others[0]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        elif index.shape != x.shape[len(indices) : len(indices) + index.ndim]:
            raise IndexError("The shape of a mask does not match that of the tensor.")
        else:
            indices += [tracer.blank([tracer.read_data(tracer.read(index), count)], x, torch.int64)] * index.ndim
    return op(x, indices)
