"""What the tests of the trainers share: data of uneven length, and the comparison with the stock run."""

import os
import random

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from harness import Meter, assert_close, slow, whole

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


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(101)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def dataset(folder, count, *columns):
    """On disk, since the ranks share trl's precomputed values through a file beside it."""
    import datasets

    draw = random.Random(count)

    def sentence():
        return "".join(f" w{draw.randrange(3, 101)}" for _ in range(draw.randrange(2, 9)))

    rows = [{column: sentence() for column in columns} for _ in range(count)]
    return datasets.Dataset.from_generator(lambda: iter(rows), cache_dir=str(folder / "data"))


class Examples(torch.utils.data.Dataset):
    """It notes which of its rows are read."""

    def __init__(self, count):
        self.rows, self.read = examples(count), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        self.read.append(number)
        return self.rows[number]


def outcome(model, log):
    """A run's log of names with numbers, its weights, and this rank's FLOPs in a call where the first has most rows."""
    with Meter() as meter, torch.no_grad():
        ids = collate(examples(1 if dist.get_rank() else 16))["input_ids"].to(next(model.parameters()).device)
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


def assert_same_run(ours, stock, strategy, tolerance=2e-4):
    """Both are the first rank's, of two or more."""
    assert_same_log(ours["log"], stock["log"], tolerance)
    assert list(ours["weights"]) == list(stock["weights"])
    for name, expected in stock["weights"].items():
        assert_close(ours["weights"][name], expected, name, 1e-2, tolerance)
    if strategy in ("1d", "pipeline"):  # the others have helped with its call
        assert ours["flops"] < 0.8 * stock["flops"]
    if strategy != "auto":
        assert ours["held"] < 0.8 * stock["held"]


def grid(*others):
    """The strategies and counts of ranks on which each trainer is tried, by `make test-all`."""
    strategies = "auto", "zero3", "1d", "pipeline"
    return [slow(strategy, ranks, *others) for strategy in strategies for ranks in (2, 4)]
