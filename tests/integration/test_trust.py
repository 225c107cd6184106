"""`verify`, and ranks that die or stall."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import adamw, on_ranks, pair, slow, train_both
from models import gpt2, llama, text
from torch import nn
from torch.distributed.fsdp import fully_shard

import autopar
from autopar import AutoparError


@pytest.mark.parametrize(
    ("build", "options"),
    [(lambda: gpt2(dropout=0.1), {"strategy": "1d"}), (lambda: llama().bfloat16(), {"strategy": "pipeline"})],
)
def test_verify_accepts_a_right_plan(build, options):
    verdict = autopar.verify(build, 2, text(0), **options)
    assert verdict and {"outputs", "gradients"} <= verdict.errors.keys() and "matches" in str(verdict)


class Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm(dim=0)


class Rescaled(nn.Module):
    def forward(self, x):
        return Rescale.apply(x)


@pytest.mark.parametrize(
    ("op", "middle"),
    [(torch.ops.aten.softmax.int, lambda: nn.Softmax(0)), (Rescale, Rescaled)],
    ids=["forward", "backward"],
)
def test_verify_names_the_module_with_a_planted_wrong_rule(op, middle):
    name = str(op)

    def build():
        autopar.register_rule(torch.ops.aten.softmax.int if "softmax" in name else Rescale, "b h -> b h")
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), middle(), nn.Linear(6, 3))

    verdict = autopar.verify(build, 2, (torch.arange(24.0).view(6, 4).sin(),), strategy="dp")
    assert not verdict and verdict.first_module == "2" and "DIFFERS" in str(verdict)


def test_a_mistake_on_one_rank_is_an_error_on_all_and_leaves_the_model_usable():
    def check():
        model, reference = llama(), llama()
        for options, message in [
            ({"strategy": ["dp", "tp"][dist.get_rank()]}, "Unknown strategy"),
            ({"timeout": -1}, "timeout"),
        ]:
            with pytest.raises(AutoparError, match=message):
                autopar.autoparallelize(model, **options)
        for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
            with pytest.raises(AutoparError, match="Pass the plain model"):
                autopar.autoparallelize(wrap(nn.Linear(2, 2)))
        search, autopar.planner.candidates.search = autopar.planner.candidates.search, lambda problem: 1 / 0
        with pytest.raises((AutoparError, ZeroDivisionError), match="division by zero"):
            autopar.autoparallelize(model, None, text(0, padded=False))
        autopar.planner.candidates.search = search
        autopar.autoparallelize(model).load_state_dict(reference.state_dict())
        with pytest.raises(IndexError, match="out of bounds"):
            model(**text(0) | {"attention_mask": torch.ones(3, 5, 7)})
        train_both(*pair(llama), text, steps=1)
        assert model(**text(0)).loss.isfinite() and not autopar.get_plan(model).breaks

    on_ranks(2, check, timeout=60)


@pytest.mark.parametrize(
    ("strategy", "where"), [("1d", r"all_reduce.*for \w+"), slow("zero3", r"for .*weight"), slow("pipeline", "stage 0")]
)
def test_a_stalled_rank_ends_the_others_with_the_place(strategy, where):
    def check():
        model = pair(llama, strategy=strategy, timeout=5)[0]
        autopar.train_step(model, **text(0))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: time.sleep(99 * dist.get_rank()) or x):
            autopar.train_step(model, **text(0))

    with pytest.raises(AutoparError, match=f"(?s)Rank 0 failed.*died or stalled while rank 0 waited in .*{where}"):
        on_ranks(2, check, timeout=60)


def train_until(folder, strategy, steps, kill=None):
    torch.manual_seed(0)
    model = autopar.autoparallelize(gpt2(dropout=0.1, n_layer=1), None, text(0), strategy=strategy)
    optimizer = adamw(model)
    first = autopar.load(folder, model, optimizer) if (folder / "autopar.json").exists() else 0
    for step in range(first, steps):
        start = time.perf_counter()
        autopar.train_step(model, **text(step))
        optimizer.step()
        optimizer.zero_grad()
        autopar.save(folder, model, optimizer, step + 1)
        if kill is not None and step == first + 1 and dist.get_rank() == round(20 * kill) % 2:
            threading.Timer((time.perf_counter() - start) * kill, os.kill, (os.getpid(), signal.SIGKILL)).start()
    return autopar.full_state_dict(model)


@pytest.mark.parametrize("strategy", [slow("1d"), slow("zero3"), "pipeline"])
@pytest.mark.parametrize("moments", [1, slow(20)])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(strategy, moments, tmp_path):
    steps = 4 * moments + 6
    for moment in range(moments):
        with pytest.raises(AutoparError, match="exit code -9"):
            on_ranks(2, train_until, tmp_path / "broken", strategy, steps, (moment + 0.5) / moments, timeout=60)
    resumed, unbroken = (on_ranks(2, train_until, tmp_path / name, strategy, steps)[0] for name in ("broken", "whole"))
    assert all(torch.equal(resumed[key], unbroken[key]) for key in unbroken)


def test_ctrl_c_leaves_no_rank_behind(tmp_path):
    work = f"(open('{tmp_path}/%d' % os.getpid(), 'w'), time.sleep(99))"
    # A job in the background inherits a SIGINT that is ignored.
    code = "import autopar, os, signal, time; signal.signal(signal.SIGINT, signal.default_int_handler)"
    code += f"; autopar.launch(lambda: {work}, 2)"
    launcher, deadline = (
        subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL),
        time.monotonic() + 60,
    )
    while len([*tmp_path.iterdir()]) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(20) and [os.path.exists(f"/proc/{file.name}") for file in tmp_path.iterdir()] == [False, False]


@pytest.mark.sweep
def test_a_soak_keeps_memory_flat_and_replicas_identical(tmp_path):
    def check():
        model = pair(lambda: gpt2(dropout=0.1, n_layer=1), strategy="1d")[0]
        optimizer, marks = adamw(model, fused=True), []
        for step in range(2000):
            autopar.train_step(model.train(), **text(step, rows=1 + step % 7, length=4 + step % 23))
            optimizer.step()
            optimizer.zero_grad()
            if step % 50 == 0:
                with torch.no_grad():
                    assert model.eval()(**text(step, length=4 + step % 7)).logits.isfinite().all()
                autopar.save(tmp_path, model, optimizer)
            if step in (699, 1999):
                gc.collect()
                marks.append(
                    (int(Path("/proc/self/statm").read_text().split()[1]) * 4096, len(os.listdir("/proc/self/fd")))
                )
        assert marks[1][0] < marks[0][0] + 5e6 and marks[1][1] == marks[0][1], marks
        return [p.to_local().detach() for p in model.parameters() if p.placements[0].is_replicate()]

    first, second = on_ranks(2, check, timeout=550)
    assert first and all(map(torch.equal, first, second))


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_it_installs_and_runs_outside_the_checkout_without_transformers(source, tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run(["git", "clone", "-q", root, tmp_path / "clone"], check=True)
    pip, target = [sys.executable, "-m", "pip", "--quiet"], f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone"], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", target], check=True)
    (tmp_path / "site/transformers.py").write_text("raise ImportError")
    job = "autopar.verify(lambda: torch.nn.Linear(4, 4), 2, (torch.ones(2, 4),), strategy='1d')"
    code = f"import autopar, torch; print(autopar.__file__, {job})"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert (
        "site/autopar" in done.stdout and "matches" in done.stdout and (tmp_path / "site/autopar/py.typed").exists()
    ), done.stderr
