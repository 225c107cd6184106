"""Races `auto` against DDP, DDP with ZeroRedundancyOptimizer, FSDP2 and a hand-written DTensor plan."""

import argparse

import common

PEERS = {"DDP": common.ddp, "DDP + ZeRO": common.ddp_zero, "FSDP2": common.fsdp2, "DTensor": common.dtensor}


def run(regime, strategies, steps):
    contenders = {name: wrap(regime.model()) for name, wrap in PEERS.items()}
    contenders |= {name: common.ours(regime.model(), strategy=name) for name in strategies}
    seconds = common.race(contenders, regime, steps)
    best = min(PEERS, key=seconds.get)
    return seconds, [common.peak_bytes(contenders[name], regime.batch()) for name in (best, strategies[0])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regimes", nargs="+", choices=common.REGIMES, default=list(common.REGIMES))
    parser.add_argument("--strategies", nargs="+", default=["auto"], help="the first is compared with the best peer")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    times = (f"{name}, ms" for name in (*PEERS, *args.strategies))
    common.print_header("Regime", *times, "Speed against the best peer", "Its peak, MB", "Ours, MB")
    for name in args.regimes:
        seconds, peaks = common.launch(run, args.ranks, common.REGIMES[name], args.strategies, args.steps)[0]
        speed = min(seconds[peer] for peer in PEERS) / seconds[args.strategies[0]]
        cells = (f"{1e3 * value:.0f}" for value in seconds.values())
        common.print_row(name, *cells, f"{speed:.2f}", *(f"{peak / 1e6:.0f}" for peak in peaks))


if __name__ == "__main__":
    main()
