"""Bytes sent and memory under 1D, 2D and 2.5D: counted on 4 and 8 ranks beside the plan's, and predicted for more."""

import argparse

import common
import torch
from cases import Regime
from harness import Meter

import autopar

COUNTED = Regime(512, 4096, 8, 128, layers=2)
PREDICTED = Regime(32768, 65536, 64, 2048, layers=2)


def count(strategy, mesh):
    contender = common.ours(COUNTED.model(), mesh, strategy=strategy).unfused()
    peak = common.peak_bytes(contender, COUNTED.batch())
    with Meter() as meter:
        contender.step(COUNTED.batch())
    plan = autopar.get_plan(contender.model)
    return meter.sent, plan.wire_bytes, peak, plan.peak_bytes


def cells(strategy, mesh):
    return torch.Size(mesh).numel(), f"`{strategy}`", " x ".join(map(str, mesh))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    common.print_header("Ranks", "Strategy", "Mesh", "Sent, MB", "Predicted", "Peak, MB", "Predicted")
    for strategy, mesh in [("1d", (4,)), ("2d", (2, 2)), ("1d", (8,)), ("2d", (4, 2)), ("2.5d", (2, 2, 2))]:
        figures = common.launch(count, torch.Size(mesh).numel(), strategy, mesh)[0]
        common.print_row(*cells(strategy, mesh), *(f"{figure / 1e6:.2f}" for figure in figures))
    print()
    common.print_header("Ranks", "Strategy", "Mesh", "Sent, GB", "Peak, GB")
    with torch.device("meta"):
        model = PREDICTED.model().bfloat16()
    for strategy, mesh in [
        ("1d", (64,)),
        ("2d", (8, 8)),
        ("2.5d", (4, 4, 4)),
        ("1d", (512,)),
        ("2d", (32, 16)),
        ("2.5d", (2, 16, 16)),
        ("2.5d", (8, 8, 8)),
    ]:
        plan = autopar.make_plan(model, mesh, PREDICTED.batch(), strategy=strategy, hardware="h100", memory_limit="1TB")
        common.print_row(*cells(strategy, mesh), f"{plan.wire_bytes / 1e9:.1f}", f"{plan.peak_bytes / 1e9:.1f}")


if __name__ == "__main__":
    main()
