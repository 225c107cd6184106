"""Shrinks the default config of each architecture in transformers, and compares a step on two ranks with one device's.

Results go to a JSON-lines file, so a run can be stopped and resumed. --table prints them as Markdown.
"""

import argparse
import collections
import copy
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, TESTS := str(Path(__file__).parents[1] / "tests" / "support"))

from harness import Meter, assert_close, assert_same_gradients, assert_same_state
from zoo import TASKS, architectures, shrunk

import autopar

STRATEGIES = ("dp", "1d")


def step(model, batch):
    with Meter() as meter:
        loss = model(**copy.deepcopy(batch)).loss
        loss.backward()
    return loss, meter.flops


def attempt(task, name, double):
    warnings.simplefilter("ignore")
    try:
        reference, batch = shrunk(task, name)
        if double:
            reference.double()
            batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
        models = [copy.deepcopy(reference) for _ in STRATEGIES]
        twin = copy.deepcopy(reference)
        expected, flops = step(reference, batch)
        assert expected.isfinite() and all(
            p.grad.isfinite().all() for p in reference.parameters() if p.grad is not None
        )
        assert step(twin, batch)[0] == expected, "it draws random numbers that no setting turns off"
    except Exception as error:
        return {"unwrapped": f"{type(error).__name__}: {error}"[:200]}
    found = {}
    for strategy, model in zip(STRATEGIES, models, strict=True):
        try:
            autopar.autoparallelize(model, None, batch, strategy=strategy)
            loss, own_flops = step(model, batch)
        except autopar.AutoparError as error:
            found[strategy] = {"outcome": "refused", "why": str(error)[:300]}
            continue
        plan = autopar.get_plan(model)
        found[strategy] = {
            "outcome": "matches",
            "double": double,
            "share": 2 * own_flops / max(flops, 1),
            "breaks": plan.breaks[-1:],
        }
        try:
            assert_close(loss, expected, "the loss")
            assert_same_gradients(model, reference)
            assert_same_state(model, reference)
        except AssertionError as error:
            found[strategy] |= {"outcome": "differs", "why": str(error)[:300]}
    return found


def run(task, name):
    try:
        ranks = autopar.launch(attempt, 2, task, name, False, timeout=300)
        # BatchNorm over few values can magnify fp32's rounding past the tolerance. A fault would still show in fp64.
        if any(rank.get(s, {}).get("outcome") == "differs" for rank in ranks for s in STRATEGIES):
            ranks = autopar.launch(attempt, 2, task, name, True, timeout=900)
    except autopar.AutoparError as error:
        return dict.fromkeys(STRATEGIES, {"outcome": "fails", "why": str(error)[-1500:]})  # noqa: RUF024
    if "unwrapped" in ranks[0]:
        return ranks[0]
    return {
        s: max((rank[s] for rank in ranks), key=lambda r: (r["outcome"] != "matches", r.get("share")))
        for s in STRATEGIES
    }


def print_table(rows):
    ran = [row for row in rows if "unwrapped" not in row]
    outcomes = collections.Counter(max((row[s]["outcome"] for s in STRATEGIES), key="matches".__ne__) for row in ran)
    print(f"Of {len(rows)} architectures, {len(ran)} run unwrapped. Under both strategies: {dict(outcomes)}.")
    for task in TASKS:
        print(f"\n## {task.capitalize()}\n\n| Model type | `dp` | `1d` | Notes |\n| --- | --- | --- | --- |")
        for row in sorted((row for row in ran if row["task"] == task), key=lambda row: row["name"]):
            cells = [
                f"{row[s]['share']:.2f}" if row[s]["outcome"] == "matches" else row[s]["outcome"] for s in STRATEGIES
            ]
            notes = ["partly in Python"] * bool(row["dp"].get("breaks")) + ["in fp64"] * row["dp"].get("double", False)
            print(f"| {row['name']} | {' | '.join(cells)} | {', '.join(notes)} |")


def command_line(description, cases, run, print_table):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help="model types to run again; by default, all that have no result")
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    done = {(row["task"], row["name"]): row for row in map(json.loads, lines)}
    if args.table:
        return print_table([*done.values()])
    os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="critical", HF_HUB_OFFLINE="1")
    os.environ["PYTHONPATH"] = os.pathsep.join([TESTS, *filter(None, [os.getenv("PYTHONPATH")])])
    multiprocessing.set_forkserver_preload(["autopar", "harness", "models", "zoo", "torch._dynamo", "sympy"])
    for task, name in cases:
        if name in args.names or not (args.names or (task, name) in done):
            row = {"task": task, "name": name} | run(task, name)
            outcomes = [each["outcome"] for each in row.values() if isinstance(each, dict)]
            print(name, outcomes or "does not run unwrapped", flush=True)
            with args.results.open("a") as file:
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    command_line(__doc__, architectures(), run, print_table)
