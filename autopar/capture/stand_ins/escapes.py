"""Finds stand-ins, and objects of one call, in what outlives a capture: hooks, custom functions, outputs and caches."""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from autopar import _torch
from autopar.capture.arguments.unread import Unread
from autopar.capture.python_state.reads import is_atom
from autopar.capture.symbols import SYMBOLIC

_STAND_INS = (_torch.FakeTensor, Unread, *SYMBOLIC)
_ENDS = (types.ModuleType, types.CodeType, types.FrameType, enum.Enum, torch.Tensor, types.EllipsisType, *_STAND_INS)
_ENDS += (torch.layout, torch.memory_format, types.GetSetDescriptorType, types.MethodDescriptorType)  # type: ignore[assignment]
_ENDS += (_torch.OpOverload, _torch.OpOverloadPacket)  # type: ignore[assignment]
_WRAPPERS = (tuple, slice, types.MethodType, staticmethod, classmethod, property, functools.partial)
_FIXED = (*_ENDS, *_WRAPPERS, type, types.FunctionType, types.BuiltinFunctionType)


def _parts(value: Any) -> Iterable[object]:
    cls = type(value)
    if issubclass(cls, _ENDS):
        return ()
    if cls is types.FunctionType:
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return *cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()
    if issubclass(cls, type):  # one that is defined in a function may close over its variables
        members = vars(value).values() if "<locals>" in value.__qualname__ else ()
        return [x for x in members if issubclass(type(x), (*_STAND_INS, *_WRAPPERS, types.FunctionType))]
    if cls is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if issubclass(cls, staticmethod | classmethod):
        return [value.__func__]
    if _is_frozen(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [value.__self__] if cls is types.BuiltinFunctionType else gc.get_referents(value)


def _is_frozen(value: object) -> bool:
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)


def within(roots: Iterable[object], known: Collection[int] = ()) -> Iterator[object]:
    """All that `roots` hold, but for constants, and short of the objects with `known` ids."""
    stack, seen = [*roots], dict[int, object]()
    while stack:
        if not (is_atom(value := stack.pop()) or id(value) in seen or id(value) in known):
            seen[id(value)] = value
            yield value
            stack.extend(_parts(value))


def has_stand_in(roots: Iterable[object], known: Collection[int]) -> bool:
    return any(issubclass(type(value), _STAND_INS) for value in within(roots, known))


def of_one_call(kept: object, known: Collection[int]) -> str | None:
    """What `kept` holds that belongs to the captured call, so that later calls cannot share it.

    The objects with `known` ids are older than the call, and the graph is guarded by them.
    """
    for value in within([kept], known):
        cls = type(value)
        if issubclass(cls, _STAND_INS):
            return "a tensor" if issubclass(cls, torch.Tensor) else "a value that changes from call to call"
        if not (issubclass(cls, _FIXED) or _is_frozen(value)):
            return f"a {cls.__name__}"
    return None


def closes_over_objects(cls: type) -> bool:
    """Whether a class's methods can reach more than code and constants through their closures."""
    return any(not issubclass(type(value), _FIXED) for value in within([cls]))
