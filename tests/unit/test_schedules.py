"""The order of a pipeline's actions and messages."""

import pytest
import torch
from common import SLOW
from models import llama, text
from nccl_replay import Messages, Wait, assert_no_hang

import autopar
from autopar.ir.schedules import (
    BACKWARD,
    FORWARD,
    WEIGHTS,
    Action,
    ChunkCost,
    Exchange,
    allows_zero_bubble,
    order_of,
    program_of,
    schedule_name,
    simulate,
    span_and_idle,
)


def spelt(order):
    return " ".join(f"{x.chunk}{x.kind[0].upper()}{x.microbatch}" for x in order)


def test_the_orders_are_the_published_ones():
    assert spelt(order_of("1F1B", 0, 2, 2, 3)) == "0F0 0F1 0B0 0F2 0B1 0B2"
    assert spelt(order_of("GPipe", 1, 4, 4, 2)) == "1F0 1F1 1B0 1B1"
    assert spelt(order_of("interleaved 1F1B", 1, 2, 4, 2)) == "1F0 1F1 3F0 3B0 3F1 3B1 1B0 1B1"
    assert spelt(order_of("zero bubble", 1, 2, 2, 3)) == "1F0 1B0 1F1 1B1 1W0 1F2 1B2 1W1 1W2"


def calls_of(program, stage, stages, chunks):
    """A stage's calls for the model of NCCL. A message's count names the action that needs it."""
    calls, made, arriving = [], set(), {}
    for number, task in enumerate(program):
        if isinstance(task, Exchange):
            messages = [(task.peer, stage, task.needed_by, torch.float32)] if task.needed_by else []
            arriving[task.needed_by] = number
            if sent := task.sent_by:
                made.remove(sent)
                reader = sent._replace(chunk=sent.chunk + (1 if sent.kind == FORWARD else -1))
                messages.append((stage, task.peer, reader, torch.float32))
            calls.append(Messages(number, ("pipeline", tuple(range(stages))), messages, True))
        elif task.kind != WEIGHTS:
            made.add(task)
            if (task.kind, task.chunk) not in ((FORWARD, 0), (BACKWARD, chunks - 1)):
                calls.append(Wait(arriving.pop(task)))
    return calls


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 1), (2, 3), (2, 8), (3, 5), (3, 6), (4, 2), (5, 10), (8, 16)])
@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("zero_bubble", [False, True])
def test_every_message_meets_its_receive_under_nccls_rules(stages, microbatches, turns, zero_bubble):
    sizes = stages, stages * turns, microbatches
    name = schedule_name(*sizes, zero_bubble and allows_zero_bubble(*sizes))
    programs = [program_of(name, stage, *sizes) for stage in range(stages)]
    for stage, program in enumerate(programs):
        assert tuple(x for x in program if isinstance(x, Action)) == order_of(name, stage, *sizes)
    assert_no_hang([calls_of(program, stage, stages, stages * turns) for stage, program in enumerate(programs)])


def test_the_bubbles_of_equal_stages_are_the_known_ones():
    costs = [ChunkCost(forward=1, backward=2, weights=1, delay=0)] * 4
    assert span_and_idle(simulate("1F1B", 4, 8, costs)) == (33, 9)
    assert span_and_idle(simulate("zero bubble", 4, 8, costs)) == (27, 3)


def test_four_stages_idle_at_most_half_as_long_as_under_1f1b(tmp_path):
    model = llama(num_hidden_layers=4, hidden_size=64, intermediate_size=256, use_cache=False)
    plan = autopar.make_plan(model, 4, text(0, 8, 32, padded=False), strategy="pipeline", microbatches=8, hardware=SLOW)
    idle = {each.schedule: each.idle_seconds for each in plan.stages.compared}
    assert span_and_idle(plan.stages.timeline())[1] == idle[plan.stages.schedule] < idle["1F1B"] / 2
    plan.save(tmp_path / "plan.json")
    loaded = autopar.Plan.load(tmp_path / "plan.json")
    assert loaded.stages == plan.stages
    loaded.save(tmp_path / "plan.html")
    for shown in ((tmp_path / "plan.html").read_text(), plan.explain("lm_head")):
        assert "zero bubble (chosen)" in shown and "1F1B" in shown
