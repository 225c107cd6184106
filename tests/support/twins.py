"""Runs one script on a parallel model and on its unwrapped twin, and compares all that it leaves behind."""

import contextlib
import math

import torch
import torch.nn.functional as F
from harness import assert_close, assert_same_gradients, assert_same_state, pair
from torch import nn
from torch.utils._pytree import tree_flatten

import autopar

STRATEGIES = ["dp", "zero3", "1d", "pipeline"]
VOCABULARY = 11


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in self.qkv(x).split(8, -1))
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Tagger(nn.Module):
    """Has a fused weight, weights that do not divide by the ranks, and one that `forward` never uses."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, 8), nn.Sequential(Block(), Block())
        self.head, self.temperature = nn.Linear(8, VOCABULARY), nn.Parameter(torch.tensor(1.5))
        self.scale = 1.0

    def encode(self, ids):
        return F.linear(self.embedding.weight[ids].mean(1), self.blocks[0].out.weight) * self.temperature

    def forward(self, ids, labels=None):
        logits = self.head(self.blocks(self.embedding(ids) * self.scale))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(step=0, rows=4, length=3):
    return torch.randint(VOCABULARY, (2, rows, length), generator=torch.Generator().manual_seed(step)).unbind()


def backward(model, step=0):
    loss = model(*tokens(step))
    loss.backward()
    return loss.detach()


def trained(model):
    return [p for p in model.parameters() if p.grad is not None]


def assert_same_values(actual, expected, name="", tolerance=2e-4):
    (ours, our_nest), (theirs, their_nest) = tree_flatten(actual), tree_flatten(expected)
    assert our_nest == their_nest, name
    for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if torch.is_tensor(b):
            assert_close(a, b, f"{name}[{at}]", 1e-3, tolerance)
        elif isinstance(b, float):
            assert math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-6), f"{name}[{at}]: {a} is not {b}"
        else:
            assert a == b, f"{name}[{at}]: {a!r} is not {b!r}"


def assert_split(model, strategy):
    """The plan sends something, and unless it is `dp`, no rank holds the whole model."""
    held = sum(p.to_local().numel() for p in model.parameters())
    assert autopar.get_plan(model).wire_bytes > 0
    assert strategy == "dp" or held < 0.9 * sum(p.numel() for p in model.parameters())


@contextlib.contextmanager
def named(name):
    try:
        yield
    except BaseException as error:
        error.add_note(f"In the case {name}.")
        raise


def run_on_both(script, model, reference):
    results = []
    for each in (model, reference):
        torch.manual_seed(7)
        results.append(script(each))
    assert_same_values(*results, "the result")
    assert_same_gradients(model, reference)
    assert_same_state(model, reference)


def check_scripts(scripts, strategy, build=Tagger, mesh=None):
    """Each script gets a model that has run one backward pass, and must leave one that trains on as its twin does."""
    for script in scripts:
        with named(script.__name__):
            model, reference = pair(build, mesh, strategy=strategy)
            for each in (backward, script, lambda model: backward(model, 1)):
                run_on_both(each, model, reference)
                if each is backward:
                    assert_split(model, strategy)


def collect(scripts):
    def add(script):
        scripts.append(script)
        return script

    return add
