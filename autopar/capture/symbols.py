"""Captures a graph for many shapes at once.

The model is traced with symbolic sizes, and torch notes each condition on them that the path relied on. Afterwards the
graph holds this call's sizes again, so the search sees plain numbers. `meta["symbolic"]` keeps the formulas.

A float that changes is a symbol too. So is a number that is measured on the data, such as a mask's count. Its value
in a later call is known once the guards before it have been computed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from autopar import _torch
from autopar.ir.sizes import MAX_SHAPES, Formula, Sizes, formulas_in, map_nest

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class SymbolicNode(NamedTuple):
    """A node's arguments and type, with a Formula wherever a number varies."""

    args: Any
    kwargs: Any
    type: Any


class Symbols:
    """The sizes of one graph that may change, and the conditions under which the graph holds for a call."""

    def __init__(self, numbers: Sequence[Any], groups: Mapping[int, object], measures: bool = False) -> None:
        """`numbers` are a call's own and its sizes. Those at the positions in `groups` vary, alike within a group.

        With `measures`, the numbers that are read from tensors become symbols as well.
        """
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # slow to import

        self.anew = functools.partial(Symbols, numbers, groups, measures)  # for a capture that starts over
        self.env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        made: dict[object, torch.SymInt] = {}
        for position, group in groups.items():
            if group not in made:
                made[group] = _torch.symbolic_number(self.env, numbers[position], f"size{position}")
        self.numbers: list[Any] = [made[groups[at]] if at in groups else n for at, n in enumerate(numbers)]
        self._pattern = [str(n.node.expr) if at in groups else n for at, n in enumerate(self.numbers)]
        self.measures, self.num_measured = measures, 0
        self._formulas: dict[str, Formula] = {}
        self._conditions: dict[int, list[Formula]] = {}  # by how many measured numbers each needs
        self.checks: list[Callable[[Sizes], bool]] = []  # what a pass has relied on, beyond torch's conditions
        self.sizes_for = functools.lru_cache(MAX_SHAPES)(self._sizes_for)
        self.planned = Sizes({name: n for name, n in zip(self._pattern, numbers, strict=True) if isinstance(name, str)})

    def measured(self, number: Any) -> Any:
        """A new symbol for a number that was read from a tensor, if it can be one, or else the number."""
        if not (self.measures and can_vary(number)):
            return number
        symbol = _torch.symbolic_number(self.env, number, f"size{len(self._pattern)}")
        self._pattern.append(name := str(symbol.node.expr))
        self.planned.add_symbol(name, number)
        self.num_measured += 1
        return symbol

    def formula(self, expression: object) -> Formula:
        source = _torch.python_source(expression)
        if source not in self._formulas:
            self._formulas[source] = Formula(source, expression, self.planned)
        return self._formulas[source]

    def formulate(self, nest: object) -> Any:
        def convert(value: Any) -> Any:
            formula = self.formula(value.node.expr)
            return formula if value.node.expr.free_symbols else self.planned[formula]

        return map_nest(nest, SYMBOLIC, convert)

    def lower(self, graph: Graph) -> None:
        for node in graph.nodes:
            template = SymbolicNode(*self.formulate((node.args, dict(node.kwargs), node.meta.get("type"))))
            node.args, node.kwargs, node.meta["type"] = self.planned.fill(tuple(template))
            if formulas_in(template):
                node.meta["symbolic"] = template

    def close(self) -> None:
        """Collect the conditions, once nothing more will be asked of the sizes."""
        import sympy

        env = self.env
        facts = [guard.expr for guard in env.guards]
        facts += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        facts += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
        stages = {name: at for at, name in enumerate(self._pattern[len(self.numbers) :], 1)}
        self._conditions = {}
        for fact in dict.fromkeys(facts):
            stage = max((stages.get(str(symbol), 0) for symbol in fact.free_symbols), default=0)
            self._conditions.setdefault(stage, []).append(self.formula(fact))

    def serves_other_values(self, numbers: tuple[int | float, ...], positions: Collection[int]) -> bool:
        """Whether the graph holds for any of a few calls that differ from `numbers` at just these positions."""
        for step in (1, 2, 8, 64, numbers[min(positions)]):
            if self.sizes_for(tuple(n + step * (at in positions) for at, n in enumerate(numbers))) is not None:
                return True
        return False

    def constrained(self) -> set[object]:
        """Once it is closed: the symbols that have a condition on them, other than that two of them are equal."""
        facts = (self.env.replace(each.expression) for stage in self._conditions.values() for each in stage)
        return {symbol for fact in facts if not _is_identity(fact) for symbol in fact.free_symbols}

    def _sizes_for(self, numbers: tuple[object, ...]) -> Sizes | None:
        """The sizes of a call with these numbers, or None if the graph does not hold for them.

        After the call's own come those that have been measured so far, for which the graph is known to hold but for
        the last.
        """
        values: dict[str, object] = {}
        for name, number in zip(self._pattern, numbers, strict=False):
            if isinstance(name, str) and not can_vary(number):
                return None
            if number != (values.setdefault(name, number) if isinstance(name, str) else name):
                return None
        sizes, stage = Sizes(values), len(numbers) - len(self.numbers)
        try:
            holds = all(sizes[condition] for condition in self._conditions.get(stage, ()))
            return (
                sizes if holds and (stage < self.num_measured or all(check(sizes) for check in self.checks)) else None
            )
        except (ArithmeticError, ValueError):
            return None


def _is_identity(fact: Any) -> bool:
    return getattr(fact, "rel_op", "") == "==" and fact.lhs == fact.rhs


def can_vary(number: object) -> bool:
    """torch takes a symbolic size to be 2 or more."""
    return math.isfinite(number) if type(number) is float else type(number) is int and number >= 2


def varying(calls: Sequence[Sequence[object]], likely: Sequence[int | None]) -> dict[int, object]:
    """Which of the latest call's numbers to make symbols, given earlier calls like it.

    Those that have changed, and those that are `likely` to, such as a batch size. Numbers that have always been equal
    share a symbol, unless they have never changed and stand in different dimensions.
    A float is among the numbers only because it changes.
    """
    groups: dict[int, object] = {}
    for position, history in enumerate(zip(*calls, strict=True)):
        changed = len(set(history)) > 1
        if type(history[-1]) is float:
            groups |= {position: position} if can_vary(history[-1]) else {}
        elif can_vary(history[-1]) and (changed or likely[position] is not None):
            groups[position] = history, None if changed else likely[position]
    return groups
