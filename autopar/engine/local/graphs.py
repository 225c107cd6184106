"""Compiles and runs a rank's own calls, with the compiler and the cache that serve a whole mesh otherwise."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from autopar.capture.arguments.call import Call
from autopar.capture.program import Program
from autopar.engine.cache import CachedGraph, Hit
from autopar.engine.call_checks import CallChecks
from autopar.engine.compile import Compiler, DrawsWithoutGradients
from autopar.engine.runners import Ran
from autopar.engine.runners.graph import GraphRunner, after_microbatches, ran_by
from autopar.engine.state import Forward, ModelState, ModuleCall, Setup
from autopar.errors import GraphBreak, RankError
from autopar.ir.graph import is_lazy, is_parameter, outputs_of, type_of
from autopar.ir.layout import REPLICATED, Layout
from autopar.planner.local import LocalChoice, LocalPlanner, for_kind, outputs_option
from autopar.planner.targets import CallKind
from autopar.runtime.call.backward import with_entries
from autopar.runtime.call.outputs import Reader
from autopar.runtime.local.balancer import Balancer
from autopar.runtime.local.unsharder import Unsharder
from autopar.runtime.local.weights import GraphWeights, ModuleWeights
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.pipeline.accumulation import HandOver
from autopar.runtime.pipeline.executor import PipelineExecutor
from autopar.runtime.step import Step
from autopar.search.captured import Captured
from autopar.search.solve import Solution

Scale = float | Tensor | None  # of the loss, for a call of `train_step`


class OwnCompiler(Compiler):
    """The data-parallel axes are not on its mesh, so it moves no parameter. What it cannot compile runs in Python."""

    def __init__(self, state: ModelState) -> None:
        super().__init__(state)
        self._target = state.setup.target

    def compile(self, request: ModuleCall, seed: int) -> Hit:
        target = for_kind(self._target, request.kind)
        self._setup.target = dataclasses.replace(target, balances_tokens=request.balancer is not None)
        failures = self._world.num_failures
        try:
            return super().compile(request, seed)
        except (GraphBreak, DrawsWithoutGradients):
            raise
        except Exception as error:
            if isinstance(error, RankError) and self._world.num_failures > failures:  # and not a disagreement
                raise
            raise GraphBreak(str(error).partition("\n")[0]) from error

    def _stored(self) -> dict[str, Layout]:
        return {name: (REPLICATED,) for name, _ in self._state.model.named_parameters()}

    def _place_for_training(self, request: ModuleCall, seed: int) -> None:
        """One rank has nothing to place."""

    def _place(self, captured: Captured, solution: Solution) -> bool:
        return True

    def _agree(self, captured: Captured, kind: CallKind) -> Hashable:
        key, program = super()._agree(captured, kind), captured.program
        sources = captured.analysis.placeholders
        if any(is_parameter(sources[at]) for at in (*program.written, *program.passed_on.values())):
            raise GraphBreak("It writes to a parameter, or returns one.")
        if any(type_of(x).requires_grad for x in new_values(program)):
            raise GraphBreak("It writes values that have a gradient into an argument or a buffer.")
        return key


def new_values(program: Program) -> Sequence[torch.fx.Node]:
    """Of the placeholders that the call writes to."""
    return outputs_of(program.graph)[program.num_results :][: len(program.written)]


class _OwnChecks(CallChecks):
    """One rank's graph draws from that rank's generator, and so gets the numbers that the model's own code would."""

    def __init__(self, store: ParameterStore) -> None:
        super().__init__(store)
        self.drawing_in_order: weakref.WeakKeyDictionary[CachedGraph, bool] = weakref.WeakKeyDictionary()

    def note_agreed(self, graph: CachedGraph) -> None:
        if (in_order := self.drawing_in_order.get(graph)) is None:
            program = graph.program
            is_elsewhere = any(guard.draws for guard in program.guards)
            is_elsewhere |= any("random" in node.meta and is_lazy(node) for node in program.graph.nodes)
            in_order = not (is_elsewhere or isinstance(graph.executor, PipelineExecutor))
            self.drawing_in_order[graph] = in_order
        if not in_order:
            super().note_agreed(graph)


