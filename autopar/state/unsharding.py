"""Makes a model's weights whole on every rank for a while."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.ir.layout import replicated
from autopar.runtime.comm.replicas import broadcast_first
from autopar.runtime.params import parameters
from autopar.runtime.params.shards import Shards
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import ParallelTensor, layout_of
from autopar.util.scopes import temporarily


def _averages(store: ParameterStore) -> list[Shards]:
    """The sharded tensors that the script has made from parameters and keeps, but for optimizers' state."""
    gc.collect()  # garbage differs between the ranks
    objects = gc.get_objects()
    optimizers = [x for x in objects if issubclass(type(x), torch.optim.Optimizer) and "state" in vars(x)]
    states = _torch.tree_leaves([[*x.state.values()] for x in optimizers])
    of_optimizers = {x.value.base for x in states if isinstance(x, ParallelTensor)}
    found = (x for x in objects if type(x) is Shards and x.store is store and x not in of_optimizers)
    kept = sorted((x for x in found if not (x.name or x.is_whole or x.reduced)), key=lambda x: x.serial)
    outline = [(x.shape, x.layout, x.mesh, x.local.dtype) for x in kept]
    return kept if len(store.world.distinct_values("entering autopar.unsharded", outline)) == 1 else []


def _take_first_ranks(store: ParameterStore, tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if x.layout is torch.strided and x.numel():
            x.data.copy_(broadcast_first(store.world.everyone, x.detach().to(store.world.device)))


@contextlib.contextmanager
def whole_on_every_rank(store: ParameterStore, model: nn.Module) -> Iterator[None]:
    """Averages of the weights become whole too, so that one rank can swap them in."""
    world, named = store.world, dict(model.named_parameters())
    layouts = {name: layout_of(p) for name, p in named.items()}
    averages = {x: x.layout for x in _averages(store) if x.mesh == world.mesh}
    store.before_write()
    with torch.inference_mode(False), world.running_collectives():
        parameters.settle(named, dict.fromkeys(named, replicated(world.mesh)))
        for shards in averages:
            shards.relocate(replicated(world.mesh))
    try:
        with temporarily(store, "replicas_may_differ", True):
            yield
            store.before_write()
    finally:
        buffers = [*model.buffers()]
        outlines = world.distinct_values("leaving autopar.unsharded", [(x.shape, x.dtype) for x in buffers])
        with torch.inference_mode(False), world.running_collectives():
            wholes = [*map(_torch.local_tensor, named.values()), *(x.local for x in averages)]
            _take_first_ranks(store, wholes + buffers if len(outlines) == 1 else wholes)
            parameters.settle(named, layouts)
            for shards, layout in averages.items():
                shards.relocate(layout)
        store.after_write()
