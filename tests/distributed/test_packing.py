"""Only the tokens that count are computed, and the numbers stay one device's."""

import dataclasses
import functools

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as T
from harness import Memory, Meter, adamw, assert_close, assert_same_gradients, on_ranks, pair, slow
from models import QUIET, SMALL, bert, chat, gpt2, llama
from packing import changed, outcome, step_both
from torch import nn

import autopar
from autopar import _torch
from autopar.cost.presets import PRESETS
from autopar.engine.engine import engine_of
from autopar.runtime.comm.startup import asks_for_native
from autopar.runtime.packing import survey


def untidy(side):
    """Batches at the edges of what packing meets."""
    batch = chat(9, side=side)
    everywhere = slice(None)
    yield changed(batch, labels=(slice(1, None), -100))  # a rank has no live token
    yield changed(batch, labels=(everywhere, -100))
    yield changed(batch, labels=(everywhere, 7))  # on padding too
    yield changed(batch, attention_mask=((everywhere, 11), 0))
    yield changed(batch, attention_mask=(2, 0))
    yield changed(batch, attention_mask=(everywhere, 1), labels=(everywhere, 7))


def t5():
    config = T.T5Config(vocab_size=101, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0)
    config.decoder_start_token_id = 0
    return T.T5ForConditionalGeneration(config)


def with_targets(batch):
    return batch | {"labels": batch["labels"].flip(0)[:, 4:18].contiguous()}


def checkpointed(**config):
    model = llama(**config)
    model.gradient_checkpointing_enable()
    return model


def windowed():
    return T.MistralForCausalLM(T.MistralConfig(**SMALL, num_key_value_heads=2, vocab_size=101, sliding_window=3))


def bloom():
    autopar.register_rule(T.models.bloom.modeling_bloom.GeLUFunction, "... -> ...")
    return T.BloomForCausalLM(T.BloomConfig(vocab_size=101, hidden_size=32, n_layer=2, n_head=4))


BUILDS = {
    "llama": llama,
    "gpt2": gpt2,
    "bert": bert,
    "t5": t5,
    "spelt out": functools.partial(llama, attn_implementation="eager"),
    "alibi": bloom,
    "windowed": windowed,
    "checkpointed": checkpointed,
}


@pytest.mark.parametrize(
    ("name", "mesh", "strategy", "side"),
    [
        ("llama", (2,), "dp", "right"),
        slow("llama", (2, 2), ("zero3", "1d"), "left"),
        ("gpt2", (3,), "zero3", "left"),
        ("bert", (2,), "auto", "right"),
        slow("t5", (2,), "dp", "right"),
        slow("spelt out", (2,), "dp", "left"),
        slow("alibi", (2,), "1d", "left"),
        ("windowed", (2,), "sp", "right"),
        slow("checkpointed", (2,), "zero3", "right"),
        slow("t5", (2, 2), ("dp", "1d"), "left"),
        slow("llama", (2, 2), "2d", "right"),
        slow("bert", (2, 2), "dp", "left"),
        slow("alibi", (3,), "dp", "right"),
    ],
)
def test_a_step_computes_only_the_live_tokens(name, mesh, strategy, side):
    def check():
        model, reference = pair(BUILDS[name], mesh, strategy=strategy)
        prepare = with_targets if name == "t5" else dict
        share = step_both(model, reference, prepare(chat(0, side=side)))
        captures = engine_of(model).num_captures
        for batch in (chat(1, side=side), *untidy(side)):
            step_both(model, reference, prepare(batch))
        assert "attended" in outcome(model).detail
        assert engine_of(model).num_captures <= captures + 1  # for a mask of ones
        for step, (rows, length) in enumerate([(5, 19), (7, 30), (2, 21)]):
            step_both(model, reference, prepare(chat(step, rows, length, side=side)))
        return share

    count = torch.Size(mesh).numel()
    shares = on_ranks(count, check)
    assert sum(shares) < (1.7 if strategy == "auto" else 0.85), shares


