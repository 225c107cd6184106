"""Builds the `Reads` of one call, as `watching.py` reports what the running code touches.

A value becomes known when it is read from a known one. What happens next depends on its kind:

    an instance of a Python class    its class reports each attribute that is read from it
    a dict or a namespace            only `d["key"]` counts, if that is all the code does with it; otherwise all of it
    a list, a set or an array        all of it counts
    a class or a Python module       the attributes count that have a name which the running code mentions
    a function                       its defaults count, and its closure variables on the lines that run
    an iterator, a file or an RNG    cannot be checked, so the module runs in Python
"""

from __future__ import annotations

import collections
import contextvars
import copy
import enum
import functools
import pickle
import random
import threading
import types
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.arguments.structure import refill
from autopar.capture.python_state import reads
from autopar.capture.python_state.bytecode import Access, Trail
from autopar.capture.python_state.edits import (
    CONTAINERS,
    Edit,
    added_items,
    edit_of,
    has_changed,
    restore,
    snapshot,
)
from autopar.capture.python_state.kinds import (
    WRAPPED,
    expectation,
    file_of,
    is_ignored,
    is_python_class,
    is_shared_generator,
)
from autopar.capture.python_state.reads import ABSENT, Match, Read, Reader, Reads, is_atom
from autopar.errors import GraphBreak
from autopar.util.frames import is_framework, is_library, is_standard_library
from autopar.util.scopes import temporarily

_RNGS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_CONNECTIONS = ("_queue", "_socket", "socket", "sqlite3")  # the modules of C classes whose state is elsewhere
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__")  # their C code reads all attributes
_CACHE = type(functools.cache(print))
_NO_STATE = ("__getattribute__", "__dict__", "__dataclass_fields__")
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")


class UncheckableState(GraphBreak):
    """The model reads something that may differ between calls, and between ranks, without a sign."""


class DrawsInPython(GraphBreak):
    """The model uses the generator of `random` or of numpy."""


class SetsGenerator(GraphBreak):
    """The model seeds torch's generator, or saves or restores its state."""


class Touch(NamedTuple):
    """One read, by the numbers of its owner and its value. A root has no reader, and what the call made no number."""

    owner: int
    reader: Reader | None
    key: Any
    number: int | None


class Observer(Protocol):
    """Hears of each read and of each value that is opened, however often."""

    def on_read(self, touch: Touch) -> None: ...
    def on_open(self, number: int) -> None: ...


@dataclass
class Known:
    """What the recorder keeps for one read."""

    value: Any
    path: str
    in_library: bool  # it belongs to an installed library, whose caches may fill as they like
    before: Any = None  # a copy of a container or an array, as the call found it
    is_open: bool = False  # any code may have got hold of it
    reaches: list[Touch | int] = field(default_factory=list)  # what opening it has read, and has opened in turn


