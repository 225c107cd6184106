"""How much each of four ranks grows while a model of 200M parameters is built or loaded, wrapped and run."""

import argparse
import re
import tempfile
from pathlib import Path

import common
import torch
from cases import Regime

import autopar

CASE = Regime(1024, 16384, 4, 32, layers=13)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def run(case, strategy, source, target):
    with autopar.lazy_init():
        model = case.model()
    if source:
        autopar.load(source, model)
    autopar.autoparallelize(model, strategy=strategy)
    with torch.no_grad():
        loss = model(**case.batch()).loss.item()
    peak = resident("VmHWM")
    if target:
        autopar.export(target / "exported", model)
        autopar.save(target / "saved", model)
    return peak, loss, sum(p.nbytes for p in model.parameters())


def grow(strategy, source, target):
    run(Regime(256, 64, 4, 32, layers=1), strategy, None, None)  # loads the code
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    peak, loss, size = run(CASE, strategy, source, target)
    return peak - before, loss, size


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    common.print_header("Weights", "Strategy", "Model, MB", "Largest growth, MB", "Share", "Loss")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for title, strategy, source, target in [
            ("initialised", "zero3", None, folder),
            ("initialised", "1d", None, None),
            ("from safetensors", "zero3", folder / "exported", None),
            ("from safetensors", "1d", folder / "exported", None),
            ("from a checkpoint", "1d", folder / "saved", None),
        ]:
            growth, loss, size = max(common.launch(grow, 4, strategy, source, target, keep_pages=False))
            common.print_row(
                title,
                f"`{strategy}`",
                f"{size / 1e6:.0f}",
                f"{growth / 1e6:.0f}",
                f"{growth / size:.2f}",
                f"{loss:.4f}",
            )


if __name__ == "__main__":
    main()
