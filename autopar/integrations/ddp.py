"""What the trainers share: a parallel model takes the place of DDP's wrapper, and all else stays theirs."""

from __future__ import annotations

from collections.abc import Mapping

import torch.distributed as dist
from torch import nn

from autopar.api import autoparallelize, require_engine
from autopar.engine.engine import Engine, engine_of
from autopar.errors import OptionError
from autopar.planner.options import MeshLike
from autopar.util.versions import warn_if_untested

_UNTESTED = "If it wraps or saves a model in a new way, autopar may miss that. Compare the first steps' log with DDP's."
# These settings of DDP's change only its speed, or allow what is always allowed here.
_WITHOUT_EFFECT = ("find_unused_parameters", "static_graph", "bucket_cap_mb", "gradient_as_bucket_view")


def checked_options(options: Mapping[str, object] | None) -> dict[str, object]:
    """Those for `autoparallelize`, under a trainer."""
    if (batch := (options or {}).get("batch", "local")) != "local":
        raise OptionError(
            f"A trainer gives each rank rows of its own, as under DDP, so batch={batch!r} cannot apply. Leave it out."
        )
    return {name: x for name, x in (options or {}).items() if name not in _WITHOUT_EFFECT} | {"batch": "local"}


def options_from_ddp(settings: Mapping[str, object]) -> dict[str, object]:
    """From the keywords that the trainer would give DistributedDataParallel."""
    if unknown := [name for name in settings if name not in (*_WITHOUT_EFFECT, "broadcast_buffers")]:
        raise OptionError(f"autopar takes the place of DDP, and cannot honour its setting {unknown[0]}.")
    return {name: x for name, x in settings.items() if name not in _WITHOUT_EFFECT}


def in_place_of_ddp(model: nn.Module, mesh: MeshLike, options: Mapping[str, object]) -> Engine:
    """A model that the script has wrapped itself keeps its options, and takes on DDP's meaning."""
    engine = engine_of(model) or require_engine(autoparallelize(model, mesh, **options))
    if engine.world.size != dist.get_world_size():
        raise OptionError(f"The model is on {engine.world.size} ranks, but the trainer on {dist.get_world_size()}.")
    engine.become_local(bool(options.get("broadcast_buffers", True)))
    return engine


def warn_of_untested(*packages: str) -> None:
    for package in packages:
        warn_if_untested(package, _UNTESTED)
