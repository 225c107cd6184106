"""Stands for an argument that changes from call to call, to prove that a graph does not depend on its value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from autopar.errors import GraphBreak

_SPECIAL = "bool len iter reversed contains getitem setitem delitem hash eq ne lt le gt ge repr str format bytes call"
_SPECIAL += " int float complex index neg pos abs invert round trunc floor ceil reduce_ex array setattr"
_OPERATORS = ["add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor"]


class WasRead(GraphBreak):
    """The model has used the value of the argument at `path`."""

    path = ""


def was_read(path: str) -> WasRead:
    error = WasRead(f"It reads {path}, which changes from call to call.")
    error.path = path
    return error


class Unread:
    """The model may hand it on, ask for its class, and make a tensor of it. Any other use is noted, and raises."""

    def __init__(self, path: str, cls: type, tensor: Tensor | None = None, dtype: torch.dtype | None = None) -> None:
        """`tensor` holds its numbers, from which `torch.tensor` would infer `dtype`."""
        _facts(self).update(path=path, cls=cls, tensor=tensor, dtype=dtype, was_read=False)

    def __getattribute__(self, name: str) -> Any:
        cls = _facts(self)["cls"]
        if name == "__class__":
            return cls
        if not hasattr(cls, name) and not cls.__dictoffset__:
            raise AttributeError(name)
        _refuse(self)

    def as_tensor(self, dtype: torch.dtype | None = None, device: object = None) -> Tensor:
        facts = _facts(self)
        if facts["tensor"] is None:
            _refuse(self)
        return facts["tensor"].to(device or "cpu", dtype or facts["dtype"], copy=True)


def _facts(stand_in: Unread) -> dict[str, Any]:
    return object.__getattribute__(stand_in, "__dict__")


def _refuse(stand_in: Unread, *args: object, **kwargs: object) -> NoReturn:
    facts = _facts(stand_in)
    facts["was_read"] = True
    raise was_read(facts["path"])


for _name in (*_SPECIAL.split(), *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(Unread, f"__{_name}__", _refuse)


def refuse_unread(given: list[object]) -> None:
    for each in given:
        if type(each) is Unread:
            _refuse(each)


@contextlib.contextmanager
def watching_unread(given: list[object]) -> Iterator[None]:
    """Raises WasRead for one that was read, even if the model has caught that."""
    stand_ins, from_numpy = [x for x in given if type(x) is Unread], torch.from_numpy

    def convert(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array) if type(array) is Unread else from_numpy(array)

    try:
        with mock.patch.object(torch, "from_numpy", convert) if stand_ins else contextlib.nullcontext():
            yield
    finally:
        for each in stand_ins:
            if _facts(each)["was_read"]:
                _refuse(each)
