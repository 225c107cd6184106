"""The search's decisions as text, and back. Each must be one that the rules allow, so an edit changes no result."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Mapping

from torch.fx import Node

from autopar.cost.hardware import Hardware
from autopar.errors import PlanError
from autopar.ir.graph import fingerprint, is_parameter, operands, producer, type_of
from autopar.ir.layout import REPLICATED, VARYING, Layout, Shape, format_layout, without_owner
from autopar.ir.operators import OpSharding
from autopar.plans.plan import Plan
from autopar.search.blocks import Recomputed
from autopar.search.captured import Captured
from autopar.search.fusions import Fusions
from autopar.search.propagate import Analysis, results
from autopar.search.shardings import Choice, by_algorithms, choice_on, choices_of, combine, is_runnable
from autopar.search.solve import Solution
from autopar.search.stages import Stages, on_axis


def _digest(captured: Captured) -> str:
    exits = [(exit.form, exit.lazy) for exit in captured.exits]
    return hashlib.sha256(repr((fingerprint(captured.program.graph), exits)).encode()).hexdigest()[:32]


def _words(choice: Choice) -> str:
    return " -> ".join(", ".join(map(str, side)) for side in choice[:2])


def _axes(sharding: OpSharding) -> list[str]:
    return [_words(choice_on(sharding, axis)) for axis in range(len(sharding.splits))]


def remember(captured: Captured, solution: Solution) -> dict[str, object]:
    return {
        "graph": _digest(captured),
        "operators": {name: _axes(sharding) for name, sharding in solution.shardings.items()},
        "hubs": {name: format_layout(layout) for name, layout in solution.hubs.items()},
        "reruns": [[x.label, x.whole, sorted(x.operators), sorted(x.others)] for x in solution.recomputed],
        "regathered": sorted(solution.regathered),
        "tight": solution.tight,
        **({"tiled": [*map(sorted, solution.tiled)]} if solution.tiled else {}),
        **({"offloaded": sorted(solution.offloaded)} if solution.offloaded else {}),
        "algorithms": {name: each.method for name, each in solution.shardings.items() if each.method},
        **({"packed": True} if solution.packed else {}),
        **({"pieces": stages.microbatches} if (stages := solution.stages) and stages.axis is None else {}),
    }


def _sharding(analysis: Analysis, node: Node, wanted: list[str], method: str | None, mesh: Shape) -> OpSharding | None:
    unsplit, splits = choices_of(analysis, node)
    choices = {_words(choice): choice for choice in reversed([*unsplit, *splits])}
    if len(wanted) != len(mesh):
        return None
    # An algorithm lays out its tensors in its own way, so such an axis may split any factor.
    readings, matches = analysis.readings[node], []
    for plain in map(
        combine, itertools.product(*([choices[words]] if words in choices else splits for words in wanted))
    ):
        if is_runnable(plain, readings, mesh):
            others = by_algorithms(plain, analysis.site(node, plain.reading, mesh)) if readings else []
            slides = readings and not readings[plain.reading].windows.isdisjoint(plain.factors)
            matches += [each for each in (others if slides else (plain, *others)) if _axes(each) == wanted]
    return next((each for each in matches if each.method == method), matches[0] if matches else None)


def _following(analysis: Analysis, node: Node, shardings: Mapping[str, OpSharding]) -> list[str]:
    """An operator that packing has added since the plan was saved leaves its first operand where it is."""
    source, number = producer(operands(node)[0])
    unsplit, splits = choices_of(analysis, node)
    words = {choice.operands[0]: _words(choice) for choice in reversed([*unsplit, *splits])}
    return [words.get(x, "") for x in shardings[source.name].results[number]] if source.name in shardings else []


def recall(
    plan: Plan, captured: Captured, stored: Mapping[str, Layout], stepping: bool, hardware: Hardware
) -> Solution | None:
    """The saved solution, if it is for this graph. To another, as at other shapes, only the storage carries over."""
    decisions, stages = plan.decisions(), plan.stages
    if decisions.get("graph") != _digest(captured):
        return None
    if packed := decisions.get("packed", False):
        if not captured.packer:
            return None
        captured = captured.packer.captured()
    elif captured.packer and captured.packer.is_required:
        return None
    analysis = captured.analysis
    if microbatches := decisions.get("pieces"):
        stages = Stages.single(len(analysis.operators), analysis.parameters, microbatches)
    if stages and stages.stepping != stepping:
        return None
    names = {node.name for node in analysis.operators}
    if len(names) == len(decisions["operators"]) and names != decisions["operators"].keys():
        return None  # an equal graph, whose nodes the capture has numbered otherwise
    if any(node.name not in decisions["operators"] for node in analysis.decisions):
        return None  # the first release left a decision on the inputs to each rank
    mesh, storage = plan.mesh, dict(stored)
    if stages:
        mesh = stages.microbatches, *on_axis(mesh, stages.axis, 1)
        for name, layout in stored.items():
            accumulates = type_of(analysis.parameters[name]).requires_grad and stages.microbatches > 1
            storage[name] = VARYING if accumulates else REPLICATED, *without_owner(layout)
    shardings: dict[str, OpSharding] = {}
    layouts = {x: {storage[name]} for name, x in analysis.parameters.items()}
    for node in analysis.operators:
        wanted, method = decisions["operators"].get(node.name, []), decisions.get("algorithms", {}).get(node.name)
        if packed and not wanted and operands(node):
            wanted = _following(analysis, node, shardings)
        if (sharding := _sharding(analysis, node, wanted, method, mesh)) is None:
            if packed:
                return None  # the digest is the dense graph's, which another release may pack in another way
            raise PlanError(
                f"The plan's layouts for the operator {node.name} are missing, or not ones that its rule allows."
            )
        shardings[node.name] = sharding
        for value, layout in zip([*operands(node), *results(node)], sharding.operands + sharding.results, strict=True):
            if value is not None:
                layouts.setdefault(value, set()).add(layout)
    for node, part in Fusions(analysis, captured.exits, hardware, bool(stages and stages.count > 1)).items():
        # The first release saved no algorithms, and fused whatever the layouts allowed.
        allowed = any(part.shardings(shardings[node.name], analysis.site(node, 0, mesh)))
        if decisions["algorithms"].get(node.name) == part.name if "algorithms" in decisions else allowed:
            shardings[node.name] = shardings[node.name]._replace(fusion=part.name)
    saved = decisions["hubs"]
    hubs = {x.name: each for x, found in layouts.items() for each in found if format_layout(each) == saved.get(x.name)}
    read = {x.name for node in analysis.operators for x in node.all_input_nodes if is_parameter(x)}
    if missing := sorted(read - hubs.keys()):
        raise PlanError(f"The plan's hubs give no layout that an operator uses for {missing[0]}.")
    if stages and stages.edges[-1] != len(shardings):
        raise PlanError(f"The plan's stages cover {stages.edges[-1]} operators, and the graph has {len(shardings)}.")
    reruns = [Recomputed(label, whole, frozenset(a), frozenset(b)) for label, whole, a, b in decisions["reruns"]]
    solution = Solution(shardings, hubs, storage, plan.step_seconds, tuple(reruns), frozenset(decisions["regathered"]))
    tiled, offloaded = tuple(map(frozenset, decisions.get("tiled", ()))), frozenset(decisions.get("offloaded", ()))
    solution = dataclasses.replace(solution, tiled=tiled, offloaded=offloaded, accumulations=plan.accumulations)
    return dataclasses.replace(solution, tight=decisions["tight"], stages=stages, mesh=plan.mesh, packed=packed)
