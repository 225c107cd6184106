"""Memory limits, offload and prefetching, with no ranks."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from common import least_memory
from models import llama, text
from torch import nn

import autopar
from autopar.cost.presets import PRESETS
from autopar.runtime.nodes.replay import Segment, Tapes
from autopar.util.units import parse_bytes

deep = partial(llama, num_hidden_layers=4, use_cache=False)
long = partial(text, length=64, padded=False)


def test_only_as_much_is_recomputed_as_the_limit_needs():
    model, batch = deep(), long(0)
    options = {"strategy": "dp", "hardware": dataclasses.replace(PRESETS["cpu"], flops=1e9)}
    loose, least = autopar.make_plan(model, 2, batch, **options), least_memory(model, 2, batch, **options)
    limits = [round(least + share * (1.05 * loose.peak_bytes - least)) for share in (1, 0.85, 0.4, 0)]
    plans = [autopar.make_plan(model, 2, batch, memory_limit=limit, **options) for limit in limits]
    assert all(plan.peak_bytes <= limit for plan, limit in zip(plans, limits, strict=True))
    assert [plan.step_seconds for plan in plans] == sorted({plan.step_seconds for plan in plans})
    assert not plans[0].recomputed and 0 < len(plans[1].recomputed) < 4
    assert not any(whole for _, whole in plans[1].recomputed) and any(whole for _, whole in plans[3].recomputed)
    assert least_memory(model, 2, batch, recompute=False, **options) > loose.peak_bytes


def test_offload_takes_weights_and_state_off_a_gpu():
    with torch.device("meta"):
        model = deep(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24)
    on, off = (
        autopar.make_plan(model, 2, text(0), strategy="zero3", hardware="h100", offload=x) for x in (True, False)
    )
    assert "optimizer state" not in on.memory and on.peak_bytes < 0.2 * off.peak_bytes
    assert on.step_seconds > off.step_seconds


def test_sizes_are_read_as_people_write_them():
    good = {"70GB": 70e9, " 1.5 GiB": 1.5 * 2**30, "512mb": 512e6, "80G": 80e9, "1e9": 1e9, 4096: 4096, 2e9: 2e9}
    assert {size: parse_bytes(size) for size in good} == good
    for bad in ("lots", "-1GB", "", 0, True, float("nan"), float("inf"), "1 GBs"):
        with pytest.raises(autopar.AutoparError, match="memory_limit"):
            autopar.make_plan(nn.Linear(2, 2), 2, (torch.ones(2),), memory_limit=bad)


def test_a_gather_may_be_the_prefetch_of_one_that_it_needs():
    def doubling(step, inputs):
        return lambda: [2 * inputs[0]]

    first = Segment("first", doubling)
    first.prefetch = second = Segment("second", doubling, needs=[first])
    tapes, shard, x = Tapes(SimpleNamespace(weights=None)), torch.ones(3), torch.ones(3, requires_grad=True)
    half, full = 2 * shard, 4 * shard
    y = tapes.saving(None, [second], lambda: x * full)
    tapes.drop(second, [half], [full])
    tapes.drop(first, [shard], [half])
    y.sum().backward()
    assert x.grad.tolist() == [4, 4, 4]
