"""A reshard as an autograd function, whose backward is the reshard between the gradients' layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import PARTIAL, Layout, Shape, gradient_layout, replaced
from autopar.ir.nodes import Handling
from autopar.runtime.comm.copies import upload
from autopar.runtime.comm.transfer import PendingTransfer, Transfer
from autopar.runtime.kernels.derivatives import linear_map
from autopar.runtime.params.gradients import GradientSum, Reduction
from autopar.runtime.params.parameters import is_held, reduce_held
from autopar.runtime.params.shards import Shards
from autopar.runtime.params.store import Gathering
from autopar.runtime.params.tensor import ParallelTensor, layout_of, set_first_gradient, stored_like
from autopar.runtime.step import Step


@dataclass(frozen=True)
class Move:
    """One tensor's reshard. `fresh_gradient` says that nothing else holds the gradient that arrives."""

    forward: Transfer
    backward: Transfer
    arriving: Layout  # of the gradient
    fresh_gradient: bool = False

    @staticmethod
    def between(
        source: Layout, target: Layout, shape: Shape, mesh: Shape, fresh_gradient: bool = False, replicas: Shape = ()
    ) -> Move:
        """`replicas` is as in `Handling`."""
        arriving = replaced(gradient_layout(target), replicas, PARTIAL)
        backward = Transfer.between(arriving, gradient_layout(source), shape, mesh)
        return Move(Transfer.between(source, target, shape, mesh), backward, arriving, fresh_gradient)


_PLAIN = Handling()
_STAYS = Transfer((), ())


