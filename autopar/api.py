"""The entry points."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autopar.capture.arguments.call import Call
from autopar.capture.self_check import check_interceptions
from autopar.cost.calibration import detect
from autopar.cost.presets import nearest_preset
from autopar.engine.engine import Engine, engine_of
from autopar.engine.entries import add_module_attribute
from autopar.engine.state import Setup
from autopar.errors import AutoparError, OptionError
from autopar.ir.layout import Shape
from autopar.planner.analyze import Tracing, capture_and_analyze
from autopar.planner.autocast import autocasting_for_gpus
from autopar.planner.describe import describe
from autopar.planner.local import LocalPlanner
from autopar.planner.options import MeshLike, Options
from autopar.planner.solutions import lower
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind, make_target, on_mesh
from autopar.plans.plan import Plan
from autopar.runtime import rng
from autopar.runtime.call.outputs import Reader
from autopar.runtime.comm.startup import make_mesh, start_process_group
from autopar.runtime.comm.world import World
from autopar.runtime.nodes.region import CodeCache
from autopar.runtime.params.replaced import Replaced
from autopar.runtime.params.store import ParameterStore
from autopar.runtime.timeline import Doing, during
from autopar.state.quantized import pack_quantized, require_packable
from autopar.state.sharding import require_own_memory, share_buffers

M = TypeVar("M", bound=nn.Module)


def autoparallelize(model: M, mesh: MeshLike = None, example_inputs: object = None, **options: object) -> M:
    """Parallelize `model` over `mesh`, in place. Call it on every rank; the first rank's weights win.

    Without `example_inputs`, a tuple of arguments or a dict of keywords, the plan is made at the first call.
    docs/api.md lists the options.
    """
    setup = _set_up(model, mesh, options)
    engine = Engine(model, setup)
    undo = share_buffers(setup.world, model, setup.options.broadcast_buffers)
    try:
        # Planning comes first, so that a model that cannot fit is refused before it reaches a device.
        if engine.is_local:
            local = LocalPlanner(setup.target, setup.options, model)
            choice = local.fitting(lambda each: local.needed_bytes(each, None))
            setup.world.reshape(choice.mesh)
            planned = local.storage(choice)
        else:
            planned = {} if example_inputs is None else engine.plan_ahead(*arguments(example_inputs))
        engine.shard(dict(model.named_parameters()), planned)
    except Exception:
        undo()
        raise
    engine.adopt(placed=bool(planned))
    if setup.options.batch == "global":
        rng.share_if_unseeded(setup.world)
    if engine.local:
        add_module_attribute(model)
        if example_inputs is not None:
            engine.local.plan_ahead(vars(model)["_autopar"].__wrapped__, Call(*arguments(example_inputs)))
    return model


def make_plan(model: nn.Module, mesh: MeshLike, example_inputs: object, **options: object) -> Plan:
    """Plan with no process group and no GPU. The model may be on the meta device, and is left alone."""
    check_interceptions()
    settings = Options.parse(options)
    device_type = settings.device_type(mesh)
    device = torch.device(device_type if torch.cuda.is_available() else "cpu")
    hardware = settings.hardware or nearest_preset(device_type)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    meshes = settings.mesh_shapes(mesh, world_size, hardware.devices_per_host)
    target = make_target(model, meshes, settings, hardware, device)
    engine = engine_of(model)
    passing = engine.state.passing_through() if engine else contextlib.nullcontext()
    with passing, autocasting_for_gpus() if hardware.device != device.type == "cpu" else contextlib.nullcontext():
        call = Call(*arguments(example_inputs))
        if settings.batch == "local":
            local = LocalPlanner(target, settings, model)
            planning = local.planning(model, model.forward, call, CallKind.EXAMPLE)
            return local.describe_ahead(local.fitting(lambda each: local.needed_bytes(each, planning)), planning)
        tracing = Tracing(model, settings.outputs, reads_parameters=True)
        captured = capture_and_analyze(target, model, model.forward, call, tracing)
    solution = solve(target, captured, {}, CallKind.EXAMPLE, settings.plan)
    chosen, first_rank = on_mesh(target, solution.mesh), (0,) * len(solution.mesh)
    return describe(chosen, captured, solution, lambda: lower(chosen, captured, solution, first_rank, CodeCache()))


def get_plan(model: nn.Module) -> Plan:
    """The plan of the latest training call, or of the first call if none has trained."""
    if (make := require_engine(model).state.describe) is None:
        raise AutoparError("There is no plan yet. Call the model once, or pass example_inputs to autoparallelize.")
    return make()


def train_step(
    model: nn.Module, *args: Any, loss_fn: Any = None, target: Any = None, loss_scale: Any = 1, **kwargs: Any
) -> torch.Tensor:
    """Forward and backward under any plan; a pipeline overlaps its microbatches. Returns the unscaled loss.

    Gradients accumulate. `loss_fn(output, target)` serves a model that returns no loss.
    """
    if not torch.is_grad_enabled():
        raise OptionError("train_step computes gradients, which no_grad has turned off. To evaluate, call the model.")
    with during(Doing.HOST):
        return require_engine(model).train_step(model, args, kwargs, loss_fn, target, loss_scale)


def no_sync(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Calls made inside accumulate their gradients without reducing them over the ranks, where the plan allows.

    The next backward pass outside, or else the optimizer's step, reduces them.
    """
    return require_engine(model).no_sync()


