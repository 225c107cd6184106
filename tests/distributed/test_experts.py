"""Mixtures of experts: local routing, expert parallelism, and both beside other axes."""

import dataclasses
import math

import mixtures
import pytest
import torch
from common import SLOW
from harness import (
    Memory,
    Meter,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    on_ranks,
    pair,
    parity,
    slow,
    train_both,
)
from mixtures import Mixture, looped, olmoe
from models import Lambda, text
from torch.nn.functional import mse_loss

import autopar
from autopar.cost.hardware import Link

OVERLAPPING = dataclasses.replace(SLOW, flops=1e6, overlap=0.8, inside=Link(1e-5, 1e5))


def tokens(step, rows=8):
    return (torch.randn(rows + step, 3 + step, 8, generator=torch.Generator().manual_seed(step)),)


def algorithms(model):
    graphs = autopar.get_plan(model).sharded_graphs
    return {node.sharding.method for graph in graphs for node in graph.nodes if hasattr(node, "sharding")} - {""}


def held_experts(model):
    return {len(p.to_local()) for p in model.parameters() if p.ndim == 3}


WAYS = [
    {},
    {"product": looped},
    {"count": "bincount", "combine": "scatter", "scores_at": 0},
    {"count": "scatter", "combine": "inverse", "scores_at": 1, "product": looped},
    {"count": "one_hot", "k": 1, "favourite": 4},  # all tokens go to one expert, and the others get none
    {"experts": 2, "k": 1},
]


@pytest.mark.parametrize("ranks", [slow(2), 3, slow(4), slow(8)])
def test_every_way_to_write_experts_is_split(ranks):
    def check():
        for number, way in enumerate(WAYS):
            hardware = OVERLAPPING if number % 2 else SLOW
            model, reference = pair(lambda way=way: Mixture(**way), strategy="ep", hardware=hardware)
            train_both(model, reference, tokens, steps=2 + (number < 2))
            assert not autopar.get_plan(model).breaks, (way, autopar.get_plan(model).breaks)
            assert max(held_experts(model)) <= math.ceil(len(reference.up) / ranks), way
            yield from algorithms(model)

    found = set(on_ranks(ranks, lambda: [*check()])[0])
    assert found == {"expert all-to-all", "overlapped expert all-to-all"} or (
        ranks > 4 and found == {"expert all-to-all"}
    )


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ((2,), "ep"),
        slow((2,), "1d"),
        slow((3,), "ep"),
        slow((2, 2), ("zero3", "ep")),
        slow((2, 2), ("ep", "1d")),
        slow((2, 2), "ep"),
        slow((2, 2), ("pipeline", "ep")),
        slow((2, 2, 2), ("zero3", "ep", "1d")),
    ],
)
def test_transformers_experts_with_a_balance_loss(mesh, strategy):
    def build():
        return olmoe(num_experts=12, output_router_logits=True, router_aux_loss_coef=0.5)

    parity(build, lambda step: text(step, rows=12), mesh, share=1.1 if strategy == "1d" else 1.4, strategy=strategy)


@pytest.mark.parametrize("spelling", ["eager", slow("batched_mm")])
def test_transformers_other_spellings_are_dispatched_too(spelling):
    def check():
        model, reference = pair(lambda: olmoe(experts_implementation=spelling), strategy="ep")
        train_both(model, reference, text, steps=2)
        assert algorithms(model) >= {"expert all-to-all"} and not autopar.get_plan(model).breaks

    on_ranks(2, check)


def test_under_dp_only_gradients_travel_and_no_rank_holds_the_batch():
    def check():
        model, reference = pair(olmoe, strategy="dp")
        share, sent = train_both(model, reference, lambda step: text(step, rows=10, padded=False))
        with Memory() as memory:
            model(**text(0, rows=10, padded=False)).loss.backward()
        assert (60, 6) in memory.shapes
        assert memory.shapes.isdisjoint([(120, 6), (240, 32), (10, 12, 32)])
        return share, sent / sum(p.nbytes for p in reference.parameters())

    for share, sent in on_ranks(2, check):
        assert share == pytest.approx(0.5, abs=0.01)
        assert sent == pytest.approx(1, abs=0.001)


def test_under_ep_the_experts_stay_put():
    def check():
        model, reference = pair(olmoe, strategy="ep")
        sent = train_both(model, reference, lambda step: text(step, padded=False))[1]
        assert held_experts(model) == {3}
        return sent, sum(p.nbytes for p in reference.parameters() if p.ndim < 3), autopar.get_plan(model).wire_bytes

    for sent, dense, predicted in on_ranks(2, check):
        assert dense < sent < dense + 2 * 4 * 96 * 32 * 4  # layers, trips, assignments and their bytes
        assert sent == pytest.approx(predicted, rel=0.1)


