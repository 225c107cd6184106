"""Ring attention: its schedule, its masks, and the search's choice between it and the exchange of heads."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from common import SLOW
from harness import Memory, assert_same_gradients, on_ranks, pair, parity, slow, train_both
from models import llama, text
from torch import nn

import autopar
from autopar import _torch
from autopar.cost.hardware import Link
from autopar.runtime.kernels.ring_schedule import Tile, own_tiles, steps_of

RING = "ring attention"
# Each takes a column of the queries' positions, a row of the keys', and each token's document.
MASKS = {
    "causal": None,
    "open": None,
    "window": lambda q, k, doc: (k <= q) & (k > q - 5),
    "documents": lambda q, k, doc: (k <= q) & (doc[:, None, :, None] == doc[:, None, None, :]),
    "both ways": lambda q, k, doc: doc[:, None, :, None] == doc[:, None, None, :],
    "padding": lambda q, k, doc: (doc > 0)[:, None, None, :],
    "blind rows": lambda q, k, doc: (k < q - 3) & (doc[:, None, :, None] > 0),
    "bias": lambda q, k, doc: -(q - k).abs().double() / 4,
    "swamping": lambda q, k, doc: (k >= q) * torch.tensor(-1e30, dtype=torch.float64),
}


class Attention(nn.Module):
    """Three query heads share one key head, so the heads cannot be exchanged."""

    def __init__(self, mask, value_width=4):
        super().__init__()
        self.mask = mask
        self.projections = nn.ModuleList(nn.Linear(6, size).double() for size in (12, 4, value_width))

    def forward(self, x, documents):
        heads = zip(self.projections, (3, 1, 1), strict=True)
        q, k, v = (each(x).unflatten(-1, (count, -1)).transpose(1, 2) for each, count in heads)
        positions, rule = torch.arange(x.shape[1]), MASKS[self.mask]
        mask = rule and rule(positions[:, None], positions[None], documents)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.mask == "causal", enable_gqa=True)


def sequences(step, length=23):
    generator = torch.Generator().manual_seed(step)
    starts = torch.rand(2, length + step, generator=generator) < 0.15
    return torch.randn(2, length + step, 6, generator=generator, dtype=torch.float64), starts.cumsum(1)


def attentions(plan):
    nodes = [node for graph in plan.sharded_graphs for node in graph.nodes if hasattr(node, "signature")]
    return [node.sharding for node in nodes if "attention" in node.signature.target.__name__]


@pytest.mark.parametrize("size", range(1, 10))
def test_the_schedule_covers_a_causal_mask_once_and_evenly(size):
    tiles = [[Tile(range(4), range(4 * (j <= i)), i == j) for j in range(size)] for i in range(size)]
    seen, loads = [], [0] * size
    for rank in range(size):
        work = [(rank, rank, tile) for tile in itertools.chain(*own_tiles(tiles[rank][rank]))]
        for distance, tasks in steps_of(tiles).items():
            ranks = rank, (rank - distance) % size
            work.append((*(ranks[::-1] if tasks[rank].borrows_queries else ranks), tasks[rank].tile))
        for i, j, tile in work:
            pairs = [(4 * i + q, 4 * j + k) for q in tile.queries for k in tile.keys if k <= q or not tile.causal]
            seen, loads[rank] = seen + pairs, loads[rank] + len(pairs)
    assert sorted(seen) == [(q, k) for q in range(4 * size) for k in range(q + 1)]
    assert len(set(loads)) == 1


@pytest.mark.parametrize("ranks", [slow(2), 3, slow(4), slow(8)])
def test_every_mask_matches_one_device(ranks):
    def check():
        for number, mask in enumerate(MASKS):
            model, reference = pair(lambda mask=mask, odd=number % 2: Attention(mask, 4 + odd), strategy="cp")
            train_both(model, reference, sequences, steps=3 if number < 1 else 1)
            assert [each.method for each in attentions(autopar.get_plan(model))] == [RING], mask
        model, reference = pair(lambda: Attention("causal"), strategy="cp")
        train_both(model, reference, lambda step: sequences(step, 2), steps=1)  # some ranks have no token

    on_ranks(ranks, check, timeout=300)


@pytest.mark.parametrize("ranks", [slow(2), slow(3), 4, slow(8)])
def test_causal_work_is_even_and_no_rank_holds_all_keys(ranks):
    def check():
        found = {}
        for mask in ("causal", "window"):
            model, reference = pair(lambda mask=mask: Attention(mask), strategy="cp")
            found[mask] = train_both(model, reference, lambda step: sequences(0, 96), steps=1)
            with Memory() as memory:
                model(*sequences(0, 96))
            assert memory.shapes.isdisjoint([(2, 1, 96, 4), (2, 96, 4), (2, 96, 1, 4)])
        return found

    results = on_ranks(ranks, check)
    shares = [each["causal"][0] for each in results]
    assert max(shares) <= 1.1 * min(shares)
    assert sum(shares) < 0.8  # one device's count takes in what the mask closes
    assert sum(each["window"][1] for each in results) < sum(each["causal"][1] for each in results)


def test_second_derivatives_and_recomputation():
    def check():
        model, reference = pair(lambda: Attention("documents", 5), strategy="cp", recompute=True)
        for each in (model, reference):
            x, documents = sequences(0)
            grad = torch.autograd.grad(each(x.requires_grad_(), documents).sin().sum(), x, create_graph=True)[0]
            grad.square().sum().backward()
        assert_same_gradients(model, reference, tolerance=1e-9)

    on_ranks(2, check)


@pytest.mark.parametrize("options", [{"recompute": True}, slow({"compile": True})])
def test_a_llama_on_changing_lengths(options):
    def batch(step):
        return text(step, rows=1, length=20 + 3 * step, padded=False)

    # The share allows for a recomputed block, and the deadline for Inductor with a cold cache.
    parity(lambda: llama(num_key_value_heads=1), batch, (2,), share=1.35, deadline=400, strategy="cp", **options)


def test_the_search_chooses_the_ring_the_heads_or_both():
    def chosen(mesh, heads, hardware):
        with torch.device("meta"):
            model = llama(num_hidden_layers=1, num_attention_heads=8, num_key_value_heads=heads, hidden_size=256)
        plan = autopar.make_plan(model, mesh, text(0, 1, 4096, padded=False), strategy="cp", hardware=hardware)
        assert RING in plan.explain("model.layers.0.self_attn")
        (sharding,) = attentions(plan)
        return sharding.method, [split.factor for split in sharding.splits]

    hiding = dataclasses.replace(SLOW, overlap=0.95, inside=Link(1e-5, 1e6))
    assert chosen((4,), 8, "cpu") == ("", ["lead0"])
    assert chosen((4,), 2, "cpu") == chosen((4,), 1, hiding) == (RING, ["l"])
    method, factors = chosen((4, 4), 4, "cpu")
    assert (method, sorted(factors)) == (RING, ["kv", "l"])


@pytest.mark.parametrize("mesh", [(2, 2), slow((4, 2))])
def test_the_ring_beside_the_exchange_of_heads(mesh):
    parity(llama, lambda step: text(step, rows=1, length=32, padded=False), mesh, share=1.1, strategy="cp")


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_the_gpu_kernels_take_a_tiles_arguments(kernel):
    """On the meta device, so this checks shapes alone."""
    q, k = (torch.empty(2, 4, length, 16, device="meta", dtype=torch.bfloat16) for length in (21, 13))
    mask = torch.empty(2, 1, 21, 13, device="meta", dtype=q.dtype) if kernel == "efficient" else None
    out, log_sum = _torch.attention_forward(kernel, q, k, k, mask, False, 1 / math.sqrt(16))
    assert (out.shape, log_sum.shape) == (q.shape, q.shape[:3])
    grads = _torch.attention_backward(kernel, out, q, k, k, out, log_sum, mask, False, 0.25)
    assert [x.shape for x in grads] == [q.shape, k.shape, k.shape]
