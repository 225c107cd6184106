"""Every strategy and algorithm under CUDA's autocast: in bf16, and in fp16 with GradScaler."""

import math
from functools import partial

import host_cuda
import pytest
import torch
import transformers
from harness import on_ranks, slow
from mixtures import olmoe
from models import SMALL, Lambda, barely_padded, bert, chat, gpt2, images, llama, text, vit
from sixteen_bits import SLOW_CARD, SLOW_MEMORY, assert_same_step, autocast, on_card, pair_on_card, train_with_scaler
from torch import nn
from torch.nn import functional as F

import autopar

pytestmark = pytest.mark.cuda
LLAMA = partial(llama, num_hidden_layers=1, use_cache=False)
DENSE = partial(text, padded=False)


def mistral(window=6, **config):
    sizes = SMALL | {"vocab_size": 101, "num_key_value_heads": 2, "num_hidden_layers": 1, "use_cache": False} | config
    return transformers.MistralForCausalLM(transformers.MistralConfig(**sizes, sliding_window=window))


def convolutions():
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 4, 3, padding=1)
    return Lambda(lambda self, x: self.net(x).float().square().mean(), net=nn.Sequential(*layers))


def graph_network():
    def forward(self, x, sources, targets):
        hidden = self.first(x)
        return self.second(hidden.index_add(0, targets, hidden.index_select(0, sources))).float().square().mean()

    return Lambda(forward, first=nn.Linear(16, 16), second=nn.Linear(16, 16))


def edges(step):
    nodes = torch.arange(64)
    return torch.randn(64, 16, generator=torch.Generator().manual_seed(step)), (nodes + 1) % 64, nodes


# For each: the model, its batches, the mesh, the options, and what the sharded graph must hold.
CASES = {
    "dp": (partial(bert, num_hidden_layers=1), chat, (2,), {"strategy": "dp"}, "packed_attention"),
    "zero1": (LLAMA, DENSE, (2,), {"strategy": "zero1", "accumulation": 2}, ""),
    "zero2": (partial(vit, num_hidden_layers=1), images, (2,), {"strategy": "zero2"}, "reduce_scatter"),
    "zero3": (LLAMA, chat, (2,), {"strategy": "zero3"}, "reduce_scatter"),
    "offload": (LLAMA, chat, (2,), {"strategy": "zero3", "offload": True}, "reduce_scatter"),
    "1d": (partial(gpt2, n_layer=1), DENSE, (2,), {"strategy": "1d", "recompute": True}, "all_reduce"),
    "sp": (LLAMA, partial(DENSE, length=64), (2,), {"strategy": "sp", "hardware": SLOW_CARD}, "overlapped"),
    "cp": (LLAMA, partial(DENSE, rows=1, length=64), (2,), {"strategy": "cp", "hardware": SLOW_CARD}, "ring"),
    "masked ring": (LLAMA, barely_padded, (2,), {"strategy": "cp", "hardware": SLOW_CARD}, "ring"),
    "ep": (partial(olmoe, num_hidden_layers=1), DENSE, (2,), {"strategy": "ep"}, "all-to-all"),
    "pipeline": (partial(gpt2, use_cache=False), DENSE, (2,), {"strategy": "pipeline", "microbatches": 2}, ""),
    "2d": (LLAMA, DENSE, (2, 2), {"strategy": "2d"}, "SUMMA"),
    "2.5d": (LLAMA, DENSE, (2, 2, 2), {"strategy": "2.5d"}, "SUMMA"),
    "auto": (LLAMA, partial(DENSE, rows=64, length=32), (2,), {"hardware": SLOW_MEMORY}, ""),
    "band": (
        partial(mistral, 16),
        partial(DENSE, rows=2, length=160),
        (2,),
        {"strategy": "dp", "hardware": SLOW_CARD},
        "banded",
    ),
    "halo": (
        convolutions,
        lambda step: (images(step, 1)["pixel_values"],),
        (2,),
        {"strategy": "cp", "hardware": SLOW_CARD},
        "halo",
    ),
    "needed rows": (graph_network, edges, (2,), {"strategy": "dp", "hardware": SLOW_CARD}, "needed rows"),
    "compile": (LLAMA, DENSE, (2,), {"strategy": "1d", "compile": True}, "compiled"),
    "fused optimizer": (LLAMA, DENSE, (2,), {"strategy": "zero3"}, ""),
    "local": (LLAMA, DENSE, (2,), {"strategy": "zero3", "batch": "local"}, ""),
    "offloaded fused optimizer": (LLAMA, DENSE, (2,), {"strategy": "dp", "offload": True}, ""),
    "two axes": (LLAMA, chat, (2, 2), {"strategy": ("zero3", "1d")}, "packed_attention"),
}
LARGE = ("2.5d", "two axes")


