"""Models outside transformers beside DDP on two ranks, after a check of the loss and the gradients against one device.

It needs: pip install timm torch_geometric neuraloperator monai tyro torchdata tensorboard tabulate einops triton
and:      pip install --no-deps torchtitan==0.2.2
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from common import autopar, launch, print_header, print_row
from other_jobs import JOBS

from autopar.engine.engine import engine_of


class Trainee:
    """`part` picks the samples that this rank passes."""

    def __init__(self, job, wrap, part):
        torch.manual_seed(0)
        self.job, self.part, self.module = job, part, job.build()
        self.model = wrap(self.module)
        self.optimizers = job.optimizers(self.module)

    def batch(self, samples):
        return self.job.collate(own) if (own := self.part(samples)) else None

    def backward(self, batch):
        loss = self.job.loss(self.model, *batch)
        loss.backward()
        return loss.detach()

    def step(self, batch):
        if batch:
            self.backward(batch)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()


def own_half(samples):
    half = len(samples) // 2
    return samples[dist.get_rank() * half :][:half]


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)


def as_under_ddp(model):
    return autopar.autoparallelize(model, batch="local", broadcast_buffers=False)


def error_of(ours, job, step):
    """The larger relative error of the loss and of all gradients together, at the weights that training has reached."""
    alone = Trainee(job, lambda model: model, list)
    weights = dict(ours.module.named_parameters()) | dict(ours.module.named_buffers())
    with torch.no_grad():
        for name, x in (*alone.module.named_parameters(), *alone.module.named_buffers()):
            x.copy_(weights[name].full_tensor() if hasattr(weights[name], "full_tensor") else weights[name])
    actual, expected = (each.backward(each.batch(job.samples(step))) for each in (ours, alone))
    pairs = [
        (a.grad.full_tensor().to_dense(), b.grad.to_dense())
        for a, b in zip(ours.module.parameters(), alone.module.parameters(), strict=True)
        if b.grad is not None
    ]
    difference, size = (
        torch.stack([x.norm() for x in side]).norm() for side in ([a - b for a, b in pairs], [b for _, b in pairs])
    )
    return max(float((actual / expected - 1).abs()), float(difference / size))


def race(name, steps, warmup, strategy):
    job = JOBS[name]
    ours = Trainee(job, lambda model: autopar.autoparallelize(model, strategy=strategy), list)
    if job.batch == 1:
        trainees = [Trainee(job, lambda model: model, lambda samples: samples[dist.get_rank() :]), ours]
    else:
        local = Trainee(job, as_under_ddp, own_half)
        trainees = [Trainee(job, ddp, own_half), ours, local]
    seconds, captures = torch.zeros(len(trainees), warmup + steps), []
    for step in range(warmup + steps):
        samples = job.samples(step)
        for turn in range(len(trainees)):
            trainee = trainees[number := (step + turn) % len(trainees)]
            batch = trainee.batch(samples)
            dist.barrier()
            start = time.perf_counter()
            trainee.step(batch)
            seconds[number, step] = time.perf_counter() - start
        captures.append(engine_of(ours.model).num_captures)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    timed = seconds[:, warmup:]
    speeds = [statistics.median((timed[0] / row).tolist()) for row in timed[1:]]
    last_capture = captures.index(captures[-1]) + 1
    return (timed.median(1).values * 1e3).tolist(), speeds, last_capture, error_of(ours, job, warmup + steps - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--warmup", type=int, default=10)
    parser.add_argument("--strategy", default="auto")
    options = parser.parse_args()
    print_header("Job", "DDP, ms", "Ours, ms", "Speed", 'Speed with `batch="local"`', "Last capture in step", "Error")
    for name in options.jobs:
        (times, speeds, last_capture, error), _ = launch(race, 2, name, options.steps, options.warmup, options.strategy)
        cells = [f"{x:.2f}" for x in speeds]
        print_row(name, f"{times[0]:.0f}", f"{times[1]:.0f}", *[*cells, ""][:2], last_capture, f"{error:.0e}")


if __name__ == "__main__":
    main()
