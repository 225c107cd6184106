"""A part of the rewritten graph that runs through torch.compile, with its collectives."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.layout import Shape
from autopar.runtime.step import Step
from autopar.runtime.traced import Site, TracedNetwork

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


class Region:
    """A node of the rewritten graph. `label` names the module that its collectives work for."""

    def __init__(self, code: Code, label: str) -> None:
        self.code, self.label = code, label
        self.__name__, self.__module__ = "region", "autopar"

    def __call__(self, step: Step, *inputs: Tensor) -> Sequence[Tensor]:
        """torch.compile refuses to run under a dispatch mode, and a recomputation must do as the first run did."""
        if step.watched:
            return self.code.plain(step, *inputs)
        sites = step.network.sites
        site = sites.get(self.label) or sites.setdefault(self.label, Site(step.network, self.label))
        with _torch.no_dispatch_modes() if _torch.count_dispatch_modes() else contextlib.nullcontext():
            return self.code.compiled(site.handle, *inputs)
