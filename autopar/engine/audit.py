"""Compares a graph with a plain trace of the call at hand: one with no symbols, and with every block run.

That finds a generalisation that does not hold, and state that no guard sees.
"""

from __future__ import annotations

import time
import warnings

from autopar import _torch
from autopar.capture.call_log import LoggedCall, first_difference
from autopar.engine.cache import CachedGraph
from autopar.engine.capturing import Capturer
from autopar.engine.state import ModuleCall
from autopar.ir.sizes import Sizes
from autopar.runtime.comm.world import World

FIRST_INTERVAL = 512  # in exchanges of status, which all ranks count alike. Each interval is twice the one before.
_SHARE_OF_TIME = 0.004


class Auditor:
    """For one model. Every rank makes the same calls of it."""

    def __init__(self, world: World, capturer: Capturer) -> None:
        self._world = world
        self._capturer = capturer
        self._affordable_at = 0.0  # on this rank's clock
        self.seconds = 0.0

    def is_first(self, graph: CachedGraph, request: ModuleCall) -> bool:
        """Whether the graph is about to serve its first new values."""
        program = graph.program
        has_new_values = program.symbols and (request.numbers != graph.numbers or program.symbols.num_measured)
        return not graph.audits.has_passed and bool(program.num_copied_blocks or has_new_values)

    def is_due(self, graph: CachedGraph, request: ModuleCall) -> bool:
        if _torch.backward_pass() >= 0 or request.forward_mode:
            return False
        return self.is_first(graph, request) or self._world.control.count >= graph.audits.due_at

    def audit(self, graph: CachedGraph, sizes: Sizes | None, request: ModuleCall, seed: int) -> LoggedCall | None:
        """If one is due, and unless it would cost too much. Returns the first call that differs on any rank."""
        count, audits = self._world.control.count, graph.audits
        audits.due_at = count + max(FIRST_INTERVAL, count - audits.made_at)
        affordable_at = max(self._affordable_at, audits.affordable_at)
        if not self.is_first(graph, request) and not self._world.gather_objects(time.monotonic() > affordable_at)[0]:
            return None
        start = time.monotonic()
        difference = self.difference(graph, sizes, request, seed)
        self.seconds += (seconds := time.monotonic() - start)
        self._affordable_at = affordable(seconds)
        audits.has_passed |= difference is None
        return difference

    def difference(self, graph: CachedGraph, sizes: Sizes | None, request: ModuleCall, seed: int) -> LoggedCall | None:
        with _torch.outside_checkpoint(), warnings.catch_warnings(action="ignore"):
            plain = self._capturer.plain_calls(request, seed)
        served = sizes.fill(graph.program.calls) if sizes else graph.program.calls
        own = None if plain is None else first_difference(served, plain)
        return next(filter(None, self._world.gather_objects(own and own._replace(values=None))), None)


def affordable(seconds: float) -> float:
    """When the next trace may run, after one that has taken so long."""
    return time.monotonic() + seconds / _SHARE_OF_TIME
