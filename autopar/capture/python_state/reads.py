"""The Python state that one captured call has read, and the check that a later call would read the same.

Each `Read` takes a value from an earlier one, as `model.config` and then `.scale` do. Usually every value is still the
very same object, which a loop in C confirms. Otherwise the reads are made again from the start, so that a list, a
dataclass or a lambda may be replaced by an equal one, and a tensor by one of the same type.
"""

from __future__ import annotations

import collections
import enum
import gc
import itertools
import operator
import pickle
import types
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.runtime.params.replaced import current
from autopar.util.scopes import own_code

ABSENT = object()
_ATOMS = (type(None), int, float, complex, str, bytes, range, frozenset, torch.dtype, torch.device, np.generic)
_PLAIN = frozenset({dict, list, set, collections.OrderedDict})
_TYPE = operator.attrgetter("shape", "dtype", "requires_grad", "layout", "__class__")
Reader = Callable[..., Any]

# Each of these takes an owner, a key and a default.
item: Reader = dict.get
class_item: Reader = types.MappingProxyType.get
attribute: Reader = getattr
# This takes an owner and a key. It gives `__dict__` and `__class__`, whatever hooks the owner's class has.
raw_attribute: Reader = object.__getattribute__


class StandIn:
    """What autopar puts in place of a module's method. For a guard, the module still has what it had before."""

    own: Any  # the module's own attribute of that name, or ABSENT if it had only its class's


def contents(owner: object) -> tuple[Any, ...]:
    """All that a container holds, a dict's keys too. A subclass's own methods are not asked."""
    if type(owner) in _PLAIN and not owner:  # as most of a module's are
        return ()
    if isinstance(owner, dict):
        base: Any = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        return (*base.keys(owner), *base.values(owner))
    base = next(base for base in (list, set, collections.deque) if isinstance(owner, base))
    return tuple(base.__iter__(owner))


def digest(owner: object) -> Any:
    """For an array, or another object that keeps its state in C."""
    if isinstance(owner, np.ndarray):
        return owner.shape, str(owner.dtype), zlib.crc32(owner.tobytes())
    return zlib.crc32(memoryview(owner).tobytes() if has_buffer(owner) else pickle.dumps(owner))  # type: ignore[arg-type]


def has_buffer(value: object) -> bool:
    """As a bytearray, a mapped file and a number of ctypes do."""
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def context_value(variable: Any) -> object:
    return variable.get(ABSENT)


def proxied(proxy: object, *unused: object) -> object:
    """The mapping behind a read-only view of it."""
    return gc.get_referents(proxy)[0]


def is_atom(value: object) -> bool:
    return value is ABSENT or issubclass(type(value), _ATOMS)


def _is_equal(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and bool(a == b))


class Match(enum.Enum):
    """What a value has to be for the graph to hold, and what `Read.expected` then is."""

    EQUAL = enum.auto()  # the value
    IDENTICAL = enum.auto()  # the object
    EARLIER = enum.auto()  # the number of the read that gave the same object
    TENSOR = enum.auto()  # the parameter if it is one, and its shape, dtype and need for a gradient
    TUPLE = enum.auto()  # its class, its length, and its atoms by position. Its other items have reads of their own.
    FUNCTION = enum.auto()  # its code
    NUMBER = enum.auto()  # its class. The graph takes its value as one of the call's numbers.
    CLASS = enum.auto()  # its class. What was read from it has reads of its own.


class Read(NamedTuple):
    """`reader` takes `key` from the value of the read numbered `owner`. Without a reader, `key` is the value."""

    owner: int
    reader: Reader | None
    key: Any
    match: Match
    expected: Any

    def take(self, values: Sequence[object]) -> Any:
        return self.key if self.reader is None else take(self.reader, values[self.owner], self.key)

    def accepts(self, value: Any, values: Sequence[object]) -> bool:
        match, expected = self.match, self.expected
        if match is Match.EQUAL:
            return _is_equal(value, expected)
        if match is Match.IDENTICAL:
            return value is expected
        if match is Match.EARLIER:
            return value is values[expected]
        if match is Match.TENSOR:
            original, kind = expected
            is_same = original is None or value is current(original)
            return issubclass(type(value), Tensor) and is_same and _TYPE(value) == kind
        if match is Match.FUNCTION:
            return type(value) is types.FunctionType and own_code(value) is expected
        if match is Match.CLASS or match is Match.NUMBER:
            return type(value) is expected
        cls, length, atoms = expected
        items = tuple(tuple.__iter__(value)) if type(value) is cls else None
        return items is not None and len(items) == length and all(_is_equal(items[at], x) for at, x in atoms.items())


