"""Compares steps on padded batches, and counts the work that they need."""

import torch
from harness import Meter, assert_close, assert_same_gradients

import autopar
from autopar.planner.packing import TITLE


def outcome(model, name=TITLE):
    return next(each for each in autopar.get_plan(model).optimizations if each.name == name)


def needed_flops(reference, batch):
    """Of a step on the distinct live tokens: each row by itself, without its padding, less what an earlier row has."""

    def flops(row, positions):
        if not len(positions):
            return 0
        with Meter() as meter:
            ids = batch["input_ids"][row, positions][None]
            torch.autograd.grad(reference(input_ids=ids).logits.sum(), [*reference.parameters()], allow_unused=True)
        return meter.flops

    total, seen = 0, set()
    for row, (ids, shown) in enumerate(zip(batch["input_ids"], batch["attention_mask"], strict=True)):
        positions = shown.nonzero()[:, 0]
        prefixes = [(int(positions[0]), *ids[positions[: 1 + at]].tolist()) for at in range(len(positions))]
        total += flops(row, positions) - flops(row, positions[: sum(each in seen for each in prefixes)])
        seen.update(prefixes)
    return total


def step_both(model, reference, batch, plain=False):
    """Compares a step's loss and gradients. Returns this rank's share of one device's FLOPs."""
    model.zero_grad(), reference.zero_grad()
    with Meter() as theirs:
        expected = reference(**batch).loss
        expected.backward()
    with Meter() as ours:
        loss = model(**batch).loss if plain else autopar.train_step(model, **batch)
        if plain:
            loss.backward()
    if expected.isnan():
        assert loss.isnan()
    else:
        assert_close(loss, expected, "the loss")
    assert_same_gradients(model, reference)
    return ours.flops / theirs.flops


def changed(batch, **changes):
    batch = {name: x.clone() for name, x in batch.items()}
    for name, (where, value) in changes.items():
        batch[name][where] = value
    return batch
