"""What a line of Python code names, from its bytecode."""

from __future__ import annotations

import collections
import dis
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from autopar.capture.python_state import opcodes

_TAKES_A_MESSAGE = re.compile(r"(.*_)?(assert|check)(_with)?|(debug|info|warn|warning|error|log)(_once)?")


class Access(NamedTuple):
    """One step of `config.optimizer["rate"]`."""

    is_attribute: bool
    key: Any


Trail = tuple[Access, ...]  # the accesses that are applied to a value at once, before other code can get hold of it


@dataclass
class Line:
    """The variables that a line starts from, and the names that it mentions."""

    globals: list[tuple[str, Trail]] = field(default_factory=list)
    cells: list[tuple[str, Trail]] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # attributes, and strings that may name one
    stored: set[str] = field(default_factory=set)  # attributes that it assigns to
    compares_identity: bool = False  # of two values, neither of which is a constant


class Outline(NamedTuple):
    """Of one code object."""

    lines: dict[int, Line]
    trails: dict[int, tuple[str, Trail]]  # by offset: the attribute that is loaded there, and what is done with it
    unknown_opcodes: list[str]


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _is_get(steps: Sequence[dis.Instruction]) -> bool:
    """Whether they begin with `.get(constant)` or `.get(constant, constant)`."""
    kinds = ["constant" if step.opname in opcodes.CONSTANTS else step.opname for step in steps[1:]]
    is_call = kinds[:2] == ["constant", "CALL"] or kinds[:3] == ["constant", "constant", "CALL"]
    return steps[0].argval == "get" and is_call and steps[kinds.index("CALL") + 1].arg == kinds.index("CALL")


def _trail(steps: Sequence[dis.Instruction], at: int) -> Trail:
    trail = []
    while at + 1 < len(steps):
        step = steps[at]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            trail.append(Access(True, step.argval))
            if _is_get(steps[at : at + 4]):
                return *trail, Access(False, steps[at + 1].argval)
            at += 1
        elif step.opname in opcodes.CONSTANTS and _is_subscript(steps[at + 1]):
            trail.append(Access(False, step.argval))
            at += 2
        else:
            break
        if steps[at - 1].opname.startswith("STORE"):
            break
    return tuple(trail)


@functools.lru_cache(maxsize=4096)
def outline(code: CodeType, file: str) -> Outline:
    """`file` is there for the cache, since code objects of different files can be equal."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in opcodes.NO_EFFECT]
    lines: dict[int, Line] = collections.defaultdict(Line)
    trails = {}
    for at, step in enumerate(steps):
        line, name = lines[(step.positions and step.positions.lineno) or code.co_firstlineno], step.argval
        trail = _trail(steps, at + 1) if step.opname.startswith("LOAD") else ()
        if step.opname in opcodes.GLOBALS:
            line.globals.append((name, trail))
        elif step.opname in opcodes.CELLS and name in code.co_freevars:
            line.cells.append((name, trail))
        elif step.opname == opcodes.IMPORT:
            line.imports.append(name)
        elif step.opname in opcodes.ATTRIBUTES or (step.opname == "LOAD_CONST" and isinstance(name, str)):
            line.names.add(name)
            trails[step.offset] = name, trail
        if step.opname == "IS_OP" and steps[at - 1].opname not in opcodes.CONSTANTS:
            line.compares_identity = True
        if step.opname == "STORE_ATTR":
            line.stored.add(name)
    for line in lines.values():
        if any(name == "setattr" for name, _ in line.globals):
            line.stored |= line.names
    return Outline(dict(lines), trails, sorted({step.opname for step in steps} - opcodes.KNOWN))


@functools.lru_cache(maxsize=1024)
def is_for_a_message(code: CodeType, offset: int) -> bool:
    """Whether the instruction lies within the arguments of a call such as `torch._assert` or `logger.debug`."""
    steps = [*dis.get_instructions(code)]
    spans: dict[int, Any] = {step.offset: step.positions for step in steps if None not in (step.positions or [None])}
    spans = {at: ((x.lineno, x.col_offset), (x.end_lineno, x.end_col_offset)) for at, x in spans.items()}
    if offset not in spans:
        return False
    start, end = spans[offset]
    calls = (spans.get(step.offset) for step in steps if step.offset > offset and step.opname.startswith("CALL"))
    call = next((span for span in calls if span and span[0] < start and end <= span[1]), None)
    names = [
        step.argval for step in steps if call and step.offset < offset and spans.get(step.offset, [0])[0] == call[0]
    ]
    return any(isinstance(name, str) and _TAKES_A_MESSAGE.fullmatch(name) for name in names)
