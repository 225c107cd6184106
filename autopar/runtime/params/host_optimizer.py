"""With `offload`, the optimizer's step runs on the host, and is most of what a training step takes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from autopar.runtime.comm.world import World

_PUT_BACK: weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[[], None]] = weakref.WeakKeyDictionary()


def _may_fuse(group: dict[str, Any]) -> bool:
    """Not where the script has chosen an implementation."""
    is_open = (
        group["fused"] is None and group["foreach"] is None and not (group["capturable"] or group["differentiable"])
    )
    return is_open and all(p.is_cpu and p.is_floating_point() for p in group["params"])


def speed_up_host_step(optimizer: torch.optim.Optimizer, world: World) -> None:
    """For the step that is about to run. Its settings are put back afterwards, so its state dict stays the script's.

    Adam takes its fused kernel, which passes over memory once. And the step gets this rank's share of the host's cores,
    where torchrun leaves a rank one thread.
    """
    end_host_step(optimizer)  # of one that has raised
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    groups, threads = [*filter(_may_fuse, optimizer.param_groups)] if is_adam else [], torch.get_num_threads()
    for group in groups:
        group["fused"] = True
    for name in ("grad_scale", "found_inf"):  # GradScaler's. A fused kernel would read them before their copies arrive.
        if isinstance(value := getattr(optimizer, name, None), torch.Tensor):
            setattr(optimizer, name, value.cpu())
    if world.device.type != "cpu":
        torch.set_num_threads(max(threads, len(os.sched_getaffinity(0)) // max(len(world.control.data.neighbours), 1)))

    def put_back() -> None:
        for group in groups:
            group["fused"] = None
        torch.set_num_threads(threads)

    _PUT_BACK[optimizer] = put_back


def end_host_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if put_back := _PUT_BACK.pop(optimizer, None):
        put_back()
