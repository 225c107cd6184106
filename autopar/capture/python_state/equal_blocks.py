"""Proves, without running it, that a module would do what another one has just done.

Python code can tell two modules apart only by what it reads. `Dependencies` collects all that one call reads, and makes
the same reads from the other module. They are equal if every read gives the same object, an equal constant, or a part
that is equal in turn. So a layer that reads its own index equals no other, while one that merely holds it may. The
reads from the equal block join the graph's guards, as if its code had run.
"""

from __future__ import annotations

import operator
import types
from typing import Any

from torch import Tensor, nn

from autopar.capture.python_state import reads
from autopar.capture.python_state.edits import CONTAINERS
from autopar.capture.python_state.kinds import is_python_class
from autopar.capture.python_state.reads import Match, Reader, is_atom
from autopar.capture.python_state.recorder import Recorder, Touch


def _are_equal_atoms(a: object, b: object) -> bool:
    """Their text tells 0.0 from -0.0."""
    return a is b or (type(a) is type(b) and bool(a == b) and (not isinstance(a, float) or repr(a) == repr(b)))


def _are_same_items(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


class Dependencies:
    """What one call of `module` reads. It observes the recorder from the call's start until `finish`."""

    def __init__(self, recorder: Recorder, module: nn.Module, arguments: list[object]) -> None:
        """`arguments` are the objects among the call's that the recorder knows."""
        self._recorder, self._root = recorder, recorder.numbers[id(module)]
        self._touches: dict[Touch, None] = {}
        self._opened: set[int] = set()
        self._raw: list[tuple[Reader, object, object, object]] = []  # a reader, its owner, its key, and what it gave
        self._contents: dict[int, tuple[object, tuple[object, ...]]] = {}
        self._integers: set[int] = set()
        self._is_complete = True  # the call has met nothing that the recorder cannot follow
        self.on_open(self._root)
        for number in (recorder.numbers[id(x)] for x in arguments):
            self.on_read(Touch(-1, None, None, number))
            self.on_open(number)

    def on_read(self, touch: Touch) -> None:
        if touch in self._touches:
            return
        self._touches[touch] = None
        owner, reader, key, number = touch
        if number is None or (reader and not self._is_current(owner, reader, key, number)):
            self._is_complete = False
            return
        known = self._recorder.known
        items = value if type(value := known[number].value) in (tuple, frozenset) else [value]
        self._integers.update(x for x in items if type(x) is int)
        if reader and reader is not tuple.__getitem__ and reader is not reads.contents:
            self._raw.append((reader, known[owner].value, key, reads.take(reader, known[owner].value, key)))
        for each in (number, owner) if reader else (number,):
            if each not in self._contents and issubclass(type(value := known[each].value), CONTAINERS):
                self._contents[each] = value, reads.contents(value)

    def on_open(self, number: int) -> None:
        if number not in self._opened:
            self._opened.add(number)
            for each in [*self._recorder.known[number].reaches]:
                self.on_open(each) if isinstance(each, int) else self.on_read(each)

    def _is_current(self, owner: int, reader: Reader, key: object, number: int) -> bool:
        """The recorder keeps what a read first gave, which the running call may have replaced since."""
        recorder = self._recorder
        now, first = recorder.value_now(owner, reader, key), recorder.known[number].value
        if reader is reads.contents:
            return _are_same_items(now, first)
        return now is first or ((is_atom(now) or reader is reads.digest) and _are_equal_atoms(now, first))

    def finish(self, stored_names: set[str]) -> bool:
        """Whether it may stand for equal blocks. The call must have changed nothing, which a copy would lose."""
        recorder = self._recorder
        for _, reader, key, number in [*self._touches]:
            if reader is reads.raw_attribute and key == "__dict__" and number is not None:
                # It may have stored what an attribute had already, where an equal block has something else.
                for name in sorted(stored_names.intersection(recorder.known[number].value)):
                    recorder.read(number, reads.item, name)
        return self._is_complete and self._is_unchanged()

    def _is_unchanged(self) -> bool:
        for reader, owner, key, before in self._raw:
            now = reads.take(reader, owner, key)
            if now is not before and not (reader is reads.digest and now == before):
                return False
        return all(_are_same_items(reads.contents(value), before) for value, before in self._contents.values())

    @property
    def tensors(self) -> list[Tensor]:
        values = (self._recorder.known[touch.number].value for touch in self._touches if touch.number is not None)
        return [value for value in values if issubclass(type(value), Tensor)]

    def counterparts(self, block: nn.Module) -> list[tuple[Any, Any]] | None:
        """Each object of the module's own, with the one that `block` has in its place. None if they are not equal."""
        recorder, known = self._recorder, self._recorder.known
        pairs, shared = {self._root: recorder.numbers[id(block)]}, set[int]()
        for owner, reader, key, number in self._touches:
            assert number is not None
            if reader is None or (other := pairs.get(owner, owner)) == owner:
                shared.update((owner, number))
                continue
            num_known, found = len(known), recorder.read(other, reader, key)
            is_new = len(known) > num_known and reader is not reads.contents  # so it has been read this moment
            if found is None or not (is_new or self._is_current(other, reader, key, found)):
                return None
            if is_atom(value := known[number].value) or reader is reads.digest:
                if not _are_equal_atoms(value, known[found].value):
                    return None
            elif pairs.setdefault(number, found) != found or not (number == found or self._are_alike(number, found)):
                return None
        own = {number: found for number, found in pairs.items() if number != found}
        # Code that also reaches one of them by another way could compare the two, as in `self is model.layers[-1]`.
        if len(set(pairs.values())) < len(pairs) or not shared.isdisjoint([*own, *own.values()]):
            return None
        objects = [(known[a].value, known[b].value) for a, b in own.items()]
        # It could also look one up by its `id`, or by its `hash`, which is that without the lowest bits.
        if not self._integers.isdisjoint(id(x) >> bits for pair in objects for x in pair for bits in (0, 4)):
            return None
        return objects if self._is_unchanged() else None

    def _are_alike(self, first: int, second: int) -> bool:
        """As far as code can see without a read that is reported."""
        known, match = self._recorder.known, self._recorder.match(first)
        a, b = known[first].value, known[second].value
        if type(a) is not type(b):
            return False
        if match is Match.TUPLE:
            pairs = zip(tuple.__iter__(a), tuple.__iter__(b), strict=False)
            return len(a) == len(b) and all(_are_equal_atoms(x, y) for x, y in pairs if is_atom(x) or is_atom(y))
        if match is Match.TENSOR or issubclass(type(a), nn.Module):
            return True
        is_watched = is_python_class(type(a)) or type(a) is types.SimpleNamespace
        if not is_watched and any(getattr(x, "__dict__", None) for x in (a, b)):
            return False
        if match is Match.FUNCTION:
            return a.__code__ is b.__code__ and a.__globals__ is b.__globals__ and not known[first].in_library
        return match is Match.CLASS and getattr(a, "default_factory", None) is getattr(b, "default_factory", None)
