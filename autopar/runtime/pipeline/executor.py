"""Runs a pipeline's chunks for a plain call, as one microbatch within autograd. `schedule.py` runs many."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import AutoparError, OptionError
from autopar.ir.graph import TensorType
from autopar.ir.layout import Shape, replicated
from autopar.ir.sizes import MICROBATCH, PerShape, Sizes
from autopar.runtime.call.executor import Executor, Results
from autopar.runtime.call.inputs import as_dtensor, whole_input
from autopar.runtime.call.outputs import Reader
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.collectives import Group, Network
from autopar.runtime.comm.sparse import no_rows
from autopar.runtime.comm.world import World
from autopar.runtime.kernels.ops import with_value
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.runtime.params.tensor import laid_out_like
from autopar.runtime.pipeline.accumulation import GradientSums
from autopar.runtime.pipeline.schedule import StageRunner
from autopar.runtime.step import Step

NO_OUTSIDE_DERIVATIVES = (
    "A pipeline has only first derivatives, by backward. For create_graph=True, torch.func or forward-mode AD, take "
    "the derivative inside the model's forward, or use another strategy."
)

Kinds = Sequence[TensorType]


@dataclass(frozen=True)
class Chunk:
    """A stage's part of the model. The types of its messages depend on the call's sizes and on the microbatch."""

    # The placeholders that it takes before what it receives, and whether each is resharded first, once a step.
    sources: Sequence[tuple[int, bool]]
    graph: torch.fx.GraphModule
    received: PerShape[Any]
    sent: PerShape[Any]


class Source(NamedTuple):
    """Which stages hold and use a placeholder."""

    owner: Any  # the stage that holds it, or None if all do
    users: tuple[int, ...]
    shape: Shape  # of a user's part
    sparse: bool = False  # its gradient is

    def borrowers(self, stage: int) -> list[int]:
        """The stages that the owner lends it to, in the exchanges that `stage` takes part in."""
        return [user for user in self.users if self.owner not in (None, user) and stage in (self.owner, user)]


@dataclass(frozen=True)
class Pipeline:
    """One rank's view. The last three fields go by output."""

    axis: int | None  # none for gradient accumulation, which is a single stage
    num_chunks: int
    microbatches: int
    schedule: str
    chunks: dict[int, Chunk]
    prelude: Chunk  # checks and outputs that follow from the inputs alone, for every stage
    sources: list[Source]
    buckets: list[tuple[list[int], LocalReshard]]  # the parameters that are resharded once a step
    makers: list[int | None]  # the chunk
    types: PerShape[Any]  # of the local parts
    reaches: list[frozenset[int]]  # the placeholders that a result's gradient reaches


class Microbatch(Network):
    """A stage's ranks as its graphs see them, with the microbatches as the first axis."""

    def __init__(self, world: World, axis: int | None, count: int, index: int) -> None:
        ends = (world.mesh, 1), (world.coordinate, 0)
        mesh, at = ([alone if number == axis else each for number, each in enumerate(x)] for x, alone in ends)
        super().__init__((count, *mesh), (index, *at), world.device, world.direct)
        self._world, self.in_flight, self.copier = world, world.in_flight, world.copier
        self.can_send = world.can_send

    def lost(self, where: str, error: BaseException) -> AutoparError:
        return self._world.lost(where, error)

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[Any]]) -> list[Any]:
        assert 0 not in group.axes, "microbatches cannot communicate"
        group.kind = kind or group.kind
        in_world = self._world.group(tuple(axis - 1 for axis in group.axes), group.label)
        return self._world.issue(in_world, kind, num_bytes, launch)


