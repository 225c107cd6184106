"""The class of a parallel model's parameters and gradients: a DTensor that acts as one device's tensor."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import AutoparError, CheckpointError, GraphBreak
from autopar.ir.layout import PARTIAL, Layout, Split, format_layout, is_storable, owner_of, replicated, without_owner
from autopar.runtime.params.aliases import watch_replica, watch_source
from autopar.runtime.params.boxes import boxes_of
from autopar.runtime.params.gradients import Reduction
from autopar.runtime.params.operators import (
    READ_NO_VALUES,
    Operation,
    flat,
    handler_of,
    map_operands,
    map_results,
    run_now,
)
from autopar.runtime.params.shards import (
    SAVED_LAYOUT,
    Shards,
    ShardView,
    Value,
    agreed,
    own_part,
    same_on_all_ranks,
    shards_of_dtensor,
    whole_shards,
)
from autopar.runtime.params.store import ParameterStore
from autopar.util.strides import Order, order_of, strides_for

aten = torch.ops.aten
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_read_grad = _GRAD.__get__
_HOOKED = "_fits_gradients"
_is_composite = functools.cache(_torch.is_composite)
NO_BROADCAST = (
    "broadcast_from_rank0=True puts the wrong rows into a fused weight's shards. Use autopar.load, or pass the whole "
    "state dict on every rank."
)


class ParallelTensor(DTensor):
    """`operators.py` runs its operators in place of DTensor. This class adds what never reaches the dispatcher.

    A pipeline stage's tensor has the placement Shard(0) on the whole mesh. On a sub-mesh, optimizers and clipping
    would not see one model.
    """

    __slots__ = ("value",)
    __slotnames__ = ["value"]  # noqa: RUF012 - what `swap_tensors` exchanges, since DTensor's slots are properties here
    value: Any  # a Value

    @staticmethod
    def of(value: Value) -> ParallelTensor:
        if isinstance(value, ShardView):
            tensor = _torch.wrapper_like(ParallelTensor, value.meta, value.base.memory.device)
        else:
            strides = value.order and strides_for(value.shape, value.order)
            tensor = _torch.wrapper_tensor(ParallelTensor, value.shape, value.memory, strides)
        tensor.value = value
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: _torch.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        if op is aten.detach.default or op is aten.alias.default:
            return cls.of(args[0].value)
        kwargs = kwargs or {}
        if _is_composite(op):  # inference mode leaves these whole
            return _torch.run_composite(op, args, kwargs, None)
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            return args[0]._reshape_in_place(op, args[1:], kwargs)
        return cls.run_operator(op, args, kwargs)

    @classmethod
    def run_operator(cls, op: _torch.OpOverload, args: Sequence[Any], kwargs: dict[str, object]) -> Any:
        """Run or record it as one, even if it is composite."""
        tensors = [x for x in flat([*args, *kwargs.values()]) if isinstance(x, Tensor)]
        first = next(x for x in tensors if isinstance(x, cls)).value.base
        written = _torch.written_positions(op)
        if written and first.reduced is None:  # a gradient may change while the ranks' checks are open
            first.store.before_write()
        records = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if (records or not written) and op.overloadpacket not in READ_NO_VALUES:
            expect_gradients(tensors, into_parallel=records and bool(written) and isinstance(args[0], cls))

        def unwrap(x: object) -> object:
            if type(x) is cls:
                return x.value
            if isinstance(x, DTensor):
                return x.value if isinstance(x, cls) else shards_of_dtensor(first.store, x, first)
            return x.clone() if isinstance(x, Tensor) and type(x) not in (Tensor, nn.Parameter) and not written else x

        call = Operation(op, *map_operands(unwrap, args, kwargs), records)
        result = (first.store.recorder.run if first.store.recorder else run_now)(call)
        if written and result is not None and op.namespace != "c10d":
            targets = [args[at] if at < len(args) else kwargs[name] for at, name in written]
            if _torch.returns_its_arguments(op):
                return targets[0] if len(targets) == 1 else tuple(targets)
        return map_results(lambda x: cls.of(x) if isinstance(x, Shards | ShardView) else x, result)

    def _reshape_in_place(self, op: _torch.OpOverload, args: Any, kwargs: dict[str, Any]) -> ParallelTensor:
        view = aten.transpose.int if op is aten.transpose_.default else _torch.out_of_place(op)
        if view is None or not view.is_view or isinstance(self, nn.Parameter):
            raise AutoparError(f"{op} cannot change {self.value.base.label} in place. Assign to its .data instead.")
        self.value = handler_of(view)(Operation(view, [self.value, *args], kwargs, False))
        with _torch.no_subclass_dispatch():
            return op(self, *args, **kwargs)

    # What DTensor's own code reads.

    @property
    def _local_tensor(self) -> Tensor:
        value = self.value
        if type(value) is Shards and not value.store.recorder:
            return value.local
        if recorder := value.base.store.recorder:  # which would not see a write to it
            recorder.flush()
        return value.local if isinstance(value, Shards) else value.read()

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        self.value.local = local

    @property
    def _spec(self) -> object:  # type: ignore[override]
        value = self.value
        if isinstance(value, ShardView):
            value = Shards(value.base.store, value.meta, replicated(value.base.owner.mesh), value.shape)
        return value.spec

    def full_tensor(self, *, grad_placements: object = None) -> Tensor:
        if grad_placements is not None:
            return _Read.apply(self, True).full_tensor(grad_placements=grad_placements)
        return _Read.apply(self, False)

    def redistribute(self, *args: object, **kwargs: object) -> DTensor:
        return _Read.apply(self, True).redistribute(*args, **kwargs)

    def to_local(self, **options: Any) -> Tensor:
        if _torch.copies_one_box(sys._getframe(1)) and not is_one_box(self):
            raise CheckpointError(NO_BROADCAST)
        expect_gradients([self])
        watch_replica(self.value.base)
        return super().to_local(**options)

    # torch.distributed.checkpoint would assume one box of an even split.

    def __create_write_items__(self, fqn: str, object: object) -> list[object]:
        return [box.write_item(fqn, self.shape) for box in boxes_of(shards_of(self))]

    def __create_chunk_list__(self) -> list[object]:
        return [box.chunk for box in boxes_of(shards_of(self))]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(box.view for box in boxes_of(shards_of(self)) if box.offsets == index.offset)

    # Attributes and methods that bypass the dispatcher.

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.value.base.memory.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return self.value.base.memory.layout

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """As on one device, earlier aliases keep the old values."""
        if _torch.is_faking():
            raise GraphBreak("The model assigns to a tensor's .data.")
        if not isinstance(new, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(new).__name__}")
        old = self.value.base
        old.store.before_write()
        value = stored_like(self, new, _layout_for(self, tuple(new.shape)))
        value.order = order_of(new)
        _DATA.__set__(self, ParallelTensor.of(value))
        self.value, value.name = value, old.name or value.name
        if _HOOKED in vars(self):
            vars(self)[_HOOKED] = value
        old.note_write("data")
        old.store.aliases.pop(value.name, None)
        if (
            value.name
            and type(new) in (Tensor, nn.Parameter)
            and not new.is_meta
            and not _is_same_memory(value.local, new)
        ):
            watch_source(value, new, lambda source: ParallelTensor.of(value).copy_(source))
        elif type(new) is Tensor:
            watch_replica(value)

    @property
    def grad(self) -> Any:
        grad = _read_grad(self)
        if grad is None or (type(grad) is ParallelTensor and grad.value.name) or type(self.value) is not Shards:
            return grad
        if type(grad) is DTensor and any(each.is_partial() for each in grad.placements):
            # Before torch 2.13, autograd stores a stock DTensor in place of ours. A sum that is pending stays so.
            _GRAD.__set__(self, grad := ParallelTensor.of(shards_of_dtensor(self.value.store, grad)))
            grad.value.reduced = layout_of(self)
        elif type(grad) is not ParallelTensor or type(grad.value) is not Shards:
            _GRAD.__set__(self, grad := ParallelTensor.of(stored_like(self, grad, layout_of(self))))
        _name_gradient(grad.value, self.value)
        return grad

    @grad.setter
    def grad(self, new: object) -> None:
        if isinstance(new, Tensor) and new.shape == self.shape and not _is_gradient_for(self, new):
            new = ParallelTensor.of(stored_like(self, new, layout_of(self)))
        _GRAD.__set__(self, new)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__set__(self, None)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        if not self.is_leaf or _torch.is_faking():
            return super().register_hook(hook)
        expect_gradients([self])
        fit = _GradientFitter(self)

        @functools.wraps(hook)
        def fitted(grad: Tensor) -> Tensor | None:
            return None if (new := hook(grad)) is None else fit(new)

        return super().register_hook(fitted)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> object:
        """With batch="local", autograd passes the parameter before the ranks' average has arrived."""

        @functools.wraps(hook)
        def once_averaged(parameter: ParallelTensor) -> None:
            if parameter.grad is not None and not parameter.value.base.store.open_passes:
                hook(parameter)

        return super().register_post_accumulate_grad_hook(once_averaged)

    def _plain(self) -> Tensor:
        return self.value.read().detach().requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """An array shares its tensor's memory, but this one may be a gathered copy. So it refuses writes."""
        array = self._plain().numpy(force=force)
        watch_replica(self.value.base)
        if not self.value.base.is_whole or self.value.base.order:
            array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> object:
        return self._plain().__dlpack__(**options)

    def storage(self) -> object:
        raise AutoparError(
            f"{self.value.base.label} has no storage of its own. Use .full_tensor(), or autopar.export for a file."
        )

    def __format__(self, format_spec: str) -> str:
        return format(self._plain(), format_spec) if format_spec or not self.ndim else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        """It never communicates, since debuggers and logs call it on one rank."""
        value = self.value
        if value.base.is_whole:
            return repr(nn.Parameter(self._plain(), self.requires_grad) if _is_parameter(self) else self._plain())
        where = f"local={value.local}" if isinstance(value, Shards) else "a view that is gathered when read"
        return f"ParallelTensor(shape={value.shape}, layout={format_layout(value.base.layout)}, {where})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # it raises
        with torch.no_grad():
            new = memo[id(self)] = self.clone().requires_grad_(self.requires_grad)
        vars(new).update(copy.deepcopy(_attributes(self), memo))
        if not _is_parameter(self):  # as nn.Parameter does
            new.grad = copy.deepcopy(self.grad, memo)
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A whole tensor is saved as a plain one, and a shard as a stock DTensor that knows its rank."""
        shards = shards_of(self)
        shards.reduce()
        if shards.is_whole:
            plain = shards.local.detach()
            saved = nn.Parameter(plain, self.requires_grad) if _is_parameter(self) else plain
        else:
            shards.owner.control.note_saved_shard()
            saved = _torch.make_dtensor(shards.local.detach(), shards.spec)
            vars(saved).update(_attributes(self), **{SAVED_LAYOUT: format_layout(shards.layout)})
        return saved.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _sparse_method(name: str) -> Callable[..., object]:
    """To torch's C++ code a sparse gradient looks dense, so its own methods go to the real tensor, gathered."""
    inherited = getattr(Tensor, name)

    def method(self: ParallelTensor, *args: object, **kwargs: object) -> Any:
        if not self.is_sparse:
            return inherited(self, *args, **kwargs)
        return inherited(self.value.base.make_whole(), *args, **kwargs)

    return method


