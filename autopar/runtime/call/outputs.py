"""Outputs that stay sharded until somebody reads them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError, RankError
from autopar.ir.layout import Layout, Shape
from autopar.runtime.comm.world import World
from autopar.util.strides import Order, order_of, strides_for

T = TypeVar("T")
DROPPED_UNREAD = 'Backward needs an output that was dropped unread. Keep it, or pass outputs="full".'
Finish = Callable[..., Tensor]  # makes the full output from this rank's parts


class Resident(Tensor):
    """An earlier output that was never gathered, as an input. It has the global shape, and `part` is the shard."""

    part: Tensor
    mesh_layout: Layout
    world: World
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _torch.OpOverload, types: Sequence[type], args: object = (), kwargs: object = None
    ) -> Any:
        raise AssertionError(op)


class Unavailable(Tensor):
    """What `forward` would have kept on the model, had it run on the whole batch at once."""

    label: str
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def named(label: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Unavailable:
        tensor = _torch.wrapper_tensor(Unavailable, shape, torch.empty(0, dtype=dtype, device=device))
        tensor.label = label
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _torch.OpOverload, types: Sequence[type], args: object = (), kwargs: object = None
    ) -> Any:
        next(x for x in _torch.tree_leaves((args, kwargs)) if isinstance(x, cls)).tolist()

    def tolist(self) -> NoReturn:
        raise AutoparError(
            f"{self.label} is not kept when train_step runs a pipeline, whose microbatches never form that tensor. "
            "Call the model and backward yourself, or use another strategy."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unavailable({self.label})"


class Reader:
    """Gathers one model's lazy outputs, once it knows that every rank is reading the same one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.in_step = False  # the ranks are known to read alike, as inside `generate`

    def defer(
        self, parts: Sequence[Tensor], finish: Finish, shape: Shape, order: Order, dtype: torch.dtype, what: str | None
    ) -> LazyTensor:
        """A tensor that stands for `finish(*parts)`. `what` names it if that communicates."""
        return _Defer.apply(finish if what is None else self.together(finish, what), (shape, order), dtype, *parts)

    def together(self, finish: Callable[..., T], what: str) -> Callable[..., T]:
        """`finish`, once all ranks have come to read `what` of the call that is running now."""
        world, call = self._world, self._world.control.count

        def gather(*leaves: Tensor) -> T:
            if self.in_step:
                return finish(*leaves)
            with world.reading(what or "the output", call) as everyone:
                if all(theirs == call for theirs in everyone):
                    return finish(*leaves)
            raise RankError(f"The ranks are reading {what} of different calls of the model.")

        return gather


class _Defer(torch.autograd.Function):
    """Makes a LazyTensor. Its read happens below autograd, so it records a graph of its own for backward to run."""

    @staticmethod
    def forward(
        ctx: _torch.Context, finish: Finish, form: tuple[Shape, Order], dtype: torch.dtype, *parts: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        recorded: list[Tensor] = []  # the whole tensor and the parts. Until a read, autograd keeps neither alive.

        def read() -> Tensor:
            if not recorded:
                with _torch.above_autograd():
                    views = [part.view_as(part) for part in parts]  # where backward's own pass ends
                    recorded.extend([finish(*views), *views])
            return recorded[0].detach()

        ctx.recorded, ctx.read, ctx.count, ctx.finish = recorded, weakref.ref(read), len(parts), finish
        like = torch.empty(0, dtype=dtype, device=parts[0].device)
        lazy = _torch.wrapper_tensor(LazyTensor, form[0], like, strides_for(*form))
        lazy._whole = read
        return lazy

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (3 + ctx.count)
        if not ctx.recorded and (ctx.read() is None or ctx.read()() is None):
            raise AutoparError(DROPPED_UNREAD)
        whole, *parts = ctx.recorded
        if torch.is_grad_enabled():  # a later pass would free the recorded graph, which this node needs again then
            whole = ctx.finish(*parts)
        wanted = [x for x in parts if x.requires_grad]
        found = iter(torch.autograd.grad(whole, wanted, grad, retain_graph=True, create_graph=torch.is_grad_enabled()))
        return None, None, None, *(next(found) if x.requires_grad else None for x in parts)


class LazyTensor(Tensor):
    """A full output. Its shape and dtype are free to read; the first use of its values all-gathers them."""

    _whole: Tensor | Callable[[], Tensor]
    _resident: Resident | None = None
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def reading(read: Callable[[], Tensor], like: Tensor) -> LazyTensor:
        lazy = _torch.wrapper_tensor(LazyTensor, like.shape, like, like.stride())
        lazy._whole = read
        return lazy

    @staticmethod
    def values_of(x: Tensor) -> Tensor:
        return x._read() if isinstance(x, LazyTensor) else x

    def _read(self) -> Tensor:
        if not isinstance(self._whole, Tensor):
            self._whole, self._resident = self._whole(), None
        return self._whole

    def alias(self) -> LazyTensor:
        """Another tensor object for the same values, which are gathered once for both."""
        other = _torch.wrapper_tensor(LazyTensor, self.shape, self, self.stride())
        other._whole, other._resident = self._whole, self._resident
        return other

    def lazily_as(self, dtype: torch.dtype) -> LazyTensor:
        return _Defer.apply(lambda x: x.to(dtype), (self.shape, order_of(self)), dtype, self)

    def keep_shard(self, world: World, part: Tensor, layout: Layout, shape: Shape) -> None:
        """Let a later call take `part` as it is, with no all-gather. `shape` is the global one."""
        self._resident = resident = _torch.wrapper_tensor(Resident, shape, part)
        resident.part, resident.mesh_layout, resident.world = part, layout, world

    def as_input(self, world: World) -> Tensor:
        """Its shards as they are, if nobody has read it and it goes back to the same ranks."""
        if self._resident is not None and self._resident.world is world:
            return self._resident
        return self.clone() if self.requires_grad else self._read()

    def _plain(self) -> Tensor:
        return self._read().detach().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: _torch.OpOverload, types: Sequence[type], args: Any = (), kwargs: object = None
    ) -> Any:
        plain_args, plain_kwargs = _torch.tree_map_only(LazyTensor, cls._read, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else result

    # These bypass the dispatcher.
    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._plain().numpy(force=force)

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def untyped_storage(self) -> Any:
        return self._read().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        if isinstance(self._whole, Tensor):
            return repr(self._whole)
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, gathered when read)"
