"""train_step on a batch of any size, in microbatches that fit."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Memory, Meter, assert_close, assert_same_gradients, on_ranks, pair, slow, train_both
from mixtures import olmoe
from models import gpt2, llama, text
from torch import nn

import autopar
from autopar.engine.engine import engine_of


def step_both(model, reference, batch, scale=1):
    """Returns the bytes that this rank has sent, and its share of the FLOPs."""
    for each in (model, reference):
        each.zero_grad()
    with Meter() as ours:
        loss = autopar.train_step(model, **batch, loss_scale=scale)
    with Meter() as theirs:
        ((expected := reference(**batch).loss) * scale).backward()
    assert_close(loss, expected)
    assert_same_gradients(model, reference)
    return ours.sent, ours.flops / theirs.flops


@pytest.mark.parametrize(
    ("mesh", "strategy", "build", "options"),
    [
        slow((2,), "dp", gpt2, {}),
        ((2,), "zero3", llama, {"recompute": True}),
        slow((3,), "zero1", llama, {}),
        slow((2,), "ep", olmoe, {}),
        slow((2,), "sp", llama, {}),
        slow((2,), "cp", llama, {}),
        slow((2,), "zero2", llama, {"offload": True}),
        slow((2, 2), "2d", llama, {}),
        slow((2, 2), ("zero1", "1d"), llama, {}),
        slow((2, 2, 2), ("zero3", "ep", "1d"), olmoe, {}),
    ],
)
def test_microbatches_give_the_whole_batchs_loss_on_changing_shapes(mesh, strategy, build, options):
    def check():
        model, reference = pair(build, mesh, strategy=strategy, accumulation=3, **options)
        shares = []
        for step, (rows, length) in enumerate([(12, 9), (18, 12), (11, 7), (2, 10), (13, 11)]):
            shares.append(step_both(model, reference, text(step, rows, length), scale=step + 1)[1])
            assert autopar.get_plan(model).accumulation == 3 and autopar.get_plan(model).stages is None
        assert engine_of(model).num_captures == 2
        train_both(model, reference, text, steps=1)
        return shares[1]

    assert max(on_ranks(math.prod(mesh), check, timeout=300)) * math.prod(mesh) < 1.45


@pytest.mark.parametrize("strategy", [slow("dp"), "zero1"])
def test_gradients_are_summed_once(strategy):
    def check():
        models = (pair(llama, strategy=strategy, accumulation=count) for count in (1, 4))
        return [step_both(*each, text(0, 16, padded=False))[0] for each in models for _ in range(2)][1::2]

    for whole, microbatches in on_ranks(2, check):
        assert microbatches == pytest.approx(whole, rel=0.001)


def test_the_search_fits_a_batch_of_any_size():
    def build():
        return llama(use_cache=False)

    limit = 2 * autopar.make_plan(build(), 2, text(0, 4, 32, padded=False), strategy="dp").peak_bytes

    def check():
        model, reference = pair(build, memory_limit=limit, recompute=False, strategy="dp")
        counts = []
        for rows in (4, 32, 80):
            step_both(model, reference, batch := text(rows, rows, 32, padded=False))
            model.zero_grad()
            with Memory() as memory:
                autopar.train_step(model, **batch)
            plan = autopar.get_plan(model)
            peak = memory.peak + plan.memory["weights"] + plan.memory["optimizer state"]
            assert 0.8 * plan.peak_bytes < peak <= limit
            counts.append(plan.accumulation)
        assert "(chosen)" in plan.explain("lm_head").rpartition("Accumulation")[2]
        return counts

    small, medium, large = on_ranks(2, check)[0]
    assert 1 == small < medium < large


def test_a_model_that_mixes_rows_runs_whole_and_the_plan_says_why():
    def check():
        model, reference = pair(
            lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), accumulation=2, strategy="dp"
        )
        x = torch.arange(32.0).view(8, 4).sin()
        assert_close(autopar.train_step(model, x, loss_fn=F.l1_loss, target=x), loss := F.l1_loss(reference(x), x))
        loss.backward()
        assert_same_gradients(model, reference, floor=1)
        assert autopar.get_plan(model).accumulation == 1 and "as BatchNorm" in str(autopar.get_plan(model))

    on_ranks(2, check)


def test_sparse_gradients_own_rows_autocast_and_dropout():
    def check():
        model, reference = pair(lambda: nn.Embedding(9, 4, sparse=True), accumulation=2, strategy="dp")
        ids, target = torch.arange(8), torch.ones(8, 4)
        autopar.train_step(model, ids, loss_fn=F.mse_loss, target=target)
        F.mse_loss(reference(ids), target).backward()
        assert_same_gradients(model, reference)

        model, reference = pair(llama, accumulation=2, batch="per_rank", strategy="zero1")
        own = {name: x.split([3, 5])[dist.get_rank()] for name, x in text(0, 8).items()}
        assert_close(autopar.train_step(model, **own), reference(**text(0, 8)).loss)

        # 300 equal terms: a sum in bf16 would stop growing at 256 of them.
        model, _ = pair(lambda: nn.Linear(1, 1), accumulation=300, strategy="dp")
        with torch.autocast("cpu", torch.bfloat16):
            autopar.train_step(model, torch.ones(300, 1), loss_fn=lambda y, _: y.float().sum())
        assert model.weight.grad.full_tensor() == 300

        model, _ = pair(lambda: nn.Sequential(nn.Linear(64, 64), nn.Dropout()), accumulation=4, strategy="dp")
        x = torch.ones(8, 64, requires_grad=True)
        autopar.train_step(model, x, loss_fn=lambda y, _: y.sum())
        assert len(x.grad.unique(dim=0)) == 8

    on_ranks(2, check)


@pytest.mark.sweep
def test_compiled_microbatches():
    def check():
        model, reference = pair(llama, strategy="zero1", accumulation=2, compile=True)
        for step in range(3):
            model.zero_grad(), reference.zero_grad()
            assert_close(
                autopar.train_step(model, **(batch := text(step, 8, 9 + step))), loss := reference(**batch).loss
            )
            loss.backward()
            assert_same_gradients(model, reference)

    on_ranks(2, check, timeout=500)


def test_a_saved_plan_keeps_its_microbatches(tmp_path):
    plan = autopar.make_plan(llama(), 2, text(0, 8), strategy="zero1", accumulation=4)
    plan.save(tmp_path / "plan.json")
    again = autopar.make_plan(llama(), 2, text(0, 8), plan=tmp_path / "plan.json")
    assert (again.accumulation, again.decisions(), again.step_seconds) == (4, plan.decisions(), plan.step_seconds)
    assert "in 4 microbatches" in str(autopar.Plan.load(tmp_path / "plan.json"))


@pytest.mark.parametrize("count", [0, True, 2.0, "all"])
def test_bad_counts_are_refused(count):
    with pytest.raises(autopar.AutoparError, match="accumulation="):
        autopar.make_plan(nn.Linear(2, 2), 2, torch.ones(4, 2), accumulation=count)
