"""The models behind the saved files, and comparisons that need nothing private."""

import copy
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import autopar

FILES = Path(__file__).resolve().parent / "files"
TOLERANCE, DEADLINE = 2e-4, 120


def filled(model):
    """Weights that do not depend on any library's initialisation."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + ("norm.weight" in name))
    return model


def llama(layers=1):
    config = transformers.LlamaConfig(
        vocab_size=62,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return filled(transformers.LlamaForCausalLM(config))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 32), nn.Linear(32, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, blocks=2, classes=62, tied=False, marked=False):
        super().__init__()
        self.table = nn.Embedding(classes, 8)
        self.blocks = nn.ModuleList(Block(8) for _ in range(blocks))
        self.head, self.marked = nn.Linear(8, classes), marked
        if tied:
            self.head.weight = self.table.weight

    def forward(self, input_ids, labels):
        x = self.table(input_ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.marked else block(x)
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class Unruled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(-1)


class Mixed(nn.Module):
    """It has an operator without a rule, and a loss in two steps."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(62, 8), nn.Linear(8, 62)

    def forward(self, input_ids, labels):
        scores = self.head(Unruled.apply(self.table(input_ids))).log_softmax(-1)
        return {"loss": F.nll_loss(scores.flatten(0, 1), labels.flatten())}


def net(**settings):
    return filled(Net(**settings))


def mlp():
    return filled(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))


def rows(step=0, count=6):
    return torch.arange(8.0 * count).view(count, 8).sin() + step


def tokens(step=0, count=4, length=8, classes=62):
    ids = torch.randint(classes, (count, length), generator=torch.Generator().manual_seed(step))
    return {"input_ids": ids, "labels": ids.roll(1, 0)}


def padded(step=0):
    batch = tokens(step)
    mask = (torch.arange(8) < torch.tensor([[8], [5], [3], [7]])).long()
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


class Case(NamedTuple):
    build: Callable
    batch: Callable
    mesh: tuple
    options: dict


# The hardware is a profile of a slow core, on which tiny models are worth splitting.
PLANS = {
    "dp": Case(net, tokens, (2,), {"strategy": "dp"}),
    "auto": Case(net, tokens, (2,), {"microbatches": 1}),
    "llama-1d": Case(llama, padded, (2,), {"strategy": "1d"}),
    "llama-zero3-recomputed": Case(llama, tokens, (2,), {"strategy": "zero3", "recompute": True}),
    "own-checkpoints": Case(lambda: net(marked=True), tokens, (2,), {"strategy": "dp"}),
    "memory-limit": Case(
        lambda: net(blocks=4), lambda step: tokens(step, length=64), (2,), {"strategy": "dp", "memory_limit": 230_000}
    ),
    "tied": Case(lambda: net(tied=True), tokens, (2,), {"strategy": "1d"}),
    "no-rule": Case(lambda: filled(Mixed()), tokens, (2,), {"strategy": "1d"}),
    "pipeline": Case(lambda: net(blocks=4, tied=True), tokens, (2,), {"strategy": "pipeline", "microbatches": 2}),
    "pipeline-ahead": Case(lambda: net(blocks=4), tokens, (2,), {"strategy": "pipeline", "microbatches": 2}),
    "zero2": Case(net, tokens, (2,), {"strategy": "zero2"}),
    "fused-head": Case(
        lambda: net(blocks=0, classes=1001), lambda step: tokens(step, 7, 401, 1001), (2,), {"strategy": "1d"}
    ),
    "llama-2d": Case(llama, tokens, (2, 2), {"strategy": "2d"}),
}
# These come from `get_plan` after `train_step`, whose graph returns only the loss. The others come from `make_plan`.
STEPPED = "pipeline", "zero2"
CHECKPOINTS = {
    "sharded": Case(lambda: net(blocks=1), tokens, (2,), {"strategy": "zero3"}),
    "pipeline": Case(lambda: net(blocks=1, tied=True), tokens, (2,), {"strategy": "pipeline", "microbatches": 2}),
}
SAVED_STEPS = 2


def extra():
    return {"step": SAVED_STEPS, "seen": torch.arange(3), "order": np.array([2, 0, 1]), "note": ("a", None, [0.5])}


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def adamw(model, lr=1e-2):
    # A large eps keeps Adam from blowing up gradients that are zero but for rounding.
    return torch.optim.AdamW(model.parameters(), lr=lr, eps=1e-3)


def train_plain(model, optimizer, batch, steps):
    for step in steps:
        model(**batch(step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def train_parallel(model, optimizer, batch, steps):
    for step in steps:
        autopar.train_step(model, **batch(step))
        optimizer.step()
        optimizer.zero_grad()


def trainer_for(kind, model, folder, ranks, **more):
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=4 // ranks,
        per_device_eval_batch_size=4 // ranks,
        max_steps=3,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    examples = [{"input_ids": row, "labels": row} for row in tokens(0, count=12)["input_ids"]]
    return kind(model, arguments, train_dataset=examples, eval_dataset=examples[:4], **more)


def twins(model, *args, **options):
    reference = copy.deepcopy(model)
    assert autopar.autoparallelize(model, *args, **options) is model
    return model, reference


def same(actual, expected, name="", floor=0.0):
    actual = actual.full_tensor() if isinstance(actual, DTensor) else actual
    assert actual.shape == expected.shape and actual.dtype == expected.dtype, name
    error, scale = (actual.detach() - expected.detach()).abs().max(), max(expected.detach().abs().max(), floor)
    assert error <= TOLERANCE * scale, f"{name}: off by {error:.3g} at a scale of {scale:.3g}"


def same_gradients(model, reference):
    floor = 1e-3 * max(p.grad.abs().max() for p in reference.parameters())
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        same(actual.grad, expected.grad, f"the gradient of {name}", floor)


def same_state(model, reference):
    actual, expected = model.state_dict(), reference.state_dict()
    assert list(actual) == list(expected)
    for name in expected:
        same(actual[name], expected[name], name, 1e-3)


def same_step(model, reference, x):
    """For a model that maps one tensor to another."""
    outputs = model(x), reference(x)
    same(*outputs, "the output")
    for output in outputs:
        output.square().mean().backward()
    same_gradients(model, reference)


def held(model):
    """This rank's share of the parameters."""
    return sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())


def run_on_ranks(count, checks, *args):
    """One launch for all of them."""

    def run():
        for check in checks:
            check(*args)
        return len(checks)

    assert autopar.launch(run, count, timeout=DEADLINE) == [len(checks)] * count
