"""Seeded DDP scripts, in which each rank has its own shapes and paths, and one rank does some work alone."""

import contextlib
import copy
import io
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import DEVICE, assert_close, assert_same_gradients, assert_same_state, on_cuda, on_ranks, slow
from mixtures import Mixture
from nccl_model import under_nccl_model
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import autopar

WIDTH, VOCABULARY, STEPS = 8, 12, 3
DATA_PARALLEL = ["auto", "dp", "zero1", "zero2", "zero3"]
SPLITTING = ["1d", "sp", "cp", "ep", "pipeline"]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1))
        return x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Normalized(Mlp):
    """Its output depends on its buffers, which each call changes."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        y = super().forward(self.norm(x.mT).mT - self.centre)
        if self.training:
            self.centre.lerp_(y.detach().mean((0, 1)), 0.5)
        return y


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixture = Mixture(width=WIDTH)
        self.mixture.served = self.mixture._buffers.pop("served").to(DEVICE)  # each rank keeps a count of its own

    def forward(self, x):
        return x + self.mixture(x)


class Net(nn.Module):
    """The call says which blocks run, whether there are features, and whether Python reads a value."""

    def __init__(self, draw):
        super().__init__()
        self.table, self.tower = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(3, WIDTH)
        kinds = [Attention, Mlp, Mlp, Normalized, Experts]
        self.blocks = nn.ModuleList(draw.choice(kinds)() for _ in range(draw.randrange(2, 5)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if draw.random() < 0.5:
            self.head.weight = self.table.weight
        if draw.random() < 0.3:
            self.blocks[0].requires_grad_(False)

    def forward(self, ids, order, features=None, peeks=False):
        x = self.table(ids)
        if features is not None:
            x = x + self.tower(features)[:, None]
        for at in order:
            x = self.blocks[at](x)
        if peeks and x.sum().item() > 0:
            x = -x
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten()), "logits": logits}


def draw_options(draw, mesh):
    if len(mesh) == 1:
        strategy = draw.choice(DATA_PARALLEL + SPLITTING)
    else:
        first = draw.choice(DATA_PARALLEL + SPLITTING[:3])
        strategy = first, draw.choice([x for x in SPLITTING if x != first]), *["dp"] * len(mesh[2:])
        strategy = draw.choice([strategy, strategy, strategy[::-1], ["2d", "2.5d"][len(mesh) - 2]])
    extras = [{}, {}, {}, {"recompute": True}, {"offload": True}, {"accumulation": 2}]
    return {"strategy": strategy} | draw.choice(extras)


def draw_call(own, net, peeks):
    generator = torch.Generator().manual_seed(own.randrange(1 << 30))
    rows, length = own.choice([(2, 4), (2, 4), (3, 5), (4, 6)])
    every = range(len(net.blocks))
    call = {"ids": torch.randint(VOCABULARY, (rows, length), generator=generator).to(DEVICE), "peeks": peeks}
    call["order"] = own.choice([(*every,), (*every,), (*every,), (*every[1:],)])
    if own.random() < 0.25:
        call["features"] = torch.randn(rows, 3, generator=generator, dtype=torch.float64).to(DEVICE)
    return call


def go_back(model, call, way):
    """Returns the loss, and the features' gradient if there are any."""
    call = {name: x.clone().requires_grad_() if name == "features" else x for name, x in call.items()}
    if way == "train_step" and not isinstance(model, DistributedDataParallel):
        loss = autopar.train_step(model, **call)
    else:
        output = model(**call)
        loss = output["loss"] if way != "own loss" else output["logits"].square().mean() * (1 + dist.get_rank())
        loss.backward()
    return [loss, *([call["features"].grad] if "features" in call else [])]


def evaluate(model, call):
    with torch.no_grad():
        found = model.eval()(**call)["logits"]
    model.train()
    return found


