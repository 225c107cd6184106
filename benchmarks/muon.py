"""Whole steps with Muon for the blocks' matrices and fused AdamW for the rest, on two ranks."""

import argparse
import functools
import itertools

import common
import matrix_optimizers
import peers
import torch
import torch.distributed as dist
from cases import Regime
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.flop_counter import FlopCounterMode

import autopar


def compiled_muon(matrices, **settings):
    return matrix_optimizers.Muon(matrices, orthogonal=torch.compile(matrix_optimizers.orthogonal), **settings)


OPTIMIZERS = {"torch's": torch.optim.Muon, "A user's own": matrix_optimizers.Muon, "The same, compiled": compiled_muon}


class MuonAndAdamW:
    def __init__(self, model, muon):
        named = dict(model.named_parameters())
        matrices = [named.pop(name) for name, p in [*named.items()] if p.ndim == 2 and ".layers." in name]
        self.muon, self.adamw = muon(matrices, lr=1e-3), torch.optim.AdamW(named.values(), lr=1e-4, fused=True)

    def step(self):
        self.muon.step()
        self.adamw.step()

    def zero_grad(self):
        self.muon.zero_grad()
        self.adamw.zero_grad()


def local(model):
    return common.Contender(autopar.autoparallelize(model, batch="local"), own_rows=True)


def owned_by_one_rank(muon, matrices, **settings):
    return ZeroRedundancyOptimizer(matrices, muon, **settings)


def update_flops(contender, batch):
    """The busiest rank's."""
    contender.model(**batch).loss.backward()
    with FlopCounterMode(display=False) as counter:
        contender.optimizer.step()
    dist.all_reduce(most := torch.tensor(counter.get_total_flops()), dist.ReduceOp.MAX)
    return int(most)


def run(muon, regime, steps):
    """Each contender's seconds a step, and the largest share of Muon's FLOPs that a rank of ours has."""
    ours = {
        "`dp`": common.ours(regime.model(), strategy="dp", optimizer="muon"),
        "`zero3`": common.ours(regime.model(), strategy="zero3", optimizer="muon"),
        '`batch="local"`': local(regime.model()),
    }
    contenders = {
        "DDP": peers.ddp(regime.model()),
        "DDP + ZeRO": peers.ddp(regime.model()),
        "FSDP2": peers.fsdp2(regime.model()),
        **ours,
    }
    for name, contender in contenders.items():
        kind = functools.partial(owned_by_one_rank, muon) if name == "DDP + ZeRO" else muon
        contender.optimizer = MuonAndAdamW(contender.model, kind)
    seconds = common.race(contenders, regime, steps, tolerance=2e-3)  # torch's Muon computes in bf16
    most = max(update_flops(each, regime.batch()) for each in ours.values())
    return seconds, most / update_flops(contenders["DDP"], regime.batch())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--hidden", type=int, nargs="+", default=[128, 256])
    args = parser.parse_args()
    for row, (name, hidden) in enumerate(itertools.product(OPTIMIZERS, args.hidden)):
        seconds, share = common.launch(run, 2, OPTIMIZERS[name], Regime(hidden, 2048, 8, 128), args.steps)[0]
        if not row:
            common.print_header("Muon", "Hidden size", *seconds, "Our busiest rank's share of its FLOPs")
        common.print_row(name, hidden, *(f"{1e3 * each:.0f}" for each in seconds.values()), f"{share:.0%}")


if __name__ == "__main__":
    main()
