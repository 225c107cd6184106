"""Captures a call on all ranks together, so that they agree on what varies, and on whether the capture has worked."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Sequence

from torch import nn

from autopar.capture.arguments.call import Call, Varying
from autopar.capture.arguments.unread import WasRead
from autopar.capture.call_log import LoggedCall
from autopar.capture.program import Program
from autopar.capture.symbols import Symbols, varying
from autopar.engine.misses import SizeHistory
from autopar.engine.state import ModelState, ModuleCall
from autopar.engine.variation import Variation
from autopar.errors import AutoparError, GraphBreak
from autopar.planner.analyze import Tracing, capture_and_analyze, plain_calls
from autopar.planner.targets import CallKind
from autopar.runtime.comm.replicas import first_ranks
from autopar.runtime.comm.statuses import shared
from autopar.search.captured import Captured
from autopar.util.frames import innermost_line


class Capturer:
    """For one model. Every rank makes the same calls of it."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._world = state.world
        self._variations: dict[tuple[nn.Module, bool], Variation] = collections.defaultdict(Variation)
        self.agree = functools.partial(first_ranks, state.world, "a value that the model's code reads")
        self.num_captures = 0
        self.taken_literally: set[nn.Module] = set()  # an audit has shown that symbols or copied blocks fail for these
        self.generates = False  # inside `generate`, whose lengths are sure to change
        self.reads_pooled_outputs = False  # the trainer's losses read one embedding for each row
        self.expects_new_shapes = False  # a trainer pads its batches, so even the first is captured with symbols

    def varying(self, module: nn.Module) -> Varying:
        """The Python values that this module's graphs take as inputs, or ignore."""
        return self._variations[module, module.training].varying

    def set_varying(self, request: ModuleCall, found: Varying) -> None:
        self._variations[request.module, request.module.training].varying = found
        request.call = request.call.under(found)

    def find_what_varies(self, request: ModuleCall, seed: int, earlier: Sequence[Program]) -> None:
        """See whether what has changed since `earlier` graphs can be left out of the graph, or become its input."""
        variation = self._variations[request.module, request.module.training]
        suspects = None if self.generates else variation.suspects(request.call, earlier)
        # A value may have changed on some ranks only. Variables are told apart by their order.
        own = suspects and (suspects.arguments, [repr(key) for _, key in suspects.variables])
        everyone = self._world.gather_objects(own)
        reported = [each for each in everyone if each]
        if not reported:
            return
        uses = {path: use for arguments, _ in reported for path, use in arguments.items()}
        is_agreed = len(reported) == len(everyone) and all(keys == reported[0][1] for _, keys in reported)

        def trial(call: Call, symbols: Symbols | None) -> Program:
            return self._on_this_rank(dataclasses.replace(request, call=call), seed, symbols).program

        variables = suspects.variables if suspects and is_agreed else ()
        found = variation.try_out(request.call, Varying(uses, variables), trial)
        outcomes = self._world.gather_objects((found.arguments, len(found.variables)))
        if all(each == outcomes[0] for each in outcomes):
            self.set_varying(request, found)

    def with_symbols(self, request: ModuleCall, seed: int, history: SizeHistory) -> Captured | None:
        """None if nothing is known to vary, or if the model's code cannot take symbols."""
        call, world = request.call, self._world
        sizes_change = len(set(history.numbers)) > 1 or self.generates or self.expects_new_shapes or history.measures
        numbers_change = bool(call.variables) or float in map(type, call.scalars)
        groups = varying(history.numbers, call.likely_to_vary(self.generates)) if sizes_change or numbers_change else {}
        history.takes_symbols &= request.module not in self.taken_literally
        while all(world.gather_objects(bool(groups or history.measures) and history.takes_symbols)):
            groups, measures = world.gather_objects((groups, bool(history.measures)))[0]
            try:
                return self.on_all_ranks(request, seed, Symbols(call.numbers, groups, measures))
            except WasRead:
                raise
            except GraphBreak:
                history.takes_symbols = measures
                history.measures = False
        return None

    def on_all_ranks(self, request: ModuleCall, seed: int, symbols: Symbols | None = None) -> Captured:
        """What fails on fake tensors on every rank may still work on real ones. If not, those give the true error."""

        def attempt() -> Captured | Exception:
            try:
                return self._on_this_rank(request, seed, symbols)
            except Exception as error:
                if isinstance(error, AutoparError) and not isinstance(error, GraphBreak):
                    raise
                return error

        result = self._world.together(attempt)
        failure = result if isinstance(result, Exception) else None
        kind = type(failure) if isinstance(failure, GraphBreak) else None
        reasons = self._world.gather_objects((kind, _reason(failure)) if failure else None)
        if all(reasons) or any(reason and reason[0] for reason in reasons):
            kind, reason = next(filter(None, reasons))
            raise shared((kind or GraphBreak)(reason)) from failure

        def unless_failed() -> Captured:
            if isinstance(result, Exception):
                raise result
            return result

        return self._world.together(unless_failed) if any(reasons) else unless_failed()

    def plain_calls(self, request: ModuleCall, seed: int) -> list[LoggedCall] | None:
        """For an audit. None if the call cannot be traced just now."""
        target, tracing = self._state.setup.target, self._tracing(request, seed, None)
        with self._state.passing_through(), contextlib.suppress(Exception):
            return plain_calls(target, request.module, request.forward, request.call, tracing)
        return None

    def _on_this_rank(self, request: ModuleCall, seed: int, symbols: Symbols | None) -> Captured:
        self.num_captures += 1
        tracing = self._tracing(request, seed, symbols)
        with self._state.passing_through():
            return capture_and_analyze(self._state.setup.target, request.module, request.forward, request.call, tracing)

    def _tracing(self, request: ModuleCall, seed: int, symbols: Symbols | None) -> Tracing:
        return Tracing(
            root=self._state.model,
            outputs=request.outputs,
            seed=seed,
            symbols=symbols,
            agree=self.agree,
            forward_mode=request.forward_mode,
            is_subgraph=request.kind is CallKind.SUBGRAPH,
            copies_blocks=request.module not in self.taken_literally,
        )


def _reason(error: Exception) -> str:
    if isinstance(error, GraphBreak):
        return str(error)
    where = innermost_line(error)
    return f"It cannot run without data: {type(error).__name__}: {str(error).partition(chr(10))[0][:100]}{where}."
