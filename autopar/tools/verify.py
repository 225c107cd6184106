"""Runs a plan on local ranks beside the unwrapped model, and says where they first differ."""

from __future__ import annotations

import copy
import dataclasses
import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from autopar import _torch, api
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.structure import Flattener
from autopar.capture.program import find_loss
from autopar.engine.engine import Engine
from autopar.errors import OptionError
from autopar.ir.graph import has_one_result, is_parameter, module_of, name_of, type_of
from autopar.ir.layout import gradient_layout, replicated
from autopar.planner.analyze import Tracing, capture_and_analyze
from autopar.planner.options import MeshLike, Options
from autopar.planner.solutions import lower
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind
from autopar.rules.custom import USER_RULES
from autopar.rules.registry import RULES
from autopar.runtime.comm.transfer import Transfer
from autopar.runtime.step import Step
from autopar.state.whole import whole_tensor
from autopar.tools.launch import launch
from autopar.util.units import printable

# The largest error, relative to a tensor's largest entry.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
MAX_LOCAL_RANKS = 64


@dataclass(frozen=True)
class Verdict:
    """True if the parallel model matches. `errors` has the worst tensor of each kind, and its relative error."""

    errors: dict[str, tuple[str, float]]
    tolerance: float
    first_module: str | None = None
    note: str = ""

    @property
    def ok(self) -> bool:
        return all(error <= self.tolerance for _, error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        outcome = "matches" if self else "DIFFERS from"
        lines = [f"The parallel model {outcome} one device, to within {self.tolerance:g}."]
        lines += [f"  {kind:10} {error:8.1e}  {name}" for kind, (name, error) in self.errors.items()]
        if not self:
            lines.append(f"The first module that differs: {self.first_module or '(the model itself)'}")
        return printable("\n".join([*lines, self.note]).rstrip(), keep="\n")


def verify(build_model: Callable[[], nn.Module], mesh: MeshLike, example_inputs: object, **options: object) -> Verdict:
    """Compare outputs, gradients and buffers after one step. The model must fit in one process."""
    if isinstance(build_model, nn.Module) or not callable(build_model):
        raise OptionError("verify takes a function that builds the model, since each rank builds its own.")
    count = math.prod(Options.parse(options).mesh_shapes(mesh, 2, MAX_LOCAL_RANKS)[0])
    if count > MAX_LOCAL_RANKS:
        raise OptionError(
            f"verify runs local ranks, and at most {MAX_LOCAL_RANKS}. Try a smaller mesh of the same form."
        )
    rules = [(f"torch.ops.{op}" if isinstance(op, _torch.OpOverload) else op, rule) for op, rule in USER_RULES.items()]
    options |= {"batch": "global", "outputs": "full"}
    verdicts = launch(_verify, count, build_model, mesh, example_inputs, options, rules)
    return next((verdict for verdict in verdicts if not verdict), verdicts[0])


def relative_error(actual: Tensor | None, expected: Tensor | None, floor: float = 0.0) -> float:
    if actual is None or expected is None or actual.shape != expected.shape:
        return 0.0 if actual is expected else math.inf
    a, b = (
        x.detach().to_dense().cpu().to(torch.complex128 if x.is_complex() else torch.float64)
        for x in (actual, expected)
    )
    differing = ~torch.isclose(a, b, 0, 0, equal_nan=True)
    if not differing.any():
        return 0.0
    scale = max(float(b.abs().nan_to_num(0, 0, 0).max()), floor, 1e-30)
    return float((a - b)[differing].abs().nan_to_num(math.inf, math.inf).max()) / scale


def _objective(loss: Tensor | None, outputs: Sequence[Tensor]) -> Tensor:
    """The loss, or else a sum that weighs every element of the outputs differently."""
    terms = (x * torch.linspace(-1, 2, x.numel(), device=x.device).view(x.shape) for x in outputs if x.requires_grad)
    return loss if loss is not None else sum(map(torch.sum, terms), torch.zeros(()))


def _step(model: nn.Module, example_inputs: object, device: torch.device) -> dict[str, Tensor]:
    args, kwargs = _torch.tree_map_only(Tensor, lambda x: x.to(device), copy.deepcopy(api.arguments(example_inputs)))
    (flattener := Flattener()).flatten(output := model(*args, **kwargs))
    if (objective := _objective(find_loss(output), flattener.tensors)).requires_grad:
        objective.backward()
    return {path or "the output": x for path, x in zip(flattener.paths, flattener.tensors, strict=True)}


def _verify(build: Callable[[], nn.Module], mesh: Any, example_inputs: object, options: Any, rules: Any) -> Verdict:
    torch.manual_seed(0)
    reference, note = build(), ""
    RULES.update((pkgutil.resolve_name(op) if isinstance(op, str) else op, rule) for op, rule in rules)
    before = torch.get_rng_state()
    _step(copy.deepcopy(reference), example_inputs, torch.device("cpu"))
    if not torch.equal(before, torch.get_rng_state()):
        reference.eval()
        note = "The model draws random numbers, as for dropout, so both ran in eval mode."
    model = api.autoparallelize(copy.deepcopy(reference), mesh, **options)
    engine = api.require_engine(model)
    reference.to(device := engine.world.device)
    start = copy.deepcopy(reference)
    ours, theirs = (_step(each, example_inputs, device) for each in (model, reference))
    plan = api.get_plan(model)
    if (plan.stages or options.get("accumulation")) and find_loss(
        theirs.get("loss", theirs.get("the output"))
    ) is not None:
        args, kwargs = api.arguments(example_inputs)
        api.train_step(model, *args, **kwargs)  # a second step, in microbatches
        _step(reference, example_inputs, device)
    largest = [float(p.grad.to_dense().abs().max()) for p in reference.parameters() if p.grad is not None and p.numel()]
    floor = 1e-3 * max(largest, default=0)
    buffers = zip(model.named_buffers(), reference.buffers(), strict=True)
    errors = {
        "outputs": {name: relative_error(ours.get(name), x) for name, x in theirs.items()},
        "gradients": {
            name: relative_error(None if a.grad is None else whole_tensor(a.grad), b.grad, floor)
            for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True)
        },
        "buffers": {name: relative_error(a, b) for (name, a), b in buffers},
    }
    tolerance = max(TOLERANCES.get(x.dtype, 0) for x in (*reference.parameters(), *theirs.values()))
    worst = {kind: max(found.items(), key=lambda item: item[1]) for kind, found in errors.items() if found}
    verdict = Verdict(worst, tolerance, note=note)
    if all(engine.world.gather_objects(verdict.ok)):
        return verdict
    first = None if plan.stages or plan.breaks else _first_difference(engine, start, example_inputs, tolerance)
    wrong = [name for kind in ("buffers", "gradients") for name, error in errors[kind].items() if error > tolerance]
    return dataclasses.replace(verdict, first_module=wrong[-1].rpartition(".")[0] if first is None and wrong else first)


