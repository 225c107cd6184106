"""Runs train_step on each text architecture of transformers with padded, partly labelled batches, beside one device.

Results go to a JSON-lines file, so a run can be stopped and resumed. --table prints them as Markdown.
"""

import collections
import copy
import re
import warnings

import torch
from architectures import command_line
from harness import Meter, assert_close, assert_same_gradients, assert_same_state
from zoo import TASKS, VOCABULARY, architectures, shrunk

import autopar

STRATEGIES = ("dp", "zero3", "1d", "auto")
PLAIN = "zero3"  # under this strategy, the first batch goes through a plain call as well
LENGTHS, WIDTH = (20, 7, 13, 9), 20
_MIXES_OTHERWISE = re.compile(
    r"(?i)expert|moe|mamba|mixer|conv1d$|conv2d|lstm|rwkv|recurrent|deltanet|lightning|fourier"
)


def is_attention_only(model):
    """It has no experts, convolution, recurrence or Fourier transform. GPT-2's `Conv1D` is a linear layer."""
    names = {type(module).__name__ for module in model.modules()} - {"Conv1D"}
    return not any(map(_MIXES_OTHERWISE.search, names))


def batches(task):
    """Padded on the right; then on the left, with labels in one row only, so that a rank is idle; then with none."""
    ids = torch.randint(4, VOCABULARY - 4, (len(LENGTHS), WIDTH), generator=torch.Generator().manual_seed(0))
    positions, lengths = torch.arange(WIDTH), torch.tensor(LENGTHS)[:, None]
    mask, answers = positions < lengths, (positions >= lengths // 2) & (positions < lengths)
    one_row = answers.flip(1) & (torch.arange(len(LENGTHS)) == 2)[:, None]
    for shown, labelled in ((mask, answers), (mask.flip(1), one_row), (mask, torch.zeros_like(mask))):
        labels = ids.masked_fill(~labelled, -100)
        labels = labels[:, 2:16].contiguous() if task == "sequence-to-sequence models" else labels
        yield {"input_ids": ids.clone(), "attention_mask": shown.long(), "labels": labels}


def step(model, batch, run):
    model.zero_grad()
    with Meter() as meter:
        loss = run(model, **copy.deepcopy(batch))
    return loss, meter.flops


def alone(model, **batch):
    (loss := model(**batch).loss).backward()
    return loss


def compare(model, reference, batch, expected, run=autopar.train_step):
    loss, flops = step(model, batch, run)
    if expected.isnan():
        assert loss.isnan(), "the loss of a batch with no label"
    else:
        assert_close(loss, expected, "the loss")
    if all(p.grad.isfinite().all() for p in reference.parameters() if p.grad is not None):
        assert_same_gradients(model, reference)
    assert_same_state(model, reference)
    return flops


def attempt(task, name):
    warnings.simplefilter("ignore")
    try:
        reference = shrunk(task, name)[0]
        cases, models = [*batches(task)], {s: copy.deepcopy(reference) for s in STRATEGIES}
        first, second = (step(copy.deepcopy(reference), cases[0], alone)[0] for _ in range(2))
        assert first == second, "it draws random numbers that no setting turns off"
        for batch in cases[1:]:
            step(copy.deepcopy(reference), batch, alone)
    except Exception as error:
        return {"unwrapped": f"{type(error).__name__}: {error}"[:200]}
    found = {s: {"outcome": "matches", "attention_only": is_attention_only(reference)} for s in STRATEGIES}
    for number, batch in enumerate(cases):
        before = [x.clone() for x in reference.buffers()]
        expected, flops = step(reference, batch, alone)
        same_buffers = all(map(torch.equal, before, reference.buffers()))
        for strategy, model in models.items():
            if not number:
                autopar.autoparallelize(model, None, strategy=strategy)
            try:
                if strategy == PLAIN and not number and same_buffers:
                    compare(model, reference, batch, expected, alone)
                share = compare(model, reference, batch, expected) / max(flops, 1)
            except AssertionError as error:
                found[strategy] |= {"outcome": "differs", "why": f"batch {number}: {error}"[:300]}
                continue
            if not number:
                outcomes = autopar.get_plan(model).optimizations
                said = next((each.detail for each in outcomes if "live tokens" in each.name), "")
                found[strategy] |= {"share": share, "plan": said}
    return found


def run(task, name):
    try:
        ranks = autopar.launch(attempt, 2, task, name, timeout=400)
    except autopar.AutoparError as error:
        return {s: {"outcome": "fails", "why": str(error)[-1500:]} for s in STRATEGIES}
    if "unwrapped" in ranks[0]:
        return ranks[0]
    worst = {s: max((rank[s] for rank in ranks), key=lambda each: each["outcome"] != "matches") for s in STRATEGIES}
    return {s: worst[s] | {"share": sum(rank[s].get("share", 0) for rank in ranks)} for s in STRATEGIES}


def drops_padding(row):
    """The plan says so, and the FLOPs of both ranks together, counted from outside, bear it out."""
    return "attended" in row["dp"].get("plan", "") and row["dp"]["share"] < 0.85


def print_table(rows):
    ran = [row for row in rows if "unwrapped" not in row]
    outcomes = collections.Counter(max((row[s]["outcome"] for s in STRATEGIES), key="matches".__ne__) for row in ran)
    print(f"Of {len(rows)} text architectures, {len(ran)} run unwrapped. Under all strategies: {dict(outcomes)}.\n")
    print("| Kind | Models | Drop their padding | Keep it |\n| --- | --- | --- | --- |")
    for kind, wanted in (("Attention only", True), ("With experts, convolutions or recurrence", False)):
        some = [row for row in ran if row["dp"].get("attention_only", True) == wanted]
        keeping = sorted({row["name"] for row in some if not drops_padding(row)})
        print(f"| {kind} | {len(some)} | {sum(map(drops_padding, some))} | {', '.join(keeping)} |")


if __name__ == "__main__":
    text_tasks = set(TASKS) - {"image classifiers"}
    command_line(__doc__, [each for each in architectures() if each[0] in text_tasks], run, print_table)
