"""The messages by which data-parallel ranks balance the tokens of their own batches. See `runtime/packing/balance.py`.

It takes a call that every rank makes and goes back through. Ranks whose graphs or weights differ keep their tokens.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.comm.world import World
from autopar.runtime.kernels.all_to_all import start_rows
from autopar.runtime.kernels.derivatives import linear_map
from autopar.runtime.kernels.packed import on_device
from autopar.runtime.local.unsharder import Unsharder
from autopar.runtime.packing.arrangement import Arrangement
from autopar.runtime.packing.balance import Assignment, Load, RankOffer, assign, assignment_for
from autopar.runtime.params.tensor import ParallelTensor
from autopar.util.checksums import joint_checksum

_MOST_RANKS = 8  # that balance one another. They are neighbours, so they usually share a host.


def balancing_size(num_ranks: int) -> int:
    return max(size for size in range(1, _MOST_RANKS + 1) if num_ranks % size == 0)


class Balancer:
    """For one model, where no axis splits it."""

    def __init__(self, world: World, unsharder: Unsharder) -> None:
        self._world, self._unsharder = world, unsharder
        size = balancing_size(world.size)
        self._members = range(first := world.index // size * size, first + size)
        self.is_due = False  # the other ranks may be waiting for this one's offer

    @functools.cached_property
    def _group(self) -> Group:
        world, size = self._world, len(self._members)
        if size == world.size:
            return world.group(world.everyone.axes, "balancing tokens")
        mesh = _torch.mesh_without_groups(world.device.type, world.device_mesh.mesh.reshape(-1, size))
        return world.arranged((world.size // size, size), mesh).group((1,), "balancing tokens")

    def decline(self) -> None:
        """For a call that has no tokens to offer."""
        if self.is_due:
            self.is_due = False
            self._unsharder.meet(None)

    def balance(
        self, graph: Hashable, loads: Sequence[Load], arrangements: Sequence[Arrangement], read: Sequence[Tensor]
    ) -> None:
        """There is a load for each microbatch's arrangement. The tokens' operators `read` these weights and buffers."""
        self.is_due = False
        everyone = self._unsharder.meet(pickle.dumps(RankOffer(graph, [*loads])))
        if not everyone or not all(everyone[at] for at in self._members):
            return
        offers: list[RankOffer] = [pickle.loads(everyone[at] or b"") for at in self._members]
        if len({(offer.graph, len(offer.loads)) for offer in offers}) > 1:
            return
        by_microbatch = [*zip(*(offer.loads for offer in offers), strict=True)]
        answers = [*map(assign, by_microbatch)]
        if not any(answers) or not self._are_equal(read):
            return
        for arrangement, of_ranks, ranks in zip(arrangements, by_microbatch, answers, strict=True):
            if ranks and (packing := arrangement.packing).balanced:
                num_own = arrangement.num_packed(packing.balanced)
                assignment = assignment_for(self._group.index, of_ranks, ranks, num_own, len(packing.masks))
                await_others = functools.partial(self._unsharder.await_ranks, self._members)
                exchange = _BatchExchange(assignment, self._group, await_others, self._unsharder.exchanges)
                arrangement.take_on(assignment, exchange)

    def _are_equal(self, tensors: Sequence[Tensor]) -> bool:
        """As under DDP, a rank may have changed its buffers or its whole weights by itself."""
        is_one_model = self._unsharder.is_sharded
        own = [_torch.local_tensor(x) for x in tensors if not (is_one_model and isinstance(x, ParallelTensor))]
        if not own:
            return True
        with _torch.real_tensors(), self._world.running_collectives():
            total = joint_checksum(own, torch.zeros(1, dtype=torch.int64, device=self._world.device))
            return len(set(self._group.all_gather(total, [1] * self._group.size).wait().tolist())) == 1


class _BatchExchange:
    """The all-to-alls of one batch. Each runs once: a recomputation reuses what has been received."""

    def __init__(
        self, assignment: Assignment, group: Group, await_others: Callable[[], None], nodes: weakref.WeakSet[object]
    ) -> None:
        """`nodes` collects the autograd nodes whose all-to-all is still to come."""
        self._routes, self._group, self._await_others, self._nodes = assignment[:2], group, await_others, nodes
        device = group.network.device
        self._indices = [(on_device(x.sent, device), on_device(x.places, device)) for x in self._routes]
        self._received: dict[int, Tensor] = {}
        self._own_nodes: dict[int, weakref.ref[object]] = {}

    def __call__(self, rows: Tensor, number: int, combines: bool) -> Tensor:
        route, (sent, places) = self._routes[combines], (x.to(rows.device) for x in self._indices[combines])

        def there(x: Tensor) -> Tensor:
            if number not in self._received:
                self._received[number] = self._send(x, route.sends, route.receives)
            return self._received[number]

        def back(grad: Tensor) -> Tensor:
            self._nodes.discard(self._own_nodes[number]())
            return self._send(grad, route.receives, route.sends)

        received = linear_map(rows.index_select(0, sent), there, back)
        if received.grad_fn and number not in self._own_nodes:
            self._own_nodes[number] = weakref.ref(received.grad_fn)
            self._nodes.add(received.grad_fn)
        return torch.cat([rows, received]).index_select(0, places)

    def _send(self, x: Tensor, sends: Sequence[int], receives: Sequence[int]) -> Tensor:
        self._await_others()
        return start_rows(self._group, sends, receives, x.detach().to(self._group.network.device))().to(x.device)
