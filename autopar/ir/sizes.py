"""The sizes of one call of a graph that serves many shapes, and the parts of that graph that depend on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
# How many shapes a graph remembers its bindings for.
MAX_SHAPES = 512
MICROBATCH = "microbatch"  # the symbol for which of them is running


class Formula:
    """Python code over the graph's symbols. `planned` holds the sizes of the call that the graph was captured from."""

    def __init__(self, source: str, expression: Any, planned: Sizes) -> None:
        self.source, self.expression, self.planned = source, expression, planned
        self.code = compile(source, "<size>", "eval")

    @property
    def counts_tokens(self) -> bool:
        """It is the length of a packed tensor, which follows from a batch's values, and so has no sympy expression."""
        return self.expression is None

    def __repr__(self) -> str:
        return f"<{self.source}>"


def map_nest(nest: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each instance of `kind` within tuples, lists and dicts."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, (tuple, list)):
        items = [map_nest(item, kind, function) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items) if isinstance(nest, tuple) else items
    return {key: map_nest(item, kind, function) for key, item in nest.items()} if isinstance(nest, dict) else nest


def formulas_in(nest: Any) -> list[Formula]:
    found: list[Formula] = []
    map_nest(nest, Formula, found.append)
    return [*dict.fromkeys(found)]


def as_planned(nest: Any) -> Any:
    """`nest` at the sizes that the search has priced."""
    return map_nest(nest, Formula, lambda formula: formula.planned[formula])


class Sizes(dict[Any, Any]):
    """Maps a Formula to its value, and a PerShape to what it makes. Each is worked out at its first use."""

    def __init__(self, symbols: dict[str, Any]) -> None:
        self.symbols = symbols
        self._names = {"math": math, "torch": torch, **symbols}

    def add_symbol(self, name: str, value: Any) -> None:
        self.symbols[name] = self._names[name] = value

    def __missing__(self, key: Formula | PerShape[Any]) -> Any:
        self[key] = eval(key.code, self._names) if isinstance(key, Formula) else key.bind(self)
        return self[key]

    def fill(self, nest: Any) -> Any:
        return map_nest(nest, Formula, self.__getitem__)


class PerShape(Generic[T]):
    """Something that is made anew whenever the formulas that it reads take new values."""

    def __init__(self, formulas: Sequence[Formula], make: Callable[[Sizes], T]) -> None:
        self._formulas, self._make = formulas, make
        self._slot: Any = functools.lru_cache(MAX_SHAPES)(lambda values: [])

    def bind(self, sizes: Sizes) -> T:
        slot: list[T] = self._slot(tuple(sizes[formula] for formula in self._formulas))
        if not slot:
            slot.append(self._make(sizes))
        return slot[0]
