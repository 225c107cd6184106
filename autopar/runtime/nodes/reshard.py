"""A change of layout as an autograd function, whose backward is the change between the gradients' layouts."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.ir.layout import Layout, Shape, gradient_layout, to_placements
from autopar.ir.sizes import PerShape
from autopar.runtime.comm.collectives import Network
from autopar.runtime.comm.transfer import PendingTransfer, Transfer, start_transfers, wait
from autopar.runtime.kernels.ops import refuse_double_backward
from autopar.runtime.params.parameters import is_held, layout_of, relocate, sum_held_gradients
from autopar.runtime.step import Step


@dataclass(frozen=True)
class Move:
    """One tensor's change of layout. `fresh_gradient` says that nothing else holds the gradient that arrives."""

    forward: Transfer
    backward: Transfer
    arriving: Layout  # of the gradient
    fresh_gradient: bool = False

    @staticmethod
    def between(source: Layout, target: Layout, shape: Shape, mesh: Shape, fresh_gradient: bool = False) -> Move:
        arriving = gradient_layout(target)
        backward = Transfer.between(arriving, gradient_layout(source), shape, mesh)
        return Move(Transfer.between(source, target, shape, mesh), backward, arriving, fresh_gradient)


class Handling(NamedTuple):
    """What a change does besides moving its tensors."""

    of_parameters: bool = False
    regathered: bool = False  # the results are dropped after use, and made again for backward
    offloaded: bool = False  # the parameters and their gradients rest on the CPU
    may_hold: bool = False  # inside `no_sync`, gradients stay as they arrive
    cast: tuple[torch.dtype, torch.dtype] | None = (
        None  # gradients are summed in the first; values travel in the second
    )


_PLAIN = Handling()


class LocalReshard:
    """A node of the rewritten graph. Its tensors' moves have the same steps, and so travel together.

    Call it to change at once. Or call `begin` and later `end`: the forward collective runs between the two, and since
    autograd meets them in reverse, so does the backward one.
    """

    def __init__(
        self, moves: Sequence[Move], label: str, handling: Handling = _PLAIN, late: PerShape[Move] | None = None
    ) -> None:
        """`late` gives the move for each call's own shapes. `moves` is then the one that was planned."""
        self.moves, self.label, self.handling, self.late = moves, label, handling, late
        forward, backward = ("_".join(kind for kind, _ in t.steps) for t in (moves[0].forward, moves[0].backward))
        self.__name__ = forward or (f"backward_{backward}" if backward else "local")
        self.__module__ = "autopar"

    def __call__(self, step: Step, *xs: Tensor) -> Any:
        results = _Whole.apply(ReshardCall(self, step), *xs)
        return results if self.handling.of_parameters else results[0]

    def begin(self, step: Step, *xs: Tensor) -> tuple[ReshardCall, Tensor]:
        call = ReshardCall(self, step)
        return call, _Begin.apply(call, *xs)

    @staticmethod
    def end(begun: tuple[ReshardCall, Tensor]) -> tuple[Tensor, ...]:
        return _End.apply(*begun)

    def again(self, step: Step, xs: list[Tensor]) -> Generator[None, None, Sequence[Tensor]]:
        """The forward change once more, outside autograd."""
        call = ReshardCall(self, step)
        call.begin_forward([x.detach() for x in xs])
        yield
        return call.end_forward()