@pytest.mark.gloo_path
def test_one_rounds_tokens_travel_while_anothers_are_computed():
    class Order(Meter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.calls += ["product"] * ("grouped_mm" in str(op))
            return super().__torch_dispatch__(op, types, args, kwargs)

    def check():
        model, _ = pair(lambda: Mixture(experts=4), strategy="ep", hardware=OVERLAPPING)
        model(*tokens(0, 64))
        with Order() as order:
            model(*tokens(0, 64))
        return "".join(name[0] for name in order.calls if name != "recv_")

    # The counts and both rounds set out. The first round returns before the second is computed.
    assert on_ranks(2, check)[0].startswith("sss" + "ppps" * 2)


@pytest.mark.parametrize("options", [{"recompute": True}, slow({"compile": True}), slow({"hardware": OVERLAPPING})])
def test_experts_compose(options):
    def check():
        model, reference = pair(olmoe, strategy="ep", **options)
        train_both(model, reference, lambda step: text(step, rows=4 + step, length=9 + step))
        for each in (model, reference):
            each.zero_grad()
        assert_close(autopar.train_step(model, **text(5)), loss := reference(**text(5)).loss)
        loss.backward()
        assert_same_gradients(model, reference)
        prompt = text(6, rows=1, length=3)["input_ids"]
        assert torch.equal(*(each.generate(prompt, max_new_tokens=3) for each in (model, reference)))

    on_ranks(2, check, timeout=400)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [((2,), {"strategy": "ep", "accumulation": 3}), slow((2, 2), {"strategy": ("pipeline", "ep"), "microbatches": 3})],
)
def test_microbatches_add_up_the_counts_of_tokens(mesh, options):
    def check():
        model, reference = pair(lambda: torch.nn.Sequential(Mixture(), Mixture(product=looped)), mesh, **options)
        for step in range(3):
            (x,) = tokens(step, rows=12)
            assert_close(autopar.train_step(model, x, loss_fn=mse_loss, target=x), loss := mse_loss(reference(x), x))
            loss.backward()
        assert_same_gradients(model, reference)
        assert_same_state(model, reference)
        plan = autopar.get_plan(model)
        assert (plan.stages.microbatches if plan.stages else plan.accumulation) == 3 and algorithms(model)

    on_ranks(math.prod(mesh), check)


def test_split_experts_move_through_a_checkpoint(tmp_path):
    def check():
        model, reference = pair(olmoe, strategy="ep")
        train_both(model, reference, text, steps=1)
        autopar.save(tmp_path, model)
        autopar.load(tmp_path, other := autopar.autoparallelize(olmoe(), None, text(0), strategy="1d"))
        assert_same_state(other, reference)

    on_ranks(2, check)


def test_second_derivatives_pass_through_the_dispatch():
    def check():
        model, reference = pair(lambda: Mixture().double(), strategy="ep", hardware=OVERLAPPING)
        for each in (model, reference):
            x = tokens(0)[0].double().requires_grad_()
            torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()
        assert_same_gradients(model, reference, tolerance=1e-9)
        assert algorithms(model)

    on_ranks(2, check)


def skipping(x, w, counts):
    pieces = x.split(counts.tolist())
    return torch.cat([piece @ w[number].T for number, piece in enumerate(pieces) if len(piece)])


def centring(x, w, counts):
    return torch.cat([(piece - piece.sum(0)) @ w[n].T for n, piece in enumerate(x.split(counts.tolist()))])


def weighing(x, w, counts):
    pieces = x.split(counts.tolist())
    return torch.cat([piece @ w[n].T for n, piece in enumerate(pieces)]) * x.new_ones(1).expand_as(pieces[0]).sum()


def mixing(x, w, counts):
    return mixtures.grouped(x.roll(1, 0), w, counts)


def test_what_only_resembles_experts_keeps_one_devices_numbers():
    def check():
        for product in (skipping, centring, weighing, mixing):
            model, reference = pair(lambda product=product: Mixture(product=product), strategy="ep")
            train_both(model, reference, tokens, steps=1)
            plan = autopar.get_plan(model)
            assert not algorithms(model)
            assert "mixes" in str(plan) if product is mixing else plan.breaks

    on_ranks(2, check)


def test_chunks_of_the_batch_are_joined():
    def chunked(self, x):
        return torch.cat([self.layer(a).tanh() * b for a, b in zip(x.split(3), x.cos().split(3), strict=True)]).sin()

    def build():
        return Lambda(chunked, layer=torch.nn.Linear(8, 8))

    plan = autopar.make_plan(build(), 2, tokens(0), strategy="dp")
    assert plan.graph.code.count("nn.linear(") == 1
    parity(build, lambda step: tokens(0), (2,), share=1, strategy="dp")
