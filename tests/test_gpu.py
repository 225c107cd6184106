"""For `make test-gpu`. Ranks use NCCL if each has a card, gloo if they share one, and else the CPU."""

import copy

import pytest
import torch
from harness import Meter, adamw, assert_close, on_nccl, on_ranks
from models import MODELS

import autopar

pytestmark = pytest.mark.sweep
GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
CASES = [
    ("llama", 1, {}),
    ("llama", 1, {"offload": True}),
    ("llama", 2, {"strategy": "dp"}),
    ("gpt2", 2, {"strategy": "1d"}),
    ("vit", 2, {"strategy": "zero3", "offload": True}),
    ("llama", 2, {"strategy": "sp", "recompute": True}),
    ("llama", 2, {"strategy": "cp"}),
]
NCCL_CASES = [*CASES[2:], ("gpt2", 2, {"strategy": "pipeline"}), ("llama", 4, {"strategy": "2d"})]


def train(name, options, folder):
    torch.backends.cudnn.allow_tf32 = False
    build, make_batch = MODELS[name]
    torch.manual_seed(0)
    reference = build()
    model = autopar.autoparallelize(copy.deepcopy(reference), hardware="h100" if GPUS else "cpu", **options)
    optimizers, meters = [adamw(model), adamw(reference.to(DEVICE))], (Meter(), Meter())
    for step in range(3):
        batch = make_batch(step)
        with meters[0] if step else torch.enable_grad():
            loss = autopar.train_step(model, **batch)
        with meters[1] if step else torch.enable_grad():
            (expected := reference(**{key: x.to(DEVICE) for key, x in batch.items()}).loss).backward()
        assert_close(loss, expected, f"the loss of step {step}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    home = "cpu" if options.get("offload") else DEVICE
    assert all(p.to_local().device.type == home for p in model.parameters())
    autopar.save(folder / "saved", model, optimizers[0])
    autopar.load(folder / "saved", model, optimizers[0])
    for key, value in autopar.full_state_dict(model).items():
        assert_close(value.cpu(), reference.state_dict()[key].cpu(), key, 1e-3)
    return meters[0].flops / meters[1].flops


@pytest.mark.parametrize(("name", "ranks", "options"), CASES, ids=str)
def test_training_matches_one_device(name, ranks, options, tmp_path):
    shares = on_ranks(ranks, train, name, options, tmp_path)
    assert 0 < max(shares) * ranks <= (1.7 if options.get("recompute") else 1.3)


@pytest.mark.parametrize(("name", "ranks", "options"), NCCL_CASES, ids=str)
def test_training_on_nccl_matches_one_device(name, ranks, options, tmp_path):
    shares = on_ranks(ranks, on_nccl, train, name, options, tmp_path)
    assert 0 < max(shares) * ranks <= (1.7 if options.get("recompute") else 1.3)


def test_mixed_precision_matches_one_device():
    def check():
        torch.manual_seed(0)
        reference = MODELS["llama"][0]()
        model = autopar.autoparallelize(copy.deepcopy(reference), strategy="zero3")
        batch = {key: x.to(DEVICE) for key, x in MODELS["llama"][1](0).items()}
        with torch.autocast(DEVICE, torch.bfloat16):
            losses = [each(**batch).loss for each in (model, reference.to(DEVICE))]
        losses[0].backward()
        assert_close(*losses, tolerance=2e-2)
        assert all(p.grad.dtype == torch.float32 and p.grad.to_local().isfinite().all() for p in model.parameters())

    on_ranks(2, check)
