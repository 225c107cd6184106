"""For `make test-gpu`, and for the stand-in. Ranks that share a card run on gloo, and again on NCCL."""

import copy
from functools import partial

import pytest
import torch
from harness import DEVICE, Meter, adamw, assert_close, assert_same_gradients, on_nccl, on_ranks, pair, slow, train_both
from mixtures import olmoe
from models import MODELS, Lambda, chat, llama, text
from torch import nn

import autopar
from autopar.tools.doctor.visit import examine

pytestmark = pytest.mark.cuda
sweep = pytest.mark.sweep
HARDWARE = "h100"
MORE_MODELS = {"olmoe": (olmoe, text), "one key head": (partial(llama, num_key_value_heads=1), text)}
ON_GLOO = [
    ("llama", 1, {}),
    ("llama", 1, {"offload": True}),
    ("llama", 2, {"strategy": "dp"}),
    ("gpt2", 2, {"strategy": "1d"}),
    ("vit", 2, {"strategy": "zero3", "offload": True}),
    ("llama", 2, {"strategy": "sp", "recompute": True}),
    ("llama", 2, {"strategy": "cp"}),
]
ON_NCCL = [
    *ON_GLOO[2:],
    ("bert", 3, {"strategy": "zero2"}),
    ("gpt2", 2, {"strategy": "pipeline"}),
    ("olmoe", 2, {"strategy": "ep"}),
    ("one key head", 2, {"strategy": "cp"}),
    ("llama", 2, {"strategy": "zero1", "accumulation": 2}),
    ("llama", 4, {"strategy": "2d"}),
    ("llama", 2, {"strategy": "1d", "compile": True}),
]


def moved(batch):
    return {key: x.to(DEVICE) for key, x in batch.items()}