class Run:
    """One call's view of the parameters and inputs, which all its chunks and microbatches share."""

    def __init__(self, executor: PipelineExecutor, step: Step, sources: Sequence[Tensor]) -> None:
        self.pipeline, self.group, self._executor, self._step = executor.pipeline, executor.group, executor, step
        self.sizes = executor.sizes_by_microbatch(step.sizes)
        self.used: set[int] = set()  # the results that the current backward pass starts from
        inputs = [whole_input(executor.world, x) if at in executor.inputs else x for at, x in enumerate(sources)]
        self.token, *self._parts = _Borrow.apply(self.group, self.pipeline, self.used, *inputs)
        # By placeholder, and whether it has been through its reshard.
        self.values = {(number, False): part for number, part in enumerate(self._parts)}
        for numbers, reshard in self.pipeline.buckets:
            parts = reshard(self.step(0), *(self._parts[number] for number in numbers))
            self.values |= {(number, True): part for number, part in zip(numbers, parts, strict=True)}
        # The outputs of each of this stage's chunks that has run, by its number, and under None the prelude's.
        self.made: dict[int | None, Sequence[Tensor]] = {None: self.chunk(self.pipeline.prelude, 0, ())}

    def step(self, microbatch: int) -> Step:
        return Step(self._executor.networks[microbatch], self._step.seed, sizes=self.sizes[microbatch])

    def release(self) -> None:
        """Let go of the gathered weights."""
        self.values.clear()
        self._parts.clear()

    def chunk(self, chunk: Chunk, microbatch: int, received: Sequence[Tensor], later: Any = None) -> Sequence[Tensor]:
        (step := self.step(microbatch)).later = later
        sources = [self.values[source] for source in chunk.sources]
        with torch.autocast(self.token.device.type, enabled=False):
            return chunk.graph.forward(step, *sources, *received)

    def keep(self, chunk: int, outputs: Sequence[Any]) -> None:
        """A microbatch's outputs. The new values of buffers come last, and are summed over the microbatches."""
        kept = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
        for at in range(self.pipeline.makers[: len(self.pipeline.reaches)].count(chunk), len(kept)):
            kept[at] = kept[at] + self.made[chunk][at] if chunk in self.made else kept[at]
        self.made[chunk] = kept

    def outputs(self) -> list[Tensor]:
        """The outputs in order. Another stage's is a stand-in that takes no memory."""
        own, token = {chunk: iter(outputs) for chunk, outputs in self.made.items()}, self.token
        return [
            next(own[maker]) if maker in own else token.new_zeros((), dtype=kind.dtype).detach().expand(kind.shape)
            for maker, kind in zip(self.pipeline.makers, self.sizes[0][self.pipeline.types], strict=True)
        ]


class PipelineExecutor(Executor):
    """Runs this rank's chunks, and passes values between the stages."""

    def __init__(
        self, world: World, pipeline: Pipeline, roles: Sequence[str], results: Results, written: Sequence[int]
    ) -> None:
        axes = () if pipeline.axis is None else (pipeline.axis,)
        if axes and not world.can_send:
            raise OptionError("A pipeline needs NCCL and a GPU for each rank, since gloo cannot send CUDA tensors.")
        super().__init__(world, self._forward, roles, results, written)
        self.pipeline, self.group = pipeline, world.group(axes, "the pipeline")
        count = pipeline.microbatches
        self.networks = [Microbatch(world, pipeline.axis, count, index) for index in range(count)]
        self._fixed_sizes = Sizes({})

    def sizes_by_microbatch(self, sizes: Sizes | None) -> list[Sizes]:
        sizes = self._fixed_sizes if sizes is None else sizes
        if self not in sizes:
            sizes[self] = [Sizes(sizes.symbols | {MICROBATCH: number}) for number in range(len(self.networks))]
        return sizes[self]

    def train(self, step: Step, sources: Sequence[Tensor], loss: Any, scale: Any) -> Tensor:
        """Forward and backward over all microbatches. `loss` says which result that is, alike in every call."""
        sums = GradientSums(run := Run(self, step, sources), sources)
        losses = self._run_in_turn(run, loss, scale) if self.group.size == 1 else StageRunner(run, loss, scale).run()
        outputs = run.outputs()
        sums.finish(loss)
        self.write_back(sources, self.new_values(outputs))
        total = torch.stack(losses).sum(0) if losses else outputs[loss]
        return self.from_maker(total, loss)

    def _run_in_turn(self, run: Run, loss: int, scale: Any) -> list[Tensor]:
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
        run, group = Run(self, step, sources), self.group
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
            x = result.gather(step, result.agreed(self.world, x) if reader.in_step else x).contiguous()
            if rows:
                x = rows.own_of_whole(step, x, result.name) if result.form == "rows" else rows.shared(x)
            return x

        if result.form == "sharded":
            return as_dtensor(self.world, finish(value), replicated(self.world.mesh), result.shape)
        if not result.lazy or reader.in_step:
            return finish(value)
        shape = rows.own_shape(result.shape) if rows and result.form == "rows" else result.shape
        return reader.defer([value], finish, shape, value.dtype, result.name)


