"""A rank's part of a pipeline, and what the chunks and microbatches of one call share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import AutoparError
from autopar.ir.graph import TensorType
from autopar.ir.layout import Shape
from autopar.ir.sizes import PerShape
from autopar.runtime.comm.collectives import Communicator, Group
from autopar.runtime.comm.sparse import no_rows
from autopar.runtime.comm.world import World
from autopar.runtime.nodes.marks import run_graph
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.runtime.params.tensor import laid_out_like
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
    received: PerShape[list[TensorType]]
    sent: PerShape[list[TensorType]]


class StageInput(NamedTuple):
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
    sources: list[StageInput]
    buckets: list[tuple[list[int], LocalReshard]]  # the parameters that are resharded once a step
    makers: list[int | None]  # the chunk
    types: PerShape[Any]  # of the local parts
    reaches: list[frozenset[int]]  # the placeholders that a result's gradient reaches


class Microbatch(Communicator):
    """A stage's ranks as its graphs see them, with the microbatches as the first axis."""

    def __init__(self, world: World, axis: int | None, count: int, index: int) -> None:
        ends = (world.mesh, 1), (world.coordinate, 0)
        mesh, at = ([alone if number == axis else each for number, each in enumerate(x)] for x, alone in ends)
        super().__init__((count, *mesh), (index, *at), world.device, world.direct)
        self._world = world
        self.in_flight = world.in_flight
        self.can_send = world.can_send

    def lost(self, where: str, error: BaseException) -> AutoparError:
        return self._world.lost(where, error)

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[object]]) -> list[object]:
        assert 0 not in group.axes, "microbatches cannot communicate"
        group.kind = kind or group.kind
        in_world = self._world.group(tuple(axis - 1 for axis in group.axes), group.label)
        return self._world.issue(in_world, kind, num_bytes, launch)


class PipelineCall:
    """One call's view of the parameters and inputs, which all its chunks and microbatches share."""

    def __init__(
        self,
        pipeline: Pipeline,
        group: Group,
        steps: Sequence[Step],
        inputs: Sequence[Tensor],
        indices: Sequence[Sequence[Tensor]],
    ) -> None:
        """There is a step for each microbatch. In a packed graph, each has its own `indices` as its last inputs."""
        self._indices = [dict(enumerate(each, len(inputs) - len(each))) for each in indices]
        self.pipeline = pipeline
        self.group = group
        self._steps = steps
        self.sizes = [step.sizes for step in steps if step.sizes is not None]
        self.used: set[int] = set()  # the results that the current backward pass starts from
        self.token, *self._parts = _Borrow.apply(self.group, self.pipeline, self.used, *inputs)
        # By placeholder, and whether it has been through its reshard.
        self.values = {(number, False): part for number, part in enumerate(self._parts)}
        for numbers, reshard in self.pipeline.buckets:
            parts = reshard(self.step(0), *(self._parts[number] for number in numbers))
            self.values |= {(number, True): part for number, part in zip(numbers, parts, strict=True)}
        # The outputs of each of this stage's chunks that has run, by its number, and under None the prelude's.
        self.made: dict[int | None, Sequence[Tensor]] = {None: self.chunk(self.pipeline.prelude, 0, ())}

    def step(self, microbatch: int) -> Step:
        return dataclasses.replace(self._steps[microbatch])

    def release(self) -> None:
        """Let go of the gathered weights."""
        self.values.clear()
        self._parts.clear()

    def chunk(self, chunk: Chunk, microbatch: int, received: Sequence[Tensor], later: Any = None) -> Sequence[Tensor]:
        (step := self.step(microbatch)).later = later
        own = self._indices[microbatch] if self._indices else {}
        sources = [own[source[0]] if source[0] in own else self.values[source] for source in chunk.sources]
        with torch.autocast(self.token.device.type, enabled=False):
            return run_graph(chunk.graph, step, *sources, *received)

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


def empty_of(kind: TensorType, device: torch.device) -> Tensor:
    return torch.empty(kind.shape, dtype=kind.dtype, device=device)


class _Borrow(torch.autograd.Function):
    """This stage's local shards, and a token that all else depends on. A weight that several stages use is lent out."""

    @staticmethod
    def forward(
        ctx: _torch.Context, group: Group, pipeline: Pipeline, used: set[int], *sources: Tensor
    ) -> tuple[Tensor, ...]:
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
    def backward(ctx: _torch.Context, token: object, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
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
                grad = no_rows(local) if grad is None else grad
                results[number] = laid_out_like(tensor, grad) if isinstance(tensor, DTensor) else grad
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
