"""A reshard as an autograd function, whose backward is the reshard between the gradients' layouts."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import PARTIAL, Layout, Shape, gradient_layout, replaced
from autopar.ir.nodes import Handling
from autopar.runtime.comm.transfer import PendingTransfer, Transfer
from autopar.runtime.kernels.derivatives import linear_map
from autopar.runtime.params.parameters import from_start, is_held, sum_held_gradients
from autopar.runtime.params.tensor import ParallelTensor, layout_of, stored_like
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


class LocalReshard:
    """One rank's part in a reshard. Its tensors' moves have the same steps, and so travel together.

    Call it to reshard at once. Or call `start` and later `wait`: the forward collective runs between the two, and since
    autograd meets them in reverse, so does the backward one.
    """

    def __init__(self, moves: Sequence[Any], label: str, handling: Handling = _PLAIN) -> None:
        """An activation's one move may instead be a key, under which each step's `sizes` have it."""
        self.moves, self.label, self.handling = moves, label, handling

    def __call__(self, step: Step, *xs: Tensor) -> Any:
        call = ReshardCall(self, step)
        if not _torch.is_transforming():
            results = _Whole.apply(call, *xs)
            return results if self.handling.of_parameters else results[0]
        if not self.handling.of_parameters:
            return linear_map(xs[0], *call.maps(0))
        with _torch.outside_transforms():  # to a transform, the model's own parameters are constants
            return _Whole.apply(call, *xs)

    def start(self, step: Step, *xs: Tensor) -> tuple[ReshardCall | None, Any]:
        """A transform cannot follow a collective in flight, so under one this gives the results already."""
        if _torch.is_transforming():
            return None, self(step, *xs)
        call = ReshardCall(self, step)
        return call, _Start.apply(call, *xs)

    def wait(self, started: tuple[ReshardCall | None, Any]) -> Any:
        if started[0] is None:
            return started[1]
        results = _Wait.apply(*started)
        return results if self.handling.of_parameters else results[0]

    def again(self, step: Step, xs: list[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start the forward reshard once more, outside autograd. The result waits for it."""
        call = ReshardCall(self, step)
        call.begin_forward([x.detach() for x in xs])
        return call.end_forward


