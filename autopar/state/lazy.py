"""Tensors that have a shape, a device and a recipe, but no data yet."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar._torch import tree_leaves, tree_map_only
from autopar.capture.arguments.structure import template, tensors_in
from autopar.state.parts import Stored
from autopar.state.tape import Cell, Ref, TapeEntry, compute, settle_generators

aten = torch.ops.aten
_CELLS: weakref.WeakKeyDictionary[object, Cell] = weakref.WeakKeyDictionary()  # by meta storage
_OVERWRITES = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_, aten.random_)
_DATA: Any = Tensor.data


class Deferred(Tensor):
    """A tensor whose operators are recorded. Outside `lazy_init`, use with real data materializes it in place."""

    _meta: Tensor
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def over(meta: Tensor, device: torch.device) -> Deferred:
        if meta.untyped_storage() not in _CELLS:
            _CELLS[meta.untyped_storage()] = Cell(meta.untyped_storage().nbytes(), device)
        tensor = _torch.wrapper_like(Deferred, meta, _CELLS[meta.untyped_storage()].device)
        tensor._meta = meta
        return tensor

    @property
    def cell(self) -> Cell:
        return _CELLS[self._meta.untyped_storage()]

    @property
    def ref(self) -> Ref:
        return Ref.to(self.cell, self._meta)

    @property
    def fills_cell(self) -> bool:
        return self._meta.is_contiguous() and self._meta.nbytes == self.cell.num_bytes

    def overwrite(self, write: Callable[[Tensor], Tensor], stored: Stored | None = None) -> TapeEntry:
        parents = [] if self.fills_cell else [self.cell.writer]
        self.cell.writer = entry = TapeEntry(lambda real: [write(real)], [self.ref], [], parents, stored)
        return entry

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: _torch.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        return _dispatch(op, args, kwargs or {}, inside=False)

    # These bypass the dispatcher.
    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        new = new if isinstance(new, Deferred) else _constant(new)
        _DATA.__set__(self, new)
        self._meta = new._meta

    def tolist(self) -> Any:
        return value_of(self).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        with _torch.real_tensors():
            return _materialize(self).numpy(force=force)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        new = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(new).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "_meta"}, memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = value_of(self)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(value, self.requires_grad) if is_parameter else value).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def value_of(tensor: Tensor) -> Tensor:
    """The real tensor that `tensor` is or stands for."""
    if not isinstance(tensor, Deferred):
        return tensor
    with _torch.real_tensors():
        return tensor.ref.on(compute(tensor.cell))


def written_at(tensor: Tensor) -> int:
    """Materializing tensors in this order draws each random number only once."""
    return tensor.cell.writer.time if isinstance(tensor, Deferred) and tensor.cell.writer else -1


def stored_in(tensor: Tensor) -> Stored | None:
    """Where a file holds the value of `tensor`, if it has been loaded and not touched since."""
    if not isinstance(tensor, Deferred) or tensor.cell.real is not None or not tensor.cell.writer:
        return None
    return tensor.cell.writer.stored if tensor.cell.writer.operands == [tensor.ref] else None


def is_waiting(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and tensor.cell.real is None


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Deferred:
    meta = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
    return Deferred.over(meta, torch.device("cpu") if tensor.is_meta else tensor.device)


def replace_meta(tensor: Tensor, new: Tensor) -> None:
    """Turn a meta tensor into `new`, in place, so that ties and optimizers still hold."""
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def load_later(tensor: Any, stored: Stored) -> Tensor:
    """Make a file the source of a deferred tensor. What would have initialised it never runs."""
    tensor.overwrite(lambda real: real.copy_(stored.whole()), stored)
    return tensor


def _materialize(tensor: Deferred) -> Tensor:
    tensor.cell.real = compute(tensor.cell)
    return value_of(tensor)


def _constant(real: Tensor) -> Deferred:
    with _torch.real_tensors():
        kept = real.detach().clone()
        result = Deferred.over(torch.empty_like(kept, device="meta"), kept.device)
    result.cell.writer = TapeEntry(lambda: [kept.clone()], [], [result.ref], [])
    return result


def _generator(given: torch.Generator | None, device: torch.device) -> torch.Generator:
    if given or device.type == "cpu":
        return given or torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def _dispatch(op: _torch.OpOverload, args: Any, kwargs: dict[str, Any], inside: bool) -> Any:
    if op is aten.lift_fresh.default and not isinstance(args[0], Deferred):
        return args[0] if args[0].is_meta else _constant(args[0])
    tensors = tensors_in((args, kwargs))
    written = _torch.written_arguments(op, args, kwargs)
    waiting = [*map(is_waiting, tensors)]
    recorded = all(map(is_waiting, written)) if written else all(waiting) or (inside and any(waiting))
    if any(x.is_meta for x in tensors) or torch.device(kwargs.get("device") or "cpu").type == "meta":
        args, kwargs = tree_map_only(Deferred, lambda x: torch.empty_like(x._meta), (args, kwargs))
        return op(*args, **kwargs)
    if recorded and not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}:
        with contextlib.suppress(NotImplementedError):  # no meta kernel
            return _record(op, args, kwargs, written)
    if inside and torch.Tag.nondeterministic_seeded in op.tags:
        settle_generators()

    def real(x: Deferred) -> Tensor:
        stays = (inside or all(waiting)) and not any(x is target for target in written)
        return value_of(x) if stays else _materialize(x)

    real_args, real_kwargs = tree_map_only(Deferred, real, (args, kwargs))
    result = op(*real_args, **real_kwargs)
    return args[0] if args and result is real_args[0] else result


def _record(op: _torch.OpOverload, args: object, kwargs: dict[str, Any], written: list[Any]) -> object:
    args, kwargs = tree_map_only(Tensor, lambda x: x if is_waiting(x) else _constant(value_of(x)), (args, kwargs))
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Deferred)]
    devices = [kwargs.get("device"), *(x.device for x in operands if x.ndim), *(x.device for x in operands), "cpu"]
    device = torch.device(next(filter(None, devices)))
    meta_args, meta_kwargs = tree_map_only(Deferred, lambda x: x._meta.detach(), (args, kwargs))
    meta_kwargs |= {"device": "meta"} if "device" in _torch.argument_names(op) else {}
    meta_kwargs |= {name: None for name in ("generator", "pin_memory") if name in kwargs}
    metas = op(*meta_args, **meta_kwargs)
    made = tensors_in(metas)
    fresh = [x.untyped_storage() not in _CELLS for x in made]
    pairs = [*zip(tensors_in((meta_args, meta_kwargs)), operands, strict=True)]
    in_place = {id(meta): x for meta, x in pairs if written}
    result = tree_map_only(Tensor, lambda x: in_place[id(x)] if id(x) in in_place else Deferred.over(x, device), metas)
    for meta, x in pairs:
        if x.ref != Ref.to(_CELLS[meta.untyped_storage()], meta):
            x.cell.num_bytes = max(x.cell.num_bytes, x._meta.untyped_storage().nbytes())
            with _torch.real_tensors():  # its shape has changed in place
                x.data = Deferred.over(meta, device)
    if torch.Tag.inplace_view in op.tags or not (written or any(fresh)):
        return result

    arguments = template((args, kwargs))

    def run(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = arguments(tensors)
        return tensors_in(op(*args, **kwargs))

    cells = [_CELLS[x.untyped_storage()] for x in made]
    read = operands[1:] if op.overloadpacket in _OVERWRITES and operands[0].fills_cell else operands
    results = [Ref.to(cell, x) if new else None for cell, x, new in zip(cells, made, fresh, strict=True)]
    entry = TapeEntry(run, [x.ref for x in operands], results, [x.cell.writer for x in read])
    for cell in [*(x.cell for x in written), *(cell for cell, new in zip(cells, fresh, strict=True) if new)]:
        cell.writer = entry
    if torch.Tag.nondeterministic_seeded in op.tags:
        entry.draws_from(_generator(kwargs.get("generator"), device))
    return result


class _FactoryRecorder(_torch.TorchDispatchMode):
    """Inside `lazy_init`, records factory functions too, which have no Deferred operand."""

    def __torch_dispatch__(
        self,
        op: _torch.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        return _dispatch(op, args, kwargs or {}, inside=True)


def _in_one_step(
    draw: Callable[..., Tensor], tensor: Tensor, *args: object, generator: torch.Generator | None = None
) -> Tensor:
    """Record `trunc_normal_` as one entry: its rejection sampling would read the values at once."""
    if not isinstance(tensor, Deferred) or not is_waiting(tensor):
        return draw(tensor, *args, generator=generator)
    entry = tensor.overwrite(lambda real: draw(real, *args, generator=generator))
    entry.draws_from(_generator(generator, tensor.device))
    return tensor


@contextlib.contextmanager
def lazy_init() -> Iterator[None]:
    """Build a model without allocating it. `autoparallelize` then gives each rank its shards of the same values."""
    with _FactoryRecorder(), _torch.intercept_truncated_normal(lambda draw: functools.partial(_in_one_step, draw)):
        yield
