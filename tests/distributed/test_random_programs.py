"""Random small programs under random legal plans, with random recomputation and changing shapes."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, assert_same_gradients, on_ranks, slow
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import autopar
from autopar.search import solve as search

SIZES = (1, 2, 3, 4, 5, 6, 7, 12)


def labels(x, classes):
    return (torch.arange(math.prod(x.shape[:-1])) * 5 % (classes + 1) - 1).view(x.shape[:-1])


def attend(x, y, dim, new):
    heads = x.unflatten(-1, (2, -1)).transpose(-2, -3)
    return F.scaled_dot_product_attention(
        heads, heads[..., :1, :, :].cos(), heads[..., 1:, :, :], is_causal=dim > 0, enable_gqa=True
    )


# Each takes two earlier values, a dimension of the first, and a function that makes a parameter of a given shape.
STEPS = [
    lambda x, y, dim, new: F.linear(x, w := new(None, x.shape[-1]), new(len(w))),
    lambda x, y, dim, new: F.linear(x, new(6, x.shape[-1])).chunk(2 + dim % 2, -1)[1],
    lambda x, y, dim, new: x @ new(x.shape[-1], None),
    lambda x, y, dim, new: x @ y.mT,
    lambda x, y, dim, new: x + y,
    lambda x, y, dim, new: x * y - 0.5,
    lambda x, y, dim, new: x * new(x.shape[-1]),
    lambda x, y, dim, new: x.abs() / (2 + y.square()),
    lambda x, y, dim, new: torch.where(x > 0.1, x, y.detach()),
    lambda x, y, dim, new: F.gelu(x),
    lambda x, y, dim, new: x.sum(dim) + 1,
    lambda x, y, dim, new: x - x.mean(dim, keepdim=True) / 2,
    lambda x, y, dim, new: x.logsumexp(dim),
    lambda x, y, dim, new: x.cumsum(dim),
    lambda x, y, dim, new: x.softmax(dim),
    lambda x, y, dim, new: x.log_softmax(dim),
    lambda x, y, dim, new: F.layer_norm(x, x.shape[-1:], new(x.shape[-1]), new(x.shape[-1]), 0.1),
    lambda x, y, dim, new: F.rms_norm(x, x.shape[-1:], new(x.shape[-1]), 0.1),
    lambda x, y, dim, new: x.transpose(dim, -1),
    lambda x, y, dim, new: x.flatten(dim, dim + 1),
    lambda x, y, dim, new: x.unflatten(dim, (2, -1)),
    lambda x, y, dim, new: x.unflatten(dim, (-1, 3)),
    lambda x, y, dim, new: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
    lambda x, y, dim, new: x.narrow(dim, 1, x.shape[dim] - 1),
    lambda x, y, dim, new: x.select(dim, -1),
    lambda x, y, dim, new: torch.cat([x, y], dim),
    lambda x, y, dim, new: torch.stack([x, -y], dim),
    lambda x, y, dim, new: F.pad(x, (1, 2)).flip(dim),
    lambda x, y, dim, new: x.index_select(dim, torch.tensor([0, 0])),
    lambda x, y, dim, new: F.embedding(labels(x, 7) + 1, new(8, x.shape[-1]), padding_idx=2) + x,
    lambda x, y, dim, new: F.cross_entropy(
        x.flatten(0, -2), labels(x, x.shape[-1]).flatten(), ignore_index=-1, reduction="none", label_smoothing=0.1
    ),
    lambda x, y, dim, new: F.conv1d(x, new(None, x.shape[1], 2), padding=1),
    attend,
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.weights, self.steps = nn.ParameterList(), []
        self.shape = [rng.choice(SIZES) for _ in range(rng.choice((2, 3, 3)))]
        values = [self.example(0)[0]]
        while len(self.steps) < 3 + seed % 6:
            made = []

            def new(*shape, made=made):
                made.append(
                    nn.Parameter(torch.randn([size or rng.choice(SIZES) for size in shape], dtype=torch.float64) / 2)
                )
                return made[-1]

            first = max(rng.randrange(len(values)), len(values) - rng.choice((1, 1, 2)))
            step = (
                rng.randrange(len(STEPS)),
                first,
                rng.randrange(len(values)),
                rng.randrange(max(values[first].ndim, 1)),
            )
            try:
                value = STEPS[step[0]](values[step[1]], values[step[2]], step[3], new)
            except (RuntimeError, IndexError, ValueError):
                continue
            if 0 < value.numel() < 4000 and 0 < value.ndim < 5:
                values.append(value)
                self.steps.append(step)
                self.weights.extend(made)

    def example(self, growth):
        shape = [self.shape[0] + growth, *self.shape[1:]]
        return (torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_(),)

    def forward(self, x):
        values, weights = [x], iter(self.weights)
        for step, first, second, dim in self.steps:
            values.append(STEPS[step](values[first], values[second], dim, lambda *shape: next(weights)))
        return values[-1], sum(value.sin().mean() for value in values[1::2])


def check_programs(shape, seeds):
    mesh, num_split = init_device_mesh("cpu", shape), 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        search.minimize = lambda sizes, tables, rng=rng: [int(rng.integers(size)) for size in sizes]
        reference = Program(seed)
        model = autopar.autoparallelize(copy.deepcopy(reference), mesh, recompute=seed % 3 == 0)
        for growth in (0, 1, 4) if seed % 4 == 0 else (0,):
            sides = []
            for each in (reference, model):
                each.zero_grad()
                try:
                    last, rest = each(*(inputs := reference.example(growth)))
                except (RuntimeError, IndexError, ValueError):
                    assert each is reference, f"seed {seed}"
                    break
                (last.cos().sum() + rest).backward()
                sides.append((last, rest, inputs[0].grad))
            for expected, actual in zip(*sides, strict=True):
                assert_close(actual, expected, f"seed {seed}", floor=1, tolerance=1e-9)
            if sides:
                assert_same_gradients(model, reference, tolerance=1e-6, floor=1)
        plan = autopar.get_plan(model)
        assert not plan.breaks, seed
        num_split += any(word in plan.graph.code for word in ("all_", "reduce"))
    assert num_split > 0.8 * len(seeds)


MESHES = [(2,), (3,), (2, 2), (2,), (3, 2)]


@pytest.mark.parametrize("number", [n if n < 1 else slow(n) for n in range(23)])
def test_random_programs_match_one_device(number):
    mesh = MESHES[number % len(MESHES)]
    on_ranks(
        math.prod(mesh),
        check_programs,
        mesh,
        range(100 * number, 100 * number + (20 if number < 3 else 100)),
        timeout=550,
    )


def test_an_idle_rank_recomputes_the_collectives_behind_a_mask():
    on_ranks(6, check_programs, (3, 2), [417])
