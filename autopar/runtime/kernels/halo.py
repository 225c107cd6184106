"""Operators that slide a window, on an input that is split in space. Only the faces of the cuts travel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar._torch import tree_leaves
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.derivatives import linear_map


class Slab(NamedTuple):
    """What one rank computes along a cut dimension. It has one entry of zeros if that is nothing."""

    start: int = 0  # of the input that the operator runs on, which may reach past the tensor's ends
    stop: int = 1
    first_read: int = 0  # of the part that affects the rank's results. Zeros stand for the rest.
    end_read: int = 0
    skip: int = 0  # so many of the operator's results come before the rank's own
    count: int = 0  # type: ignore[assignment]


class HaloSplit(NamedTuple):
    """A split dimension, counted from the end: where each rank's input starts, and each rank's slab."""

    dim: int
    edges: Sequence[int]
    slabs: Sequence[Slab]

    def parts(self, reader: int) -> list[range]:
        """The entries that a rank reads from each of the ranks."""
        slab = self.slabs[reader]
        spans = zip(self.edges, self.edges[1:], strict=False)
        return [range(max(start, slab.first_read), min(stop, slab.end_read)) for start, stop in spans]

    def is_own(self, rank: int) -> bool:
        return self.slabs[rank][:2] == (self.edges[rank], self.edges[rank + 1])


Cuts = Sequence[tuple[HaloSplit, Group]]


def _sized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if at == dim else other for at, other in enumerate(shape, -len(shape))]


def _with_halo(x: Tensor, cut: HaloSplit, group: Group) -> Tensor:
    """This rank's slab."""
    me, dim, ranks = group.index, cut.dim, range(group.size)
    travels = any(part for reader in ranks for owner, part in enumerate(cut.parts(reader)) if owner != reader)
    if not travels and cut.is_own(me):
        return x
    slab = cut.slabs[me]
    # The slices of `x` that each rank reads, and the slices of the slab that each rank holds.
    given = [(part.start - cut.edges[me], len(part)) for part in (cut.parts(reader)[me] for reader in ranks)]
    taken = [(part.start - slab.start, len(part)) for part in cut.parts(me)]

    def move(x: Tensor, sources: Any, targets: Any, length: int) -> Tensor:
        """Slices may overlap, so those that arrive are added up."""
        face, result = math.prod(_sized(x.shape, dim, 1)), x.new_empty(_sized(x.shape, dim, length))
        going, coming = ([0 if at == me else size for at, (_, size) in enumerate(side)] for side in (sources, targets))
        if travels:
            faces = [x.narrow(dim, *sources[at]).reshape(-1) for at in ranks if going[at]]
            sends, receives = ([size * face for size in side] for side in (going, coming))
            pending = group.among_few(torch.cat(faces) if faces else x.new_empty(0), sends, receives, "halo_exchange")
        start, size = targets[me] if targets[me][1] else (0, 0)
        result.narrow(dim, 0, start).zero_()
        result.narrow(dim, start + size, length - start - size).zero_()
        if size:
            result.narrow(dim, start, size).copy_(x.narrow(dim, *sources[me]))
        for at, part in enumerate(pending.wait().split_with_sizes(receives) if travels else ()):
            if coming[at]:
                result.narrow(dim, *targets[at]).add_(part.view(_sized(x.shape, dim, coming[at])))
        return result

    lengths = slab.stop - slab.start, cut.edges[me + 1] - cut.edges[me]
    return linear_map(x, lambda x: move(x, given, taken, lengths[0]), lambda x: move(x, taken, given, lengths[1]))


def _slab(x: Tensor, cuts: Cuts) -> Tensor:
    """One dimension after another, so that the corners travel with the second."""
    for cut, group in cuts:
        x = _with_halo(x, cut, group)
    return x


def _own_results(result: Tensor, cuts: Cuts) -> Tensor:
    for cut, group in cuts:
        if ((slab := cut.slabs[group.index]).skip, slab.count) != (0, result.shape[cut.dim]):
            result = result.narrow(cut.dim, slab.skip, slab.count)
    return result


def _at_least(x: Tensor, sizes: Sequence[int], cuts: Cuts) -> Tensor:
    """A rank without results still runs the operator, on zeros, so that its backward pass has the same collectives."""
    for cut, group in cuts:
        if not cut.slabs[group.index].count:
            x = x.expand(_sized(x.shape, cut.dim, sizes[cut.dim]))
    return x


def _padded(x: Tensor, dim: int) -> Tensor:
    """With an entry of zeros if it has none in this dimension, which kernels refuse."""
    return x if x.shape[dim] else torch.cat([x, x.new_zeros(_sized(x.shape, dim - x.ndim, 1))], dim)


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any], group_inputs: int, cuts: Cuts
) -> Tensor:
    """`settings` are torch's, up to the output padding. A grouped one has `group_inputs` channels in each group."""
    stride, padding, dilation, transposed, output_padding = settings
    padding, output_padding = [*padding], [*output_padding]
    for cut, _ in cuts:
        padding[cut.dim] = output_padding[cut.dim] = 0
    x = _at_least(
        _slab(x, cuts), [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)], cuts
    )
    groups = x.shape[1] // group_inputs if group_inputs else 1
    num_outputs = weight.shape[1] * groups if transposed else len(weight)
    if not x.shape[1] or not num_outputs:  # this rank has none of the channels
        x, zeros = x.sum(1, keepdim=True), weight.sum((0, 1), keepdim=True)
        result = torch.convolution(x, zeros, None, stride, padding, dilation, transposed, output_padding, 1)
        result = result.expand(-1, num_outputs, *result.shape[2:])
        return _own_results(result if bias is None else result + bias.view(-1, *[1] * len(stride)), cuts)
    result = torch.convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    return _own_results(result, cuts)


def pool(
    function: Callable[..., object], x: Tensor, settings: Sequence[object], whole: Sequence[int], cuts: Cuts
) -> object:
    """`whole` has the input's spatial sizes. The positions of maxima count within those."""
    x = _at_least(_slab(x, cuts), whole, cuts)
    channels = x.shape[(dim := x.ndim - len(whole) - 1)]
    results = function(_padded(x, dim), *settings)
    results = [_own_results(each if channels else each.narrow(dim, 0, 0), cuts) for each in tree_leaves(results)]
    if len(results) == 1:
        return results[0]
    values, positions = results
    starts = {cut.dim: cut.slabs[group.index].start for cut, group in cuts}
    if [*starts] == [-len(whole)]:
        return values, positions + starts[-len(whole)] * math.prod(whole[1:])
    found, step = torch.zeros_like(positions), 1
    for dim in range(-1, -len(whole) - 1, -1):
        found = found + (positions % x.shape[dim] + starts.get(dim, 0)) * step
        positions, step = positions // x.shape[dim], step * whole[dim]
    return values, found


def upsample(
    function: Any, x: Tensor, size: Sequence[int], settings: Sequence[Any], whole: Sequence[int], cuts: Cuts
) -> Tensor:
    """`size` is the whole result's, and `whole` the input's."""
    x, size = _slab(x, cuts), [*size]
    for cut, _ in cuts:
        size[cut.dim] = x.shape[cut.dim] * (size[cut.dim] // whole[cut.dim])
    result = function(_padded(x, 1), size, *settings)
    return _own_results(result if x.shape[1] else result[:, :0], cuts)