def train(name, dtype):
    build, make_batch, mesh, options, expected = CASES[name]
    model, reference = pair_on_card(build, mesh, **options)
    share = train_with_scaler(model, reference, make_batch, dtype, fused="fused" in name or None)
    shown = "\n".join(map(str, autopar.get_plan(model).sharded_graphs))
    assert expected in shown, str(autopar.get_plan(model))
    held = sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())
    return held if name == "local" else share


def cases():
    """By default the cases take turns at the two dtypes."""
    for number, name in enumerate(CASES):
        for turn, dtype in enumerate((torch.float16, torch.bfloat16)):
            is_default = number % 2 == turn and name not in LARGE
            yield (pytest.param if is_default else slow)(name, dtype, id=f"{name}, {dtype}")


@pytest.mark.parametrize(("name", "dtype"), [*cases()])
def test_training_matches_one_device(name, dtype):
    ranks = math.prod(CASES[name][2])
    assert 0 < max(on_ranks(ranks, train, name, dtype)) * ranks < 1.7


@pytest.mark.parametrize(
    "config",
    [{"head_dim": 256}, {"head_dim": 12}, slow({"head_dim": 136, "num_key_value_heads": 1})],
    ids=str,
)
def test_packed_attention_is_one_kernel_call_for_windows_grouped_heads_and_wide_heads(config):
    def check():
        model, reference = pair_on_card(partial(mistral, **config), strategy="dp")
        for step, side in enumerate(("right", "left")):
            batch = chat(step, side=side)
            batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            assert assert_same_step(model, reference, batch, torch.bfloat16) < 0.55
            host_cuda.kernels.launches.clear()
            with autocast(torch.bfloat16):
                autopar.train_step(model, **on_card(batch))
            launches = {name: count for name, count in host_cuda.kernels.launches.items() if "attention" in name}
            assert launches == {"_flash_attention_forward": 1, "_flash_attention_backward": 1}

    on_ranks(2, check)


def test_grouped_heads_under_a_mask_never_take_the_math_kernel():
    """Each query sees every other key, which is no window."""

    def forward(self, ids, labels):
        x, positions = self.table(ids), torch.arange(ids.shape[1], device=ids.device)
        q, k = (each(x).unflatten(-1, (-1, 8)).transpose(1, 2) for each in (self.q, self.k))
        k = k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        mask = (positions[:, None] >= positions) & ((positions[:, None] - positions) % 2 == 0)
        out = F.scaled_dot_product_attention(q, k, k, mask).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(out).flatten(0, 1), labels.flatten())

    def check():
        parts = lambda: {"table": nn.Embedding(101, 32), "q": nn.Linear(32, 32), "k": nn.Linear(32, 16)}  # noqa: E731
        model, reference = pair_on_card(lambda: Lambda(forward, **parts(), head=nn.Linear(32, 101)), strategy="dp")
        batch = chat(0)
        with torch.nn.attention.sdpa_kernel([torch.nn.attention.SDPBackend(number) for number in (1, 2)]):
            assert_same_step(model, reference, (batch["input_ids"], batch["labels"]), torch.bfloat16)
        assert "packed_attention" in str(autopar.get_plan(model).sharded_graphs[0])

    on_ranks(2, check)


def test_a_fused_head_in_fp16_keeps_gradients_that_only_the_scale_saves():
    """Unscaled, the logits of the unlikely classes would get gradients below fp16's least number."""

    def build():
        head = nn.Linear(16, 64)
        head.bias.data[32:] = -15
        return Lambda(
            lambda self, x, y: F.cross_entropy(self.head(self.first(x)), y, reduction="sum"),
            first=nn.Linear(16, 16),
            head=head,
        )

    def check():
        model, reference = pair_on_card(build, strategy="dp", hardware=SLOW_MEMORY)
        torch.manual_seed(0)
        batch = on_card((torch.randn(4096, 16), torch.randint(32, (4096,))))
        for each in (model, reference):
            with autocast(torch.float16):
                loss = each(*batch)
            (256 * loss).backward()
        assert "head_loss" in str(autopar.get_plan(model).sharded_graphs[0])
        actual, expected = model.head.bias.grad.full_tensor()[32:], reference.head.bias.grad[32:]
        torch.testing.assert_close(actual, expected, rtol=2e-2, atol=0)

    on_ranks(2, check)
