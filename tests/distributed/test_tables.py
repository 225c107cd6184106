"""Embedding tables that stay where they are, sparse gradients, and sparse inputs."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Meter, assert_close, assert_same_gradients, assert_same_state, on_ranks, pair, slow, train_both
from models import Lambda
from torch import nn
from torch.distributed.tensor import Shard

import autopar
from autopar import AutoparError

ROWS, WIDTH, BATCH = 5000, 16, 8


def recommender(sparse=True, mode="sum"):
    def forward(self, indices, offsets, items, clicks):
        features = torch.cat([self.history(indices, offsets), self.item(items)], 1)
        return F.binary_cross_entropy_with_logits(self.top(features)[:, 0], clicks)

    history = nn.EmbeddingBag(ROWS, WIDTH, mode=mode, sparse=sparse, padding_idx=7)
    return Lambda(forward, history=history, item=nn.Embedding(ROWS, WIDTH, sparse=sparse), top=nn.Linear(2 * WIDTH, 1))


def clicks(step, batch=BATCH):
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(0, 40, (batch,), generator=generator)
    indices = torch.randint(60, (int(lengths.sum()),), generator=generator) ** 2 + 7
    return (
        indices,
        lengths.cumsum(0) - lengths,
        torch.randint(ROWS, (batch,), generator=generator),
        torch.rand(batch, generator=generator),
    )


class Optimizers:
    """One for the tables, and one for the rest."""

    def __init__(self, model, for_tables=lambda tables: torch.optim.SparseAdam(tables, lr=0.05, eps=1e-3)):
        self.both = for_tables([model.history.weight, model.item.weight]), torch.optim.SGD(model.top.parameters(), 0.1)

    def step(self):
        for each in self.both:
            each.step()

    def zero_grad(self):
        for each in self.both:
            each.zero_grad()


def pins(dim):
    return {"pins": {"history.weight": [Shard(dim)], "item.weight": [Shard(dim)]}}


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((3,), pins(0)),
        ((2,), pins(1)),
        ((2,), {"strategy": "dp"}),
        ((2,), {"strategy": "zero3", "recompute": True}),
        slow((2, 2), {"strategy": ("dp", "1d")}),
        slow((2, 2), {"strategy": "2d"}),
        slow((2,), pins(0) | {"compile": True}),
    ],
    ids=str,
)
def test_sparse_gradients_stay_sparse(mesh, options):
    def check():
        model, reference = pair(lambda: recommender(mode="mean"), mesh, **options)
        return train_both(model, reference, clicks, steps=4, optimizer=Optimizers)[1]

    sent = max(on_ranks(math.prod(mesh), check, timeout=300))
    if "strategy" not in options:  # a few pooled vectors, forward and backward
        assert 0 < sent < 10 * BATCH * WIDTH * 4
    elif options["strategy"] == "dp":  # the rows that were looked up
        assert sent < ROWS * WIDTH * 4 / 20


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_only_pooled_vectors_travel_for_dense_tables_too(mode):
    def check():
        return train_both(*pair(lambda: recommender(False, mode), strategy="1d"), clicks)[1]

    assert 0 < max(on_ranks(2, check)) < 10 * BATCH * WIDTH * 4


@pytest.mark.parametrize("options", [{"strategy": "1d"}, {"strategy": "dp"}, {"strategy": "zero1"}], ids=str)
def test_a_script_can_use_a_sparse_gradient_as_on_one_device(options, tmp_path):
    def script(model, optimizers):
        with model.no_sync() if hasattr(model, "no_sync") else torch.enable_grad():
            model(*clicks(0)).backward()
        model(*clicks(1)).backward()
        grad = model.history.weight.grad
        assert grad.is_sparse and grad.layout == torch.sparse_coo
        grad.mul_(0.5)
        model.item.weight.grad._values().clamp_(-0.01, 0.01)
        seen = grad.coalesce().indices(), grad.coalesce().values(), grad.to_dense().norm()
        optimizers.step()
        optimizers.zero_grad()
        return seen

    def check():
        model, reference = pair(recommender, **options)
        for kind in (torch.optim.SparseAdam, torch.optim.Adagrad, lambda x, lr: torch.optim.SGD(x, lr, momentum=0.9)):
            ours, theirs = (Optimizers(x, lambda tables, kind=kind: kind(tables, lr=1e-3)) for x in (model, reference))
            for _ in range(2):
                for actual, expected in zip(script(model, ours), script(reference, theirs), strict=True):
                    assert_close(actual, expected)
            assert_same_state(model, reference)
        ours, theirs = Optimizers(model), Optimizers(reference)
        script(model, ours), script(reference, theirs)
        autopar.save(tmp_path, model, ours.both[0])
        model, _ = pair(recommender, strategy="dp")
        autopar.load(tmp_path, model, (ours := Optimizers(model)).both[0])
        script(model, ours), script(reference, theirs)
        assert_same_state(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "zero3"])
def test_local_batches_average_sparse_gradients(strategy):
    def check():
        model, reference = pair(recommender, strategy=strategy, batch="local")
        ours, theirs = Optimizers(model), Optimizers(reference)
        for step in range(2):
            with model.no_sync():
                model(*clicks(step + dist.get_rank())).backward()
            model(*clicks(9 + dist.get_rank())).backward()
            for seed in (step, step + 1, 9, 10):
                (reference(*clicks(seed)) / 2).backward()
            assert_same_gradients(model, reference)
            for each in (ours, theirs):
                each.step()
                each.zero_grad()
        assert_same_state(model, reference)

    on_ranks(2, check)


def test_a_pipeline_keeps_gradients_sparse():
    def check():
        model, reference = pair(recommender, strategy="pipeline", microbatches=2)
        assert_close(autopar.train_step(model, *clicks(0)), loss := reference(*clicks(0)))
        loss.backward()
        assert_same_gradients(model, reference)
        for each in (model, reference):
            Optimizers(each).step()
        assert_same_state(model, reference)
        for each in (model, reference):
            each.zero_grad()
            each(*clicks(1)).backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)


def test_bad_bags_are_refused():
    def check():
        model = autopar.autoparallelize(recommender(), (2,), **pins(0))
        indices, *rest = clicks(0)
        with pytest.raises(IndexError, match="out of range"):
            model(indices + ROWS, *rest)
        model = autopar.autoparallelize(recommender(), batch="per_rank")
        own = torch.arange(4) + dist.get_rank()
        with pytest.raises(AutoparError, match="offsets"):
            model(own, torch.arange(4), own, own.float())

    on_ranks(2, check)


def adjacency(seed, nodes=12):
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(nodes, nodes, generator=generator) - 0.7).relu().to_sparse()


def graph_network(product, held=None):
    def forward(self, x, matrix=None):
        matrix = self.matrix if matrix is None else matrix
        return self.second(product(matrix, self.first(x)).relu()).square().mean()

    model = Lambda(forward, first=nn.Linear(8, 32), second=nn.Linear(32, 32))
    model.register_buffer("matrix", held)
    return model


def test_sparse_inputs_and_buffers_are_split_by_rows():
    def check():
        products = (
            torch.sparse.mm,
            torch.spmm,
            lambda a, x: F.linear(a, x.T, x[0]),
            lambda a, x: a.to(x.device) @ x if a.layout != torch.strided else None,
        )
        for product, convert in zip(products, itertools.cycle([lambda x: x, torch.Tensor.to_sparse_csr])):
            for held in (None, convert(adjacency(0))):

                def batch(step, held=held, convert=convert):
                    nodes = 12 + step * (held is None)
                    x = torch.linspace(-1, 1, nodes * 8).view(nodes, 8).sin()
                    return (x, convert(adjacency(step, nodes))) if held is None else (x,)

                torch.manual_seed(0)
                model, reference = graph_network(product, held), graph_network(product, held)
                reference.load_state_dict(model.state_dict())
                autopar.autoparallelize(model, strategy="dp")
                share, _ = train_both(model, reference, batch)
                assert share < 0.6 and not autopar.get_plan(model).breaks

    on_ranks(2, check)


def test_any_other_use_of_a_sparse_tensor_runs_in_python(tmp_path):
    def check():
        product = lambda a, x: torch.sparse.mm(torch.sparse.softmax(a.t(), 1), x) + a.to_dense() @ x  # noqa: E731
        model, reference = pair(lambda: graph_network(product, adjacency(0)), strategy="dp")
        with Meter():
            share, _ = train_both(model, reference, lambda step: (torch.ones(12, 8).cumsum(0).sin(),))
        assert share < 0.7 and "sparse tensor" in autopar.get_plan(model).breaks[0][1]
        autopar.save(tmp_path, model)
        other, _ = pair(lambda: graph_network(product, adjacency(1)), strategy="zero3")
        autopar.load(tmp_path, other)
        assert_same_state(other, reference)

    on_ranks(2, check)


def test_verify_takes_sparse_gradients():
    assert autopar.verify(recommender, 2, clicks(0), strategy="1d").ok
