"""A plan as JSON. The fields that release 1 did not write are optional."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from autopar.cost.dry_run import Collective, Span, Usage
from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import ADAMW, OPTIMIZERS
from autopar.ir.layout import (
    MAX_AXES,
    MAX_DEVICES,
    PARTIAL,
    Layout,
    Shape,
    Split,
    format_layout,
    is_storable,
    owner_of,
    parse_layout,
)
from autopar.ir.nodes import Outcome
from autopar.ir.schedules import ChunkCost, allows_zero_bubble
from autopar.plans.contents import Alternative, Code, Method, PlanContents, Unsplit, Work
from autopar.search.solve import Accumulated
from autopar.search.stages import MAX_MICROBATCHES, Scheduled, Stages
from autopar.search.strategies import STRATEGIES
from autopar.util.documents import Field, PathLike, read_document, write_document

VERSION, MAX_FILE_BYTES = 1, 128 << 20
Reader = Callable[[Field], Any]
P = TypeVar("P", bound=PlanContents)


def write_plan(plan: PlanContents, path: PathLike) -> None:
    def parameter(name: str) -> dict[str, Any]:
        computed = format_layout(plan.computed[name]) if name in plan.computed else None
        facts = {"shape": plan.shapes[name], "stored": format_layout(plan.stored[name]), "computed": computed}
        return facts | {"regathered": name in plan.regathered}

    fields = {
        "model": plan.model,
        "mesh": [*plan.mesh],
        "strategy": plan.strategy,
        "step_seconds": plan.step_seconds,
        "peak_bytes": plan.peak_bytes,
        "wire_bytes": plan.wire_bytes,
        "peak_with_outputs": plan.usage.with_outputs,
        "memory_limit": plan.memory_limit,
        "memory": plan.memory,
        **({"optimizer": plan.optimizer} if plan.optimizer != ADAMW.name else {}),
        **({"work": [plan.work]} if plan.work != Work() else {}),
        "hardware": plan.hardware.fields(),
        "alternatives": [each._asdict() for each in plan.alternatives],
        "parameters": {name: parameter(name) for name in plan.shapes},
        "stages": plan.stages and dataclasses.asdict(plan.stages),
        **({"accumulations": [*plan.accumulations]} if plan.accumulations else {}),
        **({"methods": [*plan.methods]} if plan.methods else {}),
        "recomputed": [*plan.recomputed],
        "unsplit": [*map(dataclasses.asdict, plan.unsplit)],
        "breaks": [*plan.breaks],
        **({"optimizations": [*plan.optimizations]} if plan.optimizations else {}),
        "collectives": [*map(dataclasses.astuple, plan.collectives)],
        "timeline": [span._replace(seconds=float(f"{span.seconds:.3g}")) for span in plan.usage.timeline],
    }
    write_document(path, "plan", VERSION, fields | plan.decisions())


def _mesh(field: Field, least: int = 1) -> Shape:
    mesh = tuple(size.count(1) for size in field.items())
    if not least <= len(mesh) <= MAX_AXES or math.prod(mesh) > MAX_DEVICES:
        raise field.error(f"must have 1 to {MAX_AXES} axes and at most {MAX_DEVICES} devices")
    return mesh


def _texts(field: Field) -> list[str]:
    return [item.text() for item in field.items()]


def _counts(field: Field) -> tuple[int, ...]:
    return tuple(item.count() for item in field.items())


def _rows(table: Field, *columns: Reader) -> list[list[Any]]:
    """A list of lists, with a reader for each column."""
    rows = (row.items(len(columns)) for row in table.items())
    return [[read(cell) for read, cell in zip(columns, row, strict=True)] for row in rows]


def _records(table: Field, **columns: Reader) -> list[dict[str, Any]]:
    """A list of objects, with a reader for each key."""
    return [{key: read(row[key]) for key, read in columns.items()} for row in table.items()]


def _layout(field: Field, shape: Shape, mesh: Shape, stored: bool) -> Layout:
    layout = parse_layout(field.text())
    if layout is None or len(layout) != len(mesh) or any(isinstance(p, Split) and p.dim >= len(shape) for p in layout):
        raise field.error(f"must give a placement such as S(0) or R for each of {len(mesh)} axes")
    owner = owner_of(layout)
    no_such_owner = owner and (not shape or owner[1] >= mesh[owner[0]])
    if stored and (PARTIAL in layout or not is_storable(layout, shape, mesh) or no_such_owner):
        raise field.error(f"is no way to store a tensor of shape {shape}")
    return layout


def _stages(field: Field, mesh: Shape, names: list[str]) -> Stages:
    count = mesh[axis := field["axis"].count(0, len(mesh) - 1)]
    edges = _counts(field["edges"])
    if len(edges) < 2 or edges[0] or (len(edges) - 1) % count or any(a > b for a, b in itertools.pairwise(edges)):
        raise field["edges"].error(f"must rise from 0, in a multiple of {count} chunks")
    owners = {name: field["owners"][name].count(0, count - 1) for name in names}
    facts = (
        field["microbatches"].count(1, MAX_MICROBATCHES),
        field["stepping"].flag(),
        field["whole_batch_because"].text(),
    )
    number, num_chunks = Field.number, len(edges) - 1
    zero_bubble = field.optional("zero_bubble", Field.flag) or False
    if zero_bubble and not allows_zero_bubble(count, num_chunks, facts[0]):
        raise field["zero_bubble"].error(f"cannot hold for {facts[0]} microbatches on {count} stages")
    costs = field.optional("costs", lambda table: tuple(ChunkCost(*row) for row in _rows(table, *[number] * 4))) or ()
    if costs and len(costs) != num_chunks:
        raise field["costs"].error(f"must have a row for each of {num_chunks} chunks")
    compared = field.optional("compared", lambda table: _rows(table, Field.text, number, number)) or ()
    labels = tuple(_texts(field["labels"]))
    return Stages(axis, count, edges, owners, *facts, labels, zero_bubble, costs, (*(Scheduled(*x) for x in compared),))


def _decisions(root: Field) -> dict[str, Any]:
    if root.optional("graph", Field.text) is None:
        return {}
    algorithms = root.optional("algorithms", lambda field: {name: x.text() for name, x in field.entries()})
    optional: dict[str, object] = {"algorithms": algorithms, "packed": root.optional("packed", Field.flag)}
    optional["edition"] = root.optional("edition", lambda field: field.count(1))  # only to be saved again
    optional["tiled"] = root.optional("tiled", lambda field: [*map(_texts, field.items())])
    optional["offloaded"] = root.optional("offloaded", _texts)
    optional["pieces"] = root.optional("pieces", lambda field: field.count(1, MAX_MICROBATCHES))
    return {
        "graph": root["graph"].text(),
        "operators": {name: _texts(axes) for name, axes in root["operators"].entries()},
        "hubs": {name: layout.text() for name, layout in root["hubs"].entries()},
        "reruns": _rows(root["reruns"], Field.text, Field.flag, _texts, _texts),
        "regathered": _texts(root["regathered"]),
        "tight": root["tight"].flag(),
    } | {key: value for key, value in optional.items() if value is not None}


def read_plan(cls: type[P], path: PathLike) -> P:
    root = read_document(path, "plan", VERSION, MAX_FILE_BYTES)
    text, flag, number, count = Field.text, Field.flag, Field.number, Field.count
    mesh, parameters, named = _mesh(root["mesh"]), dict(root["parameters"].entries()), root["strategy"]
    shapes = {name: _counts(x["shape"]) for name, x in parameters.items()}
    usage = Usage(
        tuple(Collective(*row) for row in _rows(root["collectives"], text, text, text, _counts, count)),
        {purpose: size.count() for purpose, size in sorted(root["memory"].entries())},
        root["peak_with_outputs"].count(),
        tuple(Span(*row) for row in _rows(root["timeline"], text, text, number, count)),
    )
    figures: dict[str, Reader] = {"step_seconds": number, "peak_bytes": count, "wire_bytes": count}
    alternatives = _records(root["alternatives"], strategy=text, mesh=lambda field: _mesh(field, 0), **figures)
    decisions, outcomes = _decisions(root), root.optional("optimizations", lambda table: _rows(table, text, flag, text))
    unsplit = _records(root["unsplit"], module=text, operator=text, reason=text, flops=number, input_bytes=count)
    computed = {name: x["computed"] for name, x in parameters.items() if x["computed"].value is not None}
    weighed = root.optional("accumulations", lambda table: _rows(table, count, number, count))
    methods = root.optional("methods", lambda table: _rows(table, text, text, number, flag))
    work = root.optional("work", lambda table: _rows(table, count, text, number, text))
    per_axis = isinstance(named.value, list)
    return cls(
        model=root["model"].text(),
        mesh=mesh,
        strategy=tuple(x.text(*STRATEGIES) for x in named.items()) if per_axis else named.text(*STRATEGIES),
        hardware=Hardware.read(root["hardware"]),
        step_seconds=root["step_seconds"].number(),
        shapes=shapes,
        stored={name: _layout(x["stored"], shapes[name], mesh, stored=True) for name, x in parameters.items()},
        computed={name: _layout(field, shapes[name], mesh, stored=False) for name, field in computed.items()},
        regathered=tuple(name for name, x in parameters.items() if x["regathered"].flag()),
        recomputed=tuple(map(tuple, _rows(root["recomputed"], text, flag))),
        memory_limit=root["memory_limit"].count(1),
        unsplit=tuple(Unsplit(**row) for row in unsplit),
        breaks=tuple(map(tuple, _rows(root["breaks"], text, text))),
        measure=lambda: usage,
        stages=root.optional("stages", lambda field: _stages(field, mesh, [*shapes])),
        decisions=lambda: decisions,
        compare=lambda: tuple(Alternative(**row) for row in alternatives),
        generate=lambda: Code(optimizations=tuple(Outcome(*row) for row in outcomes or ())),
        weigh_methods=lambda: tuple(Method(*row) for row in methods or ()),
        optimizer=root.optional("optimizer", lambda field: field.text(*OPTIMIZERS)) or ADAMW.name,
        work=Work(*work[0]) if work else Work(),
        accumulation=decisions.get("pieces", 1),
        accumulations=tuple(Accumulated(*row) for row in weighed or ()),
    )
