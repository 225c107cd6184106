"""Values that the model's Python code reads while it is captured, such as the condition of an `if`.

The graph follows the path that these values chose, so it serves only calls in which they come out the same.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from autopar import _torch
from autopar.capture.symbols import Symbols
from autopar.ir.graph import ancestors
from autopar.ir.sizes import Sizes
from autopar.runtime.rng import seeded

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Guard:
    """What Python has read of a value, as `measure` gives it. It must be `expected`, unless it is a symbol."""

    node: Node
    measure: Callable[[Any], Any]
    expected: Any
    is_symbol: bool = False

    @property
    def can_be_symbol(self) -> bool:
        return not isinstance(self.expected, bool)

    def holds(self, measured: Any) -> bool:
        return torch.equal(measured, self.expected) if isinstance(measured, torch.Tensor) else measured == self.expected


def count(mask: torch.Tensor) -> int:
    return int(mask.count_nonzero())


class Values:
    """Computes nodes on whole, real tensors. `known` starts out with the placeholders."""

    def __init__(
        self, seed: int, symbols: Symbols | None = None, sizes: Sizes | None = None, reads_parameters: bool = False
    ) -> None:
        """While `symbols` are being traced, their planned sizes apply."""
        self._symbols, self.sizes, self._reads_parameters = symbols, sizes, reads_parameters
        self.known: dict[Node, Any] = {}
        self._seed = seed

    def _arguments(self, node: Node) -> Any:
        if self._symbols:
            return self._symbols.planned.fill(self._symbols.formulate((node.args, node.kwargs)))
        if self.sizes is not None and "symbolic" in node.meta:
            return self.sizes.fill(node.meta["symbolic"][:2])
        return node.args, node.kwargs

    def compute(self, node: Node, error: Callable[[str], Exception] = AssertionError) -> Any:
        needed = sorted(ancestors([node], lambda x: x.op == "placeholder" or x not in self.known))
        for source in (n for n in needed if n.op == "placeholder"):
            real = self.known[source]
            allowed = self._reads_parameters or source.meta["role"] != "parameter"
            if not allowed or type(real) not in _PLAIN or real.is_meta:
                raise error(f"reads a tensor's value in Python, and that value depends on {source.meta['name']}")
        with _torch.real_tensors(), torch.no_grad():
            for step in needed:
                if step.op == "placeholder":  # an input may not have been moved yet
                    self.known[step] = self.known[step].to(step.meta["device"])
                elif step not in self.known:
                    args, kwargs = map_arg(self._arguments(step), self.known.__getitem__)
                    target: Any = step.target
                    if "random" in step.meta:
                        self.known[step] = seeded(self._seed, (step.meta["random"],), target, *args, **kwargs)
                    else:
                        self.known[step] = target(*args, **kwargs)
        return self.known[node]
