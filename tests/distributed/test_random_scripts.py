"""Seeded sequences of what scripts do with a model. After each action, the model must equal its unwrapped twin."""

import contextlib
import copy
import io
import math
import random

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks, pair, slow
from matrix_optimizers import CompiledMuon, Muon, Shampoo
from torch import nn
from twins import VOCABULARY, Tagger, assert_split, backward, collect, named, run_on_both, tokens, trained

import autopar
from autopar import AutoparError

SETUPS = [
    (2, {"strategy": "dp"}),
    (2, {"strategy": "zero3", "recompute": True}),
    (2, {"strategy": "1d"}),
    (2, {"strategy": "pipeline"}),
    (2, {"strategy": "zero1"}),
    (2, {"strategy": "zero2", "offload": True}),
    (3, {"strategy": "zero3"}),
    ((2, 2), {"strategy": ("dp", "1d")}),
    (2, {"strategy": "zero3", "batch": "local"}),
    (2, {"strategy": "dp", "batch": "local", "recompute": True}),
]
LENGTH, QUICK, PER_SWEEP, SWEEPS = 10, 4, 50, 40
ACTIONS = []
action = collect(ACTIONS)


class Script:
    """One of the twins, with all that its script holds."""

    def __init__(self, model, folder):
        self.model, self.folder, self.is_parallel = model, folder, folder is not None
        self.start = copy.deepcopy(model.state_dict())

    def reset(self, draw):
        self.model.load_state_dict(self.start)
        self.model.requires_grad_().zero_grad()
        self.losses, self.saved = [], None
        # A large eps keeps Adam from blowing up gradients that are zero but for rounding.
        kinds = [(torch.optim.AdamW, {"eps": 1e-2}), (torch.optim.SGD, {"momentum": 0.9})]
        kinds += [(kind, options | {"fused": True}) for kind, options in kinds]
        kind, options = draw.choice([*kinds, (Muon, {}), (CompiledMuon, {}), (Shampoo, {})])
        self.optimizer = kind(self.model.parameters(), 0.02, **options)

    def batch(self, draw):
        return tokens(draw.randrange(100), *draw.choice([(4, 3), (4, 3), (6, 5)]))

    def weight(self, draw):
        return draw.choice([p for p in self.model.parameters() if p.ndim])

    def will_write(self):
        """On one device, too, a backward pass needs the weights that its forward pass had."""
        self.losses.clear()


@action
def call(script, draw):
    script.losses.append(script.model(*script.batch(draw)))
    return script.losses[-1]


@action
def go_back(script, draw):
    if not script.losses:
        call(script, draw)
    penalty = draw.choice([0, 0.01]) and 0.01 * script.weight(draw).square().sum()
    (script.losses.pop(draw.randrange(len(script.losses))) + penalty).backward()


@action
def accumulate(script, draw):
    with autopar.no_sync(script.model) if script.is_parallel else contextlib.nullcontext():
        return backward(script.model, draw.randrange(100))


@action
def train_step(script, draw):
    step = draw.randrange(100)
    return autopar.train_step(script.model, *tokens(step)) if script.is_parallel else backward(script.model, step)


@action
def evaluate(script, draw):
    with draw.choice([torch.no_grad, torch.inference_mode])():
        return script.model(tokens(draw.randrange(100))[0])


@action
def step(script, draw):
    script.will_write()
    if draw.random() < 0.5 and trained(script.model):
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.3)
    script.optimizer.step()
    if draw.random() < 0.7:
        script.optimizer.zero_grad(draw.random() < 0.5)


@torch.compile(backend="aot_eager")
def shrink(x):
    x.copy_(x.tanh() / (1 + x.square().mean()))


