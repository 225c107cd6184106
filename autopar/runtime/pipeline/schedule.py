"""Runs a pipeline's microbatches, forward and backward, on the schedules of torch.distributed.pipelining."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from autopar import _torch
from autopar.ir.graph import TensorType
from autopar.ir.sizes import Sizes
from autopar.runtime.pipeline.executor import Chunk, PipelineExecutor, Run

_SCHEDULES: dict[str, Any] = {
    "1F1B": pipelining.Schedule1F1B,
    "GPipe": pipelining.ScheduleGPipe,
    "interleaved 1F1B": pipelining.ScheduleInterleaved1F1B,
    "looped": pipelining.ScheduleLoopedBFS,
    "zero bubble": pipelining.ScheduleInterleavedZeroBubble,
    "interleaved zero bubble": pipelining.ScheduleInterleavedZeroBubble,
}
_TOKEN = TensorType((1,), torch.float32, True)


def _on_the_wire(kinds: Sequence[TensorType]) -> list[TensorType]:
    """torch's stages want at least one tensor, and a gradient for each. Doubles hold any index exactly."""
    return [*map(_wire_type, kinds)] or [_TOKEN]


def _wire_type(kind: TensorType) -> TensorType:
    if kind.dtype.is_complex:
        return kind._replace(shape=(*kind.shape, 2), dtype=kind.dtype.to_real())
    return kind if kind.dtype.is_floating_point and kind.dtype.itemsize > 1 else kind._replace(dtype=torch.float64)


def _to_wire(x: Tensor, kind: TensorType) -> Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).to(kind.dtype)


def _from_wire(x: Tensor, kind: TensorType) -> Tensor:
    x = x if kind.requires_grad else x.detach()
    return torch.view_as_complex(x) if kind.dtype.is_complex else x.to(kind.dtype)


class _Link(torch.autograd.Function):
    """Ties tensors together, so that a backward pass through one gives all a dense gradient."""

    @staticmethod
    def forward(ctx: Any, *xs: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach().contiguous() for x in xs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.contiguous() for grad in grads)


class _ChunkModule(torch.nn.Module):
    """A chunk in the form that torch's stages call."""

    def __init__(self, chunk: Chunk, number: int, loss: int | None, puts_off: bool) -> None:
        super().__init__()
        # By microbatch: the weight gradients that its backward pass has left for later.
        self.later: dict[int, list[Callable[[], None]]] | None = collections.defaultdict(list) if puts_off else None
        self.chunk, self.number, self.loss = chunk, number, loss
        self.run: Any = None
        self.microbatch, self.scale = 0, 1.0
        self.losses: list[Tensor] = []

    def forward(self, *arrived: Tensor) -> Any:
        chunk, at = self.chunk, self.microbatch
        anchor, *arrived = _Link.apply(torch.ones(1, device=arrived[0].device, requires_grad=True), *arrived)
        sizes = self.run.sizes[at]
        typed = zip(arrived, sizes[chunk.received], strict=False)
        received = [_from_wire(x, kind) for x, kind in typed]
        outputs, count = (
            self.run.chunk(chunk, at, received, None if self.later is None else self.later[at]),
            len(sizes[chunk.sent]),
        )
        self.run.keep(self.number, outputs[count:])
        if self.loss is not None:
            self.losses.append(outputs[count + self.loss].detach())
            return _Link.apply(anchor, outputs[count + self.loss].sum() * self.scale)[1]
        sent = zip(outputs[:count] or [anchor], _on_the_wire(sizes[chunk.sent]), strict=True)
        return _Link.apply(anchor, *(_to_wire(x, kind) for x, kind in sent))[1:]


