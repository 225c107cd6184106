"""Trains a language model on a stream of tokens twice, split over the ranks and on one device, and compares."""

import copy
import os
import statistics
import time

import torch
import torch.distributed as dist
from rich.progress import track

import autopar


def batches(tokens, rows, length, steps):
    """Random windows of the text. Every rank draws the same ones."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length + 1, (rows, 1), generator=generator)
        ids = tokens[starts + torch.arange(length)]
        yield {"input_ids": ids, "labels": ids}


def padded_batches(tokens, rows, longest, steps):
    """Windows of a quarter to all of `longest` tokens. Each batch is padded to its own longest, as collators do."""
    generator = torch.Generator().manual_seed(1)
    for batch in batches(tokens, rows, longest, steps):
        lengths = torch.randint(max(longest // 4, 2), longest + 1, (rows, 1), generator=generator)
        mask = torch.arange(int(lengths.max())) < lengths
        ids = batch["input_ids"][:, : mask.shape[1]]
        yield {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def train(model, data, learning_rate, title, quiet):
    """Each step's loss and seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    device = next(model.parameters()).device
    losses, seconds = [], []
    for batch in track(data, title, disable=quiet):
        start = time.perf_counter()
        loss = model(**{name: x.to(device) for name, x in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def compare(model, data, learning_rate, strategy="auto", alone=True):
    """Trains `model` in parallel. With `alone`, the first rank then trains a copy of the original by itself."""
    first = int(os.environ.get("RANK", 0)) == 0
    reference = copy.deepcopy(model) if first and alone else None

    autopar.autoparallelize(model, None, data[0], strategy=strategy)
    title = f"{dist.get_world_size()} ranks"
    runs = {title: train(model, data, learning_rate, title, quiet=not first)}
    if first:
        print(autopar.get_plan(model), end="\n\n", flush=True)
    if reference is not None:
        reference.to(next(model.parameters()).device)
        runs["one device"] = train(reference, data, learning_rate, "one device", quiet=False)
    if first:
        print(f"\n{'':12}{'first loss':>12}{'last loss':>12}{'ms a step':>12}")
        for title, (losses, seconds) in runs.items():
            print(f"{title:12}{losses[0]:12.4f}{losses[-1]:12.4f}{1e3 * statistics.median(seconds):12.0f}")
    if reference is not None:
        gap = max(abs(a - b) / b for a, b in zip(*(losses for losses, _ in runs.values()), strict=True))
        print(f"The losses of a step differ by at most {gap:.1e} of their size.")
