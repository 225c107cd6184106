"""Whole steps with torch's Muon for the blocks' matrices and fused AdamW for the rest, on two ranks."""

import argparse

import common
import peers
import torch
import torch.distributed as dist
from cases import Regime
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.flop_counter import FlopCounterMode

import autopar

REGIME = Regime(128, 2048, 8, 128)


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


def with_muon(contender, muon=torch.optim.Muon):
    contender.optimizer = MuonAndAdamW(contender.model, muon)
    return contender


def local(model, **options):
    return common.Contender(autopar.autoparallelize(model, batch="local", **options), own_rows=True)


def owned_by_one_rank(matrices, **settings):
    return ZeroRedundancyOptimizer(matrices, torch.optim.Muon, **settings)


def update_flops(contender):
    """The busiest rank's. DTensor's products are counted at their whole size, so FSDP2's cannot be told."""
    contender.model(**REGIME.batch()).loss.backward()
    with FlopCounterMode(display=False) as counter:
        contender.optimizer.step()
    dist.all_reduce(most := torch.tensor(counter.get_total_flops()), dist.ReduceOp.MAX)
    return int(most)


def run(steps):
    contenders = {
        "DDP": with_muon(peers.ddp(REGIME.model())),
        "DDP with ZeroRedundancyOptimizer": with_muon(peers.ddp(REGIME.model()), owned_by_one_rank),
        "FSDP2": with_muon(peers.fsdp2(REGIME.model())),
        "`dp`": with_muon(common.ours(REGIME.model(), strategy="dp", optimizer="muon")),
        "`zero3`": with_muon(common.ours(REGIME.model(), strategy="zero3", optimizer="muon")),
        '`batch="local"`': with_muon(local(REGIME.model())),
    }
    seconds = common.race(contenders, REGIME, steps, tolerance=2e-3)  # Muon computes in bf16
    return seconds, {name: update_flops(each) for name, each in contenders.items() if name != "FSDP2"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    seconds, flops = common.launch(run, 2, parser.parse_args().steps)[0]
    common.print_header("Contender", "Step, ms", "Speed beside DDP", "The busiest rank's share of Muon's FLOPs")
    for name, each in seconds.items():
        share = f"{flops[name] / flops['DDP']:.0%}" if name in flops else ""
        common.print_row(name, f"{1e3 * each:.0f}", f"{seconds['DDP'] / each:.2f}", share)


if __name__ == "__main__":
    main()
