"""ZeRO, recomputation, offload, `no_sync` and the memory limit."""

import contextlib
import copy
import math
from functools import partial

import pytest
import torch
from allocations import most_allocated
from common import least_memory
from harness import (
    Memory,
    Meter,
    adamw,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    on_ranks,
    pair,
    parity,
    slow,
    train_both,
)
from models import Lambda, bert, gpt2, images, llama, text, vit
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import autopar

deep = partial(llama, num_hidden_layers=4, use_cache=False)
long = partial(text, length=64, padded=False)


@pytest.mark.parametrize(
    ("build", "batch", "mesh", "options", "share"),
    [
        (llama, text, (2,), {"strategy": "zero1"}, 1.05),
        (gpt2, partial(text, rows=6), (3,), {"strategy": "zero2"}, 1.05),
        (bert, text, (4,), {"strategy": "zero3"}, 1.05),
        (gpt2, partial(text, rows=2), (3,), {"strategy": "zero3"}, 1.6),
        (llama, text, (2, 2), {"strategy": ("zero3", "1d")}, 1.05),
        slow(gpt2, text, (2, 2), {"strategy": ("dp", "zero3")}, 1.05),
        (gpt2, text, (2,), {"strategy": "dp", "recompute": True}, 1.4),
        (vit, partial(images, rows=2), (3,), {"strategy": "zero3", "recompute": True}, 2.1),
        (llama, text, (2, 2), {"strategy": ("zero3", "sp"), "recompute": True, "offload": True}, 1.4),
        slow(bert, text, (2, 2), {"strategy": "2d", "recompute": True}, 1.4),
        (llama, text, (3,), {"strategy": "1d", "offload": True}, 1.5),
        (gpt2, text, (2,), {"strategy": "zero1", "offload": True}, 1.05),
    ],
)
def test_parity(build, batch, mesh, options, share):
    parity(build, batch, mesh, share, **options)


def test_what_each_rank_holds_of_a_parameter():
    def check():
        for strategy, held in [("dp", 6), ("zero1", 3), ("zero2", 3), ("zero3", 3)]:
            model = autopar.autoparallelize(nn.Linear(3, 2, bias=False), strategy=strategy)
            assert model.weight.to_local().numel() == held
            optimizer = adamw(model)
            model(torch.ones(4, 3)).sum().backward()
            optimizer.step()
            for tensor in (model.weight, model.weight.grad, optimizer.state[model.weight]["exp_avg"]):
                assert tensor.to_local().untyped_storage().nbytes() == 4 * held

    on_ranks(2, check)


@pytest.mark.parametrize("frozen", [False, True])
def test_zero3_frees_weights_after_use_and_sends_three_halves_of_them(frozen):
    def build():
        layers = nn.Sequential(*(nn.Linear(600, 600, bias=False) for _ in range(10)))
        return layers.requires_grad_(not frozen)

    def check():
        size, x = 600 * 600 * 4, torch.ones(2, 600, requires_grad=True)
        model = pair(build, strategy="zero3")[0]
        model(x)
        with Memory() as memory, Meter() as meter:
            y = model(x)
            assert memory.now < 0.1 * size and memory.peak < 3.1 * size
            y.sum().backward()
        assert memory.peak < (3.1 if frozen else 5 + 4.1) * size
        assert meter.sent == pytest.approx((10 if frozen else 15) * size, rel=0.01)

    on_ranks(2, check)


@pytest.mark.parametrize("options", [{"strategy": "zero3"}, {"strategy": "sp", "recompute": True}], ids=str)
def test_backward_twice_in_part_and_after_two_forwards(options):
    def check():
        models = pair(llama, **options)
        for model in models:
            first, second = model(**text(0), output_hidden_states=True), model(**text(1))
            first.hidden_states[1].sum().backward(retain_graph=True)
            first.loss.backward(retain_graph=True)
            (first.loss + second.loss).backward()
            model(**text(2), output_hidden_states=True).hidden_states[1].square().mean().backward()
        assert_same_gradients(*models)

    on_ranks(2, check)


def measure(model, batch):
    model(**batch).loss.backward()
    with Memory() as memory, Meter() as meter:
        loss = model(**batch).loss
        kept = memory.now
        loss.backward()
    return kept, meter.flops


@pytest.mark.parametrize("strategy", [slow("dp"), "1d"])
def test_recomputation_trades_flops_for_memory_with_the_same_masks(strategy):
    def check():
        # Untied, since a tied table's rows are added in another order where nothing is recomputed.
        build = partial(gpt2, dropout=0.3, n_layer=4, use_cache=False, tie_word_embeddings=False)
        models = [pair(build, strategy=strategy, recompute=recompute)[0] for recompute in (True, False)]
        results = []
        for model in models:
            torch.manual_seed(0)
            results.append(measure(model, long(0)))
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            assert torch.equal(ours.grad.to_local(), theirs.grad.to_local())
        assert results[0][0] < 0.2 * results[1][0] and 1.15 < results[0][1] / results[1][1] < 1.34

    on_ranks(2, check)


def test_recomputation_updates_buffers_once():
    def build():
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(3))
        )

    def check():
        model, reference = pair(build, strategy="dp", recompute=True)
        train_both(model, reference, lambda step: (torch.randn(5, 8, generator=torch.Generator().manual_seed(step)),))
        assert autopar.get_plan(model).recomputed and model[0][1].num_batches_tracked == 3

    on_ranks(2, check)


