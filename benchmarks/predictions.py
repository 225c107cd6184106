"""Predicted step times and bytes against real runs on two ranks, after calibration. Every plan runs by train_step.

With --slow-link the ranks talk over a 1 Gbit link between two network namespaces, which needs root.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import uuid
from pathlib import Path

import common
import torch
import torch.distributed as dist
from common import Regime
from memory import Other

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness import Meter

import autopar
from autopar.calibrate import calibrate
from autopar.runtime.world import World, make_mesh

CASES = {
    "Llama, small": Regime(256, 2048, 4, 64, layers=2),
    "Llama, wide": Regime(512, 2048, 2, 32, layers=2),
    "Llama, large vocabulary": Regime(128, 16000, 4, 64, layers=2),
    "GPT-2": Other("GPT-2", 256, 2048, 4, 96, 2),
    "ViT": Other("ViT", 256, 0, 8, 96, 2),
}
STRATEGIES = ("auto", "dp", "zero3", "1d", "pipeline")


class Stepper(common.Contender):
    def step(self, batch):
        loss = autopar.train_step(self.model, **batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def run(steps):
    hardware, rows = calibrate(World(make_mesh((2,), "cpu"))), []
    for name, case in CASES.items():
        contenders = {}
        for strategy in STRATEGIES:
            torch.manual_seed(0)
            contenders[strategy] = Stepper(
                autopar.autoparallelize(case.model().eval(), strategy=strategy, hardware=hardware)
            )
        seconds, plans, errors = common.race(contenders, case, steps, warmup=2), {}, []
        for strategy, contender in contenders.items():
            with Meter() as meter:
                contender.step(case.batch())
            dist.all_reduce(sent := torch.tensor(float(meter.sent)), dist.ReduceOp.MAX)
            plans[strategy] = autopar.get_plan(contender.model)
            errors.append(abs(plans[strategy].wire_bytes - sent.item()) / max(sent.item(), 1e4))
        rows.append(
            (name, seconds, {s: plan.step_seconds for s, plan in plans.items()}, max(errors), plans["auto"].wire_bytes)
        )
    return rows


@contextlib.contextmanager
def slow_link():
    names = [f"ap{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [*(f"ip netns add {name}" for name in names)]
    commands.append(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands += [
            f"ip -n {name} addr add 10.77.0.{number}/24 dev wire",
            *(f"ip -n {name} link set {x} up" for x in ("wire", "lo")),
        ]
        commands.append(f"tc -n {name} qdisc add dev wire root tbf rate 1gbit burst 128kb latency 50ms")
    try:
        for command in commands:
            try:
                subprocess.run(command.split(), check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError) as error:
                sys.exit(f"Cannot make network namespaces here: {error}")
        yield names
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True)


def across_slow_link():
    common.prepare_environment()
    shared = os.environ | {
        "MASTER_ADDR": "10.77.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "wire",
    }
    with slow_link() as names:
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, sys.executable, __file__],
                env=shared | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
            )
            for rank, name in enumerate(names)
        ]
        try:
            return json.loads(ranks[0].communicate(timeout=900)[0].splitlines()[-1])
        finally:
            for rank in ranks:
                rank.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow-link", action="store_true")
    args = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        return print(json.dumps(run(3)))
    rows, errors = across_slow_link() if args.slow_link else common.launch(run, 2, 9)[0], []
    common.print_header(
        "Model",
        *(f"`{s}`" for s in STRATEGIES),
        "`auto` against the fastest",
        "`auto` sends, MB",
        "Largest error in bytes",
    )
    for name, measured, predicted, byte_error, sent in rows:
        errors += [abs(predicted[s] / measured[s] - 1) for s in STRATEGIES]
        cells = [f"{1e3 * measured[s]:.0f} ({1e3 * predicted[s]:.0f})" for s in STRATEGIES]
        common.print_row(
            name,
            *cells,
            f"{measured['auto'] / min(measured.values()) - 1:+.0%}",
            f"{sent / 1e6:.1f}",
            f"{byte_error:.1%}",
        )
    print(f"\nThe median error in step time is {statistics.median(errors):.0%}.")


if __name__ == "__main__":
    main()
