"""Runs train_step on each causal architecture of transformers with rows that share prompts, beside the unwrapped model.

Results go to a JSON-lines file, so a run can be stopped and resumed. --table prints them as Markdown.
"""

import collections
import copy
import warnings

import torch
from architectures import command_line
from models import answers
from padded_architectures import alone, compare, step
from zoo import VOCABULARY, architectures, shrunk

import autopar
from autopar.planner.packing import SHARING

TASK = "causal language models"


def _is_fewer(detail):
    """Whether attention gets fewer tokens than the 157 live ones of the first batch."""
    return int(detail.split()[0]) < 157


def is_causal(model, ids):
    with torch.no_grad():
        first, second = (
            copy.deepcopy(model)(input_ids=x).logits for x in (ids, torch.cat([ids[:, :10], ids[:, 10:] + 1], 1))
        )
    return torch.allclose(first[:, :10], second[:, :10], atol=1e-5 * float(first.abs().max()))


def attempt(task, name):
    """Of 6 rows of 40 tokens, under half are distinct. The prompts are padded on the right, and then on the left."""
    warnings.simplefilter("ignore")
    cases = [answers(0, vocabulary=VOCABULARY - 4, side=side) for side in ("right", "left")]
    try:
        reference = shrunk(task, name)[0]
        model = copy.deepcopy(reference)
        first, second = (step(copy.deepcopy(reference), cases[0], alone)[0] for _ in range(2))
        assert first == second, "it draws random numbers that no setting turns off"
        assert is_causal(reference, cases[0]["input_ids"][:1, :20]), "its default config is an encoder's"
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
            "shares": said[0] and _is_fewer(said[1]),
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
    """A model shares if its plan says so, and it does a smaller share of the FLOPs than that of the live tokens."""
    ran = [row for row in rows if "unwrapped" not in row]
    outcomes = collections.Counter(row["dp"]["outcome"] for row in ran)
    others = sorted(row["name"] for row in ran if not (row["dp"].get("shares") and row["dp"]["share"] < 0.6))
    print(f"Of {len(rows)} language models, {len(ran)} run unwrapped and are causal: {dict(outcomes)}.")
    print(f"{len(ran) - len(others)} compute a shared prompt once. These do not: {', '.join(others)}.")


if __name__ == "__main__":
    command_line(__doc__, [each for each in architectures() if each[0] == TASK], run, print_table)
