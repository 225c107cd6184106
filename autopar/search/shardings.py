"""The ways to run one operator on a mesh, all derived from its rule: one choice per axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.fx import Node

from autopar.ir.graph import is_differentiable, operands, result_types, type_of
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Layout, Placement, Shape, Split, cuts, is_legal, local_shape
from autopar.rules.rule import Factors
from autopar.search.propagate import FactorSplit, split_of


class Choice(NamedTuple):
    """What one mesh axis does with an operator."""

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    split: FactorSplit | None = None


class Grid(NamedTuple):
    """The two axes of a SUMMA product, and how both split its inputs."""

    rows: int
    columns: int
    inputs: FactorSplit


class OpSharding(NamedTuple):
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    splits: tuple[FactorSplit | None, ...]
    grid: Grid | None = None

    @property
    def reading(self) -> int:
        return next((split.reading for split in self.splits if split), 0)

    def axes(self, factor: str) -> tuple[int, ...]:
        return tuple(axis for axis, split in enumerate(self.splits) if split and split.factor == factor)

    def factor_layout(self, factor: str) -> Layout:
        """How the factor lies, seen as a tensor of one dimension."""
        return tuple(Split(0, s.outer, s.inner) if s and s.factor == factor else REPLICATED for s in self.splits)

    def factor_size(self, factors: Factors, factor: str, mesh: Shape, coordinate: Shape | None = None) -> int:
        return local_shape(self.factor_layout(factor), (factors.sizes[factor],), mesh, coordinate)[0]

    @property
    def factors(self) -> list[str]:
        return sorted({split.factor for split in self.splits if split})


def gradient_flows(node: Node) -> list[bool]:
    """For each operand, whether this operator sends it a gradient."""
    needed = any(result.requires_grad for result in result_types(node))
    return [needed and type_of(value).requires_grad for value in operands(node)]


def whole_choice(node: Node) -> Choice:
    return Choice((REPLICATED,) * len(operands(node)), (REPLICATED,) * len(result_types(node)))


def unsplit_choices(node: Node, readings: Sequence[Factors]) -> list[Choice]:
    """Every rank runs all of the operator: on the same gradient, on a partial gradient, or on a partial sum."""
    choices = [whole_choice(node)]
    if not readings:  # an unknown backward may not be linear in the gradient
        return choices
    shared = [VARYING if flows else REPLICATED for flows in gradient_flows(node)]
    types = result_types(node)
    choices.append(Choice(tuple(shared), tuple(VARYING if t.requires_grad else REPLICATED for t in types)))
    values = operands(node)
    for linear in readings[0].rule.linear:
        if all(is_differentiable(t.dtype) for t in (*types, *(type_of(values[number]) for number in linear))):
            placements = tuple(PARTIAL if number in linear else other for number, other in enumerate(shared))
            choices.append(Choice(placements, (PARTIAL,) * len(types)))
    return list(dict.fromkeys(choices))


def split_choice(node: Node, factors: Factors, split: FactorSplit) -> Choice:
    exchanged = split.factor in factors.rule.exchanges
    summed = factors.is_summed(split.factor) and not exchanged
    placements = [
        split_of(term, factors, split)
        or (PARTIAL if summed and number in factors.addends else VARYING if flows else REPLICATED)
        for number, (term, flows) in enumerate(zip(factors.operands, gradient_flows(node), strict=True))
    ]
    results = [split_of(term, factors, split) or (REPLICATED if exchanged else PARTIAL) for term in factors.results]
    return Choice(tuple(placements), tuple(results), split)


def combine(choices: Sequence[Choice]) -> OpSharding:
    return OpSharding(
        tuple(zip(*(choice.operands for choice in choices), strict=True)),
        tuple(zip(*(choice.results for choice in choices), strict=True)),
        tuple(choice.split for choice in choices),
    )


def leaves_a_rank_idle(sharding: OpSharding, factors: Factors, factor: str, mesh: Shape) -> bool:
    return sharding.factor_size(factors, factor, mesh, tuple(size - 1 for size in mesh)) == 0


def is_runnable(sharding: OpSharding, readings: Sequence[Factors], mesh: Shape) -> bool:
    if len({split.reading for split in sharding.splits if split}) > 1:
        return False
    for factor in sharding.factors:
        factors = readings[sharding.reading]
        if not is_legal(sharding.factor_layout(factor), (factors.sizes[factor],)):
            return False
        needs_addend = factors.addends and factors.is_summed(factor) and not factors.rule.runs_empty
        if needs_addend and leaves_a_rank_idle(sharding, factors, factor, mesh):
            return False
    return True


def shardings(
    node: Node, readings: Sequence[Factors], per_axis: Iterable[Sequence[Choice]], mesh: Shape
) -> list[OpSharding]:
    """Every runnable combination, less those that put the same data on every rank as an earlier one."""
    shapes = [type_of(value).shape for value in operands(node)] + [t.shape for t in result_types(node)]
    found: dict[object, OpSharding] = {}
    for choices in itertools.product(*per_axis):
        sharding = combine(choices)
        if is_runnable(sharding, readings, mesh):
            layouts = zip(sharding.operands + sharding.results, shapes, strict=True)
            key = tuple((cuts(layout, shape, mesh), tuple(p == VARYING for p in layout)) for layout, shape in layouts)
            found.setdefault(key, sharding)
    return list(found.values())
