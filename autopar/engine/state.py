"""What the engine, the compiler and the runners of one wrapped model have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from autopar.capture.arguments.call import Call
from autopar.engine.notices import Notices
from autopar.ir.layout import owner_of
from autopar.planner.options import Options
from autopar.planner.targets import CallKind
from autopar.plans.plan import Plan
from autopar.runtime.call.outputs import Reader
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.world import World
from autopar.runtime.local.balancer import Balancer
from autopar.runtime.nodes.region import CodeCache
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import ParallelTensor, layout_of
from autopar.search.strategies import STAGES
from autopar.search.target import Target
from autopar.util.scopes import temporarily

Forward = Callable[..., object]


@dataclass(eq=False)
class ModuleCall:
    """One call of one module."""

    module: nn.Module
    forward: Forward
    call: Call
    outputs: str  # the option of that name, or another value that `choose_exits` takes
    kind: CallKind
    forward_mode: bool = False  # it runs under forward-mode AD
    as_training: bool = False  # under no_grad it runs the graph for calls with gradients, to draw what those do
    balancer: Balancer | None = None  # with batch="local", if calls of this kind are made by all ranks together
    # A subgraph has these:
    may_draw: bool = True  # not once the Python code around it has set the generator's state
    rows: Rows | None = None  # of the call that it is a part of
    place: str = ""  # its name, by which the ranks check that they have taken the same path
    compares_inputs: bool = True  # not if the same Python code has computed them on all ranks

    @property
    def numbers(self) -> tuple[int | float, ...]:
        return self.call.numbers


@dataclass(eq=False)
class Setup:
    """A model shares it with its deep copies, since they share their ranks. The first search settles the mesh."""

    world: World
    store: ParameterStore
    options: Options
    target: Target
    reader: Reader
    code_cache: CodeCache = field(default_factory=CodeCache)


class ModelState:
    """Of one wrapped model."""

    def __init__(self, model: nn.Module, setup: Setup, outer: ModelState | None = None) -> None:
        """With batch="local", graphs have a state of their own, for one rank or one group of the `outer` mesh."""
        self._outer = outer
        self.model = model
        self.setup = setup
        self.world = setup.world
        self.names: dict[nn.Module, str] = outer.names if outer else {}
        self.notices: Notices = outer.notices if outer else Notices(setup.world.is_first)
        self.placed: dict[int, nn.Parameter] = {}  # by id: the parameters whose layouts some graph relies on
        self.describe: Callable[[], Plan] | None = None  # makes the plan of the latest training call
        self.padding_is_read: set[nn.Module] = set()  # of these modules' outputs
        self.accumulates = False  # inside `no_sync`
        self.awaits_common_call = False  # a trainer's: each rank's next call with gradients, which it goes back through
        self.passes_through = False  # each module runs its own `forward`, as during a capture

    def passing_through(self) -> contextlib.AbstractContextManager[None]:
        return temporarily(self._outer or self, "passes_through", True)

    @property
    def is_pipelined(self) -> bool:
        layouts = (layout_of(p) for p in self.model.parameters() if isinstance(p, ParallelTensor))
        return STAGES in self.setup.target.roles or any(map(owner_of, layouts))

    def activity(self, module: nn.Module, kind: CallKind) -> str:
        """What a rank is about to do, in words that are the same on all ranks that do the same."""
        if kind is CallKind.SUBGRAPH:
            return "in a part of the model that runs in Python"
        name = "train_step" if kind.may_use_microbatches else self.names.get(module) or "the model"
        mode = "train" if module.training else "eval"
        return f"calling {name} in {mode} mode{'' if torch.is_grad_enabled() else ' under no_grad'}"
