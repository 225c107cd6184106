"""Tiles of tokens, offloaded activations, and regions that need no recomputing."""

import math
from functools import partial

import pytest
import torch
from common import least_memory
from harness import DEVICE, Meter, assert_close, assert_same_gradients, on_cuda, on_ranks, pair, slow
from mixtures import olmoe
from models import gpt2, llama, text

import autopar

TILES, OFFLOAD = "run in tiles", "offload activations to the host"


def wide_llama():
    return llama(intermediate_size=256, num_hidden_layers=4, max_position_embeddings=4096, use_cache=False).to(DEVICE)


def row(step, length, rows=1, padded=False):
    return {name: x.to(DEVICE) for name, x in text(step, rows=rows, length=length, padded=padded).items()}


def applied(plan):
    return {each.name for each in plan.optimizations if each.applied}


TILING, KEEPING = {"recompute": "auto"}, {"recompute": False, "offload": "activations"}


@pytest.mark.parametrize(
    ("build", "mesh", "rows", "options"),
    [
        (wide_llama, (2,), 1, TILING | {"strategy": "cp"}),
        on_cuda(wide_llama, (2,), 2, KEEPING | {"strategy": "zero3"}),
        slow(wide_llama, (2,), 1, TILING | {"strategy": "1d"}),
        slow(wide_llama, (2,), 4, TILING | {"strategy": "pipeline", "microbatches": 2}),
        slow(wide_llama, (2,), 1, TILING | {"batch": "local"}),
        slow(partial(gpt2, n_inner=512, n_positions=4096, use_cache=False), (3,), 1, TILING | {"strategy": "1d"}),
        slow(partial(olmoe, intermediate_size=256, use_cache=False), (2,), 2, TILING | {"strategy": "zero3"}),
        slow(wide_llama, (2,), 1, KEEPING | {"strategy": "cp"}),
        slow(wide_llama, (2,), 2, KEEPING | {"strategy": "zero3", "offload": "all"}),
        slow(wide_llama, (2,), 2, TILING | {"strategy": "zero3", "compile": True}),
        slow(wide_llama, (2,), 4, KEEPING | {"strategy": "zero3", "accumulation": 2}),
        slow(wide_llama, (2,), 1, KEEPING | {"batch": "local", "strategy": "zero3"}),
    ],
    ids=lambda x: None if callable(x) else str(x),
)
def test_tiles_and_offloading_lower_the_peak_and_keep_the_gradients(build, mesh, rows, options):
    """Tiles have to go below what recomputing needs."""
    tiles, options = options["recompute"] == "auto", options | {"hardware": "h100"}
    length = 1100 if tiles else 300

    def check():
        without = options | {"recompute": tiles, "offload": options.get("offload") == "all"}
        limit = math.ceil(0.8 * autopar.make_plan(build(), mesh, row(0, length, rows), **without).peak_bytes)
        model, reference = pair(build, mesh, memory_limit=limit, **options)
        for step, size in enumerate((length, length - 43)):
            batch = row(step, size, rows)
            (expected := reference(**batch).loss).backward()
            assert_close(autopar.train_step(model, **batch), expected)
            assert_same_gradients(model, reference)
            plan = autopar.get_plan(model)
            assert plan.peak_bytes <= limit and (TILES if tiles else OFFLOAD) in applied(plan)

    on_ranks(math.prod(mesh), check, timeout=400)


def test_a_saved_plan_keeps_its_tiles_and_offloads(tmp_path):
    options = {"hardware": "h100", "device": "cpu", "strategy": "cp", "offload": "activations"}
    model, batch = wide_llama(), row(0, 2048)
    plan = autopar.make_plan(model, 2, batch, memory_limit=least_memory(model, 2, batch, **options), **options)
    plan.save(tmp_path / "plan.json")
    again = autopar.make_plan(model, 2, batch, plan=tmp_path / "plan.json", **options)
    assert applied(again) >= {TILES, OFFLOAD} and again.peak_bytes == plan.peak_bytes


@pytest.mark.parametrize("length", [on_cuda(1024, is_slow=True)])
def test_a_row_three_times_as_long_fits_in_the_same_memory(length):
    def build():
        return llama(intermediate_size=128, num_hidden_layers=8, max_position_embeddings=4096, use_cache=False).cuda()

    def check():
        def peak(batch, **options):
            model, reference = pair(build, hardware="h100", **options)
            for _ in range(2):
                model.zero_grad()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                with torch.autocast("cuda", torch.bfloat16):
                    autopar.train_step(model, **batch)
                most = torch.cuda.max_memory_allocated() - before
            with torch.autocast("cuda", torch.bfloat16):
                reference(**batch).loss.backward()
            assert_same_gradients(model, reference, tolerance=0.05)
            return most, autopar.get_plan(model)

        short, plan = peak(row(0, length), recompute=True)
        long, plan = peak(row(0, 3 * length), offload="activations", memory_limit=math.ceil(1.03 * plan.peak_bytes))
        assert long <= 1.03 * short and applied(plan) >= {TILES, OFFLOAD}

    on_ranks(1, check, timeout=400)


def test_marked_regions_are_recomputed_unless_a_given_limit_leaves_room():
    def build():
        model = llama(use_cache=False)
        model.gradient_checkpointing_enable()
        return model

    def check():
        def flops(**options):
            model, reference = pair(build, strategy="dp", **options)
            model(**text(0)).loss.backward()
            reference(**text(0)).loss.backward()
            assert_same_gradients(model, reference)
            with Meter() as meter:
                model(**text(0)).loss.backward()
            return meter.flops

        assert flops(memory_limit="1GB") < 0.85 * flops()

    on_ranks(2, check)
