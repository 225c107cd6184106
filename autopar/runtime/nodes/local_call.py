"""One rank's share of an operator, for a graph that looks its calls up step by step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autopar.ir.operators import Hole
from autopar.ir.sizes import map_nest
from autopar.runtime.step import Step


class LocalCall:
    """A function with its arguments, in which each Hole is for an operand or a process group."""

    def __init__(self, target: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        holes: list[Hole] = []
        map_nest((args, kwargs), Hole, holes.append)
        # Most calls take their operands first, and then constants.
        leading = all(hole.key == number and args[number] is hole for number, hole in enumerate(holes[: len(args)]))
        self._count, self._constants = len(holes), args[len(holes) :] if leading and len(holes) <= len(args) else None

    def __call__(self, step: Step, label: str, *xs: Any) -> Any:
        if self._constants is not None and len(xs) == self._count:
            return self.target(*xs, *self._constants, **self.kwargs)
        args, kwargs = self.arguments(step, label, xs)
        return self.target(*args, **kwargs)

    def arguments(self, step: Step, label: str, xs: Sequence[Any]) -> Any:
        return map_nest(
            (self.args, self.kwargs), Hole, lambda x: xs[x.key] if isinstance(x.key, int) else step.fill(x.key, label)
        )
