"""Models that torchao has converted for training in float8."""

import dataclasses
import math

import pytest
import torch
from harness import Meter, assert_close, assert_same_gradients, on_ranks, pair, slow
from models import llama, text
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import autopar


def converted(model, recipe="tensorwise", **settings):
    config = Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, **{"emulate": True} | settings)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "lm_head" not in name)


def mlp(**settings):
    return converted(nn.Sequential(nn.Linear(48, 96), nn.ReLU(), nn.Linear(96, 48, bias=False)), **settings)


def rows(step):
    """Of very different sizes, so that a scale from a rank's own part would show."""
    x = torch.randn(12, 8, 48, generator=torch.Generator().manual_seed(step))
    return x * torch.logspace(-2, 1, 12)[:, None, None] * torch.logspace(0, -1, 48)


def compare(model, reference, step):
    """Returns the meters of both. Rounding flips a rare code, which a wrong scale does for most."""
    meters, outputs = (Meter(), Meter()), []
    for each, meter in zip((model, reference), meters, strict=True):
        each.zero_grad()
        with meter if step else torch.enable_grad():
            outputs.append(each(rows(step)))
            (outputs[-1] * rows(9)).sum().backward()
    grads = [
        (ours.grad.full_tensor(), theirs.grad)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True)
    ]
    for ours, theirs in (outputs, *grads):
        assert (ours - theirs).abs().median() <= 1e-5 * theirs.abs().median()
        assert_close(ours, theirs, tolerance=0.01)
    return meters


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "zero3"}),
        ((3,), {"strategy": "1d"}),
        slow((2, 2), {"strategy": ("zero3", "1d")}),
        slow((4,), {"strategy": "sp", "recompute": True}),
        slow((3,), {"strategy": "dp"}),
        slow((2,), {"strategy": "1d", "compile": True}),
    ],
    ids=str,
)
def test_each_recipe_is_split_with_the_whole_tensors_scales(mesh, options):
    def check():
        for recipe in ("tensorwise", "rowwise", "rowwise_with_gw_hp"):
            models = pair(lambda recipe=recipe: mlp(recipe=recipe), mesh, **options)
            ours, theirs = [compare(*models, step) for step in range(2)][-1]
            assert not autopar.get_plan(models[0]).breaks
            assert 0 < math.prod(mesh) * ours.flops / theirs.flops <= 1 + options.get("recompute", 0) / 3

    on_ranks(math.prod(mesh), check, timeout=300)


@pytest.mark.parametrize("batch", ["global", "local"])
def test_weights_with_one_scale_are_gathered_in_eight_bits(batch):
    def check():
        def sent(**settings):
            torch.manual_seed(0)
            model, reference = mlp(**settings), mlp(**settings)
            reference.load_state_dict(model.state_dict())
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            autopar.autoparallelize(model, strategy="zero3", batch=batch)
            compare(model, reference, 0)
            assert torch.equal(model[0].weight.full_tensor(), reference[0].weight)
            with Meter() as meter:
                model(rows(0))
            optimizer.step()
            assert not torch.equal(model[0].weight.full_tensor(), reference[0].weight)
            return meter.sent

        saved = sent(recipe="rowwise") - sent(enable_fsdp_float8_all_gather=True)
        assert saved >= 0.95 * 3 * 48 * 96  # three bytes of each weight in this rank's half

    on_ranks(2, check)


def test_the_real_kernel_takes_shares_that_miss_its_alignment():
    def check():
        models = pair(lambda: mlp(emulate=False), strategy="1d")
        compare(*models, 0)

    on_ranks(4, check)


@pytest.mark.parametrize(
    "options", [{"strategy": "zero3"}, slow({"strategy": "pipeline"}), slow({"batch": "local"})], ids=str
)
def test_a_language_model_keeps_its_padding_in_the_scales(options):
    def check():
        model, reference = pair(lambda: converted(llama()), **options)
        for step in range(3):
            batch = text(step, length=12 + step)
            (expected := reference(**batch).loss).backward()
            assert_close(autopar.train_step(model, **batch), expected)
            assert_same_gradients(model, reference, tolerance=0.02)
        assert not autopar.get_plan(model).breaks

    on_ranks(2, check)


def test_the_plan_prices_products_and_casts():
    def seconds(width, convert, **options):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(2))).bfloat16()
            x = torch.zeros(8 * 32768, width, dtype=torch.bfloat16)
        model = converted(model) if convert else model
        return autopar.make_plan(
            model, 8, (x,), hardware="h100", strategy="dp", outputs="sharded", **options
        ).step_seconds

    assert seconds(8192, True, compile=True) < 0.8 * seconds(8192, False, compile=True)
    assert seconds(512, True) > seconds(512, False)