class OwnGraphs:
    """Where no axis splits the model. `run` raises GraphBreak if the call has to run in Python."""

    def __init__(
        self, outer: ModelState, planner: LocalPlanner, choice: LocalChoice, unsharder: Unsharder, shown: ModuleWeights
    ) -> None:
        self._choice, self._homes = choice, planner.units.homes
        self._unsharder, self._shown, self._all_ranks = unsharder, shown, outer.world
        self.balancer: Balancer | None = None  # during a call of a kind that all ranks make together
        self._world = world = outer.world.along(choice.model_axes)
        options = dataclasses.replace(outer.setup.options, batch="global", plan=None, offload=False)
        options = dataclasses.replace(options, outputs=outputs_option(options, choice, CallKind.CALL))
        setup = Setup(world, ParameterStore(world), options, planner.group_target(choice), Reader(world))
        self._state = ModelState(outer.model, dataclasses.replace(setup, code_cache=outer.setup.code_cache), outer)
        self.compiler, self._checks = self._make_parts()
        self.runner = GraphRunner(self._state, self.compiler, self._checks)

    def _make_parts(self) -> tuple[Compiler, CallChecks]:
        return OwnCompiler(self._state), _OwnChecks(self._state.setup.store)

    def run(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object], scale: Scale
    ) -> Ran:
        """With a `scale` the result is a loss, whose backward pass finishes the step."""
        with self._shown.showing_parameters():
            request = self._request(module, forward, args, kwargs, scale)
            request.balancer, self.balancer = self.balancer, None
            graph, step, sources = self.runner.begin(request)
            if request.balancer:
                request.balancer.decline()
            moves_tokens = any(each.arrangement.exchange for each in step.microbatches)
            assert isinstance(self._checks, _OwnChecks)
            step.generator_states = {} if self._checks.drawing_in_order[graph] else None
            weights, program = GraphWeights(self._unsharder, self._homes, self._shown.unsharded), graph.program
            with self._all_ranks.running_collectives() if moves_tokens else contextlib.nullcontext():
                if scale is not None and graph.trains and isinstance(graph.executor, PipelineExecutor):
                    weights.sum_gradients_in_place()
                    results = self._step(graph, step, sources, weights, scale)
                else:
                    results = self._forward(graph, step, sources, weights)
                    plain = functools.partial(_with_weights, sources, weights)
                    results = self._with_entries(graph, self.runner.with_padding(graph, step, results, plain, module))
            weights.release()
        return ran_by(graph, program.finish(results, sources, request.call, step.sizes))

    def _request(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object], scale: Scale
    ) -> ModuleCall:
        kind, options = CallKind.CALL if scale is None else CallKind.TRAIN_STEP, self._state.setup.options
        call = Call(args, kwargs, self.compiler.capturer.varying(module))
        if any(type(x) not in (Tensor, nn.Parameter) for x in call.tensors):
            raise GraphBreak("An argument is of a subclass of Tensor.")
        outputs = outputs_option(options, self._choice, kind)
        if outputs == "auto" and self.compiler.capturer.reads_pooled_outputs:
            outputs = "pooled"
        return ModuleCall(module, forward, call, outputs, kind, compares_inputs=False)

    def _forward(
        self, graph: CachedGraph, step: Step, sources: Sequence[Tensor], weights: GraphWeights
    ) -> list[Tensor]:
        if isinstance(graph.executor, PipelineExecutor):
            sources = _with_weights(sources, weights)
        else:
            step.weights = weights
        with self._world.running_collectives():
            return graph.executor.run(step, sources, self._state.setup.reader, None)

    def _with_entries(self, graph: CachedGraph, results: list[Tensor]) -> list[Tensor]:
        trains = graph.trains and torch.is_grad_enabled()
        return with_entries(None, results, graph.program.names, graph.program.feeds) if trains else results

    def _step(
        self, graph: CachedGraph, step: Step, sources: Sequence[Tensor], weights: GraphWeights, scale: float | Tensor
    ) -> list[Tensor]:
        """Runs forward and backward. The loss among the results brings the inputs' gradients to autograd later."""
        inputs = {at: x for at, x in enumerate(sources) if x.requires_grad and not isinstance(x, ParallelTensor)}
        leaves = [x.detach().requires_grad_() if at in inputs else x for at, x in enumerate(sources)]
        number = graph.program.loss
        assert number is not None
        if isinstance(graph.executor, PipelineExecutor):
            plain = _with_weights(leaves, weights)
            with self._world.running_collectives():
                loss = graph.executor.train(step, plain, number, scale)
            results = after_microbatches(graph.program, loss)
        else:
            results = self._forward(graph, step, leaves, weights)
            with self._world.running_collectives():
                (results[number] * scale).backward()
            results = [x.detach() for x in results]
        loss = results[number].detach().requires_grad_()
        results[number] = HandOver.apply([leaves[at].grad for at in inputs], loss, *inputs.values())
        return results


def _with_weights(sources: Sequence[Tensor], weights: GraphWeights) -> list[Tensor]:
    """Microbatches and stages take all their weights at the start."""
    return [weights.take([x])[0] if isinstance(x, ParallelTensor) else x for x in sources]
