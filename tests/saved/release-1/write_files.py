"""Wrote `files/` under commit 9f8340b. Files that a later commit writes would prove nothing."""

import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import released
import torch.distributed as dist

import autopar
from autopar.cli import main
from autopar.integrations.hf import Trainer


def write_plans():
    assert main(["calibrate", "hardware.json"]) == 0
    slow = json.loads(Path("hardware.json").read_text()) | {"name": "slow core", "flops": 1e7, "half_flops": 1e7}
    Path("hardware-edited.json").write_text(json.dumps(slow, indent=1) + "\n")
    Path("plans").mkdir()
    # A plan quotes the file that calls an operator without a rule.
    released.Mixed.forward.__code__ = released.Mixed.forward.__code__.replace(co_filename="released.py")
    for name, (build, batch, mesh, options) in released.PLANS.items():
        if name not in released.STEPPED:
            plan = autopar.make_plan(build(), mesh, batch(0), hardware="hardware-edited.json", **options)
            plan.save(f"plans/{name}.json")


def write_on_ranks(scratch):
    os.chdir(released.FILES)
    for name in released.STEPPED:
        build, batch, mesh, options = released.PLANS[name]
        model = autopar.autoparallelize(build(), mesh, hardware="hardware-edited.json", **options)
        autopar.train_step(model, **batch(0))
        if dist.get_rank() == 0:
            autopar.get_plan(model).save(f"plans/{name}.json")

    for name, (build, batch, mesh, options) in released.CHECKPOINTS.items():
        model = autopar.autoparallelize(build(), mesh, hardware="cpu", **options)
        released.train_parallel(model, optimizer := released.adamw(model), batch, range(released.SAVED_STEPS))
        released.seed_all(dist.get_rank())
        autopar.save(f"checkpoint-{name}", model, optimizer, released.extra())
    model = autopar.autoparallelize(released.llama(), 2, released.tokens(), strategy="1d", hardware="cpu")
    autopar.export("export", model)

    os.chdir(scratch)
    options = {"strategy": "pipeline", "hardware": "cpu"}
    released.trainer_for(Trainer, released.llama(), "run", 2, autopar_options=options).train()


def describe(function):
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def write_signatures():
    names = [name for name in autopar.__all__ if name not in ("AutoparError", "Plan")]
    found = {f"autopar:{name}": getattr(autopar, name) for name in names}
    found |= {f"autopar:Plan.{name}": getattr(autopar.Plan, name) for name in ("explain", "save", "load")}
    found |= {"autopar.cli:main": main, "autopar.integrations.hf:Trainer": Trainer}
    found |= {"autopar.integrations.hf:Trainer.save_model": Trainer.save_model}
    lines = [f" {json.dumps(name)}: {json.dumps(describe(function))}" for name, function in found.items()]
    Path("signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    released.FILES.mkdir()
    os.chdir(released.FILES)
    write_signatures()
    write_plans()
    with tempfile.TemporaryDirectory() as scratch:
        autopar.launch(write_on_ranks, 2, scratch, timeout=released.DEADLINE)
        # Resuming needs neither transformers' own pickles nor a second copy of the weights.
        spare = shutil.ignore_patterns("*.bin", "*.pth", "*.safetensors")
        shutil.copytree(Path(scratch, "run/checkpoint-2"), "checkpoint-trainer", ignore=spare)
