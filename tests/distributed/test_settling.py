"""Captures end: what changes in every step becomes an input or a symbol, or is no part of the graph's key."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import Meter, assert_close, assert_same_gradients, on_ranks, pair, slow
from models import Lambda
from torch import nn

import autopar
from autopar.engine.engine import engine_of

SETTLED = 5  # steps


def rows(step, count=8):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(step))


def picks(step, count):
    """At least two are true."""
    return torch.arange(count) * 7 % count < 2 + step % (count - 2)


def annealed(self, x, alpha):
    return (self.net(x) * alpha + (1 - alpha) ** 2).square().mean() / (alpha + 2)


def scheduled(self, x, step):
    return self.net(x).square().mean() * (2 + math.cos(math.pi * step / 50)) * math.exp(-step / 90) / math.sqrt(step)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.alpha = alpha
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.alpha * grad, None


def adversarial(self, x, alpha):
    return self.head(Reverse.apply(self.net(x), alpha)).square().mean()


def typed(self, x, alpha):
    return self.net(x).square().mean() * (alpha if isinstance(alpha, float) else 1)


def named(self, x, names, ids=None):
    return {"loss": self.net(x).square().mean(), "names": names}


def exactly_typed(self, x, names):
    return self.net(x).square().mean() * (2 if type(names) is list else 1)


def from_record(self, batch):
    return self.net(batch["x"]).square().mean()


def labelled(self, x, labels):
    return nn.functional.cross_entropy(self.net(x), torch.tensor(labels, device=x.device))


def weighted(self, x, weights):
    return (self.net(x).square().mean(1) * torch.from_numpy(weights).float()).mean()


def summed(self, x, weights):
    return self.net(x).square().mean() * float(weights.sum())


def cut(self, x, lengths):
    return sum(part[:n].sum() for part, n in zip(self.net(x), lengths, strict=True))


def masked(self, x, mask):
    return self.head(self.net(x)[mask]).square().mean()


def counted(self, x, mask):
    (at,) = torch.where(mask)
    return self.net(x)[at].square().sum() / mask.sum().item()


def grouped(self, x, groups):
    found, inverse = groups.unique(return_inverse=True)
    return x.new_zeros(found.shape[0], 8).index_add(0, inverse, self.net(x)).square().mean()


def per_image(self, x, counts):
    return sum(part.mean(0).square().sum() for part in self.net(x).split(counts.tolist()))


def resized(self, x):
    small = nn.functional.interpolate(self.net(x).transpose(1, 2), scale_factor=0.5)
    return (nn.functional.interpolate(small, x.shape[1], mode="linear") * x.mT).mean()


def by_attribute(self, x):
    self.calls += 1
    return (self.net(x) / self.temperature).square().mean() * min(self.calls / 100, 1)


def branching(self, x):
    return self.net(x)[:, : len(x) % 7 + 1].square().mean()


# Each with its arguments in a step, and whether it ends up as one graph.
CASES = [
    (annealed, lambda step: (rows(step), 1 - step / 9), True),
    (scheduled, lambda step: (rows(step), step + 1), True),
    (adversarial, lambda step: (rows(step), step / 9), True),
    (typed, lambda step: (rows(step), 1.5 + step), True),
    (named, lambda step: (rows(step), [f"{step}-{dist.get_rank()}"] * step, [step, 0, -step]), True),
    (exactly_typed, lambda step: (rows(step), [str(step)]), False),
    (from_record, lambda step: ({"x": rows(step), "file": f"{step}.png", "meta": {"time": step / 3}},), True),
    (labelled, lambda step: (rows(step, 6 + step), [(step * at) % 8 for at in range(6 + step)]), True),
    (weighted, lambda step: (rows(step), np.arange(8.0) + step), True),
    (summed, lambda step: (rows(step), np.arange(3.0)), True),
    (cut, lambda step: (rows(step, 4), [2 + (step + at) % 6 for at in range(4)]), True),
    (masked, lambda step: (rows(step, 8 + 2 * step), picks(step, 8 + 2 * step)), True),
    (counted, lambda step: (rows(step, 20), picks(step, 20)), True),
    (grouped, lambda step: (rows(step, 20), torch.arange(20) % (2 + step)), True),
    (per_image, lambda step: (rows(step, 7 + 2 * step), torch.tensor([2 + step, 3, 2 + step])), True),
    (resized, lambda step: (rows(step, 4 * (9 + step)).view(4, -1, 8),), True),
    (by_attribute, lambda step: (rows(step),), True),
    (branching, lambda step: (rows(step, 8 + 2 * step),), False),
]


def build(forward):
    model = Lambda(forward, net=nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), head=nn.Linear(8, 2))
    model.calls, model.temperature = 0, 1.0
    return model


def check_case(forward, arguments, is_one_graph, options):
    model, reference = pair(lambda: build(forward), **options)
    settled, captures = SETTLED if is_one_graph else 17, []
    for step in range(settled + 6):
        meters, losses = (Meter(), Meter()), []
        for each, meter in zip((model, reference), meters, strict=True):
            each.zero_grad()
            each.temperature, each.steps = 2 - step / 50, step
            with meter if step > settled else torch.enable_grad():
                output = each(*(given := arguments(step)))
                assert not isinstance(output, dict) or output["names"] is given[1]
                losses.append(output["loss"] if isinstance(output, dict) else output)
                losses[-1].backward()
        assert_close(*losses, f"{forward.__name__} in step {step}")
        assert_same_gradients(model, reference)
        captures.append(engine_of(model).num_captures)
    assert model.calls == reference.calls
    assert captures[settled - 1] == captures[-1], (forward.__name__, captures)
    assert bool(autopar.get_plan(model).breaks) != is_one_graph, (forward.__name__, autopar.get_plan(model).breaks)
    assert not any(
        "no rule" in each.reason
        for each in autopar.get_plan(model).unsplit
        if forward is adversarial and options["strategy"] == "dp"
    )
    assert meters[0].flops < 0.7 * meters[1].flops, forward.__name__


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "dp"},
        slow({"strategy": "zero3", "recompute": True}),
        slow({"strategy": "1d"}),
        slow({"strategy": "dp", "compile": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("cases", [CASES[:9], slow(CASES[9:])], ids=["arguments", "data and attributes"])
def test_a_run_settles(cases, options):
    on_ranks(2, lambda: [check_case(*case, options) for case in cases], timeout=550)


def test_a_replaced_holder_of_a_changing_number_is_noticed():
    def forward(self, x):
        return self.net(x).square().mean() * self.settings["scale"]

    def check():
        model, reference = pair(lambda: build(forward), strategy="dp")
        model.settings, reference.settings = {}, {}
        for step in range(8):
            for each in (model, reference):
                each.settings = {} if step == 5 else each.settings
                each.settings["scale"] = 1.5 + step
            assert_close(model(rows(0)), reference(rows(0)))

    on_ranks(2, check)


def test_ranks_that_pass_other_floats_are_told():
    def check():
        model = autopar.autoparallelize(build(annealed), strategy="dp")
        for step in range(4):
            model(rows(0), step / 7)
        with pytest.raises(autopar.AutoparError, match=r"other values for numbers|different inputs"):
            model(rows(0), 0.5 + dist.get_rank())

    on_ranks(2, check)


def test_an_argument_that_was_left_unread_is_read_on_another_path():
    def forward(self, x, names):
        return self.net(x).square().mean() * (len(names) if self.calls else 1)

    def check():
        model, reference = pair(lambda: build(forward), strategy="dp")
        for step in range(8):
            model.calls = reference.calls = step > 4
            assert_close(model(rows(0), ["a"] * step), reference(rows(0), ["a"] * step))
        assert not autopar.get_plan(model).breaks

    on_ranks(2, check)
