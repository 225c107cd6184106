"""Rows that begin alike compute their prefix once, and the numbers stay one device's."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as T
from harness import DEVICE, Meter, assert_close, assert_same_gradients, on_cuda, on_ranks, pair, slow
from models import SMALL, answers, gpt2, llama
from packing import changed, needed_flops, outcome, step_both
from torch import nn

import autopar
from autopar.engine.engine import engine_of
from autopar.planner.packing import SHARING


def windowed():
    return T.MistralForCausalLM(T.MistralConfig(**SMALL, num_key_value_heads=2, vocab_size=101, sliding_window=5))


def untidy(side):
    batch, everywhere = answers(9, side=side), slice(None)
    yield answers(3, prompts=6, each=1, side=side)  # nothing to share
    yield {name: x[[0, 0, 1, 1, 0, 2]] for name, x in batch.items()}  # whole rows are equal
    yield batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}  # on the prompt too
    yield changed(batch, labels=(everywhere, 7))  # on padding too
    yield changed(batch, labels=(slice(1, None), -100))
    yield changed(batch, attention_mask=((0, 14), 0))  # one row hides a token that the others see
    yield changed(batch, input_ids=((slice(2), 14), 1))  # a tree of three levels
    yield batch | {"position_ids": torch.arange(batch["labels"].shape[1]) + torch.arange(6)[:, None] % 2}


def with_sinks():
    sizes = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    return T.GptOssForCausalLM(T.GptOssConfig(**sizes, vocab_size=101, sliding_window=9))


def alibi():
    return T.MptForCausalLM(T.MptConfig(d_model=32, n_heads=4, n_layers=2, vocab_size=101, max_seq_len=64))


def convolving():
    layers = {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    return T.Lfm2ForCausalLM(T.Lfm2Config(**SMALL, **layers, vocab_size=101))


BUILDS = {
    "convolving": convolving,
    "sinks": with_sinks,
    "alibi": alibi,
    "llama": llama,
    "gpt2": gpt2,
    "windowed": windowed,
    "spelt out": functools.partial(llama, attn_implementation="eager"),
}


@pytest.mark.parametrize(
    ("name", "mesh", "options", "side"),
    [
        ("llama", (2,), {"strategy": "dp"}, "right"),
        ("windowed", (3,), {"strategy": "zero3", "recompute": True}, "left"),
        ("gpt2", (2,), {"strategy": "dp", "accumulation": 2}, "left"),
        ("sinks", (2,), {"strategy": "1d"}, "left"),
        slow("convolving", (2,), {"strategy": "dp"}, "left"),
        slow("convolving", (2,), {"strategy": "zero3", "accumulation": 2}, "right"),
        slow("sinks", (2,), {"strategy": "dp"}, "right"),
        slow("alibi", (2,), {"strategy": "dp"}, "left"),
        slow("spelt out", (2,), {"strategy": "dp"}, "left"),
        slow("llama", (2,), {"strategy": "sp"}, "left"),
        slow("llama", (2,), {"strategy": "cp"}, "right"),
        slow("llama", (2,), {"strategy": "pipeline", "microbatches": 2}, "right"),
        slow("gpt2", (2, 2), {"strategy": ("zero1", "1d")}, "right"),
        slow("llama", (2, 2), {"strategy": ("pipeline", "dp"), "microbatches": 2}, "left"),
    ],
)
def test_a_step_computes_each_distinct_token_once(name, mesh, options, side):
    def check():
        model, reference = pair(BUILDS[name], mesh, **options)
        step_both(model, reference, answers(0, prompts=6, each=1, side=side))
        batch, captures = answers(1, side=side), engine_of(model).num_captures
        with Meter() as meter:
            autopar.train_step(model, **batch)
        assert engine_of(model).num_captures == captures and outcome(model, SHARING).applied
        for each in (batch, *untidy(side)):
            step_both(model, reference, each)
        return meter.flops / needed_flops(reference, batch)

    shares = on_ranks(math.prod(mesh), check)
    assert (sum(shares) if "microbatches" in options else max(shares) * len(shares)) < 1.3, shares


@pytest.mark.parametrize("build", [on_cuda(llama), on_cuda(windowed, is_slow=True)])
def test_a_tree_that_is_cut_between_ranks_takes_one_kernel_call(build):
    def check():
        model, reference = pair(lambda: build().to(DEVICE), (2,), strategy="dp")
        batch = {name: x.to(DEVICE) for name, x in answers(0, prompts=1, each=5).items()}
        with torch.autocast(DEVICE, torch.bfloat16), torch.profiler.profile() as profile:
            loss = autopar.train_step(model, **batch)
        with torch.autocast(DEVICE, torch.bfloat16):
            expected = reference(**batch).loss
        expected.backward()
        assert_close(loss, expected, tolerance=1e-2)
        assert_same_gradients(model, reference, tolerance=5e-2, floor=1e-2)
        with torch.autocast(DEVICE, torch.bfloat16), torch.profiler.profile() as profile:
            autopar.train_step(model, **batch)
        return sum(event.name == "aten::_flash_attention_forward" for event in profile.events())

    assert on_ranks(2, check) == [2, 2]


def test_whole_outputs_share_their_prefixes_too():
    """A reference model's logits, and a loss in the script."""

    def check():
        model, reference = pair(llama, (2,), strategy="dp", batch="local")
        for side in ("left", "right"):
            batch = answers(dist.get_rank(), prompts=1, each=6, side=side)
            del batch["labels"]
            with torch.no_grad(), Meter() as ours:
                logits = model(**batch).logits
            with torch.no_grad(), Meter() as theirs:
                assert_close(logits, reference(**batch).logits)
            assert ours.flops < 0.65 * theirs.flops
        batch = {"input_ids": answers(0)["input_ids"]}
        for each in (model, reference):
            each(**batch).logits.sin().mean().backward()
        assert_same_gradients(model, reference)
        assert outcome(model, SHARING).applied

    on_ranks(2, check)


