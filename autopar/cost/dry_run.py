"""Runs a rewritten graph forward and backward on fake tensors, to count its traffic and its memory.

The real runtime does the work, so the counts cannot drift from what a step does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from autopar import _torch
from autopar.graph import has_one_result, type_of
from autopar.layout import Shape
from autopar.runtime.collectives import Group, Network
from autopar.runtime.ops import nothing
from autopar.runtime.step import Step


@dataclass(frozen=True)
class Collective:
    module: str
    phase: str
    kind: str
    axes: tuple[int, ...]
    sent_bytes: int


@dataclass(frozen=True)
class Usage:
    collectives: tuple[Collective, ...]
    memory: dict[str, int]  # what is alive at the peak

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


class _Recorder(Network):
    phase = "forward"

    def __init__(self, mesh: Shape, direct: bool) -> None:
        super().__init__(mesh, (0,) * len(mesh), direct)
        self.collectives: list[Collective] = []

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[Any]]) -> list[Any]:
        self.collectives.append(Collective(group.label, self.phase, kind, group.axes, round(num_bytes)))
        return []


class _Ledger(_torch.TorchDispatchMode):
    """Follows each storage from the operator that makes it to its end."""

    def __init__(self) -> None:
        super().__init__()
        self.purpose = "activations"
        self.live: dict[int, tuple[str, int]] = {}
        self.totals: dict[str, int] = {}
        self.peak: dict[str, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and (key := _torch.storage_id(tensor)) not in self.live:
                self.live[key] = self.purpose, tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._free, key)
                self.add(*self.live[key])
        return result

    def add(self, purpose: str, num_bytes: int) -> None:
        self.totals[purpose] = self.totals.get(purpose, 0) + num_bytes
        if sum(self.totals.values()) > sum(self.peak.values()):
            self.peak = dict(self.totals)

    def _free(self, key: int) -> None:
        purpose, num_bytes = self.live.pop(key)
        self.totals[purpose] -= num_bytes

    def relabel(self, tensor: torch.Tensor, purpose: str) -> None:
        key = _torch.storage_id(tensor)
        old, num_bytes = self.live[key]
        self.totals[old] -= num_bytes
        self.live[key] = purpose, num_bytes
        self.add(purpose, num_bytes)


class _Runner(Interpreter):
    """The user's own functions and hooks are not run, nor operators whose shapes depend on data."""

    def __init__(self, module: GraphModule, ledger: _Ledger) -> None:
        super().__init__(module)
        self.extra_traceback, self._ledger = False, ledger

    def run_node(self, node: Node) -> Any:
        origin = node.meta.get("origin")
        change = getattr(node.target, "change", node.target)
        self._ledger.purpose = "gathered weights" if getattr(change, "of_parameters", False) else "activations"
        try:
            if origin is None or not hasattr(origin.target, "constants"):
                return super().run_node(node)
        except (_torch.DataDependentOutputException, _torch.DynamicOutputShapeException):
            pass
        assert origin is not None
        tensors = [x for x in map(self.env.get, node.all_input_nodes) if isinstance(x, torch.Tensor)]
        return nothing(node.meta["results"], tensors[0].device if tensors else "cpu", has_one_result(origin), *tensors)  # type: ignore[arg-type]


def dry_run(
    module: GraphModule, mesh: Shape, device: torch.device, num_results: int, loss: int | None, cpu: bool
) -> Usage:
    """One step of the first rank, with AdamW's state in place. `cpu` is the kind of device that is planned for."""
    network, ledger = _Recorder(mesh, direct=cpu), _Ledger()
    purposes = {"parameter": "weights", "state": "buffers", "input": "activations"}
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        _torch.FakeTensorMode(allow_non_fake_inputs=True),
        ledger,
    ):
        sources, trained = [], []
        for node in module.graph.find_nodes(op="placeholder")[1:]:
            ledger.purpose, kind = purposes[node.meta["role"]], type_of(node)
            sources.append(
                torch.empty(node.meta["local"], dtype=kind.dtype, device=device).requires_grad_(kind.requires_grad)
            )
            if kind.requires_grad and node.meta["role"] == "parameter" and node.users:
                trained.append(sources[-1])
                sources[-1].register_post_accumulate_grad_hook(lambda p: ledger.relabel(p.grad, "gradients"))
        sizes = [parameter.nbytes for parameter in trained]
        ledger.add("optimizer state", 2 * sum(sizes))
        outputs = _Runner(module, ledger).run(Step(network), *sources)[:num_results]
        roots = [x for x in (outputs if loss is None else [outputs[loss]]) if x.requires_grad]
        network.phase, ledger.purpose = "backward", "backward buffers"
        if roots:
            torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
            # Stock AdamW works on one parameter at a time on a CPU, and on all at once on a GPU.
            ledger.add("optimizer scratch", 2 * max(sizes, default=0) if cpu else sum(sizes))
        return Usage(tuple(network.collectives), {purpose: size for purpose, size in ledger.peak.items() if size})
