"""Stands in for a wrapped model's `forward`: checks the call with the other ranks, finds its graph, runs it."""

from __future__ import annotations

import collections
import itertools
import uuid
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autopar.capture.model_state import ModelState
from autopar.capture.program import Call, Program
from autopar.errors import OptionError, RankError
from autopar.graph import fingerprint, type_of
from autopar.layout import Layout
from autopar.passes.search import Solution
from autopar.plan import Plan
from autopar.planner import Captured, Planner
from autopar.runtime import parameters, rng
from autopar.runtime.executor import Executor, Result
from autopar.runtime.inputs import accept, checksum
from autopar.runtime.outputs import Reader
from autopar.runtime.rows import Rows
from autopar.runtime.step import Step
from autopar.runtime.world import Peers, World
from autopar.state.sharding import require_values

MAX_GRAPHS = 32
_RESTLESS_CALLS = 8


@dataclass(frozen=True, eq=False)
class Variant:
    """The graph for one kind of call."""

    serial: int
    program: Program
    executor: Executor
    plan: Plan
    draws: bool
    trains: bool


class Engine:
    def __init__(self, model: torch.nn.Module, forward: Callable[..., Any], world: World, planner: Planner) -> None:
        self.model, self.forward, self.world, self.planner = model, forward, world, planner
        self.plan: Plan | None = None
        self.num_captures = 0
        self.accumulates = False
        self.unset: list[str] | None = []  # parameters that came without values, until a call has checked them
        self._stored: dict[str, Layout] = {}
        self._variants: collections.OrderedDict[Variant, Any] = collections.OrderedDict()
        self._by_key: dict[Any, list[Variant]] = {}
        self._solutions: dict[Any, Solution] = {}
        self._serials = itertools.count(1)
        self._call_keys: collections.deque[Any] = collections.deque(maxlen=_RESTLESS_CALLS)
        self._reader = Reader(world, world.on_first(lambda: uuid.uuid4().hex))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.unset is not None:
            require_values(self.world, self.model, self.unset)
            self.unset = None
        call, state = self._call(args, kwargs), ModelState(self.model)
        variant, seed = self._variant(call, state)
        if variant.trains or self.plan is None:
            self.plan = variant.plan
        if variant.draws:
            rng.advance()
        sources = [*state.tensors, *call.tensors, *variant.program.constants]
        results = variant.executor.run(Step(self.world, seed, self.accumulates), sources, self._reader, call.rows)
        return variant.program.finish(results, sources, state, call)

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Layout]:
        """Plan for a call without running it, and say how to store the parameters. Only shapes have to agree."""
        self.plan = self._variant(self._call(args, kwargs), ModelState(self.model), compare=False)[0].plan
        return self._stored

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = Call(args, kwargs)
        call.tensors = [accept(self.world, x, name) for x, name in zip(call.tensors, call.names, strict=True)]
        if self.planner.options.batch == "per_rank" and self.world.size > 1:
            call.rows = Rows(self.world, call.tensors, call.names)
            call.tensors = call.rows.join(call.tensors)
        return call

    def _variant(self, call: Call, state: ModelState, compare: bool = True) -> tuple[Variant, int]:
        device = self.world.device.type
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = call.key, modes, state.key
        known = self._by_key.get(key, [])
        sums = [checksum(x) for x in call.tensors] if compare and self.world.size > 1 else []
        mine = [zlib.crc32(repr(sums).encode()), sum(variant.serial for variant in known), rng.peek_seed()]
        everyone = self.world.gather_numbers(mine)
        seed = everyone[0][2]
        if any(theirs[0] != mine[0] for theirs in everyone):
            self._explain_inputs(call, sums)
        if all(theirs[1] == mine[1] for theirs in everyone):
            for variant in known:
                program = variant.program
                if not program.guards or program.serves([*state.tensors, *call.tensors, *program.constants], seed):
                    self._variants.move_to_end(variant)
                    self._call_keys.clear()
                    return variant, seed
        variant = self._build(call, seed)
        self._remember(key, variant)
        return variant, seed

    def _explain_inputs(self, call: Call, sums: list[int]) -> None:
        self._require_same_structure(call)

        def explain(first: dict[str, int], other: dict[str, int], rank: int) -> str:
            names = ", ".join(name for name in first if first[name] != other[name])
            if call.rows:
                return (
                    f"Rank {rank} passed other values for {names} than the first rank, and they have no rows to join."
                )
            return (
                f'Rank {rank} passed other values for {names} than the first rank. With batch="global" every rank '
                'passes the same whole batch. If each rank loads its own rows, pass batch="per_rank".'
            )

        self.world.require_same(dict(zip(call.names, sums, strict=True)), explain)
        raise RankError("The ranks passed their arguments in different orders.")

    def _require_same_structure(self, call: Call) -> None:
        self.world.require_same(
            {name: f"{x.dtype} {tuple(x.shape)}" for name, x in zip(call.names, call.tensors, strict=True)},
            lambda first, other, rank: (
                f"The ranks passed different inputs: {first} on the first, but {other} on rank {rank}. With "
                'batch="global" every rank passes the same whole batch; for rows of its own, pass batch="per_rank".'
            ),
        )

    def _build(self, call: Call, seed: int) -> Variant:
        self._require_same_structure(call)
        if not self._stored and not torch.is_grad_enabled():
            # Parameters are placed once, so place them for training even if the first call only evaluates.
            with torch.inference_mode(False), torch.enable_grad():
                self._solve(self._capture(call, seed))
        captured = self._capture(call, seed)
        solution = self._solve(captured)
        rewritten = self.world.together(lambda: self.planner.rewrite(captured, solution, self.world.coordinate))
        program = captured.program
        outputs: Any = program.graph.output_node().args[0]
        results = [
            Result(name, type_of(value).shape, layout, exit.final_layout(layout, self.world.mesh), *exit, contiguous)
            for name, value, layout, exit, contiguous in zip(
                program.names, outputs, rewritten.result_layouts, captured.exits, program.contiguous, strict=False
            )
        ]
        roles = [node.meta["role"] for node in program.graph.find_nodes(op="placeholder")]
        return Variant(
            next(self._serials),
            program,
            Executor(self.world, rewritten.module.forward, roles, results, program.written),
            self.planner.describe(captured, solution, rewritten),
            draws=program.draws,
            trains=any(type_of(value).requires_grad for value in outputs[: program.num_results]),
        )

    def _capture(self, call: Call, seed: int) -> Captured:
        self.num_captures += 1
        num_rows = call.rows.total if call.rows else None
        return self.world.together(lambda: self.planner.capture(self.model, self.forward, call, seed, num_rows))

    def _solve(self, captured: Captured) -> Solution:
        """The first rank searches, and the others take its answer."""
        constants = [checksum(x) for x in captured.program.constants]
        key = fingerprint(captured.program.graph), tuple(captured.exits)
        self.world.require_same(
            (key, constants),
            lambda first, other, rank: (
                f"The model computes something else on rank {rank} than on the first rank. Check that all ranks pass "
                "the same arguments, are in the same train and grad mode, and seed `random` and numpy alike."
            ),
        )
        if key not in self._solutions:
            self._solutions[key] = self.world.on_first(lambda: self.planner.solve(captured, self._stored))
            if len(self._solutions) > MAX_GRAPHS:
                del self._solutions[next(iter(self._solutions))]
        solution = self._solutions[key]
        if solution.storage != self._stored:
            with torch.inference_mode(False):
                parameters.settle(self.world, self.model.named_parameters(), solution.storage)
            self._stored = solution.storage
        return solution

    def _remember(self, key: Any, variant: Variant) -> None:
        self._call_keys.append(key[0])
        if self._call_keys.count(key[0]) == _RESTLESS_CALLS and self.world.is_first:
            warnings.warn(
                "autopar captures this model anew on every call, which is slow: its forward pass reads Python values "
                "that keep changing, such as a counter, random.random() or a tensor's .item().",
                stacklevel=2,
            )
        if variant.program.python_rng:
            return
        self._variants[variant] = key
        self._by_key.setdefault(key, []).append(variant)
        if len(self._variants) > MAX_GRAPHS:
            oldest, key = self._variants.popitem(last=False)
            self._by_key[key].remove(oldest)
            if not self._by_key[key]:
                del self._by_key[key]


def engine_of(model: Any) -> Engine | None:
    return vars(model).get("_autopar") if isinstance(model, torch.nn.Module) else None


def peers_of(model: torch.nn.Module) -> Peers:
    """The ranks that hold `model`, or a wrapped part of it."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"Expected a torch.nn.Module, not a {type(model).__name__}. The path comes first.")
    return next((engine.world for module in model.modules() if (engine := engine_of(module))), Peers())
