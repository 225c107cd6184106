"""Measures the peak memory of a training step, beside the plan's prediction.

grid     2d, sp and cp against one device, on four ranks
predict  pairs of model and strategy
sweep    memory_limit from loose to the least possible, with a plot
zero3    time and memory beside FSDP2
"""

import argparse
import re

import common
import peers
import torch
from cases import REGIMES, Regime

import autopar


def peak_and_plan(case, mesh, options):
    options |= {"hardware": "h100"} if torch.cuda.is_available() else {}
    contender = common.ours(case.model(), mesh, **options) if mesh else common.Contender(case.model())
    peak = common.peak_bytes(contender.unfused(), case.batch())
    return peak, autopar.get_plan(contender.model).peak_bytes if mesh else None


def measure(case, mesh, **options):
    """The measured peak of the fullest rank, and the predicted one."""
    return max(common.launch(peak_and_plan, torch.Size(mesh or ()).numel(), case, mesh, options))


def megabytes(count):
    return f"{count / 1e6:.1f}"


def grid():
    common.print_header("Strategy", "Batch", "One device, MB", "Four ranks, MB", "Ratio")
    rows, sequence = Regime(256, 2048, 16, 256), Regime(128, 2048, 1, 2048)
    for strategy, mesh, case in [("1d", (4,), rows), ("2d", (2, 2), rows), ("sp", (4,), rows), ("cp", (4,), sequence)]:
        alone, split = measure(case, None)[0], measure(case, mesh, strategy=strategy)[0]
        common.print_row(
            f"`{strategy}`", f"{case.rows} x {case.length}", megabytes(alone), megabytes(split), f"{split / alone:.2f}"
        )


def predict():
    common.print_header("Model", "Strategy", "Mesh", "Measured, MB", "Predicted, MB", "Error")
    cases = {name: Regime(256, 4096, 8, 128, family=name) for name in ("GPT-2", "BERT", "ViT")}
    cases |= {"Llama": Regime(256, 4096, 8, 128), "wide Llama": Regime(512, 4096, 2, 64)}
    for name, mesh, strategy, recompute in [
        ("Llama", (2,), "dp", False),
        ("Llama", (2,), "zero3", True),
        ("Llama", (4,), "cp", False),
        ("Llama", (2, 2), "2d", False),
        ("wide Llama", (2,), "auto", False),
        ("wide Llama", (3,), "zero1", False),
        ("wide Llama", (4,), "zero3", False),
        ("GPT-2", (2,), "1d", False),
        ("GPT-2", (2, 2), ("zero3", "1d"), True),
        ("BERT", (2,), "zero2", False),
        ("BERT", (2,), "sp", False),
        ("ViT", (2,), "dp", True),
        ("ViT", (2, 2), "2d", False),
    ]:
        measured, predicted = measure(cases[name], mesh, strategy=strategy, recompute=recompute)
        label = f"`{strategy}`" + ", recomputed" * recompute
        error = f"{predicted / measured - 1:+.1%}"
        common.print_row(name, label, " x ".join(map(str, mesh)), megabytes(measured), megabytes(predicted), error)


def under_limits(case, limits):
    contenders = {limit: common.ours(case.model(), memory_limit=limit, hardware="cpu").unfused() for limit in limits}
    seconds = common.race(contenders, case, steps=5, warmup=1)
    peaks = [common.peak_bytes(contender, case.batch()) for contender in contenders.values()]
    return [*zip(peaks, seconds.values(), strict=True)]


def sweep():
    import matplotlib.pyplot as plt

    case = Regime(256, 2048, 8, 256, layers=6)
    loose = autopar.make_plan(case.model(), 2, case.batch()).peak_bytes * 1.05
    try:
        autopar.make_plan(case.model(), 2, case.batch(), memory_limit=1)
    except autopar.AutoparError as error:
        least = int(re.search(r"(\d+) bytes", str(error))[1])
    limits = [round(loose + (least - loose) * step / 7) for step in range(8)]
    rows = [max(ranks) for ranks in zip(*common.launch(under_limits, 2, case, limits), strict=True)]
    common.print_header("Limit, MB", "Measured peak, MB", "Step, ms")
    for limit, (peak, seconds) in zip(limits, rows, strict=True):
        common.print_row(megabytes(limit), megabytes(peak), f"{1e3 * seconds:.0f}")
        assert peak <= limit
    figure, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
    axes.plot([limit / 1e6 for limit in limits], [1e3 * seconds for _, seconds in rows], marker="o")
    axes.set(xlabel="memory_limit, MB per rank", ylabel="Step, ms", xlim=(0, None), ylim=(0, 1.2e3 * rows[-1][1]))
    figure.savefig(common.DOCS / "memory_limit.png", dpi=110)


def beside_fsdp2(case):
    contenders = {"FSDP2": peers.fsdp2(case.model()), "zero3": common.ours(case.model(), strategy="zero3")}
    seconds = common.race(contenders, case, steps=8)
    return [common.peak_bytes(contender, case.batch()) for contender in contenders.values()], [*seconds.values()]


def zero3():
    common.print_header("Regime", "FSDP2, MB", "`zero3`, MB", "FSDP2, ms", "`zero3`, ms", "Speed")
    for name in ("small", "weights"):
        peaks, seconds = max(common.launch(beside_fsdp2, 2, REGIMES[name]))
        common.print_row(
            name, *map(megabytes, peaks), *(f"{1e3 * s:.0f}" for s in seconds), f"{seconds[0] / seconds[1]:.2f}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (grid, predict, sweep, zero3)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