class _Stage(pipelining.PipelineStage):
    """Makes each buffer when its message is due, at that microbatch's own shape, and lets it go after use.

    torch's stage makes them all ahead, of one shape. Its memory grows with the microbatches, which must be even.
    """

    submod: _ChunkModule

    def __init__(self, executor: PipelineExecutor, module: _ChunkModule, sizes: Sizes) -> None:
        pipeline, world, chunk = executor.pipeline, executor.world, module.chunk

        def examples(kinds: Sequence[TensorType]) -> tuple[Tensor, ...]:
            dtypes = [kind.dtype for kind in _on_the_wire(kinds)]
            return tuple(torch.zeros(1, dtype=dtype, device=world.device, requires_grad=True) for dtype in dtypes)

        inputs, outputs = examples(sizes[chunk.received]), examples(sizes[chunk.sent])
        group = world.process_group_of(executor.group.axes)
        super().__init__(module, module.number, pipeline.num_chunks, world.device, inputs, outputs, group=group)
        # The interleaved and zero-bubble schedules hold all that they send until the step ends. Here only this many
        # stay in each direction, which is more than can be in flight, so the wait for an older one is never long.
        self.window = 3 * executor.group.size if pipeline.schedule not in ("1F1B", "GPipe", "looped") else 0
        self._sent: tuple[collections.deque[list[Any]], ...] = (collections.deque(), collections.deque())

    def _send(self, ops: list[Any], backward: bool) -> list[Any]:
        if not self.window or not ops:
            return ops
        self._sent[backward].append(_torch.start_stage_messages(ops))
        self.settle(self.window)
        return []

    def settle(self, keep: int) -> None:
        for sent in self._sent:
            while len(sent) > keep:
                for work in sent.popleft():
                    work.wait()

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> Any:
        return self._send(super().get_fwd_send_ops(fwd_chunk_id), False)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> Any:
        return self._send(super().get_bwd_send_ops(bwd_chunk_id), True)

    def _allocate(self, infos: Sequence[Any], kinds: Sequence[TensorType], requires_grad: bool) -> None:
        for info, kind in zip(infos, _on_the_wire(kinds), strict=True):
            info.buffer = torch.empty(kind.shape, dtype=kind.dtype, device=self.device, requires_grad=requires_grad)

    def _release(self, infos: Sequence[Any]) -> None:
        for info in infos:
            info.buffer = torch.empty(0)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Any:
        if not self.is_first:
            kinds = self.submod.run.sizes[fwd_chunk_id][self.submod.chunk.received]
            self._allocate(self.args_recv_info[fwd_chunk_id], kinds, True)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
        if not self.is_last:
            kinds = self.submod.run.sizes[bwd_chunk_id][self.submod.chunk.sent]
            self._allocate(self.grad_recv_info[bwd_chunk_id], kinds, False)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.microbatch = fwd_chunk_id
        result = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        self._release(() if self.is_first else self.args_recv_info[fwd_chunk_id])
        return result

    def backward_one_chunk(self, bwd_chunk_id: int, loss: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Our linears put their weights' gradients off themselves, so torch need not cut autograd's graph in two."""
        super().backward_one_chunk(bwd_chunk_id, loss)
        self._release(() if self.is_last else self.grad_recv_info[bwd_chunk_id])

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        assert self.submod.later is not None
        waiting = self.submod.later.pop(bwd_chunk_id)
        while waiting:
            waiting.pop()()

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Older versions warm the group up with two receives into one buffer. Ours is warm already."""
        return []

    def _validate_fwd_outputs(self, outputs: Any) -> None:
        """Older versions hold every microbatch to the declared shapes."""


class Schedule:
    """`train_step` for one graph. `loss` is its only result."""

    def __init__(self, executor: PipelineExecutor, loss: int, sizes: Sizes) -> None:
        self._executor, pipeline = executor, executor.pipeline
        self.generation = executor.world.control.data.generation  # of the process groups, which the stages hold
        last, kind = pipeline.num_chunks - 1, _SCHEDULES[pipeline.schedule]
        position = pipeline.makers[:loss].count(last)  # of the loss, among the last chunk's outputs
        puts_off = kind is pipelining.ScheduleInterleavedZeroBubble
        self._modules = [
            _ChunkModule(x, at, position if at == last else None, puts_off) for at, x in pipeline.chunks.items()
        ]
        self._stages = [_Stage(executor, module, sizes) for module in self._modules]
        stages = self._stages if len(self._stages) > 1 or puts_off else self._stages[0]
        self._schedule = kind(stages, pipeline.microbatches, lambda loss, _: loss, scale_grads=False)

    def run(self, run: Run, scale: Any) -> list[Tensor]:
        """Returns each microbatch's part of the loss, on the last stage."""
        executor, pipeline = self._executor, self._executor.pipeline
        for module in self._modules:
            module.run, module.scale, module.losses = run, scale, []
        slots = torch.zeros(pipeline.microbatches, device=executor.world.device)
        inputs = [slots] if 0 in pipeline.chunks else []
        try:
            self._schedule.step(*inputs, target=slots, return_outputs=False)
            for stage in self._stages:
                stage.settle(0)
        except RuntimeError as error:
            # A stage wraps its module's errors, so any other comes from the schedule's own messages.
            if error.__cause__:
                raise error.__cause__ from None
            where = executor.group.describe(f"send or receive of stage {executor.group.index}")
            raise executor.world.lost(where, error) from error
        finally:
            for module in self._modules:
                module.run = None
                (module.later or {}).clear()
        return self._modules[-1].losses
