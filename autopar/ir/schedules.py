"""The order in which a pipeline's stages work under each schedule, and the timeline and messages that follow from it.

In a zero-bubble schedule, backward gives only the gradients that the stage before is waiting for. Those of the weights
come later, where the stage would otherwise idle.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weight gradients"
ZERO_BUBBLE, INTERLEAVED_ZERO_BUBBLE = "zero bubble", "interleaved zero bubble"


class Action(NamedTuple):
    """One pass of one microbatch through one chunk."""

    kind: str
    chunk: int
    microbatch: int


class ChunkCost(NamedTuple):
    """Seconds for one microbatch. `weights` is the part of `backward` that can be put off."""

    forward: float
    backward: float
    weights: float
    delay: float  # until what it sends has arrived


class TimeSlot(NamedTuple):
    """An action in time."""

    action: Action
    start: float
    stop: float


class Exchange(NamedTuple):
    """One batch of messages with a neighbouring stage: one action's results go out, and another's operands come in."""

    peer: int
    sent_by: Action | None = None
    needed_by: Action | None = None


def defers_weight_grads(schedule: str) -> bool:
    return schedule in (ZERO_BUBBLE, INTERLEAVED_ZERO_BUBBLE)


def schedule_name(num_stages: int, num_chunks: int, microbatches: int, zero_bubble: bool) -> str:
    if zero_bubble:
        return INTERLEAVED_ZERO_BUBBLE if num_chunks > num_stages else ZERO_BUBBLE
    if num_chunks > num_stages:
        return "interleaved 1F1B" if microbatches % num_stages == 0 else "looped"
    return "1F1B" if microbatches >= num_stages else "GPipe"


def allows_zero_bubble(num_stages: int, num_chunks: int, microbatches: int) -> bool:
    """The microbatches run in equal rounds."""
    if not 1 < num_stages <= microbatches:
        return False
    return microbatches % (num_stages if num_chunks > num_stages else microbatches // num_stages) == 0


@functools.lru_cache(256)
def order_of(schedule: str, stage: int, num_stages: int, num_chunks: int, microbatches: int) -> tuple[Action, ...]:
    """Some forward passes to warm up, then forward and backward in turn, and then what is left."""
    own, later = range(stage, num_chunks, num_stages), num_stages - 1 - stage
    per_round = num_stages if len(own) > 1 and schedule != "looped" else microbatches
    rounds = [range(first, first + per_round) for first in range(0, microbatches, per_round)]
    forward = [Action(FORWARD, chunk, at) for each in rounds for chunk in own for at in each]
    backward = [Action(BACKWARD, chunk, at) for each in rounds for chunk in reversed(own) for at in each]
    if schedule in ("GPipe", "looped"):
        return *forward, *(backward if schedule == "GPipe" else (x._replace(kind=BACKWARD) for x in reversed(forward)))
    warmup = (len(own) - 1) * per_round + later * (2 if schedule == "interleaved 1F1B" else 1)
    order, waiting = forward[:warmup], collections.deque[Action]()
    for number, action in enumerate(backward, warmup):
        order += [*forward[number : number + 1], action]
        if defers_weight_grads(schedule):
            waiting.append(action._replace(kind=WEIGHTS))
            order += [waiting.popleft()] if len(waiting) > stage else []
    return *order, *waiting


def most_in_flight(order: Sequence[Action], chunk: int) -> int:
    """The most microbatches whose activations a chunk holds at once."""
    last, count, most = WEIGHTS if order[-1].kind == WEIGHTS else BACKWARD, 0, 0
    for action in order:
        if action.chunk == chunk:
            count += (action.kind == FORWARD) - (action.kind == last)
            most = max(most, count)
    return most


def simulate(schedule: str, num_stages: int, microbatches: int, costs: Sequence[ChunkCost]) -> list[list[TimeSlot]]:
    """Each stage's timeline, if every action starts as soon as its stage is free and its input has arrived."""
    orders = [order_of(schedule, stage, num_stages, len(costs), microbatches) for stage in range(num_stages)]
    defers = defers_weight_grads(schedule)
    timelines: list[list[TimeSlot]] = [[] for _ in orders]
    finished: dict[Action, float] = {}
    awake = collections.deque(range(num_stages))
    while awake:
        stage = awake.popleft()
        order, timeline, before = orders[stage], timelines[stage], len(timelines[stage])
        while len(timeline) < len(order):
            kind, chunk, _ = action = order[len(timeline)]
            cost, start = costs[chunk], timeline[-1].stop if timeline else 0.0
            source = chunk - 1 if kind == FORWARD else chunk + 1
            if kind != WEIGHTS and 0 <= source < len(costs):
                if (arrival := finished.get(action._replace(chunk=source))) is None:
                    break
                start = max(start, arrival + costs[min(source, chunk)].delay)
            seconds = {FORWARD: cost.forward, BACKWARD: cost.backward - defers * cost.weights, WEIGHTS: cost.weights}
            finished[action] = start + seconds[kind]
            timeline.append(TimeSlot(action, start, finished[action]))
        if len(timeline) > before:
            awake.extend(each for each in {(stage - 1) % num_stages, (stage + 1) % num_stages} if each not in awake)
    assert all(len(timeline) == len(order) for timeline, order in zip(timelines, orders, strict=True))
    return timelines


def span_and_idle(timelines: Sequence[Sequence[TimeSlot]]) -> tuple[float, float]:
    """The seconds until all stages have finished, and those in which a stage idles, on average."""
    span = max(timeline[-1].stop for timeline in timelines)
    return span, span - sum(slot.stop - slot.start for timeline in timelines for slot in timeline) / len(timelines)


@functools.lru_cache(256)
def program_of(
    schedule: str, stage: int, num_stages: int, num_chunks: int, microbatches: int
) -> tuple[Action | Exchange, ...]:
    """A stage's actions, and between them the exchanges that it starts.

    NCCL runs a group's messages in the order in which they were started, and a send lasts until its receive runs. So
    all stages sort theirs by one clock: the time at which each would be sent if all chunks were equal. No message then
    waits for a later one. A receive starts ahead of the action that is running at its time, and overlaps it.
    """
    timelines = simulate(schedule, num_stages, microbatches, [ChunkCost(1, 2, 1, 0)] * num_chunks)
    exchanges: dict[tuple[float, int], Exchange] = {}  # by time and peer
    for sender, timeline in enumerate(timelines):
        for action, _, time in timeline:
            target = action.chunk + 1 if action.kind == FORWARD else action.chunk - 1
            receiver = target % num_stages
            if action.kind == WEIGHTS or not 0 <= target < num_chunks or stage not in (sender, receiver):
                continue
            peer = sender + receiver - stage
            exchange = exchanges.get((time, peer), Exchange(peer))
            if stage == sender:
                exchanges[time, peer] = exchange._replace(sent_by=action)
            else:
                exchanges[time, peer] = exchange._replace(needed_by=action._replace(chunk=target))

    # Of the exchanges at one time, every other pair of stages goes first. Else they would form a chain through all.
    keyed: list[tuple[tuple[float, ...], Action | Exchange]] = [((x.stop, -1), x.action) for x in timelines[stage]]
    for (time, peer), exchange in exchanges.items():
        pair = sorted((stage, peer))
        keyed.append(((time, pair[0] % 2, *pair), exchange))
    return tuple(task for _, task in sorted(keyed, key=lambda each: each[0]))