for _name in _torch.SPARSE_METHODS:
    setattr(ParallelTensor, _name, _sparse_method(_name))
_torch.restore_subclass_dispatch(ParallelTensor)


def _name_gradient(grad: Shards, parameter: Shards) -> None:
    if grad.name is None and parameter.name:
        grad.name = f"the gradient of {parameter.name}"
        grad.is_gradient = True


def set_first_gradient(parameter: ParallelTensor, grad: Shards) -> bool:
    """Make it the parameter's `.grad`, as autograd would. It returns False where autograd has more to do."""
    if _read_grad(parameter) is not None or _torch.has_gradient_hooks(parameter):
        return False
    if not (parameter.is_leaf and parameter.requires_grad and parameter.grad_dtype == grad.memory.dtype):
        return False
    _name_gradient(grad, parameter.value)
    _GRAD.__set__(parameter, ParallelTensor.of(grad))
    return True


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    return a.is_sparse or b.is_sparse or (a.data_ptr(), a.shape) == (b.data_ptr(), b.shape)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _attributes(tensor: Tensor) -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name != _HOOKED}


def shards_of(tensor: Any) -> Shards:
    """A view has none of its own, and gets a whole copy."""
    value = tensor.value
    return value if isinstance(value, Shards) else whole_shards(value.base.store, value.read().clone())


