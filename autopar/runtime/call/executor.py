"""Runs a rewritten graph on real tensors, and returns its results as the user wants them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx import Node

from autopar import _torch
from autopar.ir.graph import Role
from autopar.ir.layout import Layout, Shape
from autopar.ir.sizes import PerShape
from autopar.runtime.call.inputs import as_dtensor, local_input, may_stay_on_host
from autopar.runtime.call.outputs import Reader
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.replicas import broadcast_first
from autopar.runtime.comm.world import World
from autopar.runtime.kernels.ops import with_value, without_autocast
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.step import Step
from autopar.util.strides import Order, in_order


class DeferredOutput(NamedTuple):
    """An output that is `make(*operands)`, if anybody reads it. The operands are copies, so it keeps its value."""

    operands: Sequence[Tensor]
    make: Callable[..., Tensor]
    dtype: torch.dtype
    communicates: bool


def lazy_output(
    graph: Callable[..., Sequence[Tensor]],
    frozen: Sequence[bool],
    dtype: torch.dtype,
    communicates: bool,
    step: Step,
    *operands: Tensor,
) -> DeferredOutput:
    """An operand that is a `frozen` weight is copied only if something writes to it."""

    def make(*copies: Tensor) -> Tensor:
        with without_autocast(step.network.device.type):
            return graph(step, *copies)[0]

    pairs = zip(operands, frozen, strict=True)
    return DeferredOutput(
        [_torch.copy_on_write(x) if rests else x.clone() for x, rests in pairs], make, dtype, communicates
    )


@dataclass(frozen=True)
class Result:
    """How one of the graph's outputs reaches the user."""

    name: str
    shape: Shape
    layout: Layout  # as it leaves the graph
    gather: LocalReshard  # to the layout in which the user reads it
    form: str
    lazy: bool
    order: Order
    replicas: tuple[int, ...] = ()  # for a lazy one: the axes along which it may differ in its last bits

    def agreed(self, world: World, x: Tensor) -> Tensor:
        """For `generate`, which picks tokens from what it reads."""
        return with_value(x, broadcast_first(world.group(self.replicas, self.name), x)) if self.replicas else x


Results = Sequence[Result | PerShape[Result]]


class Executor:
    """Runs one rank's graph for a call of the model."""

    def __init__(
        self,
        store: ParameterStore,
        graph: Callable[..., Any],
        roles: Sequence[Role | None],
        results: Results,
        written: Sequence[int],
        readers: Mapping[int, Sequence[Node]],
    ) -> None:
        """`roles` has each source's role, `readers` its placeholders, and `written` those that get new values."""
        self.store = store
        self.world = store.world
        self._graph = graph
        self._results = results
        self._written = written
        self._readers = readers
        self.inputs = [number for number, role in enumerate(roles) if role == "input"]

    def run(self, step: Step, sources: Sequence[Tensor], reader: Reader, rows: Rows | None) -> list[Tensor]:
        with without_autocast(self.world.device.type):
            outputs = self._graph(step, *self._prepare(sources))
        self.write_back(sources, outputs[len(self._results) :])
        return [self._deliver(step, outputs[number], number, reader, rows) for number in range(len(self._results))]

    def _prepare(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        values = list(sources)
        for number in self.inputs:
            if not self._stays_on_host(number, values[number]):
                values[number] = local_input(self.world, values[number])
        return values

    def _stays_on_host(self, number: int, x: Tensor) -> bool:
        return may_stay_on_host(x, self._readers.get(number, ()))

    def write_back(self, sources: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        if self._written:
            self.store.before_write()
        for number, new in zip(self._written, values, strict=False):
            old = sources[number]
            if isinstance(old, DTensor) or (old.requires_grad and old.is_leaf):
                _torch.local_tensor(old).data.copy_(new.detach())
                self.store.after_write()
            else:
                old.copy_(new)

    def _deliver(self, step: Step, value: Any, number: int, reader: Reader, rows: Rows | None) -> Tensor:
        result = step.lookup(known) if isinstance(known := self._results[number], PerShape) else known
        if result.form == "sharded":
            return as_dtensor(self.world, value.contiguous(), result.layout, result.shape)
        transfer, shape = result.gather.moves[0].forward, result.shape
        agrees = reader.in_step and bool(result.replicas)
        communicates = transfer.communicates or agrees
        if rows and result.form == "rows":
            shape, communicates = rows.own_shape(shape), communicates or not rows.is_even

        def finish(x: Tensor) -> Tensor:
            x = result.agreed(self.world, x) if agrees else x
            x = result.gather(step, x) if transfer.hops else x
            if rows:
                x = rows.own(x, result.shape) if result.form == "rows" else rows.shared(x)
            return in_order(x, result.order)

        if isinstance(value, DeferredOutput):
            what = result.name if communicates or value.communicates else None
            return reader.defer(
                value.operands, lambda *xs: finish(value.make(*xs)), shape, result.order, value.dtype, what
            )
        if not (result.lazy and communicates):
            return finish(value)
        lazy = reader.defer([value], finish, shape, result.order, value.dtype, result.name)
        if reader.in_step and not value.requires_grad:
            lazy.keep_shard(self.world, value, result.layout, result.shape)
        return lazy
