"""Each command and each flag."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from released import DEADLINE, FILES, mlp, rows

import autopar
from autopar.cli import main

PLANS = FILES / "plans"


def small():
    return mlp(), (rows(),)


class Counter(torch.autograd.Function):
    """No two calls agree, which `verify` must report."""

    calls = 0

    @staticmethod
    def forward(ctx, x):
        Counter.calls += 1
        return x + Counter.calls

    @staticmethod
    def backward(ctx, grad):
        return grad


class Unlike(torch.nn.Linear):
    def forward(self, x):
        return Counter.apply(super().forward(x))


def unlike():
    return Unlike(8, 4), (rows(),)


def run(*arguments, code=0):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        assert main([*map(str, arguments)]) == code, out.getvalue()
    return out.getvalue()


def planned(*arguments):
    run("plan", *arguments, "--json", "plan.json")
    return autopar.Plan.load("plan.json")


def planning(folder):
    own = "use_command_line:small", "--mesh", "2"
    with contextlib.chdir(folder):
        text = run("plan", *own, "--strategy", "1d", "--hardware", "h100", "--html", "a.html", "--explain", "0")
        assert "h100" in text.lower() and "chosen" in text and "<svg" in Path("a.html").read_text()
        plan = planned(*own, "--strategy", "pipeline", "--microbatches", "3", "--no-recompute")
        assert plan.stages.microbatches == 3
        plan = planned(*own[:2], "1x2", "--strategy", "dp,zero3", "--hardware", "a100", "--offload")
        assert all(len(layout) == 2 for layout in plan.layouts.values()) and "optimizer state" not in plan.memory
        run("plan", *own, "--memory-limit", "100", code=2)

        sizes = "--mesh", "1", "--batch", "3", "--seq", "5", "--hardware", FILES / "hardware.json"
        plan = planned(FILES / "export/config.json", *sizes, "--dtype", "bfloat16", "--recompute")
        saved = json.loads(Path("plan.json").read_text())
        count = sum(torch.Size(each["shape"]).numel() for each in saved["parameters"].values())
        assert plan.memory["weights"] == 2 * count and saved["recomputed"] and "lm_head.weight" in plan.layouts


def showing(folder):
    assert str(autopar.Plan.load(PLANS / "dp.json")) in run("show", PLANS / "dp.json", "--html", f"{folder}/b.html")
    assert "<svg" in Path(folder, "b.html").read_text()
    assert "the same" in run("diff", PLANS / "dp.json", PLANS / "dp.json")
    assert "up_proj" in run("diff", PLANS / "llama-1d.json", PLANS / "llama-zero3-recomputed.json")
    assert "hardware.json" in run("show", FILES / "hardware.json", code=2)


def verifying(folder):
    flags = "--mesh 2 --batch 2 --seq 6 --dtype float32 --strategy zero3 --hardware cpu --memory-limit 1GB"
    more = "--microbatches", "1", "--recompute", "--offload"
    assert "matches one device" in run("verify", FILES / "export", *flags.split(), *more)
    assert "DIFFERS" in run("verify", "use_command_line:unlike", "--mesh", "1", "--no-recompute", code=1)


def calibrating(folder):
    with contextlib.chdir(folder):
        run("calibrate", "own.json", "--mesh", "1")
        profile = json.loads(Path("own.json").read_text())
        assert profile["mesh"] == [1] and profile.keys() >= json.loads((FILES / "hardware.json").read_text()).keys()
        assert autopar.make_plan(mlp(), 2, (rows(),), hardware="own.json").step_seconds > 0


def as_a_module(folder):
    command = [sys.executable, "-m", "autopar", "calibrate"]
    subprocess.run(command, cwd=folder, check=True, timeout=DEADLINE)
    profile = json.loads(Path(folder, "hardware.json").read_text())
    assert profile["mesh"] == [2] and profile["measured"][0]["all_reduce"]["bandwidth"] > 0


ALONE = [planning, showing, verifying, calibrating]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for check in (*ALONE, as_a_module):
            check(folder)
