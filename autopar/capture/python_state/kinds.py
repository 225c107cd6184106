"""Sorts Python values into kinds, which decide how each is followed and what a later call has to find in its place."""

from __future__ import annotations

import functools
import random
import re
import sys
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.python_state import reads
from autopar.capture.python_state.edits import CONTAINERS
from autopar.capture.python_state.reads import Match, is_atom
from autopar.util.scopes import own_code

_IS_PYTHON_CLASS, _IS_IMMUTABLE = 1 << 9, 1 << 8  # flags of a type
_SHARED_RNGS = [random, np.random, random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}
# Objects of these packages hold no state that decides what a model computes.
_IGNORED = re.compile(r"(logging|dataclasses|autopar\.runtime|torch\.(_\w+|distributed|fx|autograd))(\..*)?")
_IGNORED_UTILS = ("torch.utils._", "torch.utils.checkpoint", "torch.utils.hooks")


def is_python_class(cls: type) -> bool:
    return cls.__flags__ & (_IS_PYTHON_CLASS | _IS_IMMUTABLE) == _IS_PYTHON_CLASS


def is_ignored(cls: type) -> bool:
    module = cls.__module__ or ""
    return bool(_IGNORED.fullmatch(module) or module.startswith(_IGNORED_UTILS))


def is_shared_generator(value: object) -> bool:
    """`random` or `numpy.random`, their hidden generators, or one of those's methods."""
    if type(value) in (types.MethodType, types.BuiltinFunctionType, type(np.random.rand)):
        value = getattr(value, "__self__", None)
    return any(value is each for each in _SHARED_RNGS)


def file_of(value: object) -> str:
    """Where a function, a class or a Python module is defined."""
    if isinstance(value, types.FunctionType):
        return value.__code__.co_filename
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return "<script>"
    is_built_in = module.__name__ in sys.builtin_module_names
    return reads.raw_attribute(module, "__dict__").get("__file__") or ("<frozen>" if is_built_in else "<script>")


def expectation(value: Any) -> tuple[Match, object]:
    cls = type(value)
    if is_atom(value):
        return Match.EQUAL, value
    if cls in (torch.SymInt, torch.SymFloat):
        return Match.NUMBER, int if cls is torch.SymInt else float
    if issubclass(cls, Tensor):
        return Match.TENSOR, (value if isinstance(value, nn.Parameter) else None, reads.tensor_type(value))
    if issubclass(cls, tuple) and not cls.__dictoffset__:
        items = tuple(tuple.__iter__(value))
        return Match.TUPLE, (cls, len(items), {at: x for at, x in enumerate(items) if is_atom(x)})
    if cls is types.FunctionType:
        return Match.FUNCTION, own_code(value)
    is_replaceable = (*CONTAINERS, np.ndarray, types.CellType, types.SimpleNamespace, *WRAPPED)
    is_plain = is_python_class(cls) and cls.__new__ is object.__new__ and not issubclass(cls, nn.Module)
    if (issubclass(cls, is_replaceable) or is_plain) and not is_ignored(cls):
        return Match.CLASS, cls
    return Match.IDENTICAL, value
