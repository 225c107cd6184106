"""The Plan that users hold: its contents, with its reports and its file."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule

from autopar.cost.dry_run import Usage
from autopar.errors import OptionError, PlanError
from autopar.ir.nodes import merge_outcomes
from autopar.plans.contents import Code, PlanContents, Work
from autopar.plans.file import read_plan, write_plan
from autopar.plans.report import html, text
from autopar.util.documents import PathLike, write_text
from autopar.util.units import printable


@dataclass(frozen=True, repr=False, eq=False)
class Plan(PlanContents):
    """What was chosen, and why. It prints, explains itself, and is saved and loaded."""

    def explain(self, name: str) -> str:
        """What the other layouts of a module, or of a parameter's module, would cost. So would other schedules."""
        if self.explainer is None:
            raise PlanError("This plan is not of one graph at hand. For a loaded one, pass it as plan= to make_plan.")
        return printable(self.explainer(name), keep="\n") + text.timing(self)

    def save(self, path: PathLike) -> None:
        """As `.json`, which `load` reads, or as `.html`."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".html"):
            raise OptionError(f"A plan is saved as .json or as .html, not as {Path(path).name}.")
        write_plan(self, path) if suffix == ".json" else write_text(path, html.render(self))

    @staticmethod
    def load(path: PathLike) -> Plan:
        return read_plan(Plan, path)

    def __str__(self) -> str:
        return text.render(self)


def join(subgraphs: Sequence[Plan], rest: Plan) -> Plan:
    """The plan of a call that runs `subgraphs` one after another. `rest` has all that they do not say."""
    root, graph = torch.nn.Module(), Graph()
    for number, subgraph in enumerate(subgraphs):
        root.add_module(f"subgraph_{number}", subgraph.graph)
        graph.call_module(f"subgraph_{number}")
    graph.output(None)

    def measure() -> Usage:
        """Each subgraph's activations are still alive at the peak, but only one subgraph's buffers."""
        usages = [subgraph.usage for subgraph in (*subgraphs, rest)]
        memory = dict(rest.memory)
        for purpose in ("activations", "gathered weights", "backward buffers"):
            sizes = [usage.memory.get(purpose, 0) for usage in usages]
            memory[purpose] = max(sizes) if purpose == "backward buffers" else sum(sizes)
        collectives = tuple(each for usage in usages for each in usage.collectives)
        timeline = tuple(span for usage in usages for span in usage.timeline)
        return Usage(collectives, {what: size for what, size in memory.items() if size}, sum(memory.values()), timeline)

    return dataclasses.replace(
        rest,
        step_seconds=sum(subgraph.step_seconds for subgraph in subgraphs),
        computed=rest.computed | {name: layout for subgraph in subgraphs for name, layout in subgraph.computed.items()},
        regathered=tuple(name for subgraph in subgraphs for name in subgraph.regathered),
        recomputed=tuple(block for subgraph in subgraphs for block in subgraph.recomputed),
        unsplit=tuple(each for subgraph in subgraphs for each in subgraph.unsplit),
        measure=measure,
        work=subgraphs[0].work._replace(flops=sum(subgraph.work.flops for subgraph in subgraphs))
        if subgraphs
        else Work(),
        generate=lambda: Code(
            GraphModule(root, graph, rest.model),
            tuple(graph for subgraph in subgraphs for graph in subgraph.sharded_graphs),
            merge_outcomes(each for subgraph in (*subgraphs, rest) for each in subgraph.optimizations),
        ),
    )