def test_a_dense_graph_gives_way_once_labels_turn_sparse():
    def check():
        model, reference = pair(llama, (2,), strategy="dp")
        batches = [{name: x for name, x in chat(step).items() if name != "attention_mask"} for step in range(4)]
        assert step_both(model, reference, changed(batches[0], labels=(slice(None), 5))) > 0.49
        assert not outcome(model).applied
        shares = [step_both(model, reference, batch) for batch in batches[1:]]
        assert max(shares[asks_for_native() :]) < 0.42  # on NCCL, a batch is looked at a call later
        assert engine_of(model).num_captures == 2

    on_ranks(2, check)


@pytest.mark.parametrize(
    ("strategy", "backend"), [("dp", "aot_eager"), slow("sp", "aot_eager"), slow("dp", "inductor")]
)
def test_changing_counts_compile_nothing_new(strategy, backend):
    def check():
        compiled = []

        def compile_whole(run, options):
            compiled.append(run)
            return torch.compile(run, fullgraph=True, dynamic=False, backend=backend)

        _torch.compile_whole = compile_whole
        model, reference = pair(functools.partial(llama, num_hidden_layers=1), (2,), strategy=strategy, compile=True)
        counts = []
        for step in range(4):
            loss, expected = autopar.train_step(model, **chat(step)), reference(**chat(step)).loss
            expected.backward()
            assert_close(loss, expected)
            counts.append((len(compiled), torch._dynamo.utils.counters["stats"]["unique_graphs"]))
        assert_same_gradients(model, reference)
        assert len(set(counts)) == 1 and compiled and outcome(model).applied, counts

    on_ranks(2, check, timeout=400)


def test_a_long_mask_is_read_in_parts():
    def check():
        survey._CHUNK_ENTRIES["cpu"] = 100
        model, reference = pair(windowed, (2,), strategy="dp")
        assert all(step_both(model, reference, chat(0, side=side)) < 0.42 for side in ("left", "right"))

    on_ranks(2, check)


def test_a_frozen_weight_is_neither_sent_nor_copied():
    def build():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(llama(vocab_size=4000), config)

    def check():
        model, reference = pair(build, (2,), strategy="dp")
        batch, head = chat(0, 2, 8) | {"use_cache": False}, model.get_output_embeddings().weight
        step_both(model, reference, batch, plain=True)
        with Meter() as meter:
            (output := model(**batch)).loss.backward()
        assert meter.sent < 2 * sum(p.nbytes for p in reference.parameters() if p.requires_grad)
        assert torch._C._is_cow_tensor(_torch.local_tensor(head))
        with torch.no_grad():
            head.mul_(2)
        assert_close(output.logits, reference(**batch).logits, "logits that are read after the head has changed")

    on_ranks(2, check)


def test_ranks_get_equally_many_tokens_from_unequal_rows():
    def check():
        model, reference = pair(llama, (2,), strategy="dp")
        batch = changed(chat(0, 4, 32), attention_mask=(slice(None), 1), labels=(slice(None), 5))
        return step_both(
            model,
            reference,
            changed(batch, attention_mask=(short := (slice(2, 4), slice(8, None)), 0), labels=(short, -100)),
        )

    first, second = on_ranks(2, check)
    assert first == pytest.approx(second, rel=0.02) and first < 0.33  # 40 of 128 tokens


