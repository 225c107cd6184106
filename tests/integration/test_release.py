"""The files that each release wrote still open, and the programs written for the first still run."""

import contextlib
import functools
import importlib
import inspect
import json
import math
import os
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from harness import Memory, Meter, adamw, assert_close, assert_same_gradients, assert_same_state, on_ranks, pair
from torch import nn

import autopar
from autopar.integrations.hf import Trainer
from autopar.tools.doctor.report import Finding, Report

RELEASE = Path(__file__).resolve().parents[1] / "saved" / "release-1"
FILES = RELEASE / "files"
sys.path += [str(RELEASE), str(RELEASE.with_name("release-2"))]  # the ranks inherit them
released, released_2 = RELEASES = [importlib.import_module(name) for name in ("released", "released_2")]
PROGRAMS = {path.stem: importlib.import_module(path.stem) for path in sorted(RELEASE.glob("use_*.py"))}
SIGNATURES = [item for x in RELEASES for item in json.loads((x.FILES / "signatures.json").read_text()).items()]
# These may come to name their options, each of which the programs pass.
TAKE_OPTIONS = {"autopar:autoparallelize", "autopar:make_plan", "autopar:verify"}
EAGER = "auto", "tied", "pipeline-ahead"  # plans that are given example inputs too
# The busiest rank's FLOPs over an even part of one device's. A model that checkpoints itself recomputes on both.
SHARES = dict.fromkeys(released.PLANS, (0.99, 1.15)) | {
    "llama-zero3-recomputed": (1.1, 1.4),
    "llama-2d": (0.5, 1.15),  # the meter misses products that accumulate in place
}


def checks(group):
    return [check for program in PROGRAMS.values() for check in getattr(program, group, [])]


