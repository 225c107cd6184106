"""Runs one stage's part of a pipeline's schedule: its microbatches forward and backward, and its messages."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ir.graph import TensorType
from autopar.ir.schedules import BACKWARD, FORWARD, Action, Exchange, defers_weight_grads, program_of
from autopar.runtime.comm.collectives import Pending
from autopar.runtime.pipeline.run import PipelineCall

_SENDS_IN_FLIGHT = 2  # a stage waits for older ones, which frees their tensors


class _Forwarded(NamedTuple):
    """What the backward pass of one microbatch through one chunk needs."""

    inputs: list[Tensor]  # those that the chunk before expects a gradient for
    outputs: list[Tensor]  # those that get a gradient from the next chunk, or else the loss


class StageRunner:
    """One `train_step` on one stage. `loss` says which of the graph's results that is, and `scale` multiplies it."""

    def __init__(self, run: PipelineCall, loss: int, scale: float | Tensor) -> None:
        self._run, self._pipeline, self._group, self._scale = run, run.pipeline, run.group, scale
        self._last_chunk = run.pipeline.num_chunks - 1
        self._loss_position = run.pipeline.makers[:loss].count(self._last_chunk)
        self._losses: list[Tensor] = []
        self._outgoing: dict[Action, Sequence[Tensor]] = {}  # by the action that has made them
        self._incoming: dict[Action, tuple[Pending, list[Tensor]]] = {}  # by the action that needs them
        self._sends: collections.deque[Pending] = collections.deque()
        # These two go by chunk and microbatch.
        self._forwarded: dict[tuple[int, int], _Forwarded] = {}
        self._weight_grads: dict[tuple[int, int], list[Callable[[], None]]] = {}

    def run(self) -> list[Tensor]:
        """Returns each microbatch's part of the loss, on the last stage."""
        pipeline, group = self._pipeline, self._group
        for task in program_of(pipeline.schedule, group.index, group.size, pipeline.num_chunks, pipeline.microbatches):
            if isinstance(task, Exchange):
                self._start(task)
            elif task.kind == FORWARD:
                self._forward(task)
            elif task.kind == BACKWARD:
                self._backward(task)
            else:
                waiting = self._weight_grads.pop((task.chunk, task.microbatch))
                while waiting:
                    waiting.pop()()
        self._finish_sends(keep=0)
        return self._losses

    def _forward(self, action: Action) -> None:
        run, (_, number, microbatch) = self._run, action
        chunk, sizes = self._pipeline.chunks[number], run.sizes[microbatch]
        received = self._receive(action)
        inputs = [x.requires_grad_() for x in _differentiable(received, sizes[chunk.received])]
        if defers_weight_grads(self._pipeline.schedule):
            self._weight_grads[number, microbatch] = []
        results = run.chunk(chunk, microbatch, received, self._weight_grads.get((number, microbatch)))
        num_sent = len(sizes[chunk.sent])
        sent, kept = results[:num_sent], results[num_sent:]
        run.keep(number, kept)
        if number == self._last_chunk:
            self._losses.append(kept[self._loss_position].detach())
            outputs = [kept[self._loss_position].sum() * self._scale]
        else:
            self._outgoing[action] = sent
            outputs = _differentiable(sent, sizes[chunk.sent])
        self._forwarded[number, microbatch] = _Forwarded(inputs, outputs)

    def _backward(self, action: Action) -> None:
        inputs, outputs = self._forwarded.pop((action.chunk, action.microbatch))
        grads = [torch.ones_like(outputs[0])] if action.chunk == self._last_chunk else self._receive(action)
        roots = [at for at, x in enumerate(outputs) if x.requires_grad]
        if roots:
            torch.autograd.backward([outputs[at] for at in roots], [grads[at] for at in roots])
        if action.chunk > 0:
            self._outgoing[action] = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]

    def _start(self, exchange: Exchange) -> None:
        """A buffer is made only when its message is due, and at that microbatch's own shape."""
        group = self._group
        going = self._outgoing.pop(exchange.sent_by) if exchange.sent_by else ()
        kinds = self._types_needed_by(exchange.needed_by) if exchange.needed_by else ()
        coming = [torch.empty(kind.shape, dtype=kind.dtype, device=group.network.device) for kind in kinds]
        pending = group.exchange(going, coming, exchange.peer, f"send or receive of stage {group.index}")
        if exchange.needed_by:
            self._incoming[exchange.needed_by] = pending, coming
        if exchange.sent_by:
            self._sends.append(pending)
            self._finish_sends(keep=_SENDS_IN_FLIGHT)

    def _types_needed_by(self, action: Action) -> Sequence[TensorType]:
        chunk, sizes = self._pipeline.chunks[action.chunk], self._run.sizes[action.microbatch]
        return sizes[chunk.received] if action.kind == FORWARD else [x for x in sizes[chunk.sent] if x.requires_grad]

    def _receive(self, action: Action) -> list[Tensor]:
        if action.kind == FORWARD and action.chunk == 0:
            return []
        pending, tensors = self._incoming.pop(action)
        pending.wait()
        return tensors

    def _finish_sends(self, keep: int) -> None:
        while len(self._sends) > keep:
            self._sends.popleft().wait()


def _differentiable(tensors: Sequence[Tensor], kinds: Sequence[TensorType]) -> list[Tensor]:
    return [x for x, kind in zip(tensors, kinds, strict=True) if kind.requires_grad]
