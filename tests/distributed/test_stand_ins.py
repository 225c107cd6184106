"""What a real call does and a capture could miss: strides, random numbers, padding's gradient, and hidden state."""

import random
import threading
import zlib
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    needs_torchscript,
    on_ranks,
    pair,
    slow,
    train_both,
)
from models import Lambda, bert, text
from torch import nn

import autopar
from autopar import AutoparError
from autopar.engine import audit, compile
from autopar.engine.engine import engine_of


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "zero3"},
        {"batch": "local", "strategy": "zero3"},
        {"batch": "local"},
        *map(slow, [{"strategy": "1d"}, {"strategy": "pipeline"}, {"batch": "per_rank"}]),
    ],
    ids=str,
)
def test_channels_last_survives(options):
    def build():
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8).eval(), nn.ReLU(), nn.Conv2d(8, 8, 2), nn.Conv2d(8, 4, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def check():
        models = model, reference = pair(build, **options)
        for x in (randn(4, 3, 6, 6), randn(6, 3, 6, 6).contiguous(memory_format=torch.channels_last)):
            ours, theirs = outputs = [each(x) for each in models]
            assert ours.stride() == theirs.stride() and not theirs.is_contiguous()
            for each, y in zip(models, outputs, strict=True):
                y.permute(0, 2, 3, 1).view(-1, 4).square().mean().backward()
                with torch.no_grad():
                    each[0].weight.permute(0, 2, 3, 1).view(8, -1)[:, :5] += 0.1
                torch.optim.AdamW(each.parameters(), eps=1e-3).step()
        for a, b in zip(model.parameters(), reference.parameters(), strict=True):
            assert (a.stride(), a.grad.stride(), a.full_tensor().stride()) == (b.stride(),) * 3
        assert_same_gradients(model, reference)
        assert_same_state(model, reference)

    on_ranks(2, check)


def test_parameters_that_overlap_are_refused():
    def check():
        model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
        model[1].weight = nn.Parameter(model[0].weight.t())
        with pytest.raises(AutoparError, match=r"[01]\.weight shares its memory with [01]\.weight"):
            autopar.autoparallelize(model)
        model[0].weight, model[1].weight = map(nn.Parameter, (randn(6, 10)[:, :4], randn(4, 6)))
        model[0].bias = nn.Parameter(model[0].weight.detach().as_strided((6,), (10,), 5))  # between its rows
        autopar.autoparallelize(model)

    on_ranks(2, check)


def test_a_restored_generator_gives_the_same_masks_without_gradients():
    def check():
        model = pair(partial(bert, hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2))[0].bert
        for lengths in ((12, 12), (9, 14, 12)):
            batches = [text(length, length=length) for length in lengths]
            passes = []
            for mode in (torch.no_grad, torch.enable_grad):
                torch.manual_seed(3)
                with mode():
                    passes.append([model(x["input_ids"], x["attention_mask"])[0] for x in batches])
            for first, second in zip(*passes, strict=True):
                assert not first.requires_grad
                assert_close(first, second)
        assert not torch.allclose(model(batches[0]["input_ids"], batches[0]["attention_mask"])[0], passes[0][0])

    on_ranks(2, check)


@pytest.mark.parametrize("in_python", [False, True])
def test_another_threads_draws_never_repeat(in_python):
    def check():
        np.random.seed(dist.get_rank())
        drawn, stop = [], threading.Event()

        def load():
            while not stop.wait(0.001):
                drawn.append((np.random.rand(), random.random()))

        def forward(m, x):
            return m.layer(x) * (m.layer(x).sum().item() > 0 if in_python else 1)

        (thread := threading.Thread(target=load)).start()
        model = pair(lambda: Lambda(forward, layer=nn.Linear(4, 4)))[0]
        for rows in range(4, 8):
            model(randn(rows, 4))
        stop.set()
        thread.join()
        assert len(drawn) > 20 and all(len(set(each)) == len(drawn) for each in zip(*drawn, strict=True))

    on_ranks(2, check)


def test_recomputing_under_local_batches_draws_the_same():
    def build():
        return nn.Sequential(*(Lambda(lambda m, x: m.f(x).sin() * random.random(), f=nn.Linear(4, 4)) for _ in "abc"))

    def check():
        models = pair(build, batch="local", recompute=True)
        draws = []
        for each in models:
            random.seed(0)
            each(randn(3, 4)).sum().backward()
            draws.append(random.random())
        assert draws[0] == draws[1]
        assert_same_gradients(*models)

    on_ranks(2, check)


class Penalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 1e-2 * ctx.saved_tensors[0]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def tagger(after_attention, spelt_out=False):
    def forward(m, ids, mask, labels):
        q, k, v = m.qkv(m.table(ids)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        visible, v = mask[:, None, None].bool(), v.tanh() / 2
        if spelt_out:
            h = (q @ k.transpose(-1, -2) / 3).masked_fill(~visible, -1e9).softmax(-1) @ v
        else:
            h = F.scaled_dot_product_attention(q, k, v, visible)
        h = after_attention(m.out(h.atanh().transpose(1, 2).flatten(2)))
        return F.cross_entropy(m.head(h).flatten(0, 1), labels.flatten())

    return Lambda(
        forward,
        table=nn.Embedding(101, 16),
        qkv=nn.Linear(16, 48, False),
        out=nn.Linear(16, 16),
        head=nn.Linear(16, 101),
    )


def padded(step):
    return tuple(text(step, rows=8, length=24).values())


def live_tokens(model):
    return next(x for x in autopar.get_plan(model).optimizations if "live tokens" in x[0])


@pytest.mark.parametrize("function", [Penalized, Doubled])
def test_tokens_are_dropped_only_where_no_gradient_can_reach_them(function):
    def check():
        model, reference = pair(partial(tagger, function.apply), strategy="dp")
        share, _ = train_both(model, reference, padded)
        _, applied, why = live_tokens(model)
        assert applied and share < 0.5 and ("Penalized" in why) == (function is Penalized)
        assert ("attended" in why) == (function is Doubled)

    on_ranks(2, check)


def test_a_second_derivative_of_spelt_out_attention_on_padding():
    def check():
        models = pair(partial(tagger, torch.tanh, spelt_out=True), strategy="dp")
        for each in models:
            (grad,) = torch.autograd.grad(each(*padded(0)), each.qkv.weight, create_graph=True)
            grad.square().sum().backward()
        assert "attended" in live_tokens(models[0])[2]
        assert_same_gradients(*models)

    on_ranks(2, check)


@pytest.mark.parametrize("in_python", [False, True])
def test_torchs_encoder_gives_zeros_at_padding_in_inference(in_python):
    def build():
        def forward(m, x, mask):
            if in_python:
                random.random()
            return m.encoder(x, src_key_padding_mask=mask)

        return Lambda(
            forward, encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2)
        )

    def check():
        model, reference = (each.eval() for each in pair(build, strategy="dp"))
        x, mask = randn(4, 6, 8), torch.arange(6) >= torch.tensor([[6], [3], [4], [2]])
        for mode, given in ((torch.no_grad, mask), (torch.no_grad, mask.flip(1)), (torch.enable_grad, mask)):
            with mode():
                assert_close(model(x, given), expected := reference(x, given))
            assert bool(expected[given].any()) != (mode is torch.no_grad and given is mask)
        assert len(autopar.get_plan(model).breaks) == in_python

    on_ranks(2, check)


@pytest.mark.parametrize(("batch", "strategy"), [("global", "dp"), ("local", "dp"), ("local", "1d")])
def test_a_model_that_fills_a_cache_with_an_object_is_a_graph_from_its_second_call(batch, strategy):
    class Factor:
        def __init__(self, value):
            self.value = value

        def __call__(self, x):
            return x * self.value

    def forward(self, x):
        if (width := x.shape[1]) not in self.factors:
            self.factors[width] = Factor(1 / width)
        return self.factors[width](self.layer(x))

    def build():
        model = Lambda(forward, layer=nn.Linear(4, 4))
        model.factors = {}
        return model

    def check():
        model, reference = pair(build, strategy=strategy, batch=batch)
        for step in range(3):
            train_both(model, reference, lambda _: (randn(4, 4),), steps=1)
            assert bool(autopar.get_plan(model).breaks) == (step == 0), autopar.get_plan(model).breaks

    on_ranks(2, check)


@needs_torchscript
@pytest.mark.parametrize("batch", ["global", "local"])
def test_a_scripted_child(batch):
    def build():
        return nn.Sequential(nn.Linear(4, 6), torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.Tanh())))

    def check():
        torch.manual_seed(0)
        model = autopar.autoparallelize(build(), strategy="zero3", batch=batch)
        torch.manual_seed(0)
        assert train_both(model, build(), lambda step: (randn(4 + step, 4),))[0] < 1 + (batch == "local") / 2

    on_ranks(2, check)


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="from torch 2.13 on, a scripted child trains")
def test_an_older_torch_refuses_a_scripted_child():
    def check():
        with pytest.raises(autopar.AutoparError, match="1 is compiled by TorchScript"):
            autopar.autoparallelize(nn.Sequential(nn.Tanh(), torch.jit.script(nn.Linear(4, 4))))

    on_ranks(1, check)