def _empty(kind: TensorType, device: torch.device) -> Tensor:
    return torch.empty(kind.shape, dtype=kind.dtype, device=device)


class _Borrow(torch.autograd.Function):
    """This stage's local shards, and a token that all else depends on. A weight that several stages use is lent out."""

    @staticmethod
    def forward(ctx: Any, group: Group, pipeline: Pipeline, used: set[int], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.constants = group, pipeline, used, sources
        parts, device = [_torch.local_tensor(x).detach() for x in sources], group.network.device
        for number, source in enumerate(pipeline.sources):
            for user in source.borrowers(group.index):
                if group.index == source.owner:
                    group.send([parts[number].to(device)], user)
                else:
                    part = parts[number].new_empty(source.shape, device=device)
                    group.receive([part], source.owner)
                    parts[number] = part.to(parts[number].device)
        ctx.mark_non_differentiable(*(part for part, x in zip(parts, sources, strict=True) if not x.requires_grad))
        return torch.empty(0, device=device), *parts

    @staticmethod
    def backward(ctx: Any, token: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise AutoparError(NO_OUTSIDE_DERIVATIVES)
        group, pipeline, used, tensors = ctx.constants
        me, device = group.index, group.network.device
        results: list[Tensor | None] = [None] * len(tensors)
        for number in sorted({number for result in used for number in pipeline.reaches[result]}):
            source, tensor, grad = pipeline.sources[number], tensors[number], grads[number]
            local = _torch.local_tensor(tensor)
            shape = source.shape if me in source.users and source.owner is not None else local.shape
            if source.sparse and (group.size == 1 or source.users == (source.owner,)):
                results[number] = laid_out_like(tensor, no_rows(local) if grad is None else grad)
                continue
            grad = local.new_zeros(shape) if grad is None else grad.to_dense().contiguous()
            if source.owner is None and group.size > 1:
                grad = group.all_reduce(grad.to(device).view(-1)).wait().view(shape).to(local.device)
            for user in source.borrowers(me):
                if me == source.owner:
                    part = torch.empty_like(grad, device=device)
                    group.receive([part], user)
                    grad = part.to(local.device).add_(grad)
                else:
                    group.send([grad.to(device)], source.owner)
                    grad = torch.zeros_like(local)
            results[number] = laid_out_like(tensor, grad) if isinstance(tensor, DTensor) else grad
        _torch.before_gradients_are_added()
        return None, None, None, *results


class _Receive(torch.autograd.Function):
    """Takes values from the stage before, and in backward sends it their gradients."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, group: Group, peer: int, kinds: Kinds) -> tuple[Tensor, ...]:
        ctx.constants = group, peer, kinds
        values = [_empty(kind, token.device) for kind in kinds]
        group.receive(values, peer)
        ctx.mark_non_differentiable(*(x for x, kind in zip(values, kinds, strict=True) if not kind.requires_grad))
        return token.detach(), *values

    @staticmethod
    def backward(ctx: Any, token: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, peer, kinds = ctx.constants
        group.send([grad for grad, kind in zip(grads, kinds, strict=True) if kind.requires_grad], peer)
        return token, None, None, None


class _Send(torch.autograd.Function):
    """Hands values to the next stage, and in backward receives their gradients."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, group: Group, peer: int, kinds: Kinds, *values: Tensor) -> Tensor:
        ctx.constants = group, peer, kinds
        group.send(values, peer)
        return token.detach()

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        group, peer, kinds = ctx.constants
        grads = [_empty(kind, token.device) if kind.requires_grad else None for kind in kinds]
        group.receive([grad for grad in grads if grad is not None], peer)
        return token, None, None, None, *grads


class _Join(torch.autograd.Function):
    """Makes a backward pass from any result go through every stage's sends and receives."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, used: set[int], kinds: Kinds, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.used, ctx.token = used, token.detach()
        results = tuple(x.detach() for x in results)
        ctx.mark_non_differentiable(*(x for x, kind in zip(results, kinds, strict=True) if not kind.requires_grad))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.used.clear()
        ctx.used.update(number for number, grad in enumerate(grads) if grad is not None)
        return ctx.token, None, None, *grads
