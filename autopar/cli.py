"""The command line: plan, show, diff, calibrate, verify and doctor."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

import autopar
from autopar.cost.calibration import calibrate
from autopar.errors import AutoparError, OptionError
from autopar.integrations import hf_models
from autopar.plans.report.text import difference
from autopar.runtime.comm.startup import make_mesh, start_process_group
from autopar.runtime.comm.world import World
from autopar.tools.doctor.visit import examine
from autopar.tools.verify import MAX_LOCAL_RANKS
from autopar.util.units import printable

_MAX_TOKENS = 1 << 28


def _mesh(text: str) -> int | tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,8}(\s*[xX,]\s*[1-9]\d{0,8})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8x8, or a device count")
    sizes = tuple(map(int, re.findall(r"\d+", text)))
    return sizes if len(sizes) > 1 else sizes[0]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive count")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autopar", description="An automatic parallelizer for PyTorch.")
    commands = parser.add_subparsers(required=True)

    def command(run: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub

    plan, show, diff, measure, verify, doctor = map(command, (_plan, _show, _diff, _calibrate, _verify, _doctor))
    for sub, rows, length in ((plan, 8, 1024), (verify, 4, 32)):
        sub.add_argument("model", help="a Hugging Face name, a folder, a config.json, or module:function")
        sub.add_argument("--mesh", type=_mesh, required=True, help="a shape such as 8x8, or a device count")
        sub.add_argument("--batch", type=_count, default=rows, help="rows in the whole batch (default: %(default)s)")
        sub.add_argument("--seq", type=_count, default=length, help="tokens in a row (default: %(default)s)")
        sub.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the config's")
        sub.add_argument("--strategy", help="a name, or one for each axis, as in zero3,1d")
        sub.add_argument("--hardware", help="a preset such as h100, or a profile's path")
        sub.add_argument("--memory-limit", help="per rank, such as 70GB")
        sub.add_argument("--microbatches", type=_count)
        sub.add_argument("--accumulation", type=_count_or_auto, help="auto, or the pieces to run the batch in")
        sub.add_argument("--recompute", action=argparse.BooleanOptionalAction, help="default: only to fit")
        sub.add_argument("--offload", action="store_true", default=None)
    plan.add_argument("--json", metavar="FILE", help="write the plan, for plan= and for show and diff")
    plan.add_argument("--explain", metavar="MODULE", help="also print what this module's other layouts would cost")
    show.add_argument("file")
    for sub in (plan, show):
        sub.add_argument("--html", metavar="FILE", help="write a report")
    diff.add_argument("first")
    diff.add_argument("second")
    measure.add_argument("output", nargs="?", default="hardware.json", help="default: %(default)s")
    measure.add_argument("--mesh", type=_mesh, help="default: torchrun's ranks, or else two local ones")
    doctor.add_argument("output", nargs="?", default="autopar-doctor.json", help="the report (default: %(default)s)")
    doctor.add_argument("--folder", default=".", help="where checkpoints will go (default: the current one)")
    doctor.add_argument("--ranks", type=_count, help="without torchrun (default: one for each GPU, or else two)")
    doctor.add_argument("--timeout", type=_count, default=60, help="seconds to wait for a rank (default: %(default)s)")
    return parser


@contextlib.contextmanager
def _doing(what: str) -> Iterator[None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"{what}...")
    with console.status(what):
        yield


def _count_or_auto(text: str) -> int | str:
    return text if text == "auto" else _count(text)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    names = "strategy", "hardware", "memory_limit", "microbatches", "accumulation", "recompute", "offload"
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if "," in options.get("strategy", ""):
        options["strategy"] = tuple(args.strategy.replace(" ", "").split(","))
    return options


def _is_config(model: str) -> bool:
    return not re.fullmatch(r"[\w.]+:[\w.]+", model) or os.path.exists(model)


def _build(args: argparse.Namespace) -> tuple[torch.nn.Module, Any]:
    """A function of the user's returns a model and its example inputs, or just a transformers model."""
    dtype = args.dtype and getattr(torch, args.dtype)
    if _is_config(args.model):
        with hf_models.blaming_config(args.model):
            return hf_models.build_model(hf_models.read_config(args.model), dtype), None
    sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(args.model)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"Cannot import {args.model}: {error}") from error
    model, inputs = made if isinstance(made := function(), tuple) else (made, None)
    if not isinstance(model, torch.nn.Module) or (inputs is None and not hasattr(model, "main_input_name")):
        raise OptionError(f"{args.model} must return a model and its example inputs.")
    return model.to(dtype) if dtype else model, inputs