class Recorder:
    """`on_instance` makes an object's class report reads. `on_function` announces code whose closure is known."""

    def __init__(
        self, real: Callable[[Tensor], Tensor], on_instance: Callable[[Any], None], on_function: Callable[[int], None]
    ) -> None:
        """`real` gives the tensor that a fake one stands for."""
        self._real, self._on_instance, self._on_function = real, on_instance, on_function
        self._reads: list[Read] = []
        self.known: list[Known] = []
        self.numbers: dict[int, int] = {}  # of the first read of each object, by its id
        self._made: dict[tuple[int, object, object], int] = {}
        self._class_dicts: dict[type, int] = {}
        self._by_name: list[int] = []
        self._names: set[str] = set()
        self.unchecked: GraphBreak | None = None
        self.caches: dict[Any, int] = {}  # each function with an `lru_cache`, and its misses before the call
        self.observer: Observer | None = None
        self._opening: Known | None = None

    def root(self, value: Any, path: str, in_library: bool = False) -> int:
        """A value that is the same object in every call."""
        if (number := self.numbers.get(id(value))) is None:
            number = self._add(-1, None, value, value, path, in_library)
        self._note(Touch(-1, None, None, number))
        return number

    def _note(self, touch: Touch) -> None:
        if self._opening:
            self._opening.reaches.append(touch)
        if self.observer:
            self.observer.on_read(touch)

    def match(self, number: int) -> Match:
        return self._reads[number].match

    def value_now(self, owner: int, reader: Reader, key: object) -> Any:
        now = reads.unwrapped(reads.take(reader, self.known[owner].value, key))
        return self._real(now) if issubclass(type(now), Tensor) else now

    def read(self, owner: int, reader: Reader, key: object = None) -> int | None:
        """The number of the first read of the object that this one gives. None if the call has put it there itself."""
        number = self._read(owner, reader, key)
        if self._opening or self.observer:
            self._note(Touch(owner, reader, key, number))
        return number

    def _read(self, owner: int, reader: Reader, key: Any) -> int | None:
        known = self.known[owner]
        is_snapshot = known.before is not None
        if (
            reader is reads.item
            and is_snapshot
            and known.before.get(key, ABSENT) is not dict.get(known.value, key, ABSENT)
        ):
            return None
        if (owner, reader, key) not in self._made:
            value = reads.take(reader, known.before if is_snapshot and reader is reads.contents else known.value, key)
            path = known.path if key is None or key == "__dict__" or key in _MODULE_DICTS else f"{known.path}.{key}"
            self._made[owner, reader, key] = self._add(owner, reader, key, value, path.lstrip("."), known.in_library)
        return self._made[owner, reader, key]

    def _add(self, owner: int, reader: Reader | None, key: Any, value: Any, path: str, in_library: bool) -> int:
        value, number = reads.unwrapped(value), len(self._reads)
        cls = type(value)
        value = self._real(value) if issubclass(cls, Tensor) else value
        if cls is weakref.ref and issubclass(type(value()), Tensor):  # Python keeps one such reference to each object
            value = weakref.ref(self._real(value()))
        if (first := self.numbers.get(id(value))) is not None:
            self._reads.append(Read(owner, reader, key, Match.EARLIER, first))
            self.known.append(Known(value, path, in_library))
            self.known[first].in_library &= in_library or issubclass(cls, type | types.FunctionType | types.ModuleType)
            return first
        if issubclass(cls, type | types.FunctionType | types.ModuleType):
            in_library = is_library(file_of(value))
        match, expected = (Match.EQUAL, value) if reader is reads.digest else expectation(value)
        self._reads.append(Read(owner, reader, key, match, expected))
        self.known.append(known := Known(value, path, in_library))
        if match not in (Match.EQUAL, Match.TUPLE, Match.NUMBER):
            self.numbers[id(value)] = number
        if issubclass(cls, CONTAINERS) and reader is not None and not self._is_module_dict(owner, key):
            known.before = snapshot(value)
        return number

    def _is_module_dict(self, owner: int, key: object) -> bool:
        return key == "__dict__" and isinstance(self.known[owner].value, types.ModuleType)

    def _attributes(self, number: int) -> int:
        """The read that gives an object's or a class's own attributes."""
        value, known = self.known[number].value, self.known[number]
        if not issubclass(type(value), type):
            found = self.read(number, reads.raw_attribute, "__dict__")
            assert found is not None
            return found
        if value not in self._class_dicts:
            self._class_dicts[value] = self.root(vars(value), value.__name__, known.in_library)
        return self._class_dicts[value]

    def _from_class(self, cls: type, name: str) -> int | None:
        for base in filter(is_python_class, cls.__mro__):
            found = self.read(self._attributes(self.root(base, base.__name__)), reads.class_item, name)
            if name in vars(base):
                return found
        return None

    def follow(self, number: int | None, trail: Trail) -> None:
        """The running code has this value, and applies `trail` to it."""
        while number is not None and trail:
            value, (access, *rest) = self.known[number].value, trail
            cls = type(value)
            is_dict = cls in (dict, collections.OrderedDict, collections.defaultdict)
            if is_dict and access == Access(True, "get") and rest and not rest[0].is_attribute:
                number, rest = self.read(number, reads.item, rest[0].key), []
            elif is_dict and not access.is_attribute:
                number = self.read(number, reads.item, access.key)
            elif not access.is_attribute or access.key.startswith("__"):
                break
            elif issubclass(cls, type):
                number = self._from_class(value, access.key)
            elif issubclass(cls, types.ModuleType) and is_standard_library(file_of(value)):
                is_environment = value.__name__ == "os" and access.key in ("environ", "getenv")
                number, rest = self.root(value.environ, "os.environ") if is_environment else None, []
            elif issubclass(cls, types.ModuleType | types.FunctionType) or cls is types.SimpleNamespace:
                number = self.read(self._attributes(number), reads.item, access.key)
            else:
                break
            trail = tuple(rest)
        self.open(number)

    def read_attribute(self, number: int, name: str, trail: Trail) -> None:
        """From an instance whose class reports its reads."""
        value = self.known[number].value
        cls, has_dict = type(value), hasattr(type(value), "__dictoffset__") and type(value).__dictoffset__ != 0
        own = self.read(self._attributes(number), reads.item, name) if has_dict and name != "__dict__" else None
        if name == "__dict__":
            return self.follow(self._attributes(number) if has_dict else None, trail)
        if name in _COPYING and has_dict:
            self.open(self._attributes(number))
        is_own = has_dict and (own is None or self.known[own].value is not ABSENT)
        self.follow(own, trail)
        inherited = (
            None if is_own and not any(name in vars(base) for base in cls.__mro__) else self._from_class(cls, name)
        )
        if inherited is not None and type(self.known[inherited].value) is types.MemberDescriptorType:
            return self.follow(self.read(number, reads.attribute, name), trail)
        is_plain = inherited is not None and not hasattr(type(self.known[inherited].value), "__get__")
        self.follow(inherited, trail if is_plain else ())
        if not is_own and inherited is None and issubclass(cls, nn.Module):
            for holder in self._module_dicts(number):
                if name in self.known[holder].value:
                    return self.open(self.read(holder, reads.item, name))
            for holder in self._module_dicts(number):
                self.read(holder, reads.item, name)

    def _module_dicts(self, number: int) -> list[int]:
        found = (self.read(self._attributes(number), reads.item, name) for name in _MODULE_DICTS)
        return [each for each in found if each is not None and isinstance(self.known[each].value, dict)]

    def mention(self, names: Collection[str]) -> None:
        new = sorted(set(names) - self._names)
        self._names.update(new)
        for number in [*self._by_name] if new else ():
            with temporarily(self, "_opening", self.known[number]):
                self._read_names(number, new)

    def _read_names(self, number: int, names: Collection[str]) -> None:
        value = self.known[number].value
        if isinstance(value, threading.local):
            for name in names:
                self.open(self.read(number, reads.attribute, name) if name in vars(value) else None)
            return
        holder, reader = self._attributes(number), reads.class_item if isinstance(value, type) else reads.item
        for name in names:
            if name in self.known[holder].value and name not in _NO_STATE:
                self.open(self.read(holder, reader, name))

    def open(self, number: int | None) -> None:
        """Any code may get hold of this value, so whatever it could see in there counts."""
        if number is None or is_atom((known := self.known[number]).value):
            return
        if self._opening:
            self._opening.reaches.append(number)
        if self.observer:
            self.observer.on_open(number)
        if not known.is_open:
            known.is_open = True
            with temporarily(self, "_opening", known):
                self._open(number)

    def _open(self, number: int) -> None:
        known = self.known[number]
        value, cls = known.value, type(known.value)
        if is_shared_generator(value):
            self.draws(known.path)
        if issubclass(cls, torch.jit.ScriptModule):
            self.give_up(f"{known.path or 'It'} is compiled by TorchScript, whose state no guard can see.", GraphBreak)
        if cls is torch.Generator and value is torch.default_generator:
            self.give_up(f"It uses {known.path}, torch's default generator.", SetsGenerator)
        if issubclass(cls, Tensor | enum.Enum | torch.SymInt | torch.SymFloat) or is_ignored(cls):
            return
        if issubclass(cls, tuple):
            for at, x in enumerate(tuple.__iter__(value)):
                item = None if is_atom(x) else self.read(number, tuple.__getitem__, at)
                # A library's registry may list hundreds of its classes, of which the call makes no use.
                is_listed = known.in_library and isinstance(x, type) and is_library(file_of(x))
                self.open(None if is_listed else item)
        elif issubclass(cls, CONTAINERS):
            known.before = snapshot(value) if known.before is None else known.before
            self.open(self.read(number, reads.contents))
        elif issubclass(cls, type | types.ModuleType | threading.local):
            return self._open_by_name(number)
        elif cls is types.FunctionType:
            return self._on_function(number)
        elif cls is types.SimpleNamespace:
            return self.open(self._attributes(number))
        elif cls is types.MappingProxyType:
            return self.open(self.read(number, reads.proxied))
        elif not self._open_builtin(number):
            return
        if is_python_class(cls) and (cls.__dictoffset__ or hasattr(cls, "__slots__")):
            self._open_instance(number)

    def _open_by_name(self, number: int) -> None:
        value = self.known[number].value
        if isinstance(value, type):
            for base in filter(is_python_class, value.__mro__[1:]):
                self.open(self.root(base, base.__name__))
        if isinstance(value, threading.local):
            is_followed = True
        elif isinstance(value, type):
            is_followed = is_python_class(value) and not is_standard_library(file_of(value))
        else:
            is_followed = not is_framework(file := file_of(value)) and not is_standard_library(file)
        if is_followed:
            self._by_name.append(number)
            # `getattr` may be given any name, and special methods are looked up unseen.
            is_users = not self.known[number].in_library and not isinstance(value, threading.local)
            any_name = [name for name, x in vars(value).items() if is_atom(x)] if is_users else []
            dynamic = any_name if "getattr" in self._names else []
            is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
            unseen = ("forward", "backward", "setup_context") if is_function else ("__call__", "__getitem__")
            self._read_names(number, sorted({*self._names, *dynamic, *unseen}))

    def _open_builtin(self, number: int) -> bool:
        """For what keeps state in C. Returns whether the value may have Python attributes as well."""
        known = self.known[number]
        value, cls = known.value, type(known.value)
        for name in next((names for wrapper, names in WRAPPED.items() if issubclass(cls, wrapper)), ()):
            self.open(self.read(number, reads.attribute, name))
        is_iterator = hasattr(cls, "__next__") and not isinstance(cls.__next__, types.FunctionType)
        if issubclass(cls, _RNGS) or is_iterator or cls.__module__ in _CONNECTIONS:
            self.refuse(f"{known.path}, a {cls.__name__}")
        elif cls is _CACHE:
            self.caches[value] = value.cache_info().misses
        elif (
            issubclass(cls, np.ndarray)
            or reads.has_buffer(value)
            or (cls.__hash__ is None and not is_python_class(cls))
        ):
            try:
                known.before = copy.copy(value) if isinstance(value, np.ndarray | bytearray) else None
                self.read(number, reads.digest)
            except (TypeError, pickle.PicklingError):
                self.refuse(f"{known.path}, a {cls.__name__}")
        elif cls is contextvars.ContextVar:
            self.open(self.read(number, reads.context_value))
        elif issubclass(cls, weakref.ref):
            self.open(self.root(value(), known.path, known.in_library))
        elif callable(value) and not is_python_class(cls) and cls not in WRAPPED:  # it may be a method written in C
            owner = getattr(value, "__self__", None)
            self.open(None if isinstance(owner, types.ModuleType) else self.root(owner, known.path, known.in_library))
        return not issubclass(cls, tuple(WRAPPED))

    def _open_instance(self, number: int) -> None:
        value = self.known[number].value
        self.open(self.read(number, reads.raw_attribute, "__class__"))
        if type(value).__dictoffset__:
            self._attributes(number)
        if isinstance(value, nn.Module):
            self._module_dicts(number)
        if id(value) in self.numbers:  # a named tuple has only its items, which all count
            self._on_instance(value)

    def refuse(self, what: str) -> None:
        self.give_up(f"It reads {what}, which may give another value in each call.")

    def draws(self, what: str) -> None:
        """A capture draws nothing, since putting a generator back would repeat another thread's draws."""
        self.give_up(f"It draws from {what}, which gives other values in each call.", DrawsInPython)

    def give_up(self, reason: str, kind: type[GraphBreak] = UncheckableState) -> NoReturn:
        """A graph break that holds even if the model catches it."""
        self.unchecked = kind(reason)
        raise self.unchecked

    def read_tensor_attribute(self, tensor: Tensor, name: str) -> object:
        """One that the script has put on a tensor of the model's, or ABSENT."""
        found = self.read(self._attributes(self.numbers[id(tensor)]), reads.item, name)
        self.open(found)
        return vars(tensor).get(name, ABSENT)

    def changes(self) -> list[list[int]]:
        """It differs after the running code has changed any more of the user's containers and objects."""
        own = (x for x in self.known if x.before is not None and not x.in_library and isinstance(x.value, CONTAINERS))
        return [[*map(id, reads.contents(x.value))] for x in own if has_changed(x.value, x.before)]

    def undo(self, stored_names: Collection[str], has_stand_in: Callable[[list[object]], bool]) -> list[Edit]:
        """Put back what the call has changed. Returns the changes to repeat after each call, or raises a GraphBreak.

        A call may store the very value that an attribute had. That leaves no edit, so the value has to be guarded.
        """
        edits: list[Edit] = []
        lost: list[str] = []
        for number, read in enumerate([*self._reads]):
            known = self.known[number]
            if read.reader is not None and self._has_changed(read, known.value):
                lost += self._undo_variable(number, read)
            is_class = read.reader is reads.raw_attribute and read.key == "__class__"
            if is_class and type(owner := self.known[read.owner].value) is not known.value:
                object.__setattr__(owner, "__class__", known.value)
                lost.append(f"the class of {self.known[read.owner].path or 'the model'}")
            if known.before is None or not has_changed(known.value, known.before):
                pass
            elif known.in_library and not has_stand_in(added_items(known.value, known.before)):
                self._forget_reads_from(number)
            elif isinstance(known.value, dict | list):
                edit = edit_of(number, known.value, known.before)
                is_reordered = isinstance(known.value, dict) and not any(edit[1:])  # as by a parametrization
                edits += [] if is_reordered else [edit]
                refill(known.value, known.before)
            else:
                restore(known.value, known.before)
                lost.append(known.path)
            if isinstance(known.before, dict) and read.reader is reads.raw_attribute:
                changed = edits[-1][1] if edits and edits[-1][0] == number else ()
                for name in sorted(known.before.keys() & stored_names):
                    if name not in changed:
                        self.read(number, reads.item, name)
        if lost:
            raise GraphBreak(f"The model changes {lost[0]}, which a graph cannot repeat.")
        return edits

    def _has_changed(self, read: Read, value: object) -> bool:
        """For variables that are not in a copied dict: globals, closure cells, slots and class attributes."""
        owner = self.known[read.owner]
        if owner.before is not None or read.reader not in (reads.item, reads.class_item, reads.attribute):
            return False
        now = self.value_now(read.owner, read.reader, read.key)
        return now is not value and not (is_atom(now) and type(now) is type(value) and now == value)

    def _undo_variable(self, number: int, read: Read) -> list[str]:
        known, owner = self.known[number], self.known[read.owner]
        if owner.in_library and type(known.value) not in (int, float):
            self._reads[number] = read._replace(reader=None, key=known.value)
            return []
        target: Any = next((cls for cls, at in self._class_dicts.items() if at == read.owner), owner.value)
        base: Any = type if isinstance(target, type) else object
        put, remove = (
            (dict.__setitem__, dict.pop) if read.reader is reads.item else (base.__setattr__, base.__delattr__)
        )
        if known.value is ABSENT:
            remove(target, read.key)
        else:
            put(target, read.key, known.value)
        return ["a variable of an enclosing function" if read.key == "cell_contents" else known.path]

    def _forget_reads_from(self, owner: int) -> None:
        for number, read in enumerate(self._reads):
            if read.owner == owner and read.reader is not None:
                self._reads[number] = read._replace(reader=None, key=self.known[number].value)

    def finish(self, pinned: Collection[int] | None) -> Reads:
        """The graph holds on to the objects with these ids, so no equal one can take their place. None pins all."""
        for number, (read, known) in enumerate(zip(self._reads, self.known, strict=True)):
            if read.match in (Match.CLASS, Match.FUNCTION) and (pinned is None or id(known.value) in pinned):
                self._reads[number] = read._replace(match=Match.IDENTICAL, expected=known.value)
        return Reads(self._reads)
