"""FlashAttention, through transformers and called directly, against the library's own kernels on one device."""

import importlib
import types
from functools import partial
from unittest import mock

import host_cuda
import pytest
import torch
import transformers
from harness import assert_close, on_ranks, slow
from kernel_libraries import installed
from models import SMALL, Lambda, barely_padded, chat, text
from sixteen_bits import SLOW_CARD, assert_same_step, autocast, on_card, pair_on_card
from torch import nn

import autopar

pytestmark = pytest.mark.cuda
BF16 = torch.bfloat16


def with_libraries(check):
    def on_rank():
        with installed():
            return check()

    return on_ranks(2, on_rank, timeout=240)


def language_model(family="Llama", implementation="flash_attention_2", **config):
    sizes = SMALL | {"vocab_size": 101, "num_key_value_heads": 2, "num_hidden_layers": 1, "use_cache": False} | config
    settings = getattr(transformers, f"{family}Config")(**sizes)
    return transformers.AutoModelForCausalLM.from_config(settings, attn_implementation=implementation)


def documents(step, with_edges=False):
    """One row of several documents, as a collator without padding makes it."""
    lengths = [5 + step, 9, 3, 7 + step]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = text(step, rows=1, length=sum(lengths), padded=False) | {"position_ids": positions}
    edges = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
    given = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": max(lengths), "max_length_k": max(lengths)}
    return batch | given if with_edges else batch


def graph_of(model):
    plan = autopar.get_plan(model)
    assert not plan.breaks, plan.breaks
    return "\n".join(map(str, plan.sharded_graphs))


DENSE, LONG = partial(text, padded=False), partial(text, rows=1, length=64, padded=False)
WINDOW = {"family": "Mistral", "sliding_window": 5}
CAPPED = {
    "family": "Gemma2",
    "head_dim": 8,
    "attn_logit_softcapping": 0.05,
    "sliding_window": 5,
    "query_pre_attn_scalar": 1,
}


@pytest.mark.parametrize(
    ("config", "make_batch", "options", "expected"),
    [
        ({}, DENSE, {"strategy": "dp"}, "scaled_dot_product_attention"),
        (WINDOW, partial(chat, side="left"), {"strategy": "zero3"}, "packed_attention"),
        ({}, LONG, {"strategy": "cp", "hardware": SLOW_CARD}, "ring"),
        ({}, documents, {"strategy": "dp"}, "packed_attention"),
        slow({}, partial(documents, with_edges=True), {"strategy": "1d"}, "varlen"),
        slow({}, partial(documents, with_edges=True), {"strategy": "cp"}, "varlen"),
        slow({}, chat, {"strategy": "1d", "recompute": True}, "packed_attention"),
        slow({}, barely_padded, {"strategy": "cp", "hardware": SLOW_CARD}, "ring"),
        slow({"num_hidden_layers": 2}, chat, {"strategy": "pipeline"}, "packed_attention"),
        slow({"num_hidden_layers": 2}, DENSE, {"strategy": "pipeline"}, "scaled_dot_product_attention"),
        slow(WINDOW, DENSE, {"strategy": "dp", "compile": True}, "scaled_dot_product_attention"),
        slow(CAPPED, chat, {"strategy": "dp"}, "flex_attention"),
    ],
)
def test_transformers_flash_attention_splits_packs_and_rings(config, make_batch, options, expected):
    def check():
        model, reference = pair_on_card(partial(language_model, **config), **options)
        shares = [assert_same_step(model, reference, make_batch(step), BF16) for step in range(3)]
        assert expected in graph_of(model), graph_of(model)
        host_cuda.kernels.launches.clear()
        with autocast(BF16):
            autopar.train_step(model, **on_card(make_batch(0)))
        assert "flash_attn_forward" not in host_cuda.kernels.launches
        return shares[-1]

    assert max(with_libraries(check)) < 0.85


def test_padding_gets_flash_attentions_zeros_also_while_generating():
    def check():
        model, reference = pair_on_card(lambda: language_model(**WINDOW, use_cache=True).to(BF16).eval(), strategy="dp")
        batch = on_card(chat(0, rows=4, length=12, side="left"))
        batch["attention_mask"][0, -3] = 0  # the window counts real tokens
        del batch["labels"]
        with torch.no_grad():
            assert_close(model(**batch).logits, reference(**batch).logits, tolerance=2e-2)
        settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        forced = {"prefix_allowed_tokens_fn": lambda row, ids: [7]}
        ours, theirs = (each.generate(**batch, **settings, **forced).logits for each in (model, reference))
        assert_close(torch.stack(ours), torch.stack(theirs), tolerance=2e-2)
        graph_of(model)

    with_libraries(check)


def test_a_kernel_from_the_hub_with_sinks_is_captured():
    """It has FlashAttention 3's parameters: no dropout, and two results."""

    def hub_kernel():
        from host_cuda.attention import Attention

        def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), s_aux=None):
            with torch.autocast("cuda", enabled=False), torch.device("cuda"):
                out, log_sum = Attention(softmax_scale, window_size[0], 0).forward(q, k, v)
            return (out * (log_sum.mT - s_aux).sigmoid()[..., None]).to(q.dtype), log_sum

        return types.SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_func)

    def check():
        hub = importlib.import_module("transformers.integrations.hub_kernels")
        config = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 5}
        with mock.patch.object(hub, "get_kernel", lambda *args, **kwargs: hub_kernel()):
            build = partial(language_model, "GptOss", "kernels-community/vllm-flash-attn3", **config)
            model, reference = pair_on_card(build, strategy="dp")
        assert assert_same_step(model, reference, DENSE(0), BF16) < 0.7
        assert "flex_attention" in graph_of(model)

    with_libraries(check)


def test_direct_calls_are_split():
    def calls(library):
        slopes, edges = torch.tensor([0.5, 0.1]).cuda(), torch.tensor([0, 7, 9, 30, 40], dtype=torch.int32).cuda()

        def varlen(qkv, **options):
            return library.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), edges, edges, 21, 21, **options)

        return [
            (lambda qkv: library.flash_attn_qkvpacked_func(qkv, causal=True), "scaled_dot_product_attention"),
            (
                lambda qkv: library.flash_attn_func(qkv[:, 4:, 0], qkv[:, :, 1], qkv[:, :, 2], window_size=(2, 1)),
                "scaled_dot",
            ),
            (lambda qkv: library.flash_attn_func(*qkv.unbind(2), alibi_slopes=slopes), "flex_attention"),
            (lambda qkv: library.flash_attn_func(*qkv.unbind(2), deterministic=True), "FlashAttnFunc"),
            (lambda qkv: varlen(qkv, causal=True, window_size=(3, 3)), "varlen"),
            (lambda qkv: varlen(qkv, softcap=0.5), "flex_attention"),
        ]

    def check():
        for attend, expected in calls(importlib.import_module("flash_attn")):

            def forward(self, x, attend=attend):
                return attend(self.qkv(x).unflatten(-1, (3, 2, 8))).float().sin().square().mean()

            model, reference = pair_on_card(
                lambda forward=forward: Lambda(forward, qkv=nn.Linear(8, 48)), strategy="dp"
            )
            assert_same_step(model, reference, (torch.arange(320.0).view(4, 10, 8).sin(),), BF16)
            assert expected in graph_of(model) and not autopar.get_plan(model).unsplit, graph_of(model)

    with_libraries(check)