def take(reader: Reader, owner: object, key: object) -> Any:
    if reader in (item, class_item, attribute):
        return reader(owner, key, ABSENT)
    return reader(owner) if reader in (contents, digest, context_value) else reader(owner, key)


def unwrapped(value: Any) -> Any:
    if issubclass(type(value), StandIn):
        return value.own
    return current(value)


def tensor_type(tensor: Tensor) -> object:
    return _TYPE(tensor)


class Reads:
    """`values` holds what each read gave when they last held."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self._reads = reads
        self.values: list[Any] = []
        self.ids: set[int] = set()  # of the `values`
        self.conditions: list[Callable[[], bool]] = []  # what else the graph relies on
        self._unchanged: Callable[[], bool] = lambda: False

    def __len__(self) -> int:
        return len(self._reads)

    def hold(self) -> bool:
        try:
            return (self._unchanged() or self._read_again()) and all(holds() for holds in self.conditions)
        except (AttributeError, ValueError, TypeError, pickle.PicklingError):  # such as an emptied closure cell
            return False

    def changed_numbers(self) -> list[tuple[dict[object, object], object]]:
        """The dicts and keys of the integers and floats that are no longer what they were."""
        found = []
        for read in self._reads if self.values else ():
            if read.reader is item and read.match is Match.EQUAL and type(read.expected) in (int, float):
                now = read.take(self.values)
                if type(now) in (int, float) and now != read.expected:
                    found.append((self.values[read.owner], read.key))
        return found

    def _read_again(self) -> bool:
        raw: list[object] = []
        values: list[object] = []
        for read in self._reads:
            raw.append(read.take(values))
            values.append(value := unwrapped(raw[-1]))
            if not read.accepts(value, values):
                return False
        distinct = [id(x) for read, x in zip(self._reads, values, strict=True) if read.match in _OBJECTS]
        if len(set(distinct)) < len(distinct):
            return False
        self.values = values
        self.ids = set(map(id, values))
        self._unchanged = _identity_check(self._reads, raw, values)
        return True


_OBJECTS = (Match.TENSOR, Match.CLASS)


def _identity_check(reads: Sequence[Read], raw: Sequence[Any], values: Sequence[Any]) -> Callable[[], bool]:
    """A function that says whether every read still gives `raw`. It runs in every call, so its loops are in C."""
    columns: dict[Any, tuple[list[Any], list[Any], list[Any]]] = collections.defaultdict(lambda: ([], [], []))
    for read, value in zip(reads, raw, strict=True):
        if read.reader is not None and read.reader is not tuple.__getitem__ and read.match is not Match.NUMBER:
            for column, entry in zip(columns[read.reader], (values[read.owner], read.key, value), strict=True):
                column.append(entry)
    containers, _, _ = columns.pop(contents, ([], [], []))
    plain = [x for x in containers if type(x) in _PLAIN]
    odd = [x for x in containers if type(x) not in _PLAIN]
    # A dict's views follow it, and so can be made once.
    views = [*filter(None, plain), *(x.values() for x in plain if x and isinstance(x, dict))]
    lengths, items_before, odd_before = [*map(len, plain)], [*itertools.chain(*views)], [*map(contents, odd)]
    arrays, _, digests = columns.pop(digest, ([], [], []))
    variables, _, settings = columns.pop(context_value, ([], [], []))
    tensors = [x for read, x in zip(reads, values, strict=True) if read.match is Match.TENSOR]
    kinds, default = [*map(_TYPE, tensors)], itertools.repeat(ABSENT)

    def same(now: Iterable[object], before: Iterable[object]) -> bool:
        return all(map(operator.is_, now, before))

    def check() -> bool:
        for reader, (owners, keys, before) in columns.items():
            now = map(reader, owners, keys) if reader is raw_attribute else map(reader, owners, keys, default)
            if not same(now, before):
                return False
        return (
            [*map(len, plain)] == lengths
            and same(itertools.chain(*views), items_before)
            and all(
                len(new := contents(x)) == len(old) and same(new, old) for x, old in zip(odd, odd_before, strict=True)
            )
            and same(map(context_value, variables), settings)
            and [*map(_TYPE, tensors)] == kinds
            and [*map(digest, arrays)] == digests
        )

    return check
