"""`make_plan`, all that a Plan offers, hardware, and the errors. None of it needs a process group."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from released import FILES, PLANS, mlp, rows, tokens
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autopar
from autopar import errors


def reading_a_plan(folder):
    model = mlp()
    plan = autopar.make_plan(model=model, mesh=2, example_inputs=(rows(),), strategy="1d", hardware="cpu")
    assert type(model[0].weight) is nn.Parameter
    assert plan.layouts == {
        "0.weight": (Shard(0),),
        "0.bias": (Shard(0),),
        "2.weight": (Shard(1),),
        "2.bias": (Replicate(),),
    }
    assert plan.step_seconds > 0 and plan.wire_bytes == 6 * 4 * 4
    assert plan.memory["weights"] == 4 * (64 + 8 + 32 + 4) and plan.memory["optimizer state"] == 864
    assert plan.peak_bytes >= sum(plan.memory.values())
    assert [(c.module, c.phase, c.kind, c.axes, c.sent_bytes) for c in plan.collectives] == [
        ("2", "forward", "all_reduce", (0,), 96)
    ]
    own = next(each for each in plan.alternatives if each.strategy == "1d")
    assert (own.mesh, own.peak_bytes, own.wire_bytes) == ((2,), plan.peak_bytes, plan.wire_bytes)
    assert own.step_seconds == pytest.approx(plan.step_seconds)
    assert not plan.unsplit and plan.stages is None and isinstance(plan.graph, torch.fx.GraphModule)
    assert "S(0)" in str(plan) and "chosen" in plan.explain(name="0") and "chosen" in plan.explain("2.weight")

    plan.save(path=Path(folder, "plan.json"))
    plan.save(f"{folder}/plan.html")
    loaded = autopar.Plan.load(path=f"{folder}/plan.json")
    assert str(loaded) == str(plan) and "<svg" in Path(folder, "plan.html").read_text()
    assert isinstance(autopar.make_plan(model, 2, (rows(),), plan=loaded).graph, torch.fx.GraphModule)


def unsplit_operators_and_stages(folder):
    (found,) = autopar.make_plan(PLANS["no-rule"].build(), 2, tokens(), strategy="1d").unsplit
    assert "Unruled" in found.operator and "no rule" in found.reason
    assert (found.module, found.flops, found.input_bytes) == ("", 0, 4 * 8 * 8 * 4)
    stages = autopar.make_plan(mlp(), 2, (rows(),), strategy="pipeline", microbatches=2).stages
    assert (stages.count, stages.microbatches, stages.schedule) == (2, 2, "1F1B")
    assert (stages.owners["0.weight"], stages.owners["2.weight"]) == (0, 1)


def hardware(folder):
    with torch.device("meta"):
        model, x = nn.Linear(4096, 4096), torch.empty(8192, 4096)

    def plan(**options):
        return autopar.make_plan(model, 2, (x,), strategy="zero3", **options)

    names = FILES / "hardware-edited.json", "cpu", "a100", "h100", "h200", "b200"
    seconds = [plan(hardware=name).step_seconds for name in names]
    assert seconds == sorted(seconds, reverse=True) and len(set(seconds)) >= 5, seconds
    with mock.patch.dict(os.environ, AUTOPAR_HARDWARE="a100"):
        assert plan().step_seconds == seconds[2]
    resting, offloaded = (plan(hardware="h100", device="cuda", offload=offload) for offload in (False, True))
    assert "optimizer state" in resting.memory and "optimizer state" not in offloaded.memory
    assert plan(hardware="h100", compile=True).layouts == resting.layouts


def error_classes(folder):
    assert autopar.AutoparError is errors.AutoparError and issubclass(errors.AutoparError, RuntimeError)
    for name in ("Option", "Capture", "Rule", "Plan", "Rank", "File", "Checkpoint"):
        assert issubclass(getattr(errors, f"{name}Error"), errors.AutoparError), name
    assert issubclass(errors.OptionError, ValueError) and issubclass(errors.GraphBreak, errors.CaptureError)

    class Sampler(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(4, generator=torch.Generator())

    for error, call in [
        (errors.OptionError, lambda: autopar.make_plan(mlp(), 2, (rows(),), unknown=1)),
        (errors.CaptureError, lambda: autopar.make_plan(Sampler(8, 4), 2, (rows(),))),
        (errors.PlanError, lambda: autopar.make_plan(mlp(), 2, (rows(),), plan=FILES / "plans/dp.json")),
        (errors.FileError, lambda: autopar.Plan.load(FILES / "hardware.json")),
        (errors.CheckpointError, lambda: autopar.load(FILES / "checkpoint-sharded", mlp())),
    ]:
        with pytest.raises(error):
            call()


ALONE = [reading_a_plan, unsplit_operators_and_stages, hardware, error_classes]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for check in ALONE:
            check(folder)
