"""Pipelines, cut from the graph."""

import dataclasses
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import (
    Memory,
    Meter,
    adamw,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    on_ranks,
    pair,
    slow,
    train_both,
)
from models import Lambda, gpt2, images, llama, text, vit
from torch import nn
from zoo import shrunk

import autopar
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS
from autopar.engine.engine import engine_of

deep = partial(llama, num_hidden_layers=4)
SLOW = dataclasses.replace(PRESETS["cpu"], flops=1e8)


def t5():
    return shrunk("sequence-to-sequence models", "t5")[0]


def step_both(model, reference, make_batch, steps=3, clip=2):
    """train_step against the unwrapped model. Returns this rank's share of the FLOPs."""
    optimizers = adamw(model, fused=True), adamw(reference, fused=True)
    for step in range(steps):
        with Meter() as ours:
            loss = autopar.train_step(model, **make_batch(step))
        with Meter() as theirs:
            (expected := reference(**make_batch(step)).loss).backward()
        assert_close(loss, expected)
        assert_same_gradients(model, reference)
        assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.5, clip) for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, reference)
    return ours.flops / theirs.flops


unpadded = partial(text, padded=False)  # test_packed_paths.py has padded batches


@pytest.mark.parametrize("stages", [2, slow(4)])
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (deep, unpadded),
        slow(partial(gpt2, n_layer=4), unpadded),
        slow(t5, unpadded),
        slow(partial(vit, num_hidden_layers=4), images),
    ],
    ids=["llama", "gpt2", "t5", "vit"],
)
def test_parity(build, batch, stages):
    def check():
        model, reference = pair(build, strategy="pipeline", microbatches=4, hardware=SLOW)
        share = step_both(model, reference, batch, clip=math.inf if stages == 4 else 2)
        assert autopar.get_plan(model).stages.microbatches == 4 and "1F1B" in str(autopar.get_plan(model))
        train_both(model, reference, batch, steps=1)
        with torch.no_grad():
            assert_close(model.eval()(**batch(0)).logits, reference.eval()(**batch(0)).logits)
        return share, sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())

    flops, held = zip(*on_ranks(stages, check, timeout=200), strict=True)
    assert max(flops) * stages < 1.4 and sum(held) == pytest.approx(1) and max(held) < 0.75
    if batch is images:  # The last block runs on one token a row, and the others' 17 are filled up to at most 20.
        assert 0.8 < sum(flops) < 20 / 17
    else:
        assert sum(flops) == pytest.approx(1)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        slow((2, 2, 2), {"strategy": ("pipeline", "zero3", "1d"), "recompute": True}),
        slow((2, 2, 2), {"strategy": ("pipeline", "2d")}),
        ((2, 2), {"strategy": ("dp", "pipeline"), "offload": True}),
    ],
    ids=str,
)
def test_a_pipeline_composes(mesh, options):
    def check():
        model, reference = pair(
            partial(llama, tie_word_embeddings=True), mesh, microbatches=2, hardware=SLOW, **options
        )
        assert step_both(model, reference, text, steps=2) * math.prod(mesh) < 1.6
        train_both(model, reference, text, steps=1)

    on_ranks(math.prod(mesh), check, timeout=300)


def test_uneven_microbatches_changing_shapes_and_accumulation():
    def batch(step):
        made = text(step, *[(6, 8), (7, 13), (1, 5), (3, 8)][step])
        made["labels"][:2, 1:] = -100 if step == 0 else made["labels"][:2, 1:]
        return made

    def check():
        model, reference = pair(llama, strategy="pipeline", microbatches=4)
        for step in range(4):
            assert_close(
                autopar.train_step(model, loss_scale=step + 1, **batch(step)), loss := reference(**batch(step)).loss
            )
            (loss * (step + 1)).backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)


def test_interleaving_is_chosen_where_it_is_faster():
    def check():
        model, reference = pair(partial(llama, num_hidden_layers=8), strategy="pipeline", microbatches=2, hardware=SLOW)
        step_both(model, reference, text, steps=2)
        assert autopar.get_plan(model).stages.schedule in ("interleaved 1F1B", "interleaved zero bubble")
        step_both(model, reference, partial(text, rows=1), steps=1)
        train_both(model, reference, text, steps=1)

    on_ranks(2, check)


def layers(*middle):
    return nn.Sequential(nn.Linear(6, 8, bias=False), *middle, nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 6))


def skipping(m, x):
    early = m.net[0](x)
    return m.net[1:](early * m.scale) * (early.argmax(1, keepdim=True) + early[:, :1]) + m.unused(early).detach()


