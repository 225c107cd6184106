"""Races `auto` against DDP, DDP with ZeroRedundancyOptimizer, FSDP2 and a hand-written DTensor plan.

A second `auto` gets another length in every step. Its time is given for as many tokens as the others' steps have.
"""

import argparse
import dataclasses

import common
import peers
import slow_link
from cases import REGIMES
from peers import PEERS

CHANGING = "Changing lengths"


def run(regime, args):
    contenders = {name: wrap(regime.model(), args.compile) for name, wrap in PEERS.items()}
    contenders |= {name: common.ours(regime.model(), strategy=name, compile=args.compile) for name in args.strategies}
    contenders[CHANGING] = common.ours(regime.model(), strategy=args.strategies[0], compile=args.compile)
    seconds = common.race(
        contenders, regime, args.steps, apart={CHANGING: dataclasses.replace(regime, lengths=args.lengths)}
    )
    best = min(PEERS, key=seconds.get)
    peaks = [common.peak_bytes(contenders[name], regime.batch()) for name in (best, args.strategies[0])]
    contenders.clear()
    alone = common.race({"alone": peers.alone(regime.model(), args.compile)}, regime, steps=3, warmup=2)
    return seconds, alone["alone"] / args.ranks, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regimes", nargs="+", choices=REGIMES, default=list(REGIMES))
    parser.add_argument("--strategies", nargs="+", default=["auto"], help="the first is compared with the best peer")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lengths", type=int, default=8, help="how many the second auto gets in turn")
    parser.add_argument("--compile", action="store_true", help="compile every contender")
    parser.add_argument("--slow-link", action="store_true", help="over 1 Gbit between network namespaces")
    args = parser.parse_args()
    common.print_header(
        "Regime", *PEERS, *args.strategies, CHANGING, "Limit", "Speed", "Changing / fixed", "Best peer, MB", "Ours, MB"
    )
    for name in args.regimes:
        seconds, limit, peaks = (slow_link if args.slow_link else common).launch(run, args.ranks, REGIMES[name], args)[
            0
        ]
        speed = min(seconds[peer] for peer in PEERS) / seconds[args.strategies[0]]
        cells = (f"{1e3 * value:.0f}" for value in (*seconds.values(), limit))
        common.print_row(
            name,
            *cells,
            f"{speed:.2f}",
            f"{seconds[args.strategies[0]] / seconds[CHANGING]:.2f}",
            *(f"{peak / 1e6:.0f}" for peak in peaks),
        )


if __name__ == "__main__":
    main()
