"""Causal attention for the later queries of a sequence, in fp32, where CUDA has no FlashAttention."""

from functools import partial

import pytest
import torch
from harness import assert_close, on_ranks, slow
from models import answers, llama
from sixteen_bits import assert_close_gradients, go_back, on_card, pair_on_card
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from autopar.runtime.kernels.attention import attention

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "options",
    [{"strategy": "dp"}, slow({"strategy": "dp", "recompute": True}), slow({"strategy": "zero3", "compile": True})],
    ids=str,
)
def test_torchs_own_counter_can_count_a_step_with_shared_prompts(options):
    def check():
        model, reference = pair_on_card(partial(llama, use_cache=False), **options)
        batch, losses, flops = on_card(answers(0)), [], []
        for each in (model, reference):
            go_back(each, batch, None)
            with FlopCounterMode(display=False) as counter:
                losses.append(go_back(each, batch, None))
            flops.append(counter.get_total_flops())
        assert_close(*losses)
        assert_close_gradients(model, reference, None)
        return flops[0] / flops[1]

    passes = 4 / 3 if options.get("recompute") else 1
    assert 0 < max(on_ranks(2, check, timeout=240)) < 0.6 * passes


def test_grouped_heads_have_the_first_and_second_derivatives_of_the_whole_sequence():
    def derivatives(attend, inputs):
        result = attend(*inputs)
        first = torch.autograd.grad(result.square().sum(), inputs, retain_graph=True)
        again = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
        return result, *first, *torch.autograd.grad(sum(x.square().sum() for x in again), inputs)

    def whole(query, key, value):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)[:, :, 7:]

    def later(query, key, value):
        return attention(query[:, :, 7:], key, value, None, 0.0, True, scale=None, first_query=7)

    def check():
        torch.manual_seed(0)
        inputs = [torch.randn(2, heads, 12, 8, device="cuda", requires_grad=True) for heads in (4, 2, 2)]
        for actual, expected in zip(derivatives(later, inputs), derivatives(whole, inputs), strict=True):
            assert_close(actual, expected)

    on_ranks(1, check)
