"""Ring attention. A rank holds its own block of the sequence, one that it works on, and one that is on its way.

Only the part of a block that the mask leaves open travels, so a sliding window or a document mask saves traffic as
well as work. `ring_schedule.py` says who computes what.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.attention import attention
from autopar.runtime.kernels.attention_tiles import tile_backward, tile_forward, wide
from autopar.runtime.kernels.derivatives import differentiable_gradients, joined
from autopar.runtime.kernels.ring_schedule import Task, Tile, Tiles, own_tiles, steps_of

Sides = tuple[Sequence[Tensor], Sequence[Tensor]]  # tensors that go with the queries, and those that go with the keys
_QUERIES, _KEYS = range(2)
Wait = Callable[[], list[Tensor]]
_Return = tuple[int, Tile | None, Wait]  # a side, the tile that it was lent for, and its results on their way
# A query whose whole mask lies below this loses its scores to rounding. Tiles cannot repeat that.
_SWAMPING = -1e3


class Ring(NamedTuple):
    """An attention's settings, and where each rank's queries and keys start."""

    query_edges: Sequence[int]
    key_edges: Sequence[int]
    causal: bool
    scale: float | None


class _ReadMask(NamedTuple):
    """A mask with its open tiles."""

    mask: Tensor | None
    ring: Ring
    tiles: Tiles | None


def _part(x: Tensor, span: range, dim: int = 2) -> Tensor:
    return x.narrow(dim, span.start, len(span))


def _lengths(edges: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(edges)]


def _bounds(is_open: Tensor) -> list[Tensor]:
    """The first true entry of a vector, and the one past its last."""
    closed = is_open.logical_not().long()
    return [closed.cumprod(0).sum(), len(closed) - closed.flip(0).cumprod(0).sum()]


def _open_tiles(mask: Tensor | None, ring: Ring, group: Group) -> Tiles | None:
    """None if the mask is beyond tiles. With a mask the host has to read which are open, on all ranks alike."""
    queries, keys, size = _lengths(ring.query_edges), _lengths(ring.key_edges), group.size
    bounds = None
    if mask is not None:
        is_open = (mask > -math.inf).any(0).any(0)
        blocks = is_open.split(keys, 1)
        top = mask.amax(-1)
        own = [each for block in blocks for dim in (1, 0) for each in _bounds(block.any(dim))]
        own.append(((top < _SWAMPING) & (top > -math.inf)).sum())
        bounds = group.all_gather(torch.stack(own), [len(own)] * size).wait().view(size, -1)
    if bounds is None or isinstance(bounds, _torch.FakeTensor):  # a dry run takes a mask to leave all open
        return [
            [Tile(range(q), range(k * (j <= i or not ring.causal)), ring.causal and i == j) for j, k in enumerate(keys)]
            for i, q in enumerate(queries)
        ]
    rows = bounds.tolist()
    if any(row[-1] for row in rows):
        return None
    return [[Tile(range(*row[j : j + 2]), range(*row[j + 2 : j + 4])) for j in range(0, 4 * size, 4)] for row in rows]


class _Sweep:
    """One pass over a rank's tiles, forward or backward.

    `compute` takes a tile's two sides, its mask and its causality, and gives results for both sides that are laid out
    `like` these. `absorb` takes a side's number, a span of it and such results, on the rank that holds that span.
    """

    def __init__(
        self, blocks: _Blocks, sides: Sides, compute: Callable[..., Sides], like: Sides, absorb: Callable[..., None]
    ) -> None:
        self._tiles, self._mask, self._ring, self._group = blocks
        self._sides, self._compute, self._like, self._absorb = sides, compute, like, absorb

    def run(self) -> None:
        """Each step's block sets out a step early, and its results return during the next."""
        me, steps = self._group.index, [*steps_of(self._tiles).items()]
        early, late = own_tiles(self._tiles[me][me])
        lendings = (self._lend(*step) for step in steps)
        coming, returning = next(lendings, list), list[_Return]()
        for tile in early:
            self._work(tile, me)
        for distance, tasks in steps:
            borrowed, coming = coming(), next(lendings, list)
            (tile, borrows_queries), results = tasks[me], None
            if tile:
                side = _QUERIES if borrows_queries else _KEYS
                results = self._work(tile, (me - distance) % self._group.size, side, borrowed)
            del borrowed
            self._take_back(returning)
            returning = self._give_back(distance, tasks, results)
        for tile in late:
            self._work(tile, me)
        self._take_back(returning)

    def _work(self, tile: Tile, other: int, side: int | None = None, borrowed: Sequence[Tensor] = ()) -> Any:
        """Computes a tile with the `side` that is borrowed from an `other` rank, and returns that side's results."""
        queries, keys = (borrowed if at == side else self._own(at, tile) for at in (_QUERIES, _KEYS))
        count = len(self._sides[_QUERIES])
        mask = queries[count:] if side == _QUERIES else self._mask_of(tile, other)
        results = self._compute(*queries[:count], *keys, mask[0] if mask else None, tile.causal)
        for at in {_QUERIES, _KEYS} - {side}:
            self._absorb(at, tile.span(at), results[at])
        return None if side is None else results[side]

    def _own(self, side: int, tile: Tile) -> list[Tensor]:
        return [_part(x, tile.span(side)) for x in self._sides[side]]

    def _mask_of(self, tile: Tile, key_rank: int) -> list[Tensor]:
        if self._mask is None:
            return []
        first = self._ring.key_edges[key_rank] + tile.keys.start
        return [_part(self._mask, tile.queries).narrow(3, first, len(tile.keys))]

    def _moves(self, distance: int, tasks: Sequence[Task]) -> Iterator[tuple[int, Tile | None, Tile | None]]:
        """For each side that travels in a step: its number, and the tiles that this rank lends and borrows it for."""
        me, size = self._group.index, self._group.size
        for side in (_QUERIES, _KEYS):
            tiles = [task.tile if task.tile and task.borrows_queries == (side == _QUERIES) else None for task in tasks]
            if any(tiles):
                yield side, tiles[(me + distance) % size], tiles[me]

    def _lend(self, distance: int, tasks: Sequence[Task]) -> Wait:
        """Queries take their part of the mask along."""
        waits, borrower = [], (self._group.index + distance) % self._group.size
        for side, lent, borrowed in self._moves(distance, tasks):
            like, going = [*self._sides[side]], self._own(side, lent) if lent else []
            shapes = [_resized(x, borrowed.span(side)) for x in like] if borrowed else []
            if side == _QUERIES and self._mask is not None:
                like.append(self._mask)
                going += self._mask_of(lent, borrower) if lent else []
                shapes += [(*self._mask.shape[:2], len(borrowed.queries), len(borrowed.keys))] if borrowed else []
            waits.append(self._shift(going, like, shapes, distance))
        return lambda: [x for wait in waits for x in wait()]

    def _give_back(self, distance: int, tasks: Sequence[Task], results: Sequence[Tensor] | None) -> list[_Return]:
        returning = []
        for side, lent, borrowed in self._moves(distance, tasks):
            shapes = [_resized(x, lent.span(side)) for x in self._like[side]] if lent else []
            going = results if borrowed and results else []
            returning.append((side, lent, self._shift(going, self._like[side], shapes, -distance)))
        return returning

    def _take_back(self, returning: Sequence[_Return]) -> None:
        for side, lent, wait in returning:
            results = wait()
            if lent:
                self._absorb(side, lent.span(side), results)

    def _shift(self, xs: Sequence[Tensor], like: Sequence[Tensor], shapes: Sequence[Sequence[int]], by: int) -> Wait:
        """Start sending `xs`, if any, `by` places on, and receiving tensors of these `shapes`, if any."""
        pendings = []
        for number, kind in enumerate(like):
            x = xs[number].contiguous().view(-1) if xs else kind.new_empty(0)
            pendings.append(self._group.shift(x, math.prod(shapes[number]) if shapes else 0, by))

        def wait() -> list[Tensor]:
            arrived = [each.wait() for each in pendings]
            return [x.view(shape) for x, shape in zip(arrived, shapes, strict=False)]

        return wait