@pytest.mark.parametrize("rows", [1, 2])
def test_documents_in_one_row_attend_to_themselves(rows):
    def check():
        model, reference = pair(llama, (2,), strategy="dp")
        for step, lengths in enumerate([(7, 9, 3, 13), (16, 2, 14), (30, 2)]):
            positions = torch.cat([*map(torch.arange, lengths)]).expand(rows, -1)
            ids = chat(step, rows, 32)["input_ids"]
            batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < 2, -100)}
            share = step_both(model, reference, batch | {"use_cache": False})
            assert step or share < 0.46
        assert "attended" in outcome(model).detail

    on_ranks(2, check)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {"strategy": "dp"}),
        (bert, {"strategy": "1d"}),
        (llama, {"batch": "local"}),
        slow(gpt2, {"strategy": "zero3"}),
        slow(checkpointed, {"strategy": "dp"}),
        slow(llama, {"strategy": "zero1", "offload": True}),
    ],
)
def test_a_plain_call_drops_its_padding_and_still_gives_its_logits(build, options):
    def check():
        model, reference = pair(build, (2,), **options)
        share = step_both(model, reference, chat(0), plain=True)
        assert "attended" in outcome(model).detail
        outputs = [[each(**chat(step)) for step in (1, 2, 3)] for each in (model, reference)]
        found = []
        for each, (first, second, _) in zip((model, reference), outputs, strict=True):
            each.zero_grad()
            (first.loss + first.logits.square().mean()).backward()
            last = [*each.parameters()][-2]
            (grad,) = torch.autograd.grad(second.logits.sin().mean(), last, create_graph=build is bert)
            found.append(grad.detach())
        assert_same_gradients(model, reference)
        assert_close(*found)
        adamw(model).step(), adamw(reference).step()
        assert_close(outputs[0][2].logits, outputs[1][2].logits, "logits that are read after the weights have changed")
        step_both(model, reference, chat(0), plain=True)  # once they have been read, the padding stays
        assert "needed" in outcome(model).detail and "attended" not in outcome(model).detail
        return share

    shares = on_ranks(2, check)
    assert (max(shares) if "batch" in options else sum(shares)) < 0.65, shares


def test_outputs_that_are_dropped_unread_cost_no_copy_of_the_weights():
    def check():
        model, _ = pair(llama, (2,), strategy="dp")
        optimizer, places = adamw(model), []
        for step in range(3):
            model(**chat(step % 2)).loss.backward()
            optimizer.step()
            places.append([_torch.local_tensor(p).data_ptr() for p in model.parameters()])
        assert places[0] == places[1] == places[2] and "attended" in outcome(model).detail

    on_ranks(2, check)


@pytest.mark.parametrize(("build", "strategy", "side"), [(llama, "dp", "left"), (bert, "1d", "right")])
def test_unpadded_outputs_are_zero_where_the_mask_hides(build, strategy, side):
    def check():
        model, reference = pair(build, (2,), strategy=strategy, outputs="unpadded")
        assert step_both(model, reference, chat(0, side=side), plain=True) < 0.42
        batch = changed(chat(1, side=side), labels=((0, slice(None)), 5)) | {"output_hidden_states": True}
        shown = batch["attention_mask"][..., None]
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                ours, theirs = model(**batch), reference(**batch)
            assert_close(ours.loss, theirs.loss)
            for actual, expected in zip(
                (ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True
            ):
                assert_close(actual, expected * shown)

    on_ranks(2, check)


class Mixer(nn.Module):
    """Attention under a padding mask, then `mix`, then a loss on the labelled tokens."""

    def __init__(self, mix):
        super().__init__()
        self.table, self.qkv, self.mlp, self.head = (
            nn.Embedding(101, 16),
            nn.Linear(16, 48),
            nn.Linear(16, 16),
            nn.Linear(16, 101),
        )
        self.norm, self.conv, self.mix = nn.BatchNorm1d(16), nn.Conv1d(16, 16, 3, padding=1), mix

    def forward(self, input_ids, attention_mask, labels):
        q, k, v = self.qkv(x := self.table(input_ids)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, attention_mask.bool()[:, None, None])
        x, more = self.mix(self, self.mlp(x + seen.transpose(1, 2).flatten(2)), attention_mask)
        loss = F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) + more
        return T.modeling_outputs.CausalLMOutput(loss)


