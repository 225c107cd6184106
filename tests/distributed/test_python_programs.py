"""Generated models, which try to tell a capture from a real call, beside their unwrapped selves."""

import warnings

import pytest
import torch.distributed as dist
from harness import on_ranks, slow
from python_programs import SNIPPETS, check, write

PER_BATCH = 100
ONCE_FAULTY = [1035, 1301, 1842]  # seeds whose snippets have gone wrong only together


def faults_in(seeds, folder):
    faults, num_graphs = [], 0
    for seed in seeds:
        try:
            with warnings.catch_warnings(action="ignore"):
                num_graphs += check(seed, folder / str(dist.get_rank()), strategy=("dp", "zero3", "1d")[seed % 3])
        except Exception as error:
            faults.append(f"{seed} {write(seed)[1]}: {type(error).__name__}: {str(error)[:300]}")
    return faults, num_graphs


def test_each_snippet_by_itself(tmp_path):
    faults, num_graphs = on_ranks(1, faults_in, range(len(SNIPPETS)), tmp_path, timeout=400)[0]
    assert not faults, "\n".join(faults)
    assert num_graphs > len(SNIPPETS) / 4


def test_custom_functions_on_two_ranks(tmp_path):
    seeds = [seed for seed, name in enumerate(SNIPPETS) if name.startswith("backward")]
    for faults, _ in on_ranks(2, faults_in, seeds + ONCE_FAULTY, tmp_path):
        assert not faults, "\n".join(faults)


@pytest.mark.parametrize("batch", [slow(number) for number in range(30)])
def test_many_programs(batch, tmp_path):
    """A capture is the same on any number of ranks, so every tenth batch has two."""
    seeds = range(1000 + PER_BATCH * batch, 1000 + PER_BATCH * (batch + 1))
    for faults, num_graphs in on_ranks(1 + (batch % 10 == 0), faults_in, seeds, tmp_path, timeout=900):
        assert not faults, "\n".join(faults)
        assert num_graphs > 0
