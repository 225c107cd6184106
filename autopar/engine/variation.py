"""Finds out what changes between a module's calls, and whether one graph can serve all its values."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node, map_arg

from autopar.capture.arguments.call import Call, Use, Varying, numbers_as_tensor
from autopar.capture.arguments.unread import WasRead
from autopar.capture.program import Program
from autopar.capture.symbols import Symbols, varying
from autopar.ir.graph import is_operator, name_of, producer

aten = torch.ops.aten
Capture = Callable[[Call, Symbols | None], Program]
# A tensor is made from a Python value by other such operators than from an input or from a symbol.
_CONVERSIONS = {
    aten.clone.default,
    aten._to_copy.default,
    aten.scalar_tensor.default,
    aten.stack.default,
    aten.detach.default,
}


class Variation:
    """For one module. It looks only at the calls that no graph has served."""

    def __init__(self) -> None:
        self.varying = Varying()
        self._latest: dict[str, object] = {}
        self._changes: collections.Counter[str] = collections.Counter()
        self._tried: set[object] = set()

    def suspects(self, call: Call, programs: Iterable[Program]) -> Varying | None:
        """What has changed and has not been tried yet. `programs` are the graphs for this kind of call."""
        arguments = {}
        for path, value in call.constants().items():
            if value is None or isinstance(value, bool) or path in self._tried:
                continue
            flat = Call((value,), {})
            self._changes[path] += self._latest.setdefault(path, now := (flat.spec, flat.scalars)) != now
            self._latest[path] = now
            # An integer becomes a symbol anyway, which usually ends the matter.
            if self._changes[path] > (type(value) is int):
                arguments[path] = Use.TENSOR if numbers_as_tensor(value) else Use.NONE
        places = {(id(x), key): (x, key) for program in programs for x, key in program.state.changed_numbers()}
        variables = [place for key, place in places.items() if key not in self._tried]
        self._tried.update(arguments, places)
        return Varying(arguments, variables) if arguments or variables else None

    def try_out(self, call: Call, suspects: Varying, capture: Capture) -> Varying:
        """What would vary, if those of the `suspects` were added that leave the graph as it is."""
        known, uses, constants = self.varying, dict(suspects.arguments), call.constants()
        variables, expected = [*suspects.variables], None
        while uses or variables:
            trial = Varying({**known.arguments, **uses}, [*known.variables, *variables])
            loose = call.under(trial)
            groups = varying([loose.numbers], [x if x and x < 0 else None for x in loose.likely_to_vary(False)])
            try:
                program = capture(loose, Symbols(loose.numbers, groups) if groups else None)
                expected = expected or _outline(capture(call, None))
            except WasRead as error:
                if uses.pop(error.path, None) is None:
                    break
                if type(constants[error.path]) is float:
                    uses[error.path] = Use.NUMBER
                continue
            except Exception:  # a stand-in has reached code that takes only the real thing
                break
            if _outline(program) != expected:  # the model has asked for the exact type of a stand-in
                break
            unused = {name_of(x) for x in program.graph.find_nodes(op="placeholder") if not x.users}
            unread = {path: Use.NONE for path, use in uses.items() if use is Use.TENSOR and path in unused}
            return Varying({**trial.arguments, **unread}, trial.variables)
        return known


def _outline(program: Program) -> list[str]:
    """The operators and their constants, to ten digits."""
    nodes = [x for x in program.graph.nodes if is_operator(x) and x.target not in _CONVERSIONS]
    numbers = {node: number for number, node in enumerate(nodes)}

    def arguments(node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: numbers.get(producer(x)[0]))
        return node.target.arguments(args) if hasattr(node.target, "arguments") else (args, kwargs)

    calls = (repr((x.target.__name__, arguments(x), x.meta["type"])) for x in nodes)
    return ["", *(re.sub(r"\d+\.\d+(e-?\d+)?", lambda found: f"{float(found[0]):.10g}", text) for text in calls)]
