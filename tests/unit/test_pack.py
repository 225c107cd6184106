"""The packing passes and the host's arrangement of a batch. None needs a process group."""

import re
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Lambda, chat, llama
from torch import nn

import autopar
from autopar.planner.packing import TITLE
from autopar.runtime.packing.bins import capacity, fill_bins

IDS = torch.arange(12).view(2, 6) % 7
SHOWN = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]).bool()
LABELS = IDS.masked_fill(~SHOWN | (torch.arange(6) < 2), -100)


def steps(plan):
    """The printed graph's operators, less those that only rearrange."""
    lines = str(plan.sharded_graphs[0]).splitlines()[len(plan.sharded_graphs[0].inputs) :]
    kept = (line for line in lines if not re.search(r"reshape|transpose|reshard|check_indices|full\(|^return", line))
    return "\n".join(re.sub(r"%\d+: | R(?= =)|(?<=\w)\(.*|(?<=lazy) .*", "", line) for line in kept)


def assert_steps(model, inputs, expected, **options):
    assert steps(autopar.make_plan(model, (1,), inputs, **options)) == textwrap.dedent(expected).strip()


def tiny(returns_logits):
    def forward(self, ids, shown, labels):
        heads = self.table(ids).unflatten(-1, (2, 2)).transpose(1, 2)
        seen = F.scaled_dot_product_attention(heads, heads, heads, shown[:, None, None])
        logits = self.head(seen.transpose(1, 2).flatten(2))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": loss, "logits": logits} if returns_logits else loss

    return Lambda(forward, table=nn.Embedding(7, 4), head=nn.Linear(4, 30, bias=False))


def test_attention_runs_on_the_shown_tokens_and_the_head_on_the_labelled_ones():
    expected = """
        i64[<tokens0>, 1] = take
        f32[<tokens0>, 1, 4] = embedding
        f32[<tokens0>, 2, 1, 2] = packed_attention
        f32[<tokens1>, 2, 1, 2] = take
        f32[<tokens1>, 1, 30] = linear
        i64[<tokens1>, 1] = take
        f32[<tokens1>] = cross_entropy
        f32[<tokens1>] = mul
        f32[] = sum
    """
    assert_steps(tiny(False), (IDS, SHOWN, LABELS), expected)


def test_returned_logits_get_a_dense_head_that_runs_only_if_they_are_read():
    """The limit leaves no room for a copy of the weights, so the padding is computed in the call."""
    expected = """
        f32[2, 6, 4] = embedding
        f32[2, 1, 1, 6] = where
        f32[2, 2, 6, 2] = scaled_dot_product_attention
        f32[<tokens0>, 1, 4] = take
        f32[<tokens0>, 1, 30] = linear
        i64[<tokens0>, 1] = take
        f32[<tokens0>] = cross_entropy
        f32[] = sum
        f32[2, 6, 30] = lazy
            f32[2, 6, 30] = linear
    """
    assert_steps(tiny(True), (IDS, SHOWN, LABELS), expected, memory_limit=16_000)


def test_a_constant_factor_moves_to_a_linears_narrow_side():
    model = Lambda(lambda self, x: (self.up(x) * 2).sum(), up=nn.Linear(2, 8, bias=False))
    assert_steps(model, (torch.ones(3, 2),), "f32[3, 8] = scaled_linear\nf32[] = sum")


def test_a_batch_on_the_meta_device_is_planned_dense():
    batch = {name: x.to("meta") for name, x in chat(0).items() if name != "attention_mask"}
    (outcome,) = (each for each in autopar.make_plan(llama(), (2,), batch).optimizations if each.name == TITLE)
    assert not outcome.applied and "no values" in outcome.detail


@pytest.mark.parametrize(
    ("lengths", "num_bins", "fullest"), [([9, 9, 1, 1], 2, 10), ([3, 3, 2, 2, 2], 2, 6), ([5], 3, 5), ([4] * 6, 3, 8)]
)
def test_bins_are_as_even_as_the_sequences_allow(lengths, num_bins, fullest):
    by_rows = np.arange(len(lengths)) // -(-len(lengths) // num_bins)
    bins = fill_bins(np.array(lengths), num_bins, by_rows)
    assert np.bincount(bins, lengths).max() == fullest
    assert len(set(lengths)) > 1 or (bins == by_rows).all()


def test_counts_are_rounded_to_few_shapes_at_little_cost():
    loads = range(4096, 8192)
    sizes = [capacity(load, 10_000, 2) for load in loads]
    assert all(load <= size < 1.02 * load and size % 2 == 0 for load, size in zip(loads, sizes, strict=True))
    assert len(set(sizes)) == 65 and capacity(999, 999, 1) == 999 and capacity(0, 8, 2) == 4
