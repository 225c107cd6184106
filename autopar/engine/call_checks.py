"""Checks that all ranks make the same call of a model, and gives them one seed for it."""

from __future__ import annotations

import sys
import weakref
import zlib
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.engine.cache import CachedGraph
from autopar.engine.state import ModuleCall
from autopar.errors import RankError
from autopar.planner.targets import CallKind
from autopar.runtime import rng
from autopar.runtime.call.inputs import input_checksums, is_sharded
from autopar.runtime.comm.control import Posted, SeedForecast
from autopar.runtime.comm.statuses import shared
from autopar.runtime.params.store import ParameterStore
from autopar.util.frames import users_line

_DIVERGED = "have taken different paths, and reached different places"
_OWN_ROWS = 'With batch="global" every rank passes the same whole batch; for rows of its own, pass batch="per_rank".'
_OWN_SHAPES = 'Only inputs with as many rows as the batch are joined. For inputs of any sizes, pass batch="local".'


class CallChecks:
    """For one model. A call waits for the other ranks' status, unless it repeats a graph that all of them have run."""

    def __init__(self, store: ParameterStore) -> None:
        self._store = store
        self._world = world = store.world
        self._identity = world.control.count  # the same on all ranks, and so tells this model from another like it
        self._agreed: weakref.WeakSet[CachedGraph] = weakref.WeakSet()

    def wait(self, activity: str, request: ModuleCall, found: int) -> tuple[set[int], int]:
        """Returns what the ranks have `found` in their caches, and the first rank's seed."""
        world, place = self._world, request.place
        scalars = self._take_scalars()
        digests = (
            input_checksums([*request.call.tensors, *scalars]) if world.size > 1 and request.compares_inputs else []
        )
        described = zlib.crc32(repr((digests, request.numbers, place, self._identity)).encode())
        inputs, serials, seeds = zip(*world.exchange_status(activity, (described, found, rng.peek_seed())), strict=True)
        if len(set(inputs)) > 1:
            self._explain(request.call, scalars, place, users_line(sys._getframe()))
        self._identity = world.control.count
        return set(serials), self._seed_among(seeds)

    def _seed_among(self, seeds: Sequence[int]) -> int:
        return seeds[0]

    def note_agreed(self, graph: CachedGraph) -> None:
        """Call it after `wait`, with the graph that all ranks go on to run."""
        self._agreed.add(graph)
        if graph.program.draws:
            rng.advance()
            self._world.control.seed_forecast = None

    def may_run_ahead(self, request: ModuleCall, graph: CachedGraph) -> bool:
        """A call that a checkpoint may repeat needs the first rank's own seed, which the repeat will find again."""
        if not self._world.may_run_ahead or request.kind is CallKind.SUBGRAPH or graph not in self._agreed:
            return False
        is_repeatable = _torch.checkpoint_region() or _torch.backward_pass() >= 0 or not torch.is_grad_enabled()
        return not graph.program.guards_need_ranks and not (graph.program.draws and is_repeatable)

    def run_ahead(self, activity: str, call: Call, graph: CachedGraph) -> int:
        """Post this call's status, and return its seed."""
        world, line = self._world, users_line(sys._getframe())
        world.confirm()  # the call before
        plain = {name: x for name, x in zip(call.names, call.tensors, strict=True) if not is_sharded(x)}
        scalars = self._take_scalars()
        on_device = [*(x for x in plain.values() if x.device == world.device), *scalars]
        on_host = {name: x for name, x in plain.items() if x.device != world.device}
        sums = zip(on_host, input_checksums([*on_host.values()]), strict=True)
        premises = {
            "come to different models": f"number {self._identity}",
            "passed different inputs": repr(_outline(call)),
            "passed inputs with different numbers": repr(call.scalars),
            **{f"passed inputs with different values for {name}": f"checksum {digest}" for name, digest in sums},
            "found different graphs for the call": f"number {graph.serial}",
        }

        def post(*numbers: int) -> Posted:
            return world.run_ahead(
                activity, premises, numbers, on_device, lambda: self._explain(call, scalars, "", line)
            )

        if not graph.program.draws:
            post()
            return 0
        earlier, fresh = world.control.seed_forecast, rng.peek_seed()
        is_undisturbed = bool(earlier and earlier.posted.answer and earlier.own == fresh)
        rng.advance()
        posted = post(is_undisturbed, fresh, upcoming := rng.peek_seed())
        world.control.seed_forecast = SeedForecast(upcoming, posted)
        if not is_undisturbed:  # the script has drawn or seeded. That counts unless another rank has gone on already.
            world.confirm_statuses()
            assert posted.answer
            if not any(theirs[0] for theirs in posted.answer):
                return posted.answer[0][1]
        assert earlier and earlier.posted.answer
        return earlier.posted.answer[0][2]

    def require_same_place(self, place: str, activity: str = "", problem: str = _DIVERGED) -> None:
        def explain(first: str, other: str, rank: int) -> str:
            return f"The ranks {problem}: {first} on the first, but {other} on rank {rank}."

        self._world.require_same(place, explain, activity)

    def require_same_structure(self, call: Call) -> None:
        advice = _OWN_SHAPES if call.rows else _OWN_ROWS

        def explain(first: object, other: object, rank: int) -> str:
            return f"The ranks passed different inputs: {first} on the first, but {other} on rank {rank}. {advice}"

        self._world.require_same(_outline(call), explain)

    def _take_scalars(self) -> list[Tensor]:
        return [self._store.scalars.popleft() for _ in range(len(self._store.scalars))]

    def _explain(self, call: Call, scalars: list[Tensor], place: str, line: str) -> NoReturn:
        world = self._world
        world.require_same(self._identity, lambda *_: "The ranks are calling different models.")
        world.require_same(
            input_checksums(scalars),
            lambda first, other, rank: (
                f"Rank {rank} has updated the weights by another number than the first, such as its rate."
            ),
        )
        self.require_same_place(place or "the model's start")
        if place:
            problem = (
                f"The ranks have computed different inputs for {place}, from an iterator or an RNG of the model's."
            )
            raise shared(RankError(f"{problem} Seed it alike on every rank."))
        world.require_same(
            line,
            lambda first, other, rank: (
                f"The ranks are at different calls of the model, with different inputs: the first rank{first}, and "
                f'rank {rank}{other}. Evaluate on every rank. For rows of each rank\'s own, pass batch="per_rank".'
            ),
        )
        self.require_same_structure(call)

        def explain(first: dict[str, object], other: dict[str, object], rank: int) -> str:
            names = ", ".join(name for name in first if first[name] != other[name])
            problem = f"Rank {rank} passed other values for {names} than the first rank"
            if call.rows:
                return f"{problem}, and they have no rows to join. {_OWN_SHAPES}"
            return (
                f'{problem}. With batch="global" every rank passes the same whole batch. If each rank loads its own '
                'rows, pass batch="per_rank", or batch="local" for DDP\'s meaning.'
            )

        values = dict(zip(call.names, input_checksums(call.tensors), strict=True))
        world.require_same({**values, "numbers": call.scalars}, explain)
        raise shared(RankError("The ranks passed their arguments in different orders."))


def _outline(call: Call) -> dict[str, str]:
    tensors: Sequence[Tensor] = call.tensors
    return {name: f"{x.dtype} {tuple(x.shape)}" for name, x in zip(call.names, tensors, strict=True)}
