"""Turns the search's answer into the Plan that the user reads and saves."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

from autopar.cost.dry_run import Usage
from autopar.cost.time import TimeModel
from autopar.ir.graph import is_lazy, module_of, operator_name, stored_type, type_of
from autopar.ir.nodes import Outcome, counted, merge_outcomes
from autopar.planner.accumulation import describe_accumulation
from autopar.planner.alternatives import compare, explain
from autopar.planner.graphs import Lowered
from autopar.planner.methods import describe_algorithms, weigh_methods
from autopar.planner.solutions import measure, storage
from autopar.planner.work import work_of
from autopar.plans.contents import Code, Unsplit
from autopar.plans.decisions import remember
from autopar.plans.plan import Plan
from autopar.rules.custom import suggest_rule
from autopar.rules.registry import is_derived
from autopar.search.captured import Captured
from autopar.search.prices import local_bytes
from autopar.search.propagate import HEAVY, Analysis
from autopar.search.solve import Solution
from autopar.search.target import Target
from autopar.util.units import format_bytes, format_seconds


def blank_plan(target: Target) -> Plan:
    """It says only what it is for. All plans start as this one."""
    return Plan(
        model=target.model_name,
        mesh=target.mesh,
        strategy=target.strategy,
        hardware=target.profile,
        memory_limit=target.memory_limit,
        optimizer=target.optimizer.name,
        step_seconds=0,
        shapes={},
        stored={},
        computed={},
        regathered=(),
        recomputed=(),
        unsplit=(),
        breaks=(),
        measure=lambda: Usage((), {}, 0),
    )


def describe(target: Target, dense: Captured, solution: Solution, lower: Callable[[], Lowered]) -> Plan:
    """`lower` is called only if the plan is asked for its graphs or its optimizations."""
    captured = dense.solved_by(solution)
    outcomes = [*dense.outcomes, *(dense.packer.outcomes(solution) if dense.packer else [])]
    parameters, hubs = captured.analysis.parameters, solution.hubs
    is_pipeline = solution.stages and solution.stages.axis is not None
    outcomes += describe_repeats(captured)
    outcomes += describe_accumulation(solution, target.accumulation)
    outcomes += describe_algorithms(captured.analysis, solution, target.strategies, target.compile)
    outcomes += [_describe_offload(target, captured, solution)] if target.offload else []
    reads = dict.fromkeys((at["module"], at["source"]) for at in captured.program.breaks)
    unsplit = _unsplit(target, captured.analysis, solution)

    def generate() -> Code:
        lowered = lower()
        done = merge_outcomes([*outcomes, *(x for each in lowered.graphs for x in each.outcomes)])
        return Code(lowered.module, tuple(lowered.graphs), done)

    return dataclasses.replace(
        blank_plan(target),
        step_seconds=solution.seconds,
        shapes={name: type_of(node).shape for name, node in parameters.items()},
        stored=storage(target, captured, solution),
        stages=solution.stages if is_pipeline else None,
        accumulation=solution.stages.microbatches if solution.stages and not is_pipeline else 1,
        accumulations=solution.accumulations,
        computed={name: hubs[x.name][-len(target.mesh) :] for name, x in parameters.items() if x.name in hubs},
        regathered=tuple(name for name, node in parameters.items() if node.name in solution.regathered),
        recomputed=tuple((block.label, block.whole) for block in solution.recomputed),
        unsplit=unsplit,
        unsplit_share=lambda: sum(each.flops for each in unsplit) / (_forward_flops(captured.analysis) or 1),
        breaks=tuple((module, f"It reads a tensor's value in Python (at {source}).") for module, source in reads),
        generate=generate,
        work=work_of(dense, captured, target.hardware is not target.profile),
        decisions=functools.partial(remember, dense, solution),
        compare=functools.partial(compare, target, dense),
        explainer=functools.partial(explain, target, captured, solution),
        weigh_methods=functools.partial(weigh_methods, target, captured, solution),
        measure=functools.partial(measure, target, captured, solution),
    )


def _describe_offload(target: Target, captured: Captured, solution: Solution) -> Outcome:
    mesh, stored = target.mesh, storage(target, captured, solution)
    kinds = {name: stored_type(node) for name, node in captured.analysis.parameters.items()}
    sizes = [(local_bytes(x, stored[name], mesh), x.requires_grad) for name, x in kinds.items()]
    held, trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
    time_model = TimeModel(target.hardware, mesh)
    copies, update = (
        time_model.host_copy(2 * held + trained),
        time_model.optimizer(target.optimizer, trained, offload=True),
    )
    detail = f"{format_bytes(held)} of weights a rank; copies take {format_seconds(copies)} beside the compute"
    return Outcome("offload to the host", True, f"{detail}, and the update {format_seconds(update)} after it")


def _forward_flops(analysis: Analysis) -> float:
    return sum(analysis.readings[x][0].flops for x in analysis.operators if analysis.readings[x] and not is_lazy(x))


def _unsplit(target: Target, analysis: Analysis, solution: Solution) -> tuple[Unsplit, ...]:
    if math.prod(target.mesh) == (solution.stages.count if solution.stages else 1):
        return ()
    found = []
    for node in analysis.operators:
        sharding, readings = solution.shardings[node.name], analysis.readings[node]
        if any(sharding.splits[-len(target.mesh) :]) or not sharding.results or is_lazy(node):
            continue
        if not readings:
            reason = f"it has no rule ({node.meta['source']}){suggest_rule(analysis.signatures[node])}"
        elif is_derived(node.target):
            reason = f"it has no rule but '{readings[0].rule}', derived from its code, of which no split suits the plan"
        elif analysis.kind(node) not in HEAVY and analysis.kind(node) != "norm":
            continue
        elif not analysis.splits(node):
            reason = "none of its dimensions can be split"
        elif "auto" in target.strategies:
            reason = "splitting it is predicted to be slower"
        else:
            reason = "the strategy splits none of its dimensions"
        flops, size = readings[0].flops if readings else 0, sum(type_of(x).nbytes for x in node.all_input_nodes)
        found.append(Unsplit(module_of(node), operator_name(node), reason, flops, size))
    return tuple(found)


def describe_repeats(captured: Captured) -> list[Outcome]:
    runs = [f"{x.paths[0][0]} to {x.paths[-1][-1]} in {len(x.copies)} copies" for x in captured.analysis.fold.repeats]
    count = captured.program.num_copied_blocks
    copied = f"; {counted(count, 'block')} copied in the capture" if count else ""
    detail = ", ".join(runs) or "no list of blocks has a long enough run of equal ones"
    return [Outcome("plan equal blocks once", bool(runs), detail + copied)]
