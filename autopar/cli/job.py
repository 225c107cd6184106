"""The training job that the flags describe."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import pkgutil
import re
import sys
from typing import Any

import torch

import autopar
from autopar.cost.hardware import Hardware
from autopar.cost.presets import given_hardware, nearest_preset, network
from autopar.errors import OptionError
from autopar.integrations import hf_models
from autopar.integrations.lora import with_lora
from autopar.planner.options import MeshLike
from autopar.util.scopes import temporarily

_MAX_TOKENS = 1 << 28
_OPTIONS = "strategy hardware memory_limit microbatches accumulation recompute offload compile optimizer"


def options_of(args: argparse.Namespace) -> dict[str, object]:
    options = {name: value for name in _OPTIONS.split() if (value := getattr(args, name, None)) is not None}
    if "," in options.get("strategy", ""):
        options["strategy"] = tuple(args.strategy.replace(" ", "").split(","))
    return options


def _is_config(model: str) -> bool:
    return not re.fullmatch(r"[\w.]+:[\w.]+", model) or os.path.exists(model)


def _without_adapters(args: argparse.Namespace) -> tuple[torch.nn.Module, object]:
    """A function of the user's returns a model and its example inputs, or just a transformers model."""
    dtype = args.dtype and getattr(torch, args.dtype)
    has_master_weights = getattr(args, "autocast", None) and not args.lora
    if _is_config(args.model):
        with hf_models.blaming_config(args.model):
            config = hf_models.read_config(args.model)
            return hf_models.build_model(config, dtype or (torch.float32 if has_master_weights else None)), None
    sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(args.model)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"Cannot import {args.model}: {error}") from error
    model, inputs = made if isinstance(made := function(), tuple) else (made, None)
    if not isinstance(model, torch.nn.Module) or (inputs is None and not hasattr(model, "main_input_name")):
        raise OptionError(f"{args.model} must return a model and its example inputs.")
    return model.to(dtype) if dtype else model, inputs


def build(args: argparse.Namespace) -> tuple[torch.nn.Module, Any]:
    """The model, and its example inputs if a function of the user's has given any."""
    if args.lora_targets and not args.lora:
        raise OptionError("--lora-targets needs --lora, with the adapters' rank.")
    model, inputs = _without_adapters(args)
    targets = re.findall(r"[^,\s]+", args.lora_targets or "")
    return with_lora(model, args.lora, targets) if args.lora else model, inputs


def inputs_of(args: argparse.Namespace, model: torch.nn.Module, given: object, rows: int | None = None) -> object:
    if (rows := rows or args.batch) * args.seq > _MAX_TOKENS:
        raise OptionError(f"--batch times --seq is past the limit of {_MAX_TOKENS:,} tokens.")
    return hf_models.example_batch(model, rows, args.seq) if given is None else given


def _hardware_of(args: argparse.Namespace) -> Hardware:
    hardware = given_hardware(args.hardware) or nearest_preset("cuda" if torch.cuda.is_available() else "cpu")
    changes: dict[str, Any] = {"between": network(args.network)} if args.network else {}
    changes |= {"devices_per_host": args.devices_per_host} if args.devices_per_host else {}
    return dataclasses.replace(hardware, **changes, mesh=(), measured=()) if changes else hardware


class Job:
    """A model on the meta device, which can be planned for any mesh."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.options = args, options_of(args) | {"hardware": _hardware_of(args)}
        with torch.device("meta"):
            self.model, self.given_inputs = build(args)

    def plan(self, mesh: MeshLike, rows: int | None = None) -> autopar.Plan:
        args = self._args
        with contextlib.ExitStack() as stack:
            if _is_config(args.model):
                stack.enter_context(hf_models.blaming_config(args.model))
            inputs = inputs_of(args, self.model, self.given_inputs, rows)
            if args.autocast:
                device = "cuda" if torch.cuda.is_available() else "cpu"
                stack.enter_context(torch.autocast(device, getattr(torch, args.autocast)))
            if args.tf32:
                stack.enter_context(temporarily(torch.backends.cuda.matmul, "fp32_precision", "tf32"))
            return autopar.make_plan(self.model, mesh, inputs, **self.options)
