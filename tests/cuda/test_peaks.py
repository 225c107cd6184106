"""The plan's peak against the allocator's. `benchmarks/memory.py predict` has larger models."""

from functools import partial

import pytest
import torch
from harness import adamw, on_ranks, slow
from models import gpt2, llama, text
from sixteen_bits import autocast, on_card

import autopar

pytestmark = pytest.mark.cuda
LLAMA = partial(llama, hidden_size=128, intermediate_size=256, use_cache=False)


@pytest.mark.parametrize(
    ("build", "options", "dtype"),
    [
        (LLAMA, {"strategy": "zero3", "recompute": True}, torch.bfloat16),
        slow(LLAMA, {"strategy": "dp"}, None),
        slow(LLAMA, {"strategy": "cp"}, torch.bfloat16),
        slow(LLAMA, {"strategy": "zero3", "offload": True}, None),
        slow(partial(gpt2, n_embd=128, use_cache=False), {"strategy": "1d"}, torch.float16),
    ],
)
def test_the_predicted_peak_is_the_allocators(build, options, dtype):
    def check():
        model = autopar.autoparallelize(build(), hardware="h100", **options)
        optimizer, batch = adamw(model), on_card(text(0, rows=8, length=32, padded=False))
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            with autocast(dtype):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_allocated(), autopar.get_plan(model).peak_bytes

    measured, predicted = max(on_ranks(2, check))
    assert predicted == pytest.approx(measured, rel=0.05)
