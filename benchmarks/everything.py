"""Runs, one after another, every benchmark of which the docs give CPU figures, and prints their tables."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = [
    "post_training.py --steps 12",
    "shared_prompts.py --steps 5",
    "real_batches.py --steps 12",
    "host_time.py",
    "scale.py",
    "muon.py",
    "predictions.py",
    "predictions.py --slow-link --steps 15",
    "planning.py --runs 3",
    "planning.py --first-call",
    "step.py --steps 8 --regimes small weights activations vocabulary",
    "step.py --steps 8 --regimes vocabulary --slow-link",
    "large_runs.py races --steps 8",
    "traffic.py",
    "memory.py predict",
    "other_models.py --steps 8 --warmup 10",
    "memory.py zero3",
    "memory.py grid",
    "planning.py 1 2 4 --block-by-block",
    "planning.py --by-hand",
    "large_runs.py predictions",
    "large_runs.py long",
    "pipeline.py",
    "generate.py",
    "large_runs.py rings",
    "memory.py sweep",
    "weights.py",
    "logits.py",
    "step.py --compile --steps 8 --regimes small weights activations vocabulary",
    "checks.py --steps 60",
    "large_runs.py flex --steps 15",
    "trl_lora.py --steps 8",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, help="a folder from pip's --target, with what other_models.py needs")
    parser.add_argument("--skip", type=int, default=0, help="so many commands, to go on after an interruption")
    args = parser.parse_args()
    packages, failed = args.packages, []
    for command in COMMANDS[args.skip :]:
        print(f"\n## {command}\n", flush=True)
        start = time.perf_counter()
        # Beside a CPU-only torch, PyPI's torchvision breaks transformers, so only that one benchmark may see it.
        extra = {"PYTHONPATH": str(packages.absolute())} if packages and "other_models" in command else {}
        if subprocess.run(
            [sys.executable, *command.split()], cwd=Path(__file__).parent, env=os.environ | extra
        ).returncode:
            failed.append(command)
        print(f"\nIt took {time.perf_counter() - start:.0f} s.", flush=True)
    sys.exit(f"These failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
