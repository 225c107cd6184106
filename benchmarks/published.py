"""Sets predictions beside the published training runs in published_runs.csv. It needs no GPU.

Each run is planned with its own layout, batch and recomputation, and with no memory limit.
"""

import argparse
import csv
import dataclasses
import itertools
import math
import re
import statistics
from pathlib import Path

import common
import torch
from published_models import build, recomputing, unfused_head

import autopar
from autopar.cost.presets import PRESETS, network
from autopar.ir.layout import Owner

RUNS = Path(__file__).with_name("published_runs.csv")
HELD_OUT = Path(__file__).with_name("held_out_runs.csv")  # never adjust the model to these
# Meta's 500 W card, in four of Llama-2 70B's products (meta-pytorch/float8_experimental, pull request 38).
CAPPED_SHARE = statistics.mean([568e12, 550e12, 539e12, 605e12]) / PRESETS["h100"].half_flops
# Beside FlashAttention-2. Its paper finds it twice as fast as the first, which MosaicML has used. The third's paper
# finds that 1.5 to 1.75 times as fast in backward, and cuDNN's kernel about level with it.
ATTENTION_SPEEDS = {"": 1, "flash-1": 0.5, "flash-3": 1.6, "cudnn": 1.6}


def hardware_of(run):
    hardware = PRESETS[run["gpu"].removesuffix("-500w")]
    if run["gpu"].endswith("-500w"):
        names = "flops", "half_flops", "float8_flops", "attention_flops"
        rates = {name: CAPPED_SHARE * getattr(hardware, name) for name in names}
        hardware = dataclasses.replace(hardware, **rates, memory_bandwidth=hardware.memory_bandwidth * 2.4 / 3.35)
    attention_flops = ATTENTION_SPEEDS[run["attention"]] * hardware.attention_flops
    hardware = dataclasses.replace(hardware, attention_flops=attention_flops)
    return dataclasses.replace(hardware, between=network(int(run["gbit_per_gpu"]))) if run["gbit_per_gpu"] else hardware


def with_equal_layers(plan):
    """The runs give each stage as many layers, where autopar would allow for the head."""
    numbers = {name: int(found[1]) for name in plan.stored if (found := re.search(r"\.(\d+)\.", name))}
    per_stage, stored, stage = (max(numbers.values()) + 1) // plan.stages.count, {}, 0
    for name, layout in plan.stored.items():
        stage = numbers[name] // per_stage if name in numbers else stage
        stored[name] = Owner.of(stage), *layout[1:]
    return dataclasses.replace(plan, stored=stored, decisions=dict)


def predict(run):
    model, mesh = build(run), tuple(map(int, run["mesh"].split("x")))
    ids = torch.zeros(int(run["rows"]), int(run["seq"]), dtype=torch.long, device="meta")
    options = {
        "hardware": hardware_of(run),
        "strategy": tuple(run["strategy"].split("+")),
        "compile": run["compile"] == "1",
        "accumulation": int(run["accumulation"]),
        "microbatches": int(run["microbatches"] or 0) or None,
        "optimizer": "fused-adamw",
    }
    if run["recompute"] != "unstated":
        options |= {"recompute": run["recompute"] != "none", "memory_limit": 1 << 42}
    mixed = torch.autocast("cpu", torch.bfloat16, enabled=run["precision"] != "bf16")
    with mixed, recomputing(run["recompute"]), unfused_head(model):
        plan = autopar.make_plan(model, mesh, (ids,), device="cpu", **options)
        if plan.stages:
            plan = autopar.make_plan(model, mesh, (ids,), device="cpu", plan=with_equal_layers(plan), **options)
        return plan.throughput, plan.peak_bytes / 2**30 if run["peak_gib"] else None


def misranked(runs, predicted):
    """The number of pairs on one cluster whose speeds differ by over 5%, and those that are predicted the other way."""
    pairs = [(a, b) for a, b in itertools.combinations(runs, 2) if a["cluster"] == b["cluster"]]
    ratios = {(a["id"], b["id"]): math.log(speed_of(a) / speed_of(b)) for a, b in pairs}
    apart = {pair: ratio for pair, ratio in ratios.items() if abs(ratio) > math.log(1.05)}
    return len(apart), [(a, b) for (a, b), ratio in apart.items() if (predicted[a] > predicted[b]) != (ratio > 0)]


def speed_of(run):
    return float(run["tokens_per_s_per_gpu"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the runs' ids (default: all)")
    parser.add_argument("--held-out", action="store_true", help="the runs that the model was not adjusted to")
    arguments = parser.parse_args()
    with (HELD_OUT if arguments.held_out else RUNS).open(newline="") as file:
        runs = [run for run in csv.DictReader(file) if run["id"] in arguments.names or not arguments.names]
    common.print_header("Run", "GPUs", "Tokens/s a GPU", "Predicted", "Error in step time", "Peak, GiB", "Predicted")
    predicted, errors = {}, []
    for run in runs:
        predicted[run["id"]], peak = predict(run)
        errors.append(speed_of(run) / predicted[run["id"]] - 1)
        memory = (run["peak_gib"], f"{peak:.1f} ({peak / float(run['peak_gib']) - 1:+.0%})") if peak else ("", "")
        speeds = f"{speed_of(run):,.0f}", f"{predicted[run['id']]:,.0f}", f"{errors[-1]:+.1%}"
        common.print_row(run["id"], f"{run['gpus']} {run['gpu']}", *speeds, *memory)
    count, wrong = misranked(runs, predicted)
    print(
        f"\nThe median error is {statistics.median(map(abs, errors)):.1%}, and the largest {max(map(abs, errors)):.0%}."
    )
    print(f"Of {count} pairs on one cluster that differ by over 5%, {len(wrong)} are ranked wrongly.", *wrong)


if __name__ == "__main__":
    main()
