"""Operators without a written rule, complex numbers, packed sequences, and splits in space."""

import dataclasses
import math

import custom_operators
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Meter, assert_close, assert_same_gradients, on_cuda, on_ranks, pair, slow, train_both
from models import Lambda
from torch import nn
from torch.nn.utils import rnn

import autopar
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS
from autopar.engine.engine import engine_of


def around(name):
    def forward(self, x):
        operator = (custom_operators.SPLIT | custom_operators.WHOLE_BATCH)[name]
        return operator(self.first(x), self.weight).tanh().square().mean()

    return lambda: Lambda(forward, first=nn.Linear(4, 8), weight=nn.Parameter(torch.randn(32, 8) / 3))


def sequences(step):
    return (torch.randn([4, 3, 2, 6][step], 5, 4, generator=torch.Generator().manual_seed(step)),)


@pytest.mark.parametrize(
    "options",
    [{"strategy": "dp"}, slow({"strategy": "1d"}), slow({"strategy": "zero3", "recompute": True, "compile": True})],
    ids=str,
)
def test_a_rule_is_derived_by_tracing(options):
    def check():
        return {
            name: train_both(*pair(around(name), **options), sequences, steps=4)[0] for name in custom_operators.SPLIT
        }

    for shares in on_ranks(2, check, timeout=400):
        assert options.get("recompute") or max(shares.values()) < 0.51, shares


def test_a_derived_rule_never_changes_a_number():
    def check():
        for name in custom_operators.WHOLE_BATCH:
            model, reference = pair(around(name), strategy="dp")
            try:
                train_both(model, reference, sequences, steps=3)
            except AssertionError as error:
                raise AssertionError(name) from error
        return autopar.get_plan(model).unsplit

    ((unsplit,), _) = on_ranks(2, check)
    assert unsplit.input_bytes > 0
    assert 'autopar.register_rule(torch.ops.tests.foreign.default, "n _ _, _ _ -> n _ _")' in unsplit.reason


def test_local_batches_gather_no_rows_for_an_operator_without_a_rule():
    def check():
        model, _ = pair(around("another library"), strategy="dp", batch="local")
        with Meter() as meter:
            model(torch.randn(64, 5, 4) + dist.get_rank()).backward()
        return meter.sent / sum(p.nbytes for p in model.parameters())

    assert max(on_ranks(2, check)) <= 1


def fourier_layer(self, x):
    spectrum = torch.fft.rfft2(self.lift(x))
    kept = torch.zeros(x.shape[0], 8, *spectrum.shape[2:], dtype=torch.cfloat)
    kept[:, :, :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :3], self.weight)
    kept[:, :, -3:, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -3:, :3].conj(), self.weight.conj())
    kept.imag.mul_(2)
    return torch.fft.irfft2(kept, s=x.shape[2:]).square().mean()


def complex_rotation(self, x):
    pairs = torch.view_as_complex(self.lift(x).reshape(x.shape[0], 8, -1, 2))
    turned = pairs * torch.polar(torch.ones(pairs.shape[2]), torch.arange(pairs.shape[2]) / 7)
    return (torch.view_as_real(turned) * self.weight.abs().mean()).flatten(2).sin().mean()


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "dp"},
        {"strategy": "1d"},
        slow({"strategy": "zero3", "recompute": True}),
        slow({"strategy": "dp", "compile": True}),
    ],
    ids=str,
)
def test_complex_numbers(options, tmp_path):
    def check(forward):
        def build():
            return Lambda(
                forward, lift=nn.Conv2d(2, 8, 1), weight=nn.Parameter(torch.randn(8, 8, 3, 3).cfloat() * 1j + 1)
            )

        model, reference = pair(build, **options)
        share, sent = train_both(
            model, reference, lambda step: (torch.arange(512.0 * (step + 2)).view(-1, 2, 8, 16).sin(),)
        )
        assert options["strategy"] != "dp" or (share < 0.51 and sent < 1.1 * sum(p.nbytes for p in model.parameters()))
        assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference)))
        autopar.save(tmp_path, model)
        autopar.load(tmp_path, other := build())
        assert_close(other.weight, reference.weight)

    on_ranks(2, lambda: [check(x) for x in (fourier_layer, complex_rotation)], timeout=400)


def recognize(self, x, lengths, labels, label_lengths):
    packed = rnn.pack_padded_sequence(self.front(x), lengths, batch_first=True, enforce_sorted=False)
    packed, state = self.encoder(packed)
    steps, lengths = rnn.pad_packed_sequence(packed._replace(data=packed.data.tanh()))
    state = state[0] if isinstance(state, tuple) else state
    return F.ctc_loss(self.head(steps).log_softmax(2), labels, lengths, label_lengths) + state[:, 1].square().mean()


def utterances(step):
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(6, 20 + step, (16,), generator=generator)
    labels = torch.randint(1, 5, (16, 3), generator=generator)
    return torch.randn(16, 30, 4, generator=generator), lengths, labels, torch.randint(1, 4, (16,), generator=generator)


@pytest.mark.parametrize(
    ("layer", "strategy"),
    [(nn.LSTM, "dp"), slow(nn.GRU, "zero3"), slow(nn.RNN, "dp"), on_cuda(nn.LSTM, "dp", is_slow=True)],
)
def test_packed_sequences_share_out_evenly_and_settle(layer, strategy):
    def build():
        return Lambda(
            recognize, front=nn.Linear(4, 8), encoder=layer(8, 16, 2, bidirectional=True), head=nn.Linear(32, 5)
        )

    def check():
        model, reference = pair(build, strategy=strategy)
        share, _ = train_both(model, reference, utterances, steps=7)
        assert engine_of(model).num_captures <= 3 and not autopar.get_plan(model).breaks
        return share

    assert max(on_ranks(2, check)) < 0.56


