"""Heads and what reduces their logits to a few numbers for each token, some tokens at a time.

The logits never exist together. Backward computes each chunk of them again, since every token has its own gradient.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.operators import Signature
from autopar.runtime.kernels.derivatives import differentiable_gradients
from autopar.runtime.kernels.head import MAX_CHUNKS
from autopar.runtime.kernels.ops import without_autocast
from autopar.runtime.kernels.statistics import wide_dtype


class Form(NamedTuple):
    """A tensor has its tokens in its first `leading` dimensions, and then `tail`. With none, it is for all tokens."""

    leading: int
    tail: tuple[int, ...]

    def with_tokens(self, count: int) -> list[int]:
        return [count, *[1] * (self.leading - 1), *self.tail]


@dataclass(frozen=True, eq=False, repr=False)
class Scoring:
    """Steps that run on any number of tokens. Values are numbered: the operands, and then each step's result."""

    operands: Sequence[Form]  # the first is a head's input
    steps: Sequence[tuple[Signature, Sequence[int]]]  # each with the values that it reads
    results: Sequence[tuple[int, Form]]  # one without tokens is a sum over them
    least_rows: int  # of a chunk

    def __repr__(self) -> str:
        calls = [f"{op.target.__name__}{(*op.args, *op.kwargs.items())} of {[*read]}" for op, read in self.steps]
        return f"Scoring({'; '.join(calls)} -> {[number for number, _ in self.results]})"

    def chunks(self, operands: Sequence[Tensor], count: int | None = None) -> Iterator[Sequence[Tensor]]:
        rows = operands[0].shape[:-1].numel()
        count = count or min(max(rows // self.least_rows, 1), MAX_CHUNKS)
        parts = (
            x.reshape(form.with_tokens(rows)).tensor_split(count) if form.leading else [x] * count
            for x, form in zip(operands, self.operands, strict=True)
        )
        return zip(*parts, strict=True)

    def run(self, chunk: Sequence[Tensor]) -> list[Tensor]:
        values: dict[int, Tensor] = dict(enumerate(chunk))
        for at, (op, read) in enumerate(self.steps):
            args, kwargs = op.arguments([values[number] for number in read])
            values[len(chunk) + at] = op.target(*args, **kwargs)
            wanted = {number for _, later in self.steps[at + 1 :] for number in later} | dict(self.results).keys()
            values = {number: x for number, x in values.items() if number in wanted}
        return [values[number] for number, _ in self.results]

    def joined(self, by_chunk: Sequence[Sequence[Tensor]], leading: Sequence[int]) -> tuple[Tensor, ...]:
        def join(form: Form, parts: Sequence[Tensor]) -> Tensor:
            if not form.leading:
                return torch.stack([*parts]).sum()
            return torch.cat([*parts]).view(*(leading if form.leading == len(leading) else [-1]), *form.tail)

        return tuple(join(form, parts) for (_, form), *parts in zip(self.results, *by_chunk, strict=True))

    def at_once(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return self.joined([*map(self.run, self.chunks(operands, 1))], operands[0].shape[:-1])


class _Scores(_torch.Function):
    """Saves only its operands."""

    @staticmethod
    def forward(ctx: _torch.Context, *args: Any) -> tuple[Tensor, ...]:
        *operands, scoring, differentiable = args
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.scoring = scoring
        results = [
            x.detach() for x in scoring.joined([*map(scoring.run, scoring.chunks(operands))], operands[0].shape[:-1])
        ]
        ctx.mark_non_differentiable(*(x for x, flows in zip(results, differentiable, strict=True) if not flows))
        return tuple(results)

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        scoring, operands = ctx.scoring, ctx.saved_tensors
        with without_autocast(operands[0].device.type):
            if torch.is_grad_enabled():
                return differentiable_gradients(ctx, scoring.at_once, operands, *grads)
            return *_gradients(scoring, operands, ctx.needs_input_grad, grads), None, None


def _gradients(
    scoring: Scoring, operands: Sequence[Tensor], needed: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A weight's are added up in fp32 or wider."""
    terms: dict[int, list[Tensor]] = {at: [] for at in range(len(operands)) if needed[at]}
    start, rows = 0, operands[0].shape[:-1].numel()
    for chunk in scoring.chunks(operands):
        leaves, own = (
            [x.detach().requires_grad_(at in terms) for at, x in enumerate(chunk)],
            slice(start, start + len(chunk[0])),
        )
        with torch.enable_grad():
            ends = [
                (result, grad.reshape(form.with_tokens(rows))[own] if form.leading else grad)
                for result, (_, form), grad in zip(scoring.run(leaves), scoring.results, grads, strict=True)
                if grad is not None and result.requires_grad
            ]
        if not ends:
            break
        results, upstream = zip(*ends, strict=True)
        found = torch.autograd.grad(results, [leaves[at] for at in terms], upstream, allow_unused=True)
        for (at, parts), grad in zip(terms.items(), found, strict=True):
            if grad is not None and parts and not scoring.operands[at].leading:
                parts[0].add_(grad)
            elif grad is not None:
                parts.append(grad if scoring.operands[at].leading else grad.to(wide_dtype(grad), copy=True))
        start = own.stop
    whole = {at: parts[0] if len(parts) == 1 else torch.cat(parts) for at, parts in terms.items() if parts}
    return [whole[at].reshape(x.shape).to(x.dtype) if at in whole else None for at, x in enumerate(operands)]


def head_scores(scoring: Scoring, differentiable: Sequence[bool], *operands: Tensor) -> Any:
    """`differentiable` says which results get a gradient."""
    results = (
        scoring.at_once(*operands) if _torch.is_transforming() else _Scores.apply(*operands, scoring, differentiable)
    )
    return results[0] if len(results) == 1 else results
