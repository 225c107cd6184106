"""The profile finds what has been slowed down, and names it. Each delay is far longer than a step."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, adamw, assert_same_gradients, on_cuda, on_ranks, pair, slow
from models import chat, llama
from torch import nn

import autopar
from autopar.runtime.comm.world import World
from autopar.runtime.kernels import fused

DELAY = 0.4


def profiled(model, before_step=lambda: None, steps=3):
    optimizer, batch = adamw(model), {name: x.to(DEVICE) for name, x in chat(0).items()}

    def step():
        before_step()
        autopar.train_step(model, **batch)
        optimizer.step()
        optimizer.zero_grad()

    step()
    with autopar.profile(model) as report:
        for _ in range(steps):
            step()
    return report


class SlowWork:
    def __init__(self, work, seconds):
        self.work, self.ready_at = work, time.monotonic() + seconds

    def wait(self):
        time.sleep(max(self.ready_at - time.monotonic(), 0))
        return self.work.wait()


def slowed(works):
    """In place, since the profile knows a collective by its list of handles."""
    works[:] = [SlowWork(x, DELAY / 2) for x in works]
    return works


@pytest.mark.parametrize("options", [{"strategy": "zero3"}, slow({"batch": "local"}), slow({"strategy": "1d"})])
def test_it_names_a_slow_rank_a_slow_loader_and_a_slow_link(options):
    def check():
        model, is_last = pair(llama, (2,), **options)[0], dist.get_rank() == 1
        rotate, issue = fused._rotate_halves, World.issue
        with mock.patch.object(fused, "_rotate_halves", lambda *args: time.sleep(is_last * DELAY / 8) or rotate(*args)):
            report = profiled(model)
        assert "rank 1, which spends longer on compute" in report.losses[0], str(report)
        assert report.findings.tables[1].rows[0][0] == "model.layers.*.self_attn"
        report = profiled(model, lambda: time.sleep(DELAY))
        assert "Waiting for data" in report.losses[0], str(report)
        report = profiled(model, lambda: time.sleep(DELAY * (not is_last)))
        assert "rank 0, which spends longer on waiting for data" in report.losses[0], str(report)
        with mock.patch.object(World, "issue", lambda *args: slowed(issue(*args))):
            report = profiled(model, steps=1)
        assert "A slow link" in report.losses[0] and "axis 0" in report.losses[0], str(report)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["pipeline", on_cuda("zero3")])
def test_the_report_has_every_rank_and_the_numbers_stay(strategy, tmp_path):
    def build():
        model = llama().to(DEVICE)
        type(model).__name__ = "<b>Model</b>"
        return model

    def check():
        model, reference = pair(build, (2,), strategy=strategy)
        batch = {name: x.to(DEVICE) for name, x in chat(0).items()}
        with autopar.profile(model) as report:
            with pytest.raises(autopar.AutoparError, match="ready only after"):
                print(report)
            autopar.train_step(model, **batch)
        reference(**batch).loss.backward()
        assert_same_gradients(model, reference)
        assert "Capturing and planning" in report.losses[0]
        report = profiled(model)
        skipped = (
            1 - (chat(0)["attention_mask"].sum() - 6) / chat(0)["labels"].numel()
        )  # a row's last token has no label
        assert f"{skipped:.0%} of the tokens were skipped" in str(report) and "lm_head" in str(report)
        report.save(path := tmp_path / f"{dist.get_rank()}.html")
        assert "rank 1</text>" in path.read_text() and "<b>" not in path.read_text()

    on_ranks(2, check)


def test_torchs_profiler_sees_the_modules_names():
    def check():
        model = autopar.autoparallelize(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), strategy="dp")
        model(x := torch.ones(6, 4))
        with torch.profiler.profile() as profile:
            model(x)
        return [event.cpu_parent.name for event in profile.events() if event.name in ("aten::linear", "aten::tanh")]

    assert on_ranks(2, check) == [["0", "1", "2"]] * 2
