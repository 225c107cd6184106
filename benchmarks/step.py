"""Races `auto` against DDP, FSDP2 and a hand-written DTensor plan, with the same fused AdamW."""

import argparse

import common

PEERS = {"DDP": common.ddp, "FSDP2": common.fsdp2, "DTensor": common.dtensor}


def run(regime, strategies, steps):
    contenders = {name: wrap(regime.model()) for name, wrap in PEERS.items()}
    contenders |= {name: common.ours(regime.model(), strategy=name) for name in strategies}
    return common.race(contenders, regime, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regimes", nargs="+", choices=common.REGIMES, default=list(common.REGIMES))
    parser.add_argument("--strategies", nargs="+", default=["auto"], help="the first is compared with the best peer")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    common.print_header("Regime", *(f"{name}, ms" for name in (*PEERS, *args.strategies)), "Against the best peer")
    for name in args.regimes:
        seconds = common.launch(run, args.ranks, common.REGIMES[name], args.strategies, args.steps)[0]
        speed = min(seconds[peer] for peer in PEERS) / seconds[args.strategies[0]]
        common.print_row(name, *(f"{1e3 * value:.0f}" for value in seconds.values()), f"{speed:.2f}")


if __name__ == "__main__":
    main()
