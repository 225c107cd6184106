"""Hands each run of local operators to torch.compile. Equal runs, as in repeated blocks, are compiled once.

x = all_reduce(x)                   x = all_reduce(x)
y = linear(rms_norm(x, g), w)  ->   y = region(x, g, w)
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from autopar._torch import OpOverload
from autopar.graph import named
from autopar.passes.blocks import numbered_module
from autopar.runtime import fused, vocabulary


def _rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


# Inductor fuses these better when they are spelt out.
_SPELT_OUT: dict[Any, Any] = {
    fused.rms_norm: _rms_norm,
    fused.rotate: _rotate,
    vocabulary.embedding: vocabulary.embedding,
}


def _is_local(node: Node) -> bool:
    origin = node.meta.get("origin")
    plain = isinstance(node.target, OpOverload) or node.target in _SPELT_OUT
    return origin is not None and plain and "by_data" not in origin.meta and bool(origin.meta["type"])


def _runs(graph: Graph) -> list[list[Node]]:
    """Reading a result or changing a parameter ends no run, unless it uses the run's values."""
    runs: list[list[Node]] = [[]]
    members: set[Node] = set()
    for node in graph.nodes:
        reads_run = any(x in members for x in node.all_input_nodes)
        if _is_local(node) or (reads_run and node.target is operator.getitem):
            if members and _block(node) not in (None, _block(runs[-1][0])):
                runs.append([])
                members = set()
            runs[-1].append(node)
            members.add(node)
        elif reads_run or (members and "origin" in node.meta):
            runs.append([])
            members = set()
    return [run for run in runs if len(run) > 2]


def _block(node: Node) -> str | None:
    return None if node.target is operator.getitem else numbered_module(node.meta["module"]) or ""


def _compiled(module: GraphModule) -> Callable[..., Any]:
    """Each gets code of its own, since Dynamo limits how often one piece of code is compiled."""
    forward: Any = module.forward
    function = types.FunctionType(forward.__code__.replace(), forward.__globals__)
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    return named(lambda *inputs: compiled(None, *inputs), "region")


def _is_view(node: Node) -> bool:
    return bool((node.all_input_nodes[0] if node.target is operator.getitem else node).meta.get("view"))


def compile_regions(graph: Graph) -> None:
    known: dict[Any, Callable[..., Any]] = {}
    for run in _runs(graph):
        inside, part = set(run), Graph()
        inputs = [*dict.fromkeys(x for node in run for x in node.all_input_nodes if x not in inside)]
        # Views that leave are taken outside: torch's cache on disk garbles a region whose results share memory.
        views: list[Node] = []
        for node in reversed(run):
            if _is_view(node) and any(user not in inside or user in views for user in node.users):
                views.append(node)
        outputs = [x for x in run if x not in views and any(user not in inside or user in views for user in x.users)]
        if not outputs:
            continue
        twins = {x: part.placeholder(f"x{number}") for number, x in enumerate(inputs)}
        for number, node in enumerate(run):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), twins.__getitem__)
            target = _SPELT_OUT.get(node.target, node.target)
            twins[node] = part.create_node("call_function", target, args, kwargs, f"v{number}")
        part.output([twins[node] for node in outputs])
        module = GraphModule(torch.nn.Module(), part)
        key = module.code, tuple(node.meta["origin"].meta["type"] for node in run if "origin" in node.meta)
        with graph.inserting_after(run[-1]):
            call = graph.call_function(known.get(key) or known.setdefault(key, _compiled(module)), tuple(inputs))
        for node in views:
            call.append(node)
        for number, node in enumerate(outputs):
            with graph.inserting_after(call):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)))
        for node in reversed(run):
            if node not in views:
                graph.erase_node(node)
