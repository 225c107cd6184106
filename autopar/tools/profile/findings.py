"""Sets all ranks' measurements beside the plan, and works out where the time is lost.

In a step, the rank that waits least is the one that the others wait for. So its wait is the exposed communication, and
what they wait beyond that is lost to it.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np

from autopar.cost.time import TimeModel
from autopar.ir.nodes import counted
from autopar.plans.plan import Plan
from autopar.plans.report.tables import ReportTable, sizes, without_indices
from autopar.runtime.timeline import Doing
from autopar.tools.profile.measurements import CollectiveKey, Measurements, Traffic
from autopar.util.units import format_bytes, format_seconds

_COMPUTE = (Doing.FORWARD, Doing.BACKWARD)
_SLOW_LINK = 3  # times the predicted time


class Findings:
    """Seconds are for one step."""

    def __init__(self, plan: Plan, everyone: Sequence[Measurements], ranks: Sequence[int]) -> None:
        self.plan, self.everyone, self.ranks = plan, everyone, ranks
        self._num_steps = max(each.num_steps for each in everyone)
        # For each rank and kind of work.
        self._seconds = {doing: np.array([x.seconds[doing] for x in everyone]) / self._num_steps for doing in Doing}
        self.step_seconds = float(sum(self._seconds.values(), np.zeros(1)).max())
        is_in_step = len({len(each.waits) for each in everyone}) == 1
        waits = np.array([each.waits if is_in_step else [sum(each.waits)] for each in everyone]) / self._num_steps
        self.exposed_seconds = float(waits.min(0).sum())
        self.straggling_seconds = float((np.sort(waits, 0)[len(waits) // 2] - waits.min(0)).sum())
        self._slowest = int(waits.sum(1).argmin())

    @property
    def summary(self) -> list[str]:
        plan, tokens = self.plan, sum(each.num_tokens for each in self.everyone)
        computed, peak = sum(each.num_computed for each in self.everyone), max(x.peak_bytes for x in self.everyone)
        of_what = "of the process, over its whole life," if plan.hardware.device == "cpu" else "of the fullest device"
        setting = f"{plan.model} on a mesh of {sizes(plan.mesh)}, strategy {plan.strategy!r}"
        measured, predicted = format_seconds(self.step_seconds), format_seconds(plan.step_seconds)
        return [
            f"Profile of {counted(self._num_steps, 'step')} of {setting}",
            f"A step takes {measured}, and was predicted to take {predicted}.",
            f"The peak {of_what} is {format_bytes(peak)}; predicted for tensors: {format_bytes(plan.peak_bytes)}.",
            f"{1 - computed / tokens if tokens else 0:.0%} of the tokens were skipped, as dead or repeated.",
            "The largest losses:",
            *(f"{number}. {loss}" for number, loss in enumerate(self.losses, 1)),
        ]

    @functools.cached_property
    def losses(self) -> list[str]:
        least = {doing: float(seconds.min()) for doing, seconds in self._seconds.items()}
        found = [
            (self.straggling_seconds, self._straggler()),
            (self.exposed_seconds, self._communication()),
            (
                least[Doing.DATA],
                "Waiting for data: every rank spends this in its loader or script before it calls the model.",
            ),
            (least[Doing.HOST], "The host: autopar checks the call, finds its live tokens and starts collectives."),
            (least[Doing.PLANNING], "Capturing and planning: a call needed a new graph. Profile later steps."),
            (least[Doing.SCRIPT], "The rest of the script: its loss, clipping and logging."),
        ]
        largest = sorted((each for each in found if each[0] > 0), key=lambda each: -each[0])[:3]
        return [
            f"{format_seconds(seconds)} a step ({seconds / self.step_seconds:.0%}). {why}" for seconds, why in largest
        ]

    def _straggler(self) -> str:
        """Names what the slowest rank spends longest on beyond the others."""
        others = [at for at in range(len(self.everyone)) if at != self._slowest] or [0]
        beyond = {doing: x[self._slowest] - np.median(x[others]) for doing, x in self._seconds.items()}
        causes = {
            "compute": sum(beyond[doing] for doing in (*_COMPUTE, Doing.OPTIMIZER, Doing.HOST)),
            "waiting for data": beyond[Doing.DATA],
            Doing.PLANNING.value: beyond[Doing.PLANNING],
            Doing.SCRIPT.value: beyond[Doing.SCRIPT],
        }
        cause, extra = max(causes.items(), key=lambda each: each[1])
        if extra < self.straggling_seconds / 2:
            return "Uneven steps: the ranks take turns in being the slowest, as when their batches differ in length."
        return (
            f"The slowest rank: the others wait for rank {self.ranks[self._slowest]}, which spends longer on {cause}."
        )

    def _communication(self) -> str:
        waited: dict[tuple[str, tuple[int, ...]], list[CollectiveKey]] = collections.defaultdict(list)
        for exchange in self._traffic:
            waited[exchange.kind, exchange.axes].append(exchange)
        if not waited:
            return "Exposed communication: the ranks exchange their status."
        (kind, axes), alike = max(waited.items(), key=lambda each: sum(self._traffic[x].waited for x in each[1]))
        measured, predicted = sum(self._traffic[x].waited for x in alike), sum(map(self._predicted_seconds, alike))
        where = f"mostly {kind} on axis {', '.join(map(str, axes))}"
        if self.plan.stages:
            return f"Exposed communication and the pipeline's bubbles: {where}."
        if measured > _SLOW_LINK * predicted:
            return f"A slow link: communication, {where}, takes {measured / predicted:.0f} times as long as predicted."
        return f"Exposed communication: {where}."

    @functools.cached_property
    def _traffic(self) -> dict[CollectiveKey, Traffic]:
        """Each as the rank has it that has waited least for it."""
        exchanges = dict.fromkeys(exchange for each in self.everyone for exchange in each.traffic)
        return {
            x: min((each.traffic[x] for each in self.everyone if x in each.traffic), key=lambda y: y.waited)
            for x in exchanges
        }

    def _predicted_seconds(self, exchange: CollectiveKey) -> float:
        traffic, time_model = self._traffic[exchange], TimeModel(self.plan.hardware, exchange.mesh)
        return traffic.count * time_model.collective(exchange.axes, traffic.sent_bytes / traffic.count, exchange.kind)

    @property
    def tables(self) -> list[ReportTable]:
        return [self._by_work(), self._by_module(), self._by_collective()]

    @functools.cached_property
    def _predicted_compute(self) -> dict[tuple[str, Doing], float]:
        """The plan has the first stage's, for one microbatch."""
        plan, found = self.plan, collections.defaultdict[tuple[str, Doing], float](float)
        for span in plan.usage.timeline:
            if span.kind in ("forward", "backward"):
                found[without_indices(span.label), Doing(span.kind)] += span.seconds * (
                    plan.stages.microbatches if plan.stages else plan.accumulation
                )
        return dict(found)

    def _by_work(self) -> ReportTable:
        def row(doing: Doing) -> tuple[str, ...]:
            seconds, predicted = (
                self._seconds[doing],
                sum(x for key, x in self._predicted_compute.items() if key[1] is doing),
            )
            shown = (format_seconds(x) for x in (float(np.median(seconds)), seconds.max()))
            return (
                doing.value,
                format_seconds(predicted) if predicted else "",
                *shown,
                str(self.ranks[seconds.argmax()]),
            )

        rows = [*map(row, Doing)]
        waits = {"exposed communication": self.exposed_seconds, "the slowest rank": self.straggling_seconds}
        at = [*Doing].index(Doing.WAITING) + 1
        rows[at:at] = [(f"of that, {what}", "", format_seconds(seconds), "", "") for what, seconds in waits.items()]
        return ReportTable("A step", ["", "predicted", "median rank", "most", "on rank"], rows)

    def _by_module(self) -> ReportTable:
        """A module's time is that of the rank that spends most on it."""
        labels = {label for each in self.everyone for label, _ in each.by_module}
        measured = {
            label: [
                max(x.by_module.get((label, doing), 0) for x in self.everyone) / self._num_steps for doing in _COMPUTE
            ]
            for label in labels
        }

        def cells(label: str) -> list[str]:
            predicted = (self._predicted_compute.get((label, doing), math.nan) for doing in _COMPUTE)
            pairs = zip(measured[label], predicted, strict=True)
            return ["" if math.isnan(x) else format_seconds(x) for pair in pairs for x in pair]

        rows = [(label or "the model", *cells(label)) for label in sorted(labels, key=lambda x: -sum(measured[x]))]
        return ReportTable("Compute by module", ["module", "forward", "predicted", "backward", "predicted"], rows)

    def _by_collective(self) -> ReportTable:
        rows, steps = [], self._num_steps
        for exchange, traffic in sorted(self._traffic.items(), key=lambda each: -each[1].waited):
            times = traffic.waited, traffic.in_flight, self._predicted_seconds(exchange)
            amounts = f"{traffic.count / steps:g}", format_bytes(traffic.sent_bytes / steps)
            name = exchange.label or "the model", exchange.kind, ", ".join(map(str, exchange.axes))
            rows.append((*name, *amounts, *(format_seconds(x / steps) for x in times)))
        columns = ["module", "kind", "axes", "count", "sent", "exposed", "until waited for", "predicted, unhidden"]
        return ReportTable("Collectives", columns, rows)
