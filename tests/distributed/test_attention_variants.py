"""flex_attention and variable-length attention, each as one operator."""

import dataclasses

import pytest
import torch
from common import SLOW
from harness import Meter, assert_close, on_ranks, pair, slow, train_both
from models import llama, text
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention

import autopar
from autopar.cost.hardware import Link
from autopar.engine.engine import engine_of
from autopar.runtime.kernels import flex as kernels

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def causal(row, head, query, key):
    return key <= query


def documents_mask(documents):
    def same(row, head, query, key):
        return documents[row, query] == documents[row][key]

    rows, length = documents.shape
    return create_block_mask(and_masks(causal, same), rows, None, length, length, "cpu", BLOCK_SIZE=4)


class Heads(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(6, heads * width) for heads in (4, 2, 2))
        self.slopes, self.out, self.width = nn.Parameter(torch.rand(4)), nn.Linear(4 * width, 6), width

    def split(self, x):
        return [each(x).unflatten(-1, (-1, self.width)) for each in self.projections]


class Flex(Heads):
    """It makes its mask itself, or takes one. It has learnt slopes, and uses the log of the sums."""

    attend = staticmethod(flex_attention)

    def forward(self, x, mask):
        def alibi(score, row, head, query, key):
            return score.tanh() - self.slopes[head] * (query - key)

        mask = mask if isinstance(mask, BlockMask) else documents_mask(mask)
        q, k, v = (each.transpose(1, 2) for each in self.split(x))
        y, aux = self.attend(q, k, v, alibi, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return self.out((y * aux.lse.sigmoid()[..., None]).transpose(1, 2).flatten(2))


class Spelt(Flex):
    """torch's flex_attention has no backward on a CPU, so the reference spells it out."""

    @staticmethod
    def attend(q, k, v, score_mod, mask, **options):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        places = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
        is_open = flex.create_mask(mask.mask_mod, *q.shape[:3], k.shape[2], "cpu")
        scores = score_mod(q @ k.mT / 2, *places).masked_fill(~is_open, -torch.inf)
        return scores.softmax(-1) @ v, flex.AuxOutput(scores.logsumexp(-1), None)


def batch(step, made=False):
    generator = torch.Generator().manual_seed(step)
    documents = (torch.rand(4, 9 + step, generator=generator) < 0.2).cumsum(1)
    return torch.randn(4, 9 + step, 6, generator=generator), documents_mask(documents) if made else documents


@pytest.mark.parametrize(
    ("mesh", "strategy", "made"),
    [
        ((2,), "dp", True),
        slow((2,), "1d", False),
        slow((3,), "cp", False),
        slow((2, 2, 2), ("zero3", "cp", "1d"), True),
    ],
)
def test_flex_attention_is_one_operator_with_one_devices_gradients(mesh, strategy, made):
    def check():
        model, reference = pair(Flex, mesh, strategy=strategy, recompute=strategy == "cp")
        with torch.no_grad():
            assert_close(model(*batch(0, made)), reference(*batch(0, made)))
        reference.__class__ = Spelt
        share, _ = train_both(model, reference, lambda step: batch(step, made))
        captures = engine_of(model).num_captures
        train_both(model, reference, lambda step: batch(3, made), steps=1)
        assert not autopar.get_plan(model).breaks and engine_of(model).num_captures == captures
        return share

    shares = on_ranks(torch.Size(mesh).numel(), check, timeout=300)
    assert max(shares) * len(shares) < 1.5


def test_a_transformers_model_with_flex_attention_is_one_graph():
    def check():
        model, reference = pair(lambda: llama(attn_implementation="flex_attention").eval(), strategy="dp")
        reference.set_attn_implementation("sdpa")
        for step in range(2):
            with torch.no_grad(), Meter() as ours:
                loss = model(**text(step)).loss
            with torch.no_grad(), Meter() as theirs:
                assert_close(loss, reference(**text(step)).loss)
        assert not autopar.get_plan(model).breaks
        return ours.flops / theirs.flops

    assert max(on_ranks(2, check)) <= 0.5


class Cached(Heads):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = create_block_mask(causal, None, None, 9, 9, "cpu")
        return flex_attention(*(each.transpose(1, 2) for each in self.split(x)), block_mask=self.mask, enable_gqa=True)


def test_a_mask_that_the_model_keeps_is_a_real_one():
    def check():
        model, reference = pair(Cached, strategy="dp")
        with torch.no_grad():
            for _ in range(3):
                assert_close(model(batch(0)[0]), reference(batch(0)[0]))
        assert not autopar.get_plan(model).breaks
        assert torch.equal(model.mask.to_dense(), reference.mask.to_dense())

    on_ranks(2, check)


class Compiled(Heads):
    attend = staticmethod(torch.compile(flex_attention))

    def forward(self, x, mask):
        q, k, v = (each.transpose(1, 2) for each in self.split(x))
        return self.attend(q, k, v, lambda score, row, head, *_: score * (1 + row + head), mask, enable_gqa=True)


def test_the_compiled_kernel_honours_listed_blocks_and_takes_a_ranks_offsets():
    def check():
        kernels._spelt_out = kernels.fused_flex  # the code path of a GPU
        model, reference = pair(lambda: Compiled(16), strategy="dp")
        diagonal = BlockMask.from_kv_blocks(torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int())
        x = torch.linspace(0, 99, 4 * 256 * 6).sin().view(4, 256, 6)
        with torch.no_grad():
            assert_close(model(x, diagonal), reference(x, diagonal))
        assert not autopar.get_plan(model).breaks

    on_ranks(2, check, timeout=500)


class Varlen(Heads):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, x, edges):
        from varlen_on_cpu import varlen_attn

        options = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}  # 2.11 has no such option
        attended = varlen_attn(*self.split(x), edges, edges, 40, 40, window_size=self.window, **options)
        return self.out(attended.flatten(1))


def packed(step):
    lengths = torch.tensor([0, 5, 19 + step, 0, 3, 9])
    return torch.randn(int(lengths.sum()), 6, generator=torch.Generator().manual_seed(step)), lengths.cumsum(0).int()


@pytest.mark.parametrize(("mesh", "strategy"), [((3,), "dp"), slow((2,), "1d"), slow((4, 2), ("dp", "1d"))])
def test_varlen_attention_splits_tokens_and_heads(mesh, strategy):
    def check():
        import varlen_on_cpu  # noqa: F401

        slow_link = dataclasses.replace(SLOW, inside=Link(1e-5, 1e5))

        for window in ((-1, 0), (-1, -1), (2, 3), (4, 0)):
            model, reference = pair(lambda window=window: Varlen(window), mesh, strategy=strategy, hardware=slow_link)
            share, _ = train_both(model, reference, packed, steps=3 if window == (-1, 0) else 1)
            plan = autopar.get_plan(model)
            assert not plan.breaks and not plan.unsplit
            assert ("needed keys" in str(plan.optimizations)) == ("dp" in strategy)
        return share

    shares = on_ranks(torch.Size(mesh).numel(), check, timeout=300)
    assert max(shares) * len(shares) < 1.5
