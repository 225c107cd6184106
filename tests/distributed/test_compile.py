"""`compile=True`: each block is one compiled graph, with its collectives."""

from functools import partial

import pytest
import torch
from harness import assert_close, assert_same_gradients, on_ranks, pair, slow, train_both
from models import Lambda, gpt2, llama, text
from torch import nn

import autopar
from autopar.runtime.nodes.region import Region


def counted():
    return torch._dynamo.utils.counters


def targets(model):
    return [node.target for node in autopar.get_plan(model).graph.graph.nodes]


def test_a_block_is_compiled_once_with_its_collectives():
    def block():
        return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Tanh())

    def build():
        return nn.Sequential(*(block() for _ in range(4)))

    def check():
        shard = torch.distributed.tensor.Shard
        model, reference = pair(build, (2,), pins={"*.1.weight": [shard(0)], "*.3.weight": [shard(1)]}, compile=True)
        for each in (torch.compile(model), reference):
            each(torch.arange(192.0).view(4, 6, 8).sin()).square().mean().backward()
        assert_same_gradients(model, reference)
        regions = [x for x in targets(model) if isinstance(x, Region)]
        sums = [x for x in autopar.get_plan(model).usage.collectives if x.module.endswith(".3")]
        assert len(regions) == 4 <= len(sums)
        assert 0 < counted()["stats"]["unique_graphs"] <= 3

    on_ranks(2, check, timeout=500)


def test_twin_weights_get_their_own_gradients_and_an_unused_head_none():
    def forward(self, x):
        h = (self.a(x) + self.b(x)).tanh()
        return {"loss": h.square().mean(), "other": self.idle(h).sin().exp()}

    def check():
        model, reference = pair(
            lambda: Lambda(forward, **{name: nn.Linear(4, 4, bias=False) for name in ("a", "b", "idle")}), compile=True
        )
        for each in (model, reference, model, reference):
            each(torch.arange(12.0).view(3, 4).cos())["loss"].backward()
        assert_same_gradients(model, reference)
        assert model.idle.weight.grad is None and sum(isinstance(x, Region) for x in targets(model)) == 2

    on_ranks(1, check, timeout=300)


@pytest.mark.parametrize("strategy", ["1d", slow("dp")])
def test_a_backward_pass_from_an_inner_result_leaves_the_later_layers_without_gradients(strategy):
    def forward(self, x):
        features = self.body(x).tanh().exp()
        return self.head(features).sin().exp(), features

    def build():
        return Lambda(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 4))

    def check():
        model, reference = pair(build, 2, strategy=strategy, compile=True)
        for result in (1, 0):
            for each in (model, reference):
                each(torch.arange(16.0).view(4, 4).cos())[result].square().sum().backward()
            assert_same_gradients(model, reference)
            assert (model.head.weight.grad is None) == (result == 1)
        assert sum(isinstance(x, Region) for x in targets(model)) == 1

    on_ranks(2, check, timeout=300)


def test_changing_lengths_are_compiled_once():
    def build():
        return nn.Sequential(
            nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), Lambda(lambda x: x.flatten(0, 1).cos()))
        )

    def check():
        shard = torch.distributed.tensor.Shard
        model, reference = pair(build, (2,), pins={"0.0.weight": [shard(0)], "0.2.weight": [shard(1)]}, compile=True)
        compiled = []
        for length in (5, 3, 9, 6, 9, 9, 9, 9, 14, 5):
            x = torch.arange(8.0 * length).view(2, length, 4).cos()
            for each in (model, reference):
                each(x).square().sum().backward()
            assert_same_gradients(model, reference)
            assert any(isinstance(x, Region) for x in targets(model))
            compiled.append(counted()["stats"]["unique_graphs"])
        assert compiled == [1] + [2] * 9
        assert any(each.kind == "all_reduce" for each in autopar.get_plan(model).collectives)

    on_ranks(2, check, timeout=300)


@pytest.mark.parametrize(
    ("build", "rows", "mesh", "options"),
    [
        slow(llama, 4, (2,), {"strategy": "dp"}),
        (llama, 4, (2,), {"strategy": "zero3"}),
        slow(llama, 4, (2,), {"strategy": "sp", "recompute": True}),
        slow(llama, 4, (2,), {"strategy": "cp"}),
        slow(llama, 5, (2,), {"strategy": "pipeline", "microbatches": 4}),
        slow(llama, 4, (2, 2), {"strategy": "2d"}),
        slow(partial(gpt2, n_embd=24, n_head=3), 4, (4,), {"strategy": "1d"}),
        slow(gpt2, 1, (2, 2), {"strategy": ("zero2", "1d")}),
    ],
    ids=["dp", "zero3", "sp recomputed", "cp", "pipeline", "2d", "3 heads on 4", "1 row on 2 x 2"],
)
def test_compiled_training_matches_one_device(build, rows, mesh, options):
    def check():
        model, reference = pair(build, mesh, compile=True, **options)
        compiled = []
        for step, length in enumerate((12, 16, 20, 24, 12)):
            batch = text(step, rows=rows, length=length)
            loss = autopar.train_step(model, **batch)
            (expected := reference(**batch).loss).backward()
            assert_close(loss, expected)
            assert_same_gradients(model, reference)
            compiled.append(counted()["stats"]["unique_graphs"])
        assert 0 < compiled[1] == compiled[-1] and not counted()["graph_break"]
        model.zero_grad()
        reference.zero_grad()
        return train_both(model, reference, partial(text, rows=rows), steps=1)[0]

    shares = on_ranks(torch.Size(mesh).numel(), check, timeout=580)
    assert 0 < max(shares) < 0.8


@pytest.mark.sweep
def test_compiled_regions_come_back_from_the_cache_on_disk(tmp_path, monkeypatch):
    def check():
        train_both(*pair(llama, strategy="1d", compile=True), text, steps=2)
        return counted()["inductor"]["fxgraph_cache_hit"], counted()["inductor"]["fxgraph_cache_miss"]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    on_ranks(2, check, timeout=280)
    assert all(hits and not misses for hits, misses in on_ranks(2, check, timeout=280))
