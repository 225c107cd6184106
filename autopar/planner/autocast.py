"""Plans mixed precision for GPUs on a machine that has none, where torch turns `autocast("cuda")` off."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from autopar import _torch
from autopar.util.scopes import on_this_thread, temporarily


@contextlib.contextmanager
def autocasting_for_gpus() -> Iterator[None]:
    """The graph is traced on the CPU, so the CPU's autocast stands in: for the caller's block, and the model's own."""
    plain = torch.autocast.__init__

    def on_cpu(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        plain(self, device_type, dtype, *args, **kwargs)

    callers: Any = contextlib.nullcontext()
    if _torch.is_in_dead_autocast():  # torch keeps no trace of `enabled=False`, so the user is told what is assumed
        callers = torch.autocast("cpu", dtype := torch.get_autocast_dtype("cuda"))
        warnings.warn(f'There is no GPU here, but this plan takes autocast("cuda") as on, in {dtype}.', stacklevel=4)
    with callers, temporarily(torch.autocast, "__init__", on_this_thread(on_cpu, torch.autocast.__init__)):
        yield
