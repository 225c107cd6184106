"""Measures some steps, and shows them beside the plan's predictions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autopar.api import get_plan, require_engine
from autopar.errors import AutoparError, OptionError
from autopar.plans.report import text
from autopar.runtime.nodes.marks import mark_graphs
from autopar.runtime.timeline import Doing, Timeline
from autopar.tools.profile.drawing import render
from autopar.tools.profile.findings import Findings
from autopar.tools.profile.measurements import measure
from autopar.util.documents import PathLike, write_text


class Profile:
    """The report of `autopar.profile`, which every rank has once the context has ended."""

    _findings: Findings | None = None

    @property
    def findings(self) -> Findings:
        if self._findings is None:
            raise AutoparError("The profile is ready only after its `with` block has ended without an error.")
        return self._findings

    @property
    def losses(self) -> list[str]:
        """The three largest, in plain words."""
        return self.findings.losses

    def save(self, path: PathLike) -> None:
        """As `.html`, with the ranks on one time line."""
        if Path(path).suffix.lower() != ".html":
            raise OptionError(f"A profile is saved as .html, not as {Path(path).name}.")
        write_text(path, render(self.findings))

    def __str__(self) -> str:
        return text.show([*self.findings.summary, *self.findings.tables])


@contextlib.contextmanager
def _recording(timeline: Timeline) -> Iterator[None]:
    def end_step(*_: object) -> None:
        timeline.steps.append(len(timeline.changes))
        timeline.switch(Doing.SCRIPT)

    with (
        register_optimizer_step_pre_hook(lambda *_: timeline.switch(Doing.OPTIMIZER)),
        register_optimizer_step_post_hook(end_step),
    ):
        Timeline.active = timeline
        try:
            yield
        finally:
            Timeline.active = None
    timeline.switch(Doing.SCRIPT)


@contextlib.contextmanager
def profile(model: nn.Module) -> Iterator[Profile]:
    """Enter it on every rank, around some steps. Afterwards, print what it gives, or `save` that as HTML."""
    world, report = require_engine(model).world, Profile()
    if Timeline.active:
        raise AutoparError("autopar.profile is running already.")
    mark_graphs()
    if world.device.type == "cuda":
        torch.cuda.synchronize(world.device)
        torch.cuda.reset_peak_memory_stats(world.device)
    world.exchange_status("starting a profile")  # which sets the ranks' clocks to zero together
    with _recording(timeline := Timeline(world.device)):
        yield report
    own = measure(timeline, world.device, world.ranks.index(world.control.own_rank))
    everyone = world.exchange_status("ending a profile", own)
    if not any(each.num_calls for each in everyone):
        raise AutoparError("The model was not called inside autopar.profile.")
    report._findings = Findings(get_plan(model), everyone, world.ranks)
