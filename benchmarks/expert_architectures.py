"""Runs transformers' mixtures of experts under "ep" and "dp" on two ranks, beside one device.

Under "dp" and on the one device, the experts are spelt as a loop where the model has that spelling.

Results go to a JSON-lines file, so a run can be stopped and resumed. --table prints them as Markdown.
"""

import collections
import contextlib
import copy
import re
import warnings

from architectures import TASKS, architectures, command_line, shrunk, step
from harness import assert_close, assert_same_gradients, assert_same_state
from transformers import CONFIG_MAPPING

import autopar

_COUNT = re.compile(r"(num|n)_(local_|routed_)?experts|moe_num_experts")


def has_experts(name):
    """By its default config, or one within that."""
    try:
        text = CONFIG_MAPPING[name]().to_json_string(use_diff=False)
    except Exception:
        return False
    return bool(re.search(rf'"({_COUNT.pattern})": ([2-9]|\d\d)', text))


def attempt(task, name):
    warnings.simplefilter("ignore")
    try:
        reference, batch = shrunk(task, name)
        assert any(p.ndim == 3 and min(p.shape) > 1 for p in reference.parameters()), "it has no experts at this size"
        twin = copy.deepcopy(reference)
        models = {"ep": copy.deepcopy(reference), "dp": copy.deepcopy(reference)}
        with contextlib.suppress(ValueError):  # some models have only one spelling
            for each in (reference, twin, models["dp"]):
                each.set_experts_implementation("eager")
        expected, _ = step(reference, batch)
        assert expected.isfinite() and step(twin, batch)[0] == expected, "it draws random numbers"
    except Exception as error:
        return {"unwrapped": f"{type(error).__name__}: {error}"[:200]}
    found = {}
    for strategy, model in models.items():
        assert_close(step(autopar.autoparallelize(model, None, batch, strategy=strategy), batch)[0], expected)
        assert_same_gradients(model, reference)
        assert_same_state(model, reference)
        plan = autopar.get_plan(model)
        stacks = [p for p in model.parameters() if p.ndim == 3 and min(p.shape) > 1 and p.grad is not None]
        held = sum(p.to_local().numel() for p in stacks) / max(sum(p.numel() for p in stacks), 1)
        applied = {each.name for each in plan.optimizations if each.applied}
        outcome = (
            "partly in Python"
            if plan.breaks
            else "expert all-to-all"
            if "expert all-to-all" in applied
            else "split as dense layers"
        )
        found[strategy] = {"outcome": outcome, "held": held, "why": plan.breaks[-1:]}
    return found


def run(task, name):
    try:
        return autopar.launch(attempt, 2, task, name, timeout=300)[0]
    except autopar.AutoparError as error:
        return {"ep": {"outcome": "fails", "held": 0, "why": str(error)[-1500:]}}


def print_table(rows):
    kinds = collections.defaultdict(list)
    for row in (row for row in rows if "unwrapped" not in row):
        outcome = "partly in Python" if row.get("dp", {}).get("why") else row["ep"]["outcome"]
        kinds[outcome, f"{row['ep']['held']:.1f}"].append(row["name"])
    print("| Under `ep` | A rank's share of the stacked experts | Count | Models |\n| --- | --- | --- | --- |")
    for (outcome, held), names in sorted(kinds.items()):
        print(f"| {outcome} | {held} | {len(names)} | {', '.join(sorted(names))} |")


if __name__ == "__main__":
    cases = [(task, name) for task, name in architectures() if task in [*TASKS][:3] and has_experts(name)]
    command_line(__doc__, cases, run, print_table)
