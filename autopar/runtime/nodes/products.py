"""Linears that share an input, whose weights' gradients are computed while an earlier value's gradient travels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.kernels.ops import refuse_double_backward, without_autocast
from autopar.runtime.nodes.reshard import LocalReshard, ReshardCall
from autopar.runtime.step import Step

Gradients = list[Tensor | None]


class DeferredGradient:
    """The work that the products' backward leaves for later. A gradient for the link says that it is due."""

    work: Callable[[], Gradients] | None = None

    def run(self, link: Tensor | None, count: int) -> Gradients:
        work, self.work = self.work, None
        if link is None or work is None:
            return [None] * count
        with without_autocast(link.device.type):
            return work()


class _Covered(_torch.Function):
    @staticmethod
    def forward(
        ctx: Any, call: ReshardCall, deferred: DeferredGradient, x: Tensor, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.deferred, ctx.count = call, deferred, len(weights)
        call.begin_forward([x])
        return *call.end_forward(), torch.empty(0, device=x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, link: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.begin_backward([grad])
        paid = ctx.deferred.run(link, ctx.count)
        return None, None, *ctx.call.end_backward(), *paid


def covered(
    change: LocalReshard, step: Step, x: Tensor, *weights: Tensor | None
) -> tuple[Tensor, tuple[DeferredGradient, Tensor]]:
    """`change(step, x)`, and a ticket for the `products` with these weights."""
    result, link = _Covered.apply(ReshardCall(change, step), deferred := DeferredGradient(), x, *weights)
    return result, (deferred, link)


class _Owed(_torch.Function):
    @staticmethod
    def forward(ctx: Any, deferred: DeferredGradient, *weights: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.deferred, ctx.count = deferred, len(weights)
        return torch.empty(0, device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, link: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.deferred.run(link, ctx.count)


def owed(*weights: Tensor | None) -> tuple[DeferredGradient, Tensor]:
    """A ticket for the `products` with these weights, whose gradients are computed where backward meets this call."""
    return (deferred := DeferredGradient()), _Owed.apply(deferred, *weights)


class _Products(_torch.Function):
    @staticmethod
    def forward(
        ctx: Any, deferred: DeferredGradient, link: Tensor, flipped: Sequence[bool], x: Tensor, *weights: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.deferred, ctx.flipped = deferred, flipped
        ctx.save_for_backward(x, *weights[::2])
        triples = zip(weights[::2], weights[1::2], flipped, strict=True)
        return tuple(torch.nn.functional.linear(x, w.T if flip else w, bias).detach() for w, bias, flip in triples)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, *weights = ctx.saved_tensors
        flat = [grad if grad is None else grad.flatten(0, -2) for grad in grads]
        flipped, wanted, total = ctx.flipped, ctx.needs_input_grad[4:], None
        with without_autocast(x.device.type):
            for grad, w, flip in zip(flat, weights, flipped, strict=True):
                if grad is not None:
                    w = w.T if flip else w
                    total = grad.mm(w) if total is None else torch.addmm(total, grad, w, out=total)

        def work() -> Gradients:
            found: Gradients = [None] * len(wanted)
            rows = x.flatten(0, -2)
            for number, (grad, flip) in enumerate(zip(flat, flipped, strict=True)):
                if grad is not None and wanted[2 * number]:
                    found[2 * number] = rows.T.mm(grad) if flip else grad.T.mm(rows)
                if grad is not None and wanted[2 * number + 1]:
                    found[2 * number + 1] = grad.sum(0)
            return found

        ctx.deferred.work = work
        if total is None:
            return (None,) * (4 + len(wanted))
        return None, torch.empty(0, device=x.device), None, total.view(x.shape), *[None] * len(wanted)


def products(
    ticket: tuple[DeferredGradient, Tensor], flipped: Sequence[bool], x: Tensor, *weights: Tensor | None
) -> Any:
    """`weights` holds each linear's weight and bias in turn. A `flipped` weight has its input features first."""
    return _Products.apply(*ticket, flipped, x, *weights)
