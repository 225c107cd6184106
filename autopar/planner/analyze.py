"""From a call of the model to a simplified graph, with all that the search needs to know of it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.builder import Setting
from autopar.capture.call_log import LoggedCall
from autopar.capture.operators.counts import CountsAreRead
from autopar.capture.program import Program, capture
from autopar.capture.symbols import Symbols
from autopar.cost.saved import SavedTensors, mark_backwards_that_need_data
from autopar.ir.nodes import Outcome
from autopar.ir.rounding import is_users
from autopar.passes.manager import SIMPLIFY, run_passes
from autopar.planner.derived_rules import derive_rules
from autopar.planner.packing import Unpackable, packer_for
from autopar.rules import keeps_whole
from autopar.runtime.comm.startup import asks_for_native
from autopar.search.captured import Captured
from autopar.search.exits import choose_exits
from autopar.search.propagate import Analysis
from autopar.search.target import Target
from autopar.state.lazy import value_of
from autopar.util.garbage import collecting_rarely


class Tracing(NamedTuple):
    """How one call is captured."""

    root: Module  # parameters are named by their paths in it
    outputs: str  # as in a ModuleCall
    seed: int = 0
    symbols: Symbols | None = None
    agree: Callable[[Tensor], Tensor] | None = None  # gives the first rank's value of a tensor that Python reads
    reads_parameters: bool = False  # for `make_plan`
    forward_mode: bool = False
    is_subgraph: bool = False  # the Python code around it may hand it gradients that differ between replicas
    may_pack: bool = True
    copies_blocks: bool = True


@collecting_rarely()
def capture_and_analyze(
    target: Target, module: Module, forward: Callable[..., object], call: Call, tracing: Tracing
) -> Captured:
    program, outcomes = _simplified(target, module, forward, call, tracing)
    mark_backwards_that_need_data(program.graph, target.device)
    derive_rules(program, target.device)
    analysis = Analysis(program.graph)
    num_rows = call.rows.total if call.rows else None
    has_users_operator = any(is_users(node.target) for node in program.graph.nodes)
    is_on_gpus = target.hardware.device != "cpu" or asks_for_native()
    dense = Captured(
        program=program,
        analysis=analysis,
        exits=choose_exits(analysis, program.num_results, program.loss, tracing.outputs, num_rows),
        saved_tensors=SavedTensors(target.device),
        needs_this_mesh=bool(call.rows) or any("layout" in node.meta for node in program.graph.nodes),
        outcomes=outcomes,
        rounds_differently=is_on_gpus or tracing.is_subgraph or has_users_operator,
    )
    return with_packer(target, dense, call, tracing.outputs) if tracing.may_pack else dense


def plain_calls(
    target: Target, module: Module, forward: Callable[..., object], call: Call, tracing: Tracing
) -> list[LoggedCall]:
    """What the model's code calls when every block of it runs."""
    setting = _setting(target, tracing)._replace(copies_blocks=False)
    with collecting_rarely(), _torch.no_dispatch_modes():
        return capture(module, forward, call, setting).calls


def _setting(target: Target, tracing: Tracing) -> Setting:
    return Setting(
        root=tracing.root,
        device=target.device,
        keep=keeps_whole,
        seed=tracing.seed,
        symbols=tracing.symbols,
        reads_parameters=tracing.reads_parameters,
        agree=tracing.agree,
        value_of=value_of,
        forward_mode=tracing.forward_mode,
        copies_blocks=tracing.copies_blocks,
    )


def _simplified(
    target: Target, module: Module, forward: Callable[..., object], call: Call, tracing: Tracing
) -> tuple[Program, list[Outcome]]:
    setting = _setting(target, tracing)
    with warnings.catch_warnings(), _torch.no_dispatch_modes():
        warnings.filterwarnings("ignore", "Raw Sym")  # they are gone again before any code is generated
        try:
            program = capture(module, forward, call, setting)
            outcomes = run_passes(SIMPLIFY, program.graph, setting)
        except CountsAreRead:
            if not setting.reads_parameters:
                raise
            program = capture(module, forward, call, setting._replace(follows_counts=False))
            outcomes = run_passes(SIMPLIFY, program.graph, setting)
    if program.symbols:
        program.symbols.lower(program.graph)
        program.symbols.close()
    return program, outcomes


def with_packer(target: Target, dense: Captured, call: Call, outputs: str) -> Captured:
    try:
        packer = packer_for(target, dense, call.tensors, outputs)
    except Unpackable as error:
        return dataclasses.replace(dense, outcomes=[*dense.outcomes, *error.outcomes])
    return dataclasses.replace(dense, packer=packer)