MIXES = {
    "batch norm": (lambda m, x, mask: (m.norm(x.mT).mT, 0), False),
    "convolution": (lambda m, x, mask: (m.conv(x.mT).mT, 0), False),
    "balance loss": (lambda m, x, mask: (x, x.softmax(-1).mean((0, 1)).square().sum()), False),
    "neighbours": (lambda m, x, mask: (x, (x[:, 1:] - x[:, :-1]).square().mean()), False),
    "masked mean": (lambda m, x, mask: (x, (x * mask[..., None]).sum(1).square().mean()), True),
    "filled": (lambda m, x, mask: (x, x.masked_fill(mask[..., None] == 0, -9).amax(1).mean()), True),
    "expanded weight": (lambda m, x, mask: (x + m.mlp.bias.expand(x.shape), 0), True),
    "first": (lambda m, x, mask: (x, x[:, 0].square().mean() + x[:, -1].mean()), True),
    "last": (lambda m, x, mask: (x, x[torch.arange(len(x)), mask.sum(1) - 1].square().mean()), True),
}


def test_padding_stays_live_where_it_reaches_the_loss_or_a_buffer():
    def check():
        for name, (mix, drops) in MIXES.items():
            model, reference = pair(functools.partial(Mixer, mix), (2,), strategy="dp")
            for step in range(2):
                step_both(model, reference, chat(step))
            assert_close(model.norm.running_var, reference.norm.running_var, name)
            assert ("attended" in outcome(model).detail) == drops, (name, outcome(model))

    on_ranks(2, check)


def test_the_memory_limit_holds_for_a_batch_with_no_padding():
    def check():
        build, full = (
            functools.partial(llama, num_hidden_layers=4),
            changed(chat(0, 8, 96), attention_mask=(slice(None), 1), labels=(slice(None), 5)),
        )
        sparse = changed(full, attention_mask=(tail := (slice(None), slice(9, None)), 0), labels=(tail, -100))
        full["attention_mask"][0, -1] = 0
        peaks = []
        for share in (None, 0.7):
            model, reference = pair(build, (2,), strategy="dp", memory_limit=share and int(share * peaks[0]))
            step_both(model, reference, sparse)
            with Memory() as memory:
                autopar.train_step(model, **full)
            peaks.append(torch.tensor(memory.peak))
            dist.all_reduce(peaks[-1], dist.ReduceOp.MAX)
        assert peaks[1] <= 0.7 * peaks[0] and outcome(model).applied and autopar.get_plan(model).recomputed

    on_ranks(2, check)


def test_the_plan_says_where_packing_does_not_apply():
    def check():
        model, reference = pair(llama, (2,), strategy="pipeline")
        step_both(model, reference, chat(0), plain=True)
        assert not outcome(model).applied and "pipeline" in outcome(model).detail
        model, reference = pair(llama, (2,), strategy="dp")
        assert (
            step_both(
                model, reference, changed(chat(0, 1), attention_mask=((0, slice(-2)), 1), labels=((0, slice(-2)), 5))
            )
            < 0.7
        )
        model, _ = pair(llama, (2,), strategy="pipeline", outputs="unpadded")
        with pytest.raises(autopar.AutoparError, match="cannot apply to a pipeline"):
            model(**chat(0))

    on_ranks(2, check)


def test_a_saved_plan_of_a_packed_graph_skips_the_search(tmp_path, monkeypatch):
    slow_core = dataclasses.replace(PRESETS["cpu"], flops=1e8)  # so that a tiny model's time is in its products
    options = {"strategy": "dp", "outputs": "unpadded", "hardware": slow_core}
    plan = autopar.make_plan(llama(), (2,), chat(0), **options)
    full = changed(chat(0), attention_mask=((slice(None), slice(-1)), 1), labels=(slice(None), 5))
    assert plan.step_seconds < autopar.make_plan(llama(), (2,), full, **options).step_seconds
    plan.save(tmp_path / "plan.json")
    monkeypatch.setattr("autopar.planner.candidates.search", None)
    again = autopar.make_plan(llama(), (2,), chat(1), plan=tmp_path / "plan.json", **options)
    assert again.decisions() == plan.decisions() and again.decisions()["packed"]


