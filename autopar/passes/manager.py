"""The passes, in the order that they run. With AUTOPAR_CHECK_PASSES=1 the graph is checked between them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from autopar.ir.nodes import Outcome
from autopar.passes.checks import is_functional, is_unscheduled, is_well_sharded
from autopar.passes.optimize.fused_operators import fuse_head_loss, tie_embeddings
from autopar.passes.optimize.head_scores import fuse_head_scores
from autopar.passes.optimize.lazy_outputs import defer_outputs
from autopar.passes.optimize.replicas import agree_replicas
from autopar.passes.optimize.scales import scale_inputs
from autopar.passes.optimize.scheduler import schedule
from autopar.passes.simplify.attention import simplify_attention
from autopar.passes.simplify.chunks import join_chunks
from autopar.passes.simplify.experts import route_experts
from autopar.passes.simplify.fuse import fuse
from autopar.passes.simplify.normalize import merge_repeats, narrow_parameters, normalize
from autopar.passes.simplify.unflatten import unflatten

Check = Callable[[Any], None]  # asserts a property of a graph


class Pass(NamedTuple):
    """`run` changes a graph in place. It returns the outcomes that the plan lists, if it is an optimization."""

    run: Callable[[Any, Any], Iterable[Outcome] | None]
    needs: tuple[Check, ...]
    keeps: tuple[Check, ...]


_LOGICAL, _SHARDED = (is_functional,), (is_well_sharded, is_unscheduled)
# On the logical graph, before the search. They take the capture's Setting.
SIMPLIFY = [
    Pass(run, _LOGICAL, _LOGICAL)
    for run in (
        normalize,
        join_chunks,
        simplify_attention,
        fuse,
        merge_repeats,
        route_experts,
        unflatten,
        narrow_parameters,
    )
]
# On the sharded graph. They take the Target.
OPTIMIZE = [
    Pass(agree_replicas, _SHARDED, _SHARDED),
    Pass(defer_outputs, _SHARDED, _SHARDED),
    Pass(fuse_head_loss, _SHARDED, _SHARDED),
    Pass(fuse_head_scores, _SHARDED, _SHARDED),
    Pass(tie_embeddings, _SHARDED, _SHARDED),
    Pass(scale_inputs, _SHARDED, _SHARDED),
    Pass(schedule, _SHARDED, (is_well_sharded,)),
]


def run_passes(passes: Sequence[Pass], graph: object, context: object) -> list[Outcome]:
    outcomes: list[Outcome] = []
    checking = os.environ.get("AUTOPAR_CHECK_PASSES") == "1"
    known: tuple[Check, ...] = ()
    for each in passes:
        for check in each.needs if checking else ():
            if check not in known:
                check(graph)
        outcomes += each.run(graph, context) or ()
        for check in (known := each.keeps) if checking else ():
            check(graph)
    return outcomes
