"""Races train_step on padded, partly labelled batches against DDP, FSDP2, DTensor and DDP around a hand rewrite."""

import argparse
import functools
from unittest import mock

import common
import peers
import torch
import torch.distributed as dist
from jobs import JOBS

import autopar

PEERS, BY_HAND, DENSE = ("DDP", "FSDP2", "DTensor"), "By hand", "Ours, dense"


class OwnRows(common.Contender):
    """A data-parallel peer. It pads its rows to their own longest, and weighs its loss by its share of the labels."""

    def __init__(self, contender, shifts):
        vars(self).update(vars(contender), shifts=shifts)

    def step(self, batch):
        own = {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}
        if "attention_mask" in own:
            longest = int(own["attention_mask"].sum(1).max())
            own = {name: x[:, :longest] for name, x in own.items()}
        mine, everyones = ((each["labels"][..., self.shifts :] != -100).sum() for each in (own, batch))
        loss = self.model(**own).loss * (dist.get_world_size() * mine / everyones)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def run(job, args):
    def build():
        return job.model().to(args.device, torch.bfloat16 if args.device == "cuda" else None)

    own_rows = functools.partial(OwnRows, shifts=int("attention_mask" in job.batch(0)))
    contenders = {"DDP": own_rows(peers.ddp(build())), "FSDP2": own_rows(peers.fsdp2(build()))}
    if job.rewrite:
        contenders |= {"DTensor": peers.dtensor(build()), BY_HAND: own_rows(peers.ddp(job.rewrite(build())))}
    contenders["Ours"] = common.Stepper(autopar.autoparallelize(build(), strategy=args.strategy))
    if args.dense:
        contenders[DENSE] = Dense(autopar.autoparallelize(build(), strategy=args.strategy))
    tolerance = 2e-2 if args.device == "cuda" else 2e-4
    return common.race(contenders, job, args.steps, warmup=4, device=args.device, tolerance=tolerance)


class Dense(common.Stepper):
    """Ours without the packed graph."""

    def step(self, batch):
        with mock.patch("autopar.planner.analyze.with_packer", lambda target, dense, *rest: dense):
            return super().step(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="on GPUs the models are in bf16")
    parser.add_argument("--dense", action="store_true", help="also race ours with every token computed")
    args = parser.parse_args()
    columns = [*PEERS, BY_HAND, "Ours", *[DENSE] * args.dense]
    common.print_header("Job", *columns, "By hand / best peer", "Ours / best peer")
    for name in args.jobs:
        seconds = common.launch(run, args.ranks, JOBS[name], args)[0]
        best = min(seconds[peer] for peer in PEERS if peer in seconds)
        times = (f"{1e3 * seconds[each]:.0f}" if each in seconds else "" for each in columns)
        speeds = (f"{best / seconds[each]:.2f}" if each in seconds else "" for each in (BY_HAND, "Ours"))
        common.print_row(name, *times, *speeds)


if __name__ == "__main__":
    main()