def swap_in_an_average(model, call):
    kept = [p.detach().clone() for p in model.parameters()]
    for p, old in zip(model.parameters(), kept, strict=True):
        p.data.copy_(old / 2)
    found = evaluate(model, call)
    for p, old in zip(model.parameters(), kept, strict=True):
        p.data.copy_(old)
    return found


def save_and_load(model, call):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.cat([x.flatten() for x in torch.load(io.BytesIO(file.getvalue()), DEVICE).values()])


def check_script(seed, mesh):
    draw, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    torch.manual_seed(seed)
    reference, options = Net(draw).double().to(DEVICE), draw_options(draw, mesh)
    try:
        model = autopar.autoparallelize(copy.deepcopy(reference), mesh, batch="local", **options)
        ddp = DistributedDataParallel(reference, find_unused_parameters=True)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.5) for each in (model, ddp)]
        peeker = draw.choice([None, None, draw.randrange(dist.get_world_size())])
        for step in range(STEPS):
            num_calls = draw.choice([1, 1, 2])
            for number in range(num_calls):
                call = draw_call(own, reference, peeker == dist.get_rank() and own.random() < 0.6)
                way, found = draw.choice(["train_step", "train_step", "its loss", "own loss"]), []
                for each in (model, ddp):
                    with each.no_sync() if number < num_calls - 1 else contextlib.nullcontext():
                        found.append(go_back(each, call, way))
                for ours, theirs in zip(*found, strict=True):
                    assert_close(ours, theirs, f"{way} in step {step}", tolerance=1e-9)
            assert_same_gradients(model, reference, tolerance=1e-9)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            work = draw.choice([None, None, evaluate, swap_in_an_average, save_and_load])
            if work:
                is_whole = options["strategy"] in ("auto", "dp")
                with contextlib.nullcontext() if is_whole else autopar.unsharded(model):
                    if dist.get_rank() == 0:
                        assert_close(work(model.module, call), work(reference, call), work.__name__, tolerance=1e-9)
        assert_close(*(evaluate(each, call) for each in (model, ddp)), "the last logits", tolerance=1e-9)
        assert_same_state(model, reference, tolerance=1e-9)
        for ours, theirs in zip(model.modules(), reference.modules(), strict=True):
            assert not isinstance(ours, Mixture) or torch.equal(ours.served, theirs.served)
        breaks = [why for _, why in autopar.get_plan(model).breaks if "loops over experts" not in why]
        assert peeker == dist.get_rank() or not breaks, breaks
    except Exception as error:
        blocks = [type(x).__name__ for x in reference.blocks]
        raise AssertionError(f"seed {seed} on {mesh}: {options}, {blocks}") from error
    return sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())


def check_scripts(seeds, mesh):
    return [check_script(seed, mesh) for seed in seeds]


MESHES = [(2,), (2,), (3,), (2, 2), (2, 2), (4,), (2, 3), (2, 2, 2)]
SWEEPS = [(range(100 + 20 * at, 100 + 20 * at + 24 // math.prod(mesh)), mesh) for at, mesh in enumerate(MESHES)]


@pytest.mark.parametrize(
    ("seeds", "mesh"),
    [
        (range(4), (2,)),
        (range(4, 5), (2, 2)),
        on_cuda(range(5, 8), (2,)),
        *(slow(*case) for case in SWEEPS),
        *(on_cuda(range(500 + 10 * at, 505 + 10 * at), mesh, is_slow=True) for at, mesh in enumerate(MESHES[1:4])),
    ],
    ids=str,
)
def test_random_scripts_match_ddp(seeds, mesh):
    shares = on_ranks(math.prod(mesh), check_scripts, seeds, mesh, timeout=580)
    assert min(map(min, shares)) < 0.8  # some of them have split the weights


@pytest.mark.parametrize(
    ("seeds", "mesh"), [(range(8, 10), (2,)), slow(range(600, 610), (2,)), slow(range(610, 615), (2, 2))], ids=str
)
def test_random_scripts_keep_nccls_rules(seeds, mesh):
    assert under_nccl_model(math.prod(mesh), check_scripts, seeds, mesh, timeout=580)
