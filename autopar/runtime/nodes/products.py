"""Linears as the scheduler has grouped them: to share a gather, or to compute their weights' gradients later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.sizes import PerShape
from autopar.runtime.kernels.ops import without_autocast
from autopar.runtime.kernels.overlapped import gathering_linear, gathering_linears
from autopar.runtime.nodes.local_call import LocalCall
from autopar.runtime.step import Step

Gradients = list[Tensor | None]


class DeferredGradient:
    """The weights' gradients that `products` leaves for `weight_gradients` to compute."""

    work: Callable[[], Gradients] | None = None

    def run(self, link: Tensor | None, count: int) -> Gradients:
        """`link` is None in a backward pass that has not come through the products."""
        work, self.work = self.work, None
        if link is None or work is None:
            return [None] * count
        with without_autocast(link.device.type):
            return work()


Token = tuple[DeferredGradient, Tensor | None]  # the empty tensor orders the two autograd nodes


class _WeightGradients(_torch.Function):
    """Its backward is where the deferred gradients are computed."""

    @staticmethod
    def forward(ctx: _torch.Context, deferred: DeferredGradient, *weights: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.deferred, ctx.count = deferred, len(weights)
        return torch.empty(0, device=weights[0].device)

    @staticmethod
    def backward(ctx: _torch.Context, link: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.deferred.run(link, ctx.count)


def weight_gradients(*weights: Tensor) -> Token:
    """A token for the `products` with these weights, whose gradients are computed where backward meets this call."""
    if _torch.is_transforming():
        return DeferredGradient(), None
    return (deferred := DeferredGradient()), _WeightGradients.apply(deferred, *weights)


def _linears(x: Tensor, weights: Sequence[Any], flipped: Sequence[bool]) -> list[Tensor]:
    triples = zip(weights[::2], weights[1::2], flipped, strict=True)
    return [torch.nn.functional.linear(x, w.T if flip else w, bias) for w, bias, flip in triples]


class _Products(_torch.Function):
    """Its backward gives the input's gradient alone."""

    @staticmethod
    def forward(
        ctx: _torch.Context,
        deferred: DeferredGradient,
        link: Tensor,
        flipped: Sequence[bool],
        x: Tensor,
        *weights: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.deferred, ctx.flipped, ctx.given = deferred, flipped, [each is not None for each in weights]
        ctx.save_for_backward(x, *weights[::2])
        return tuple(map(Tensor.detach, _linears(x, weights, flipped)))

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        flat = [grad if grad is None else grad.flatten(0, -2) for grad in grads]
        flipped, given, wanted, total = ctx.flipped, ctx.given, ctx.needs_input_grad[4:], None
        in_place = not torch.is_grad_enabled()
        with without_autocast(x.device.type):
            for grad, w, flip in zip(flat, weights, flipped, strict=True):
                if grad is not None:
                    w = w.T if flip else w
                    total = (
                        grad.mm(w) if total is None else torch.addmm(total, grad, w, out=total if in_place else None)
                    )

        def work() -> Gradients:
            found: Gradients = [None] * len(wanted)
            rows = x.flatten(0, -2)
            for number, (grad, flip) in enumerate(zip(flat, flipped, strict=True)):
                if grad is not None and wanted[2 * number]:
                    found[2 * number] = rows.T.mm(grad) if flip else grad.T.mm(rows)
                if grad is not None and wanted[2 * number + 1]:
                    found[2 * number + 1] = grad.sum(0)
            return [grad for grad, exists in zip(found, given, strict=True) if exists]

        ctx.deferred.work = work
        if total is None:
            return (None,) * (4 + len(wanted))
        return None, torch.empty(0, device=x.device), None, total.view(x.shape), *[None] * len(wanted)


def products(
    token: Token | None, flipped: Sequence[bool], biased: Sequence[bool], x: Tensor, *tensors: Tensor
) -> object:
    """`tensors` has each linear's weight, and its bias if `biased`. A `flipped` weight has its input features first.

    A recomputation has no token, since it only makes the saved tensors again.
    """
    given = iter(tensors)
    weights = [each for has_bias in biased for each in (next(given), next(given) if has_bias else None)]
    if _torch.is_transforming():
        return _linears(x, weights, flipped)
    return _Products.apply(*(token or (DeferredGradient(), None)), flipped, x, *weights)


def _add(leaf: Tensor, term: Tensor) -> None:
    term = term.to(leaf.grad_dtype)
    leaf.grad = term if leaf.grad is None else term.add_(leaf.grad)


def _add_gradients(weight: Tensor, bias: Tensor | None, flipped: bool, x: Tensor, grad: Tensor) -> None:
    with torch.no_grad(), without_autocast(x.device.type):
        a, b = (x.T, grad) if flipped else (grad.T, x)
        if weight.grad is not None and weight.grad.dtype == grad.dtype and not weight.grad.is_sparse:
            torch.addmm(weight.grad, a, b, out=weight.grad)
        else:
            _add(weight, a.mm(b))
        if bias is not None and bias.requires_grad:
            _add(bias, grad.sum(0))


class _AccumulatingLinear(_torch.Function):
    """Its weight and bias are leaves, whose gradients it adds to by itself."""

    @staticmethod
    def forward(
        ctx: _torch.Context, later: object, flipped: bool, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.constants = later, weight, bias, flipped
        ctx.save_for_backward(x)
        return _linears(x, [weight, bias], [flipped])[0].detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (x,), (later, weight, bias, flipped) = ctx.saved_tensors, ctx.constants
        rows = grad.flatten(0, -2)
        work = functools.partial(_add_gradients, weight, bias, flipped, x.detach().flatten(0, -2), rows)
        work() if later is None else later.append(work)
        with without_autocast(x.device.type):
            return None, None, rows.mm(weight.T if flipped else weight).view(x.shape), None, None


def accumulating_linear(step: Step, flipped: bool, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> object:
    return (_AccumulatingLinear.apply(step.later, flipped, x, weight, bias),)


def sharing_a_gather(parts: Sequence[tuple[Any, int]], label: str, step: Step, *xs: Tensor) -> Sequence[Tensor]:
    """Each part is a linear's call and its number of operands. Where the sizes do not suit, each runs alone."""
    remaining = iter(xs)
    calls = [step.lookup(call) if isinstance(call, PerShape) else call for call, _ in parts]
    operands = [[next(remaining) for _ in range(count)] for _, count in parts]
    if not all(isinstance(call, LocalCall) and call.target is gathering_linear for call in calls):
        return [call(step, label, *each) for call, each in zip(calls, operands, strict=True)]
    filled = [call.arguments(step, label, each)[0] for call, each in zip(calls, operands, strict=True)]
    weights = [each for _, w, bias, flipped, *_ in filled for each in (w.T if flipped else w, bias)]
    return gathering_linears(filled[0][0], weights, *filled[0][-2:])
