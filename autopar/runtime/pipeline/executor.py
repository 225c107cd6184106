"""Runs a pipeline's chunks for a plain call, as one microbatch within autograd. `schedule.py` runs many."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import OptionError
from autopar.ir.graph import TensorType
from autopar.ir.layout import Layout, Shape, Split, replicated, to_placements
from autopar.runtime.call.executor import Executor, Result
from autopar.runtime.call.inputs import as_dtensor, whole_input
from autopar.runtime.call.outputs import Reader
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.collectives import Group, Network
from autopar.runtime.comm.world import World
from autopar.runtime.kernels.ops import refuse_double_backward
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.params.staged import laid_out_like
from autopar.runtime.step import Step


@dataclass(frozen=True)
class Chunk:
    """A stage's part of the model. Each field but the first has an entry for each microbatch."""

    # The placeholders that it takes before what it receives, and whether each is resharded first, once a step.
    sources: Sequence[tuple[int, bool]]
    graphs: Sequence[torch.fx.GraphModule]
    received: Sequence[Sequence[TensorType]]
    sent: Sequence[Sequence[TensorType]]


class Source(NamedTuple):
    """Which stages hold and use a placeholder."""

    owner: Any  # the stage that holds it, or None if all do
    users: tuple[int, ...]
    shape: Shape  # of a user's part


@dataclass(frozen=True)
class Pipeline:
    """One rank's view. The last four fields go by output."""

    axis: int
    num_chunks: int
    microbatches: int
    schedule: str
    chunks: dict[int, Chunk]
    prelude: Chunk  # checks and outputs that follow from the inputs alone, for every stage
    sources: list[Source]
    buckets: list[tuple[list[int], LocalReshard]]  # the parameters that are resharded once a step
    makers: list[int | None]  # the chunk
    types: list[TensorType]  # of the local parts
    layouts: list[Layout]
    reaches: list[frozenset[int]]  # the placeholders that a result's gradient reaches


class Microbatch(Network):
    """A stage's ranks as its graphs see them, with the microbatches as the first axis."""

    def __init__(self, world: World, axis: int, count: int, index: int) -> None:
        mesh, at = ([*x[:axis], alone, *x[axis + 1 :]] for x, alone in ((world.mesh, 1), (world.coordinate, 0)))
        super().__init__((count, *mesh), (index, *at), world.device, world.direct)
        self._world = world

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[Any]]) -> list[Any]:
        assert 0 not in group.axes, "microbatches cannot communicate"
        group.kind = kind or group.kind
        return self._world.issue(
            self._world.group(tuple(a - 1 for a in group.axes), group.label), kind, num_bytes, launch
        )