def layout_of(tensor: Any) -> Layout:
    return tensor.value.layout if isinstance(tensor.value, Shards) else replicated(tensor.value.base.owner.mesh)


def is_one_box(tensor: object) -> bool:
    """Whether a rank's shard is the one range of rows that its placements suggest."""
    layout = layout_of(tensor)
    return not owner_of(layout) and all(each.outer == 1 for each in layout if isinstance(each, Split))


def laid_out(
    store: ParameterStore, part: Tensor, layout: Layout, shape: torch.Size, order: Order = None
) -> ParallelTensor:
    shards = Shards(store, part, layout, tuple(shape))
    shards.order = order
    return ParallelTensor.of(shards)


def laid_out_like(like: Any, part: Tensor) -> ParallelTensor:
    return ParallelTensor.of(like.value.like(part))


def _layout_for(tensor: ParallelTensor, shape: tuple[int, ...]) -> Layout:
    """The tensor's layout, as far as it can hold for a new shape."""
    layout, mesh = layout_of(tensor), tensor.value.base.mesh
    if len(shape) != tensor.ndim:
        return replicated(mesh)
    if shape == tensor.shape or is_storable(without_owner(layout), shape, mesh):
        return layout
    return tuple(Split(each.dim) if isinstance(each, Split) else each for each in layout)


