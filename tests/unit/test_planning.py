"""Plans as files and reports, and what the planner chooses on given hardware."""

import dataclasses
import json
import math
import random

import pytest
import torch
from common import SAVED, SLOW, hostile_plan, rows, small
from models import llama, text
from torch import nn

import autopar
from autopar import AutoparError, Plan
from autopar.cost.hardware import Hardware, Link
from autopar.cost.presets import PRESETS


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


def test_a_measured_link_changes_the_choice():
    model, batch = llama(hidden_size=256, intermediate_size=704), text(0, rows=16, length=128, padded=False)
    slow = dataclasses.replace(PRESETS["cpu"], inside=Link(5e-4, 1e7))
    fast_plan, slow_plan = (autopar.make_plan(model, 2, batch, hardware=each, microbatches=1) for each in ("cpu", slow))
    assert slow_plan.wire_bytes < fast_plan.wire_bytes / 2


def test_names_stay_text(tmp_path):
    (plan := hostile_plan()).save(tmp_path / "plan.html")
    assert "[red]?[2J" in str(plan) and "<img" not in (tmp_path / "plan.html").read_text()


def test_auto_puts_a_pipeline_across_a_slow_link():
    with torch.device("meta"):
        model = llama(hidden_size=2048, intermediate_size=8192, num_attention_heads=16, num_hidden_layers=12).bfloat16()
    ethernet = dataclasses.replace(PRESETS["h100"], between=Link(1e-4, 3e9), devices_per_host=2)
    batch = text(0, rows=32, length=512, padded=False)
    assert autopar.make_plan(model, (2, 2), batch, hardware=ethernet).stages.axis == 0
    assert autopar.make_plan(model, (2, 2), batch, hardware="h100").stages is None