def u_net(norm=nn.InstanceNorm3d, width=8):
    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        grown = self.up(coarse) + F.interpolate(coarse, scale_factor=2, mode="trilinear")
        return self.last(torch.cat([fine, grown], 1)).square().mean()

    fine = nn.Sequential(nn.Conv3d(1, width, 3, padding=1), norm(width), nn.ReLU())
    coarse = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(width, width, 3, padding=1), nn.GroupNorm(2, width), nn.ELU())
    up, last = nn.ConvTranspose3d(width, width, 2, 2), nn.Conv3d(2 * width, 2, 3, padding=1)
    return Lambda(forward, fine=fine, coarse=coarse, up=up, last=last).double()


NEAR = dataclasses.replace(PRESETS["cpu"], inside=Link(1e-6, 1e7))  # bytes count here, and messages do not


def volume(step):
    return (torch.randn(1, 1, 40 + 4 * step, 8, 8, generator=torch.Generator().manual_seed(step)).double(),)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "dp"}),
        ((3,), {"strategy": "zero3", "recompute": True}),
        slow((2, 2), {"strategy": "dp"}),
        slow((2, 2), {"strategy": ("cp", "1d")}),
        slow((2,), {"strategy": "dp", "compile": True}),
    ],
    ids=str,
)
def test_at_batch_one_only_the_faces_of_the_cuts_travel(mesh, options):
    def check():
        model, reference = pair(
            lambda: u_net(nn.BatchNorm3d if mesh == (3,) else nn.InstanceNorm3d), mesh, hardware=NEAR, **options
        )
        share, sent = train_both(model, reference, volume)
        return share, sent - 2 * sum(p.nbytes for p in model.parameters()) * (1 - 1 / math.prod(mesh))

    shares, sent = zip(*on_ranks(math.prod(mesh), check, timeout=500), strict=True)
    assert max(shares) < (1.5 if options.get("recompute") else 1.1) / math.prod(mesh)
    face = 8 * 8 * 8  # bytes, for one channel
    assert mesh != (2,) or 0 < max(sent) < 1.25 * face * (1 + 2 * (16 + 8 / 4 + 8 / 4))  # and statistics


def test_the_search_cuts_a_large_volume_in_space_and_a_saved_plan_keeps_that(tmp_path):
    # On the preset's own link, splitting the channels is as fast, with fewer collectives.
    hardware = dataclasses.replace(PRESETS["cpu"], inside=Link(3e-4, 7e8))
    plan = autopar.make_plan(u_net(width=32), 2, (torch.empty(1, 1, 128, 64, 64).double(),), hardware=hardware)
    assert "halo_exchange" in {each.kind for each in plan.collectives}
    assert plan.wire_bytes < 128 * 64 * 64 * 32 * 8 / 10
    autopar.make_plan(u_net(), 2, volume(0), strategy="dp").save(tmp_path / "plan.json")

    def check():
        model, reference = pair(u_net, plan=tmp_path / "plan.json")
        model(*volume(0)).backward()
        reference(*volume(0)).backward()
        assert_same_gradients(model, reference)
        assert "halo_exchange" in {each.kind for each in autopar.get_plan(model).collectives}

    on_ranks(2, check)


def pass_messages(self, x, edges):
    for layer in self.layers:
        x = layer(x).tanh()
        x = x + torch.zeros_like(x).scatter_add_(0, edges[1][:, None].expand(-1, 64), x.index_select(0, edges[0]))
    return x.square().mean()


def rings(step):
    """A batch of graphs, with one edge between the first and the last."""
    nodes = torch.arange(200 + 10 * step)
    edges = torch.stack([nodes, nodes // 10 * 10 + (nodes + 1) % 10])
    edges[1, 0] = nodes[-1]
    return (nodes[:, None] + torch.arange(64)).sin(), edges


@pytest.mark.parametrize("options", [{}, slow({"recompute": True, "compile": True})], ids=str)
def test_a_graph_network_sends_only_the_rows_that_cross_a_cut(options, tmp_path):
    def build():
        return Lambda(pass_messages, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(2)))

    def check():
        model, reference = pair(build, strategy="dp", hardware=NEAR, **options)
        share, sent = train_both(model, reference, rings, steps=4)
        assert_close(
            *(
                torch.func.jvp(lambda x, m=m: m(x, rings(0)[1]), rings(0)[:1], rings(0)[:1])[1]
                for m in (model, reference)
            )
        )
        train_both(*pair(build, plan=tmp_path / "plan.json"), rings, steps=1)
        return share, sent - sum(p.nbytes for p in model.parameters())

    autopar.make_plan(build(), 2, rings(0), strategy="dp", hardware=NEAR).save(tmp_path / "plan.json")
    for share, sent in on_ranks(2, check, timeout=300):
        assert share < (0.7 if options else 0.55) and 0 < sent < 30 * 64 * 4


def test_several_calls_share_one_reduction_of_the_gradients():
    def check():
        model, reference = pair(lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)), strategy="dp")
        x = torch.arange(256.0).view(4, 64).sin()
        for each in (reference, model, reference, model):
            unused = each(x)
            loss = each(x).mean() - each(x.cos().requires_grad_()).mean() * each(x[:2]).sum()
            with Meter() as meter:
                loss.backward()
            unused.sum().backward()
        assert_same_gradients(model, reference)
        return meter.sent / sum(p.nbytes for p in model.parameters())

    assert 1 <= max(on_ranks(2, check)) < 1.1