def stored_like(tensor: Any, new: Tensor, layout: Layout) -> Shards:
    """The values of `new` on the mesh of `tensor`. They stay in the same memory if they are in `layout` already."""
    base, shape = tensor.value.base, tuple(new.shape)
    world, source = base.owner, getattr(new, "value", None) if isinstance(new, ParallelTensor) else None
    if source is None and isinstance(new, DTensor):
        source = shards_of_dtensor(base.store, new, base)
    if isinstance(source, Shards) and source.mesh == base.mesh and source.owner.control is world.control:
        if source.layout == layout and not source.per_rank:
            return source
        if not source.per_rank:
            return Shards(base.store, source.read(layout), layout, shape, base.mesh)
    whole = new.detach() if source is None else source.read()
    whole = whole if type(whole) is Tensor else whole.clone()
    if (source is None or source.base.per_rank) and not base.is_own:
        whole = agreed(world, whole, base.label)
    part = own_part(base.world, whole_shards(base.store, whole).local, layout).to(base.local.device)
    return Shards(base.store, part, layout, shape, base.mesh)


def _is_gradient_for(tensor: ParallelTensor, grad: Tensor) -> bool:
    value = grad.value if isinstance(grad, ParallelTensor) else None
    return isinstance(value, Shards) and not value.per_rank and (value.is_partial or value.is_like(tensor.value))


class _GradientFitter:
    """A hook that gives a gradient from outside the model's graph the layout of its parameter.

    Where the ranks have used the parameter with different data, it averages their gradients, as DDP does.
    """

    def __init__(self, tensor: ParallelTensor) -> None:
        self._attributes = vars(tensor)  # a reference to the tensor itself, even a weak one, would break `Module.to`
        self._attributes[_HOOKED] = tensor.value.base

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        like: Shards = self._attributes[_HOOKED]
        if grad is None or tuple(grad.shape) != like.shape:
            return grad
        for reducer in like.store.open_passes:
            reducer.before_outside_gradient(like)
        world, value = like.owner, grad.value if isinstance(grad, ParallelTensor) else None
        if isinstance(value, Shards) and not value.per_rank and (value.is_partial or value.is_like(like)):
            return grad
        if torch.is_grad_enabled() and grad.requires_grad:  # create_graph=True
            return grad
        if isinstance(grad, DTensor) and not (value and value.base.per_rank):
            return ParallelTensor.of(stored_like(ParallelTensor.of(like), grad, like.layout))
        whole = (value.read() if value else grad).to_dense()
        if not same_on_all_ranks(world, [whole], f"the gradient of {like.label}"):
            everywhere = Shards(like.store, whole, replicated(world.mesh), like.shape)
            with world.running_collectives():
                reduction = Reduction.of([everywhere], [whole], [(PARTIAL,) * len(world.mesh)], like.label)
                whole = reduction.wait()[0] / world.size
        part = own_part(like.world, whole, like.layout)
        return ParallelTensor.of(
            like.like(part.to(like.local.device, memory_format=torch.contiguous_format, copy=True))
        )


def has_own_hooks(tensor: Tensor) -> bool:
    """Whether the script has put a hook on its gradient."""
    return any(not isinstance(hook, _GradientFitter) for hook in _torch.gradient_hooks(tensor))


def _as_plain(grad: Tensor | None) -> Tensor | None:
    return grad.value.read() if isinstance(grad, ParallelTensor) else grad


def expect_gradients(tensors: list[Tensor], into_parallel: bool = False) -> None:
    """Hook the leaves that are used outside the model. `into_parallel` says that plain ones are written into ours."""
    for x in tensors:
        if not x.requires_grad:
            continue
        if not isinstance(x, ParallelTensor):
            if into_parallel:
                x.register_hook(_as_plain)
        elif not _torch.is_view(x) and x.is_leaf and vars(x).get(_HOOKED) is not x.value.base:
            _torch.put_hook_first(x, _GradientFitter(x))


class _Read(_torch.Function):
    """The whole tensor as a plain one, or with `as_dtensor` the shards as a stock DTensor."""

    @staticmethod
    def forward(ctx: _torch.Context, x: ParallelTensor, as_dtensor: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        expect_gradients([x])
        if not as_dtensor:
            whole = x.value.read().detach()
            return x.value.as_seen(whole) if isinstance(x.value, Shards) else whole
        shards = shards_of(x)
        if owner_of(shards.layout):
            layout = without_owner(shards.layout)
            shards = Shards(shards.store, shards.read(layout), layout, shards.shape, shards.mesh)
        return _torch.make_dtensor(shards.local.detach(), shards.spec)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, None]:
        _torch.before_gradients_are_added()
        return grad, None
