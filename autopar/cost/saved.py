"""What autograd keeps of an operator for the backward pass, found by running it once on fake tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, Node

from autopar import _torch
from autopar.ir.graph import call_key, is_opaque, needs_gradient, operands, type_of
from autopar.ir.operators import Signature
from autopar.ir.rounding import is_users
from autopar.rules.algorithm import Saved
from autopar.runtime.kernels.packed import move_tokens
from autopar.runtime.kernels.packed_attention import packed_attention


def _run_forward(node: Node, device: torch.device) -> tuple[list[torch.Tensor], list[Any]]:
    kinds = map(type_of, operands(node))
    inputs = [torch.empty(x.shape, dtype=x.dtype, device=device, requires_grad=x.requires_grad) for x in kinds]
    args, kwargs = Signature.of(node).arguments(inputs)
    return inputs, _torch.tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]


def mark_backwards_that_need_data(graph: Graph, device: torch.device) -> None:
    """A custom operator's backward may launch a kernel itself, or read a value. A dry run then has to leave it out."""

    def needs_data(node: Node) -> bool:
        try:
            with _torch.fake_step(device), _torch.quiet_fake_tensors():
                ends = [x for x in _run_forward(node, device)[1] if isinstance(x, torch.Tensor) and x.requires_grad]
                torch.autograd.backward(ends, [*map(torch.empty_like, ends)])
        except Exception:
            return True
        return False

    known: dict[object, bool] = {}
    for node in graph.nodes:
        if is_users(node.target) and not is_opaque(node) and needs_gradient(node):
            if (key := call_key(node)) not in known:
                known[key] = needs_data(node)
            node.meta |= {"by_data": True} if known[key] else {}


class SavedTensors:
    """Maps an operator to what it saves. Equal calls are run once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_node: dict[Node, Saved] = {}
        self._by_call: dict[object, Saved] = {}

    def __getitem__(self, node: Node) -> Saved:
        if node not in self._by_node:
            key = call_key(node)
            if key not in self._by_call:
                self._by_call[key] = self._run(node)
            self._by_node[node] = self._by_call[key]
        return self._by_node[node]

    def _run(self, node: Node) -> Saved:
        if not needs_gradient(node) or node.target is move_tokens:
            return Saved()
        if node.target is packed_attention:  # as the fused kernels do
            return Saved(frozenset(range(3)), frozenset([0]))
        if is_opaque(node) or node.target is torch.ops.aten.rms_norm.default:  # as the norm's fused forms do
            return Saved(frozenset(range(len(operands(node)))))
        saved: list[torch.Tensor] = []
        with _torch.fake_step(self._device), saved_tensors_hooks(saved.append, lambda x: x):
            inputs, outputs = _run_forward(node, self._device)
        sizes = {_torch.storage_id(x): x.untyped_storage().nbytes() for x in saved}
        found = [
            frozenset(i for i, x in enumerate(side) if sizes.pop(_torch.storage_id(x), 0)) for side in (inputs, outputs)
        ]
        saved.clear()  # the operator's graph refers back to this list
        return Saved(found[0], found[1], sum(sizes.values()))