def _inputs(args: argparse.Namespace, model: torch.nn.Module, given: Any) -> Any:
    if args.batch * args.seq > _MAX_TOKENS:
        raise OptionError(f"--batch times --seq is past the limit of {_MAX_TOKENS:,} tokens.")
    return hf_models.example_batch(model, args.batch, args.seq) if given is None else given


def _outputs(args: argparse.Namespace, *inputs: str | None) -> list[Path]:
    """The files that --json and --html name. None may be one that the command reads."""
    named = {kind: path for kind in ("json", "html") if (path := getattr(args, kind, None))}
    paths = {
        kind: Path(x if x.lower().endswith(f".{kind}") else f"{x}.{kind}").expanduser() for kind, x in named.items()
    }
    given = [Path(each).expanduser() for each in inputs if each]
    read = [file for each in given if (file := each / "config.json" if each.is_dir() else each).exists()]
    for kind, path in paths.items():
        if path.exists() and any(map(path.samefile, read)):
            raise OptionError(f"--{kind} {path} would overwrite a file that this command reads. Name another.")
    return [*paths.values()]


def _plan(args: argparse.Namespace) -> int:
    """Plan a model, with no weights and no devices."""
    outputs = _outputs(args, args.model, args.hardware, os.environ.get("AUTOPAR_HARDWARE"))
    with _doing("Building the model"), torch.device("meta"):
        model, inputs = _build(args)
    blaming = hf_models.blaming_config(args.model) if _is_config(args.model) else contextlib.nullcontext()
    with _doing("Capturing and searching"), blaming:
        plan = autopar.make_plan(model, args.mesh, _inputs(args, model, inputs), **_options(args))
    with _doing("Comparing with the named strategies"):
        text = str(plan)
    print(text)
    for path in outputs:
        plan.save(path)
    if args.explain is not None:
        print(f"\n{plan.explain(args.explain)}")
    return 0


def _show(args: argparse.Namespace) -> int:
    """Print a saved plan."""
    outputs = _outputs(args, args.file)
    print(plan := autopar.Plan.load(args.file))
    for path in outputs:
        plan.save(path)
    return 0


def _diff(args: argparse.Namespace) -> int:
    """Print what differs between two saved plans."""
    print(difference(autopar.Plan.load(args.first), autopar.Plan.load(args.second)))
    return 0


def _measure(mesh: int | tuple[int, ...] | None, output: str) -> None:
    start_process_group(device := "cuda" if torch.cuda.is_available() else "cpu")
    count = dist.get_world_size()
    local = int(os.environ.get("LOCAL_WORLD_SIZE", count))
    by_host = (count // local, local) if 1 < local < count else (count,)
    shape = (mesh,) if isinstance(mesh, int) else mesh or by_host
    hardware = calibrate(world := World(make_mesh(shape, device)))
    world.on_first(lambda: hardware.save(output))
    if world.is_first:
        print(f"{hardware.flops / 1e9:.0f} GFLOP/s, {hardware.inside.bandwidth / 1e9:.2f} GB/s a link: {output}")


def _calibrate(args: argparse.Namespace) -> int:
    """Measure this hardware, alone or under torchrun, and write a profile."""
    if "RANK" in os.environ:
        _measure(args.mesh, args.output)
    else:
        count = math.prod(args.mesh) if isinstance(args.mesh, tuple) else args.mesh or torch.cuda.device_count() or 2
        with _doing(f"Measuring on {count} local ranks"):
            autopar.launch(_measure, count, args.mesh, os.path.abspath(args.output))
    return 0


def _model_only(args: argparse.Namespace, folder: str) -> torch.nn.Module:
    os.chdir(folder)
    return _build(args)[0]


def _verify(args: argparse.Namespace) -> int:
    """Run the plan on local ranks beside the unwrapped model, with random weights."""
    with _doing("Running both"):
        inputs = _inputs(args, *_build(args))
        verdict = autopar.verify(functools.partial(_model_only, args, os.getcwd()), args.mesh, inputs, **_options(args))
    print(verdict)
    return 0 if verdict else 1


def _doctor(args: argparse.Namespace) -> int:
    """Check a cluster's devices, links, shared folder and strategies, alone or under torchrun, and write a report."""
    setting = Path(args.output).expanduser().absolute(), Path(args.folder).expanduser().absolute(), args.timeout
    if "RANK" in os.environ:
        return 0 if examine(*setting) else 1
    if (count := args.ranks or torch.cuda.device_count() or 2) > MAX_LOCAL_RANKS:
        raise OptionError(f"--ranks starts local ranks, and at most {MAX_LOCAL_RANKS}. Use torchrun for a cluster.")
    return 0 if all(autopar.launch(examine, count, *setting)) else 1


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        return args.run(args)
    except AutoparError as error:
        print("autopar:", printable(str(error), keep="\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
