"""Live tokens in microbatches, in split sequences, and in models that are more than attention on text."""

import math

import pytest
import torch
import transformers as T
from harness import Meter, on_ranks, pair, slow
from mixtures import olmoe
from models import SMALL, chat, llama
from packing import changed, needed_flops, outcome, step_both

import autopar

TEXT = SMALL | {"vocab_size": 101, "num_key_value_heads": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}


def ragged(step, rows=8, length=40, side="right"):
    """One row is long, and the others are short."""
    batch = chat(step, rows, length // 2, side=side)
    sides = (0, length // 2) if side == "right" else (length // 2, 0)
    batch = {name: torch.nn.functional.pad(x, sides, value=-100 * (name == "labels")) for name, x in batch.items()}
    return changed(batch, attention_mask=(step, 1), labels=(step, 5), input_ids=(step, torch.arange(length) + 3))


def busiest_share(build, mesh, make_batch, **options):
    """The most FLOPs of a rank, against an even share of those that the live tokens need."""

    def check():
        model, reference = pair(build, mesh, **options)
        for batch in (make_batch(0), make_batch(1), changed(make_batch(1), labels=(slice(1, None), -100))):
            step_both(model, reference, batch)
        assert "attended" in outcome(model).detail
        with Meter() as meter:
            autopar.train_step(model, **make_batch(0))
        return meter.flops / needed_flops(reference, make_batch(0))

    shares = on_ranks(math.prod(mesh), check)
    return max(shares) * len(shares)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "zero3", "accumulation": 3}),
        ((2,), {"strategy": "pipeline", "microbatches": 4}),
        slow((2,), {"strategy": "dp", "accumulation": 8, "recompute": False}),
        slow((2, 2), {"strategy": ("pipeline", "dp"), "microbatches": 2}),
        slow((2, 2), {"strategy": ("dp", "1d"), "accumulation": 2}),
    ],
)
def test_microbatches_hold_only_live_tokens(mesh, options):
    assert busiest_share(llama, mesh, ragged, **options) < 1.3


@pytest.mark.parametrize(("strategy", "rows", "side"), [("cp", 2, "right"), slow("dp", 3, "left")])
def test_long_rows_are_cut_between_the_ranks(strategy, rows, side):
    assert busiest_share(llama, (3,), lambda step: ragged(step, rows, 96, side), strategy=strategy) < 1.3


def lfm2():
    return T.Lfm2ForCausalLM(T.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"]))


def qwen3_5():
    heads = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    kinds = ["linear_attention", "full_attention"]
    return T.Qwen3_5ForCausalLM(T.Qwen3_5TextConfig(**TEXT, **heads, head_dim=8, layer_types=kinds))


def llava():
    config = T.LlavaConfig(vision_config=T.CLIPVisionConfig(**VISION), text_config=llama().config, image_token_index=1)
    return T.LlavaForConditionalGeneration(config)


def gemma3():
    text = TEXT | {"head_dim": 8}
    config = T.Gemma3Config(vision_config=VISION, text_config=text, image_token_index=1, mm_tokens_per_image=4)
    return T.Gemma3ForConditionalGeneration(config)


def with_images(batch):
    batch = changed(batch, input_ids=((slice(None), slice(1, 5)), 1))
    pixels = torch.randn(len(batch["labels"]), 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return batch | {"pixel_values": pixels}


def with_image_blocks(batch):
    return (batch := with_images(batch)) | {"token_type_ids": (batch["input_ids"] == 1).long()}


MODELS = {
    "a balance loss": (olmoe, lambda batch: batch | {"output_router_logits": True}),
    "a causal convolution": (lfm2, dict),
    "linear attention": (qwen3_5, dict),
    "images": (llava, with_images),
    "images that attend both ways": (gemma3, with_image_blocks),
}


@pytest.mark.parametrize("name", [slow(name) if name in ("linear attention", "images") else name for name in MODELS])
def test_other_models_drop_their_padding(name):
    def check():
        (model, reference), prepare = pair(MODELS[name][0], (2,), strategy="dp"), MODELS[name][1]
        share = step_both(model, reference, prepare(ragged(0)))
        assert "attended" in outcome(model).detail and not autopar.get_plan(model).breaks
        step_both(model, reference, prepare(ragged(1, side="right" if "images" in name else "left")))
        return share

    assert 2 * max(on_ranks(2, check)) < (0.75 if name == "linear attention" else 0.5)
