"""Lets trainers that each have ranks of their own take turns step by step, so that all meet the same machine."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import common
import torch
import torch.distributed as dist
import transformers


class Probe(transformers.TrainerCallback):
    """Times every step but the last, whose memory it measures as `common.peak_bytes` does."""

    def __init__(self, everyone, turn, count):
        """All `count` trainers meet at the barrier `everyone` after each one's step."""
        self.everyone, self.turn, self.count = everyone, turn, count
        self.seconds = []

    def wait_for(self, turns):
        for _ in range(turns):
            self.everyone.wait(timeout=1000)

    def on_step_begin(self, args, state, control, **parts):
        self.wait_for(self.count if state.global_step else 1 + self.turn)
        dist.barrier()
        if state.global_step == state.max_steps - 1:
            self.profile = torch.profiler.profile(profile_memory=True)
            self.profile.start()
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, model, optimizer, **parts):
        if state.global_step < state.max_steps:
            self.seconds.append(time.perf_counter() - self.start)
            return
        self.profile.stop()
        self.peak = common.resting_bytes(model, optimizer) + common.most_allocated(self.profile)
        self.wait_for(self.count - self.turn)


def _train(make_trainer, name, probe, *args):
    trainer = make_trainer(name, *args)
    trainer.add_callback(probe)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return probe.seconds, probe.peak, [entry["loss"] for entry in trainer.state.log_history[:-1]]


def race(make_trainer, names, *args):
    """For each name, the seconds of each step on two ranks and the peak bytes. Stops if the logged losses disagree."""
    with multiprocessing.Manager() as manager, ThreadPoolExecutor(len(names)) as threads:
        everyone = manager.Barrier(2 * len(names))

        def run(name):
            return common.launch(_train, 2, make_trainer, name, Probe(everyone, names.index(name), len(names)), *args)

        runs = [*threads.map(run, names)]
    found = {}
    for name, ranks in zip(names, runs, strict=True):
        seconds, peaks, losses = zip(*ranks, strict=True)
        torch.testing.assert_close(losses[0], runs[0][0][2], rtol=2e-4, atol=1e-6)
        found[name] = torch.tensor(seconds).amax(0), max(peaks)
    return found
