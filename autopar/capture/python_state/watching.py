"""Tells a `Recorder` what the running code reads. Both hooks last for one capture.

A trace function sees each line that runs, and so the globals and closure variables that it uses. And the class of each
object that the code can reach gets a `__getattribute__` that sees its attributes being read, by whatever route.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import os
import platform
import sys
import threading
import time
import types
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

from autopar import _torch
from autopar.capture.python_state import reads
from autopar.capture.python_state.bytecode import Line, Trail, outline
from autopar.capture.python_state.callers import Treatment, direct_caller, treatment_of
from autopar.capture.python_state.kinds import is_python_class, is_shared_generator
from autopar.capture.python_state.recorder import Observer, Recorder, SetsGenerator
from autopar.errors import GraphBreak
from autopar.util.frames import is_library, users_line
from autopar.util.scopes import temporarily
from autopar.util.tracing import SharedTrace, TraceFunction

_MODULE_BOOKKEEPING = {each.__code__ for each in (nn.Module.__getattr__, nn.Module.__setattr__, nn.Module.__delattr__)}
_CLOCKS = [getattr(time, name) for name in dir(time) if name.startswith(("time", "perf_counter", "monotonic"))]
_OUTSIDE_WORLD = [*_CLOCKS, datetime.datetime.now, datetime.date.today, os.urandom, uuid.uuid4, open, input]
_OUTSIDE_WORLD += [getattr(os, name) for name in ["stat", "listdir", "scandir", "open", "read", "write", "system"]]


def _codes_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_within(constant)


class Watcher:
    """Use it as a context around the model's code."""

    def __init__(self, real: Callable[[Tensor], Tensor], faked_classes: Collection[str], is_repeat: bool) -> None:
        """`faked_classes` names those that have stand-ins. With `is_repeat`, the call has been traced before."""
        self._faked_classes = faked_classes
        self._is_repeat = is_repeat
        self._thread = threading.get_ident()
        self.library_looked_outside = False  # which it may do just once, to set itself up
        self.compares_identity = False
        self.recorder = Recorder(real, self._watch_instance, self._watch_function)
        self.stored_names: set[str] = set()
        self._instances: dict[int, type] = {}
        self._patched: dict[type, object] = {}
        # The reads that give each code's closures.
        self._functions: dict[int, list[int]] = collections.defaultdict(list)
        self._ran: dict[int, dict[int, Line]] = collections.defaultdict(dict)  # by the id of the code, and by line
        self._codes: list[types.CodeType] = []  # so that no id is used again
        self._busy = False  # in our own code, or below code that is no part of the model
        self._reported: set[tuple[int, int]] = set()  # the lines that have run since the latest observer came
        self._intercepted: Collection[int] = ()
        self._call: Any = None

    def intercept_calls(self, modules: Collection[int], call: Callable[..., object]) -> None:
        """For the modules with these ids, `call` gets the module, the function that calls it, and the arguments."""
        self._intercepted, self._call = modules, call

    def observing(self, observer: Observer) -> contextlib.AbstractContextManager[None]:
        """It hears of every read in this block, also of one that has been made before."""
        self._reported.clear()
        return temporarily(self.recorder, "observer", observer)

    @contextlib.contextmanager
    def watching(self, module: nn.Module, forward: Callable[..., object], arguments: list[object]) -> Iterator[None]:
        """`arguments` are those that reach `forward` as they are, such as arrays and functions."""
        recorder = self.recorder
        try:
            with self.recording():
                recorder.open(root := recorder.root(module, ""))
                recorder.read_attribute(root, "forward", ())
                for value in (forward, *arguments):
                    recorder.open(recorder.root(value, "an argument"))
            with SharedTrace(self._on_call) as trace:
                yield
                if not trace.is_installed and not recorder.unchecked:
                    raise GraphBreak("A debugger has taken over the tracing of its code.")
        finally:
            for cls, original in self._patched.items():
                if original:
                    type.__setattr__(cls, "__getattribute__", original)
                else:
                    type.__delattr__(cls, "__getattribute__")
            self._instances.clear()
        if recorder.unchecked:  # the model has caught it
            raise recorder.unchecked

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> TraceFunction | None:
        if self._busy or (treatment := treatment_of(frame.f_code.co_filename)) is Treatment.SKIP:
            return None
        if treatment is Treatment.FOLLOW:
            return self._on_line
        if treatment is not Treatment.SKIP_WITH_CALLEES:
            if caller := direct_caller(frame):
                self._on_unfollowed(treatment, f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}", caller)
            return None
        self._busy = True
        return self._on_return

    def _on_unfollowed(self, treatment: Treatment, function: str, caller: types.FrameType) -> None:
        """Before that function runs."""
        place = f"{function}(){users_line(caller)}"
        if treatment is Treatment.DRAWS:
            self.recorder.draws(place)
        elif treatment is Treatment.SEEDS:
            self.recorder.give_up(f"It calls {place}.", SetsGenerator)
        elif self._is_repeat or not is_library(caller.f_code.co_filename):
            self.recorder.refuse(place)
        self.library_looked_outside = True

    def _on_return(self, frame: types.FrameType, event: str, _: object) -> TraceFunction:
        self._busy = event != "return"
        return self._on_return

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> TraceFunction:
        code = frame.f_code
        if event == "line" and (id(code), frame.f_lineno) not in self._reported:
            self._reported.add((id(code), frame.f_lineno))
            self._codes.append(code)
            lines, _, unknown_opcodes = outline(code, code.co_filename)
            if unknown_opcodes:
                where = f"{code.co_filename}:{frame.f_lineno}"
                opcode = f"the opcode {unknown_opcodes[0]} of Python {platform.python_version()}"
                self.recorder.give_up(f"Its code (at {where}) has {opcode}, which autopar does not know.")
            line = lines.get(frame.f_lineno) or Line()
            self._ran[id(code)][frame.f_lineno] = line
            with self.recording():
                self._read_line(frame, line)
        return self._on_line

    def _read_line(self, frame: types.FrameType, line: Line) -> None:
        recorder, in_library = self.recorder, is_library(frame.f_code.co_filename)
        self.stored_names |= line.stored
        scope = recorder.root(frame.f_globals, "", in_library)
        if not in_library:
            self._watch_identity(frame, line)
        for name, trail in line.globals:
            self._refuse_outside_world(frame, name, trail)
            if name in frame.f_globals or not hasattr(sys.modules["builtins"], name):
                recorder.follow(recorder.read(scope, reads.item, name), trail)
        for name in line.imports:
            for module in filter(None, (sys.modules.get(name), sys.modules.get(name.partition(".")[0]))):
                recorder.open(recorder.root(module, module.__name__))
        recorder.mention([*line.names, *(name for name, _ in line.globals if name == "getattr" and not in_library)])
        for function in [*self._functions[id(frame.f_code)]]:
            self._read_cells(function, line)

    def _watch_identity(self, frame: types.FrameType, line: Line) -> None:
        """No stand-in can answer `is` or `type` as the real thing would."""
        names = {name for name, _ in line.globals} | line.names
        self.compares_identity |= line.compares_identity or "id" in names
        if ("__class__" in names or any(name == "type" for name, _ in line.globals)) and not names.isdisjoint(
            self._faked_classes
        ):
            self.recorder.give_up(f"It asks for the exact class of a value{users_line(frame)}.", GraphBreak)

    def _refuse_outside_world(self, frame: types.FrameType, name: str, trail: Trail) -> None:
        value = frame.f_globals.get(name, frame.f_builtins.get(name))
        for access in trail:
            if is_shared_generator(value) or not (access.is_attribute and type(value) in (types.ModuleType, type)):
                break
            value, name = getattr(value, access.key, None), f"{name}.{access.key}"
        if is_shared_generator(value):
            self.recorder.draws(f"{name}{users_line(frame)}")
        if type(value) in (types.BuiltinFunctionType, types.FunctionType) and value in _OUTSIDE_WORLD:
            self._on_unfollowed(Treatment.OUTSIDE_WORLD, name, frame)

    def _watch_function(self, number: int) -> None:
        recorder, function = self.recorder, self.recorder.known[number].value
        if treatment_of(function.__code__.co_filename) is not Treatment.FOLLOW:  # it may be a decorator of torch's
            for name in function.__code__.co_freevars:
                cell = self._cell(number, name)
                if cell is not None and isinstance(recorder.known[cell].value.cell_contents, types.FunctionType):
                    recorder.open(recorder.read(cell, reads.attribute, "cell_contents"))
            return
        if not recorder.known[number].in_library:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                recorder.open(recorder.read(number, reads.attribute, name))
        for code in _codes_within(function.__code__) if function.__closure__ else ():
            self._functions[id(code)].append(number)
            for line in [*self._ran[id(code)].values()]:
                self._read_cells(number, line)

    def _cell(self, function: int, name: str) -> int | None:
        recorder, value = self.recorder, self.recorder.known[function].value
        if name not in (names := value.__code__.co_freevars):
            return None
        if value.__closure__[names.index(name)] == types.CellType():  # it is empty
            return None
        closure = recorder.read(function, reads.attribute, "__closure__")
        assert closure is not None
        return recorder.read(closure, tuple.__getitem__, names.index(name))

    def _read_cells(self, function: int, line: Line) -> None:
        for name, trail in line.cells:
            if (cell := self._cell(function, name)) is not None:
                self.recorder.follow(self.recorder.read(cell, reads.attribute, "cell_contents"), trail)

    def _watch_instance(self, value: Any) -> None:
        self._instances[id(value)] = type(value)
        if (cls := type(value)) in self._patched:
            return
        original = self._patched[cls] = vars(cls).get("__getattribute__")
        bases = [base for base in cls.__mro__ if is_python_class(base)]
        is_custom = any(self._patched.get(base, vars(base).get("__getattribute__")) for base in bases)

        def report(instance: Any, name: str) -> object:
            # By the class that it had at first, since a parametrization gives a module a subclass for a while.
            is_watched = not self._busy and self._instances.get(id(instance)) is cls
            is_watched = is_watched and threading.get_ident() == self._thread
            if is_watched and name != "__class__":
                self._on_attribute(instance, name, sys._getframe(1))
            result = original(instance, name) if original else super(cls, instance).__getattribute__(name)
            if is_watched and is_custom:
                self._on_computed_attribute(instance, name, result)
            if is_watched and name == _torch.MODULE_CALL.co_name and id(instance) in self._intercepted:
                return functools.partial(self._call, instance, result)
            return result

        type.__setattr__(cls, "__getattribute__", report)

    def _on_attribute(self, instance: object, name: str, frame: types.FrameType) -> None:
        code = frame.f_code
        if name == "__dict__" and code in _MODULE_BOOKKEEPING:  # `read_attribute` knows where these look
            if code.co_name == "__setattr__":
                self.stored_names.add(frame.f_locals["name"])
            return
        with self.recording():
            loaded, trail = outline(code, code.co_filename).trails.get(frame.f_lasti, (None, ()))
            self.recorder.read_attribute(self.recorder.numbers[id(instance)], name, trail if loaded == name else ())

    def _on_computed_attribute(self, instance: object, name: str, result: object) -> None:
        """A class with its own `__getattribute__` may have found the result under another name."""
        with self.recording():
            own = getattr(instance, "__dict__", {})
            if own.get(name, reads.ABSENT) is not result and any(result is x for x in own.values()):
                self.recorder.open(self.recorder.read(self.recorder.numbers[id(instance)], reads.attribute, name))