class SharedReduction:
    """Where a backward pass goes through several calls of the model, their gradients share one reduction."""

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        # By backward pass, since one may run within another: how many nodes are still to come, and the sums so far.
        self._waiting: dict[int, tuple[int, Sequence[Tensor | None]]] = {}

    def collect(self, node: torch.autograd.graph.Node, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """The last of the pass's nodes gets all their gradients, and the others none."""
        if earlier := self._waiting.pop(_torch.backward_pass(), None):
            count, pairs = earlier[0], zip(earlier[1], grads, strict=True)
            grads = [a if b is None else b if a is None else a + b if b.is_sparse else b + a for a, b in pairs]
        else:
            count = 1 + sum(each is not node and _torch.will_run(each) for each in self.nodes)
        if count == 1:
            return grads
        self._waiting[_torch.backward_pass()] = count - 1, grads
        return [None] * len(grads)


class ReshardCall:
    """The state of one reshard in one call of the model, forward and backward."""

    def __init__(self, reshard: LocalReshard, step: Step) -> None:
        self.reshard, self.step, self.handling, moves = reshard, step, reshard.handling, reshard.moves
        self.moves: Sequence[Move] = moves if isinstance(moves[0], Move) else [step.lookup(moves[0])]
        self.network: Any = step.network
        self._parameters: Sequence[Any] = ()
        self._pending: PendingTransfer | list[Tensor] = []
        self._used: list[int] = []
        self._holds = False
        self._uploaded: torch.Event | None = None  # an event behind the copies of offloaded weights
        self._shared: SharedReduction | None = None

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

    def _kept(self) -> dict[object, list[Tensor]] | None:
        return self.network.gathered if self.handling.of_parameters and not self.handling.regathered else None

    def begin_forward(self, xs: Sequence[Tensor]) -> None:
        if self.handling.of_parameters:
            self._parameters = xs
        if (kept := self._kept()) and self.reshard in kept:
            self._pending = kept[self.reshard]
            return
        parts = [_torch.local_tensor(x) for x in xs]
        if not self.handling.offloaded:
            return self._send(parts)
        with self.network.copier.uploading():
            self._send([part.to(self.network.device, non_blocking=True, copy=True) for part in parts])
        self._uploaded = self.network.copier.uploaded

    def _send(self, parts: list[Tensor]) -> None:
        if self.handling.cast:
            parts = [part.to(self.handling.cast[1]) for part in parts]
        self._start([move.forward for move in self.moves], parts, False)

    def end_forward(self) -> tuple[Tensor, ...]:
        if self._uploaded:
            self._uploaded.wait()
        results = self._wait()
        if (kept := self._kept()) is not None:
            kept[self.reshard] = results
        # Autograd forbids later writes to a view that a function returns. The compiler would take a result that shares
        # an input's memory for a plain view, and leave out our backward. It drops the copy where it can.
        return tuple(map(Tensor.clone if self.network.traced else Tensor.detach, results))

    def expect_backward(self, node: Any) -> None:
        """`node` is the autograd node that will call `begin_backward`."""
        if self.handling.may_hold and not self.network.traced:
            key = *map(id, self._parameters), *(move.arriving for move in self.moves)
            self._shared = self.network.shared_reductions.setdefault(key, SharedReduction())
            self._shared.nodes.add(node)

    def begin_backward(self, node: torch.autograd.graph.Node, grads: Sequence[Tensor | None]) -> None:
        if self._shared and not torch.is_grad_enabled():
            grads = self._shared.collect(node, grads)
        self._used = [number for number, grad in enumerate(grads) if grad is not None]
        arrived = [grad for grad in grads if grad is not None]
        if self.handling.cast:
            arrived = [grad.to(self.handling.cast[0]) for grad in arrived]
        if any(self.network.coordinate[axis] for axis in self.handling.replicas):
            arrived = [linear_map(grad, torch.zeros_like, Tensor.detach) for grad in arrived]
        if torch.is_grad_enabled():  # create_graph=True
            pairs = zip(self._used, arrived, strict=True)
            self._holds, self._pending = False, [linear_map(grad, *self.maps(number)[::-1]) for number, grad in pairs]
            return
        # The first pass after `no_sync` adds to what is held, and sums the total at its end.
        self._holds = self.handling.may_hold and (self.step.accumulates or any(map(is_held, self._parameters)))
        if self._holds:
            self._pending = arrived
            if not self.step.accumulates:
                _torch.after_backward(lambda: sum_held_gradients(self.network, self._parameters, self.reshard.label))
        else:
            moves = [self.moves[number] for number in self._used]
            self._start([move.backward for move in moves], arrived, all(move.fresh_gradient for move in moves))

    def end_backward(self) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(self.moves)
        arrived, downloaded = self._wait(), None
        if self.handling.offloaded and arrived and not torch.is_grad_enabled():
            arrived, downloaded = self.network.copier.download(arrived)
        for number, grad in zip(self._used, arrived, strict=True):
            if self._parameters and torch.is_grad_enabled():
                grad = self._differentiably_for_parameter(number, grad)
            elif self._parameters:
                grad = self._for_parameter(number, grad if downloaded else self._unshared(number, grad))
            if downloaded:
                grad.value.arrive_with(downloaded) if isinstance(grad, ParallelTensor) else downloaded.synchronize()
            grads[number] = grad
        if self._parameters and isinstance(self._parameters[0], ParallelTensor):
            _torch.before_gradients_are_added()
        return grads

    def _differentiably_for_parameter(self, number: int, grad: Tensor) -> Tensor:
        parameter, device = self._parameters[number], grad.device

        def own_shard(x: Tensor) -> Tensor:
            return stored_like(parameter, x, layout_of(parameter)).local.to(device)

        def for_parameter(x: Tensor) -> Tensor:
            return self._for_parameter(number, self._unshared(number, x.detach().to(parameter.device, copy=True)))

        return linear_map(grad, for_parameter, own_shard)

    def _unshared(self, number: int, grad: Tensor) -> Tensor:
        """Autograd keeps a new DTensor as `.grad` without looking inside, so its data must be shared with nothing."""
        move = self.moves[number]
        if grad.is_sparse:
            return grad.clone()
        if move.fresh_gradient or (move.backward.communicates and not self._holds):
            return grad.contiguous()
        return grad.clone(memory_format=torch.contiguous_format)

    def _for_parameter(self, number: int, grad: Tensor) -> Tensor:
        move, parameter = self.moves[number], self._parameters[number]
        if not isinstance(parameter, ParallelTensor):
            return grad
        shards = parameter.value.like(from_start(grad))
        if self._holds:
            shards.place(shards.local, move.arriving, shards.mesh)
        if (earlier := parameter.grad) is not None:
            earlier.value.relocate(shards.layout)
            earlier.value.reduced = parameter.value.layout
        shards.reduced = parameter.value.layout
        return ParallelTensor.of(shards)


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