@pytest.mark.parametrize("reentrant", [False, slow(True)])
def test_regions_that_the_model_marks_are_honoured(reentrant):
    def build():
        model = deep()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def check():
        model, reference = pair(build, strategy="1d", recompute=False)
        train_both(model, reference, text)
        assert len(autopar.get_plan(model).recomputed) == 4 and "model.layers.0-3" in str(autopar.get_plan(model))
        assert measure(model, long(0))[0] < 0.3 * measure(pair(deep, strategy="1d")[0], long(0))[0]

    on_ranks(2, check)


def test_an_input_that_recomputation_needs_may_not_change():
    def check():
        net = Lambda(
            lambda self, x: checkpoint(lambda: (x + self.w).sin(), use_reentrant=False), w=nn.Parameter(torch.ones(4))
        )
        y = autopar.autoparallelize(net, strategy="dp")(x := torch.ones(2, 4))
        x.zero_()
        with pytest.raises(RuntimeError, match="changed in place"):
            y.sum().backward()

    on_ranks(1, check)


@pytest.mark.parametrize(
    ("mesh", "strategy", "quiet"),
    [((2,), "dp", True), ((3,), "zero1", True), ((2,), "zero3", False), slow((2, 2), ("zero1", "1d"), False)],
    ids=str,
)
def test_no_sync_accumulates(mesh, strategy, quiet):
    def check():
        models = model, reference = pair(gpt2, mesh, strategy=strategy)
        optimizers = [adamw(each, fused=True) for each in models]
        # Which of a step's three calls are inside no_sync. The last step is thrown away, but for its final call.
        for step, inside in enumerate([(1, 1, 0), (0, 1, 0), (1, 1, 1), (1, 1, 0)]):
            for each, optimizer in zip(models, optimizers, strict=True):
                for number, held in enumerate(inside):
                    if (step, number) == (3, 2):
                        optimizer.zero_grad()
                    with autopar.no_sync(each) if held and each is model else contextlib.nullcontext():
                        each(**text(3 * step + number, rows=6)).loss.backward()
            assert_same_gradients(model, reference)
            assert inside[-1] or all(p.grad.placements == p.placements for p in model.parameters())
            assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in models))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 0)
        assert_same_state(model, reference)
        with autopar.no_sync(model):
            model(**text(0, rows=6, padded=False)).loss.backward()
            with Meter() as meter:  # with labels on every token, none changes ranks
                model(**text(1, rows=6, padded=False)).loss.backward()
            assert (meter.sent < 200) == quiet
            reference(**text(0, rows=6, padded=False)).loss.backward()
            reference(**text(1, rows=6, padded=False)).loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            assert_close(model(**text(2, rows=6)).loss, reference(**text(2, rows=6)).loss)

    on_ranks(math.prod(mesh), check)


@pytest.mark.parametrize("share", [0, slow(0.5), slow(0.8)])
@pytest.mark.gloo_path
def test_the_measured_peak_keeps_the_limit(share):
    model, batch = deep(hidden_size=128, intermediate_size=352), long(0)
    least = least_memory(model, 2, batch)
    limit = round(least + share * (autopar.make_plan(model, 2, batch).peak_bytes - least))

    def check():
        ours = autopar.autoparallelize(copy.deepcopy(model), 2, batch, memory_limit=limit)
        optimizer = adamw(ours)
        ours(**batch)  # it may move the weights from a plan for train_step, and `Memory` would count them again
        with Memory() as memory:
            for _ in range(2):
                ours(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        peak = memory.peak + sum(p.to_local().nbytes for p in ours.parameters())
        assert peak <= limit and peak == pytest.approx(autopar.get_plan(ours).peak_bytes, rel=0.05)
        train_both(autopar.autoparallelize(copy.deepcopy(model), 2, batch, memory_limit=limit), model, long, steps=1)

    on_ranks(2, check)


@pytest.mark.gloo_path
@pytest.mark.parametrize("recompute", [slow(False), slow(True)])
def test_the_peak_of_a_compiled_step_is_predicted(recompute):
    """A dispatch mode would turn the compiler off, so the allocator's own records count."""

    def check():
        options = {"strategy": "dp", "compile": True, "recompute": recompute}
        model = autopar.autoparallelize(deep(hidden_size=128, intermediate_size=352, vocab_size=2048), **options)
        model(**long(0)).loss.backward()
        model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            model(**long(0)).loss.backward()
        peak = most_allocated(profile)
        plan = autopar.get_plan(model)
        predicted = plan.peak_bytes - plan.memory["weights"] - plan.memory["optimizer state"]
        assert 0.98 * peak <= predicted <= 1.1 * peak

    on_ranks(2, check, timeout=500)


def test_a_limit_that_cannot_hold_leaves_the_model_as_it_was():
    def check():
        model = llama()
        with pytest.raises(autopar.AutoparError, match=r"No plan fits a memory limit of 1\.0 kB"):
            autopar.autoparallelize(model, 2, text(0), memory_limit="1kB")
        assert not any(isinstance(p, DTensor) for p in model.parameters()) and model(**text(0)).loss > 0

    on_ranks(2, check)
