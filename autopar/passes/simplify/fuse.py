"""Finds runs of cheap operators that have a faster form.

mul(w, mul(x, rsqrt(add(mean(pow(x, 2)), eps))))          ->   rms_norm(x, w, eps)
add(mul(x, cos), mul(cat([neg(high), low]), sin))         ->   rotate(x, cos, sin)
mul(mul(x, 0.5), add(tanh(mul(add(x, ...), 0.797)), 1))   ->   gelu(x, approximate="tanh")
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar.capture.builder import Setting
from autopar.ir.graph import emit, is_last_dim, type_of
from autopar.ir.nodes import Outcome, counted
from autopar.rules.rule import KernelCall, call
from autopar.runtime.kernels.fused import rotate

aten = torch.ops.aten
_MUL, _ADD = aten.mul.Tensor, aten.add.Tensor


def _match(pattern: Any, value: Any, found: dict[str, Any], inner: bool = False) -> bool:
    """A pattern is a name, a literal, a list, or a tuple of an operator and its arguments' patterns."""
    if isinstance(pattern, str):
        return found.setdefault(pattern, value) == value
    if isinstance(pattern, list):
        fits = isinstance(value, list | tuple) and len(value) == len(pattern)
        return fits and all(_match(a, b, found, inner) for a, b in zip(pattern, value, strict=True))
    if not isinstance(pattern, tuple):
        close = isinstance(pattern, float) and isinstance(value, float) and math.isclose(pattern, value, rel_tol=1e-9)
        return close or (not isinstance(value, Node) and pattern == value)
    if (
        not isinstance(value, Node)
        or value.target is not pattern[0]
        or value.kwargs
        or (inner and len(value.users) > 1)
    ):
        return False
    for args in (value.args, value.args[::-1]) if pattern[0] in (_MUL, _ADD) else (value.args,):
        if _match([*pattern[1:]], args, trial := dict(found), inner=True):
            found.update(trial)
            return True
    return False


_MEAN_SQUARE = aten.mean.dim, (aten.pow.Tensor_Scalar, "x", 2), ["dim"], True
_NORMED = _MUL, "x", (aten.rsqrt.default, (_ADD, _MEAN_SQUARE, "eps"))
_HIGH, _LOW = (aten.slice.Tensor, "x", "dim", "half", "end"), (aten.slice.Tensor, "x", "dim", 0, "half")
_ROTATED = _ADD, (_MUL, "x", "cos"), (_MUL, (aten.cat.default, [(aten.neg.default, _HIGH), _LOW], "cat_dim"), "sin")
_CUBIC = _ADD, "x", (_MUL, (aten.pow.Tensor_Scalar, "x", 3), 0.044715)
_GELU = _MUL, (_MUL, "x", 0.5), (_ADD, (aten.tanh.default, (_MUL, _CUBIC, math.sqrt(2 / math.pi))), 1)


def _rms_norm(node: Node) -> KernelCall | None:
    found: dict[str, Any] = {}
    if not _match((_MUL, "weight", _NORMED), node, found) and not _match(_NORMED, node, found):
        return None
    kind, weight = type_of(found["x"]), found.get("weight")
    if not kind.ndim or not is_last_dim(found["dim"], kind.ndim) or isinstance(found["eps"], Node):
        return None
    if weight is not None and not (isinstance(weight, Node) and type_of(weight)[:2] == (kind.shape[-1:], kind.dtype)):
        return None
    wide = kind.dtype in (torch.float32, torch.float64)
    return call(aten.rms_norm.default, found["x"], [kind.shape[-1]], weight, found["eps"]) if wide else None


def _rotation(node: Node) -> KernelCall | None:
    found: dict[str, Any] = {}
    if not _match(_ROTATED, node, found) or not all(isinstance(found[name], Node) for name in ("cos", "sin")):
        return None
    kind, cos, sin = (type_of(found[name]) for name in ("x", "cos", "sin"))
    width = kind.shape[-1]
    is_last = is_last_dim(found["dim"], kind.ndim) and is_last_dim(found["cat_dim"], kind.ndim)
    swaps_halves = is_last and 2 * found["half"] == width <= found["end"]
    tables = cos == sin and cos.shape[-1:] == (width,) and not cos.requires_grad
    fits = swaps_halves and tables and type_of(node).shape == kind.shape and kind.dtype.is_floating_point
    return call(rotate, found["x"], found["cos"], found["sin"]) if fits else None


def _gelu(node: Node) -> KernelCall | None:
    found: dict[str, Any] = {}
    if not _match(_GELU, node, found) or type_of(found["x"]).dtype not in (torch.float32, torch.float64):
        return None
    return call(aten.gelu.default, found["x"], approximate="tanh")


def fuse(graph: Graph, setting: Setting) -> list[Outcome]:
    """Goes backwards, so that the longest run wins, and drops every operator that nothing reads on its way."""
    count = 0
    for node in reversed([*graph.nodes]):
        if node.op == "call_function" and not node.users and node.meta["type"]:
            graph.erase_node(node)
        elif node.target in (_MUL, _ADD) and (fused := _rms_norm(node) or _rotation(node) or _gelu(node)):
            with graph.inserting_before(node):
                node.replace_all_uses_with(emit(graph, *fused, type_of(node), dict(node.meta)))
            graph.erase_node(node)
            count += 1
    detail = counted(count, "operator") if count else "the model spells out none of them"
    return [Outcome("fuse norms, rotary embeddings and GELU", bool(count), detail)]