@pytest.mark.parametrize(
    ("build", "loss_fn", "microbatches", "reason"),
    [
        (layers, F.mse_loss, 3, ""),
        (
            lambda: Lambda(skipping, net=layers(), unused=nn.Linear(8, 6), scale=nn.Parameter(torch.tensor(2.0))),
            nn.L1Loss(),
            3,
            "",
        ),
        (lambda: layers(nn.BatchNorm1d(8)), F.mse_loss, 1, "as BatchNorm"),
        (layers, lambda y, target: F.cross_entropy(y @ y.T, torch.arange(5)), 1, "mixes the rows"),
        (layers, lambda y, target: F.mse_loss(y, target).sqrt(), 1, "mixes the rows"),
    ],
    ids=["plain", "skips", "BatchNorm", "contrastive", "root of a mean"],
)
@pytest.mark.parametrize("strategy", ["pipeline", "dp"])
def test_a_loss_function_and_models_that_mix_rows(build, loss_fn, microbatches, reason, strategy):
    def check():
        model, reference = pair(build, strategy=strategy, microbatches=3)
        torch.manual_seed(0)
        target, x = torch.randn(5, 6), torch.randn(5, 6)
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        for _ in range(2):
            loss = autopar.train_step(model, ours, loss_fn=loss_fn, target=target)
            (expected := loss_fn(reference(theirs), target)).backward()
            assert_close(loss, expected)
        assert_close(ours.grad, theirs.grad)
        assert_same_gradients(model, reference)
        assert_same_state(model, reference)
        plan = autopar.get_plan(model)
        assert strategy == "dp" or (plan.stages.microbatches == microbatches and reason in str(plan))
        with pytest.raises(autopar.AutoparError, match="returns no loss"):
            autopar.train_step(model, x)

    on_ranks(2, check)


def test_each_rank_may_bring_its_own_rows():
    def check():
        model, reference = pair(llama, strategy="pipeline", batch="per_rank")
        own = {name: x.split([1, 3])[dist.get_rank()] for name, x in text(0).items()}
        output, expected = model(**own), reference(**text(0))
        assert_close(output.logits, expected.logits.split([1, 3])[dist.get_rank()])
        assert_close(autopar.train_step(model, **own), expected.loss)
        expected.loss.backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)


def check_loading_from_another_stage(model, reference):
    """Two stages' weights have equal placements, and yet their values are on different ranks."""
    first, last = (f"transformer.h.{at}.mlp.c_fc.weight" for at in (0, len(model.transformer.h) - 1))
    ours, theirs = (model.get_parameter(name) for name in (first, last))
    assert ours.placements == theirs.placements and ours.to_local().shape != theirs.to_local().shape
    for each in (model, reference):
        state = each.state_dict()
        each.load_state_dict(state | {first: state[last]})
    assert_same_state(model, reference, tolerance=0)


def test_lazy_weights_and_checkpoints_move_through_a_pipeline(tmp_path):
    def check():
        torch.manual_seed(3)
        reference = gpt2()
        torch.manual_seed(3)
        with autopar.lazy_init():
            model = gpt2()
        autopar.autoparallelize(model, None, text(0), strategy="pipeline")
        autopar.export(tmp_path / "out", model)
        assert_same_state(type(model).from_pretrained(tmp_path / "out"), reference, tolerance=0)
        check_loading_from_another_stage(model, reference)
        optimizer, twin = adamw(model), adamw(reference)
        for step, strategy in enumerate(["1d", "pipeline", "zero3"]):
            autopar.train_step(model, **text(step))
            reference(**text(step)).loss.backward()
            for each in (optimizer, twin):
                each.step()
                each.zero_grad()
            autopar.save(tmp_path, model, optimizer)
            model.load_state_dict(reference.state_dict())
            assert_same_state(model, reference, tolerance=0)
            model = autopar.autoparallelize(gpt2(), strategy=strategy)
            autopar.load(tmp_path, model, optimizer := adamw(model, foreach=True))
        assert_same_state(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize(("schedule", "counts"), [("1F1B", (4, 16)), slow("interleaved zero bubble", (8, 16))])
def test_activation_memory_does_not_grow_with_the_microbatches(schedule, counts):
    def check():
        peaks, free = [], dataclasses.replace(PRESETS["cpu"], op_seconds=0, flops=1e6, inside=Link(0, 1e15))
        hardware = free if "interleaved" in schedule else dataclasses.replace(free, op_seconds=1)
        for count in counts:
            build = partial(llama, use_cache=False, num_hidden_layers=4 if "interleaved" in schedule else 2)
            model = pair(build, strategy="pipeline", microbatches=count, hardware=hardware)[0]
            autopar.train_step(model, **(batch := text(0, rows=2 * count, length=64, padded=False)))
            with Memory() as memory:
                autopar.train_step(model, **batch)
            peaks.append(memory.peak)
            assert autopar.get_plan(model).stages.schedule == schedule
        assert peaks[1] < 1.05 * peaks[0]

    on_ranks(2, check)


def test_a_pipeline_that_auto_chose_ahead_gives_way_to_plain_calls():
    def check():
        hardware = dataclasses.replace(SLOW, inside=Link(1e-3, 1e6))
        model, reference = pair(deep, example_inputs=unpadded(0, rows=16), hardware=hardware)
        assert autopar.get_plan(model).stages
        train_both(model, reference, unpadded, steps=2)
        assert not autopar.get_plan(model).stages

    on_ranks(2, check)


@pytest.mark.parametrize(("stages", "layers"), [(2, 2), slow(2, 8), slow(3, 6), slow(4, 8), slow(8, 8)])
def test_zero_bubble_schedules_on_changing_lengths(stages, layers):
    def check():
        build = partial(gpt2 if layers == 2 else llama, num_hidden_layers=layers)
        model, reference = pair(
            build, strategy="pipeline", microbatches=2 * stages, hardware=SLOW, recompute=layers == 6
        )
        share = step_both(model, reference, lambda step: text(step, 4 * stages - step, 12 + step), steps=4)
        assert "zero bubble" in autopar.get_plan(model).stages.schedule
        assert engine_of(model).num_captures == 2
        return share

    assert sum(on_ranks(stages, check, timeout=400)) < (1.4 if layers == 6 else 1.01)
