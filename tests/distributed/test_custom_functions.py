"""A custom `autograd.Function` keeps its backward however it is called: in a graph, and in a module run in Python."""

import threading

import pytest
import torch
from common import rows
from harness import assert_close, on_ranks, pair, train_both
from models import Lambda
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import autopar
from autopar import _torch


class Scale(torch.autograd.Function):
    """Its backward is not its forward's derivative, so tracing through it would show."""

    @staticmethod
    def forward(ctx, x, weight, factor=3.0):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return (ctx.factor * grad * weight, -(grad * x).sum(0), None)[: len(ctx.needs_input_grad)]


class ScaleWithSetup(Scale):
    @staticmethod
    def forward(x, weight, factor=3.0):
        return x * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.factor = inputs[2]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Nested(Scale):
    @staticmethod
    def forward(ctx, x, weight):
        return Scale.forward(ctx, reverse(x), weight)


scale, scale_with_setup, reverse, nested = Scale.apply, ScaleWithSetup.apply, Reverse.apply, Nested.apply
reentrant = CheckpointFunction.apply


def under_no_grad(m, h):
    with torch.no_grad():
        fixed = scale(h, m.weight)
    return h * fixed


CALLS = {
    "by its class": lambda m, h: Scale.apply(h, m.weight),
    "by an alias": lambda m, h: scale(h, m.weight, 2.0),
    "by an attribute": lambda m, h: m.held(h, m.weight),
    "then written to": lambda m, h: scale(h, m.weight).relu_(),
    "with setup_context": lambda m, h: ScaleWithSetup.apply(h, m.weight, 2.0),
    "with setup_context, by an alias": lambda m, h: scale_with_setup(h, m.weight),
    "returning its argument": lambda m, h: reverse(h) * reverse(m.weight) + h * m.weight.square(),
    "within another": lambda m, h: nested(h, m.weight),
    "under no_grad": under_no_grad,
    "a checkpoint": lambda m, h: sum(reentrant(lambda x: (x, x.sin()), False, h)) * m.weight,
}


@pytest.mark.parametrize("in_python", [False, True], ids=["in a graph", "in Python"])
def test_everything_before_a_custom_function_gets_its_gradient(in_python):
    def check():
        for name, call in CALLS.items():

            def forward(m, x, call=call):
                h = m.first(x)
                if in_python:
                    h.retain_grad()
                return m.last(call(m, h))

            def build(forward=forward):
                layers = {"first": nn.Linear(8, 16), "last": nn.Linear(16, 4)}
                return Lambda(forward, **layers, weight=nn.Parameter(torch.randn(16)), held=Scale.apply)

            model, reference = pair(build, strategy="zero3")
            try:
                assert train_both(model, reference, rows, steps=2)[0] < 0.6
                assert bool(autopar.get_plan(model).breaks) == in_python
            except Exception as error:
                error.add_note(f"The function is called {name}")
                raise

    on_ranks(2, check)


def test_another_threads_functions_are_left_alone():
    x, results = torch.ones(2, requires_grad=True), []
    thread = threading.Thread(target=lambda: results.extend([reverse(x), Reverse.apply(x)]))
    with _torch.intercept_functions(lambda cls, run, *args: run(x * 0)):
        thread.start()
        thread.join()
    sum(results).sum().backward()
    assert_close(x.grad, torch.full((2,), -2.0))


def test_an_alias_that_is_taken_during_a_capture_outlives_it():
    first, second, x = [], [], torch.ones(2, requires_grad=True)
    with _torch.intercept_functions(lambda cls, run, *args: first.append(cls)):
        alias = Reverse.apply
    with _torch.intercept_functions(lambda cls, run, *args: second.append(cls) or run(*args)):
        inside = alias(x)
    (inside + alias(x)).sum().backward()
    assert (first, second) == ([], [Reverse])
    assert_close(x.grad, torch.full((2,), -2.0))
