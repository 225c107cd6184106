"""The torch functions that the model's own code has called, by which two captures of it are compared.

Their graphs would not do: with symbols, torch breaks some functions into other operators than with numbers.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autopar.capture.aliases import Slot
from autopar.capture.python_state.reads import is_atom
from autopar.capture.symbols import SYMBOLIC
from autopar.ir.sizes import map_nest


class LoggedCall(NamedTuple):
    """While it is captured, a tensor is its `Slot` here. Afterwards it is a name."""

    function: str
    values: Any  # the arguments and the result
    line: str


def outline_of(value: Any, slot_of: Callable[[torch.Tensor], object]) -> object:
    """It keeps no tensor and no other object of the model's alive."""
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return slot_of(value)
    if cls is slice:
        value = value.start, value.stop, value.step
    elif issubclass(cls, dict):
        value = [*dict.items(value)]
    if issubclass(type(value), list | tuple):
        return [outline_of(x, slot_of) for x in value]
    if cls is np.ndarray:
        return zlib.crc32(value.tobytes())
    return value if is_atom(value) or cls in SYMBOLIC else cls.__name__


def with_names(calls: Sequence[LoggedCall], sources: Mapping[Slot, str]) -> list[LoggedCall]:
    """Tensors that are not among the `sources` are numbered as they appear."""
    names = dict(sources)
    return map_nest([*calls], Slot, lambda slot: names.setdefault(slot, f"%{len(names) - len(sources)}"))


def first_difference(ours: Sequence[LoggedCall], theirs: Sequence[LoggedCall]) -> LoggedCall | None:
    for a, b in itertools.zip_longest(ours, theirs):
        if a is None or b is None or not _are_equal(a[:2], b[:2]):
            return b or a
    return None


def _are_equal(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if isinstance(a, float) and isinstance(b, int | float):  # a formula may round in another order
        return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))
    return bool(a == b) or repr(a) == repr(b)
