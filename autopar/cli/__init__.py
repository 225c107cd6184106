"""The command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence

from autopar.cli import flags, planning, running
from autopar.errors import AutoparError
from autopar.util.units import printable
from autopar.util.versions import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autopar", description="An automatic parallelizer for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True)

    def command(run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub

    plan, fit, sweep = map(command, (planning.plan, planning.fit, planning.sweep))
    show, diff = map(command, (planning.show, planning.diff))
    measure, verify, doctor = map(command, (running.calibrate, running.verify, running.doctor))
    for sub in (plan, verify):
        sub.add_argument("--mesh", type=flags.mesh, required=True, help="a shape such as 8x8, or a device count")
    fit.add_argument("--max-devices", type=flags.device_count, default=4096, help="default: %(default)s")
    sweep.add_argument("--devices", type=flags.device_counts, required=True, help="counts, such as 8,16,32")
    sweep.add_argument("--batch-per-device", type=flags.count, metavar="ROWS", help="takes the place of --batch")
    flags.add_job(verify, rows=4, length=32)
    for sub in (plan, fit, sweep):
        flags.add_job(sub, rows=8, length=1024)
        flags.add_training(sub)
    for sub in (plan, fit):
        sub.add_argument("--json", metavar="FILE", help="write the plan, for plan= and for show and diff")
    plan.add_argument("--explain", metavar="MODULE", help="also print what this module's other layouts would cost")
    show.add_argument("file")
    for sub in (plan, fit, sweep, show):
        sub.add_argument("--html", metavar="FILE", help="write a report")
    diff.add_argument("first")
    diff.add_argument("second")
    measure.add_argument("output", nargs="?", default="hardware.json", help="default: %(default)s")
    measure.add_argument("--mesh", type=flags.mesh, help="default: torchrun's ranks, or else two local ones")
    doctor.add_argument("output", nargs="?", default="autopar-doctor.json", help="the report (default: %(default)s)")
    doctor.add_argument("--folder", default=".", help="where checkpoints will go (default: the current one)")
    doctor.add_argument("--ranks", type=flags.count, help="without torchrun (default: one for each GPU, or else two)")
    doctor.add_argument("--timeout", type=flags.count, default=60, help="seconds to wait for a rank (default: 60)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        return args.run(args)
    except AutoparError as error:
        print("autopar:", printable(str(error), keep="\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
