"""A part of the rewritten graph that runs through torch.compile, with its collectives."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.layout import Shape
from autopar.runtime.step import Step
from autopar.runtime.traced import Site, TracedNetwork

Compiled = Callable[..., Sequence[Tensor]]
# This reordering would move the work that hides a collective out from between its start and its finish.
_OPTIONS: dict[str, Any] = {"reorder_for_peak_memory": False}


def compiled(graph: Compiled, mesh: Shape, coordinate: Shape, device: torch.device) -> Compiled:
    """`graph` takes a step first. The result takes a site's handle in its place."""

    @torch.compiler.allow_in_graph
    def body(handle: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        if type(handle) is Tensor:  # torch.compile has stepped aside, as it does under a dispatch mode
            return graph(Step(Site.of(handle).network), *inputs)
        return graph(Step(TracedNetwork(mesh, coordinate, device, handle)), *inputs)

    def region(*inputs: Tensor) -> Sequence[Tensor]:
        return body(*inputs)

    # Each gets code of its own, since Dynamo limits how often one piece of code is compiled.
    own = types.FunctionType(region.__code__.replace(), region.__globals__, closure=region.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False, options=_OPTIONS)


class Region:
    """A node of the rewritten graph. `label` names the module that its collectives work for."""

    def __init__(self, code: Compiled, label: str) -> None:
        self.code, self.label = code, label
        self.__name__, self.__module__ = "region", "autopar"

    def __call__(self, step: Step, *inputs: Tensor) -> Sequence[Tensor]:
        sites = step.network.sites
        site = sites.get(self.label) or sites.setdefault(self.label, Site(step.network, self.label))
        return self.code(site.handle, *inputs)