class _Blocks(NamedTuple):
    """What both passes know of the ring."""

    tiles: Tiles
    mask: Tensor | None
    ring: Ring
    group: Group


def _resized(x: Tensor, span: range) -> tuple[int, ...]:
    return *x.shape[:2], len(span), *x.shape[3:]


def _scale(query: Tensor, ring: Ring) -> float:
    return query.shape[-1] ** -0.5 if ring.scale is None else ring.scale


class _RingAttention(_torch.Function):
    """Saves the rank's own blocks alone."""

    @staticmethod
    def forward(
        ctx: _torch.Context, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *constants: Any
    ) -> Tensor:
        tiles, ring, group = ctx.constants = constants
        rows, heads, length, _ = query.shape
        # Positions come before heads in memory, as in torch's own kernels, so merging the heads copies nothing.
        total = query.new_zeros(rows, length, heads, value.shape[-1], dtype=wide(query.dtype)).transpose(1, 2)
        log_sum = total.new_full((rows, heads, length), -math.inf)

        def merge(side: int, span: range, results: Sequence[Tensor]) -> None:
            if results:
                out, own = results[0], _part(log_sum, span)
                _part(total, span).lerp_(out.to(total.dtype), (results[1] - own).sigmoid_().nan_to_num_(0)[..., None])
                own.copy_(own.logaddexp(results[1]))

        def compute(q: Tensor, k: Tensor, v: Tensor, own_mask: Tensor | None, causal: bool) -> Sides:
            return tile_forward(q, k, v, own_mask, causal, _scale(query, ring)), ()

        like: Sides = [total[:, :, :0].to(query.dtype), log_sum], []
        _Sweep(_Blocks(tiles, mask, ring, group), ([query], [key, value]), compute, like, merge).run()
        out = total.to(query.dtype).detach()
        ctx.save_for_backward(query, key, value, mask, out, log_sum.masked_fill_(log_sum == -math.inf, 0))
        return out

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, mask, out, log_sum), (tiles, ring, group) = ctx.saved_tensors, ctx.constants
        if torch.is_grad_enabled():
            plain = functools.partial(_gathering, mask=mask, ring=ring, group=group)
            return differentiable_gradients(ctx, plain, (query, key, value), grad)
        like = [query], [key, value]
        sums = [[torch.zeros_like(x, dtype=wide(x.dtype)) for x in side] for side in like]

        def compute(*xs: Any) -> Sides:
            grads = functools.partial(tile_backward, scale=_scale(query, ring))(*xs)
            return grads[:1], grads[1:]

        def add(side: int, span: range, grads: Sequence[Tensor]) -> None:
            for total, term in zip(sums[side], grads, strict=True):
                _part(total, span).add_(term)

        _Sweep(_Blocks(tiles, mask, ring, group), ([query, grad, out, log_sum], [key, value]), compute, like, add).run()
        return *(x.to(query.dtype) for side in sums for x in side), None, None, None, None


