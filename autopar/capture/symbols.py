"""Captures a graph for many shapes at once.

The model is traced with symbolic sizes, and torch notes each condition on them that the path relied on. Afterwards the
graph holds this call's sizes again, so the search sees plain numbers. `meta["symbolic"]` keeps the formulas.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from autopar import _torch
from autopar.ir.sizes import MAX_SHAPES, Formula, Sizes, formulas_in, map_nest

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Template(NamedTuple):
    """A node's arguments and type, with a Formula wherever a number varies."""

    args: Any
    kwargs: Any
    type: Any


class Symbols:
    """The sizes of one graph that may change, and the conditions under which the graph holds for a call."""

    def __init__(self, numbers: Sequence[int], groups: Mapping[int, object]) -> None:
        """`numbers` are a call's sizes and integers. Those at the positions in `groups` vary, alike within a group."""
        from torch.fx.experimental.symbolic_shapes import ShapeEnv  # slow to import

        self.env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        made: dict[object, torch.SymInt] = {}
        for position, group in groups.items():
            if group not in made:
                made[group] = _torch.symbolic_size(self.env, numbers[position], f"size{position}")
        self.numbers: list[Any] = [made[groups[at]] if at in groups else n for at, n in enumerate(numbers)]
        self._pattern = [str(n.node.expr) if at in groups else n for at, n in enumerate(self.numbers)]
        self._formulas: dict[str, Formula] = {}
        self._conditions: list[Formula] = []
        self.checks: list[Callable[[Sizes], bool]] = []  # what a pass has relied on, beyond torch's conditions
        self.sizes_for = functools.lru_cache(MAX_SHAPES)(self._sizes_for)
        self.planned = Sizes({name: n for name, n in zip(self._pattern, numbers, strict=True) if isinstance(name, str)})

    def formula(self, expression: Any) -> Formula:
        source = _torch.python_source(expression)
        if source not in self._formulas:
            self._formulas[source] = Formula(source, expression, self.planned)
        return self._formulas[source]

    def formulate(self, nest: Any) -> Any:
        def convert(value: Any) -> Any:
            formula = self.formula(value.node.expr)
            return formula if value.node.expr.free_symbols else self.planned[formula]

        return map_nest(nest, SYMBOLIC, convert)

    def lower(self, graph: Graph) -> None:
        for node in graph.nodes:
            template = Template(*self.formulate((node.args, dict(node.kwargs), node.meta.get("type"))))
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
        self._conditions = [*map(self.formula, dict.fromkeys(facts))]

    def _sizes_for(self, numbers: tuple[int, ...]) -> Sizes | None:
        """The sizes of a call with these numbers, or None if the graph does not hold for them."""
        values: dict[str, int] = {}
        for name, number in zip(self._pattern, numbers, strict=True):
            if number != (values.setdefault(name, max(number, 2)) if isinstance(name, str) else name):
                return None
        sizes = Sizes(values)
        try:
            holds = all(sizes[condition] for condition in self._conditions)
            return sizes if holds and all(check(sizes) for check in self.checks) else None
        except ArithmeticError:
            return None


def varying(calls: Sequence[Sequence[int]], likely: Sequence[int | None]) -> dict[int, object]:
    """Which of the latest call's numbers to make symbols, given earlier calls like it.

    Those that have changed, and those that are `likely` to, such as a batch size. Numbers that have always been equal
    share a symbol, unless they have never changed and stand in different dimensions.
    """
    groups: dict[int, object] = {}
    for position, history in enumerate(zip(*calls, strict=True)):
        changed = len(set(history)) > 1
        if history[-1] >= 2 and (changed or likely[position] is not None):
            groups[position] = history, None if changed else likely[position]
    return groups
