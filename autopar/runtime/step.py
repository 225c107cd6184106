"""The first argument of every rewritten graph: what one call of the model has of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast

from torch import Tensor

from autopar import _torch
from autopar.ir.sizes import PerShape, Sizes
from autopar.runtime.comm.collectives import Communicator
from autopar.runtime.comm.copies import Copier
from autopar.runtime.packing.arrangement import Arrangement
from autopar.runtime.packing.microbatches import Packed
from autopar.runtime.rng import repeatably, seeded

T = TypeVar("T")


class WeightSource(Protocol):
    """With batch="local", it gathers a graph's weights along the data-parallel axes, and averages their gradients."""

    def take(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Plain tensors in the parameters' places."""

    def take_again(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same values in a backward pass, outside autograd."""


@dataclass
class Step:
    """One call of the model."""

    network: Communicator
    seed: int = 0
    accumulates: bool = False  # inside `no_sync`
    sizes: Sizes | None = None  # where a graph that serves many shapes looks up what depends on them
    bindings: Sequence[object] = ()  # the same within a compiled region, looked up ahead of it
    arrangement: Arrangement | None = None  # of the live tokens, for a packed graph
    microbatches: Sequence[Packed] = ()  # the same for each of a pipeline's
    read_masks: list[object] = field(default_factory=list)  # the latest ones that a ring has read, for the next layers
    later: list[Callable[[], None]] | None = None  # collects the weight gradients that a zero-bubble schedule puts off
    copier: Copier | None = None  # for offloaded weights that come as plain tensors
    weights: WeightSource | None = None
    # Set if the graph draws from torch's own generators: their states before each random operator, for a recomputation.
    generator_states: dict[int, list[Tensor]] | None = None
    watched: int = field(default_factory=_torch.count_dispatch_modes)  # a dispatch mode, such as a FLOP counter, is on

    def lookup(self, key: PerShape[T] | int) -> T:
        """What depends on the sizes. Within a compiled region, a number stands for it."""
        if isinstance(key, int):
            return cast(T, self.bindings[key])
        assert self.sizes is not None
        return self.sizes[key]

    def fill(self, key: tuple[int, ...] | str, label: str) -> Any:
        """What a Hole that is not for an operand stands for."""
        return getattr(self, key) if isinstance(key, str) else self.network.group(key, label)


def drawing(function: Callable[..., object], serial: int, axes: Sequence[int]) -> Callable[..., object]:
    """`function`, with the step as a new first argument. It draws from the step's seed and its place along `axes`."""

    def draw(step: Step, *args: object, **kwargs: object) -> Any:
        if step.generator_states is not None:
            return repeatably(step.generator_states.setdefault(serial, []), function, *args, **kwargs)
        salt = serial, *(step.network.coordinate[axis] for axis in axes)
        return seeded(step.seed, salt, function, *args, **kwargs)

    return draw