def _gathering(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, ring: Ring, group: Group) -> Tensor:
    """The reference kernel, which holds all keys and values."""
    key, value = (joined(x, 2, _lengths(ring.key_edges), group) for x in (key, value))
    if not query.numel():
        return query.sum(-1, keepdim=True) * value.sum((1, 2), keepdim=True) + key.sum()
    first = ring.query_edges[group.index]
    return attention(
        query, key, value, mask, 0.0, ring.causal, scale=ring.scale, first_head=None, heads_per_key=1, first_query=first
    )


def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, ring: Ring, group: Group, read: list[_ReadMask]
) -> Tensor:
    """The mask has this rank's queries, and all keys. The layers of a step share what the host has `read` of it."""
    if _torch.is_transforming():
        return _gathering(query, key, value, mask, ring, group)
    given = mask
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = query.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
        mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, query.shape[2], ring.key_edges[-1])
    known = next((each for each in read if each.mask is given and each.ring == ring), None)
    if known is None:
        known = _ReadMask(given, ring, _open_tiles(mask, ring, group))
        read[:] = *read[-1:], known  # layers with a window may take turns with others
    if known.tiles is None:
        return _gathering(query, key, value, mask, ring, group)
    return _RingAttention.apply(query, key, value, mask, known.tiles, ring, group)
