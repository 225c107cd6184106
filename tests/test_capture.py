"""Code that a tracer can silently lose gives one device's result, or an error that names the line."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, on_ranks, pair, train_both
from models import Lambda
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad.clamp(-0.01, 0.01), None


reverse = Reverse.apply


def hooked(m, h, x):
    early = h * 2
    h.register_hook(lambda grad: grad.flip(0) * 3)
    return early + h


def through_views(m, h, x):
    h = h.clone()
    row = h[1]
    h.t()[2:4].mul_(2)
    h.view(-1)[::5] += row.sum()
    h.diagonal().zero_()
    h.chunk(2, 1)[0].detach().add_(1)
    return h * row


def inner_no_grad(m, h, x):
    with torch.no_grad():
        scale = m.first(x).abs().mean()
    return h / scale + h.data


def inner_autocast(m, h, x):
    with torch.autocast("cpu", torch.bfloat16):
        rounded = x @ torch.eye(6)
    return h * rounded.float().sum(1, keepdim=True)


def rebound_buffer(m, h, x):
    m.average = 0.9 * m.average + 0.1 * h.detach().mean(0)
    return h - m.average


def buffer_in_place(m, h, x):
    old = m.average.clone()
    m.average.lerp_(h.detach().mean(0), 0.5)
    return h * old + m.average


def counter(m, h, x):
    m.count += 1
    return h * m.count


def remembered(m, h, x):
    last, m.last = m.last, h.detach()
    return h if last is None else h + last


def weight_in_place(m, h, x):
    m.second.weight.data.clamp_(-0.2, 0.2)
    return h


TRAPS = {
    "custom function": lambda m, h, x: Reverse.apply(h, 2.0),
    "alias of apply": lambda m, h, x: reverse(h, 0.5),
    "tensor hook": hooked,
    "writes through views": through_views,
    "inner no_grad": inner_no_grad,
    "inner autocast": inner_autocast,
    "rebound buffer": rebound_buffer,
    "buffer in place": buffer_in_place,
    "weight in place": weight_in_place,
    "counter": counter,
    "tensor attribute": remembered,
    "checkpoint": lambda m, h, x: checkpoint(torch.tanh, h, use_reentrant=False),
    "reentrant checkpoint": lambda m, h, x: checkpoint(torch.tanh, h, use_reentrant=True),
    "branch on an input": lambda m, h, x: h * 2 if x[0, 0] > 0 else h.sin(),
    "shape from an input": lambda m, h, x: h[x[:, 1] > 0],
    "batch norm": lambda m, h, x: m.norm(h),
    "no rule": lambda m, h, x: torch.fft.rfft(h, n=14).real,
}


def trapped(trap):
    model = Lambda(
        lambda m, x: m.second(trap(m, m.first(x), x)),
        first=nn.Linear(6, 8),
        second=nn.Linear(8, 4),
        norm=nn.BatchNorm1d(8),
        count=0,
        last=None,
    )
    model.register_buffer("average", torch.zeros(8))
    return model


def rows(step):
    x = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))
    x[0, :2] = torch.tensor([(-1.0) ** step, 1.0])
    return (x,)


def check_trap(name):
    for strategy in ("dp", "1d"):
        model, reference = pair(lambda: trapped(TRAPS[name]), 2, strategy=strategy, example_inputs=rows(7))
        share, _ = train_both(model, reference, rows, steps=4)
        assert share < 0.8 and model.count == reference.count


@pytest.mark.parametrize("name", TRAPS)
def test_traps_match_one_device(name):
    on_ranks(2, check_trap, name)


def test_python_randomness_is_drawn_on_every_call():
    def check():
        model, reference = pair(lambda: trapped(lambda m, h, x: h * random.random()), 2, strategy="dp")
        results = []
        for each in (model, reference):
            random.seed(0)
            results.append(torch.stack([each(*rows(0)) for _ in range(3)]))
        assert_close(*results)
        random.seed(torch.distributed.get_rank())
        with pytest.raises(autopar.AutoparError, match="seed `random` and numpy"):
            model(*rows(0))

    on_ranks(2, check)


def test_an_attribute_changed_between_calls_counts():
    def check():
        model, reference = pair(lambda: trapped(lambda m, h, x: h * m.count), 2, strategy="1d")
        for model.count in (1, 2, 1):
            reference.count = model.count
            assert_close(model(*rows(0)), reference(*rows(0)))

    on_ranks(2, check)


@dataclasses.dataclass
class Cache:
    items: list


def test_objects_go_in_and_come_out():
    def forward(m, x, cache):
        cache.items.append(m.layer(x))
        return {"cache": cache, "pair": (Cache([x.add_(1)]), 3)}

    def check():
        model, reference = pair(lambda: Lambda(forward, layer=nn.Linear(6, 4)), 2, strategy="1d")
        for _ in range(2):
            cache, (x,) = Cache([]), rows(0)
            out = model(x, cache)
            assert out["cache"] is cache and out["pair"][0].items[0] is x and out["pair"][1] == 3
            assert_close(cache.items[0], reference.layer(rows(0)[0]))
            assert_close(x, rows(0)[0] + 1)

    on_ranks(2, check)


STASH = []


@pytest.mark.parametrize(
    ("trap", "message"),
    [
        (lambda m, h, x: STASH.append(h) or h * 2, "kept outside the model"),
        (lambda m, h, x: h.retain_grad() or h, "retain_grad"),
        (lambda m, h, x: torch.autograd.grad(h.sum(), h)[0], "runs autograd"),
        (lambda m, h, x: h + torch.rand(8, generator=torch.Generator()), "own torch.Generator"),
        (lambda m, h, x: F.relu(h) if h.sum() > 0 else h, "depends on first"),
    ],
)
def test_what_a_graph_cannot_keep_is_an_error_with_its_line(trap, message):
    with pytest.raises(autopar.AutoparError, match=message) as error:
        autopar.make_plan(trapped(trap), (2,), rows(0))
    assert "test_capture.py:" in str(error.value)
