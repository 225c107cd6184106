"""Models whose blocks are planned once, and attention within a window, beside one device."""

import pytest
import transformers
from harness import on_ranks, pair, parity, slow, train_both
from models import SMALL, gpt2, llama, text

import autopar


def windowed(depth, window):
    sizes = SMALL | {"num_hidden_layers": depth, "num_key_value_heads": 2, "vocab_size": 101, "use_cache": False}
    kinds = ["sliding_attention", "full_attention"] * depth
    return transformers.Qwen2ForCausalLM(
        transformers.Qwen2Config(**sizes, use_sliding_window=True, sliding_window=window, layer_types=kinds[:depth])
    )


DEEP = {
    "equal": lambda: llama(num_hidden_layers=6, use_cache=False),
    "alternating windows": lambda: windowed(8, 4),
    "scaled by the index": lambda: gpt2(n_layer=5, scale_attn_by_inverse_layer_idx=True, use_cache=False),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("alternating windows", {"strategy": "zero3", "recompute": True}),
        slow("equal", {"strategy": "sp"}),
        slow("equal", {"strategy": "pipeline"}),
        slow("scaled by the index", {"strategy": "1d"}),
    ],
    ids=str,
)
def test_deep_models_match_one_device(name, options):
    parity(DEEP[name], lambda step: text(step, length=12 + step, padded=False), (2,), share=1.45, **options)


def test_a_change_to_one_copied_block_is_seen():
    def check():
        model, reference = pair(DEEP["equal"], strategy="dp")
        train_both(model, reference, lambda step: text(step, padded=False), steps=1)
        details = [each.detail for each in autopar.get_plan(model).optimizations]
        assert any("5 blocks copied in the capture" in each for each in details)
        for each in (model, reference):
            each.model.layers[3].self_attn.scaling = 40.0
        return train_both(model, reference, lambda step: text(step, padded=False), steps=1)[0]

    assert on_ranks(2, check) == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize(
    "options",
    [{"strategy": "dp"}, slow({"strategy": "1d", "recompute": True}), slow({"strategy": "zero3", "compile": True})],
    ids=str,
)
def test_attention_within_a_window_skips_the_rest(options):
    def batch(step):
        return text(step, rows=2, length=600 + 37 * step, padded=False)

    def check():
        model, reference = pair(lambda: windowed(1, 40), **options)
        share = train_both(model, reference, batch)[0]
        assert any(x.name == "banded attention" and x.applied for x in autopar.get_plan(model).optimizations)
        return share

    assert max(on_ranks(2, check, timeout=300)) < 0.25
