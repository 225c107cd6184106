"""What else the planner could have chosen: other strategies, and other layouts for one module."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.fx import Node

from autopar.errors import OptionError, PlanError
from autopar.ir.graph import operator_name
from autopar.ir.layout import Split, format_layout
from autopar.ir.nodes import Outcome, counted
from autopar.ir.operators import OpSharding
from autopar.plans.plan import Alternative, Method
from autopar.rules.experts import ALL_TO_ALL
from autopar.rules.overlapped import OVERLAPPED
from autopar.rules.ring import RING, why_no_ring
from autopar.runtime.kernels.experts import experts
from autopar.search.captured import Captured
from autopar.search.eliminate import Table
from autopar.search.problem import Problem
from autopar.search.propagate import HEAVY, Analysis
from autopar.search.solve import Solution, search
from autopar.util.units import format_seconds

if TYPE_CHECKING:
    from autopar.planner.planner import Planner

STRATEGIES = ("dp", "zero3", "1d", "2d", "2.5d", "pipeline")
_MAX_OPERATORS, _MAX_SHARDINGS = 4, 6
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def compare(planner: Planner, captured: Captured) -> tuple[Alternative, ...]:
    """Each named strategy on as many devices, with no pins and no memory limit."""
    found, count = [], math.prod(planner.mesh)
    has_experts = any(node.target is experts for node in captured.analysis.operators)
    for name in (*STRATEGIES, *["ep"] * has_experts) if count > 1 else ():
        try:
            try:
                other = planner.on(planner.mesh, strategy=name, plan=None)
            except OptionError:
                options = dataclasses.replace(planner.options, strategy=name, pins=None)
                other = planner.on(options.mesh_shapes(count, count, count)[0], strategy=name, plan=None)
            too_deep = name == "pipeline" and count > captured.analysis.num_products
            if too_deep or (captured.needs_this_mesh and other.mesh != planner.mesh):
                raise PlanError("does not suit the model")
            other.pins, other.saved, other.memory_limit = {}, None, 1 << 62
            usage = other.measure(captured, solution := other.solve(captured, {}))
        except (OptionError, PlanError):
            found.append(Alternative(name, (), 0.0, 0, 0))
        else:
            sent = sum(each.sent_bytes for each in usage.collectives)
            found.append(Alternative(name, other.mesh, solution.seconds, usage.peak_bytes, sent))
    return tuple(found)


def describe_algorithms(
    analysis: Analysis, solution: Solution, strategies: Sequence[str], compiles: bool
) -> list[Outcome]:
    """Where each algorithm is used, and why a strategy's own is not."""
    used = collections.Counter(each.algorithm.name for each in solution.shardings.values() if each.algorithm)
    found = [Outcome(name, True, counted(count, "operator")) for name, count in used.items()]
    if "ep" in strategies and used.keys().isdisjoint(each.name for each in ALL_TO_ALL):
        found.append(Outcome(ALL_TO_ALL[0].name, False, "no tokens are sorted by expert for grouped products"))
    if "cp" in strategies and RING.name not in used:
        attentions = (op for node, op in analysis.signatures.items() if node.target is _ATTENTION)
        reasons = [why_no_ring(*op.arguments(op.operands)[0]) for op in attentions]
        why = next(filter(None, reasons), "exchanging heads is predicted to be faster")
        found.append(Outcome(RING.name, False, why if reasons else "the model calls no scaled_dot_product_attention"))
    if {"1d", "sp"} & {*strategies} and used.keys().isdisjoint(each.name for each in OVERLAPPED):
        why = (
            "chunks would cut the compiled regions" if compiles else "chunks are predicted to cost more than they hide"
        )
        found.append(Outcome("overlap collectives with their own products", False, why))
    return found


def _kind_and_method(node: Node, sharding: OpSharding) -> tuple[str, str]:
    """In words, for the operators that have several algorithms."""
    factors = set(sharding.factors)
    if node.target is _ATTENTION:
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


