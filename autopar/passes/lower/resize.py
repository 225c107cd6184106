"""Carries a plan over to other shapes. What depends on them is written as a PerShape, which each new shape binds once.

reshape(x, [b * s, h]) under S(0 by 12)   ->   reshape(x, [local(b) * s, h]) under S(0 by s)

Each operator's call is derived from its rule again at the new shapes. Where the layouts carried over do not suit the
rule, it runs on whole operands. So a wrong guess about what "by 12" means costs time, and never changes a result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from autopar.capture.symbols import Symbols, Template
from autopar.ir.graph import TensorType, named, operands, operator_name, result_types, type_of
from autopar.ir.layout import REPLICATED, Layout, Shape, Split, cuts, is_legal
from autopar.ir.sizes import Formula, PerShape, formulas_in, map_nest
from autopar.passes.lower.local_call import Hole, Rank, local_call
from autopar.rules import factors_of
from autopar.rules.rule import Factors
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.step import Step
from autopar.search.grid import on_grid
from autopar.search.propagate import factor_split
from autopar.search.shardings import Choice, OpSharding, combine, is_runnable, split_choice, whole_choice


def symbolic_type(value: Node) -> Any:
    return value.meta["symbolic"].type if "symbolic" in value.meta else value.meta["type"]


def is_symbolic(value: Node) -> bool:
    return "symbolic" in value.meta and bool(formulas_in(symbolic_type(value)))


def _fitted(layout: Layout, shape: Shape) -> Layout:
    """The nearest layout that a tensor of this shape can have."""

    def fit(placement: Any) -> Any:
        whole_units = not isinstance(placement, Split) or (
            placement.outer * placement.inner and shape[placement.dim] % (placement.outer * placement.inner) == 0
        )
        return placement if whole_units else Split(placement.dim)

    layout = tuple(map(fit, layout))
    return layout if is_legal(layout, shape) else tuple(Split(p.dim) if isinstance(p, Split) else p for p in layout)


class Resizer:
    def __init__(self, graph: Graph, symbols: Symbols, rank: Rank) -> None:
        self._symbols, self._rank = symbols, rank
        self._lates: dict[str, PerShape[Any]] = {}
        # For each dimension that a reshape merges or divides: its factors' formulas, outermost first.
        self._factors: dict[Formula, list[list[Any]]] = {}
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.reshape.default):
            if is_symbolic(node):
                self._learn(symbolic_type(operands(node)[0]).shape, symbolic_type(node).shape)

    def _value(self, expression: Any) -> Any:
        return self._symbols.planned[self._symbols.formula(expression)]

    def _learn(self, *shapes: Sequence[Any]) -> None:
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
                    known += [factors] * (factors not in known)

    def _split(self, split: Split, size: Any) -> Split:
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

    def layout(self, kind: TensorType, layout: Layout) -> Layout:
        """`layout` with formulas for the numbers that follow from the sizes of `kind`."""
        return tuple(self._split(p, kind.shape[p.dim]) if isinstance(p, Split) else p for p in layout)

    def late(self, key: Any, inputs: Any, make: Callable[[Any], Any]) -> PerShape[Any]:
        """`make` gets `inputs` with their formulas filled in. Equal blocks share one PerShape."""
        name = repr((key, inputs))
        if name not in self._lates:
            self._lates[name] = PerShape(formulas_in(inputs), lambda sizes: make(sizes.fill(inputs)))
        return self._lates[name]

    def with_layouts(self, value: Node, layouts: Sequence[Layout], key: Any, make: Callable[..., Any]) -> PerShape[Any]:
        """`make` gets the value's shape and these layouts, both at the call's sizes."""
        kind = symbolic_type(value)

        def bind(filled: Any) -> Any:
            return make(filled[0], *(_fitted(layout, filled[0]) for layout in filled[1]))

        return self.late(key, (kind.shape, [self.layout(kind, layout) for layout in layouts]), bind)

    def move(self, value: Node, source: Layout, target: Layout) -> PerShape[Move]:
        mesh = self._rank.mesh
        return self.with_layouts(value, (source, target), "move", lambda shape, a, b: Move.between(a, b, shape, mesh))

    def is_late(self, node: Node, readings: Sequence[Factors], sharding: OpSharding) -> bool:
        if "symbolic" in node.meta and formulas_in(node.meta["symbolic"][:2]):
            return True
        special = sharding.factors or any(factors.rule.local for factors in readings)
        return bool(special) and any(map(is_symbolic, (node, *node.all_input_nodes)))

    def operator(self, node: Node, sharding: OpSharding) -> Callable[..., Any]:
        """A function of the step, the module's path and the operands."""
        template = node.meta.get("symbolic") or Template(node.args, node.kwargs, node.meta["type"])
        made = [template.type] if isinstance(template.type, TensorType) else template.type
        kinds = [*map(symbolic_type, operands(node)), *made]
        layouts = [*map(self.layout, kinds, sharding.operands + sharding.results)]
        numbers = itertools.count()
        arguments = map_nest((template.args, template.kwargs), Node, lambda _: Hole(next(numbers)))
        target, rank = node.target, self._rank
        inputs = arguments, template.type, kinds, layouts
        late = self.late(
            (id(target), sharding.splits, sharding.grid), inputs, lambda x: _bind(target, sharding, rank, *x)
        )
        return named(lambda step, label, *xs: step.sizes[late](step, label, xs), operator_name(node))


