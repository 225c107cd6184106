"""The doctor finds a healthy cluster healthy, and names the rank and the cause of each fault that it is shown."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks

import autopar
from autopar.cli import main
from autopar.cost.presets import PRESETS
from autopar.runtime.comm.collectives import DirectGroup, Pending
from autopar.tools.doctor import strategies, visit


def findings(path, verdict):
    checks = json.loads(path.read_text())["checks"]
    return [
        (name, each["rank"], each["text"]) for name in checks for each in checks[name] if each["verdict"] == verdict
    ]


def test_two_local_ranks_are_healthy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["autopar-doctor.json"]
    checks = json.loads(Path("autopar-doctor.json").read_text())["checks"]
    for name in ("dp", "zero3", "1d", "pipeline", "sp", "cp", "ep"):
        figures = checks[name][0]["figures"]
        assert figures["error"] < 1e-4 and min(figures[x] for x in ("bytes sent", "seconds", "predicted seconds")) > 0


def briefly(path, folder):
    with (
        mock.patch.object(strategies, "NAMES", ["dp"]),
        mock.patch.object(visit, "calibrate", lambda *_, brief: PRESETS["cpu"]),
    ):
        return visit.examine(path, folder, 20)


def other_torch():
    torch.__version__ = "2.0.0"


def damaged_messages():
    shift = DirectGroup.shift

    def damaging(group, *args):
        pending = shift(group, *args)
        return Pending(group, [], lambda: pending.wait() + 1)

    DirectGroup.shift = damaging


def wrong_activations():
    gelu = torch.ops.aten.gelu_backward.default
    library = wrong_activations.library = torch.library.Library("aten", "IMPL")
    library.impl(gelu, lambda grad, x, **_: grad * (len(x) == 4), "CPU")


def failing_device():
    torch.randint = mock.Mock(side_effect=RuntimeError("an uncorrectable ECC error"))


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        (other_torch, "ranks", "Its torch is 2.0.0"),
        (failing_device, "devices", "uncorrectable ECC"),
        (damaged_messages, "links", "What rank 0 has sent it has arrived changed"),
        (lambda: os.chdir("elsewhere"), "shared folder", "not the same folder"),
        (wrong_activations, "dp", "differs from one device"),
    ],
)
def test_a_fault_on_one_rank_is_named(fault, check, words, tmp_path):
    def run():
        os.chdir(tmp_path)
        if dist.get_rank() == 1:
            fault()
        return briefly(tmp_path / "report.json", Path("."))

    (tmp_path / "elsewhere").mkdir()
    assert autopar.launch(run, 2, timeout=120) == [False, False]
    assert any(x[:2] == (check, 1) and words in x[2] for x in findings(tmp_path / "report.json", "FAILED"))


def test_a_rank_that_dies_leaves_a_report_from_another(tmp_path):
    def run():
        if dist.get_rank() == 0:
            torch.randint = lambda *args, **kwargs: os._exit(1)
        return briefly(tmp_path / "report.json", tmp_path)

    with pytest.raises(autopar.AutoparError, match="exit code 1"):
        on_ranks(2, run)
    assert findings(tmp_path / "report.json", "FAILED")[0][:2] == ("devices", 0)
