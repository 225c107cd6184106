"""What the trainers share: every rank loads the batch of all ranks, and acts as one process with that batch would."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from autopar.engine.engine import engine_of
from autopar.errors import OptionError
from autopar.runtime import rng
from autopar.runtime.comm.world import Peers
from autopar.util.versions import warn_if_untested

T = TypeVar("T")

_UNTESTED = (
    "If it loads, gathers or saves in a new way, the ranks may count rows twice or miss some. Compare the first steps' "
    "log with that of the stock trainer in one process."
)


class _Larger(BatchSampler):
    """Takes the place of a stock batch sampler."""

    has_begun = False

    def __iter__(self) -> Iterator[list[int]]:
        self.has_begun = True
        return super().__iter__()


class _Merged:
    """Joins each `count` batches of a batch sampler."""

    has_begun = False

    def __init__(self, batches: Any, count: int) -> None:
        self.batch_sampler, self._count = batches, count

    def __len__(self) -> int:
        return -(-len(self.batch_sampler) // self._count)

    def __iter__(self) -> Iterator[list[Any]]:
        batches, self.has_begun = iter(self.batch_sampler), True
        while rows := [*itertools.chain(*itertools.islice(batches, self._count))]:
            yield rows

    def set_epoch(self, epoch: int) -> None:
        getattr(self.batch_sampler, "set_epoch", lambda epoch: None)(epoch)


def for_all_ranks(loader: DataLoader[object], num_ranks: int) -> Any:
    """A copy of a loader of one rank's batches, which gives `num_ranks` times as many rows, the same on every rank."""
    if not isinstance(loader, DataLoader):
        return loader
    loader = copy.copy(loader)
    batches, own = loader.batch_sampler, vars(loader)
    if isinstance(seeding := loader.worker_init_fn, functools.partial) and "rank" in seeding.keywords:
        own["worker_init_fn"] = functools.partial(seeding, rank=0)
    if num_ranks == 1:
        return loader
    if batches is None:
        raise OptionError(
            "This DataLoader has batch_size=None, so the ranks' batches cannot be joined into one. Give it a batch "
            'size and a collate_fn, or pass the option batch="local".'
        )
    if type(batches) is BatchSampler:
        own["batch_sampler"] = _Larger(batches.sampler, batches.batch_size * num_ranks, batches.drop_last)
        own["batch_size"] = loader.batch_size and loader.batch_size * num_ranks
    else:
        own["batch_sampler"] = _Merged(batches, num_ranks)
    return loader


def share_random_state(peers: Peers) -> None:
    """The ranks have to shuffle and augment alike, however the script has seeded them."""
    rng.set_states(peers.on_first(rng.get_states))


def has_begun(models: Iterable[nn.Module], loaders: Iterable[Any]) -> bool:
    """Whether the script has held a batch. From then on it must not scale by the ranks, and is told of one process."""
    samplers = (getattr(loader, "batch_sampler", None) for loader in loaders)
    engines = filter(None, map(engine_of, models))
    return any(getattr(x, "has_begun", False) for x in samplers) or any(x.num_captures for x in engines)


def warn_of_untested(*packages: str) -> None:
    for package in packages:
        warn_if_untested(package, _UNTESTED)


def unchanged(value: T, *args: object, **kwargs: object) -> T:
    return value
