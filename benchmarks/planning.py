"""How long Llama-3 takes to plan for H100 clusters, beside a bare torch.export, and what the plans predict."""

import argparse
import resource
import time

import common
import torch
from cases import llama_3

import autopar

CASES = [("8B", (8, 8), 64), ("8B", (4, 4, 4), 64), ("70B", 512, 512), ("8B, 320 layers", (8, 8), 64)]


def build(name, rows):
    return llama_3(name.partition(",")[0], rows, layers=320 if "320" in name else None)


def export_seconds():
    model, batch = build("8B", 64)
    start = time.perf_counter()
    torch.export.export(model, (), batch, strict=False)
    return time.perf_counter() - start


def plan(name, mesh, rows, strategy):
    model, batch = build(name, rows)
    start = time.perf_counter()
    made = autopar.make_plan(model, mesh, batch, hardware="h100", strategy=strategy)
    figures = made.step_seconds, made.peak_bytes, made.wire_bytes
    shape = " x ".join(map(str, made.mesh)) + ", pipelined" * bool(made.stages)
    return shape, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, default=range(len(CASES)), help="which, by number")
    parser.add_argument("--by-hand", action="store_true", help="plan the usual hand-written strategies instead")
    args = parser.parse_args()
    usual = [("8B", (64,), 64, "zero3"), ("8B", (8, 8), 64, ("zero3", "1d")), ("70B", (64, 8), 512, ("zero3", "sp"))]
    export = common.launch(export_seconds, 1)[0]
    print(f"torch.export of the 8B model takes {export:.1f} s.\n")
    common.print_header("Model", "Strategy", "Mesh", "Planning, s", "Process, GB", "Step, ms", "Peak, GB", "Sent, GB")
    for name, mesh, rows, strategy in usual if args.by_hand else [(*CASES[number], "auto") for number in args.cases]:
        shape, seconds, resident, (step, peak, sent) = common.launch(
            plan, 1, name, mesh, rows, strategy, keep_pages=False
        )[0]
        cells = f"{seconds:.0f}", f"{resident / 1e9:.1f}", f"{1e3 * step:.0f}", f"{peak / 1e9:.0f}", f"{sent / 1e9:.0f}"
        common.print_row(name, f"`{strategy}`", shape, *cells)


if __name__ == "__main__":
    main()
