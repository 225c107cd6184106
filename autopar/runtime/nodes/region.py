"""A part of the rewritten graph that runs through torch.compile, with its collectives."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from autopar import _torch
from autopar.ir.layout import Shape
from autopar.runtime.nodes.traced import Site, TracedNetwork
from autopar.runtime.step import Step

# This reordering would move the work that hides a collective out from between its start and its finish.
_OPTIONS: dict[str, Any] = {"reorder_for_peak_memory": False}


class Code(NamedTuple):
    plain: Callable[..., Sequence[Tensor]]  # takes a step first
    compiled: Callable[..., Sequence[Tensor]]  # takes a site's handle in its place


def make_code(graph: Callable[..., Sequence[Tensor]], mesh: Shape, coordinate: Shape, device: torch.device) -> Code:
    @torch.compiler.allow_in_graph
    def body(handle: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return graph(Step(TracedNetwork(mesh, coordinate, device, handle)), *inputs)

    def region(*inputs: Tensor) -> Sequence[Tensor]:
        return body(*inputs)

    # Each gets code of its own, since Dynamo limits how often one piece of code is compiled.
    own = types.FunctionType(region.__code__.replace(), region.__globals__, closure=region.__closure__)
    return Code(graph, torch.compile(own, fullgraph=True, dynamic=False, options=_OPTIONS))


def _drop_unreached(inputs: Sequence[Tensor], outputs: Sequence[Tensor], sources: Sequence[Collection[int]]) -> None:
    """A compiled backward gives zeros to an input whose outputs get no gradient, and weight decay would act on them."""
    if (node := _torch.compiled_backward(outputs, inputs)) is None:
        return
    slots = [x.output_nr if x.grad_fn is node else None for x in outputs]
    edges = [get_gradient_edge(x)[:2] if x.requires_grad else None for x in inputs]
    following = node.next_functions

    def hook(grads: Sequence[Tensor | None], arrived: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        live = (each for each, at in zip(sources, slots, strict=True) if at is None or arrived[at] is not None)
        unreached = set(edges) - {edges[number] for each in live for number in each}
        return tuple(None if edge in unreached else grad for edge, grad in zip(following, grads, strict=True))

    node.register_hook(hook)


class Region:
    """A node of the rewritten graph. `label` names the module that its collectives work for.

    `sources` holds, for each output, the positions of the inputs that it is computed from.
    """

    def __init__(self, code: Code, label: str, sources: Sequence[Collection[int]]) -> None:
        self.code, self.label, self.sources = code, label, sources
        self.__name__, self.__module__ = "region", "autopar"

    def __call__(self, step: Step, *inputs: Tensor) -> Sequence[Tensor]:
        """torch.compile refuses to run under a dispatch mode, and a recomputation must do as the first run did."""
        if step.watched:
            return self.code.plain(step, *inputs)
        sites = step.network.sites
        site = sites.get(self.label) or sites.setdefault(self.label, Site(step.network, self.label))
        with _torch.no_dispatch_modes() if _torch.count_dispatch_modes() else contextlib.nullcontext():
            outputs = self.code.compiled(site.handle, *inputs)
            _drop_unreached(inputs, outputs, self.sources)
        return outputs
