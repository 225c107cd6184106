"""What real training scripts do."""

import copy
import random
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import (
    Meter,
    adamw,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    on_ranks,
    pair,
    slow,
    train_both,
    whole,
)
from models import Lambda, bert, gpt2, llama, text
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from zoo import shrunk

import autopar
from autopar.engine.engine import engine_of


def captures(model):
    return engine_of(model).num_captures


@pytest.mark.parametrize(
    ("build", "mesh", "strategy", "steps"),
    [
        (llama, (2,), "dp", 50),
        slow(gpt2, (2,), "1d", 50),
        slow(bert, (3,), "zero3", 8),
        slow(llama, (2, 2), "2d", 8),
        slow(partial(llama, use_cache=False), (2,), "cp", 8),
        slow(gpt2, (2,), "sp", 8),
    ],
)
def test_shapes_change_on_every_step_with_three_captures(build, mesh, strategy, steps):
    shapes = [
        (8, 8),
        (3, 13),
        (1, 7),  # with padding: after a batch without dead tokens, one that has some is planned again
        *random.Random(0).sample([(b, n) for b in range(1, 8) for n in range(14, 30)], 47),
    ]

    def check():
        model, reference = pair(build, mesh, strategy=strategy, recompute=strategy == "sp")
        # A small rate keeps 50 steps from magnifying rounding errors.
        train_both(
            model,
            reference,
            lambda step: text(step, *shapes[step]),
            steps,
            lambda m: torch.optim.SGD(m.parameters(), 0.01),
        )
        share, _ = train_both(model, reference, partial(text, rows=12, length=20), steps=1)
        assert captures(model) <= 3 and share * dist.get_world_size() < 1.4

    on_ranks(torch.Size(mesh).numel(), check, timeout=300)


def test_a_branch_on_a_shape_is_respected():
    def forward(m, x):
        return m.layer(x) * (2 if x.shape[0] % 3 == 0 else len(x) if x.shape[0] > 9 else x.shape[0] ** 0.5)

    def check():
        model, reference = pair(lambda: Lambda(forward, layer=nn.Linear(3, 3)), strategy="dp")
        train_both(model, reference, lambda step: (torch.ones(step + 1, 3).cumsum(0),), steps=14)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "zero3", "1d"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
@pytest.mark.gloo_path
def test_autocast_sends_narrow_weights_and_sums_wide_gradients(strategy, dtype):
    class Wire(Meter):
        def _sent(self, name, args):
            dtypes.append(args[0][0].dtype) if name == "send" and args[0][0].numel() > 1000 else None
            return 0

    def check():
        model, reference = pair(partial(llama, tie_word_embeddings=True), strategy=strategy)
        with torch.autocast("cpu", dtype):
            (expected := reference(**text(0)).loss).backward()
            model(**text(0))
            with Wire():
                loss, forward = model(**text(0)).loss, len(dtypes)
        with Wire():
            loss.backward()
        assert_close(loss, expected, tolerance=2e-3)
        assert_same_gradients(model, reference, tolerance=8 * torch.finfo(dtype).eps)
        assert strategy != "zero3" or dtypes[:forward].count(dtype) >= forward - 1 > 0
        assert strategy != "dp" or set(dtypes) == {torch.float32}

    dtypes = []
    on_ranks(2, check)


def test_a_model_held_in_bf16():
    def check():
        for strategy in ("zero3", "1d"):
            models = pair(lambda: llama().bfloat16(), strategy=strategy)
            for model in models:
                model(**text(0)).loss.backward()
            assert_same_gradients(*models, tolerance=8 * torch.finfo(torch.bfloat16).eps)

    on_ranks(2, check)


@pytest.mark.parametrize(
    "options", [{"pins": {"0.*": [Replicate()], "1.weight": [Shard(0)]}}, {"strategy": "pipeline"}], ids=str
)
@pytest.mark.parametrize("fused", [False, True])
def test_an_inf_on_one_shard_makes_every_rank_skip_the_step(options, fused):
    def check():
        model, reference = pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), (2,), **options)
        scaler, optimizer = torch.amp.GradScaler("cpu", 4.0), adamw(model, fused=fused)
        scaler.scale(model(torch.ones(2, 4)).sum()).backward()
        model[1].weight.grad.to_local().detach().view(-1)[:1] += torch.inf if dist.get_rank() else 0
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2
        assert_same_state(model, reference, tolerance=0)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["1d", "zero3", "pipeline"])
