"""Values that the model's Python code reads while it is captured, such as the condition of an `if`.

The graph follows the path that these values chose, so it serves only calls in which they come out the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node, map_arg

from autopar import _torch
from autopar.capture.symbols import Symbols
from autopar.ir.graph import ancestors, has_one_result, name_of, role_of
from autopar.ir.rounding import Rounding
from autopar.ir.sizes import Sizes
from autopar.runtime.comm.copies import upload
from autopar.runtime.rng import seeded

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Guard:
    """What Python has read of a value, as `measure` gives it. It must be `expected`, unless it is a symbol."""

    node: Node
    measure: Callable[[Any], Any]
    expected: Any
    is_symbol: bool = False
    _constant: dict[object, object] = field(
        default_factory=dict, compare=False, repr=False
    )  # by the latest call's numbers

    @functools.cached_property
    def placeholders(self) -> list[Node]:
        return [node for node in ancestors([self.node]) if node.op == "placeholder"]

    @functools.cached_property
    def draws(self) -> bool:
        return any("random" in node.meta for node in ancestors([self.node]))

    @functools.cached_property
    def is_rounded(self) -> bool:
        return bool(Rounding.behind(self.node).unsure)

    def read(self, values: Values, numbers: tuple[object, ...]) -> Any:
        """A value that follows from the sizes alone is not read again, since the host would wait for the device."""
        if numbers in self._constant:
            return self._constant[numbers]
        measured = self.measure(values.compute(self.node))
        if not (self.placeholders or self.draws):
            self._constant.clear()
            self._constant[numbers] = measured
        return measured

    @property
    def can_be_symbol(self) -> bool:
        return not isinstance(self.expected, bool)

    def holds(self, measured: object) -> bool:
        return torch.equal(measured, self.expected) if isinstance(measured, torch.Tensor) else measured == self.expected


def count(mask: torch.Tensor) -> int:
    return int(mask.count_nonzero())


class Values:
    """Computes nodes on whole, real tensors. `known` starts out with the placeholders."""

    def __init__(
        self,
        seed: int,
        symbols: Symbols | None = None,
        sizes: Sizes | None = None,
        reads_parameters: bool = False,
        agree: Callable[[Any], object] | None = None,
        on_host: bool = False,
    ) -> None:
        """While `symbols` are being traced, their planned sizes apply. `agree` gives the first rank's tensor."""
        self._agree, self._host = agree, torch.device("cpu") if on_host else None
        self._symbols, self.sizes, self._reads_parameters = symbols, sizes, reads_parameters
        self.known: dict[Node, Any] = {}
        self._seed = seed

    def _arguments(self, node: Node) -> Any:
        if self._symbols:
            return self._symbols.planned.fill(self._symbols.formulate((node.args, node.kwargs)))
        if self.sizes is not None and "symbolic" in node.meta:
            return self.sizes.fill(node.meta["symbolic"][:2])
        return node.args, node.kwargs

    def _settle(self, nodes: Sequence[Node], rounding: Rounding) -> None:
        for node in nodes:
            if self._agree and node in rounding.unsure and has_one_result(node):
                self.known[node] = self._agree(self.known[node])

    def compute(self, node: Node, error: Callable[[str], Exception] = AssertionError) -> Any:
        needed = sorted(ancestors([node], lambda x: x.op == "placeholder" or x not in self.known))
        for source in (n for n in needed if n.op == "placeholder"):
            real = self.known[source]
            allowed = self._reads_parameters or role_of(source) != "parameter"
            if not allowed or type(real) not in _PLAIN or real.is_meta:
                raise error(f"reads a tensor's value in Python, and that value depends on {name_of(source)}")
        rounding = Rounding.behind(node) if self._agree else Rounding(())
        with _torch.real_tensors(), torch.no_grad():
            for step in needed:
                if step.op == "placeholder":  # an input may not have been moved yet
                    self.known[step] = upload(self.known[step], self._host or step.meta["device"])
                elif step not in self.known:
                    self._settle(step.all_input_nodes if step in rounding.decisions else (), rounding)
                    args, kwargs = map_arg(self._arguments(step), self.known.__getitem__)
                    kwargs = {**kwargs, "device": self._host} if self._host and "device" in kwargs else kwargs
                    target: Any = step.target
                    if "random" in step.meta:
                        self.known[step] = seeded(self._seed, (step.meta["random"],), target, *args, **kwargs)
                    else:
                        self.known[step] = target(*args, **kwargs)
            self._settle([node], rounding)
        return self.known[node]
