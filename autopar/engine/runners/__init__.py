"""The ways to run a call: as one graph, or in Python around graphs of its parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from autopar.engine.state import ModuleCall
from autopar.plans.plan import Plan


class Ran(NamedTuple):
    """A finished call."""

    result: object
    describe: Callable[[], Plan]
    trains: bool
    num_parameters: int | None = None  # that a graph has read. A call of one submodule does not read them all.


class Runner(Protocol):
    """Every rank runs the same calls by the same runner."""

    def run(self, request: ModuleCall) -> Ran:
        """Call the module."""

    def train_step(self, request: ModuleCall, scale: float | Tensor) -> Ran:
        """Call a module that returns a loss, and run backward from `scale` times that. The result is the loss."""


def finish_step(ran: Ran, scale: float | Tensor) -> Ran:
    assert isinstance(ran.result, Tensor)
    (ran.result * scale).backward()
    return ran._replace(result=ran.result.detach())