class _GradientKeeper(Interpreter):
    """Runs a graph, and keeps the gradient of every value."""

    def run_node(self, node: Node) -> object:
        if isinstance(value := super().run_node(node), Tensor) and value.grad_fn:
            value.retain_grad()
        return value


def _first_difference(engine: Engine, model: nn.Module, example_inputs: object, tolerance: float) -> str | None:
    """Runs the captured graph and the rewritten one side by side: values in order, then gradients in reverse."""
    target, world, call = engine.setup.target, engine.world, Call(*api.arguments(example_inputs))
    captured = capture_and_analyze(target, model, model.forward, call, Tracing(model, "full", may_pack=False))
    program, stored = captured.program, api.get_plan(engine.model).stored
    solution = world.on_first(lambda: solve(target, captured, stored, CallKind.CALL, engine.setup.options.plan))
    solution = dataclasses.replace(solution, recomputed=(), tiled=())
    rewritten = lower(target, captured, solution, world.coordinate, engine.setup.code_cache).module
    program.state.hold()
    runs = [
        _GradientKeeper(module, garbage_collect_values=False) for module in (GraphModule({}, program.graph), rewritten)
    ]
    for run, each, extra in zip(runs, (model, engine.model), ((), (Step(world),)), strict=True):
        own = dict(each.named_parameters())
        names = [name_of(node) if is_parameter(node) else "" for node in captured.analysis.placeholders]
        given = program.sources([x.to(world.device) for x in call.tensors])
        outputs = run.run(*extra, *map(own.get, names, given))[: program.num_results]
        _objective(None if program.loss is None else outputs[program.loss], outputs).backward()
    origins = {node.name: node for node in captured.analysis.operators if has_one_result(node)}
    named = ((getattr(node.meta.get("value"), "name", ""), node) for node in rewritten.graph.nodes)
    pairs = [(origins[name], runs[1].env[node]) for name, node in named if name in origins]

    def differs(node: Node, part: Tensor | None, backward: bool) -> bool:
        layout, expected = solution.shardings[node.name].results[0], runs[0].env[node]
        if not all(world.gather_objects(part is not None)) or part is None:
            return False
        source = gradient_layout(layout) if backward else layout
        transfer = Transfer.between(source, replicated(world.mesh), type_of(node).shape, world.mesh)
        error = relative_error(transfer(world, part.detach()), expected.grad if backward else expected)
        return any(world.gather_objects(error > tolerance))

    for node, value in pairs:
        if differs(node, value, backward=False):
            return module_of(node)
    for node, value in reversed(pairs):
        if value.grad_fn and differs(node, value.grad, backward=True):
            return max(node.users).meta.get("module", module_of(node))
    return None
