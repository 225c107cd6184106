"""Runs a pipeline's chunks for a plain call, as one microbatch within autograd. `schedule.py` runs many."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.errors import OptionError
from autopar.ir.graph import Role
from autopar.ir.layout import replicated
from autopar.ir.sizes import MICROBATCH, PerShape, Sizes
from autopar.runtime.call.executor import Executor, Results
from autopar.runtime.call.inputs import as_dtensor, whole_input
from autopar.runtime.call.outputs import Reader
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.ops import with_value
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.pipeline.accumulation import GradientSums
from autopar.runtime.pipeline.run import (
    Kinds,
    Microbatch,
    Pipeline,
    PipelineCall,
    empty_of,
)
from autopar.runtime.pipeline.schedule import StageRunner
from autopar.runtime.step import Step
from autopar.util.strides import in_order


class PipelineExecutor(Executor):
    """Runs this rank's chunks, and passes values between the stages."""

    def __init__(
        self,
        store: ParameterStore,
        pipeline: Pipeline,
        roles: Sequence[Role | None],
        results: Results,
        written: Sequence[int],
    ) -> None:
        world = store.world
        axes = () if pipeline.axis is None else (pipeline.axis,)
        if axes and not world.can_send:
            raise OptionError("A pipeline needs NCCL and a GPU for each rank, since gloo cannot send CUDA tensors.")
        readers = collections.defaultdict(list)
        for chunk in (pipeline.prelude, *pipeline.chunks.values()):
            placeholders = chunk.graph.graph.find_nodes(op="placeholder")[1:]
            for (number, _), placeholder in zip(chunk.sources, placeholders, strict=False):
                readers[number].append(placeholder)
        super().__init__(store, self._forward, roles, results, written, readers)
        self.pipeline, self.group = pipeline, world.group(axes, "the pipeline")
        count = pipeline.microbatches
        self.networks = [Microbatch(world, pipeline.axis, count, index) for index in range(count)]
        self._fixed_sizes = Sizes({})

    def _microbatch_step(self, step: Step, number: int) -> Step:
        packed = step.microbatches[number] if step.microbatches else None
        sizes = packed.sizes if packed else self._fixed_sizes if step.sizes is None else step.sizes
        if (self, number) not in sizes:
            sizes[self, number] = Sizes(sizes.symbols | {MICROBATCH: number})
        own = Step(self.networks[number], step.seed, sizes=sizes[self, number], copier=self.store.copier)
        own.arrangement = packed.arrangement if packed else None
        return own

    def _begin(self, step: Step, sources: Sequence[Tensor]) -> PipelineCall:
        steps = [self._microbatch_step(step, number) for number in range(len(self.networks))]
        first_index = len(sources) - len(step.microbatches[0].indices if step.microbatches else ())
        inputs = [*itertools.starmap(self._whole, enumerate(sources[:first_index])), *sources[first_index:]]
        indices = [[*itertools.starmap(self._whole, enumerate(x.indices, first_index))] for x in step.microbatches]
        return PipelineCall(self.pipeline, self.group, steps, inputs, indices)

    def _whole(self, number: int, x: Tensor) -> Tensor:
        return whole_input(self.world, x) if number in self.inputs and not self._stays_on_host(number, x) else x

    def train(self, step: Step, sources: Sequence[Tensor], loss: Any, scale: float | Tensor) -> Tensor:
        """Forward and backward over all microbatches. `loss` says which result that is, alike in every call."""
        sums = GradientSums(run := self._begin(step, sources), sources)
        losses = self._run_in_turn(run, loss, scale) if self.group.size == 1 else StageRunner(run, loss, scale).run()
        outputs = run.outputs()
        sums.finish(loss)
        self.write_back(sources, self.new_values(outputs))
        total = torch.stack(losses).sum(0) if losses else outputs[loss]
        return self.from_maker(total, loss)

    def _run_in_turn(self, run: PipelineCall, loss: int, scale: float | Tensor) -> list[Tensor]:
        """Returns each microbatch's part of the loss."""
        position, losses = self.pipeline.makers[:loss].count(0), []
        for microbatch in range(self.pipeline.microbatches):
            outputs = run.chunk(self.pipeline.chunks[0], microbatch, ())
            run.keep(0, outputs)
            part = outputs[position]
            del outputs
            (part.sum() * scale).backward()
            losses.append(part.detach())
        return losses

    def _prepare(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        return sources

    def _forward(self, step: Step, *sources: Tensor) -> list[Tensor]:
        run, group = self._begin(step, sources), self.group
        token, sizes = run.token, run.sizes[0]
        for number, chunk in self.pipeline.chunks.items():
            token, *received = _Receive.apply(token, group, (number - 1) % group.size, sizes[chunk.received])
            outputs, count = run.chunk(chunk, 0, received), len(sizes[chunk.sent])
            token = _Send.apply(token, group, (number + 1) % group.size, sizes[chunk.sent], *outputs[:count])
            run.made[number] = outputs[count:]
        outputs, count = run.outputs(), len(self.pipeline.reaches)
        results = _Join.apply(token, run.used, sizes[self.pipeline.types][:count], *outputs[:count])
        return [*results, *self.new_values(outputs)]

    def new_values(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Of the placeholders that the call writes to, for each stage that holds them."""
        first = len(self.pipeline.reaches)
        values = [self.from_maker(outputs[at].detach(), at) for at in range(first, len(outputs))]
        owners = [self.pipeline.sources[number].owner for number in self._written]
        return [x if owner in (None, self.group.index) else x[:0] for x, owner in zip(values, owners, strict=True)]

    def from_maker(self, value: Tensor, number: int) -> Tensor:
        """Broadcast an output. Every stage then does the same with it, so the maker's gradient is the whole one."""
        maker = self.pipeline.makers[number]
        if maker is None or self.group.size == 1:
            return value
        copy = value.detach().clone(memory_format=torch.contiguous_format)
        self.group.broadcast(copy.view(-1), maker % self.group.size).wait()
        return with_value(value, copy)

    def _deliver(self, step: Step, value: Tensor, number: int, reader: Reader, rows: Rows | None) -> Tensor:
        result = step.lookup(known) if isinstance(known := self._results[number], PerShape) else known

        def finish(x: Tensor) -> Tensor:
            x = self.from_maker(x, number)
            x = result.gather(step, result.agreed(self.world, x) if reader.in_step else x)
            if rows:
                x = rows.own_of_whole(step, x, result.name) if result.form == "rows" else rows.shared(x)
            return in_order(x, result.order)

        if result.form == "sharded":
            return as_dtensor(self.world, finish(value).contiguous(), replicated(self.world.mesh), result.shape)
        if not result.lazy or reader.in_step:
            return finish(value)
        shape = rows.own_shape(result.shape) if rows and result.form == "rows" else result.shape
        return reader.defer([value], finish, shape, result.order, value.dtype, result.name)


class _Receive(torch.autograd.Function):
    """Takes values from the stage before, and in backward sends it their gradients."""

    @staticmethod
    def forward(ctx: _torch.Context, token: Tensor, group: Group, peer: int, kinds: Kinds) -> tuple[Tensor, ...]:
        ctx.constants = group, peer, kinds
        values = [empty_of(kind, token.device) for kind in kinds]
        group.receive(values, peer)
        ctx.mark_non_differentiable(*(x for x, kind in zip(values, kinds, strict=True) if not kind.requires_grad))
        return token.detach(), *values

    @staticmethod
    def backward(ctx: _torch.Context, token: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, peer, kinds = ctx.constants
        group.send([grad for grad, kind in zip(grads, kinds, strict=True) if kind.requires_grad], peer)
        return token, None, None, None


class _Send(torch.autograd.Function):
    """Hands values to the next stage, and in backward receives their gradients."""

    @staticmethod
    def forward(ctx: _torch.Context, token: Tensor, group: Group, peer: int, kinds: Kinds, *values: Tensor) -> Tensor:
        ctx.constants = group, peer, kinds
        group.send(values, peer)
        return token.detach()

    @staticmethod
    def backward(ctx: _torch.Context, token: Tensor) -> tuple[Tensor | None, ...]:
        group, peer, kinds = ctx.constants
        grads = [empty_of(kind, token.device) if kind.requires_grad else None for kind in kinds]
        group.receive([grad for grad in grads if grad is not None], peer)
        return token, None, None, None, *grads


class _Join(torch.autograd.Function):
    """Makes a backward pass from any result go through every stage's sends and receives."""

    @staticmethod
    def forward(
        ctx: _torch.Context, token: Tensor, used: set[int], kinds: Kinds, *results: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.used, ctx.token = used, token.detach()
        results = tuple(x.detach() for x in results)
        ctx.mark_non_differentiable(*(x for x, kind in zip(results, kinds, strict=True) if not kind.requires_grad))
        return results

    @staticmethod
    def backward(ctx: _torch.Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.used.clear()
        ctx.used.update(number for number, grad in enumerate(grads) if grad is not None)
        return ctx.token, None, None, *grads
