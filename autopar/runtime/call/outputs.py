"""Outputs that stay sharded until somebody reads them."""

from __future__ import annotations

import datetime
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import RankError
from autopar.ir.layout import Layout, Shape
from autopar.runtime.comm.world import World
from autopar.runtime.kernels.ops import refuse_double_backward

READ_TIMEOUT = datetime.timedelta(seconds=20)
Finish = Callable[..., Tensor]  # makes the full output from this rank's parts


class Resident(Tensor):
    """An earlier output that was never gathered, as an input. It has the global shape, and `part` is the shard."""

    part: Tensor
    mesh_layout: Layout
    world: World
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise AssertionError(op)


class Reader:
    """Gathers one model's lazy outputs, once it knows that every rank is reading the same one.

    The barrier goes through the store, not a collective, so a rank that times out leaves the process groups usable.
    """

    def __init__(self, world: World, name: str) -> None:
        self._world, self._name = world, name
        self.serials = itertools.count()
        self.in_step = False  # the ranks are known to read alike, as inside `generate`

    def wait_for_readers(self, serial: int, attempt: int, what: str | None) -> None:
        if self.in_step or what is None:
            return
        store, size = _torch.default_store(), self._world.size
        key = f"autopar/read/{self._name}/{serial}/{attempt}"
        if store.add(key, 1) == size:
            store.compare_set(f"{key}/verdict", "", "all")
        deadline, pause = time.monotonic() + READ_TIMEOUT.total_seconds(), 5e-5
        while not store.check([f"{key}/verdict"]) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.02))
        if store.compare_set(f"{key}/verdict", "", "some") != b"all":
            raise RankError(
                f"The output {what} was read on only some ranks within {READ_TIMEOUT.seconds} s. It is gathered when "
                'it is read, so read it on every rank, or pass outputs="full" to gather it in every call.'
            )
        if store.add(key, 1) == 2 * size:
            store.delete_key(key)
            store.delete_key(f"{key}/verdict")

    def defer(self, parts: Sequence[Tensor], finish: Finish, shape: Shape, what: str | None) -> LazyTensor:
        """A tensor that stands for `finish(*parts)`. `what` names it if that communicates."""
        serial, attempts = next(self.serials), itertools.count()
        return _Defer.apply(finish, shape, lambda: self.wait_for_readers(serial, next(attempts), what), *parts)


class _Defer(torch.autograd.Function):
    """Makes a LazyTensor. Its read happens below autograd, so it records a graph of its own for backward to run."""

    @staticmethod
    def forward(ctx: Any, finish: Finish, shape: Shape, wait_for_readers: Callable[[], None], *parts: Tensor) -> Any:
        leaves = [part.detach().requires_grad_(part.requires_grad) for part in parts]

        @functools.cache
        def read() -> Tensor:
            with _torch.above_autograd():
                wait_for_readers()
                return finish(*leaves)

        ctx.leaves, ctx.read = leaves, read
        lazy = _torch.wrapper_tensor(LazyTensor, shape, parts[0])
        lazy._whole = lambda: read().detach()
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        found = iter(torch.autograd.grad(ctx.read(), [x for x in ctx.leaves if x.requires_grad], grad, True))
        return None, None, None, *(next(found) if x.requires_grad else None for x in ctx.leaves)


class LazyTensor(Tensor):
    """A full output. Its shape and dtype are free to read; the first use of its values all-gathers them."""

    _whole: Tensor | Callable[[], Tensor]
    _resident: Resident | None = None
    __torch_function__ = _torch.no_torch_function

    def _read(self) -> Tensor:
        if not isinstance(self._whole, Tensor):
            self._whole, self._resident = self._whole(), None
        return self._whole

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
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = _torch.tree_map_only(LazyTensor, cls._read, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else result

    # These bypass the dispatcher.
    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def untyped_storage(self) -> Any:
        return self._read().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        if isinstance(self._whole, Tensor):
            return repr(self._whole)
        return f"LazyTensor(shape={tuple(self.shape)}, dtype={self.dtype}, gathered when read)"