def test_generate_reads_a_prompt_once():
    def check():
        model, reference = pair(lambda: llama().eval(), (2,), batch="local")
        for step in range(3):
            ids = answers(step + dist.get_rank(), prompts=2, each=1)["input_ids"][:, : 20 + step].repeat_interleave(
                4, 0
            )
            mask, made, flops = (torch.arange(ids.shape[1]) >= torch.arange(8)[:, None] // 4 * step).long(), [], []
            for each in (model, reference):
                torch.manual_seed(step)
                with Meter() as meter:
                    made.append(
                        each.generate(ids, attention_mask=mask, do_sample=True, max_new_tokens=3, pad_token_id=0)
                    )
                flops.append(meter.flops)
            assert torch.equal(*made) and flops[0] < 0.5 * flops[1], flops

    on_ranks(2, check)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)


class Cubed(torch.autograd.Function):
    """Its backward gives zeros for zeros, and is linear if `power` is 1."""

    @staticmethod
    def forward(ctx, x, power):
        ctx.save_for_backward(x)
        ctx.power = power
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * (grad if ctx.power == 1 else grad * grad), None


class Decoder(nn.Module):
    """`change` is applied to the embeddings."""

    def __init__(self, change, causal=True):
        super().__init__()
        self.table, self.qkv, self.head = nn.Embedding(101, 16), nn.Linear(16, 48), nn.Linear(16, 101)
        self.filters = nn.Parameter(torch.randn(16, 16, 3) / 7)
        self.rows, self.change, self.causal = nn.Parameter(torch.randn(6, 1, 16)), change, causal

    def forward(self, input_ids, attention_mask, labels, extra):
        q, k, v = self.qkv(x := self.change(self, self.table(input_ids), extra)).unflatten(-1, (3, 2, 8)).unbind(2)
        mask = attention_mask.bool()[:, None, None]
        mask = mask & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril() if self.causal else mask
        seen = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), mask)
        logits = self.head(x + seen.transpose(1, 2).flatten(2))
        return T.modeling_outputs.CausalLMOutput(F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))


CHANGES = {
    "nothing": (lambda m, x, extra: x, True, ""),
    "features that differ in a sign": (lambda m, x, extra: x + extra, True, ""),
    "a value for each row": (lambda m, x, extra: x + m.rows, True, "for each row"),
    "a gradient that is clipped": (lambda m, x, extra: Clipped.apply(x), True, "for each row"),
    "a linear backward": (lambda m, x, extra: Cubed.apply(x, 1), True, ""),
    "a squared gradient": (lambda m, x, extra: Cubed.apply(x, 2), True, "may not be linear"),
    "a causal convolution": (
        lambda m, x, extra: F.conv1d(x.mT, m.filters, padding=4, dilation=2)[..., :40].mT,
        True,
        "",
    ),
    "a shift": (lambda m, x, extra: x + torch.cat([x.new_zeros(6, 1, 16), (x * extra)[:, :-1]], 1), True, ""),
    "a centred convolution": (lambda m, x, extra: F.conv1d(x.mT, m.filters, padding=1).mT, True, "for each row"),
    "a shift from the next token": (lambda m, x, extra: x + F.pad(x[:, 1:], (0, 0, 0, 1)), True, "for each row"),
    "a shift from the next row": (lambda m, x, extra: x + F.pad(x[1:], (0, 0, 0, 0, 0, 1)), True, "for each row"),
    "a mean over the row": (lambda m, x, extra: x + x.mean(1, keepdim=True), True, "for each row"),
    "attention that looks ahead": (lambda m, x, extra: x, False, ""),
}


def test_behind_a_convolution_tokens_are_equal_only_if_their_rows_are_from_the_start():
    def check():
        model, reference = pair(functools.partial(Decoder, CHANGES["a causal convolution"][0]), strategy="dp")
        batch = answers(0, side="left") | {"extra": None}
        step_both(model, reference, batch)
        distinct, live = (int(word) for word in outcome(model, SHARING).detail.split()[0:4:3])
        assert distinct < 0.6 * live
        batch["attention_mask"][:, :8] = 0
        batch["input_ids"][:, 7] = torch.arange(6)  # hidden from attention, but not from the convolution
        step_both(model, reference, batch)

    on_ranks(2, check)


def test_only_tokens_that_are_proved_equal_are_shared():
    def check():
        for name, (change, causal, why_not) in CHANGES.items():
            model, reference = pair(functools.partial(Decoder, change, causal), (2,), strategy="dp")
            batch = answers(0)
            extra = torch.ones(*batch["labels"].shape, 16)
            extra[0, 9, 3:5] = -1
            step_both(model, reference, batch | {"extra": extra})
            found = outcome(model, SHARING)
            assert found.applied == (not why_not) and why_not in found.detail, (name, found)

    on_ranks(2, check)


def test_dropout_is_not_shared():
    plan = autopar.make_plan(gpt2(dropout=0.1), (2,), answers(0), outputs="unpadded")
    (found,) = (each for each in plan.optimizations if each.name == SHARING)
    assert not found.applied and "dropout" in found.detail