def test_optimizers_that_see_whole_matrices(strategy):
    def build():
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 5, bias=False))

    def check():
        models, x = pair(build, strategy=strategy), torch.arange(240.0).view(40, 6).square().sin()
        before = [p.detach().clone() for p in models[1].parameters()]
        for model in models:
            model(x).square().sum().backward()
            torch.optim.Muon(model.parameters(), lr=0.1).step()
        for ours, theirs, old in zip(*(model.parameters() for model in models), before, strict=True):
            assert_close(whole(ours) - old, theirs - old, tolerance=0.1)  # Muon iterates in bf16

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", [slow("1d"), "zero3", slow("pipeline")])
def test_freezing_inference_mode_submodules_and_copies(strategy):
    def check():
        models = model, reference = pair(gpt2, strategy=strategy)
        with torch.inference_mode():
            outputs = [each(**text(0), output_hidden_states=True).hidden_states for each in models]
        for ours, theirs in zip(*outputs, strict=True):
            assert_close(ours, theirs)
        for frozen in (True, False):
            for each in models:
                each.transformer.h[0].requires_grad_(not frozen)
            train_both(*models, text, steps=1)
        for each in models:
            each.to("cpu").zero_grad()
            each.transformer.h[1].mlp(each.get_input_embeddings()(text(0)["input_ids"])).sum().backward()
        assert_same_gradients(*models)

        averages = [copy.deepcopy(each).requires_grad_(False) for each in models]
        train_both(*models, text, steps=1)
        for each, average in zip(models, averages, strict=True):
            torch._foreach_lerp_([*average.parameters()], [p.detach() for p in each.parameters()], 0.3)
            each.zero_grad()
            (each(**text(1)).logits - average(**text(1)).logits).square().mean().backward()
        assert_same_state(*averages)
        assert_same_gradients(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", [slow("dp"), "1d", slow("zero3")])
@pytest.mark.parametrize("attached", ["before", "after"])
def test_lora(strategy, attached):
    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model,
            peft.LoraConfig(
                r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], init_lora_weights=False
            ),
        )

    def check():
        if attached == "before":
            model, reference = pair(lambda: adapt(llama()), strategy=strategy)
        else:
            model, reference = map(adapt, pair(llama, example_inputs=text(0), strategy=strategy))
        share, sent = train_both(model, reference, partial(text, padded=strategy != "dp"))  # live tokens may travel
        trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        assert share < 0.6 and (strategy != "dp" or sent < trained + 200) and not autopar.get_plan(model).breaks

    on_ranks(2, check)


def mistral():
    config = transformers.MistralConfig(
        **llama().config.to_diff_dict() | {"sliding_window": 40, "model_type": "mistral"}
    )
    return transformers.MistralForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "strategy"),
    [
        (gpt2, "1d"),
        slow(llama, "dp"),
        slow(mistral, "1d"),
        slow(lambda: shrunk("sequence-to-sequence models", "t5")[0], "1d"),
        slow(llama, "zero3"),
    ],
)
def test_greedy_generation_keeps_the_cache_in_parts(build, strategy):
    def check():
        model, reference = (each.eval() for each in pair(lambda: build().double(), strategy=strategy))
        prompt = {"input_ids": text(0, rows=2, length=5)["input_ids"], "max_new_tokens": 20, "min_new_tokens": 20}
        assert torch.equal(model.generate(**prompt), reference.generate(**prompt))
        assert captures(model) <= 7
        sent = []
        for count in (10, 20, 30):
            with Meter() as meter:
                model.generate(**prompt | {"max_new_tokens": count, "min_new_tokens": count})
            sent.append(meter.sent)
        assert captures(model) <= 7 and (strategy == "zero3" or sent[2] - sent[1] == sent[1] - sent[0])
        assert torch.equal(model.generate(**prompt, num_beams=2), reference.generate(**prompt, num_beams=2))

    on_ranks(2, check, timeout=300)


def test_sampling_gives_one_text_however_the_ranks_are_seeded():
    def check():
        model, reference = pair(llama, strategy="1d")
        prompt = {
            "input_ids": text(0)["input_ids"],
            "max_new_tokens": 30,
            "do_sample": True,
            "eos_token_id": [*range(9)],
            "pad_token_id": 0,
        }
        torch.manual_seed(dist.get_rank())
        ours = model.eval().generate(**prompt)
        torch.manual_seed(0)
        assert torch.equal(ours, reference.eval().generate(**prompt))

    on_ranks(2, check)


def test_ranks_may_generate_from_their_own_prompts():
    def check():
        model, reference = pair(llama, strategy="dp", batch="per_rank")
        prompt = {
            "input_ids": text(dist.get_rank(), rows=1 + dist.get_rank())["input_ids"],
            "max_new_tokens": 4 + 3 * dist.get_rank(),
        }
        assert torch.equal(model.eval().generate(**prompt), reference.eval().generate(**prompt))

    on_ranks(2, check)
