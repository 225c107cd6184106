"""batch="per_rank": joins the ranks' rows into one batch, and hands each rank its rows of the outputs."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.errors import RankError
from autopar.ir.layout import Shape, Split, local_shape, replicated
from autopar.runtime.call.inputs import as_dtensor, input_checksums
from autopar.runtime.comm.world import World
from autopar.runtime.kernels.all_to_all import moved_rows
from autopar.runtime.kernels.derivatives import linear_map, summed
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.step import Step
from autopar.util.strides import order_of

_MAX_COMPARED = 1 << 20  # elements; a larger input is taken to differ between the ranks
_MAX_KNOWN = 4096


def _has_rows(x: Tensor) -> bool:
    return x.ndim > 0 and x.layout is torch.strided and not isinstance(x, DTensor)


class Rows:
    """The batch of one call. An input may hold rows if on every rank it is as long as that rank's batch.

    That length is taken from the first input that differs between the ranks, or else from the first of all.
    """

    def __init__(
        self, world: World, tensors: Sequence[Tensor], names: Sequence[str], activity: str, known: set[tuple[str, str]]
    ) -> None:
        """`known` collects the inputs that have differed. Comparing one on a GPU again would make the host wait."""
        self._world = world
        types = [f"{x.dtype} {('rows', *x.shape[1:]) if x.ndim else ()}" for x in tensors]
        outline = dict(zip(names, types, strict=True))
        plain = [at for at, x in enumerate(tensors) if _has_rows(x)]
        small = [at for at in plain if tensors[at].numel() <= _MAX_COMPARED and (names[at], types[at]) not in known]
        sums = dict(zip(small, input_checksums([tensors[at] for at in small]), strict=True))
        mine = [(len(tensors[at]), sums.get(at, world.index)) for at in plain]
        everyone = world.exchange_status(
            activity, (zlib.crc32(repr(outline).encode()), mine, [*map(order_of, tensors)])
        )
        if len({digest for digest, *_ in everyone}) > 1:
            world.require_same(outline, _explain)
            raise RankError("The ranks passed their arguments in different orders.")
        lengths = {at: [theirs[number][0] for _, theirs, _ in everyone] for number, at in enumerate(plain)}
        differing = [
            at for number, at in enumerate(plain) if any(theirs[number] != mine[number] for _, theirs, _ in everyone)
        ]
        if not world.direct and len(known) < _MAX_KNOWN:
            known.update((names[at], types[at]) for at in differing)
        self.counts = lengths[(differing or plain)[0]] if plain else [0] * world.size
        self.total = sum(self.counts)
        self.orders = everyone[self.counts.index(max(self.counts))][2]  # a rank with one row or none may show none
        self.candidates = tuple(at for at in plain if lengths[at] == self.counts)  # by position among the inputs
        self.equal = tuple(at for at in self.candidates if at not in differing)  # on all ranks
        self.joined = self.candidates
        coordinates = itertools.product(*map(range, world.mesh))
        layout = (Split(0),) * len(world.mesh)
        self._even_counts = [local_shape(layout, (self.total,), world.mesh, at)[0] for at in coordinates]

    def join(self, x: Tensor) -> Tensor:
        """Tokens, labels and masks are small, so every rank gets them whole. Anything else stays sharded."""
        world, shape = self._world, (self.total, *x.shape[1:])
        x = x.to(world.device)
        if x.is_floating_point() or x.is_complex():
            part = _regrouped(x, world, self.counts, self._even_counts, world.size)
            return as_dtensor(world, part, (Split(0),) * len(world.mesh), shape)
        counts = [count * math.prod(shape[1:]) for count in self.counts]
        return world.everyone.all_gather(x.reshape(-1), counts).wait().view(shape)

    @property
    def is_even(self) -> bool:
        return self.counts == self._even_counts

    def _per_row(self, shape: Shape) -> int:
        return shape[0] // self.total if self.total else 1

    def own_shape(self, shape: Shape) -> Shape:
        return self.counts[self._world.index] * self._per_row(shape), *shape[1:]

    def own(self, part: Tensor, shape: Shape) -> Tensor:
        """This rank's rows of an evenly sharded output of `shape`. Their gradients are averaged over the ranks."""
        per_row = self._per_row(shape)
        even, counts = ([count * per_row for count in side] for side in (self._even_counts, self.counts))
        return _regrouped(part, self._world, even, counts, 1 / self._world.size)

    def own_of_whole(self, step: Step, whole: Tensor, name: str) -> Tensor:
        """As `own`, for an output that is replicated."""
        mesh, shape = self._world.mesh, tuple(whole.shape)
        move = Move.between(replicated(mesh), (Split(0, 1, self._per_row(shape)),) * len(mesh), shape, mesh)
        return self.own(LocalReshard([move], name)(step, whole), shape)

    def shared(self, whole: Tensor) -> Tensor:
        """An output without rows, such as the loss. Ranks may use it differently, so its gradient is averaged too."""
        everyone = self._world.everyone
        return (
            linear_map(whole, Tensor.detach, lambda x: summed(x, everyone) / everyone.size)
            if whole.requires_grad
            else whole
        )


def _explain(first: dict[str, str], other: dict[str, str], rank: int) -> str:
    if first.keys() != other.keys():
        return f"The first rank passed the inputs {[*first]}, but rank {rank} passed {[*other]}."
    name = next(name for name in first if first[name] != other[name])
    return (
        f"{name} is {first[name]} on the first rank, but {other[name]} on rank {rank}. Only the number of rows may "
        'differ: pad every rank\'s batch to one length, for example with padding="max_length", or pass '
        'batch="local".'
    )


def _regrouped(x: Tensor, world: World, old: list[int], new: list[int], gradient_scale: float) -> Tensor:
    """Moves rows between ranks, from `old` counts to `new`, and scales the gradient on its way back."""
    if old != new:
        held, needed = (
            [range(*span) for span in itertools.pairwise([0, *itertools.accumulate(side)])] for side in (old, new)
        )
        x = moved_rows(x, held, needed, world.everyone)
    return linear_map(x, Tensor.detach, lambda grad: grad * gradient_scale)
