"""Unmodified architectures are right, and really split."""

from functools import partial

import pytest
import torch
import transformers as T
from harness import on_ranks, pair, slow, train_both
from models import Lambda
from torch import nn
from torch.distributed.tensor import Shard
from zoo import shrunk

import autopar

CAUSAL = ["gpt2", "llama", "qwen3", "gemma2", "opt", "bloom", "gpt_neox", "phi3", "mixtral", "qwen3_moe", "mamba"]
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def ids(*shape):
    return torch.randint(3, 90, shape, generator=torch.Generator().manual_seed(0))


def whisper():
    sizes = {
        f"{side}coder_{key}": n
        for side in ("en", "de")
        for key, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 64)]
    }
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = T.WhisperConfig(d_model=32, vocab_size=101, num_mel_bins=8, max_source_positions=10, **sizes, **tokens)
    return T.WhisperForConditionalGeneration(config), {"input_features": randn(4, 8, 20), "labels": ids(4, 6)}


def clip():
    config = T.CLIPConfig(
        text_config=SMALL | {"vocab_size": 101, "eos_token_id": 2},
        vision_config=SMALL | {"image_size": 16, "patch_size": 4},
        projection_dim=16,
    )
    # In fp32 the key bias's gradient is rounding noise, which Adam magnifies.
    return T.CLIPModel(config).double(), {
        "input_ids": ids(4, 7),
        "pixel_values": randn(4, 3, 16, 16),
        "return_loss": True,
    }


def images(build, **config):
    return build(build.config_class(**config)), {
        "pixel_values": randn(4, 3, 32, 32),
        "labels": torch.tensor([0, 1, 1, 0]),
    }


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    net = UNet2DModel(8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, **blocks)
    return Lambda(lambda self, x, t: self.net(x, t).sample, net=net), (randn(4, 3, 8, 8), torch.tensor([1, 50, 9, 700]))


def transformer():
    masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(5), "src_key_padding_mask": ids(4, 7) > 80}
    return nn.Transformer(32, 4, 2, 2, 64, 0.0), {"src": randn(7, 4, 32), "tgt": randn(5, 4, 32), **masks}


def lstm():
    layers = {
        "table": nn.Embedding(90, 16),
        "rnn": nn.LSTM(16, 24, 2, batch_first=True, bidirectional=True),
        "head": nn.Linear(48, 90),
    }
    return Lambda(lambda m, x: m.head(m.rnn(m.table(x))[0]), **layers), (ids(4, 6),)


BUILDERS = {name: partial(shrunk, "causal language models", name) for name in CAUSAL}
BUILDERS |= {name: partial(shrunk, "masked language models", name) for name in ("bert", "distilbert")}
BUILDERS |= {name: partial(shrunk, "sequence-to-sequence models", name) for name in ("t5", "bart")}
BUILDERS |= {
    "vit": partial(shrunk, "image classifiers", "vit"),
    "swin": lambda: images(
        T.SwinForImageClassification,
        image_size=32,
        embed_dim=16,
        depths=[2, 2],
        num_heads=[2, 4],
        window_size=2,
        drop_path_rate=0.0,
    ),
    "resnet": lambda: images(T.ResNetForImageClassification, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
    "convnext": lambda: images(
        T.ConvNextForImageClassification, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], layer_scale_init_value=0.5
    ),
}
BUILDERS |= {build.__name__: build for build in (whisper, clip, unet, transformer, lstm)}
IN_CI = {"mixtral", "lstm"}


@pytest.mark.parametrize("name", [n if n in IN_CI else slow(n) for n in BUILDERS])
def test_parity_and_share(name):
    def check():
        batch = BUILDERS[name]()[1]
        for strategy, limit in (("dp", 1.25), ("1d", 1.4), ("auto", 2.0)):
            model, reference = pair(lambda: BUILDERS[name]()[0], strategy=strategy)
            share = 2 * train_both(model, reference, lambda step: batch, steps=2)[0]
            assert 0 < share <= limit and not autopar.get_plan(model).breaks, (strategy, share)

    on_ranks(2, check, timeout=300)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(3, {"strategy": "1d"}), (2, {"strategy": "zero3"}), (2, {"strategy": "dp", "pins": {"*experts.*": [Shard(0)]}})],
    ids=["features", "zero3", "by expert"],
)
def test_a_rank_holds_only_its_share_of_the_experts(ranks, options):
    def check():
        model, reference = pair(lambda: BUILDERS["mixtral"]()[0], (ranks,), **options)
        batch = BUILDERS["mixtral"]()[1]
        assert ranks * train_both(model, reference, lambda step: batch, steps=2)[0] < 1.4
        experts = [p for name, p in model.named_parameters() if "experts" in name]
        assert experts and all(p.to_local().numel() < 1.05 * p.numel() / ranks for p in experts)

    on_ranks(ranks, check)


@pytest.mark.parametrize("strategy", [slow("dp"), "1d"])
def test_experts_in_a_python_loop_are_split_too(strategy):
    def build():
        model = BUILDERS["mixtral"]()[0]
        model.set_experts_implementation("eager")
        return model

    def check():
        model, reference = pair(build, strategy=strategy)
        assert (
            2 * train_both(model, reference, lambda step: {"input_ids": (x := ids(4, 12) + step), "labels": x})[0]
            < 1.25
        )
        assert not autopar.get_plan(model).breaks

    on_ranks(2, check)
