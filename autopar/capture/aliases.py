"""Functionalization: turns in-place writes, also through views, into new values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from autopar._torch import tree_map_only
from autopar.ir.graph import TensorType, emit_result, named, type_of
from autopar.runtime.kernels.ops import with_value, write_into

aten = torch.ops.aten
Emit = Callable[..., Node]

_SQUEEZES = {aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
RESHAPES = frozenset({aten.view.default, aten._unsafe_view.default, aten.alias.default, *_SQUEEZES})


@dataclass(frozen=True)
class View:
    """How a tensor derives from the one that it shares memory with. `index` picks among several results."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    types: Any
    index: int | None = None


class Slot:
    """The graph node that holds one tensor object's current value. A view's is derived again after a write."""

    def __init__(self, node: Node, base: Slot | None = None, view: View | None = None) -> None:
        self.node, self.base, self.view = node, base, view
        self.root: Slot = base.root if base else self
        self.version: int = base.root.version if base else 0

    def read(self, emit: Emit) -> Node:
        if self.base and self.view and self.version != self.root.version:
            view = self.view
            node = emit(view.op, (self.base.read(emit), *view.args), view.kwargs, view.types)
            node = node if view.index is None else emit_result(node, view.index)
            self.node = self.keeping_history(node, emit) if view.op is aten.detach.default else node
            self.version = self.root.version
        return self.node

    def write(self, node: Node, emit: Emit) -> None:
        if self.base and self.view:
            self.base.write(_written_base(self.base, self.view, node, emit), emit)
        else:
            self.version += 1
        self.node, self.version = node, self.root.version

    def keeping_history(self, new: Node, emit: Emit) -> Node:
        """`new` as a write that autograd does not see: the gradient goes where it went before."""
        if type_of(new).requires_grad:
            new = emit(aten.detach.default, (new,), {}, type_of(new))
        return emit(with_value, (self.node, new), {}, type_of(new)) if type_of(self.node).requires_grad else new


def _written_base(base: Slot, view: View, new: Node, emit: Emit) -> Node:
    old = base.read(emit)
    whole: TensorType = type_of(old)
    if view.op is aten.detach.default:
        return base.keeping_history(new, emit)
    if view.op in RESHAPES:
        return emit(aten.view.default, (new, list(whole.shape)), {}, whole)
    if view.op in (aten.t.default, aten.transpose.int):
        return emit(view.op, (new, *view.args), {}, whole)
    if view.op is aten.permute.default:
        order = [dim % whole.ndim for dim in view.args[0]]
        return emit(view.op, (new, [order.index(dim) for dim in range(whole.ndim)]), {}, whole)
    if view.op in (aten.select.int, aten.slice.Tensor) and whole.dtype.is_complex:
        return emit(write_into, (old, new, view.op.overloadpacket.__name__, *view.args), {}, whole)
    if view.op is aten.view_as_real.default:
        return emit(aten.view_as_complex.default, (new,), {}, whole)
    if view.op is aten.view_as_complex.default:
        return emit(aten.view_as_real.default, (new,), {}, whole)
    if view.op is aten.select.int:
        return emit(aten.select_scatter.default, (old, new, *view.args), {}, whole)
    if view.op is aten.slice.Tensor:
        return emit(aten.slice_scatter.default, (old, new, *view.args), {}, whole)

    args, kwargs = tree_map_only(torch.SymInt, int, (view.args, view.kwargs))

    def write(whole: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        if view.index is None:
            result = whole.clone(memory_format=torch.contiguous_format)
            view.op(result, *args, **kwargs).copy_(part)
            return result
        # Autograd refuses writes to one of several views, so write by flat index.
        positions = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
        chosen = view.op(positions, *args, **kwargs)[view.index]
        return whole.flatten().index_put((chosen,), part).view(whole.shape)

    name = f"write_through_{view.op.overloadpacket.__name__}"
    return emit(named(write, name, constants=(args, view.index)), (old, new), {}, whole)
