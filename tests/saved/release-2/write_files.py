"""Wrote `files/` under commit 77a18ee. Files that a later commit writes would prove nothing."""

import inspect
import json
import os
import pkgutil
import shutil
import socket
import tempfile
from pathlib import Path

import released_2  # isort: skip - it puts release 1 on the path
import released
import torch.distributed as dist

import autopar
from autopar.cli import main
from autopar.integrations.hf import Trainer

INTEGRATIONS = "hf:parallel", "accelerate:Accelerator", "lightning:Strategy", "lightning:FabricStrategy"


def write_reports():
    assert main(["calibrate", "hardware.json"]) == 0
    slow = json.loads(Path("hardware.json").read_text()) | {"name": "slow core", "flops": 1e7, "half_flops": 1e7}
    Path("hardware-edited.json").write_text(json.dumps(slow, indent=1) + "\n")
    assert main(["doctor", "doctor.json"]) == 0
    for path in Path().glob("*.json"):  # nothing of the machine that has written them
        path.write_text(path.read_text().replace(os.getcwd(), "files").replace(f'"{socket.gethostname()}"', '"host"'))


def write_on_ranks(scratch):
    os.chdir(released_2.FILES)
    for name, (build, batch, mesh, options) in released_2.PLANS.items():
        model = autopar.autoparallelize(build(), mesh, hardware="hardware-edited.json", **options)
        autopar.train_step(model, **batch(0))
        if dist.get_rank() == 0:
            autopar.get_plan(model).save(f"plans/{name}.json")

    for name, ((build, batch, mesh, options), how) in released_2.CHECKPOINTS.items():
        model = autopar.autoparallelize(build(), mesh, hardware="cpu", **options)
        released.train_parallel(model, optimizer := released.adamw(model), batch, range(released.SAVED_STEPS))
        released.seed_all(dist.get_rank())
        if saving := autopar.save(f"checkpoint-{name}", model, optimizer, released.extra(), **how):
            saving.result()
    autopar.export("export", autopar.autoparallelize(released_2.mixtral(), strategy="zero3", hardware="cpu"))

    os.chdir(scratch)
    options = {"strategy": "zero3", "hardware": "cpu"}
    released.trainer_for(Trainer, released.llama(), "run", 2, autopar_options=options).train()


def describe(name):
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    ]


def write_signatures():
    names = [f"autopar:{name}" for name in autopar.__all__ if name not in ("AutoparError", "Plan")]
    names += [f"autopar:Plan.{name}" for name in ("explain", "save", "load")]
    names += [f"autopar.integrations.{name}" for name in ("hf:Trainer", *INTEGRATIONS)]
    lines = [f" {json.dumps(name)}: {json.dumps(describe(name))}" for name in names]
    Path("signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    (released_2.FILES / "plans").mkdir(parents=True)
    os.chdir(released_2.FILES)
    write_reports()
    write_signatures()
    with tempfile.TemporaryDirectory() as scratch:
        autopar.launch(write_on_ranks, 2, scratch, timeout=600)
        # Resuming needs neither transformers' own pickles nor a second copy of the weights.
        spare = shutil.ignore_patterns("*.bin", "*.pth", "*.safetensors")
        shutil.copytree(Path(scratch, "run/checkpoint-2"), "checkpoint-trainer", ignore=spare)
