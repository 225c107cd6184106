"""The ways to run one operator on a mesh, all derived from its rule: one choice per axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from autopar.ir.graph import is_differentiable
from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Placement, Shape, Split, cuts, is_legal
from autopar.ir.operators import FactorSplit, OpSharding, Signature, are_equivalent
from autopar.rules.algorithm import Site
from autopar.rules.registry import algorithms_of
from autopar.rules.rule import Factors, factor_split, split_of
from autopar.search.propagate import Analysis


class Choice(NamedTuple):
    """What one mesh axis does with an operator."""

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    split: FactorSplit | None = None


def choice_on(sharding: OpSharding, axis: int) -> Choice:
    operands, results = (tuple(layout[axis] for layout in side) for side in (sharding.operands, sharding.results))
    return Choice(operands, results, sharding.splits[axis])


def whole_choice(op: Signature) -> Choice:
    return Choice((REPLICATED,) * len(op.operands), (REPLICATED,) * len(op.results))


def unsplit_choices(op: Signature, readings: Sequence[Factors]) -> list[Choice]:
    """Every rank runs all of the operator: on the same gradient, on a partial gradient, or on a partial sum."""
    choices = [whole_choice(op)]
    if not readings or not readings[0].rule.linear_backward:  # an unknown backward may not be linear either
        return choices
    shared = [VARYING if flows else REPLICATED for flows in op.flows]
    choices.append(Choice(tuple(shared), tuple(VARYING if t.requires_grad else REPLICATED for t in op.results)))
    for linear in readings[0].rule.linear:
        can_add = all(op.operands[number].dtype != torch.bool for number in linear)
        if can_add and all(is_differentiable(t.dtype) for t in op.results):
            placements = tuple(PARTIAL if number in linear else other for number, other in enumerate(shared))
            choices.append(Choice(placements, (PARTIAL,) * len(op.results)))
    return list(dict.fromkeys(choices))


def split_choice(op: Signature, factors: Factors, split: FactorSplit) -> Choice:
    exchanged = split.factor in factors.rule.exchanges
    summed = factors.is_summed(split.factor) and not exchanged
    placements = [
        split_of(term, factors, split)
        or (PARTIAL if summed and number in factors.addends else VARYING if flows else REPLICATED)
        for number, (term, flows) in enumerate(zip(factors.operands, op.flows, strict=True))
    ]
    results = [split_of(term, factors, split) or (REPLICATED if exchanged else PARTIAL) for term in factors.results]
    for result, operand in factors.rule.hands_on.items():
        results[result] = placements[operand]
    return Choice(tuple(placements), tuple(results), split)


def plain_choice(op: Signature, readings: Sequence[Factors], sharding: OpSharding) -> Choice:
    """On the first axis, and without the algorithm, which the search derives again for all axes together."""
    if sharding.algorithm and (split := sharding.splits[0]):
        return split_choice(op, readings[split.reading], split)
    return choice_on(sharding, 0)


def choices_of(analysis: Analysis, node: Node) -> tuple[list[Choice], dict[Choice, str]]:
    """What one axis can do with an operator: the unsplit choices, and the useful splits with their meanings."""
    op, readings = analysis.signatures[node], analysis.readings[node]
    splits = {split_choice(op, readings[x.reading], x): meaning for x, meaning in analysis.splits(node).items()}
    return unsplit_choices(op, readings), splits


def combine(choices: Sequence[Choice]) -> OpSharding:
    return OpSharding(
        tuple(zip(*(choice.operands for choice in choices), strict=True)),
        tuple(zip(*(choice.results for choice in choices), strict=True)),
        tuple(choice.split for choice in choices),
    )


def leaves_a_rank_idle(sharding: OpSharding, factors: Factors, factor: str, mesh: Shape) -> bool:
    return sharding.factor_size(factors.sizes, factor, mesh, tuple(size - 1 for size in mesh)) == 0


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
    op: Signature, readings: Sequence[Factors], per_axis: Iterable[Sequence[Choice]], mesh: Shape
) -> list[OpSharding]:
    """Every runnable combination, less those that put the same data on every rank as an earlier one."""
    found: dict[object, OpSharding] = {}
    for choices in itertools.product(*per_axis):
        sharding = combine(choices)
        if is_runnable(sharding, readings, mesh):
            layouts = zip(sharding.operands + sharding.results, op.operands + op.results, strict=True)
            key = tuple((cuts(layout, t.shape, mesh), tuple(p == VARYING for p in layout)) for layout, t in layouts)
            found.setdefault(key, sharding)
    return list(found.values())


def by_algorithms(plain: OpSharding, site: Site) -> list[OpSharding]:
    """What the rule's algorithms derive from one of its plain shardings."""
    return [x for algorithm in algorithms_of(site.factors.rule).values() for x in algorithm.shardings(plain, site)]


def derive(
    op: Signature, readings: Sequence[Factors], wanted: OpSharding, mesh: Shape, lead: int = 0
) -> OpSharding | None:
    """The rule's sharding with the layouts of `wanted`, which comes from other sizes or another operator, if any.

    Which factor an axis splits is read off the first tensor that it splits, counting from the operand `lead`.
    """
    if not wanted.factors and not wanted.algorithm:
        return wanted
    if len(readings) <= wanted.reading:
        return None
    factors, use, per_axis = readings[wanted.reading], wanted.algorithm, []
    for axis in range(len(mesh)):
        choice = choice_on(wanted, axis)
        ends = [*zip(factors.operands + factors.results, choice.operands + choice.results, strict=True)]
        # An algorithm may split tensors where the rule does not, so any of them may show the rule's own split.
        is_own = use and axis in use.axes
        ends = ends[::-1] if is_own else ends[lead:] + ends[:lead]
        splits = [factor_split(term, factors, wanted.reading, p) for term, p in ends if isinstance(p, Split)]
        candidates = dict.fromkeys(filter(None, splits if is_own else splits[:1]))
        per_axis.append([split_choice(op, factors, split) for split in candidates] if choice.split else [choice])
    for plain in map(combine, itertools.product(*per_axis)):
        for found in by_algorithms(plain, Site(op, factors, use.splits, mesh, window=use.window)) if use else [plain]:
            sides = found.operands + found.results, wanted.operands + wanted.results, op.operands + op.results
            if found.algorithm == use and all(are_equivalent(*each, mesh) for each in zip(*sides, strict=True)):
                return found._replace(fusion=wanted.fusion) if is_runnable(found, readings, mesh) else None
    return None