def _without_microbatches(sharding: OpSharding, solution: Solution) -> OpSharding:
    if not solution.stages:
        return sharding
    operands, results = (tuple(layout[1:] for layout in side) for side in sharding[:2])
    use = sharding.algorithm and sharding.algorithm._replace(axes=tuple(axis - 1 for axis in sharding.algorithm.axes))
    return sharding._replace(operands=operands, results=results, splits=sharding.splits[1:], algorithm=use)


def _free_problem(planner: Planner, captured: Captured) -> Problem:
    (free := planner.on(planner.mesh, strategy="auto")).pins = {}
    return free.problem(captured, {})


def weigh_methods(planner: Planner, captured: Captured, solution: Solution) -> tuple[Method, ...]:
    """Each is priced by a whole search. A kind of operator is left out unless the plan comes near its algorithms."""
    chosen = collections.defaultdict(set)
    for node in captured.analysis.operators:
        if captured.analysis.kind(node) == "matmul":
            kind, method = _kind_and_method(node, _without_microbatches(solution.shardings[node.name], solution))
            chosen[kind].add(method)
    splits_sequences = "cp" in planner.options.names or any(RING.name in each for each in chosen.get("attention", ()))
    has_choice = {
        "attention": splits_sequences,
        "experts": True,
        "linears": bool(chosen.get("linears", set()) - {"whole products"}),
    }
    if not (kinds := [kind for kind in chosen if has_choice[kind]]) or math.prod(planner.mesh) == 1:
        return ()
    problem, found = _free_problem(planner, captured), []
    for kind in kinds:
        ways = {
            variable: [_kind_and_method(node, each)[1] for each in shardings]
            for node, (variable, shardings) in problem.operators.items()
            if captured.analysis.kind(node) == "matmul" and _kind_and_method(node, shardings[0])[0] == kind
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


def explain(planner: Planner, captured: Captured, solution: Solution, name: str) -> str:
    """Each layout is priced by a whole search with that one operator held to it."""
    analysis = captured.analysis
    module = analysis.parameters[name].meta["module"] if name in analysis.parameters else name
    inside = [node for node in analysis.operators if f"{node.meta['module']}.".startswith(f"{module}.") or not module]
    if not inside:
        near = difflib.get_close_matches(name, {node.meta["module"] for node in analysis.operators}, cutoff=0)
        raise OptionError(f"No operator of the plan belongs to {name!r}. The nearest modules: {', '.join(near)}.")
    nodes = [node for node in inside if analysis.kind(node) in (*HEAVY, "norm") and "lazy" not in node.meta] or inside
    problem = _free_problem(planner, captured)
    lines = ["Step times with one operator held to a layout and all else free, without a memory limit or stages."]
    for node in sorted(sorted(nodes, key=lambda x: x.target not in (_ATTENTION, experts))[:_MAX_OPERATORS]):
        (variable, shardings), chosen = problem.operators[node], solution.shardings[node.name]
        chosen = _without_microbatches(chosen, solution)
        ranks = [(each != chosen, problem.forward_seconds(node, each)) for each in shardings]
        order = sorted(range(len(shardings)), key=ranks.__getitem__)
        rows = []
        by_method = {(shardings[at].method, _kind_and_method(node, shardings[at])): at for at in reversed(order)}
        for at in dict.fromkeys([*order[: _MAX_SHARDINGS - 1], *by_method.values(), 0]):
            held = Table((variable,), np.where(np.arange(len(shardings)) == at, 0, np.inf))
            rows.append((search(problem, [held]).seconds, at))
        lines.append(f"\n{node.meta['module'] or '(model)'}: {operator_name(node)}")
        for seconds, at in sorted(rows):
            layouts = " -> ".join(", ".join(map(format_layout, side)) for side in shardings[at][:2])
            how = shardings[at].method
            notes = (how and f" by {how}") + ("   <- chosen" if shardings[at] == chosen else "")
            lines.append(f"  {format_seconds(seconds):>9} {seconds / min(rows)[0] - 1:>+7.1%}   {layouts}{notes}")
    if len(nodes) > _MAX_OPERATORS:
        lines.append(f"\nName a part of {name or 'the model'} for its other {len(nodes) - _MAX_OPERATORS} operators.")
    return "\n".join(lines)