@action
def edit(script, draw):
    script.will_write()
    weight = script.weight(draw)
    x = weight.grad if weight.grad is not None and draw.random() < 0.4 else weight
    with torch.no_grad():
        draw.choice(
            [
                lambda: setattr(x, "data", x.data * 0.9),
                lambda: setattr(x, "data", torch.randn(x.shape) / 4),
                lambda: x[draw.randrange(len(x))].zero_(),
                lambda: x.data[-2:].copy_(x.data[:-2].mean(0)),
                lambda: x.normal_(0, 0.3),
                lambda: x.clamp_(-0.2, 0.2),
                lambda: x.mul_(torch.rand(x.shape) > 0.2),
                lambda: x.div_(x.norm() + 1),
                lambda: shrink(x),
            ]
        )()


@action
def read(script, draw):
    weight = script.weight(draw)
    x = weight.detach() if weight.grad is None else weight.grad
    return draw.choice([lambda: x.norm().item(), lambda: x.abs().max().item(), lambda: x[-1].tolist(), x.mean])()


@action
def change_a_setting(script, draw):
    if draw.random() < 0.7:
        script.model.scale = draw.choice([1.0, 0.5])
    else:
        script.will_write()
        script.model.head.weight.requires_grad_(draw.random() < 0.5)


@action
def save(script, draw):
    if (chance := draw.random()) < 0.5 and script.is_parallel:
        autopar.save(script.folder, script.model, script.optimizer, wait=chance < 0.25)
        script.saved = script.folder
    else:
        script.saved = io.BytesIO()
        torch.save((script.model.state_dict(), script.optimizer.state_dict()), script.saved)


@action
def load(script, draw):
    script.will_write()
    if isinstance(script.saved, io.BytesIO):
        weights, state = torch.load(io.BytesIO(script.saved.getvalue()))
        script.model.load_state_dict(weights)
        script.optimizer.load_state_dict(state)
    elif script.saved:
        autopar.load(script.saved, script.model, script.optimizer)


@action
def catch_an_error(script, draw):
    batch = tokens()
    batch[draw.randrange(2)][draw.randrange(4), 0] = VOCABULARY
    with pytest.raises(IndexError):
        script.model(*batch)


@action
def part_ways(script, draw):
    if script.is_parallel:
        with pytest.raises(AutoparError, match="different calls"):
            # A backward pass, since with batch="local" a call by itself may send no message.
            script.model(*tokens()).backward() if dist.get_rank() else autopar.full_state_dict(script.model)


def run_sequences(mesh, options, seeds, folder):
    """One wrapped model serves all the seeds, so that its cached graphs have a history too."""
    model, reference = pair(Tagger, mesh, **options)
    run_on_both(backward, model, reference)
    assert_split(model, options["strategy"] if options["strategy"] not in ("zero1", "zero2") else "dp")
    scripts, done = {model: Script(model, folder), reference: Script(reference, None)}, set()
    for seed in seeds:
        for script in scripts.values():
            script.reset(random.Random(seed))
        sequence = random.Random(seed).choices(ACTIONS, k=LENGTH)
        for at, act in enumerate(sequence):
            with named(f"seed {seed}: {[each.__name__ for each in sequence[: at + 1]]}"):
                run_on_both(lambda each: act(scripts[each], random.Random(f"{seed} {at}")), model, reference)  # noqa: B023
            done.add(act.__name__)
    return done


def check(setup, seeds, folder):
    mesh, options = SETUPS[setup % len(SETUPS)]
    ranks = mesh if isinstance(mesh, int) else math.prod(mesh)
    return on_ranks(ranks, run_sequences, mesh, options, seeds, folder, timeout=300)[0]


def test_a_few_sequences_under_each_layout(tmp_path):
    done = [check(setup, range(QUICK * setup, QUICK * (setup + 1)), tmp_path) for setup in range(4)]
    assert set().union(*done) == {each.__name__ for each in ACTIONS}


@pytest.mark.parametrize("sweep", [slow(number) for number in range(SWEEPS)])
def test_many_sequences(sweep, tmp_path):
    assert len(check(sweep, range(1000 + PER_SWEEP * sweep, 1000 + PER_SWEEP * (sweep + 1)), tmp_path)) == len(ACTIONS)
