"""The one all-to-all of rows. It takes tokens to their experts, and packed tokens, keys and rows to their ranks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.derivatives import linear_map


def start_rows(group: Group, sends: Sequence[int], receives: Sequence[int], x: Tensor) -> Callable[[], Tensor]:
    """Starts an all-to-all of rows, outside autograd, and gives the function that waits for it.

    `sends` and `receives` count the rows for each rank. Its transpose is the same with the two swapped.
    """
    shape, width = x.shape[1:], math.prod(x.shape[1:])
    pending = group.all_to_all(x.contiguous().view(-1), [n * width for n in sends], [n * width for n in receives])
    return lambda: pending.wait().view(sum(receives), *shape)


def all_to_all(x: Tensor, group: Group, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
    """With derivatives of any order."""
    exchange = _Exchange(group, sends, receives)
    return linear_map(x, exchange.there, exchange.back)


def start_all_to_all(x: Tensor, group: Group, sends: Sequence[int], receives: Sequence[int]) -> Callable[[], Tensor]:
    """`all_to_all` in two halves. What runs before the wait overlaps it in both passes."""
    if _torch.is_transforming():
        result = all_to_all(x, group, sends, receives)
        return lambda: result
    exchange = _Exchange(group, sends, receives)
    link = _StartRows.apply(x, exchange)
    return lambda: _FinishRows.apply(link, exchange)


def moved_rows(x: Tensor, held: Sequence[range], needed: Sequence[range], group: Group) -> Tensor:
    """The range of rows that this rank needs, from the ranks that hold them. Several may need the same rows."""

    def overlap(a: range, b: range) -> range:
        return range(max(a.start, b.start), max(min(a.stop, b.stop), a.start, b.start))

    mine = held[group.index]
    going = [overlap(mine, each) for each in needed]
    if any(a.stop != b.start for a, b in itertools.pairwise(needed)) or sum(map(len, going)) != len(mine):
        x = torch.cat([x[span.start - mine.start : span.stop - mine.start] for span in going if span] or [x[:0]])
    return all_to_all(x, group, [*map(len, going)], [len(overlap(each, needed[group.index])) for each in held])


class _Exchange:
    """One all-to-all. `waits` has the function that ends it, in either pass, while it is in flight."""

    def __init__(self, group: Group, sends: Sequence[int], receives: Sequence[int]) -> None:
        self.start = functools.partial(start_rows, group, sends, receives)
        self.start_back = functools.partial(start_rows, group, receives, sends)
        self.waits: list[Callable[[], Tensor]] = []

    def there(self, x: Tensor) -> Tensor:
        return self.start(x)()

    def back(self, x: Tensor) -> Tensor:
        return self.start_back(x)()


class _StartRows(_torch.Function):
    """Returns an empty tensor, which orders `_FinishRows` before this in backward."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        exchange.waits.append(exchange.start(x))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: _torch.Context, link: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.waits.pop()(), None


class _FinishRows(_torch.Function):
    """Its backward starts the transpose."""

    @staticmethod
    def forward(ctx: _torch.Context, link: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.waits.pop()().detach()

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor, None]:
        exchange = ctx.exchange
        if torch.is_grad_enabled():
            result = linear_map(grad, exchange.back, exchange.there)
            exchange.waits.append(lambda: result)
        else:
            exchange.waits.append(exchange.start_back(grad))
        return torch.empty(0, dtype=grad.dtype, device=grad.device), None