def unsharded(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Every rank enters it. Inside, the weights are whole, so one rank may sample, swap an average in, or save.

    At its end, all ranks take the weights and buffers that the first has left.
    """
    return require_engine(model).unsharded()


def require_engine(model: nn.Module) -> Engine:
    engine = engine_of(model)
    if engine is None:
        raise AutoparError(f"This {type(model).__name__} has not been through autopar.autoparallelize.")
    return engine


def arguments(example_inputs: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, torch.Tensor):
        return (example_inputs,), {}
    if not isinstance(example_inputs, tuple | list):
        raise OptionError(f"example_inputs is a tuple of arguments or a dict of keywords, not {example_inputs!r}.")
    return tuple(example_inputs), {}


def _set_up(model: nn.Module, mesh: MeshLike, options: Mapping[str, object]) -> Setup:
    """The process group starts before the options are checked, so that one rank's bad argument raises on all."""
    asked = mesh.device_type if isinstance(mesh, DeviceMesh) else str(options.get("device")).partition(":")[0]
    device_type = "cuda" if torch.cuda.is_available() and asked != "cpu" else "cpu"
    timeout: Any = options.get("timeout")
    start_process_group(device_type, timeout if type(timeout) in (int, float) and 0 < timeout < 1e9 else None)
    count = dist.get_world_size()
    world = World(mesh if isinstance(mesh, DeviceMesh) else make_mesh((count,), device_type))

    world.exchange_status("calling autoparallelize")

    def check() -> tuple[Options, list[Shape]]:
        check_interceptions()
        settings = Options.parse(options)
        if settings.device_type(mesh) == "cuda" and device_type != "cuda":
            raise OptionError('device="cuda" was asked for, but there is no GPU. autopar.make_plan needs none.')
        _require_plain(model)
        require_packable(model)
        require_own_memory(model)
        given = settings.hardware
        per_host = given.devices_per_host if given else world.ranks_per_host
        return settings, settings.mesh_shapes(mesh, count, per_host)

    settings, meshes = world.together(check)
    _require_same_setup(world, model, settings, meshes[0])
    pack_quantized(model)
    world.timeout = settings.timeout
    world.reshape(meshes[0])
    hardware = settings.hardware or detect(world)
    target = world.together(lambda: make_target(model, meshes, settings, hardware, world.device))
    return Setup(world, ParameterStore(world, settings.offloads_weights), settings, target, Reader(world))


def _require_plain(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"autoparallelize takes a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise OptionError("The model is compiled by TorchScript. Pass the plain one, with compile=True for speed.")
    for name, module in model.named_modules():
        if "_autopar" in vars(module):
            raise OptionError(f"{name or 'The model'} has been through autoparallelize already.")
        if isinstance(module, torch.jit.ScriptModule) and torch.__version__ < "2.13" and [*module.parameters()]:
            raise OptionError(f"{name} is compiled by TorchScript. Pass the plain module, or use torch 2.13.")
        if type(module).__module__.startswith(("torch.nn.parallel", "torch.distributed.fsdp")):
            raise OptionError(f"{name or 'The model'} is a {type(module).__name__}. Pass the plain model instead.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise OptionError(f"{name} is a DTensor already, as after fully_shard. Pass the plain model instead.")
        if isinstance(parameter, Replaced) and parameter.requires_grad:
            raise OptionError(f"{name} belongs to a parallel model too. Put both into one module, and wrap that.")
        if nn.parameter.is_lazy(parameter):
            raise OptionError(f"{name} has no shape yet. Call the lazy module once before autoparallelize.")


def _require_same_setup(world: World, model: nn.Module, settings: Options, mesh: Shape) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    setup = {name: f"{x.dtype} {tuple(x.shape)}{' (trained)' if x.requires_grad else ''}" for name, x in tensors}
    setup |= {f"the option {name}": repr(value) for name, value in vars(settings).items()} | {"the mesh": str(mesh)}

    def explain(first: dict[str, str], other: dict[str, str], rank: int) -> str:
        name = next(name for name in first | other if first.get(name) != other.get(name))
        a, b = first.get(name, "absent"), other.get(name, "absent")
        return f"The ranks differ in {name}: {a} on the first, {b} on rank {rank}."

    world.require_same(setup, explain)
