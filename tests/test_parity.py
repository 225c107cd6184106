import functools

import pytest
from harness import parity
from models import MODELS, gpt2, llama, text


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("mesh", "strategy", "share"),
    [((2,), "dp", 1.2), ((2,), "1d", 1.2), ((2,), "auto", None), ((2, 2), ("dp", "1d"), 1.2)],
    ids=str,
)
def test_transformers_match_one_device(name, mesh, strategy, share):
    parity(*MODELS[name], mesh, share, strategy=strategy)
