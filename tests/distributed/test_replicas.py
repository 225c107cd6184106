"""Replicas whose last bits differ, as on GPUs, make the same decisions and keep the same weights."""

import math

import pytest
import torch
import torch.distributed as dist
from common import SLOW
from harness import adamw, assert_close, assert_same_gradients, on_ranks, pair, slow
from models import Lambda, llama
from nccl_model import under_nccl_model
from torch import nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

import autopar

aten = torch.ops.aten
QUIET = []  # not empty while one device's model runs


def jittered(x):
    """Every element moves by one unit in the last place, up or down as this rank and call draw it."""
    if QUIET or isinstance(x, FakeTensor):
        return x.clone()
    jittered.calls = getattr(jittered, "calls", 0) + 1
    generator = torch.Generator().manual_seed(1000 * jittered.calls + dist.get_rank())
    return x.nextafter(torch.where(torch.rand(x.shape, generator=generator) < 0.5, -math.inf, math.inf).to(x.dtype))


class Jitter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return jittered(x)

    @staticmethod
    def backward(ctx, grad):
        return jittered(grad)


@torch.library.custom_op("replicas::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return jittered(x)


jitter.register_fake(torch.empty_like)


class JitteryProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return (
            jittered(result)
            if op.overloadpacket in (aten.mm, aten.addmm, aten.native_layer_norm_backward) and torch.is_tensor(result)
            else result
        )


def tied(self, x):
    """A score for each row, equal but for the jitter."""
    return Jitter.apply(self.score(x)[:, 0] * 0 + 1)


def in_order(self, x, order):
    """The same for any order, as long as the ranks have one."""
    return self.body(x[order])[order.argsort()]


def by_mask(self, x, mask):
    sign = torch.where(mask, 1.0, -1.0)[:, None]
    return self.body((x * sign).abs() * sign * sign) * sign * sign + self.linear(x * sign) * sign


def by_top_k(self, x):
    values, order = tied(self, x).topk(len(x))
    return in_order(self, x, order) * values[:, None]


def by_argmax(self, x):
    order = (torch.arange(len(x)) + tied(self, x).argmax()) % len(x)
    return in_order(self, x, order)


def by_a_branch_on_an_input(self, x):
    return by_a_branch(self, x, jitter(x[:, 0] * 0 + 1))


def by_a_branch(self, x, score):
    if score[0] > 1:
        return self.body(x.flip(0)).flip(0)
    return self.body(x)


DECISIONS = {
    "sort": lambda self, x: in_order(self, x, tied(self, x).argsort()),
    "top-k": by_top_k,
    "argmax": by_argmax,
    "comparison": lambda self, x: by_mask(self, x, tied(self, x) > 1),
    "floor": lambda self, x: by_mask(self, x, tied(self, x).floor() > 0.5),
    "sort of an input": lambda self, x: in_order(self, x, Jitter.apply(x[:, 0] * 0 + 1).argsort()),
    "branch on an input": by_a_branch_on_an_input,
    "branch": lambda self, x: by_a_branch(self, x, tied(self, x)),
    "sort in Python": lambda self, x: in_order(self, x, torch.tensor(tied(self, x).argsort().tolist())),
}
IN_PYTHON = ("branch", "sort in Python")


def deciding(name):
    body = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    return Lambda(DECISIONS[name], score=nn.Linear(4, 1), body=body, linear=nn.Linear(4, 4, bias=False))


def assert_equal_on_all_ranks(tensors):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [x.detach().tolist() for x in tensors])
    assert all(theirs == everyone[0] for theirs in everyone)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "dp"}),
        ((2,), {"strategy": "1d", "recompute": True}),
        slow((2, 2), {"strategy": ("pipeline", "dp")}),
        slow((3,), {"strategy": "zero3"}),
        slow((2, 2), {"strategy": "2d"}),
        slow((2,), {"strategy": "dp", "compile": True}),
    ],
    ids=str,
)
def test_a_decision_that_steers_sharded_work_has_one_source(mesh, options):
    def check():
        x = torch.arange(48.0).view(12, 4).sin()
        for name in DECISIONS:
            if "pipeline" in options["strategy"] and name in IN_PYTHON:
                continue
            model, reference = pair(lambda name=name: deciding(name), mesh, hardware=SLOW, **options)
            for _ in range(3):
                QUIET.append(True)
                (expected := reference(x)).square().sum().backward()
                QUIET.clear()
                (actual := model(x)).square().sum().backward()
                assert_close(actual, expected, name)
            assert_same_gradients(model, reference)
            assert autopar.get_plan(model).wire_bytes > 0
            assert bool(autopar.get_plan(model).breaks) == (name in IN_PYTHON), name

    on_ranks(math.prod(mesh), check, timeout=400)


@pytest.mark.parametrize("in_python", [False, True])
def test_replicated_weights_buffers_and_losses_do_not_drift(in_python):
    def forward(self, x):
        hidden = Jitter.apply(self.norm(x) * self.gain)
        self.mean.lerp_(Jitter.apply(hidden.detach().mean(0)), 0.5)
        if in_python and hidden.isnan().any():
            return None
        return Jitter.apply(self.body(hidden).square().mean())

    def build():
        body = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
        model = Lambda(forward, norm=nn.LayerNorm(4), gain=nn.Parameter(torch.ones(4)), body=body)
        model.register_buffer("mean", torch.zeros(4))
        return model

    def check():
        model, reference = pair(build, strategy="1d")
        optimizer, x = adamw(model), torch.arange(24.0).view(6, 4).sin()
        for step in range(4):
            with autopar.no_sync(model) if step == 2 else torch.enable_grad():
                (loss := model(x)).backward()
            if step == 0:
                reference(x).backward()
                assert_same_gradients(model, reference)
            optimizer.step()
            optimizer.zero_grad()
            whole = [p.to_local() for p in model.parameters() if p.to_local().shape == p.shape]
            assert 3 <= len(whole) < 7
            assert_equal_on_all_ranks([loss, *whole] if in_python else [loss, model.mean, *whole])

    on_ranks(2, check)


def test_stock_operators_may_jitter_on_nccls_path():
    def check():
        model, batch = pair(llama, strategy="1d")[0], torch.arange(8).view(2, 4)
        optimizer = adamw(model)
        for _ in range(2):
            with JitteryProducts():
                model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
        assert_equal_on_all_ranks([p.to_local() for p in model.parameters() if p.ndim == 1])
        model = pair(llama, 2, strategy="dp")[0].eval()
        with torch.no_grad():  # all tokens are equally likely
            model.lm_head.weight.copy_(model.lm_head.weight.full_tensor()[:1].expand(101, -1))
        with JitteryProducts():
            made = model.generate(batch[:1, :1], max_new_tokens=6, do_sample=False)
        assert len(made.unique()) > 2
        assert_equal_on_all_ranks([made])

    under_nccl_model(2, check)


def test_a_hook_may_still_log_on_one_rank():
    def check():
        (model, reference), logged = pair(lambda: deciding("sort"), strategy="dp"), []
        if dist.get_rank() == 0:
            model.body.register_forward_hook(lambda module, args, output: logged.append(output.norm().item()))
        x = torch.arange(48.0).view(12, 4).sin()
        assert_close(model(x), reference(x))
        assert len(logged) == (dist.get_rank() == 0)

    under_nccl_model(2, check)