def train(name, options, folder):
    torch.backends.cudnn.allow_tf32 = False
    build, make_batch = (MODELS | MORE_MODELS)[name]
    torch.manual_seed(0)
    reference = build()
    model = autopar.autoparallelize(copy.deepcopy(reference), hardware=HARDWARE, **options)
    optimizers, meters = [adamw(model), adamw(reference.to(DEVICE))], (Meter(), Meter())
    for step in range(3):
        batch = make_batch(step)
        with meters[0] if step == 2 else torch.enable_grad():
            loss = autopar.train_step(model, **batch)
        with meters[1] if step == 2 else torch.enable_grad():
            (expected := reference(**moved(batch)).loss).backward()
        assert_close(loss, expected, f"the loss of step {step}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    home = "cpu" if options.get("offload") else DEVICE
    assert all(p.to_local().device.type == home for p in model.parameters())
    autopar.save(folder / "saved", model, optimizers[0])
    autopar.load(folder / "saved", model, optimizers[0])
    for key, value in autopar.full_state_dict(model).items():
        assert_close(value, reference.state_dict()[key], key, 1e-3)
    return meters[0].flops / meters[1].flops


@pytest.mark.parametrize(
    ("nccl", "name", "ranks", "options"),
    [(True, *ON_NCCL[2]), *(slow(False, *x) for x in ON_GLOO), *(slow(True, *x) for x in ON_NCCL if x != ON_NCCL[2])],
    ids=str,
)
def test_training_matches_one_device(nccl, name, ranks, options, tmp_path):
    shares = on_ranks(ranks, *[on_nccl] * nccl, train, name, options, tmp_path, timeout=240)
    assert 0 < max(shares) * ranks <= (1.7 if options.get("recompute") or ranks == 3 else 1.3)


@sweep
def test_narrow_attention_kernels_match_one_device():
    def check():
        build = partial(llama, hidden_size=128, num_key_value_heads=1)
        for strategy in ("zero3", "1d", "cp"):
            model, reference = pair(build, strategy=strategy, hardware=HARDWARE)
            for padded in (False, True):
                batch = moved(text(0, length=48, padded=padded))
                with torch.autocast(DEVICE, torch.bfloat16):
                    losses = [each(**batch).loss for each in (model, reference.to(DEVICE))]
                sum(losses).backward()
                assert_close(*losses, tolerance=2e-3)
                assert_same_gradients(model, reference, tolerance=5e-2)
            assert autopar.get_plan(model).usage.peak_bytes < autopar.make_plan(reference, 1, batch).peak_bytes

    on_ranks(2, on_nccl, check)


@sweep
def test_flex_attention_matches_plain_attention():
    def check():
        model, reference = pair(partial(llama, hidden_size=128), strategy="dp", hardware=HARDWARE)
        model.set_attn_implementation("flex_attention")
        losses = [each(**moved(text(0, length=200))).loss for each in (model, reference.to(DEVICE))]
        sum(losses).backward()
        assert_close(*losses)
        assert_same_gradients(model, reference, tolerance=2e-3)
        assert not autopar.get_plan(model).breaks

    on_ranks(2, on_nccl, check, timeout=400)


@sweep
def test_packed_tokens_match_one_device_in_16_bits():
    """On a GPU, the variable-length kernel runs."""

    def check():
        for build, strategy in ((partial(llama, hidden_size=128), "dp"), (MODELS["bert"][0], "1d")):
            model, reference = pair(build, strategy=strategy, hardware=HARDWARE)
            for step, side in enumerate(("left", "right")):
                batch = moved(chat(step, side=side))
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss, expected = autopar.train_step(model, **batch), reference.to(DEVICE)(**batch).loss
                expected.backward()
                assert_close(loss, expected, tolerance=2e-3)
                assert_same_gradients(model, reference, tolerance=5e-2)
            assert "packed_attention" in str(autopar.get_plan(model).sharded_graphs[0])

    on_ranks(2, on_nccl, check)


def test_a_recurrent_layer_and_a_fused_optimizer_from_before_wrapping_move_to_the_card():
    def forward(self, x):
        steps, (last, _) = self.rnn(x)
        return self.head(steps + last[-1].unsqueeze(1))

    def check():
        torch.backends.cudnn.allow_tf32 = False
        torch.manual_seed(0)
        reference = Lambda(forward, rnn=nn.LSTM(6, 8, 2, batch_first=True), head=nn.Linear(8, 4)).double()
        model, batch = copy.deepcopy(reference), (torch.randn(4, 5, 6).double(),)
        optimizers = {each: adamw(each, fused=True) for each in (model, reference)}
        train_both(model, reference, lambda step: batch, steps=1, optimizer=optimizers.get)
        autopar.autoparallelize(model, strategy="dp", hardware=HARDWARE)
        return train_both(model, reference, lambda step: batch, optimizer=optimizers.get)[0]

    assert 0 < max(on_ranks(2, on_nccl, check)) < 0.6


def test_a_model_on_the_host_is_planned_for_the_card():
    def check():
        build, make_batch = MODELS["bert"]
        assert autopar.make_plan(build(), 2, make_batch(0), strategy="dp", device=DEVICE).wire_bytes > 0

    on_ranks(1, check)


def test_python_may_branch_on_an_input_that_is_still_on_the_host():
    def forward(self, x):
        return self.head(x if torch.equal(x, x.tril() * torch.ones(4, device=x.device)) else -x)

    def check():
        model, reference = pair(lambda: Lambda(forward, head=nn.Linear(4, 4)), strategy="dp", hardware=HARDWARE)
        share, _ = train_both(model, reference, lambda step: (torch.ones(4, 4).tril(step % 2),))
        assert share == 0.5 and not autopar.get_plan(model).breaks

    on_ranks(2, on_nccl, check)


@pytest.mark.parametrize("options", [slow({"strategy": name}) for name in ("zero3", "1d", "pipeline")], ids=str)
def test_a_steady_step_has_no_sync(options):
    def check():
        model = pair(partial(llama, attention_dropout=0.1), hardware=HARDWARE, **options)[0]
        optimizer, batches = adamw(model, fused=True), [moved(text(step, padded=False)) for step in range(10)]
        for step, batch in enumerate(batches):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            loss = autopar.train_step(model, **batch)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.set_sync_debug_mode("default")
        return loss.item()

    assert len({*on_ranks(2, on_nccl, check)}) == 1


@sweep
def test_the_doctor_finds_ranks_that_share_a_card_healthy(tmp_path):
    assert all(on_ranks(2, on_nccl, examine, tmp_path / "report.json", tmp_path, 60, timeout=240))
