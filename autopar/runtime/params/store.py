"""Where a model's parameters rest between uses, and the one way in which they are gathered."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from autopar.runtime.comm.collectives import Communicator
from autopar.runtime.comm.copies import Copier
from autopar.runtime.comm.float8 import Float8Wire, Scaling
from autopar.runtime.comm.transfer import PendingBatch, Transfer
from autopar.runtime.comm.world import World
from autopar.util.scopes import temporarily


class OperatorRecorder(Protocol):
    """Takes the operators of an optimizer's step, and may put them off. See `runtime/updates`."""

    @property
    def has_work(self) -> bool: ...

    def run(self, call: Any) -> object: ...

    def flush(self) -> None: ...


class ParameterStore:
    """One for a model and its deep copies. Every `Shards` of theirs belongs to it."""

    def __init__(self, world: World, offload: bool = False) -> None:
        self.world = world
        # Between the host, where they then rest, and the device.
        self.copier = Copier(world.device) if offload else None
        self.open_passes: weakref.WeakSet[Any] = weakref.WeakSet()  # which will deliver their gradients at their end
        self.aliases: dict[object, Callable[[], bool]] = {}  # each looks for a write, and says whether to look again
        # Numbers on a GPU that have gone into updates. They are compared between the ranks with the next call's inputs.
        self.scalars: collections.deque[Tensor] = collections.deque(maxlen=8)
        self.replicas_may_differ = False  # as under DDP, each rank may do what it likes with a whole tensor
        self.recorder: OperatorRecorder | None = None
        self._num_writes = 0
        self._gathered: dict[Hashable, Sequence[Tensor]] | None = None
        self._gathered_at = self.version

    def __deepcopy__(self, memo: dict[int, object]) -> ParameterStore:
        return self

    @property
    def version(self) -> int:
        """It rises when gathered copies go out of date. After an error, they may have done so on only some ranks."""
        return self._num_writes + self.world.num_failures

    def keeping_gathered(self) -> contextlib.AbstractContextManager[None]:
        """Parameters are all-gathered once, and not in every call, until the block ends or one is written to."""
        return temporarily(self, "_gathered", {} if self._gathered is None else self._gathered)

    @property
    def gathered(self) -> dict[Hashable, Sequence[Tensor]] | None:
        """Inside `keeping_gathered`: the weights that are still valid, by the reshard that has gathered them."""
        if self._gathered is not None and self._gathered_at != self.version:
            self._gathered.clear()
            self._gathered_at = self.version
        return self._gathered

    def before_write(self) -> None:
        """Call it before a weight or a buffer changes."""
        self.world.confirm()
        self.check_aliases()
        if self.copier:
            self.copier.finish()

    def note_scalars(self, values: Iterable[object]) -> None:
        for x in values:
            if type(x) is Tensor and not x.ndim and not x.is_cpu and self.world.size > 1:
                self.scalars.append(x.detach().clone())

    def check_aliases(self) -> None:
        """Catch up with what the script has written to memory that it shares with a parameter, or takes to."""
        if self.aliases:
            aliases, self.aliases = self.aliases, {}
            self.aliases = {key: check for key, check in aliases.items() if check()} | self.aliases

    def after_write(self) -> None:
        self._num_writes += 1
        if self._gathered:
            self._gathered.clear()


class Gathering:
    """Weights on their way: to the device if there is a `copier`, into `dtype`, and through their collectives."""

    def __init__(
        self,
        network: Communicator,
        transfers: Sequence[Transfer],
        shards: Sequence[Tensor],
        label: str,
        copier: Copier | None,
        dtype: torch.dtype | None = None,
        scalings: Sequence[Scaling | None] = (),
    ) -> None:
        """Weights that have `scalings` travel in float8."""
        scalings = [scaling if transfer.hops else None for scaling, transfer in zip(scalings, transfers, strict=False)]
        with copier.uploading() if copier else contextlib.nullcontext():
            if copier:
                shards = [x.to(network.device, non_blocking=True, copy=True) for x in shards]
            shards, self._wire = [x.to(dtype) for x in shards] if dtype else shards, None
            if any(scalings):
                self._wire = Float8Wire(network.group(tuple(range(len(network.mesh))), label), shards, scalings)
            self._pending = PendingBatch(network, transfers, self._wire.shards if self._wire else shards, label)
        self._uploaded = copier and copier.uploaded

    def wait(self) -> list[Tensor]:
        if self._uploaded:
            self._uploaded.wait()
        return self._wire.widened(self._pending.wait()) if self._wire else self._pending.wait()


def resting(part: Tensor, offload: bool) -> Tensor:
    """The shard where it stays between steps: with `offload`, in pinned host memory."""
    if not offload or not part.is_cuda:
        return part
    return part.cpu() if part.is_sparse else torch.empty_like(part, device="cpu", pin_memory=True).copy_(part)
