"""Saved plans on ranks, hardware measurement, the report in a browser, and the command line."""

import dataclasses
import json
import math
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import SAVED, SLOW, hostile_plan, rows, small
from harness import on_ranks, pair, slow, train_both
from models import gpt2, llama, text
from torch import nn

import autopar
from autopar import Plan
from autopar.cli import main
from autopar.cost import calibration
from autopar.cost.hardware import Hardware


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        slow((2, 2), {"strategy": "2d"}),
        slow((2,), {"strategy": "zero3", "recompute": True}),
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
        search, autopar.search.solve.minimize = autopar.search.solve.minimize, None
        model, reference = pair(lambda: gpt2(n_layer=1), None, example_inputs=text(0), plan=path)
        assert autopar.get_plan(model).decisions() == Plan.load(path).decisions()
        autopar.search.solve.minimize = search
        train_both(model, reference, lambda step: text(step, rows=4 + 2 * step), steps=2)
        assert autopar.get_plan(model).layouts == Plan.load(path).layouts

    on_ranks(math.prod(mesh), check)


def test_files_of_format_version_1_still_open():
    def check():
        model, reference = pair(small, plan=SAVED / "plan-1.json", hardware=SAVED / "hardware-1.json")
        assert autopar.load(SAVED / "checkpoint-1", model, torch.optim.AdamW(model.parameters())) == {"step": 1}
        autopar.load(SAVED / "checkpoint-1", reference)
        assert train_both(model, reference, rows)[0] == 0.5

    on_ranks(2, check)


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


def test_a_first_use_measures_the_hardware_once(tmp_path):
    def check():
        del os.environ["AUTOPAR_HARDWARE"]
        os.environ["XDG_CACHE_HOME"] = str(tmp_path)
        calibration._LEAST_SHARE = 0  # other tests keep the machine busy
        return [autopar.get_plan(autopar.autoparallelize(small(), None, rows(0))).hardware for _ in range(2)]

    first, second = on_ranks(2, check)[1]
    assert first == second == Hardware.load(*tmp_path.rglob("*.json"))
    assert first.flops > 1e8 and first.link((2,), (0,), "all_to_all").bandwidth > 1e6


def test_a_measurement_on_a_busy_machine_is_not_kept(tmp_path):
    def spin(has_ended):
        while not has_ended.is_set():
            pass

    def check():
        del os.environ["AUTOPAR_HARDWARE"]
        os.environ["XDG_CACHE_HOME"] = str(tmp_path)
        has_ended, measure = threading.Event(), calibration.calibrate
        for _ in range(3 * dist.get_rank()):  # they take turns with this rank's main thread
            threading.Thread(target=spin, args=(has_ended,), daemon=True).start()
        calibration.calibrate = lambda *args, **kwargs: has_ended.set() or measure(*args, **kwargs)
        return autopar.get_plan(autopar.autoparallelize(small(), None, rows(0))).hardware.name

    assert all("busy" in name for name in on_ranks(2, check)) and not any(tmp_path.rglob("*.json"))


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


def test_the_command_line_keeps_its_inputs_and_names_a_bad_field(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = llama(num_hidden_layers=1).config.to_dict()
    Path("config.json").write_text(json.dumps(good))
    Path("link.json").symlink_to("config.json")
    sizes = ["--mesh", "2", "--batch", "4", "--seq", "8"]
    for model, flag, output in [("config.json", "--json", "config.json"), (".", "--json", "link")]:
        assert main(["plan", model, *sizes, flag, output]) == 2 and output in capsys.readouterr().err
    assert json.loads(Path("config.json").read_text()) == json.loads(json.dumps(good))
    for config, field in [
        (good | {"num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": None}, "num_attention_heads"),
        (good | {"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"model_type": "gpt2", "n_embd": 32, "n_head": 5}, "n_head"),
        (good | {"vocab_size": 0}, "vocab_size"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "text_config.num_hidden_layers"),
    ]:
        Path("bad.json").write_text(json.dumps(config))
        assert main(["plan", "bad.json", *sizes]) == 2 and field in capsys.readouterr().err, field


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


TINY = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"intermediate_size": 16384}  # the linear attention computes in fp32
NESTED = {"dtype": "bfloat16", "vision_config": {"depth": 1, "num_hidden_layers": 1}}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama4", "text_config": TINY | {"intermediate_size_mlp": 64, "num_local_experts": 4}} | NESTED,
        {"model_type": "gpt_oss", "num_local_experts": 4, "quantization_config": {"quant_method": "mxfp4"}} | TINY,
        slow({"model_type": "qwen3_vl", "text_config": TINY} | NESTED),
        slow({"model_type": "qwen3_5", "text_config": TINY | HYBRID} | NESTED),
    ],
    ids=lambda config: config["model_type"],
)
def test_configs_of_multimodal_hybrid_and_quantized_models_are_planned_in_bf16(config, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = "--mesh 2 --batch 4 --seq 16 --hardware h100 --strategy dp"
    assert main(["plan", str(tmp_path), *job.split()]) == 0
    assert "products in bf" in capsys.readouterr().out
