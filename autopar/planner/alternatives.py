"""What else the planner could have chosen: other strategies, and other layouts for one module."""

from __future__ import annotations

import difflib
import math

import numpy as np

from autopar.errors import OptionError, PlanError
from autopar.ir.graph import is_lazy, module_of, operator_name
from autopar.ir.layout import Shape, format_layout
from autopar.planner.methods import ATTENTION, free_problem, kind_and_method, without_microbatches
from autopar.planner.options import Options
from autopar.planner.solutions import measure
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind, unconstrained
from autopar.plans.contents import Alternative
from autopar.runtime.kernels.experts import experts
from autopar.search.captured import Captured
from autopar.search.eliminate import Table
from autopar.search.propagate import HEAVY
from autopar.search.solve import Solution, search
from autopar.search.target import Target
from autopar.util.units import format_seconds

STRATEGIES = ("dp", "zero3", "1d", "2d", "2.5d", "pipeline")
_MAX_OPERATORS, _MAX_SHARDINGS = 4, 6


def _mesh_for(strategy: str, mesh: Shape) -> Shape:
    """`mesh` if the strategy fits it, and else the best of as many devices."""
    try:
        Options(strategy).roles(mesh)
    except OptionError:
        count = math.prod(mesh)
        return Options(strategy).mesh_shapes(count, count, count)[0]
    return mesh


def compare(target: Target, captured: Captured) -> tuple[Alternative, ...]:
    """Each named strategy on as many devices, with no pins and no memory limit."""
    found, count = [], math.prod(target.mesh)
    has_experts = any(node.target is experts for node in captured.analysis.operators)
    for name in (*STRATEGIES, *["ep"] * has_experts) if count > 1 else ():
        try:
            other = unconstrained(target, name, _mesh_for(name, target.mesh))
            too_deep = name == "pipeline" and count > captured.analysis.num_products
            if too_deep or (captured.needs_this_mesh and other.mesh != target.mesh):
                raise PlanError("does not suit the model")
            solution = solve(other, captured, {}, CallKind.EXAMPLE)
            usage = measure(other, captured, solution)
        except (OptionError, PlanError):
            found.append(Alternative(name, (), 0.0, 0, 0))
        else:
            sent = sum(each.sent_bytes for each in usage.collectives)
            found.append(Alternative(name, other.mesh, solution.seconds, usage.peak_bytes, sent))
    return tuple(found)


def explain(target: Target, captured: Captured, solution: Solution, name: str) -> str:
    """Each layout is priced by a whole search with that one operator held to it."""
    analysis = captured.analysis
    module = module_of(analysis.parameters[name]) if name in analysis.parameters else name
    inside = [node for node in analysis.operators if f"{module_of(node)}.".startswith(f"{module}.") or not module]
    if not inside:
        near = difflib.get_close_matches(name, {module_of(node) for node in analysis.operators}, cutoff=0)
        raise OptionError(f"No operator of the plan belongs to {name!r}. The nearest modules: {', '.join(near)}.")
    nodes = [node for node in inside if analysis.kind(node) in (*HEAVY, "norm") and not is_lazy(node)] or inside
    problem = free_problem(target, captured)
    lines = ["Step times with one operator held to a layout and all else free, without a memory limit or stages."]
    for node in sorted(sorted(nodes, key=lambda x: x.target not in (ATTENTION, experts))[:_MAX_OPERATORS]):
        (variable, shardings), chosen = problem.operators[problem.fold(node)], solution.shardings[node.name]
        chosen = without_microbatches(chosen, solution)
        ranks = [(each != chosen, problem.forward_seconds(node, each)) for each in shardings]
        order = sorted(range(len(shardings)), key=ranks.__getitem__)
        rows = []
        by_method = {(shardings[at].method, kind_and_method(node, shardings[at])): at for at in reversed(order)}
        for at in dict.fromkeys([*order[: _MAX_SHARDINGS - 1], *by_method.values(), 0]):
            held = Table((variable,), np.where(np.arange(len(shardings)) == at, 0, np.inf))
            rows.append((search(problem, [held]).seconds, at))
        lines.append(f"\n{module_of(node) or '(model)'}: {operator_name(node)}")
        for seconds, at in sorted(rows):
            layouts = " -> ".join(", ".join(map(format_layout, side)) for side in shardings[at][:2])
            how = shardings[at].method
            notes = (how and f" by {how}") + ("   <- chosen" if shardings[at] == chosen else "")
            lines.append(f"  {format_seconds(seconds):>9} {seconds / min(rows)[0] - 1:>+7.1%}   {layouts}{notes}")
    if len(nodes) > _MAX_OPERATORS:
        lines.append(f"\nName a part of {name or 'the model'} for its other {len(nodes) - _MAX_OPERATORS} operators.")
    return "\n".join(lines)