class LocalReshard:
    """One rank's part in a reshard. Its tensors' moves have the same steps, and so travel together.

    Call it to reshard at once. Or call `start` and later `wait`: the forward collective runs between the two, and since
    autograd meets them in reverse, so does the backward one.
    """

    def __init__(self, moves: Sequence[Any], label: str, handling: Handling = _PLAIN) -> None:
        """An activation's one move may instead be a key, under which each step's `sizes` have it."""
        self.moves, self.label, self.handling = moves, label, handling
        self._call = _BucketCall if handling.of_parameters else ReshardCall

    @functools.cached_property
    def _moves_nothing(self) -> bool:
        return not any(move.forward.hops or move.backward.hops for move in self.moves)

    def _cast(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x.to(self.handling.cast[1]) for x in weights] if self.handling.cast else weights

    def __call__(self, step: Step, *xs: Tensor) -> Any:
        if step.weights and self.handling.of_parameters:
            xs = (*step.weights.take(xs),)
            if self._moves_nothing:
                return self._cast(xs)
        call = self._call(self, step)
        if not _torch.is_transforming():
            results = _Whole.apply(call, *xs)
            return results if self.handling.of_parameters else results[0]
        if not self.handling.of_parameters:
            return linear_map(xs[0], *call.maps(0))
        with _torch.outside_transforms():  # to a transform, the model's own parameters are constants
            return _Whole.apply(call, *xs)

    def and_upload(self, step: Step, x: Tensor) -> Tensor:
        """For a slice of what may be an input on the host."""
        return upload(self(step, x), step.network.device)

    def start(self, step: Step, *xs: Tensor) -> tuple[ReshardCall | None, Any]:
        """A transform cannot follow a collective in flight, so under one this gives the results already."""
        if _torch.is_transforming():
            return None, self(step, *xs)
        call = self._call(self, step)
        return call, _Start.apply(
            call, *(step.weights.take(xs) if step.weights and self.handling.of_parameters else xs)
        )

    def wait(self, started: tuple[ReshardCall | None, Any]) -> Any:
        if started[0] is None:
            return started[1]
        results = _Wait.apply(*started)
        return results if self.handling.of_parameters else results[0]

    def again(self, step: Step, xs: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start the forward reshard once more, outside autograd. The result waits for it."""
        if step.weights and self.handling.of_parameters:
            xs = step.weights.take_again(xs)
            if self._moves_nothing:
                return lambda: self._cast(xs)
        call = self._call(self, step)
        call.begin_forward([x if isinstance(x, ParallelTensor) else x.detach() for x in xs])
        return call.end_forward


class ReshardCall:
    """The state of an activation's reshard in one call of the model, forward and backward."""

    def __init__(self, reshard: LocalReshard, step: Step) -> None:
        self.reshard = reshard
        self.step = step
        self.handling = reshard.handling
        self.network: Any = step.network
        moves = reshard.moves
        self.moves: Sequence[Move] = moves if isinstance(moves[0], Move) else [step.lookup(moves[0])]
        self._pending: Any = []  # tensors, or what waits for them
        self._used: list[int] = []  # the tensors that have a gradient

    def maps(self, number: int) -> list[Callable[[Tensor], Tensor]]:
        """One tensor's reshard, and its gradient's, which is the transpose."""
        ways = self.moves[number].forward, self.moves[number].backward
        return [functools.partial(way, self.network, label=self.reshard.label) for way in ways]

    def _start(self, transfers: Sequence[Transfer], xs: list[Tensor], owned: bool) -> None:
        if not xs or not transfers[0].hops:
            self._pending = xs
        elif self.network.traced:
            self._pending = self.network.start_transfer(transfers[0], xs[0])
        else:
            self._pending = PendingTransfer(self.network, transfers, xs, self.reshard.label, owned)

    def _wait(self) -> list[Tensor]:
        pending, self._pending = self._pending, []
        return pending if isinstance(pending, list) else pending.wait()

    def begin_forward(self, xs: Sequence[Tensor]) -> None:
        self._start([move.forward for move in self.moves], [_torch.local_tensor(x) for x in xs], False)

    def end_forward(self) -> tuple[Tensor, ...]:
        # Autograd forbids later writes to a view that a function returns. The compiler would take a result that shares
        # an input's memory for a plain view, and leave out our backward. It drops the copy where it can.
        return tuple(map(Tensor.clone if self.network.traced else Tensor.detach, self._wait()))

    def expect_backward(self, node: _torch.Context) -> None:
        """`node` is the autograd node that will call `begin_backward`."""

    def begin_backward(self, node: _torch.Context, grads: Sequence[Tensor | None]) -> None:
        self._used = [number for number, grad in enumerate(grads) if grad is not None]
        arrived = [grad for grad in grads if grad is not None]
        if self.handling.cast:
            arrived = [grad.to(self.handling.cast[0]) for grad in arrived]
        if any(self.network.coordinate[axis] for axis in self.handling.replicas):
            arrived = [linear_map(grad, torch.zeros_like, Tensor.detach) for grad in arrived]
        if torch.is_grad_enabled():  # create_graph=True
            pairs = zip(self._used, arrived, strict=True)
            self._pending = [linear_map(grad, *self.maps(number)[::-1]) for number, grad in pairs]
        else:
            self._start_gradients([self.moves[number] for number in self._used], arrived)

    def _start_gradients(self, moves: Sequence[Move], grads: list[Tensor]) -> None:
        self._start([move.backward for move in moves], grads, all(move.fresh_gradient for move in moves))

    def _wait_for_gradients(self) -> Sequence[Tensor | None]:
        return self._wait()

    def end_backward(self) -> list[Tensor | None]:
        found = dict(zip(self._used, self._wait_for_gradients(), strict=True))
        return [*map(found.get, range(len(self.moves)))]


class _BucketCall(ReshardCall):
    """The same for a bucket of parameters. Those of a stage, of a dry run and of a `WeightSource` are plain tensors."""

    _sum: GradientSum | None = None
    _holds = False  # the gradients stay on their ranks, for `no_sync`

    def begin_forward(self, xs: Sequence[Any]) -> None:
        is_stored = isinstance(xs[0], ParallelTensor)
        self._parameters = () if self.step.weights and self.handling.regathered else xs  # those would stay gathered
        self._store = store = xs[0].value.base.store if is_stored else None
        self._copier = (store.copier if store else self.step.copier) if self.handling.offloaded else None
        if self.reshard in (self._kept() or ()):
            self._pending = self._kept()[self.reshard]
            return
        transfers, shards = [move.forward for move in self.moves], [*map(_torch.local_tensor, xs)]
        dtype = self.handling.cast and self.handling.cast[1]
        scalings = [self.handling.float8] * len(xs) if self.handling.float8 else ()
        self._pending = Gathering(self.network, transfers, shards, self.reshard.label, self._copier, dtype, scalings)

    def _kept(self) -> Any:
        return self._store.gathered if self._store and not self.handling.regathered else None

    def end_forward(self) -> tuple[Tensor, ...]:
        if (kept := self._kept()) is not None:
            self._pending = kept[self.reshard] = self._wait()
        results = super().end_forward()
        if self._store and any(p.value.base.order for p in self._parameters):
            return tuple(p.value.base.as_seen(x).detach() for p, x in zip(self._parameters, results, strict=True))
        return results

    def expect_backward(self, node: _torch.Context) -> None:
        if self.handling.may_hold:
            key = *map(id, self._parameters), *(move.arriving for move in self.moves)
            self._sum = GradientSum.joined_by(node, key)

    def begin_backward(self, node: _torch.Context, grads: Sequence[Tensor | None]) -> None:
        super().begin_backward(node, self._sum.add(node, grads) if self._sum and not torch.is_grad_enabled() else grads)

    def _start_gradients(self, moves: Sequence[Move], grads: list[Tensor]) -> None:
        label, accumulates = self.reshard.label, self.step.accumulates
        # The first pass after `no_sync` adds to what is held, and reduces the total at its end.
        may_hold = self.handling.may_hold and self._store is not None
        self._holds = may_hold and (accumulates or any(map(is_held, self._parameters)))
        if self._holds and not accumulates:
            _torch.after_backward(lambda: reduce_held(self._parameters, label))
        transfers = [_STAYS if self._holds else move.backward for move in moves]
        owned = [move.fresh_gradient for move in moves]
        self._pending = Reduction(self.network, transfers, grads, label, self._copier, owned)

    def _wait_for_gradients(self) -> Sequence[Tensor | None]:
        if self._store:
            _torch.before_gradients_are_added()
        if torch.is_grad_enabled():
            return [*map(self._differentiably, self._used, self._wait())]
        if not self._store:
            return self._wait()
        reduction, self._pending = self._pending, []
        grads = reduction.wait_for([self._parameters[number].value for number in self._used])
        for number, grad in zip(self._used, grads, strict=True) if self._holds else ():
            grad.set_layout(self.moves[number].arriving, grad.mesh)
        parameters = [self._parameters[number] for number in self._used]
        for parameter, grad in zip(parameters, grads, strict=True):
            grad.reduced = parameter.value.layout
        # Autograd would wrap each gradient a second time, in Python.
        is_plain_pass = _torch.accumulates_everywhere()
        return [
            None if is_plain_pass and set_first_gradient(p, x) else _for_autograd(p, x)
            for p, x in zip(parameters, grads, strict=True)
        ]

    def _differentiably(self, number: int, grad: Tensor) -> Tensor:
        parameter, device = self._parameters[number], grad.device

        def own_shard(x: Tensor) -> Tensor:
            return stored_like(parameter, x, layout_of(parameter)).local.to(device)

        def for_parameter(x: Tensor) -> Tensor:
            x = x.detach().to(parameter.device, copy=True)
            x = x if x.is_sparse else x.contiguous()
            return _for_autograd(parameter, parameter.value.like(x)) if self._store else x

        return linear_map(grad, for_parameter, own_shard)


def _for_autograd(parameter: ParallelTensor, grad: Shards) -> ParallelTensor:
    """Autograd will add it to the gradient so far, so that one takes its layout."""
    if (earlier := parameter.grad) is not None:
        earlier.value.relocate(grad.layout)
        earlier.value.reduced = parameter.value.layout
    grad.reduced = parameter.value.layout
    return ParallelTensor.of(grad)


class _Whole(_torch.Function):
    """Starts and waits at once, in both passes."""

    @staticmethod
    def forward(ctx: _torch.Context, call: ReshardCall, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = call
        call.begin_forward(xs)
        call.expect_backward(ctx)
        return call.end_forward()

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.begin_backward(ctx, grads)
        return None, *ctx.call.end_backward()


class _Start(_torch.Function):
    """Returns an empty tensor, whose only use is to order `_Wait` before this in backward."""

    @staticmethod
    def forward(ctx: _torch.Context, call: ReshardCall, *xs: Tensor) -> Tensor:
        ctx.call = call
        call.begin_forward(xs)
        # Autograd runs a node on the thread of its gradient's device. Collectives keep their order only on one thread.
        return torch.empty(0, device=call.network.device)

    @staticmethod
    def backward(ctx: _torch.Context, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.end_backward()


class _Wait(_torch.Function):
    """Waits for the values, and in backward starts the gradients' collective."""

    @staticmethod
    def forward(ctx: _torch.Context, call: ReshardCall, link: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.device = call, link.device
        call.expect_backward(ctx)
        return call.end_forward()

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[None, Tensor]:
        ctx.call.begin_backward(ctx, grads)
        return None, torch.empty(0, device=ctx.device)
