"""The commands that start ranks, or run under torchrun."""

from __future__ import annotations

import argparse
import functools
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist

import autopar
from autopar.cli.job import build, inputs_of, options_of
from autopar.cli.progress import doing
from autopar.cost import calibration
from autopar.errors import OptionError
from autopar.runtime.comm.startup import make_mesh, start_process_group
from autopar.runtime.comm.world import World
from autopar.tools.doctor.visit import examine
from autopar.tools.verify import MAX_LOCAL_RANKS


def _measure(mesh: int | tuple[int, ...] | None, output: str) -> None:
    start_process_group(device := "cuda" if torch.cuda.is_available() else "cpu")
    count = dist.get_world_size()
    world = World(make_mesh((count,), device))
    local = world.ranks_per_host
    by_host = (count // local, local) if 1 < local < count else (count,)
    world.reshape((mesh,) if isinstance(mesh, int) else mesh or by_host)
    hardware = calibration.calibrate(world)
    world.on_first(lambda: hardware.save(output))
    if world.is_first:
        print(f"{hardware.flops / 1e9:.0f} GFLOP/s, {hardware.inside.bandwidth / 1e9:.2f} GB/s a link: {output}")


def calibrate(args: argparse.Namespace) -> int:
    """Measure this hardware, alone or under torchrun, and write a profile."""
    if "RANK" in os.environ:
        _measure(args.mesh, args.output)
    else:
        count = math.prod(args.mesh) if isinstance(args.mesh, tuple) else args.mesh or torch.cuda.device_count() or 2
        with doing(f"Measuring on {count} local ranks"):
            autopar.launch(_measure, count, args.mesh, os.path.abspath(args.output))
    return 0


def _model_only(args: argparse.Namespace, folder: str) -> torch.nn.Module:
    os.chdir(folder)
    return build(args)[0]


def verify(args: argparse.Namespace) -> int:
    """Run the plan on local ranks beside the unwrapped model, with random weights."""
    with doing("Running both"):
        inputs = inputs_of(args, *build(args))
        verdict = autopar.verify(
            functools.partial(_model_only, args, os.getcwd()), args.mesh, inputs, **options_of(args)
        )
    print(verdict)
    return 0 if verdict else 1


def doctor(args: argparse.Namespace) -> int:
    """Check a cluster's devices, links, shared folder and strategies, alone or under torchrun, and write a report."""
    setting = Path(args.output).expanduser().absolute(), Path(args.folder).expanduser().absolute(), args.timeout
    if "RANK" in os.environ:
        return 0 if examine(*setting) else 1
    if (count := args.ranks or torch.cuda.device_count() or 2) > MAX_LOCAL_RANKS:
        raise OptionError(f"--ranks starts local ranks, and at most {MAX_LOCAL_RANKS}. Use torchrun for a cluster.")
    return 0 if all(autopar.launch(examine, count, *setting)) else 1
