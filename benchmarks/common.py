"""Runs, times and measures the contenders of a benchmark."""

import contextlib
import importlib
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

sys.path.append(str(Path(__file__).parents[1]))  # so that a checkout needs no installing
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))  # for their harness

from allocations import most_allocated

import autopar

DOCS = Path(__file__).parents[1] / "docs"


def prepare_environment(keep_pages=True):
    """One thread a rank. With `keep_pages` freed memory stays with the process, so page faults decide no race."""
    os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", KINETO_LOG_LEVEL="6")
    if keep_pages:
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 36))


def launch(fn, ranks, *args, keep_pages=True):
    prepare_environment(keep_pages)
    if "host_cuda" in sys.modules:  # on the stand-in, gloo alone would hold a buffer for longer than NCCL does
        return importlib.import_module("nccl_model").under_nccl_model(ranks, fn, *args, timeout=3000)
    return autopar.launch(fn, ranks, *args, timeout=3000)


class Contender:
    def __init__(self, model, own_rows=False, context=contextlib.nullcontext):
        self.model, self.own_rows, self.context = model, own_rows, context
        # A fused optimizer cannot mix plain tensors and DTensors in one group.
        trained = [p for p in model.parameters() if p.requires_grad]
        kinds = [[p for p in trained if isinstance(p, DTensor) == sharded] for sharded in (True, False)]
        self.optimizer = torch.optim.AdamW([{"params": kind} for kind in kinds if kind], lr=1e-4, fused=True)

    def unfused(self):
        """With torch's default AdamW, whose scratch memory a plan counts."""
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        return self

    def step(self, batch):
        if self.own_rows:
            batch = {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}
        with self.context():
            loss = self.model(**batch).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def ours(model, mesh=None, **options):
    return Contender(autopar.autoparallelize(model, mesh, **options))


class Stepper(Contender):
    """Goes through `train_step`."""

    def step(self, batch):
        loss = autopar.train_step(self.model, **batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def race(contenders, regime, steps, warmup=3, device="cpu", apart=None, tolerance=2e-4):
    """Each contender's median seconds a step, taking turns step by step. Stops if their losses disagree.

    `apart` gives some contenders a regime of their own. Their times are scaled to as many tokens as the others'.
    """
    seconds = {name: [] for name in contenders}
    for step in range(warmup + steps):
        losses = {}
        for name, contender in contenders.items():
            own = (apart or {}).get(name, regime)
            batch = {key: x.to(device) for key, x in own.batch(step).items()}
            dist.barrier()
            start = time.perf_counter()
            loss = contender.step(batch)
            if device == "cuda":
                torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) * regime.length_at(step) / own.length_at(step))
            loss = loss.full_tensor() if isinstance(loss, DTensor) else loss
            dist.all_reduce(loss)
            if own is regime:
                losses[name] = float(loss) / dist.get_world_size()
        if max(losses.values()) - min(losses.values()) > tolerance * min(losses.values()):
            raise AssertionError(f"The losses of step {step} disagree: {losses}")
    times = torch.tensor([seconds[name][warmup:] for name in contenders])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return {name: statistics.median(row) for name, row in zip(contenders, times.tolist(), strict=True)}


def resting_bytes(model, optimizer):
    """Weights, buffers and optimizer state."""
    state = [x for each in getattr(optimizer, "optim", optimizer).state.values() for x in each.values()]
    tensors = [*model.parameters(), *model.buffers(), *state]
    storages = [(x.to_local() if isinstance(x, DTensor) else x).untyped_storage() for x in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes(contender, batch):
    """What rests between steps, plus the most that the allocator hands out during one."""
    contender.step(batch)
    if torch.cuda.is_available():
        batch = {name: x.cuda() for name, x in batch.items()}  # as in a script, and as a plan counts it
        torch.cuda.reset_peak_memory_stats()
        contender.step(batch)
        return torch.cuda.max_memory_allocated()
    resting = resting_bytes(contender.model, contender.optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        contender.step(batch)
    return resting + most_allocated(profile)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
