"""Faults that users of parallel training tools hit, each with the batch split and with the features split."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_close, on_ranks, pair, train_both, whole
from models import Lambda
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import autopar


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def after_linear(function, rows=4, outputs=6):
    return lambda: Lambda(lambda m, x: function(m.layer(x)), layer=nn.Linear(5, outputs)), (randn(rows, 5),)


def valid_labels(*counts):
    return torch.cat([(torch.arange(8) % 6).masked_fill(torch.arange(8) >= count, -100) for count in counts])


def attention(heads, key_heads=None, interleaved=False, norms=False, biased=False):
    def forward(m, x):
        qkv = m.qkv(x)
        if interleaved:
            q, k, v = qkv.unflatten(-1, (heads, 3, 4)).unbind(-2)
        else:
            q, k, v = (part.unflatten(-1, (-1, 4)) for part in qkv.split([4 * heads, 4 * shared, 4 * shared], -1))
        q, k = (m.q_norm(q), m.k_norm(k)) if norms else (q, k)
        bias = torch.arange(heads).view(-1, 1, 1) * -0.3 * torch.arange(5.0) if biased else None
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), bias, enable_gqa=True)
        gate, up = m.gate_up(y.transpose(1, 2).flatten(2)).chunk(2, -1)
        return m.down(F.silu(gate) * up)

    def build():
        layers = {
            "qkv": nn.Linear(8, 4 * (heads + 2 * shared)),
            "gate_up": nn.Linear(4 * heads, 20),
            "down": nn.Linear(10, 8),
        }
        return Lambda(forward, q_norm=nn.RMSNorm(4), k_norm=nn.LayerNorm(4), **layers)

    shared = key_heads or heads
    return build, (randn(4, 5, 8),)


WEIGHTS = torch.tensor([1.0, 10, 1, 1, 1, 1])
CASES = {
    "0 and 7 valid labels": after_linear(lambda y: F.cross_entropy(y, valid_labels(0, 7)), rows=16),
    "1 and 7 valid labels": after_linear(lambda y: F.cross_entropy(y, valid_labels(1, 7)), rows=16),
    "class weights and smoothing": after_linear(
        lambda y: F.cross_entropy(y, torch.tensor([0, 0, 1, 1]), WEIGHTS, label_smoothing=0.1)
    ),
    "a second term on the logits": after_linear(
        lambda y: F.cross_entropy(y, torch.arange(4)) + y.logsumexp(1).square().mean()
    ),
    "mean of 3 x 4": after_linear(torch.mean, rows=3, outputs=4),
    "mean of 1 x 4": after_linear(torch.mean, rows=1, outputs=4),
    "winner on the last shard": after_linear(
        lambda y: (z := y + torch.arange(24).view(4, 6)).max() * z.argmax() + z.max(0).values.sum() * z.argmax(1).sum()
    ),
    "shared Q and K norms": attention(4, norms=True),
    "QKV interleaved by head": attention(4, interleaved=True),
    "4 heads with 1 KV head": attention(4, 1),
    "3 heads with a bias": attention(3, biased=True),
    "padding_idx": (lambda: nn.Embedding(8, 4, padding_idx=1), (torch.tensor([[1, 5], [5, 1]]),)),
    "BatchNorm on 3 + 2 rows": (
        lambda: nn.Sequential(nn.Conv1d(3, 4, 2, bias=False), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)),
        (randn(5, 3, 4),),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_one_device(name):
    def check():
        build, batch = CASES[name]
        by_rows = [{"pins": {"weight": [Shard(0)]}}] * (name == "padding_idx")
        for options in [{"strategy": "dp"}, {"strategy": "1d"}, *by_rows]:
            model, reference = pair(build, (2,), **options)
            assert train_both(model, reference, lambda step: batch)[0] < 0.76
            assert autopar.get_plan(model).collectives
            for parameter in model.parameters():
                copies = [None, None]
                dist.all_gather_object(copies, whole(parameter).detach())
                assert torch.equal(*copies)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "1d"])
def test_sums_of_sharded_inputs_are_exact(strategy):
    def check():
        mesh = init_device_mesh("cpu", (2,))
        for function, x, expected in [
            (lambda x: x.sum() + 10, torch.arange(10), torch.tensor(55)),
            (lambda x: x.sum(dtype=torch.float32), torch.tensor([1, 2**-10]).bfloat16(), torch.tensor(1.0009765625)),
        ]:
            model = autopar.autoparallelize(Lambda(function), mesh, strategy=strategy)
            assert_close(model(distribute_tensor(x, mesh, [Shard(0)])), expected, tolerance=0)

    on_ranks(2, check)
