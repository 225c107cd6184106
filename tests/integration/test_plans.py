"""Plans as files and reports, hardware profiles, and the command line."""

import dataclasses
import json
import math
import os
import random
import shutil
import subprocess
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from harness import on_ranks, pair, slow, train_both
from models import gpt2, llama, text
from torch import nn

import autopar
from autopar import AutoparError, Plan
from autopar.cli import main
from autopar.cost.hardware import PRESETS, Hardware, Link

SAVED = Path(__file__).parents[1] / "saved"
SLOW = dataclasses.replace(PRESETS["cpu"], flops=1e8)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def rows(step):
    return (torch.arange(48.0).view(6, 8).sin() + step,)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        slow((2, 2), {"strategy": "2d"}),
        ((2,), {"strategy": "zero3", "recompute": True}),
        ((2,), {"strategy": "pipeline"}),
    ],
    ids=str,
)
def test_a_saved_plan_skips_the_search(mesh, options, tmp_path):
    (plan := autopar.make_plan(gpt2(n_layer=1), mesh, text(0), **options)).save(path := tmp_path / "plan.json")
    assert str(Plan.load(path)) == str(plan) and Plan.load(path).layouts == plan.layouts
    Plan.load(path).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())

    def check():
        search, autopar.planner.planner.best_of = autopar.planner.planner.best_of, None
        model, reference = pair(lambda: gpt2(n_layer=1), None, example_inputs=text(0), plan=path)
        assert autopar.get_plan(model).decisions() == Plan.load(path).decisions()
        autopar.planner.planner.best_of = search
        train_both(model, reference, lambda step: text(step, rows=4 + 2 * step), steps=2)
        assert autopar.get_plan(model).layouts == Plan.load(path).layouts

    on_ranks(math.prod(mesh), check)


def test_a_plan_for_another_model_or_mesh_is_refused_and_an_edit_changes_no_result(tmp_path):
    autopar.make_plan(small(), (2,), rows(0), strategy="1d").save(path := tmp_path / "plan.json")
    with pytest.raises(AutoparError, match=r"mesh is \(2,\) in the plan and \(4,\) here"):
        autopar.make_plan(small(), (4,), rows(0), plan=path)
    with pytest.raises(AutoparError, match=r"0.weight is \(16, 8\) in the plan and \(3, 8\) here"):
        autopar.make_plan(nn.Sequential(nn.Linear(8, 3)), (2,), rows(0), plan=path)
    edited = json.loads(path.read_text())
    edited["operators"]["tanh_default"] = ["P -> P"]
    path.write_text(json.dumps(edited))
    with pytest.raises(AutoparError, match="tanh_default"):
        autopar.make_plan(small(), (2,), rows(0), plan=path)


def test_files_of_format_version_1_still_open():
    def check():
        model, reference = pair(small, plan=SAVED / "plan-1.json", hardware=SAVED / "hardware-1.json")
        assert autopar.load(SAVED / "checkpoint-1", model, torch.optim.AdamW(model.parameters())) == {"step": 1}
        autopar.load(SAVED / "checkpoint-1", reference)
        assert train_both(model, reference, rows)[0] == 0.5

    on_ranks(2, check)


READERS = {"plan-1.json": lambda path: str(Plan.load(path)), "hardware-1.json": Hardware.load}


@pytest.mark.parametrize("name", READERS)
def test_files_load_the_same_however_they_are_saved(name, tmp_path):
    content = json.dumps(json.loads((SAVED / name).read_text()), indent=4, sort_keys=True)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / name).write_bytes(content.replace("\n", "\r\n").encode(encoding))
        ours, expected = READERS[name](tmp_path / name), READERS[name](SAVED / name)
        assert sorted(ours.split("\n")) == sorted(expected.split("\n")) if name == "plan-1.json" else ours == expected


def damaged(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = damaged(value[key], rng)
        return value
    return rng.choice(
        [None, True, -1, 0, 2.5, 1e400, math.nan, 10**30, "", "S(7)", "stage 9", "\x1b[2J", [], [[]], {}, {"a": 1}]
    )


@pytest.mark.parametrize("name", [*READERS, "config.json"])
def test_a_damaged_file_loads_or_is_refused_with_its_name(name, tmp_path):
    from autopar.integrations.hf_models import read_config

    read = READERS.get(name, lambda path: read_config(str(path)))
    good, rng, refused = (
        (SAVED / name).read_text() if name in READERS else llama().config.to_json_string(),
        random.Random(0),
        0,
    )
    for attempt in range(300):
        bad = json.dumps(damaged(json.loads(good), rng)) if attempt % 10 else good[: rng.randrange(len(good) - 2)]
        (tmp_path / name).write_text(bad)
        try:
            assert "\x1b" not in str(read(tmp_path / name))
        except AutoparError as error:
            refused += 1
            assert name in str(error)
    assert refused > 100


def test_limits_are_refused_at_once(tmp_path):
    (tmp_path / "large.json").write_text(" " * (2 << 20))
    (tmp_path / "deep.json").write_text("[" * 100_000)
    for mesh, hardware, message in [
        (2, "large.json", "limit of 1 MiB"),
        (2, "deep.json", "deep.json"),
        (10**12, None, "65,536 devices"),
    ]:
        with pytest.raises(AutoparError, match=message):
            autopar.make_plan(small(), mesh, rows(0), hardware=hardware and tmp_path / hardware)


def test_auto_picks_the_mesh_and_is_never_slower_than_a_name():
    plans = [autopar.make_plan(llama(num_hidden_layers=1), 4, text(0, rows=8), hardware=SLOW) for _ in range(2)]
    assert plans[0].decisions() == plans[1].decisions()
    named = [each for each in plans[0].alternatives if each.mesh]
    assert len(named) == 6 and all(plans[0].step_seconds <= each.step_seconds for each in named)


def test_parameters_and_optimizer_state_follow_the_mesh_that_is_chosen(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 2), nn.Tanh())

    def check():
        model, reference = pair(build, hardware=dataclasses.replace(SLOW, flops=1))
        optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (model, reference)]
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            for parameter in each.parameters():
                parameter.grad = parameter.detach().clone()
            optimizer.step()
        train_both(
            model,
            reference,
            lambda step: (torch.ones(2, 3) + step,),
            optimizer=lambda each: optimizers[each is reference],
        )
        assert autopar.get_plan(model).mesh == model[0].weight.device_mesh.shape == (2, 2)

    on_ranks(4, check)


