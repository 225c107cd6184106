"""A change of layout as an autograd function, whose backward is the change between the gradients' layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.layout import Layout, Shape, gradient_layout
from autopar.runtime.collectives import Network
from autopar.runtime.ops import refuse_double_backward
from autopar.runtime.step import Step
from autopar.runtime.transfer import Flight, Transfer, fly, land


@dataclass(frozen=True)
class Move:
    """One tensor's change of layout. `fresh_gradient` says that nothing else holds the gradient that arrives."""

    forward: Transfer
    backward: Transfer
    fresh_gradient: bool = False

    @staticmethod
    def between(source: Layout, target: Layout, shape: Shape, mesh: Shape, fresh_gradient: bool = False) -> Move:
        backward = Transfer.between(gradient_layout(target), gradient_layout(source), shape, mesh)
        return Move(Transfer.between(source, target, shape, mesh), backward, fresh_gradient)


class Change:
    """A node of the rewritten graph. Its tensors' moves have the same steps, and so travel together.

    Call it to change at once. Or call `begin` and later `end`: the forward collective runs between the two, and since
    autograd meets them in reverse, so does the backward one.
    """

    def __init__(self, moves: Sequence[Move], label: str, of_parameters: bool = False) -> None:
        self.moves, self.label, self.of_parameters = moves, label, of_parameters
        forward, backward = ("_".join(kind for kind, _ in t.steps) for t in (moves[0].forward, moves[0].backward))
        self.__name__ = forward or (f"backward_{backward}" if backward else "local")
        self.__module__ = "autopar"

    def __call__(self, step: Step, *xs: Tensor) -> Any:
        results = _Whole.apply(Passage(self, step), *xs)
        return results if self.of_parameters else results[0]

    def begin(self, step: Step, *xs: Tensor) -> tuple[Passage, Tensor]:
        passage = Passage(self, step)
        return passage, _Begin.apply(passage, *xs)

    @staticmethod
    def end(begun: tuple[Passage, Tensor]) -> tuple[Tensor, ...]:
        return _End.apply(*begun)


class Passage:
    """One call's trip through a change, there and back."""

    def __init__(self, change: Change, step: Step) -> None:
        self.change, self.step = change, step
        self.network: Network = step.network
        self._parameters: Sequence[Tensor] = ()
        self._flight: Flight | list[Tensor] = []
        self._used: list[int] = []

    def _take_off(self, transfers: Sequence[Transfer], xs: list[Tensor], owned: bool) -> None:
        self._flight = xs
        if xs and transfers[0].hops:
            flight = fly(self.network, transfers, xs, self.change.label, owned)
            try:
                next(flight)
                self._flight = flight
            except StopIteration as stop:
                self._flight = stop.value

    def _land(self) -> list[Tensor]:
        flight, self._flight = self._flight, []
        return flight if isinstance(flight, list) else land(flight)

    def begin_forward(self, xs: Sequence[Tensor]) -> None:
        if self.change.of_parameters:
            self._parameters = xs
        self._take_off([move.forward for move in self.change.moves], [_torch.local_tensor(x) for x in xs], False)

    def end_forward(self) -> tuple[Tensor, ...]:
        # Autograd forbids later writes to a view that a function returns.
        return tuple(x.detach() for x in self._land())

    def begin_backward(self, grads: Sequence[Tensor | None]) -> None:
        refuse_double_backward()
        self._used = [number for number, grad in enumerate(grads) if grad is not None]
        moves = [self.change.moves[number] for number in self._used]
        owned = all(move.fresh_gradient for move in moves)
        self._take_off([move.backward for move in moves], [grad for grad in grads if grad is not None], owned)

    def end_backward(self) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(self.change.moves)
        for number, grad in zip(self._used, self._land(), strict=True):
            grads[number] = self._for_parameter(number, grad) if self._parameters else grad
        return grads

    def _for_parameter(self, number: int, grad: Tensor) -> Tensor:
        """Autograd keeps a new DTensor as `.grad` without looking inside, so its data must be shared with nothing."""
        move, parameter = self.change.moves[number], self._parameters[number]
        if move.fresh_gradient or move.backward.communicates:
            grad = grad.contiguous()
        else:
            grad = grad.clone(memory_format=torch.contiguous_format)
        return _torch.dtensor_like(parameter, grad) if isinstance(parameter, DTensor) else grad


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passage: Passage, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.passage = passage
        passage.begin_forward(xs)
        return passage.end_forward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.passage.begin_backward(grads)
        return None, *ctx.passage.end_backward()


class _Begin(torch.autograd.Function):
    """Returns an empty tensor, whose only use is to order `_End` before this in backward."""

    @staticmethod
    def forward(ctx: Any, passage: Passage, *xs: Tensor) -> Tensor:
        ctx.passage = passage
        passage.begin_forward(xs)
        return torch.empty(0, device=xs[0].device)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.passage.end_backward()


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passage: Passage, link: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.passage, ctx.device = passage, link.device
        return passage.end_forward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor]:
        ctx.passage.begin_backward(grads)
        return None, torch.empty(0, device=ctx.device)