def _bind(
    target: Any,
    planned: OpSharding,
    rank: Rank,
    arguments: Any,
    made: Any,
    kinds: list[TensorType],
    layouts: list[Layout],
) -> Callable[[Step, str, Sequence[Any]], Any]:
    graph, count = Graph(), len(planned.operands)
    values = [graph.placeholder(f"x{number}") for number in range(count)]
    for value, kind in zip(values, kinds, strict=False):
        value.meta["type"] = kind
    node = graph.call_function(target, *map_nest(arguments, Hole, lambda hole: values[hole.key]))
    node.meta["type"] = made
    layouts = [_fitted(layout, kind.shape) for layout, kind in zip(layouts, kinds, strict=True)]
    readings = factors_of(node)
    sharding = _carried_over(node, readings, layouts, planned, rank.mesh)
    suits = sharding is not None
    sharding = sharding or combine([whole_choice(node)] * len(rank.mesh))
    function, args, kwargs = local_call(node, readings, sharding, rank)
    call = args, kwargs
    simple = not kwargs and [*args[:count]] == [*map(Hole, range(count))] and not _holes(args[count:])
    rest = args[count:]

    def run(step: Step, label: str, xs: Sequence[Any]) -> Any:
        if simple:
            return function(*xs, *rest)
        args, kwargs = map_nest(call, Hole, lambda x: xs[x.key] if isinstance(x.key, int) else step.group(x.key, label))
        return function(*args, **kwargs)

    if suits:
        return run
    whole = (REPLICATED,) * len(rank.mesh)
    moves = [
        Move.between(layout if number < count else whole, whole if number < count else layout, kind.shape, rank.mesh)
        for number, (layout, kind) in enumerate(zip(layouts, kinds, strict=True))
    ]

    def run_whole(step: Step, label: str, xs: Sequence[Any]) -> Any:
        result = run(step, label, [LocalReshard([move], label)(step, x) for move, x in zip(moves, xs, strict=False)])
        single = isinstance(result, torch.Tensor)
        parts = [
            LocalReshard([m], label)(step, x)
            for m, x in zip(moves[count:], [result] if single else result or (), strict=True)
        ]
        return parts[0] if single else parts

    return run_whole


def _holes(nest: Any) -> list[Hole]:
    found: list[Hole] = []
    map_nest(nest, Hole, found.append)
    return found


def _carried_over(
    node: Node, readings: Sequence[Factors], layouts: list[Layout], planned: OpSharding, mesh: Shape
) -> OpSharding | None:
    """The option whose operands and results lie in `layouts`, if the rule has one."""
    count = len(planned.operands)
    if not planned.factors:
        return planned
    if len(readings) <= planned.reading:
        return None
    factors, choices = readings[planned.reading], []
    terms = factors.operands + factors.results
    for axis, placements in enumerate(zip(*layouts, strict=True)):
        choice = Choice(placements[:count], placements[count:])
        if planned.splits[axis]:
            # On a grid the operands are split further, and only the result shows the factor.
            ends = [*zip(terms, placements, strict=True)][count if planned.grid else 0 :]
            found = [factor_split(term, factors, planned.reading, p) for term, p in ends if isinstance(p, Split)]
            if not found or found[0] is None:
                return None
            choice = split_choice(node, factors, found[0])
        choices.append(choice)
    sharding = combine(choices)
    if planned.grid:
        sharding = on_grid(sharding, factors, planned.grid)
    shapes = [kind.shape for kind in (*map(type_of, operands(node)), *result_types(node))]
    pairs = zip(sharding.operands + sharding.results, layouts, shapes, strict=True)
    alike = all(cuts(a, shape, mesh) == cuts(b, shape, mesh) for a, b, shape in pairs)
    return sharding if alike and is_runnable(sharding, readings, mesh) else None
