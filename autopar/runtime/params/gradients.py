"""The one way in which parameters' gradients are reduced.

A graph's bucket, a unit under batch="local", a gradient that `no_sync` has held and one from outside the model each
decide when a `Reduction` starts, and what this rank's terms are.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import Layout
from autopar.runtime.comm.collectives import Communicator
from autopar.runtime.comm.copies import Copier
from autopar.runtime.comm.transfer import PendingBatch, Transfer
from autopar.runtime.params.shards import Shards

_SUMS: weakref.WeakValueDictionary[Hashable, GradientSum] = weakref.WeakValueDictionary()


class Reduction:
    """Gradients on their way: through their collectives, and to the host if there is a `copier`."""

    def __init__(
        self,
        network: Communicator,
        transfers: Sequence[Transfer],
        terms: Sequence[Tensor],
        label: str,
        copier: Copier | None = None,
        owned: Sequence[bool] = (),
        divisor: int = 1,
    ) -> None:
        """`owned` says of each term whether nothing else holds it. By default, something does.

        As under DDP, the `divisor` comes before an all-reduce. Then no work is left for after the last one.
        """
        owned = owned or [False] * len(terms)
        self._copier = copier
        self._is_own = [  # a new sparse gradient may hold the values of another
            each.communicates or (is_owned and not x.is_sparse)
            for is_owned, each, x in zip(owned, transfers, terms, strict=True)
        ]
        self._pending = PendingBatch(network, transfers, terms, label, all(owned), divisor)
        self._divisor = divisor
        numbers = range(len(terms)) if divisor > 1 else ()
        self._undivided = [n for n in numbers if terms[n].is_sparse or not transfers[n].begins_with_all_reduce]
        self._downloaded: torch.Event | None = None

    @staticmethod
    def of(
        parameters: Sequence[Shards],
        terms: Sequence[Tensor],
        layouts: Sequence[Layout],
        label: str,
        copier: Copier | None = None,
        owned: bool = False,
    ) -> Reduction:
        """From terms in these `layouts` to those of their parameters."""
        world = parameters[0].store.world
        pairs = zip(layouts, parameters, strict=True)
        transfers = [Transfer.between(layout, p.layout, p.shape, world.mesh) for layout, p in pairs]
        return Reduction(world, transfers, terms, label, copier, [owned] * len(terms))

    def _finish(self) -> list[Tensor]:
        sums = self._pending.wait()
        if not self._copier or self._undivided:
            sums = [*map(_unshared, sums, self._is_own)]
        if self._undivided:
            _torch.divide_all([sums[number] for number in self._undivided], self._divisor)
        if self._copier and sums:
            sums, self._downloaded = self._copier.download(sums)
        return sums

    def wait(self) -> list[Tensor]:
        """This rank's parts, which share memory with nothing else."""
        sums = self._finish()
        if self._downloaded:
            self._downloaded.synchronize()
        return sums

    def wait_for(self, parameters: Sequence[Shards]) -> list[Shards]:
        """As `wait`, laid out like the `parameters`. The host waits for a copy only when it reads one."""
        grads = [p.like(from_start(x)) for p, x in zip(parameters, self._finish(), strict=True)]
        for grad in grads if self._downloaded else ():
            grad.arrive_with(self._downloaded)
        return grads


def _unshared(grad: Tensor, is_own: bool) -> Tensor:
    """Autograd keeps a new DTensor as `.grad` without looking inside, so its data must be shared with nothing."""
    if grad.is_sparse:
        return grad if is_own else grad.clone()
    return grad.contiguous() if is_own else grad.clone(memory_format=torch.contiguous_format)


def from_start(part: Tensor) -> Tensor:
    """The same memory, in a storage that begins with it. A view into a bucket would be pickled with all of it."""
    return torch.from_dlpack(torch.to_dlpack(part)) if not part.is_sparse and part.storage_offset() else part


class GradientSum:
    """Where a backward pass goes through several calls of the model, their terms are added before they are reduced."""

    def __init__(self) -> None:
        self._nodes: weakref.WeakSet[_torch.Context] = weakref.WeakSet()
        # By backward pass, since one may run within another: how many nodes are still to come, and the sums so far.
        self._waiting: dict[int, tuple[int, Sequence[Tensor | None]]] = {}

    @classmethod
    def joined_by(cls, node: _torch.Context, key: Hashable) -> GradientSum:
        """The sum for the terms that `key` names. It lasts as long as one of its nodes holds it."""
        total = _SUMS.setdefault(key, cls())
        total._nodes.add(node)
        return total

    def add(self, node: _torch.Context, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """The last of the pass's nodes gets all their gradients, and the others none."""
        if earlier := self._waiting.pop(_torch.backward_pass(), None):
            count, pairs = earlier[0], zip(earlier[1], grads, strict=True)
            grads = [a if b is None else b if a is None else a + b if b.is_sparse else b + a for a, b in pairs]
        else:
            count = 1 + sum(each is not node and _torch.will_run(each) for each in self._nodes)
        if count == 1:
            return grads
        self._waiting[_torch.backward_pass()] = count - 1, grads
        return [None] * len(grads)
