"""Keeps count of the calls that no graph has served, and says when a module is better run in Python."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from autopar.capture.symbols import Symbols

MAX_GRAPHS = 32  # for each module
_MOST_FOR_VALUES, _MOST_IN_A_ROW = 6, 12  # captures with no hit in between
_MOST_FIXED_SIZES = 3
_HISTORY = 4
_FIXES_SIZES = "It fixes sizes or numbers that change from call to call."


@dataclass
class Misses:
    """Counts a module's cache misses."""

    in_a_row: list[bool] = field(default_factory=list)  # for each, whether its sizes had been seen before
    num_dropped: int = 0  # graphs that have had to make room

    def add(self, is_for_values: bool, is_pipelined: bool) -> str:
        """Why to capture no more, or nothing. A pipeline cannot run in Python."""
        self.in_a_row.append(is_for_values)
        if sum(self.in_a_row) > _MOST_FOR_VALUES:
            return "It reads Python values or tensors' values that change from call to call."
        has_many = len(self.in_a_row) > _MOST_IN_A_ROW or self.num_dropped > MAX_GRAPHS
        return _FIXES_SIZES if has_many and not is_pipelined else ""


@dataclass
class SizeHistory:
    """The sizes and numbers of a module's calls that differ in nothing else."""

    numbers: list[tuple[int | float, ...]] = field(default_factory=list)  # those of the first, and of the latest few
    takes_symbols: bool = True
    measures: bool | None = None  # whether numbers from the data become symbols; None until a graph with some misses

    def add(self, numbers: tuple[int | float, ...]) -> None:
        self.numbers = [*self.numbers[:1], *self.numbers[1:][-_HISTORY:], numbers]

    def fallback_reason(self, symbols: Symbols | None) -> str:
        """A few values of one fixed size are worth a graph each. Those of many that change apart never repeat."""
        changing = collections.defaultdict(list)
        for position, values in enumerate(zip(*self.numbers, strict=True)):
            if len(set(values)) > 1:
                changing[values].append(position)
        fixed = [x for x in changing.values() if not (symbols and symbols.serves_other_values(self.numbers[-1], x))]
        return _FIXES_SIZES if len(fixed) > _MOST_FIXED_SIZES and len(self.numbers) > 2 else ""