def classified(build, **config):
    def make_batch(step):
        return chat(step, 5 + step, 20 + step) | {"labels": torch.arange(5 + step) % 2}

    return lambda: build(build.config_class(**SMALL | config, vocab_size=101, pad_token_id=0)), make_batch


def embedded(step):
    batch = chat(step, 5 + step, 20 + step)
    return {"inputs_embeds": batch.pop("input_ids")[..., None].mul(torch.arange(32)).sin(), **batch}


def with_whole_mask(step):
    batch = chat(step, 5 + step, 20 + step, side="left")
    shown = batch["attention_mask"].bool()[:, None, None] & torch.ones(20 + step, 20 + step).tril().bool()
    return batch | {"attention_mask": torch.zeros(shown.shape).masked_fill(~shown, -1e4)}


CALLS = {
    "a decoder's last token": classified(T.LlamaForSequenceClassification),
    "an encoder's first token": classified(T.BertForSequenceClassification, **QUIET),
    "embeddings as inputs": (llama, embedded),
    "a mask of four dimensions": (llama, with_whole_mask),
    "one row": (gpt2, lambda step: chat(step, 1, 20 + step, side="left")),
    "a loss on shifted logits": (
        lambda: Mixer(lambda m, x, mask: (x, 0)),
        lambda step: chat(step, 5 + step, 20 + step),
    ),
}


@pytest.mark.parametrize("name", [name if "token" in name or "four" in name else slow(name) for name in CALLS])
def test_other_calls_drop_their_padding(name):
    def check():
        build, make_batch = CALLS[name]
        model, reference = pair(build, (2,), strategy="1d" if name == "one row" else "dp")
        for step in range(3):
            step_both(model, reference, make_batch(step), plain="token" in name and "encoder" in name)
            assert "attended" in outcome(model).detail

    on_ranks(2, check)


def test_ranks_that_bring_their_own_rows_get_their_own_unpadded_outputs():
    def check():
        model, reference = pair(llama, (2,), strategy="dp", batch="per_rank", outputs="unpadded")
        batch, rows = chat(0), slice(2) if dist.get_rank() else slice(2, None)
        joined = {name: torch.cat([x[2:], x[:2]]) for name, x in batch.items()}
        output = model(**{name: x[rows] for name, x in batch.items()})
        for loss in (output.loss, reference(**joined).loss):
            loss.backward()
        assert_same_gradients(model, reference)
        assert_close(output.logits, (reference(**batch).logits * batch["attention_mask"][..., None])[rows])

    on_ranks(2, check)


def test_a_rank_alone_may_read_the_logits_of_its_own_rows():
    def check():
        model, reference = pair(llama, (2,), strategy="dp", batch="per_rank")
        own = {name: x.chunk(2)[dist.get_rank()] for name, x in chat(0).items()}
        output = model(**own)
        if dist.get_rank():
            assert_close(output.logits, reference(**own).logits)
        output.loss.backward()
        assert outcome(model).applied

    on_ranks(2, check)


def test_recomputation_draws_the_same_dropout_on_packed_tokens():
    def check():
        models = [pair(lambda: gpt2(dropout=0.3), (2,), strategy="dp", recompute=again)[0] for again in (False, True)]
        for model in models:
            torch.manual_seed(1)
            autopar.train_step(model, **chat(0))
            assert "attended" in outcome(model).detail
        for first, second in zip(*(model.parameters() for model in models), strict=True):
            assert_close(first.grad, second.grad.full_tensor(), floor=1e-3)
        assert autopar.train_step(model, **chat(0)) != autopar.train_step(model, **chat(0))

    on_ranks(2, check)
