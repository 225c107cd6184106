"""Changes of layout, by sends and receives and by the backend's own collectives."""

import itertools
import math
import random

import pytest
import torch
from geometry import assert_laid_out, part_of
from harness import on_ranks, slow
from torch.distributed.device_mesh import init_device_mesh

from autopar.ir.layout import PARTIAL, REPLICATED, VARYING, Split, gradient_layout, is_legal
from autopar.runtime.comm.world import World
from autopar.runtime.nodes.reshard import LocalReshard, Move, _Wait
from autopar.runtime.step import Step

SHAPES = [(6, 12), (18, 6)]
PLACEMENTS = [
    REPLICATED,
    VARYING,
    PARTIAL,
    Split(0),
    Split(0, 1, 3),
    Split(0, 2),
    Split(1),
    Split(1, 3),
    Split(1, 1, 2),
]


def check_changes(mesh, direct, count):
    world = World(init_device_mesh("cpu", mesh))
    world.direct = direct
    layouts = [x for x in itertools.product(PLACEMENTS, repeat=len(mesh)) if all(is_legal(x, s) for s in SHAPES)]
    chooser = random.Random(0)
    torch.manual_seed(0)
    for _ in range(count):
        source, target = chooser.choices(layouts, k=2)
        moves = [Move.between(source, target, shape, mesh) for shape in SHAPES]
        if len({(move.forward.steps, move.backward.steps) for move in moves}) > 1 or chooser.random() < 0.5:
            moves = moves[:1]
        values, grads = ([torch.randn(shape, dtype=torch.float64) for shape in SHAPES[: len(moves)]] for _ in "vg")
        parts = [part_of(world, value, source).requires_grad_() for value in values]
        started = LocalReshard(moves, "test").start(Step(world), *parts)
        moved = _Wait.apply(*started)  # `wait` returns several tensors only for parameters
        torch.autograd.backward(moved, [part_of(world, grad, gradient_layout(target)) for grad in grads])
        for part, result, value, grad in zip(parts, moved, values, grads, strict=True):
            assert_laid_out(world, result, value, target, f"{source} to {target}", 1e-12)
            assert_laid_out(world, part.grad, grad, gradient_layout(source), f"{source} to {target}, backward", 1e-12)


@pytest.mark.parametrize("direct", [pytest.param(True, marks=pytest.mark.gloo_path), False], ids=["direct", "native"])
@pytest.mark.parametrize("mesh", [(4,), (2, 2), slow((2, 2, 2))], ids=str)
def test_any_layout_reaches_any_other(mesh, direct):
    on_ranks(math.prod(mesh), check_changes, mesh, direct, 100)
