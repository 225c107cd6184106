"""A step's peak memory over one rank's share of the logits, for a small Llama with a large vocabulary."""

import dataclasses

import common
import torch.distributed as dist
from cases import Regime

REGIME = Regime(64, 32000, 16, 256, layers=2)
TRIAL = dataclasses.replace(REGIME, rows=2, length=16)
CHANGING = dataclasses.replace(REGIME, lengths=8)
# Options, and the regimes of the steps before the one that is measured.
CASES = {
    "fixed shapes": ({}, [REGIME] * 2),
    "after a trial batch": ({}, [TRIAL, REGIME]),
    "a trial batch between": ({}, [REGIME, TRIAL, CHANGING]),
    "changing shapes": ({}, [CHANGING] * 3),
    "changing, recomputed": ({"recompute": True}, [CHANGING] * 3),
    "changing, `zero3`": ({"strategy": "zero3"}, [CHANGING] * 3),
    "changing, compiled": ({"compile": True}, [CHANGING] * 3),
    "changing, all three": ({"strategy": "zero3", "recompute": True, "compile": True}, [CHANGING] * 3),
}


def run(options, regimes):
    contender = common.ours(REGIME.model(), **options)
    for step, regime in enumerate(regimes):
        contender.step(regime.batch(step))
    batch = regimes[-1].batch(len(regimes))
    return common.peak_bytes(contender, batch), 4 * batch["labels"].numel() * REGIME.vocabulary / dist.get_world_size()


if __name__ == "__main__":
    common.print_header("Batches and options", "Peak, MB", "Share of the logits, MB", "Ratio")
    for name, case in CASES.items():
        peak, share = max(common.launch(run, 2, *case))
        common.print_row(name, f"{peak / 1e6:.0f}", f"{share / 1e6:.0f}", f"{peak / share:.2f}")
