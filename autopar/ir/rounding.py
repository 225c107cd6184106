"""Which operators may give other bits on each rank, and which would turn that into another answer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from autopar._torch import OpOverload
from autopar.ir.graph import (
    TensorType,
    ancestors,
    has_one_result,
    is_differentiable,
    is_operator,
    result_types,
    type_of,
)

# These move or pick values, or make one step of arithmetic whose rounding IEEE 754 fixes.
_EXACT = {"_to_copy", "clone", "copy", "cat", "stack", "where", "masked_fill", "fill", "index", "index_select"}
_EXACT |= {"gather", "embedding", "constant_pad_nd", "pad", "repeat", "flip", "roll", "tril", "triu", "_unsafe_view"}
_EXACT |= {"slice_scatter", "select_scatter", "zeros", "ones", "full", "empty", "arange", "scalar_tensor", "eye"}
_EXACT |= {"add", "sub", "rsub", "mul", "div", "neg", "abs", "relu", "clamp", "clamp_min", "clamp_max", "lerp", "sqrt"}
_EXACT |= {"max", "min", "amax", "amin", "maximum", "minimum", "sort", "topk", "rand", "randn", "uniform", "normal"}
# Their results are floats, but jump.
_STEPS = {"round", "floor", "ceil", "trunc", "fix", "frac", "sign", "sgn", "heaviside", "floor_divide", "remainder"}
_STEPS |= {"fmod", "histc", "threshold", "hardshrink"}
_STEPS |= {"fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"}
_TO_PYTHON = {"item", "tolist", "numpy", "allclose", "equal", "is_nonzero", "__bool__", "__int__", "__float__"}
_TO_PYTHON |= {"__floordiv__", "__mod__"}


def _aten_name(target: object) -> str:
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) and target.namespace == "aten" else ""


def _reads_no_values(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


def is_users(target: object) -> bool:
    """Whether the operator is a library's or the user's own, so that nothing is known of its arithmetic."""
    if isinstance(target, OpOverload):
        return target.namespace not in ("aten", "prims", "autopar")
    return hasattr(target, "function")


def is_exact(target: Any) -> bool:
    """Whether equal operands are sure to give equal bits, whatever kernel a device picks."""
    name = _aten_name(target)
    return bool(name) and (target.is_view or name in _EXACT or name in _STEPS or _reads_no_values(name))


def is_decision(target: object, read: Iterable[TensorType], kwargs: Mapping[str, object]) -> bool:
    """Whether the last bit of an operand can change one of the results that are `read` by much."""
    name = _aten_name(target)
    jumps = name in _STEPS or name == "bernoulli" or bool(name == "div" and kwargs.get("rounding_mode"))
    return not _reads_no_values(name) and (jumps or any(not is_differentiable(kind.dtype) for kind in read))


def decides(name: str, result: object, kwargs: Mapping[str, object]) -> bool:
    """As `is_decision`, for a torch function that has run. One that works in place cannot be run again, and is left."""
    if _reads_no_values(name) or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs:
        return False
    results = result if isinstance(result, tuple) else (result,)
    is_discrete = any(isinstance(x, torch.Tensor) and not is_differentiable(x.dtype) for x in results)
    return is_discrete or name in _STEPS or name in _TO_PYTHON or bool(kwargs.get("rounding_mode"))


def decides_in_place(name: str) -> bool:
    return name.endswith("_") and name[:-1] in _STEPS


class Rounding:
    """Follows the last bits through some nodes of the logical graph, which come in order.

    What is made from integers and constants alone, such as positions, counts as exact.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.unsure: set[Node] = set()  # floats that may differ between the ranks
        self.decisions: set[Node] = set()  # operators that turn those into integers, flags or steps
        from_floats: set[Node] = set()
        for node in (node for node in nodes if node.op != "output"):
            sources, has_floats = node.all_input_nodes, any(is_differentiable(x.dtype) for x in result_types(node))
            if has_floats and (
                node.op == "placeholder" or "random" in node.meta or not from_floats.isdisjoint(sources)
            ):
                from_floats.add(node)
            is_inexact = is_operator(node) and not is_exact(node.target) and not from_floats.isdisjoint(sources)
            if not (is_inexact or is_users(node.target) or not self.unsure.isdisjoint(sources)):
                continue
            if has_floats:
                self.unsure.add(node)
            read = [type_of(node)] if has_one_result(node) else [type_of(x) for x in node.users if x.op != "output"]
            reads_unsure = is_users(node.target) or not self.unsure.isdisjoint(sources)
            if is_operator(node) and reads_unsure and is_decision(node.target, read, node.kwargs):
                self.decisions.add(node)

    @staticmethod
    def behind(node: Node) -> Rounding:
        return Rounding(sorted(ancestors([node])))
