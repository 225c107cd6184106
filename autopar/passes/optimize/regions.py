"""Gathers each block, with its collectives, into a region for torch.compile.

y = linear(rms_norm(x, g), w)
z = add(x, reshard y)           ->   z = compiled x, g, w

All ranks cut alike, since a compiled backward runs all of its collectives or none.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from autopar import _torch
from autopar._torch import OpOverload
from autopar.ir import nodes as ir
from autopar.ir.repeats import numbered_module
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import as_planned, formulas_in
from autopar.passes.optimize.schedule import Schedule
from autopar.rules.banded import BANDED
from autopar.rules.custom import USER_RULES
from autopar.rules.needed_rows import NEEDED_ROWS
from autopar.rules.ring import RING
from autopar.runtime.kernels import fused, vocabulary
from autopar.runtime.kernels.float8 import float8_linear
from autopar.search.target import Target

aten = torch.ops.aten
# A lookup gains nothing, and a recurrent layer would be unrolled.
_KEPT_OUT: tuple[object, ...] = (
    aten.embedding.default,
    aten.lstm.input,
    aten.gru.input,
    aten.rnn_tanh.input,
    aten.rnn_relu.input,
)
_KEPT_OUT += (aten.masked_scatter.default,)  # its share reads a count from the device
_OURS = (fused.rotate, vocabulary.cross_entropy, vocabulary.label_weights, vocabulary.pick, float8_linear)
_LEAST_OPERATORS = 3
# torch fails to compile the backward of these interpolations for symbolic sizes.
_FIXED_SIZES_ONLY = ("upsample_linear", "upsample_trilinear", "bicubic2d_aa")


def _is_compilable(node: ir.Op) -> bool:
    """A float that changes with the sizes would be compiled in, at every new length."""
    target, args, kwargs, *_ = node.signature
    known = (isinstance(target, OpOverload) and target not in USER_RULES) or target in _OURS
    known = known and not any(word in str(target) for word in _FIXED_SIZES_ONLY)
    integers = all(type(number) is int for number in as_planned(formulas_in((args, kwargs))))
    reads_data = (
        node.is_opaque
        or node.sharding.method in (NEEDED_ROWS.name, RING.name, BANDED.name)
        or target is _torch.varlen_operator()
    )
    plain = bool(node.outputs) and not reads_data and node.random is None
    return known and plain and integers and target not in _KEPT_OUT


def _runs(nodes: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """A parameter's reshard ends no run. It moves ahead of the run, as does any other that does not read it."""
    makers, users = ir.producers(nodes), ir.users(nodes)

    def place(node: ir.Node | None) -> Any:
        """What the nodes of one region have in common, or None for a node that stays outside.

        A region is recomputed whole or not at all. Its backward runs whole too, so an unused head gets its own.
        """
        if isinstance(node, ir.Op) and _is_compilable(node):
            return numbered_module(node.module), node.block, node.reruns, node.branch
        if not isinstance(node, ir.Reshard) or node.handling.of_parameters or node.handling.regathered:
            return None
        if ir.only_slices(node) and node.inputs[0] not in makers:  # the input may still be on the host
            return None
        if not (readers := users[node.outputs[0]]):
            source = makers.get(node.inputs[0])
            return place(source) if isinstance(source, ir.Op) else None
        found = place(readers[0])
        return None if found and node.reruns and not found[2] else found

    run: list[ir.Node] = []
    made: set[ir.Value] = set()
    current = None
    for node in nodes:
        here, moves_ahead = place(node), isinstance(node, ir.Reshard | ir.WeightGradients)
        if here != current and (here or not moves_ahead or not made.isdisjoint(node.inputs)):
            yield run
            run, made, current = [], set(), here
        if here:
            run.append(node)
            made.update(node.outputs)
    yield run


def cut_regions(order: Schedule, graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    if not target.compile:
        return [ir.Outcome("compile", False, "compile=True was not passed")]
    users, count = ir.users(order), 0
    for run in [*_runs(order.nodes)]:
        operators, inside = [node for node in run if isinstance(node, ir.Op)], set(run)
        # Views that leave are taken outside, since torch mishandles results that share memory.
        views: list[ir.Node] = []
        outputs: list[ir.Value] = []
        for node in reversed(run):
            leaving = [x for x in node.outputs if x in graph.outputs or any(u not in inside for u in users[x])]
            if leaving and isinstance(node, ir.Op) and node.is_view:
                views.append(node)
                inside.remove(node)
            else:
                outputs[:0] = leaving
        if len(operators) < _LEAST_OPERATORS or not outputs:
            continue
        body, last = ir.needed_for(outputs, run), max(reversed(operators), key=lambda x: any(x.signature.flows))
        inputs = ir.free_values(body)
        sources = [[*map(inputs.index, ir.free_values(ir.needed_for([x], body)))] for x in outputs]
        label = numbered_module(last.module) or last.module
        order.merge(
            reversed(run), region := ir.Compiled(inputs, outputs, label, body=body, sources=sources, **last.remat_info)
        )
        for node in views:
            order.put_after(region, node)
        count += 1
    detail = ir.counted(count, "region") if count else f"no {_LEAST_OPERATORS} operators in a row can be compiled"
    return [ir.Outcome("compile", bool(count), detail)]