@pytest.mark.parametrize("check", checks("ALONE"), ids=lambda check: f"{check.__module__}.{check.__name__}")
@pytest.mark.timeout(120)
def test_programs_in_one_process(check, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # the command line adds to it
    check(tmp_path)


@pytest.mark.parametrize(("ranks", "group"), [(2, "TWO_RANKS"), (4, "FOUR_RANKS")])
def test_programs_on_ranks(ranks, group, tmp_path):
    assert checks(group)
    released.run_on_ranks(ranks, checks(group), tmp_path)


@pytest.mark.sweep
def test_the_program_that_compiles(tmp_path):
    on_ranks(2, PROGRAMS["use_training"].compiled, tmp_path, timeout=500)


@pytest.mark.sweep
def test_the_program_that_calibrates_two_ranks(tmp_path):
    PROGRAMS["use_command_line"].as_a_module(tmp_path)


@pytest.mark.parametrize(("name", "old"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_each_released_parameter_is_still_accepted(name, old):
    signature = inspect.signature(pkgutil.resolve_name(name))
    now, kinds = signature.parameters, {p.kind.name for p in signature.parameters.values()}
    named = [p for p in old if not p["kind"].startswith("VAR_")]
    positional = [p["name"] for p in named if p["kind"] != "KEYWORD_ONLY"]

    assert signature.bind(**{p["name"]: 0 for p in named if "default" not in p}) is not None
    assert signature.bind(**{p["name"]: 0 for p in named}).arguments.keys() == {p["name"] for p in named}
    assert signature.bind_partial(*positional).arguments == {each: each for each in positional}
    if "VAR_POSITIONAL" in {p["kind"] for p in old}:  # a new parameter must not take the first of *args
        assert list(now.values())[len(positional)].kind.name == "VAR_POSITIONAL"
    assert "VAR_KEYWORD" in kinds or "VAR_KEYWORD" not in {p["kind"] for p in old} or name in TAKE_OPTIONS
    defaults = {p["name"]: p["default"] for p in named if "default" in p and p["default"] != "<factory>"}
    assert {each: repr(now[each].default) for each in defaults} == defaults


def test_each_released_name_is_still_exported():
    names = {name.removeprefix("autopar:").split(".")[0] for name, _ in SIGNATURES if name.startswith("autopar:")}
    assert names | {"AutoparError"} <= set(autopar.__all__)


def contains(new, old):
    """A later release may add fields."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(contains, new, old))
    return new == old


def saved_files(pattern):
    paths = [path for release in RELEASES for path in sorted(release.FILES.glob(pattern))]
    return [pytest.param(path, id=str(path.relative_to(RELEASE.parent))) for path in paths]


@pytest.mark.parametrize("path", saved_files("plans/*.json"))
def test_a_plan_opens_whole(path, tmp_path):
    plan, saved = autopar.Plan.load(path), json.loads(path.read_text())
    for key in ("step_seconds", "peak_bytes", "wire_bytes", "memory"):
        assert getattr(plan, key) == saved[key]
    for key in ("alternatives", "collectives", "unsplit"):
        assert len(getattr(plan, key)) == len(saved[key])
    assert list(plan.layouts) == list(saved["parameters"]) and saved["model"] in str(plan)
    plan.save(tmp_path / "plan.html")
    assert "<svg" in (tmp_path / "plan.html").read_text()
    plan.save(tmp_path / "plan.json")
    again = json.loads((tmp_path / "plan.json").read_text())
    assert [key for key in saved.keys() - {"version"} if not contains(again.get(key), saved[key])] == []


@pytest.mark.parametrize("path", saved_files("hardware*.json"))
def test_a_profile_opens_whole(path, tmp_path):
    plan = autopar.make_plan(released.mlp(), 2, (released.rows(),), hardware=path)
    plan.save(tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    del saved["format"], saved["version"]
    assert saved["measured"] and contains(json.loads((tmp_path / "plan.json").read_text())["hardware"], saved)


@contextlib.contextmanager
def searches():
    """Notes each call of the search's functions, in whichever modules hold them."""
    calls = []

    def noting(name, function, *args, **kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("autopar.")]:
            for name in ("minimize", "best_of"):
                if inspect.isfunction(function := vars(module).get(name)):
                    stack.enter_context(mock.patch.object(module, name, functools.partial(noting, name, function)))
        yield calls


def train_under(name):
    """Returns this rank's share of the FLOPs."""
    (build, batch, _, _), path = released.PLANS[name], FILES / f"plans/{name}.json"
    with searches() as calls:
        model, reference = pair(build, plan=path, example_inputs=batch(0) if name in EAGER else None)
        assert not calls, "the search ran"
        optimizers = adamw(model), adamw(reference)
        for step in range(2):
            with Meter() if step else contextlib.nullcontext() as ours:
                if name in released.STEPPED or name == "pipeline-ahead":
                    loss = autopar.train_step(model, **batch(step))
                else:
                    (loss := model(**batch(step))["loss"]).backward()
            with Meter() if step else contextlib.nullcontext() as theirs:
                (expected := reference(**batch(step))["loss"]).backward()
            assert_close(loss, expected, "the loss")
            assert_same_gradients(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_state(model, reference)
    # In release 1, `make_plan` planned the graph of a plain call, so `train_step` kept only the storage of such a plan.
    assert not calls or name == "pipeline-ahead", "the search ran"

    plan, saved = autopar.get_plan(model), autopar.Plan.load(path)
    assert {key: p.placements for key, p in model.named_parameters()} == plan.layouts == saved.layouts
    assert ours.sent > 0
    if name == "llama-2d":
        assert {"broadcast", "reduce"} <= {collective.kind for collective in plan.collectives}
    if name == "pipeline":
        assert plan.stages == saved.stages and plan.stages.microbatches == 2
    if name in ("fused-head", "memory-limit"):
        with Memory() as memory:
            model(**batch(0))["loss"].backward()
        own_logits = 7 * 401 * 1001 * 4 / 2
        limit = own_logits / 3 if name == "fused-head" else released.PLANS[name].options["memory_limit"]
        assert max(memory.peak, plan.peak_bytes) < limit
    return ours.flops / theirs.flops


def the_probe_fires():
    build, batch, _, options = released.PLANS["dp"]
    for given, inputs in [
        (options, batch(0)),
        (released.PLANS["pipeline"].options, batch(0)),
        ({"plan": FILES / "plans/dp.json"}, batch(0, length=6)),  # another graph than the plan's
    ]:
        with searches() as calls:
            autopar.autoparallelize(build(), **given)(**inputs)
        assert dist.get_rank() or set(calls) == {"minimize", "best_of"}, given  # the first rank searches for all


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.sweep)])
def test_each_plan_skips_the_search_splits_the_work_and_matches_one_device(ranks):
    names = [name for name, case in released.PLANS.items() if math.prod(case.mesh) == ranks]

    def check():
        os.environ.pop("AUTOPAR_HARDWARE", None)  # it would outrank the profile in the plan
        shares = {}
        for name in names:
            try:
                shares[name] = train_under(name)
            except Exception as error:
                error.add_note(f"Under plans/{name}.json")
                raise
        os.environ["AUTOPAR_HARDWARE"] = "cpu"
        if ranks == 2:
            the_probe_fires()
        return shares

    results = on_ranks(ranks, check)
    busiest = {name: ranks * max(shares[name] for shares in results) for name in names}
    assert names and all(SHARES[name][0] <= share <= SHARES[name][1] for name, share in busiest.items()), busiest


@pytest.mark.parametrize("release", RELEASES, ids=["1", "2"])
def test_no_saved_plan_is_left_out(release):
    assert {path.stem for path in release.FILES.glob("plans/*")} == release.PLANS.keys()


@pytest.mark.gloo_path
def test_each_plan_of_release_2_stores_the_weights_as_it_says_and_matches_one_device():
    # Other versions than those that wrote a plan may give another graph, for which only the storage carries over.
    captures_alike = torch.__version__.startswith("2.13.") and transformers.__version__.startswith("5.27.")

    def check():
        os.environ.pop("AUTOPAR_HARDWARE", None)
        for name, (build, batch, _, options) in released_2.PLANS.items():
            saved = autopar.Plan.load(path := released_2.FILES / f"plans/{name}.json")
            model, reference = pair(build, plan=path, batch=options.get("batch", "global"))
            with searches() as calls, Meter() as ours:
                loss = autopar.train_step(model, **batch(0))
            with Meter() as theirs:
                (expected := reference(**batch(0))["loss"]).backward()
            assert_close(loss, expected, name)
            assert_same_gradients(model, reference)
            plan = autopar.get_plan(model)
            assert {key: p.placements for key, p in model.named_parameters()} == saved.layouts, name
            assert (plan.stages, plan.accumulation) == (saved.stages, saved.accumulation), name
            assert (ours.sent > 0) == (saved.wire_bytes > 0), name
            # A plan for "local" holds no graph, since each rank plans its own.
            assert name == "local" or not (calls and captures_alike), f"the search ran for {name}"
            # Under "local" each rank has the whole batch here, and "auto" has left so small a model whole.
            assert name in ("local", "auto") or ours.flops < 0.7 * theirs.flops, name

    on_ranks(2, check)


def resume(path, case):
    """Under another plan, and then one more step."""
    model, reference = pair(case.build, strategy="zero3")
    optimizer, plain = released.adamw(model, lr=1.0), released.adamw(reference)
    released.train_plain(reference, plain, case.batch, range(released.SAVED_STEPS))
    released.seed_all(dist.get_rank())
    draws = released.draws()
    extra = autopar.load(path, model, optimizer)
    assert released.draws() == draws and repr(extra) == repr(released.extra())
    released.train_parallel(model, optimizer, case.batch, [released.SAVED_STEPS])
    released.train_plain(reference, plain, case.batch, [released.SAVED_STEPS])
    assert_same_state(model, reference)


def test_the_checkpoints_of_release_2_resume(tmp_path):
    files = released_2.FILES

    def check(expected):
        for name, (case, _) in released_2.CHECKPOINTS.items():
            resume(files / f"checkpoint-{name}", case)
        model = autopar.autoparallelize(released_2.mixtral(), strategy="1d")
        nn.init.zeros_(model.lm_head.weight)
        autopar.load(files / "export", model)
        assert_same_state(model, released_2.mixtral(), tolerance=0)
        trainer = released.trainer_for(Trainer, released.llama(), tmp_path, 2, autopar_options={"strategy": "1d"})
        figures = PROGRAMS["use_trainer"].figures(trainer, str(files / "checkpoint-trainer"))
        assert figures == pytest.approx(expected, rel=2e-4)

    ((expected, _),) = on_ranks(1, PROGRAMS["use_trainer"].stock, tmp_path)
    on_ranks(2, check, expected)


def test_the_doctors_report_keeps_the_fields_of_release_2(tmp_path):
    """autopar reads no report, but a user's tools may."""
    saved, report = json.loads((released_2.FILES / "doctor.json").read_text()), Report(tmp_path / "report.json", True)
    for check, findings in saved["checks"].items():
        report.end(check, [Finding(**fields) for fields in findings])
    assert contains(json.loads(report.path.read_text()), saved)
