"""Linears that run in chunks beside their own collectives."""

import dataclasses

import pytest
import torch
from common import SLOW
from harness import Meter, assert_same_gradients, on_ranks, pair, slow, train_both
from models import gpt2, llama, text
from torch import nn

import autopar
from autopar.cost.hardware import Link

OVERLAPPING = dataclasses.replace(SLOW, flops=1e6, overlap=0.9, inside=Link(1e-6, 1e5))
GATHER, SCATTER, REDUCE = (f"overlapped {name}" for name in ("all-gather", "reduce-scatter", "all-reduce"))


def applied(plan):
    return {each.name for each in plan.optimizations if each.applied}


@pytest.mark.parametrize(
    ("mesh", "strategy", "build", "options", "expected"),
    [
        ((2,), "sp", llama, {"recompute": True}, {GATHER, SCATTER, "share an overlapped all-gather"}),
        slow((3,), "sp", gpt2, {}, {GATHER, SCATTER}),
        slow((2,), "1d", gpt2, {}, {REDUCE}),
        slow((4,), "sp", llama, {}, {GATHER, SCATTER}),
        slow((2, 4), ("zero3", "sp"), llama, {}, {GATHER, SCATTER}),
    ],
)
def test_parity_on_changing_shapes(mesh, strategy, build, options, expected):
    def check():
        model, reference = pair(build, mesh, strategy=strategy, hardware=OVERLAPPING, **options)
        share, _ = train_both(model, reference, lambda step: text(step, 6, 12 + step, padded=False))
        assert expected <= applied(autopar.get_plan(model))
        return share

    shares = on_ranks(torch.Size(mesh).numel(), check, timeout=300)
    assert max(shares) * len(shares) < 1.4


def network():
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.LayerNorm(8)).double()


def test_transfers_start_before_the_products_that_hide_them():
    class Order(Meter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.calls += ["product"] * (op.overloadpacket.__name__ in ("mm", "addmm", "linear"))
            return super().__torch_dispatch__(op, types, args, kwargs)

    def check():
        model, reference = pair(network, strategy="sp", hardware=OVERLAPPING, outputs="sharded")
        x = torch.linspace(0, 9, 512, dtype=torch.float64).sin().view(1, 64, 8)
        model(x)
        with Order() as order:
            model(x)
        for each in (model, reference):
            y = each(x.requires_grad_())
            y = y.full_tensor() if each is model else y
            torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum().backward()
        assert_same_gradients(model, reference, tolerance=1e-8)
        return "".join(name[0] for name in order.calls if name != "recv_")

    assert on_ranks(2, check)[0].startswith("spp" + "psp")


def test_chunks_are_taken_only_where_they_pay(tmp_path):
    def plan(**options):
        return autopar.make_plan(llama(), 2, text(0, padded=False), strategy="sp", **options)

    assert "cost more than they hide" in str(plan(hardware="h100"))
    assert "would cut the compiled regions" in str(plan(hardware=OVERLAPPING, compile=True))
    (chunked := plan(hardware=OVERLAPPING)).save(tmp_path / "plan.json")
    assert plan(plan=tmp_path / "plan.json").decisions() == chunked.decisions()
    assert f"by {SCATTER}   <- chosen" in chunked.explain("model.layers.0.mlp.down_proj")
    chunked.save(tmp_path / "plan.html")
    assert "overlapping their collectives (chosen)" in (tmp_path / "plan.html").read_text()