class Run:
    """One call's view of the parameters and inputs, which all its chunks and microbatches share."""

    def __init__(self, executor: PipelineExecutor, step: Step, sources: Sequence[Tensor]) -> None:
        self.pipeline, self.group, self._executor, self._step = executor.pipeline, executor.group, executor, step
        self.used: set[int] = set()  # the results that the current backward pass starts from
        inputs = [whole_input(executor.world, x) if at in executor.inputs else x for at, x in enumerate(sources)]
        self.token, *self._parts = _Borrow.apply(self.group, self.pipeline, self.used, *inputs)
        # By placeholder, and whether it has been through its reshard.
        self.values = {(number, False): part for number, part in enumerate(self._parts)}
        for numbers, reshard in self.pipeline.buckets:
            parts = reshard(self.step(0), *(self._parts[number] for number in numbers))
            self.values |= {(number, True): part for number, part in zip(numbers, parts, strict=True)}

    def step(self, microbatch: int) -> Step:
        return Step(self._executor.networks[microbatch], self._step.seed)

    def chunk(self, chunk: Chunk, microbatch: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
        sources = [self.values[source] for source in chunk.sources]
        with torch.autocast(self.token.device.type, enabled=False):
            return chunk.graphs[microbatch].forward(self.step(microbatch), *sources, *received)

    def arrange(self, made: dict[int | None, Sequence[Tensor]]) -> list[Tensor]:
        """The outputs in order, from each own chunk's. Another stage's is a stand-in that takes no memory."""
        remaining = {chunk: iter(outputs) for chunk, outputs in made.items()}
        return [
            next(remaining[maker])
            if maker in made
            else self.token.new_zeros((), dtype=kind.dtype).detach().expand(kind.shape)
            for maker, kind in zip(self.pipeline.makers, self.pipeline.types, strict=True)
        ]


class PipelineExecutor(Executor):
    """Runs this rank's chunks, and passes values between the stages."""

    def __init__(
        self, world: World, pipeline: Pipeline, roles: Sequence[str], results: Sequence[Result], written: Sequence[int]
    ) -> None:
        if world.device.type == "cuda" and torch.distributed.get_backend() == "gloo":
            raise OptionError("A pipeline needs NCCL and a GPU for each rank, since gloo cannot send CUDA tensors.")
        super().__init__(world, self._forward, roles, results, written)
        self.pipeline, self.group = pipeline, world.group((pipeline.axis,), "the pipeline")
        self.networks = [
            Microbatch(world, pipeline.axis, pipeline.microbatches, at) for at in range(pipeline.microbatches)
        ]

    @functools.cached_property
    def _schedules(self) -> Callable[[int], Any]:
        from autopar.runtime.pipeline.schedule import Schedule  # slow to import

        return functools.cache(functools.partial(Schedule, self))

    def train(self, step: Step, sources: Sequence[Tensor], loss: Any, scale: Any) -> Tensor:
        """Forward and backward over all microbatches. `loss` says which result that is."""
        return self._schedules(loss).run(step, sources, scale)

    def _prepare(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        return sources

    def _forward(self, step: Step, *sources: Tensor) -> list[Tensor]:
        run, pipeline = Run(self, step, sources), self.pipeline
        made: dict[int | None, Sequence[Tensor]] = {None: run.chunk(pipeline.prelude, 0, ())}
        token = run.token
        for number, chunk in pipeline.chunks.items():
            token, *received = _Receive.apply(token, self.group, (number - 1) % self.group.size, chunk.received[0])
            outputs, count = run.chunk(chunk, 0, received), len(chunk.sent[0])
            token = _Send.apply(token, self.group, (number + 1) % self.group.size, chunk.sent[0], *outputs[:count])
            made[number] = outputs[count:]
        outputs, count = run.arrange(made), len(pipeline.reaches)
        kinds = pipeline.types[:count]
        return [*_Join.apply(token, run.used, kinds, *outputs[:count]), *self.new_values(outputs, sources)]

    def new_values(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
        """Of the placeholders that the call writes to, for each stage that holds them."""
        first = len(self.pipeline.reaches)
        values = [self.from_maker(outputs[at].detach(), at) for at in range(first, len(outputs))]
        owners = [self.pipeline.sources[number].owner for number in self._written]
        return [x if owner in (None, self.group.index) else x[:0] for x, owner in zip(values, owners, strict=True)]

    def from_maker(self, value: Tensor, number: int) -> Tensor:
        maker = self.pipeline.makers[number]
        return (
            value
            if maker is None or self.group.size == 1
            else _Broadcast.apply(value, self.group, maker % self.group.size)
        )

    def _deliver(self, step: Step, value: Tensor, number: int, reader: Reader, rows: Rows | None) -> Tensor:
        world, result = self.world, self._results[number]
        assert isinstance(result, Result)
        whole, own_rows = replicated(world.mesh), rows and result.form == "rows"

        def finish(x: Tensor) -> Tensor:
            x = result.gather(step, self.from_maker(x, number)).contiguous()
            if rows and own_rows:
                per_row = result.shape[0] // rows.total
                move = Move.between(whole, (Split(0, 1, per_row),) * len(whole), result.shape, world.mesh)
                return rows.own(LocalReshard([move], result.name)(step, x), per_row)
            return rows.shared(x) if rows else x

        if result.form == "sharded":
            return as_dtensor(world, finish(value), to_placements(whole), result.shape)
        shape = (
            (rows.counts[world.index] * result.shape[0] // rows.total, *result.shape[1:])
            if rows and own_rows
            else result.shape
        )
        return (
            reader.defer([value], finish, shape, result.name, None)
            if result.lazy and not reader.in_step
            else finish(value)
        )


def _empty(kind: TensorType, device: torch.device) -> Tensor:
    return torch.empty(kind.shape, dtype=kind.dtype, device=device)


class _Borrow(torch.autograd.Function):
    """Local parts for this stage, and a token that all else hangs on. A weight that several stages use is lent out."""

    @staticmethod
    def forward(ctx: Any, group: Group, pipeline: Pipeline, used: set[int], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.constants = group, pipeline, used, sources
        parts, me = [_torch.local_tensor(x).detach() for x in sources], group.index
        for number, (owner, users, shape) in enumerate(pipeline.sources):
            for user in (user for user in users if owner not in (None, user) and me in (owner, user)):
                part = (
                    parts[number].to(group.network.device)
                    if me == owner
                    else parts[number].new_empty(shape, device=group.network.device)
                )
                group.pass_on([part], owner, user).wait()
                parts[number] = parts[number] if me == owner else part.to(parts[number].device)
        ctx.mark_non_differentiable(*(part for part, x in zip(parts, sources, strict=True) if not x.requires_grad))
        return torch.empty(0, device=group.network.device), *parts

    @staticmethod
    def backward(ctx: Any, token: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        group, pipeline, used, sources = ctx.constants
        reached, me, device = (
            frozenset().union(*(pipeline.reaches[at] for at in used)),
            group.index,
            group.network.device,
        )
        results: list[Tensor | None] = [None] * len(sources)
        for number in sorted(reached):
            (owner, users, shape), source, grad = pipeline.sources[number], sources[number], grads[number]
            local = _torch.local_tensor(source)
            grad = local.new_zeros(shape if me in users else local.shape) if grad is None else grad.contiguous()
            if owner is None:
                grad = (
                    group.all_reduce(grad.to(device).view(-1)).wait().view(shape).to(local.device)
                    if group.size > 1
                    else grad
                )
            for user in (user for user in users if owner not in (None, user) and me in (owner, user)):
                part = torch.empty_like(grad, device=device) if me == owner else grad.to(device)
                group.pass_on([part], user, owner).wait()
                grad = part.to(local.device).add_(grad) if me == owner else torch.zeros_like(local)
            results[number] = laid_out_like(source, grad) if isinstance(source, DTensor) else grad
        return None, None, None, *results


class _Receive(torch.autograd.Function):
    """Takes values from the stage before, and in backward sends it their gradients."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, group: Group, peer: int, kinds: Sequence[TensorType]) -> tuple[Tensor, ...]:
        ctx.constants = group, peer, kinds
        values = [_empty(kind, token.device) for kind in kinds]
        group.pass_on(values, peer, group.index).wait()
        ctx.mark_non_differentiable(*(x for x, kind in zip(values, kinds, strict=True) if not kind.requires_grad))
        return token.detach(), *values

    @staticmethod
    def backward(ctx: Any, token: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, peer, kinds = ctx.constants
        group.pass_on(
            [g.contiguous() for g, kind in zip(grads, kinds, strict=True) if kind.requires_grad], group.index, peer
        ).wait()
        return token, None, None, None


class _Send(torch.autograd.Function):
    """Hands values to the next stage, and in backward receives their gradients."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, group: Group, peer: int, kinds: Sequence[TensorType], *values: Tensor
    ) -> Tensor:
        ctx.constants = group, peer, kinds
        group.pass_on([x.contiguous() for x in values], group.index, peer).wait()
        return token.detach()

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        group, peer, kinds = ctx.constants
        grads = [_empty(kind, token.device) if kind.requires_grad else None for kind in kinds]
        group.pass_on([grad for grad in grads if grad is not None], peer, group.index).wait()
        return token, None, None, None, *grads


class _Join(torch.autograd.Function):
    """Makes a backward pass from any result go through every stage's sends and receives."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, used: set[int], kinds: Sequence[TensorType], *results: Tensor
    ) -> tuple[Tensor, ...]:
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


class _Broadcast(torch.autograd.Function):
    """Every stage then does the same with the value, so the maker's own gradient is the whole one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, root: int) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        group.broadcast(result.view(-1), root).wait()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None
