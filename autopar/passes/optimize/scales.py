"""Multiplies a linear layer's narrow input by a constant, in place of its wide result. LoRA has one in each adapter.

y = linear(h, w)
z = mul(y, 2)      ->   z = scaled_linear(h, w, 2)
"""

from __future__ import annotations

import torch

from autopar.ir import nodes as ir
from autopar.ir.sharded_graph import ShardedGraph
from autopar.runtime.kernels.fused import scaled_linear
from autopar.search.target import Target

aten = torch.ops.aten
_LEAST_WIDENING = 4


def _widens(node: ir.Node | None) -> bool:
    """Whether it is a linear layer with no bias, which the plain kernel runs, and much wider than its input."""
    if not isinstance(node, ir.Op) or node.signature.target is not aten.linear.default or len(node.inputs) != 2:
        return False
    outputs, inputs = node.inputs[1].planned[0].shape[0], node.inputs[0].planned[0].shape[-1]
    in_range = node.outputs[0].type.dtype != torch.float16  # a scaled input could overflow where the result does not
    return (
        not node.sharding.method and in_range and node.inputs[1].type.ndim == 2 and outputs >= _LEAST_WIDENING * inputs
    )


def scale_inputs(graph: ShardedGraph, target: Target) -> list[ir.Outcome]:
    makers, users, gone = ir.producers(graph.nodes), ir.users(graph.nodes), set()
    for node in () if target.compile else graph.nodes:
        if not isinstance(node, ir.Op) or node.signature.target is not aten.mul.Tensor or len(node.inputs) != 1:
            continue
        (y,), factor = node.inputs, node.signature.args[1]
        linear = makers.get(y)
        alone = users[y] == [node] and y not in graph.outputs and y.layout == node.outputs[0].layout
        if (
            isinstance(linear, ir.Op)
            and _widens(linear)
            and alone
            and type(factor) in (int, float)
            and linear.remat_info == node.remat_info
        ):
            linear.signature = linear.signature._replace(
                target=scaled_linear, args=(*linear.signature.args[:2], factor)
            )
            linear.outputs = node.outputs
            gone.add(node)
    graph.nodes = [node for node in graph.nodes if node not in gone]
    unapplied = "the compiler fuses such factors itself" if target.compile else "no constant scales a widening layer"
    return [
        ir.Outcome(
            "scale a narrow input, not a wide result", bool(gone), ir.counted(len(gone), "layer") if gone else unapplied
        )
    ]
