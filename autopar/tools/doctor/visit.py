"""Runs the checks in order on every rank, and keeps going for as long as the ranks can still talk."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from autopar import _torch
from autopar.cost.calibration import calibrate
from autopar.errors import RankError
from autopar.runtime.comm.startup import make_mesh, start_process_group
from autopar.runtime.comm.statuses import portable
from autopar.runtime.comm.world import World
from autopar.tools.doctor import cluster, strategies
from autopar.tools.doctor.report import Finding, Report

_SECONDS_FOR_CHECKS = 100  # no strategy is begun later than this
_SECONDS_TO_ANSWER = 0.5


class _Stop(Exception):
    """No further check could tell anything."""


def _roll_call() -> list[int]:
    """The ranks that have not run into the same failure, as far as the store can still tell."""
    if not dist.is_initialized():
        return []
    with contextlib.suppress(RuntimeError):
        (store := _torch.default_store()).set(f"doctor/{dist.get_rank()}", "")
        time.sleep(_SECONDS_TO_ANSWER)
        return [rank for rank in range(dist.get_world_size()) if not store.check([f"doctor/{rank}"])]
    return []


class _Visit:
    def __init__(self, report: Report, timeout: float) -> None:
        self._report, self._timeout, self._start = report, timeout, time.monotonic()
        self._rank = int(os.environ.get("RANK", 0))
        self._world: World | None = None  # until the ranks have met

    @property
    def world(self) -> World:
        if self._world is None:
            raise RankError("The ranks have not met.")
        return self._world

    def _join(self) -> list[Finding]:
        start_process_group(device := "cuda" if torch.cuda.is_available() else "cpu", self._timeout)
        self._world = World(make_mesh((dist.get_world_size(),), device), self._timeout)
        return cluster.check_ranks(self.world)

    def _measure(self) -> list[Finding]:
        self._hardware = calibrate(self.world, brief=True)
        return [Finding("ok", "measured, for the predictions", figures=self._hardware.fields())]

    def _strategy(self, name: str) -> list[Finding]:
        if self.world.on_first(lambda: time.monotonic() - self._start > _SECONDS_FOR_CHECKS):
            return [Finding("skipped", f"The checks before it have taken over {_SECONDS_FOR_CHECKS} s.")]
        return strategies.check_strategy(self.world, name, self._hardware, self._timeout)

    def _check(self, name: str, check: Callable[[], list[Finding]], is_needed: bool = True) -> None:
        """The later checks cannot run without one that `is_needed`."""
        self._report.begin(name)
        if self._world:
            self._world.control.activity = f"the doctor's check of {name}"
        found, failure = [], None
        try:
            found = check()
        except Exception as error:
            is_own = not isinstance(error, RankError) and not str(error).startswith("On rank")
            failure = Finding("FAILED", portable(error).text, self._rank if is_own else None)
        try:
            failures = [*filter(None, self.world.gather_objects(failure))]
        except RankError as error:  # a rank has gone, or they have never met
            self._report.is_written = True  # it may be the first
            absent = [Finding("FAILED", "It has died or stands still. See its log.", rank) for rank in _roll_call()]
            self._report.end(name, [*absent, failure or Finding("FAILED", str(error))])
            raise _Stop from error
        found = [each for each in failures if each.rank is not None] or failures[:1] or found
        self._report.end(name, found)
        if is_needed and any(each.verdict == "FAILED" for each in found):
            raise _Stop

    def run(self, folder: Path) -> None:
        self._check("ranks", self._join)
        self._check("devices", lambda: cluster.check_devices(self.world))
        self._check("links", lambda: cluster.check_links(self.world))
        self._check("shared folder", lambda: cluster.check_folder(self.world, folder, self._timeout), is_needed=False)
        self._check("hardware", self._measure)
        for name in strategies.NAMES:
            self._check(name, functools.partial(self._strategy, name), is_needed=False)


def examine(path: Path, folder: Path, timeout: float) -> bool:
    """Call it on every rank. Returns whether no check has failed."""
    report = Report(path, is_written=os.environ.get("RANK", "0") == "0")
    with contextlib.suppress(_Stop):
        (visit := _Visit(report, timeout)).run(folder)
    if report.is_written:
        print(f"{'All is well' if report.is_healthy else 'A check has FAILED'}. The report is in {path}", flush=True)
    with contextlib.suppress(RankError):  # torchrun would end the first rank once another has exited
        visit.world.exchange_status("ending the checks")
    return report.is_healthy
