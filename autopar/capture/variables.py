"""The globals, closure cells and class attributes that the user's own code reads or writes."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

ABSENT = object()
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


class Variable(NamedTuple):
    """A named place outside the model that can be read and rebound."""

    owner: Any  # a dict of globals, a cell or a class
    name: str

    def get(self) -> Any:
        owner, name = self
        return owner.get(name, ABSENT) if isinstance(owner, dict) else getattr(owner, name, ABSENT)

    def set(self, value: Any) -> None:
        if not isinstance(self.owner, dict):
            setattr(self.owner, self.name, value)
        elif value is ABSENT:
            del self.owner[self.name]
        else:
            self.owner[self.name] = value


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or f"{os.sep}site-packages{os.sep}" in file


def is_users(value: Any) -> bool:
    """Whether a function, class, Python module or callable object comes from outside the installed libraries."""
    while isinstance(value, functools.partial | types.MethodType):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if isinstance(value, types.FunctionType):
        code = getattr(inspect.unwrap(value), "__code__", None)
        return code is not None and not _is_library(code.co_filename)
    if not isinstance(value, types.ModuleType):
        name = (value if isinstance(value, type) else type(value)).__module__
        if name not in sys.modules or name == "__main__":
            return True
        value = sys.modules[name]
    file = vars(value).get("__file__")
    return bool(file) and not _is_library(file)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that `code` and the functions within it use, and all the names that they mention."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    used = dict.fromkeys([*own, *(name for found, _ in inner for name in found)])
    return tuple(used), (*code.co_names, *(name for _, found in inner for name in found))


def variables_of(value: Any) -> Iterator[Variable]:
    """The variables that a function or a class of the user's touches directly."""
    if isinstance(value, type):
        for owner in filter(is_users, value.__mro__):
            names = [name for name in vars(owner) if not name.startswith("__") or name == "__call__"]
            yield from (Variable(owner, name) for name in names if not isinstance(vars(owner)[name], classmethod))
        return
    function = inspect.unwrap(value)
    used, mentioned = _names(function.__code__)
    for name in used:
        yield Variable(function.__globals__, name)
        if isinstance(module := function.__globals__.get(name), types.ModuleType) and is_users(module):
            yield from (Variable(vars(module), name) for name in mentioned if name in vars(module))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            (variable := Variable(cell, "cell_contents")).get()
            yield variable
