"""What a model holds besides its code: tensors, and the Python values that its `forward` may read or change."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import types
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from autopar.capture.structure import ByIdentity, is_record, refill
from autopar.capture.variables import Variable, is_users, variables_of
from autopar.errors import GraphBreak

Holder = dict[Any, Any] | list[Any]
# A change to a dict or list of the model: its number, and either the new items, or new entries and deleted keys.
Edit = tuple[int, Any, tuple[Any, ...]]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_MAX_DEPTH = 3
# Wrapping adds to these and no call reads them, so a graph captured before wrapping stays valid.
_OURS = ("_load_state_dict_pre_hooks", "_state_dict_hooks")
_TYPE = operator.attrgetter("shape", "dtype", "requires_grad")


def _copy(holder: Holder) -> Holder:
    return dict(holder.items()) if isinstance(holder, dict) else [*holder]


def _identities(holder: Holder) -> list[int]:
    return [*map(id, itertools.chain(*holder.items()) if isinstance(holder, dict) else holder)]


def _digest(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, zlib.crc32(array.tobytes())


class Key(tuple[Any, ...]):
    """A long tuple that is hashed once."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class ModelState:
    """A snapshot of a model's modules and of the containers, plain objects and user's functions that they refer to.

    `key` differs whenever a captured graph might. Tensors count by type alone, since the graph reads them afresh.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self.holders: list[Holder] = []
        self.seen: dict[int, int] = {}
        self._key: list[Any] = []
        self._sets: list[set[Any]] = []
        self._variables: list[Variable] = []
        self._arrays: list[Any] = []
        self._kept: list[Any] = []
        self._visit(model, "", 0)
        self.key = Key(self._key)
        self._dicts = [holder for holder in self.holders if isinstance(holder, dict) and holder]
        self._lists = [holder for holder in self.holders if isinstance(holder, list)]
        self._outline, self._contents = self._current_outline(), [*self._current_contents()]

    def _current_outline(self) -> tuple[Any, ...]:
        return (
            [*map(len, self.holders)],
            [*map(_TYPE, self.tensors)],
            [*map(frozenset, self._sets)],
            [*map(_digest, self._arrays)],
        )

    def _current_contents(self) -> Iterator[Any]:
        variables = map(Variable.get, self._variables)
        return itertools.chain(*self._lists, *self._dicts, *map(dict.values, self._dicts), variables)

    def is_current(self) -> bool:
        """Whether a new snapshot would be the same. This runs on every call, so it has no loop in Python."""
        same_objects = map(operator.is_, self._contents, self._current_contents())
        return self._outline == self._current_outline() and all(same_objects)

    def _visit(self, value: Any, name: str, depth: int) -> None:
        key = self._key
        if type(value) in _ATOMS:
            key.append(value)
            return
        if isinstance(value, tuple):
            key.append(len(value))
            for position, item in enumerate(value):
                if isinstance(item, torch.Tensor):
                    key.append(ByIdentity(item))
                else:
                    self._visit(item, f"{name}.{position}", depth)
            return
        if id(value) in self.seen:
            key.append((self.seen[id(value)],))
            return
        self.seen[id(value)] = len(self.seen)
        self._kept.append(value)  # or its id could be used again
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.names.append(name[1:])
            key.append(_TYPE(value))
        elif isinstance(value, torch.nn.Module):
            self._visit_holder(vars(value), name, 0)
            self._visit(type(value), name, 0)
        elif isinstance(value, dict | list) and depth < _MAX_DEPTH:
            self._visit_holder(value, name, depth + 1)
        elif is_record(value) and hasattr(value, "__dict__") and depth < _MAX_DEPTH:
            self._visit_holder(vars(value), name, depth + 1)
        elif isinstance(value, set):
            key.append(frozenset(value))
            self._sets.append(value)
        elif isinstance(value, np.ndarray | np.generic):
            key.append(_digest(value))
            self._arrays.append(value)
        elif not isinstance(value, weakref.ref):
            users = callable(value) and is_users(value)
            # A lambda that is made anew for each call is still the same function.
            key.append(ByIdentity(value.__code__ if users and isinstance(value, types.FunctionType) else value))
            if users:
                self._visit_code(value, name, depth)

    def _visit_code(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), name, depth)
        elif isinstance(value, types.MethodType):
            self._visit((value.__func__, value.__self__), name, depth)
        elif isinstance(value, type | types.FunctionType):
            self._visit((getattr(value, "__defaults__", None), getattr(value, "__kwdefaults__", None)), name, depth)
            for variable in variables_of(value):
                self._variables.append(variable)
                self._visit(variable.get(), f"{name}.{variable.name}", 0)
        elif hasattr(value, "__dict__"):
            self._visit((vars(value), type(value)), name, depth)

    def _visit_holder(self, holder: Holder, name: str, depth: int) -> None:
        key, holders = self._key, self.holders
        holders.append(holder)
        for field, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if field in _OURS or type(value).__module__ == "autopar.engine.entries":
                continue
            key.append(field)
            if type(value) in _ATOMS:
                key.append(value)
            elif isinstance(value, dict) and not value:
                holders.append(value)
            else:
                inner = name if field in ("_modules", "_parameters", "_buffers") else f"{name}.{field}"
                self._visit(value, inner, depth)
        key.append(...)

    def replace(self, new: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Put `new(tensor)` wherever the model holds a tensor."""
        for holder in self.holders:
            for field, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if isinstance(value, torch.Tensor) and (replacement := new(value)) is not value:
                    holder[field] = replacement

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts back all that the model holds now."""
        original = [_copy(holder) for holder in self.holders]
        values = [*map(Variable.get, self._variables)]

        def restore() -> None:
            for holder, before in zip(self.holders, original, strict=True):
                if _identities(holder) != _identities(before):
                    refill(holder, before)
            for variable, value in zip(self._variables, values, strict=True):
                if variable.get() is not value:
                    variable.set(value)

        return restore

    @contextlib.contextmanager
    def borrowed(self, new: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[list[Edit]]:
        """Swap the model's tensors for the block, then undo all changes. The list receives those the block made."""
        restore = self.checkpoint()
        edits: list[Edit] = []
        try:
            self.replace(new)
            lent = [_copy(holder) for holder in self.holders]
            values = [*map(Variable.get, self._variables)]
            yield edits
            for variable, value in zip(self._variables, values, strict=True):
                if variable.get() is not value:
                    name = "a variable of an enclosing function" if variable.name == "cell_contents" else variable.name
                    raise GraphBreak(f"The model assigns to {name}, which is not one of its attributes.")
            for number, (holder, before) in enumerate(zip(self.holders, lent, strict=True)):
                if isinstance(holder, dict):
                    changed = {k: v for k, v in holder.items() if k not in before or before[k] is not v}
                    if (lost := tuple(k for k in before if k not in holder)) or changed:
                        edits.append((number, changed, lost))
                elif _identities(holder) != _identities(before):
                    edits.append((number, list(holder), ()))
        finally:
            restore()

    def apply(self, edits: list[Edit]) -> None:
        for number, new, lost in edits:
            holder = self.holders[number]
            if isinstance(holder, dict):
                holder.update(new)
                for field in lost:
                    del holder[field]
            else:
                holder[:] = new
