"""A parameter, gradient or optimizer state that one stage of a pipeline holds.

It is a DTensor on the whole mesh, with Shard(0) on the pipeline's axis: all rows on its owner, and none elsewhere. On
a sub-mesh it would give wrong AdamW updates and gradient norms. DTensor itself assumes even shards, so this class
runs elementwise operators on the local shards, and broadcasts the tensor to every stage for any other operator.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar._torch import tree_leaves, tree_map_only
from autopar.ir.layout import Layout, from_placements, is_elsewhere, local_shape, owner_of, to_placements, without_owner

aten = torch.ops.aten
_LOCAL = {aten.detach, aten.alias, aten.clone, aten._to_copy, aten.copy_, aten.fill_, aten.zero_}
_LOCAL |= {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like, aten.lerp_}
_NORMS = {aten._foreach_norm, aten.linalg_vector_norm}


def layout_of(tensor: DTensor) -> Layout:
    layout = tensor.mesh_layout if isinstance(tensor, Staged) else from_placements(tensor.placements, tensor.ndim)
    assert layout is not None
    return layout


def same_layout(a: DTensor, b: DTensor) -> bool:
    if isinstance(a, Staged) or isinstance(b, Staged):  # placements do not say which stage owns the tensor
        return isinstance(a, Staged) and isinstance(b, Staged) and a.mesh_layout == b.mesh_layout
    return _torch.have_one_layout(a, b) or a.placements == b.placements


def laid_out(part: Tensor, mesh: DeviceMesh, layout: Layout, shape: torch.Size) -> DTensor:
    tensor = _torch.make_dtensor(part, mesh, to_placements(layout), shape)
    set_layout(tensor, part, layout)
    return tensor


def laid_out_like(like: DTensor, part: Tensor) -> DTensor:
    if part.dtype != like.dtype or not like.is_contiguous():
        return laid_out(part, like.device_mesh, layout_of(like), like.shape)
    tensor = _torch.dtensor_like(like, part)  # far cheaper
    _stage_like(tensor, like)
    return tensor


def _stage_like(tensor: Any, like: DTensor) -> None:
    if isinstance(like, Staged):
        tensor.__class__, tensor.mesh_layout = Staged, like.mesh_layout


def set_layout(tensor: Any, part: Tensor, layout: Layout) -> None:
    """Give a DTensor another shard and layout in place, so that whoever holds it sees the change."""
    _torch.replace_local(tensor, part, to_placements(layout))
    if owner_of(layout):
        tensor.__class__, tensor.mesh_layout = Staged, layout
    elif isinstance(tensor, Staged):
        tensor.__class__ = DTensor  # type: ignore[assignment]
        del tensor.mesh_layout


def _coordinate(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(mesh.get_coordinate() or ())


def own_part(shared: Tensor, mesh: DeviceMesh, layout: Layout) -> Tensor:
    """What a rank keeps of a shard that every stage has: all of it on the owning stage, and no rows elsewhere."""
    return shared[:0].clone() if is_elsewhere(layout, _coordinate(mesh)) else shared


class Staged(DTensor):
    """A DTensor that one pipeline stage owns. `mesh_layout` names the stage, which placements cannot."""

    mesh_layout: Layout

    def shared(self) -> DTensor:
        """Broadcast from the owning stage, as a plain DTensor. Call it on every rank."""
        mesh, layout, part = self.device_mesh, without_owner(self.mesh_layout), _torch.local_tensor(self).detach()
        axis, stage = owner_of(self.mesh_layout) or (0, 0)
        shape = local_shape(layout, tuple(self.shape), tuple(mesh.shape), _coordinate(mesh))
        part = part.new_empty(shape) if is_elsewhere(self.mesh_layout, _coordinate(mesh)) else part.contiguous().clone()
        if (part := part.to(mesh.device_type)).numel():
            dist.broadcast(part, group=mesh.get_group(axis), group_src=stage)
        return _torch.make_dtensor(part, mesh, to_placements(layout), self.shape)

    def full_tensor(self, **options: Any) -> Tensor:
        return self.shared().full_tensor()

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return self.shared().redistribute(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        layout = " ".join(map(str, self.mesh_layout))
        return f"Staged(shape={tuple(self.shape)}, layout={layout}, local={_torch.local_tensor(self)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet = kwargs or {}, op.overloadpacket
        if packet in _NORMS and (packet is aten._foreach_norm or len(args) < 3 or args[2] is None):
            order = args[1] if len(args) > 1 else kwargs.get("ord", 2)
            if order > 0:
                args = tree_map_only(Staged, lambda x: x._for_norm(order), args)
                return op(*args, **kwargs)
        takes_lists = packet.__name__.startswith(("_foreach_", "_fused_", "_amp_foreach"))
        if takes_lists and packet not in _NORMS and "max" not in packet.__name__.split("_"):
            return _on_each(op, args, kwargs)
        tensors: list[Any] = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.ndim]
        staged = all(isinstance(x, Staged) for x in tensors)
        alike = staged and len({(x.mesh_layout, x.shape) for x in tensors}) <= 1
        if alike and (packet in _LOCAL or torch.Tag.pointwise in op.tags):
            local_args, local_kwargs = tree_map_only(DTensor, _part, (args, kwargs))
            result = op(*local_args, **local_kwargs)
            return args[0] if result is local_args[0] else laid_out_like(tensors[0], result)
        return _on_shared(op, args, kwargs)

    def _for_norm(self, order: float) -> DTensor:
        """As uneven shards, whose norms DTensor combines correctly. An empty shard has no maximum, so use a zero."""
        part = _torch.local_tensor(self)
        part = part.new_zeros([1] * part.ndim) if order == math.inf and not part.numel() else part
        return _torch.dtensor_like(self, part)


_torch.restore_subclass_dispatch(Staged, _stage_like)


def _part(tensor: DTensor) -> Tensor:
    return _torch.local_tensor(tensor) if tensor.ndim else tensor.full_tensor()


def _on_each(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `foreach` operator, whose lists have the same layouts position by position."""
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _torch.unscale_everywhere(op, args, kwargs)
    local = [[*map(_torch.local_tensor, x)] if isinstance(x, list) else tree_map_only(DTensor, _part, x) for x in args]
    if not (results := op(*local, **tree_map_only(DTensor, _part, kwargs))):
        return results
    return [laid_out_like(x, y) if isinstance(x, DTensor) else y for x, y in zip(args[0], results, strict=True)]


def _on_shared(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies = {id(x): x.shared() for x in tree_leaves((args, kwargs)) if isinstance(x, Staged)}
    shared_args, shared_kwargs = tree_map_only(Staged, lambda x: copies[id(x)], (args, kwargs))
    result = op(*shared_args, **shared_kwargs)
    for x in _torch.written_arguments(op, args, kwargs):
        if isinstance(x, Staged):
            _torch.local_tensor(x).copy_(own_part(_torch.local_tensor(copies[id(x)]), x.device_mesh, x.mesh_layout))
            result = x if result is copies[id(x)] else result
    return result
