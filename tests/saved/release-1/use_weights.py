"""`lazy_init`, `save`, `load`, `export` and `full_state_dict`, on new files and on the saved ones."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import released
import torch
import torch.distributed as dist
import transformers
from released import FILES, SAVED_STEPS, adamw, held, llama, net, rows, same, same_state, same_step, tokens
from torch import nn

import autopar
from autopar import errors


def lazy_construction(folder):
    torch.manual_seed(0)
    reference = nn.Linear(8, 4)
    torch.manual_seed(0)
    with autopar.lazy_init():
        model = nn.Linear(8, 4)
    autopar.autoparallelize(model, strategy="zero3")
    whole = autopar.full_state_dict(model=model)
    assert held(model) == 0.5 and list(whole) == ([] if dist.get_rank() else ["weight", "bias"])
    assert all(type(x) is torch.Tensor and torch.equal(x, getattr(reference, name)) for name, x in whole.items())
    same_step(model, reference, rows())


def round_trips(folder):
    model, reference = released.twins(net(blocks=0), strategy="1d")
    optimizer, path = adamw(model), Path(folder, "checkpoint")
    released.train_parallel(model, optimizer, tokens, range(1))
    released.train_plain(reference, adamw(reference), tokens, range(1))
    autopar.save(path=path, model=model, optimizer=optimizer, extra={"step": 1})
    autopar.save(f"{folder}/weights", model)
    autopar.export(path=f"{folder}/export", model=model)
    if whole := autopar.full_state_dict(model):
        torch.save(whole, f"{folder}/weights.pt")
    dist.barrier()
    for name in ("checkpoint", "weights", "export", "export/model.safetensors", "weights.pt"):
        other = autopar.autoparallelize(net(blocks=0), strategy="zero3")
        assert autopar.load(f"{folder}/{name}", other) == ({"step": 1} if name == "checkpoint" else None)
        same_state(other, reference)

    deeper = autopar.autoparallelize(net(blocks=1), strategy="zero3")
    with pytest.raises(errors.CheckpointError, match=r"blocks\.0\.up\.weight"):
        autopar.load(path, deeper, strict=True)
    autopar.load(path=path, model=deeper, optimizer=None, strict=False)
    same(deeper.head.weight, reference.head.weight)


def resume(name, options):
    """With no options, into a plain model."""
    build, batch, _, _ = released.CHECKPOINTS[name]
    reference, model = build(), autopar.autoparallelize(build(), **options) if options else build()
    optimizer, plain = adamw(model, lr=1.0), adamw(reference)
    released.train_plain(reference, plain, batch, range(SAVED_STEPS))
    released.seed_all(dist.get_rank() if dist.is_initialized() else 0)
    expected_draws = released.draws()

    extra, expected = autopar.load(FILES / f"checkpoint-{name}", model, optimizer), released.extra()
    assert released.draws() == expected_draws
    assert torch.equal(extra.pop("seen"), expected.pop("seen"))
    assert np.array_equal(extra.pop("order"), expected.pop("order")) and extra == expected
    same_state(model, reference)
    assert optimizer.param_groups[0]["lr"] == plain.param_groups[0]["lr"]
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        for key, value in plain.state[theirs].items():
            same(optimizer.state[ours][key], value, key)

    (released.train_parallel if options else released.train_plain)(model, optimizer, batch, [SAVED_STEPS])
    released.train_plain(reference, plain, batch, [SAVED_STEPS])
    same_state(model, reference)


def saved_checkpoints_on_ranks(folder):
    for name, case in released.CHECKPOINTS.items():
        resume(name, case.options)
        resume(name, {"strategy": "1d"})


def saved_checkpoints_alone(folder):
    for name in released.CHECKPOINTS:
        resume(name, None)


def saved_export_on_ranks(folder):
    with autopar.lazy_init():
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(FILES / "export"))
    autopar.load(FILES / "export", model)
    same_state(autopar.autoparallelize(model, strategy="zero3"), llama())
    assert held(model) == 0.5

    autopar.export(Path(folder, "llama"), model)
    for path in (Path(folder, "llama"), FILES / "export"):
        same_state(transformers.AutoModelForCausalLM.from_pretrained(path), llama())


ALONE = [saved_checkpoints_alone]
TWO_RANKS = [lazy_construction, round_trips, saved_checkpoints_on_ranks, saved_export_on_ranks]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        saved_checkpoints_alone(folder)
        released.run_on_ranks(2, TWO_RANKS, folder)
