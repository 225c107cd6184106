"""A graph serves only while all that `forward` has read is unchanged, and no longer than that is it captured again."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import os
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_close, assert_same_gradients, on_ranks, pair, slow
from models import images, vit
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from twins import STRATEGIES, Tagger, assert_split, backward, collect, named, run_on_both, tokens

import autopar
from autopar import AutoparError
from autopar.engine.engine import engine_of

SETTINGS = []
setting = collect(SETTINGS)  # each gives a function of the model that reads a number, and one that sets it
PACKAGE = """
RATE = 1.0
class Helper:
    @property
    def rate(self): return RATE
    def get(self): return RATE
"""


def captures(model):
    return engine_of(model).num_captures


class Scaled(Tagger):
    def __init__(self, read=None):
        super().__init__()
        self.read = read

    def forward(self, ids, labels, *more):
        return super().forward(ids, labels) * self.read(self, *more)


def imported():
    package, settings = types.ModuleType("package"), types.ModuleType("package.settings")
    exec(compile(PACKAGE, "settings.py", "exec"), vars(settings))
    package.settings = settings
    sys.modules.update({"package": package, "package.settings": settings})
    return package


@setting
def in_slots():
    config = dataclasses.make_dataclass("Config", ["rate"], slots=True)(1.0)
    return lambda _: config.rate, lambda x: setattr(config, "rate", x)


@setting
def deep_in_containers():
    inner = {"rate": 1.0}
    nest = {"a": {"b": [collections.deque([({"c": {"d": inner}},)])]}}
    return lambda _: nest["a"]["b"][0][0][0]["c"]["d"]["rate"], lambda x: inner.update(rate=x)


@setting
def in_a_package():
    package = imported()
    return lambda _: package.settings.RATE, lambda x: setattr(package.settings, "RATE", x)


@setting
def imported_inside_forward():
    package = imported()

    def read(_):
        from package.settings import RATE

        return RATE

    return read, lambda x: setattr(package.settings, "RATE", x)


@setting
def behind_a_property_and_a_method():
    settings = imported().settings
    helper = settings.Helper()
    return lambda _: helper.rate + helper.get(), lambda x: setattr(settings, "RATE", x)


@setting
def in_a_closure():
    rate = 1.0

    def write(x):
        nonlocal rate
        rate = x

    return lambda _: rate, write


@setting
def in_a_class():
    base = type("Base", (), {"rate": 1.0})
    instance = type("Derived", (base,), {})()
    return lambda _: instance.rate, lambda x: setattr(base, "rate", x)


@setting
def absent_at_first():
    holder = type("Holder", (), {})()
    return lambda _: getattr(holder, "".join(["ra", "te"]), 1.0), lambda x: setattr(holder, "rate", x)


@setting
def in_a_partial():
    function = functools.partial(lambda rate: rate, rate=1.0)
    return lambda _: function(), lambda x: function.keywords.update(rate=x)


@setting
def in_an_array():
    array = np.ones(3)
    return lambda _: float(array.mean()), array.fill


@setting
def in_a_set():
    flags = {1.0}
    return lambda _: max(flags), flags.add


@setting
def in_the_environment():
    os.environ.pop("RATE", None)
    return lambda _: float(os.getenv("RATE", "1")), lambda x: os.environ.update(RATE=str(x))


@setting
def per_thread_and_context():
    local, variable = threading.local(), contextvars.ContextVar("rate", default=1.0)
    local.rate = 1.0
    return lambda _: local.rate + variable.get(), lambda x: variable.set(x) if x > 2 else setattr(local, "rate", x)


@setting
def in_a_tensor_that_is_replaced():
    holder = {"a": {"b": {"c": {"d": (torch.ones(()),)}}}}
    return lambda _: holder["a"]["b"]["c"]["d"][0], lambda x: holder["a"]["b"]["c"].update(d=(torch.tensor(x),))


@setting
def in_an_optimizer():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return lambda _: optimizer.param_groups[0]["lr"], lambda x: optimizer.param_groups[0].update(lr=x)


@pytest.mark.parametrize("strategy", [name if name == "1d" else slow(name) for name in STRATEGIES])
def test_a_changed_setting_is_followed_wherever_it_is_kept(strategy):
    def check():
        model, reference = pair(Scaled, strategy=strategy)
        for make in SETTINGS if strategy == "dp" else SETTINGS[:5]:
            with named(make.__name__):
                read, write = make()
                model.read = reference.read = read
                for value in (None, 2.0, 3.0):
                    if value:
                        write(value)
                    run_on_both(backward, model, reference)
                    before = captures(model)
                    run_on_both(backward, model, reference)
                    assert captures(model) == before and not autopar.get_plan(model).breaks
        model.read = reference.read = lambda _, array: float(array[0])
        array = np.ones(1)
        for array[0] in (1, 2):
            run_on_both(lambda each: each(*tokens(), array), model, reference)
        assert_split(model, strategy)

    on_ranks(2, check)


def test_state_that_forward_never_reads_causes_no_capture():
    class Hostile(tuple):
        def __len__(self):
            raise RuntimeError("no length")

        __iter__ = __len__

    def check():
        config = {"rate": 2.0, "step": 0}
        model, reference = pair(lambda: Scaled(lambda _: config["rate"]), strategy="1d")
        model.steps, model.history, model.odd, model.rng = 0, [], Hostile((1, 2)), np.random.default_rng()
        for step in range(10):
            run_on_both(backward, model, reference)
            model.steps, config["step"], model.blocks[0].note = step, step, object()
            model.history.append(torch.ones(step))
        assert captures(model) == 1

    on_ranks(2, check)


class Rerun(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x, *parameters):
        ctx.function, ctx.x, ctx.parameters = function, x, parameters
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.function(x), [x, *ctx.parameters], grad)


class Routes(Tagger):
    def __init__(self, reruns):
        super().__init__()
        self.held, self.reruns = ((self.temperature,),), reruns
        self.extra = extra = nn.Parameter(torch.randn(8, 8) / 3)
        self.project = lambda x: x @ extra

    def forward(self, ids, labels):
        x = self.project(self.embedding(ids)) * self.held[0][0]
        for block in self.blocks:
            x = Rerun.apply(block.forward, x, *block.parameters()) if self.reruns else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_parameter_gets_its_gradient_by_any_route(strategy):
    def train(model):
        loss = backward(model)
        torch.optim.SGD(model.parameters(), 0.1).step()
        return loss

    def check():
        for reruns in (False, True):
            torch.manual_seed(0)
            reference = Routes(reruns)
            torch.manual_seed(0)
            model = autopar.autoparallelize(Routes(reruns), strategy=strategy)
            if reruns and strategy == "pipeline":
                with pytest.raises(AutoparError, match="custom function Rerun"):
                    train(model)
                continue
            for _ in range(2):
                run_on_both(train, model, reference)
            assert model.extra.grad is not None and model.blocks[0].qkv.weight.grad is not None
            assert_split(model, strategy)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", [name if name == "1d" else slow(name) for name in STRATEGIES])
def test_generators_iterators_and_clocks_give_new_values_or_are_refused(strategy):
    def check():
        for make, read in [
            (lambda: np.random.default_rng(0), lambda self: float(self.source.random())),
            (lambda: itertools.count(1), lambda self: next(self.source)),
            (lambda: (x / 2 for x in range(1, 9)), lambda self: next(self.source)),
            (lambda: None, lambda self: 1.0 + (time.time() < 0)),
        ]:
            model, reference = pair(functools.partial(Scaled, read), strategy=strategy)
            model.source, reference.source = make(), make()
            if strategy == "pipeline":
                with pytest.raises(AutoparError, match="may give another value in each call"):
                    backward(model)
                continue
            for _ in range(3):
                run_on_both(backward, model, reference)
            assert "may give another value" in autopar.get_plan(model).breaks[0][1]
        if strategy == "dp":
            model, _ = pair(lambda: Scaled(lambda self: float(self.source.random())), strategy=strategy)
            model.source = np.random.default_rng(dist.get_rank())
            with pytest.raises(AutoparError, match="Seed it alike"):
                backward(model)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_later_hooks_and_patches_take_effect(strategy):
    def check():
        model, reference = pair(Tagger, strategy=strategy)
        run_on_both(backward, model, reference)
        original = nn.Linear.forward
        nn.Linear.forward = lambda self, x: original(self, x).tanh()
        run_on_both(backward, model, reference)
        nn.Linear.forward = original
        run_on_both(backward, model, reference)
        with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 0.9):
            if strategy == "pipeline":
                with pytest.raises(AutoparError, match="hook on all modules"):
                    backward(model)
            else:
                run_on_both(backward, model, reference)
        run_on_both(backward, model, reference)
        assert not autopar.get_plan(model).breaks

    on_ranks(2, check)


class Keeping(Tagger):
    def forward(self, ids, labels):
        self.hidden = self.blocks[0](self.embedding(ids))
        self.auxiliary = self.hidden.square().mean()
        return F.cross_entropy(self.head(self.blocks[1](self.hidden)).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_kept_activations_are_one_devices_or_refused(strategy):
    def with_auxiliary(model):
        (model(*tokens()) + model.auxiliary).backward()
        return model.hidden

    def inside_a_checkpoint(model):
        checkpoint(model, *tokens(1), use_reentrant=False).backward()

    def check():
        model, reference = pair(Keeping, strategy=strategy)
        for script in (with_auxiliary, inside_a_checkpoint):
            run_on_both(script, model, reference)
        for watch in (torch.Tensor.retain_grad, lambda x: x.register_hook(lambda grad: grad * 2)):
            loss = model(*tokens())
            watch(model.hidden)
            with pytest.raises(AutoparError, match="copy of hidden"):
                loss.backward()
        loss = model(*tokens())
        with pytest.raises(AutoparError, match="copy of hidden"):
            torch.autograd.grad(loss, model.hidden)
        autopar.train_step(model, *tokens(2))
        backward(reference, 2)
        assert_same_gradients(model, reference)
        if strategy == "pipeline":
            with pytest.raises(AutoparError, match="hidden is not kept"):
                model.hidden.sum()
        else:
            assert_close(model.hidden, reference.hidden)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "zero3", "1d"])
def test_a_fused_loss_without_labels_gives_zero_gradients(strategy):
    class Head(nn.Linear):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x), labels)

    def check():
        model, reference = pair(lambda: Head(64, 8192), strategy=strategy)
        for each in (model, reference):
            loss = each(torch.ones(1280, 64), torch.full((1280,), -100))
            loss.backward()
            assert loss.isnan()
        assert_same_gradients(model, reference, floor=1e-30)
        return str(autopar.get_plan(model))

    assert "head" in on_ranks(2, check)[0]


def test_a_flop_counter_around_the_first_call_leaves_one_graph():
    def check():
        model, reference = pair(vit, strategy="dp")
        with FlopCounterMode(display=False) as ours:
            model(**images(0)).loss.backward()
        with FlopCounterMode(display=False) as theirs:
            reference(**images(0)).loss.backward()
        assert_same_gradients(model, reference)
        assert not autopar.get_plan(model).breaks
        assert 0 < ours.get_total_flops() <= theirs.get_total_flops() / 2

    on_ranks(2, check)
