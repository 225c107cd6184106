"""Which algorithms a plan uses, and what the other ways to run the same operators would cost."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.fx import Node

from autopar.ir.layout import Split
from autopar.ir.nodes import Outcome, counted
from autopar.ir.operators import OpSharding
from autopar.planner.candidates import problem_for
from autopar.planner.targets import unconstrained
from autopar.plans.contents import Method
from autopar.rules.experts import ALL_TO_ALL
from autopar.rules.overlapped import OVERLAPPED
from autopar.rules.ring import RING, why_no_ring
from autopar.runtime.kernels.experts import experts
from autopar.search.captured import Captured
from autopar.search.eliminate import Table
from autopar.search.problem import Problem
from autopar.search.propagate import Analysis
from autopar.search.solve import Solution, search
from autopar.search.target import Target

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def describe_algorithms(
    analysis: Analysis, solution: Solution, strategies: Sequence[str], compiles: bool
) -> list[Outcome]:
    """Where each algorithm is used, and why a strategy's own is not."""
    used = collections.Counter(each.algorithm.name for each in solution.shardings.values() if each.algorithm)
    found = [Outcome(name, True, counted(count, "operator")) for name, count in used.items()]
    if "ep" in strategies and used.keys().isdisjoint(each.name for each in ALL_TO_ALL):
        found.append(Outcome(ALL_TO_ALL[0].name, False, "no tokens are sorted by expert for grouped products"))
    if "cp" in strategies and RING.name not in used:
        attentions = (op for node, op in analysis.signatures.items() if node.target is ATTENTION)
        reasons = [why_no_ring(*op.arguments(op.operands)[0]) for op in attentions]
        why = next(filter(None, reasons), "exchanging heads is predicted to be faster")
        found.append(Outcome(RING.name, False, why if reasons else "the model calls no scaled_dot_product_attention"))
    if {"1d", "sp"} & {*strategies} and used.keys().isdisjoint(each.name for each in OVERLAPPED):
        why = (
            "chunks would cut the compiled regions" if compiles else "chunks are predicted to cost more than they hide"
        )
        found.append(Outcome(OVERLAPPED[0 if "sp" in strategies else -1].name, False, why))
    return found


def kind_and_method(node: Node, sharding: OpSharding) -> tuple[str, str]:
    """In words, for the operators that have several algorithms."""
    factors = set(sharding.factors)
    if node.target is ATTENTION:
        heads = "splitting heads" if Split(1) in sharding.operands[1] else ""
        sequence = sharding.method or ("gathering keys and values" if factors & {"l", "h", "g"} else "")
        return "attention", " and ".join(filter(None, (sequence, heads))) or (
            "splitting rows" if factors else "no split"
        )
    if node.target is experts:
        others = (
            "splitting experts, for all tokens" if "g" in factors else "splitting each expert" if "n" in factors else ""
        )
        return "experts", sharding.method or others or ("local routing" if factors else "no split")
    return "linears", "overlapping their collectives" if sharding.method.startswith("overlapped") else "whole products"


def without_microbatches(sharding: OpSharding, solution: Solution) -> OpSharding:
    if not solution.stages:
        return sharding
    operands, results = (tuple(layout[1:] for layout in side) for side in sharding[:2])
    use = sharding.algorithm and sharding.algorithm._replace(axes=tuple(axis - 1 for axis in sharding.algorithm.axes))
    return sharding._replace(operands=operands, results=results, splits=sharding.splits[1:], algorithm=use)


def free_problem(target: Target, captured: Captured) -> Problem:
    return problem_for(unconstrained(target, "auto", target.mesh), captured, {})


def weigh_methods(target: Target, captured: Captured, solution: Solution) -> tuple[Method, ...]:
    """Each is priced by a whole search. A kind of operator is left out unless the plan comes near its algorithms."""
    chosen = collections.defaultdict(set)
    for node in captured.analysis.operators:
        if captured.analysis.kind(node) == "matmul":
            kind, method = kind_and_method(node, without_microbatches(solution.shardings[node.name], solution))
            chosen[kind].add(method)
    splits_sequences = "cp" in target.strategies or any(RING.name in each for each in chosen.get("attention", ()))
    has_choice = {
        "attention": splits_sequences,
        "experts": True,
        "linears": bool(chosen.get("linears", set()) - {"whole products"}),
    }
    if not (kinds := [kind for kind in chosen if has_choice[kind]]) or math.prod(target.mesh) == 1:
        return ()
    problem, found = free_problem(target, captured), []
    for kind in kinds:
        ways = {
            variable: [kind_and_method(node, each)[1] for each in shardings]
            for node, (variable, shardings) in problem.operators.items()
            if captured.analysis.kind(node) == "matmul" and kind_and_method(node, shardings[0])[0] == kind
        }
        if kind == "linears":  # some always stay whole, so the overlapped ones are those of the plan
            plain = [
                Table((at,), np.where(np.array(names) == "whole products", 0, np.inf)) for at, names in ways.items()
            ]
            found.append(Method(kind, "whole products", search(problem, plain).seconds, False))
            found.append(Method(kind, "overlapping their collectives", search(problem).seconds, True))
            continue
        for name in sorted({name for names in ways.values() for name in names} - {"no split"}):
            held = [
                Table((at,), np.where(np.array(names) == name, 0, np.inf))
                for at, names in ways.items()
                if name in names
            ]
            found.append(Method(kind, name, search(problem, held).seconds, name in chosen[kind]))
    return tuple(found)