def test_a_compiled_graph_can_be_retained_after_an_ordinary_step():
    def check():
        layers = partial(nn.Linear, 8, 8), nn.Tanh, partial(nn.LayerNorm, 8), partial(nn.Linear, 8, 8), nn.GELU
        models = pair(lambda: nn.Sequential(nn.Sequential(*(make() for make in layers))), strategy="dp", compile=True)
        train_both(*models, lambda step: (randn(4, 8),), steps=1)
        for each in models:
            (loss := each(randn(4, 8)).sum()).backward(retain_graph=True)
            loss.backward()
        assert_same_gradients(*models)

    on_ranks(2, check, timeout=400)


def test_the_audit_finds_state_that_no_guard_sees():
    def check():
        audit.FIRST_INTERVAL = compile.FIRST_INTERVAL = 16
        audit._SHARE_OF_TIME = 1e9
        state = zlib.decompressobj()  # its attribute is in C
        models = model, reference = pair(lambda: Lambda(lambda m, x: m.f(x) * (1 + state.eof), f=nn.Linear(4, 4)))
        train_both(*models, lambda step: (randn(4, 4),), steps=12)
        assert engine_of(model)._graph_runner.auditor.seconds > 0 and engine_of(model).num_captures == 1
        state.decompress(zlib.compress(b""))
        with pytest.raises(AutoparError, match=r"something else than its graph \(mul at .*test_stand_ins\.py"):
            for _ in range(200):
                model(randn(4, 4))
        assert_close(model(randn(4, 4)), reference(randn(4, 4)))

    on_ranks(2, check)


