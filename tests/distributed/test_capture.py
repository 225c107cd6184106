"""Code that a tracer can silently lose gives one device's result, or an error that names the line."""

import dataclasses
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, on_ranks, pair, slow, train_both
from models import Lambda, llama, text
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
        actual = model(*rows(0))
        random.seed(0)
        assert_close(actual, reference(*rows(0)), "the first rank's draw")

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


def test_globals_closures_and_class_attributes_count():
    scale, seen = [1.0], []

    class Scaled(nn.Linear):
        shift = 0

        def forward(self, x):
            seen.append(y := super().forward(x))
            return y * scale[0] * np_scale[0] + self.shift + offset()

    def check():
        global OFFSET
        model, reference = pair(lambda: Scaled(6, 4), 2, strategy="dp")
        for step in range(12):
            scale[0], Scaled.shift, np_scale[0], OFFSET = step // 2, step % 2, step // 3, step // 4
            assert_close(model(*rows(step)), reference(*rows(step)))
            assert len(seen) == 2 * step + 2
            assert_close(*seen[-2:])

    np_scale, offset = np.ones(1), lambda: OFFSET
    on_ranks(2, check)


def loop(m, h, x):
    while h.norm() > 0.7:
        h = h * 0.8
    return h


def direct(m, h, x):
    m.second.weight.data.mul_(0.9 + 0.01 * (h.sum().item() > 0))
    return h * m.first.bias + F.linear(x, m.first.weight) + Reverse.apply(m.first.weight, 2.0).T[0]


def count_in_a_global(m, h, x):
    global OFFSET
    OFFSET = m.count = m.count + 1
    return h * OFFSET


OFFSET = 0
BREAKS = {
    "branch": lambda m, h, x: F.relu(h) if h[0, 0] > 0 else h.sin(),
    "loop": loop,
    "item": lambda m, h, x: h / h.abs().max().item(),
    "shape": lambda m, h, x: h[h.sum(1) > h.sum(1).min()],
    "numpy": lambda m, h, x: h * torch.from_numpy(h.detach().numpy().std(0)),
    "parameters used directly": direct,
    "retain_grad": lambda m, h, x: h.retain_grad() or h,
    "a gradient of a custom function": lambda m, h, x: (
        h * torch.autograd.grad(Reverse.apply(h, 2.0).sin().sum(), h, create_graph=True)[0]
    ),
    "global": count_in_a_global,
}


@pytest.mark.parametrize("strategy", [slow("dp"), "1d", slow("zero3")])
def test_what_no_graph_can_hold_runs_in_python_around_split_subgraphs(strategy):
    def check():
        for name, trap in BREAKS.items():
            model, reference = pair(partial(trapped, trap), 2, strategy=strategy)
            share, _ = train_both(model, reference, rows, steps=4)
            plan = autopar.get_plan(model)
            assert share < 0.8 and plan.breaks and plan.peak_bytes > 0, name
            assert name == "global" or "test_capture.py:" in str(plan), name

    on_ranks(2, check)


def test_a_plan_made_ahead_names_the_line_of_a_branch():
    assert "test_capture.py:" in str(autopar.make_plan(trapped(BREAKS["branch"]), (2,), rows(0)))
    with pytest.raises(autopar.AutoparError, match=r"depends on first.*test_capture\.py:"):
        autopar.make_plan(trapped(BREAKS["branch"]).to("meta"), (2,), rows(0))


def test_ranks_take_the_same_random_branch_however_they_are_seeded():
    def trap(m, h, x):
        return F.dropout(h) * random.random() if h.sum() + torch.randn(()) > 0 else h

    def check():
        model = pair(partial(trapped, trap), 2, strategy="1d")[0]
        random.seed(torch.distributed.get_rank())
        return torch.stack([model(*rows(0)) for _ in range(8)]).detach()

    first, second = on_ranks(2, check)
    assert torch.equal(first, second) and len(first.unique(dim=0)) > 2


def test_an_error_in_python_on_one_rank_reaches_the_others():
    def trap(m, h, x):
        if h.sum().item() and torch.distributed.get_rank() == m.count:
            raise ValueError("only here")
        return h

    def check():
        model, reference = pair(partial(trapped, trap), 2, strategy="1d")
        with pytest.raises((ValueError, autopar.AutoparError), match="only here"):
            model(*rows(0))
        model.count = reference.count = 5
        train_both(model, reference, rows, steps=1)

    on_ranks(2, check)


def test_hooks_on_modules_run_in_every_call():
    def check():
        models, seen = pair(llama, 2, strategy="1d"), ([], [])
        handles = []
        for model, log in zip(models, seen, strict=True):
            mlp = model.model.layers[1].mlp
            handles.append(mlp.register_forward_hook(lambda m, args, out, log=log: log.append(out.detach()) or out * 2))
            handles.append(mlp.up_proj.register_full_backward_hook(lambda m, i, out, log=log: log.append(out[0])))
        assert train_both(*models, text)[0] < 0.6 and len(seen[0]) == 6
        for ours, theirs in zip(*seen, strict=True):
            assert_close(ours, theirs)
        for handle in handles:
            handle.remove()
        train_both(*models, text, steps=1)
        assert not autopar.get_plan(models[0]).breaks

    on_ranks(2, check)


def test_an_own_generator_is_an_error_with_its_line():
    with pytest.raises(autopar.AutoparError, match=r"torch\.Generator of its own.*test_capture\.py:"):
        autopar.make_plan(trapped(lambda m, h, x: h + torch.rand(8, generator=torch.Generator())), (2,), rows(0))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, scale):
        ctx.save_for_backward(x, w)
        ctx.scale = scale
        return x @ w * scale

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T * ctx.scale, x.T @ grad * ctx.scale, None


@torch.library.custom_op("autopar_tests::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(1, keepdim=True)


centre.register_fake(torch.empty_like)
centre.register_autograd(lambda ctx, grad: grad - grad.mean(1, keepdim=True))


def check_own_rules():
    def build():
        return Lambda(lambda m, x: centre(Product.apply(x, m.w, 2.0)), w=nn.Parameter(torch.randn(6, 8)))

    plan = autopar.make_plan(build(), 2, rows(0), strategy="dp")
    assert not plan.unsplit  # their rules are derived, until the script registers its own
    x, w = torch.randn(5, 6), torch.randn(6, 8)
    for op, wrong, args, message in [
        (centre, "b h -> b h", (x,), "splitting h over 2 ranks changes result 0"),
        (Reverse, autopar.Rule("... -> ...", linear=((0,),)), (x, 2.0), "gradient of operand 0"),
    ]:
        autopar.register_rule(op, wrong)
        with pytest.raises(autopar.AutoparError, match=message):
            autopar.check_rule(op, *args)
    autopar.register_rule(Product, "m k, k n -> m n")
    autopar.register_rule(centre, lambda x: "b _ -> b _")
    autopar.check_rule(Product, x, w, 2.0)
    autopar.check_rule(centre, x)
    for strategy in ("dp", "1d"):
        assert train_both(*pair(build, 2, strategy=strategy), rows)[0] <= 0.6


def test_a_rule_splits_the_users_own_operator_and_can_be_checked():
    on_ranks(2, check_own_rules)
