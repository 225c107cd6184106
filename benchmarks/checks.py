"""What the checks of a step cost: the guards of its graph, the inputs' checksums and the exchanges of status.

One model takes every other step with all of these patched out.
"""

import argparse
import contextlib
import types

import common
from cases import REGIMES

from autopar.capture.python_state.reads import Reads
from autopar.engine import call_checks
from autopar.engine.runners import graph
from autopar.runtime.comm.control import ControlChannel
from autopar.runtime.params.parameters import ParameterRegistry
from autopar.runtime.params.shards import Shards

SHORTCUTS = [
    (Reads, "hold", lambda self: self.values or self._read_again()),
    (ParameterRegistry, "is_current", lambda self, model: True),
    (Shards, "note_write", lambda self, *description: None),
    (ControlChannel, "exchange", lambda self, activity, value, role=None: [value] * len(self.ranks)),
    (call_checks, "input_checksums", lambda tensors: []),
    (graph, "with_entries", lambda world, results, names, feeds: results),
]


@contextlib.contextmanager
def unchecked():
    originals = [getattr(owner, name) for owner, name, _ in SHORTCUTS]
    for owner, name, shortcut in SHORTCUTS:
        setattr(owner, name, shortcut)
    yield
    for (owner, name, _), original in zip(SHORTCUTS, originals, strict=True):
        setattr(owner, name, original)


def run(regime, steps):
    checked = common.ours(regime.model())
    other = types.SimpleNamespace(step=unchecked()(checked.step))
    checked.step(regime.batch())
    checked.optimizer.param_groups[0]["lr"] = 0  # the race compares their losses
    return common.race({"checked": checked, "unchecked": other}, regime, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    seconds = common.launch(run, 2, REGIMES["small"], parser.parse_args().steps)[0]
    common.print_header("Step, ms", "Without the checks, ms", "They add")
    common.print_row(
        *(f"{1e3 * x:.1f}" for x in seconds.values()), f"{seconds['checked'] / seconds['unchecked'] - 1:.1%}"
    )


if __name__ == "__main__":
    main()