def test_the_audit_gives_up_a_generalisation_on_its_first_new_values():
    def check():
        class_of = type

        def forward(m, x):
            return m.f(x) * (2 if class_of(x.shape[0]).__hash__ is not torch.SymInt.__hash__ else 1)

        model, reference = pair(lambda: Lambda(forward, f=nn.Linear(4, 4)))
        for rows in (3, 4):
            model(randn(rows, 4))
        with pytest.warns(UserWarning, match="captured again, for each shape"):
            assert_close(model(randn(5, 4)), reference(randn(5, 4)))
        assert_close(model(randn(4, 4)), reference(randn(4, 4)))

    on_ranks(2, check)


def test_writes_that_pass_no_operator_of_a_parameter():
    def check():
        models = model, _ = pair(lambda: nn.Linear(4, 6), strategy="zero3")
        for each in models:
            each(randn(4, 4))
            each.weight.data = source = randn(6, 4)
            source *= 2
            each.kept = [source]
        assert_close(*(each(randn(4, 4)) for each in models))
        train_both(*models, lambda step: (randn(4, 4),), steps=1)
        model.kept[0].add_(1)
        with pytest.raises(AutoparError, match="Both weight and the tensor that was assigned"):
            model(randn(4, 4))

        model = pair(lambda: nn.Linear(4, 6), strategy="dp")[0]
        model(randn(4, 4))
        model.weight.detach().numpy()[0] = 1
        assert dist.get_rank() or model.bias.detach().numpy().any()
        model(randn(4, 4))
        model.weight.detach().numpy()[0] = dist.get_rank() + 2
        with pytest.raises(AutoparError, match="changed weights or gradients in another way"):
            model(randn(4, 4))

    on_ranks(2, check)
