"""Says the search's layouts in terms of the sizes that change.

reshape(x, [b * s, h]) under S(0 by 12)   ->   reshape(x, [b * s, h]) under S(0 by s)

This is a guess at what "by 12" means. Lowering checks each operator against its rule at every new shape, so a wrong
guess costs time, and never changes a result.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from autopar.capture.program import Program
from autopar.ir.graph import TensorType, operands, symbolic_type, type_of
from autopar.ir.layout import Layout, Split
from autopar.ir.operators import are_equivalent
from autopar.ir.sizes import Formula, formulas_in
from autopar.search.propagate import Analysis, results
from autopar.search.shardings import derive
from autopar.search.solve import Solution, home
from autopar.search.target import Constraints


def may_differ(value: Node, a: Layout, b: Layout) -> bool:
    """Whether two layouts split a changing dimension differently, even if that makes no difference at present."""
    shape = symbolic_type(value).shape
    differing = (p for pair in zip(a, b, strict=True) if pair[0] != pair[1] for p in pair)
    return any(isinstance(p, Split) and isinstance(shape[p.dim], Formula) for p in differing)


def follow_producers(analysis: Analysis, solution: Solution, constraints: Constraints) -> Solution:
    """Where the search's layouts are equivalent at the planned sizes only, let each reader take its producer's.

    With 4 rows on 2 ranks, S(0 by s) of the flattened batch is S(0). With 5 rows, going between them is an all-to-all.
    """
    solution = dataclasses.replace(solution, shardings=dict(solution.shardings), hubs=dict(solution.hubs))
    mesh = constraints.mesh

    def parts_later(value: Node, a: Layout, b: Layout) -> bool:
        return may_differ(value, a, b) and are_equivalent(a, b, type_of(value), mesh)

    for node in analysis.operators:
        op, sharding = analysis.signatures[node], solution.shardings[node.name]
        for number, value in enumerate(operands(node)):
            if value in analysis.searched and value not in analysis.weights:
                arriving = solution.hubs.get(value.name) or home(value, solution, constraints)
                if parts_later(value, arriving, sharding.operands[number]):
                    layouts = (*sharding.operands[:number], arriving, *sharding.operands[number + 1 :])
                    found = derive(op, analysis.readings[node], sharding._replace(operands=layouts), mesh, number)
                    sharding = solution.shardings[node.name] = found or sharding
                    break
        for result, layout in zip(results(node), sharding.results, strict=True):
            if result and parts_later(result, layout, solution.hubs.get(result.name, layout)):
                solution.hubs[result.name] = layout
    return solution


class SymbolicLayouts:
    """Learns from a graph's reshapes which factors each changing dimension has."""

    def __init__(self, program: Program) -> None:
        self._symbols: Any = program.symbols
        # For each dimension that a reshape merges or divides: its factors' formulas, outermost first.
        self._factors: dict[Formula, list[list[Any]]] = {}
        reshapes = program.graph.find_nodes(op="call_function", target=torch.ops.aten.reshape.default)
        pairs = (
            (symbolic_type(operands(x)[0]).shape, symbolic_type(x).shape) for x in reshapes if "symbolic" in x.meta
        )
        for shapes in dict.fromkeys(pairs):
            if not any(size.counts_tokens for size in formulas_in(shapes)):
                self._learn(*shapes)

    def _value(self, expression: object) -> Any:
        return self._symbols.planned[self._symbols.formula(expression)]

    def _learn(self, *shapes: Sequence[object]) -> None:
        import sympy

        sides = [[sympy.sympify(getattr(size, "expression", size)) for size in shape] for shape in shapes]
        edges = [[math.prod(side[:dim], start=sympy.Integer(1)) for dim in range(len(side) + 1)] for side in sides]
        points = {self._value(edge): edge for side in edges for edge in side}
        for shape, side in zip(shapes, edges, strict=True):
            for size, (start, stop) in zip(shape, itertools.pairwise(side), strict=True):
                inside = [points[at] for at in sorted(points) if self._value(start) < at < self._value(stop)]
                factors = [b / a for a, b in itertools.pairwise([start, *inside, stop])]
                factors = [sympy.cancel(factor) if factor.as_numer_denom()[1] != 1 else factor for factor in factors]
                if inside and isinstance(size, Formula) and all(f.as_numer_denom()[1] == 1 for f in factors):
                    known = self._factors.setdefault(size, [])
                    if factors not in known:
                        known.append(factors)

    def _split(self, split: Split, size: object) -> Split:
        for factors in self._factors.get(size, ()) if isinstance(size, Formula) else ():
            values = [*map(self._value, factors)]
            for at, factor in enumerate(factors):
                outer, inner = math.prod(values[:at]), math.prod(values[at + 1 :])
                if split.outer % outer == split.inner % inner == 0:
                    rest = split.outer // outer, split.inner // inner
                    if rest == (1, 1) or (not factor.free_symbols and values[at] > math.prod(rest)):
                        sides = rest[0] * math.prod(factors[:at]), rest[1] * math.prod(factors[at + 1 :])
                        sizes: list[Any] = [
                            self._symbols.formula(x) if getattr(x, "free_symbols", None) else int(x) for x in sides
                        ]
                        return Split(split.dim, *sizes)
        return split

    def __call__(self, kind: TensorType, layout: Layout) -> Layout:
        """`layout` with formulas for the numbers that follow from the sizes of `kind`."""
        return tuple(self._split(p, kind.shape[p.dim]) if isinstance(p, Split) else p for p in layout)
