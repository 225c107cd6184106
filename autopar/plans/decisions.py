"""The search's decisions as text, and back. Each must be one that the rules allow, so an edit changes no result."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from autopar.errors import PlanError
from autopar.ir.graph import fingerprint, operands, type_of
from autopar.ir.layout import REPLICATED, VARYING, Layout, format_layout, without_owner
from autopar.search.captured import Captured
from autopar.search.grid import as_product, on_grid
from autopar.search.propagate import results
from autopar.search.shardings import Grid, OpSharding, combine, is_runnable, split_choice, unsplit_choices
from autopar.search.solve import Recomputed, Solution

if TYPE_CHECKING:
    from autopar.plans.plan import Plan


def _digest(captured: Captured) -> str:
    exits = [(exit.form, exit.lazy) for exit in captured.exits]
    return hashlib.sha256(repr((fingerprint(captured.program.graph), exits)).encode()).hexdigest()[:32]


def _words(choice: Sequence[Any]) -> str:
    return " -> ".join(", ".join(map(str, side)) for side in choice[:2])


def _axes(sharding: OpSharding) -> list[str]:
    return [_words([[x[axis] for x in side] for side in sharding[:2]]) for axis in range(len(sharding.splits))]


def remember(captured: Captured, solution: Solution) -> dict[str, Any]:
    return {
        "graph": _digest(captured),
        "operators": {name: _axes(sharding) for name, sharding in solution.shardings.items()},
        "hubs": {name: format_layout(layout) for name, layout in solution.hubs.items()},
        "reruns": [
            [block.label, block.whole, sorted(block.operators), sorted(block.others)] for block in solution.recomputed
        ],
        "regathered": sorted(solution.regathered),
        "tight": solution.tight,
    }


def _sharding(captured: Captured, node: Node, wanted: list[str], mesh: tuple[int, ...]) -> OpSharding | None:
    readings, splits = captured.analysis.readings[node], captured.analysis.splits(node)
    choices = [*unsplit_choices(node, readings), *(split_choice(node, readings[s.reading], s) for s in splits)]
    exact = [next((choice for choice in choices if _words(choice) == words), None) for words in wanted]
    # On a grid only the results show what an axis splits.
    near = [
        found or next((c for c in choices if c.split and _words(c).split("->")[1] == words.rpartition("->")[2]), None)
        for found, words in zip(exact, wanted, strict=True)
    ]
    if None in near or len(wanted) != len(mesh):
        return None
    sharding, missed = combine([*filter(None, near)]), [axis for axis, found in enumerate(exact) if found is None]
    candidates = [sharding]
    if len(missed) == 2 and mesh[missed[0]] == mesh[missed[1]] and (product := as_product(readings[0])):
        candidates = [
            on_grid(sharding, readings[0], Grid(missed[0], missed[1], s)) for s in splits if s.factor == product.inputs
        ]
    return next((each for each in candidates if _axes(each) == wanted and is_runnable(each, readings, mesh)), None)


def recall(plan: Plan, captured: Captured, stored: Mapping[str, Layout], use: str) -> Solution | None:
    """The saved solution, if it is for this graph. To another, as at other shapes, only the storage carries over."""
    decisions, stages = plan.decisions(), plan.stages
    if decisions.get("graph") != _digest(captured) or (stages and stages.stepping != (use == "step")):
        return None
    mesh, storage = plan.mesh, dict(stored)
    if stages:
        mesh = stages.microbatches, *(1 if axis == stages.axis else size for axis, size in enumerate(mesh))
        first = {
            name: VARYING if type_of(x).requires_grad and mesh[0] > 1 else REPLICATED
            for name, x in captured.parameters.items()
        }
        storage = {name: (first[name], *without_owner(layout)) for name, layout in stored.items()}
    shardings, layouts = {}, {x.name: {storage[name]} for name, x in captured.parameters.items()}
    for node in captured.analysis.operators:
        if (sharding := _sharding(captured, node, decisions["operators"].get(node.name, []), mesh)) is None:
            raise PlanError(
                f"The plan's layouts for the operator {node.name} are missing, or not ones that its rule allows."
            )
        shardings[node.name] = sharding
        for value, layout in zip([*operands(node), *results(node)], sharding.operands + sharding.results, strict=True):
            layouts.setdefault(value and value.name, set()).add(layout)  # type: ignore[arg-type]
    hubs = {
        name: x for name, found in layouts.items() for x in found if format_layout(x) == decisions["hubs"].get(name)
    }
    read = {
        x.name
        for node in captured.analysis.operators
        for x in node.all_input_nodes
        if x.meta.get("role") == "parameter"
    }
    if missing := sorted(read - hubs.keys()):
        raise PlanError(f"The plan's hubs give no layout that an operator uses for {missing[0]}.")
    if stages and stages.edges[-1] != len(shardings):
        raise PlanError(f"The plan's stages cover {stages.edges[-1]} operators, and the graph has {len(shardings)}.")
    reruns = [Recomputed(label, whole, frozenset(a), frozenset(b)) for label, whole, a, b in decisions["reruns"]]
    solution = Solution(shardings, hubs, storage, plan.step_seconds, tuple(reruns), frozenset(decisions["regathered"]))
    return dataclasses.replace(solution, tight=decisions["tight"], stages=stages, mesh=plan.mesh)
