"""A model's graphs: finds the one that serves a call, and drops the least recently used. It needs no other rank."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from autopar.capture.arguments.call import Call
from autopar.capture.guards import Values
from autopar.capture.program import Program
from autopar.engine.misses import MAX_GRAPHS, Misses, SizeHistory
from autopar.engine.state import ModuleCall
from autopar.ir.sizes import PerShape, Sizes
from autopar.plans.plan import Plan
from autopar.runtime.call.executor import Executor
from autopar.runtime.local.balancer import Balancer
from autopar.runtime.packing.microbatches import Packed
from autopar.runtime.packing.survey import Survey

Pack = Callable[[Sequence[Tensor], Sizes | None, Balancer | None], Sequence[Packed]]
ShouldPack = Callable[[Sequence[Tensor], Sizes | None], bool]


@dataclass
class Audits:
    """When a graph is compared with a plain trace. The first two count exchanges of status."""

    made_at: int
    due_at: int
    affordable_at: float  # on this rank's clock
    has_passed: bool = False
    serves_no_grad: bool = False


class LeftOutPadding(NamedTuple):
    """Which entries of a batch's outputs are missing, and the dense graph that has them. That is made on demand."""

    entries: Callable[[Survey], dict[int, np.ndarray]]
    dense: Callable[[], CachedGraph]


@dataclass(frozen=True, eq=False)
class CachedGraph:
    """The graph for one kind of call."""

    serial: int
    numbers: tuple[int | float, ...]
    program: Program
    executor: Executor
    plan: Plan
    trains: bool
    audits: Audits
    serves: PerShape[bool] | None  # for a graph with symbolic sizes: whether its plan suits a call
    pack: Pack | None = None  # for a packed graph
    padding: LeftOutPadding | None = None  # for one whose outputs may lack their values at padded positions
    should_pack: ShouldPack | None = None  # for one that is dense because of its example's counts

    def serves_sizes(self, sizes: Sizes) -> bool:
        return self.serves is not None and sizes[self.serves]

    def suits(self, call: Call, values: Values, sizes: Sizes | None) -> tuple[bool, Sizes | None]:
        """Whether it serves a call with these tensors' values, and the sizes with those that depend on them."""
        program = self.program
        if not (program.guards or self.should_pack):
            return True, sizes
        sources = program.sources(call.tensors)
        if program.guards:
            if (numbers := program.check_guards(sources, values, call.numbers)) is None:
                return False, None
            sizes = program.symbols.sizes_for(numbers) if program.symbols else None
        is_planned_for = sizes is None or self.serves_sizes(sizes)
        return is_planned_for and not (self.should_pack and self.should_pack(sources, sizes)), sizes


Hit = tuple[CachedGraph, Sizes | None]  # a graph, and its symbols' values in one call


class GraphCache:
    """The graphs of a model and of its parts."""

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._graphs: dict[nn.Module, collections.OrderedDict[Hashable, list[CachedGraph]]] = {}
        self._histories: collections.OrderedDict[Hashable, SizeHistory] = collections.OrderedDict()
        self.misses: dict[nn.Module, Misses] = collections.defaultdict(Misses)

    def clear(self) -> None:
        self._graphs.clear()

    def drop(self, module: nn.Module) -> None:
        self._graphs.pop(module, None)

    def key(self, request: ModuleCall) -> Hashable:
        """Equal for calls that differ only in their sizes, numbers and values."""
        autocast = torch.is_autocast_enabled(self._device_type) and torch.get_autocast_dtype(self._device_type)
        modes = (
            torch.is_grad_enabled() or request.as_training,
            autocast,
            torch.get_default_dtype(),
            request.forward_mode,
        )
        joined = request.call.rows and request.call.rows.joined
        return request.call.kind, modes, request.outputs, request.kind, request.module.training, joined

    def alike(self, request: ModuleCall) -> Sequence[CachedGraph]:
        """All graphs for calls with the same key."""
        graphs = self._graphs.get(request.module)
        return graphs.get(self.key(request), ()) if graphs else ()

    def find(self, request: ModuleCall) -> list[Hit]:
        """The graphs for these types, sizes and Python values, the latest first. Guards on tensors are still open."""
        graphs, key = self._graphs.get(request.module), self.key(request)
        if graphs is None or (known := graphs.get(key)) is None:
            return []
        graphs.move_to_end(key)
        found: list[Hit] = []
        numbers = request.numbers
        for graph in known:
            if (symbols := graph.program.symbols) is None:
                sizes, fits = None, graph.numbers == numbers
            else:
                sizes = symbols.sizes_for(numbers)
                fits = sizes is not None and (symbols.num_measured > 0 or graph.serves_sizes(sizes))
            if fits and graph.program.state.hold() and not graph.program.objection(request.call):
                found.append((graph, sizes))
                if not graph.program.guards:
                    break
        if found and found[0][0] is not known[0] and not found[0][0].program.draws:
            known.sort(key=lambda graph: graph is not found[0][0])
        return found

    def first_suiting(
        self, known: Sequence[Hit], request: ModuleCall, seed: int, agree: Callable[[Tensor], Tensor]
    ) -> Hit | None:
        """Of the graphs that `find` has given, the one whose guards hold. `agree` gives the first rank's value."""
        for graph, sizes in known:
            values = Values(seed, agree=agree if graph.program.guards_need_ranks else None)
            suits, sizes = graph.suits(request.call, values, sizes)
            if suits:
                self.misses[request.module].in_a_row.clear()
                return graph, sizes
        return None

    def history(self, request: ModuleCall) -> SizeHistory:
        key = request.module, self.key(request)
        history = self._histories[key] = self._histories.pop(key, SizeHistory())
        if len(self._histories) > 8 * MAX_GRAPHS + 4 * len(self._graphs):
            self._histories.popitem(last=False)
        return history

    def add(self, module: nn.Module, key: Hashable, graph: CachedGraph) -> None:
        graphs = self._graphs.setdefault(module, collections.OrderedDict())
        known = graphs.setdefault(key, [])
        # Another graph would draw other numbers from the same seed, so a call stays with the first that has served it.
        known.insert(len(known) if graph.program.draws else 0, graph)
        graphs.move_to_end(key)
        if sum(map(len, graphs.values())) > MAX_GRAPHS:
            oldest = next(iter(graphs))
            del graphs[oldest][0 if graphs[oldest][-1] is graph else -1]
            self.misses[module].num_dropped += 1
            if not graphs[oldest]:
                del graphs[oldest]
