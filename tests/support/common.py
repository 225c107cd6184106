"""What tests with ranks and tests without them share."""

import dataclasses
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import autopar
from autopar.cost.presets import PRESETS

SAVED = Path(__file__).parents[1] / "saved"
SLOW = dataclasses.replace(PRESETS["cpu"], flops=1e8)
HOSTILE = "<img src=x onerror=document_write(1)>[red]\x1b[2J"


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def rows(step):
    return (torch.arange(48.0).view(6, 8).sin() + step,)


def hostile_plan():
    return autopar.make_plan(nn.Sequential(OrderedDict({HOSTILE: nn.Linear(8, 4)})), 2, rows(0), strategy="1d")


def least_memory(model, mesh, batch, /, **options):
    with pytest.raises(
        autopar.AutoparError, match=r"No plan fits.*(optimizer state|activations).*would help: more ranks"
    ) as caught:
        autopar.make_plan(model, mesh, batch, memory_limit=1000, **options)
    return int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])


def build_both(build, seed=33):
    torch.manual_seed(33)
    reference = build()
    torch.manual_seed(seed)
    build()
    afterwards = torch.get_rng_state()
    torch.manual_seed(seed)
    with autopar.lazy_init():
        return build(), reference, afterwards
