"""Runs train_step on each causal architecture of transformers with rows that share prompts, beside the unwrapped model.

Results go to a JSON-lines file, so a run can be stopped and resumed. --table prints them as Markdown.
"""

import collections
import copy
import warnings

from architectures import command_line
from models import answers
from padded_architectures import alone, compare, step
from zoo import VOCABULARY, architectures, shrunk

import autopar
from autopar.planner.packing import SHARING

TASK = "causal language models"


def attempt(task, name):
    """Of 6 rows of 40 tokens, under half are distinct. The prompts are padded on the right, and then on the left."""
    warnings.simplefilter("ignore")
    cases = [answers(0, vocabulary=VOCABULARY - 4, side=side) for side in ("right", "left")]
    try:
        reference = shrunk(task, name)[0]
        model = copy.deepcopy(reference)
        first, second = (step(copy.deepcopy(reference), cases[0], alone)[0] for _ in range(2))
        assert first == second, "it draws random numbers that no setting turns off"
    except Exception as error:
        return {"unwrapped": f"{type(error).__name__}: {error}"[:200]}
    autopar.autoparallelize(model, strategy="dp")
    shares = []
    for number, batch in enumerate(cases):
        expected, flops = step(reference, batch, alone)
        try:
            shares.append(compare(model, reference, batch, expected) / max(flops, 1))
        except AssertionError as error:
            return {"dp": {"outcome": "differs", "why": f"batch {number}: {error}"[:300]}}
    plan = autopar.get_plan(model)
    said = next(((each.applied, each.detail) for each in plan.optimizations if each.name == SHARING), (False, ""))
    return {
        "dp": {
            "outcome": "matches",
            "share": max(shares),
            "shares": said[0],
            "plan": said[1],
            "breaks": plan.breaks[:1],
        }
    }


def run(task, name):
    try:
        return autopar.launch(attempt, 1, task, name, timeout=400)[0]
    except autopar.AutoparError as error:
        return {"dp": {"outcome": "fails", "why": str(error)[-1500:]}}


def print_table(rows):
    """A model shares if its plan says so, and its FLOPs are fewer than dropping the padding alone would leave."""
    ran = [row for row in rows if "unwrapped" not in row]
    outcomes = collections.Counter(row["dp"]["outcome"] for row in ran)
    others = sorted(row["name"] for row in ran if not (row["dp"].get("shares") and row["dp"]["share"] < 0.5))
    print(f"Of {len(rows)} causal architectures, {len(ran)} run unwrapped: {dict(outcomes)}.")
    print(f"{len(ran) - len(others)} compute a shared prompt once. These do not: {', '.join(others)}.")


if __name__ == "__main__":
    command_line(__doc__, [each for each in architectures() if each[0] == TASK], run, print_table)
