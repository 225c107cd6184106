"""What the tests of the trainers share: data of uneven length, and the comparison with the stock run."""

import os

import pytest
import torch
from harness import Meter, assert_close, whole

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")


def examples(count):
    generator = torch.Generator().manual_seed(count)
    rows = [
        torch.randint(1, 101, (int(torch.randint(4, 14, (), generator=generator)),), generator=generator)
        for _ in range(count)
    ]
    return [{"input_ids": row, "labels": row, "unused": 1} for row in rows]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def outcome(model, log):
    """A run's log of names with numbers, its weights, and the FLOPs and the weights that this rank has of a call."""
    with Meter() as meter, torch.no_grad():
        ids = collate(examples(8))["input_ids"].to(next(model.parameters()).device)
        model.eval()(input_ids=ids, labels=ids)
    return {
        "log": log,
        "weights": {name: whole(p).detach().to("cpu", copy=True) for name, p in model.named_parameters()},
        "flops": meter.flops,
        "held": sum(getattr(p, "to_local", p.detach)().numel() for p in model.parameters()),
    }


def untimed(history):
    """All that a transformers Trainer has logged, in order, but for what measures time."""
    entries = (item for entry in history for item in entry.items())
    return [(key, value) for key, value in entries if not key.endswith(("runtime", "per_second", "time"))]


def log_of(trainer):
    return untimed(trainer.state.log_history)


def assert_same_log(ours, stock, tolerance=2e-4):
    assert ours and [key for key, _ in ours] == [key for key, _ in stock], f"{ours}\n{stock}"
    pairs = zip(ours, stock, strict=True)
    differences = [(key, a, b) for (key, a), (_, b) in pairs if a != pytest.approx(b, rel=tolerance, abs=2e-5)]
    assert not differences, differences


def resumed_part(run):
    """What a run has logged since its first checkpoint."""
    return run | {"log": run["log"][[key for key, _ in run["log"]].index("checkpoint") + 1 :]}


def assert_same_run(ours, stock, strategy, tolerance=2e-4):
    """`ours` ran on two ranks or more."""
    assert_same_log(ours["log"], stock["log"], tolerance)
    assert list(ours["weights"]) == list(stock["weights"])
    for name, expected in stock["weights"].items():
        assert_close(ours["weights"][name], expected, name, 1e-2, tolerance)
    if strategy != "auto":  # which may well leave so small a model whole
        assert ours["flops"] < 0.7 * stock["flops"]
    if strategy == "zero3":
        assert ours["held"] < 0.6 * stock["held"]