class ReshardCall:
    """One call's trip through a change, there and back."""

    def __init__(self, change: LocalReshard, step: Step) -> None:
        self.change, self.step, self.handling = change, step, change.handling
        self.moves: Sequence[Move] = [step.sizes[change.late]] if change.late else change.moves
        self.network: Network = step.network
        self._parameters: Sequence[Any] = ()
        self._flight: PendingTransfer | list[Tensor] = []
        self._used: list[int] = []
        self._holds = False

    def _take_off(self, transfers: Sequence[Transfer], xs: list[Tensor], owned: bool) -> None:
        self._flight = xs
        if xs and transfers[0].hops:
            flight = start_transfers(self.network, transfers, xs, self.change.label, owned)
            try:
                next(flight)
                self._flight = flight
            except StopIteration as stop:
                self._flight = stop.value

    def _land(self) -> list[Tensor]:
        flight, self._flight = self._flight, []
        return flight if isinstance(flight, list) else wait(flight)

    def _kept(self) -> dict[Any, list[Tensor]] | None:
        return self.network.gathered if self.handling.of_parameters and not self.handling.regathered else None

    def begin_forward(self, xs: Sequence[Tensor]) -> None:
        if self.handling.of_parameters:
            self._parameters = xs
        if (kept := self._kept()) and self.change in kept:
            self._flight = kept[self.change]
            return
        parts = [_torch.local_tensor(x) for x in xs]
        if self.handling.offloaded:
            parts = [part.to(self.network.device, non_blocking=True, copy=True) for part in parts]
        if self.handling.cast:
            parts = [part.to(self.handling.cast[1]) for part in parts]
        self._take_off([move.forward for move in self.moves], parts, False)

    def end_forward(self) -> tuple[Tensor, ...]:
        results = self._land()
        if (kept := self._kept()) is not None:
            kept[self.change] = results
        # Autograd forbids later writes to a view that a function returns. The compiler would take a result that shares
        # an input's memory for a plain view, and leave out our backward. It drops the copy where it can.
        return tuple(map(Tensor.clone if self.network.traced else Tensor.detach, results))

    def begin_backward(self, grads: Sequence[Tensor | None]) -> None:
        refuse_double_backward()
        self._used = [number for number, grad in enumerate(grads) if grad is not None]
        arrived = [grad for grad in grads if grad is not None]
        if self.handling.cast:
            arrived = [grad.to(self.handling.cast[0]) for grad in arrived]
        # The first pass after `no_sync` adds to what is held, and sums the total at its end.
        self._holds = self.handling.may_hold and (self.step.accumulates or any(map(is_held, self._parameters)))
        if self._holds:
            self._flight = arrived
            if not self.step.accumulates:
                _torch.after_backward(lambda: sum_held_gradients(self.network, self._parameters, self.change.label))
        else:
            moves = [self.moves[number] for number in self._used]
            self._take_off([move.backward for move in moves], arrived, all(move.fresh_gradient for move in moves))

    def end_backward(self) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(self.moves)
        for number, grad in zip(self._used, self._land(), strict=True):
            grads[number] = self._for_parameter(number, grad) if self._parameters else grad
        return grads

    def _for_parameter(self, number: int, grad: Tensor) -> Tensor:
        """Autograd keeps a new DTensor as `.grad` without looking inside, so its data must be shared with nothing."""
        move, parameter = self.moves[number], self._parameters[number]
        if self.handling.offloaded:
            pinned = grad.is_cuda and type(grad) is Tensor
            grad = torch.empty(grad.shape, dtype=grad.dtype, device="cpu", pin_memory=pinned).copy_(grad)
        elif move.fresh_gradient or (move.backward.communicates and not self._holds):
            grad = grad.contiguous()
        else:
            grad = grad.clone(memory_format=torch.contiguous_format)
        if not isinstance(parameter, DTensor):
            return grad
        if grad.storage_offset():  # a DTensor around such a view cannot be copied or pickled
            grad = torch.from_dlpack(torch.to_dlpack(grad))
        if parameter.grad is not None:
            relocate(self.network, parameter.grad, move.arriving if self._holds else layout_of(parameter))
        if self._holds:
            return _torch.make_dtensor(grad, parameter.device_mesh, to_placements(move.arriving), parameter.shape)
        return _torch.dtensor_like(parameter, grad)


class _Whole(_torch.Function):
    @staticmethod
    def forward(ctx: Any, call: ReshardCall, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = call
        call.begin_forward(xs)
        return call.end_forward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.begin_backward(grads)
        return None, *ctx.call.end_backward()


class _Begin(_torch.Function):
    """Returns an empty tensor, whose only use is to order `_End` before this in backward."""

    @staticmethod
    def forward(ctx: Any, call: ReshardCall, *xs: Tensor) -> Tensor:
        ctx.call = call
        call.begin_forward(xs)
        # Autograd runs a node on the thread of its gradient's device. Collectives keep their order only on one thread.
        return torch.empty(0, device=call.network.device)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.end_backward()


class _End(_torch.Function):
    @staticmethod
    def forward(ctx: Any, call: ReshardCall, link: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.device = call, link.device
        return call.end_forward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor]:
        ctx.call.begin_backward(grads)
        return None, torch.empty(0, device=ctx.device)
