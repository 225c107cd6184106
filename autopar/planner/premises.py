"""What dropping and sharing tokens take for granted of a backward pass, which the user may have written."""

from __future__ import annotations

import torch
from torch.fx import Node

from autopar.ir.graph import needs_gradient
from autopar.ir.operators import Signature
from autopar.ir.rounding import is_users
from autopar.planner.derived_rules import LINEAR_BACKWARDS, KeepsZeros, keeps_zeros
from autopar.search.captured import Captured


def has_own_backward(node: Node) -> bool:
    """Whether it may give a dead token a gradient, such as a penalty's, or do anything else."""
    if not (is_users(node.target) and needs_gradient(node)):
        return False
    function = getattr(node.target, "function", node.target)
    return not (function.__module__.startswith("autopar.") or function in LINEAR_BACKWARDS)


class Premises:
    """Proves them for the operators of one graph, which then holds only as long as the proofs do."""

    def __init__(self, dense: Captured, device: torch.device) -> None:
        self._state, self._device = dense.program.state, device
        self._proofs: dict[tuple[object, str], KeepsZeros | None] = {}

    def _proof(self, node: Node) -> KeepsZeros | None:
        function, op = getattr(node.target, "function", node.target), Signature.of(node)
        if (key := (function, repr((getattr(node.target, "constants", None), op[1:])))) not in self._proofs:
            proof = self._proofs[key] = keeps_zeros(op, self._device)
            self._state.conditions += [proof.state.hold] if proof else []
        return self._proofs[key]

    def keeps_zeros(self, node: Node) -> bool:
        return not has_own_backward(node) or self._proof(node) is not None

    def is_linear(self, node: Node) -> bool:
        return not has_own_backward(node) or bool((proof := self._proof(node)) and proof.is_linear)

    @property
    def unproved(self) -> str:
        """For the plan."""
        names = {getattr(key[0], "__name__", ""): None for key, proof in self._proofs.items() if not proof}
        return f"; all are kept up to {', '.join(names)}, whose backward may give padding a gradient" if names else ""