def test_explain_prices_a_modules_other_layouts():
    plan = autopar.make_plan(llama(num_hidden_layers=1), 2, text(0), hardware=SLOW, strategy="1d")
    lines = plan.explain("model.layers.0.mlp.up_proj.weight").splitlines()
    assert sum("chosen" in line for line in lines) == 1 and sum("%" in line for line in lines) >= 4
    with pytest.raises(AutoparError, match=r"nearest modules: .*mlp"):
        plan.explain("model.layers.0.mpl")


def test_the_printed_plan_does_not_grow_with_depth():
    with torch.device("meta"):
        lengths = [str(autopar.make_plan(llama(num_hidden_layers=n), 1, text(0))).count("\n") for n in (2, 12)]
    assert lengths[0] == lengths[1] < 60


def test_a_first_use_measures_the_hardware_once(tmp_path):
    def check():
        del os.environ["AUTOPAR_HARDWARE"]
        os.environ["XDG_CACHE_HOME"] = str(tmp_path)
        return [autopar.get_plan(autopar.autoparallelize(small(), None, rows(0))).hardware for _ in range(2)]

    first, second = on_ranks(2, check)[1]
    assert first == second == Hardware.load(*tmp_path.rglob("*.json"))
    assert first.flops > 1e8 and first.link((2,), (0,), "all_to_all").bandwidth > 1e6


def test_a_measured_link_changes_the_choice():
    model, batch = llama(hidden_size=256, intermediate_size=704), text(0, rows=16, length=128, padded=False)
    slow = dataclasses.replace(PRESETS["cpu"], inside=Link(5e-4, 1e7))
    fast_plan, slow_plan = (autopar.make_plan(model, 2, batch, hardware=each, microbatches=1) for each in ("cpu", slow))
    assert slow_plan.wire_bytes < fast_plan.wire_bytes / 2


def test_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama(num_hidden_layers=1).config.save_pretrained("my model")
    Path("own.py").write_text("import torch\ndef make():\n    return torch.nn.Linear(8, 4), (torch.ones(6, 8),)\n")
    sizes = ["--mesh", "2", "--batch", "4", "--seq", "8"]
    for arguments, code, expected in [
        (["calibrate", "here.json"], 0, ""),
        (
            ["plan", "my model", *sizes, "--strategy", "dp", "--hardware", "here.json", "--json", "a.json"],
            0,
            "measured",
        ),
        (
            ["plan", "my model/config.json", *sizes, "--strategy", "1d", "--json", "b.json", "--explain", "lm_head"],
            0,
            "chosen",
        ),
        (["plan", "own:make", "--mesh", "2x2", "--strategy", "zero3,1d", "--hardware", "h100"], 0, "mesh of 2 x 2"),
        (["show", "a.json", "--html", "a.html"], 0, "zero3"),
        (["diff", "a.json", "b.json"], 0, "101 x 32: R -> V"),
        (["diff", "a.json", "a.json"], 0, "the same"),
        (["verify", "my model", *sizes, "--strategy", "1d"], 0, "matches one device"),
        (["show", "here.json"], 2, "here.json: format must be"),
        (["plan", "own:absent", *sizes], 2, "Cannot import"),
    ]:
        assert main(arguments) == code and expected in "".join(capsys.readouterr()), arguments
    assert "<svg" in Path("a.html").read_text()


HOSTILE = "<img src=x onerror=document_write(1)>[red]\x1b[2J"


def hostile_plan():
    return autopar.make_plan(nn.Sequential(OrderedDict({HOSTILE: nn.Linear(8, 4)})), 2, rows(0), strategy="1d")


def test_names_stay_text(tmp_path):
    (plan := hostile_plan()).save(tmp_path / "plan.html")
    assert "[red]?[2J" in str(plan) and "<img" not in (tmp_path / "plan.html").read_text()


@pytest.mark.sweep
def test_the_report_opens_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "this test needs Chromium"
    hostile_plan().save(tmp_path / "plan.html")
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.run(
        [browser, *flags, "--dump-dom", (tmp_path / "plan.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "&lt;img src=x" in page.stdout and "<img" not in page.stdout and "<polygon" in page.stdout
