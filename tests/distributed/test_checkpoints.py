"""Saving, loading and exporting."""

import math
import os
import pickle
import random
import resource
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from harness import adamw, assert_close, assert_same_state, on_ranks, pair, slow, whole
from models import GPT2, SMALL, gpt2, llama, text, vit
from torch import nn
from torch.distributed.checkpoint import state_dict as tools

import autopar
from autopar import AutoparError

tiny = partial(gpt2, vocab_size=11)
batch = partial(text, vocabulary=11)


def train(model, optimizer, steps):
    for step in steps:
        model(**batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(steps):
    torch.manual_seed(0)
    train(model := tiny(), adamw(model), range(steps))
    return model


@pytest.mark.parametrize(
    ("first", "second", "fused", "at"),
    [
        (((2,), "1d"), ((3,), "zero3"), True, 2),
        slow(((2, 2), "2d"), ((2,), "1d"), False, 2),
        slow(((2,), "zero3"), ((2, 2), ("dp", "1d")), True, 0),
        (((2,), "1d"), None, True, 2),
        slow(None, ((2,), "auto"), False, 2),
    ],
    ids=str,
)
def test_a_run_resumes_under_another_plan(first, second, fused, at, tmp_path):
    expected = trained(4)

    def part(setup, resumes):
        torch.manual_seed(int(resumes))
        model = autopar.autoparallelize(tiny(), setup[0], strategy=setup[1]) if setup else tiny()
        optimizer = adamw(model, fused=fused)
        if resumes:
            optimizer.param_groups[0]["lr"] = 5.0
            assert autopar.load(tmp_path, model, optimizer)["step"] == at
        else:
            train(model, optimizer, range(at))
            autopar.save(tmp_path, model, optimizer, {"step": at, "array": np.arange(3)})
        train(model, optimizer, range(at, 4))
        assert_same_state(model, expected)

    for setup, resumes in ((first, False), (second, True)):
        on_ranks(math.prod(setup[0]), part, setup, resumes) if setup else part(setup, resumes)


def test_a_lazy_model_and_its_optimizer_load_before_wrapping(tmp_path):
    torch.manual_seed(0)
    train(model := tiny(), optimizer := adamw(model), range(2))
    autopar.save(tmp_path, model, optimizer)

    def check():
        with autopar.lazy_init():
            model = tiny()
        autopar.load(tmp_path, model, optimizer := adamw(model, fused=True))
        autopar.autoparallelize(model, strategy="zero3")
        assert all(state["exp_avg"].to_local().numel() < p.numel() for p, state in optimizer.state.items())
        train(model, optimizer, range(2, 4))
        assert_same_state(model, trained(4))

    on_ranks(2, check)


def test_dropout_and_each_ranks_generators_resume(tmp_path):
    def check():
        model, results = pair(partial(tiny, dropout=0.5), strategy="dp")[0], []
        random.seed(dist.get_rank())
        autopar.save(tmp_path, model)
        for _ in range(2):
            results.append((model(**batch(0)).loss.item(), torch.rand(()).item(), random.random(), np.random.rand()))
            assert autopar.load(tmp_path, model) is None
        assert results[0] == results[1]

    on_ranks(2, check)


def write_formats(model, folder):
    plain = {key: x.clone() for key, x in model.state_dict().items()}
    model.save_pretrained(folder / "one")
    model.save_pretrained(folder / "many", max_shard_size="20kB")
    model.transformer.save_pretrained(folder / "base")
    index = folder / "many/model.safetensors.index.json"
    index.write_text(index.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    safetensors.torch.save_file(plain, folder / "my weights.safetensors")
    torch.save(plain, folder / "plain.pt")
    torch.save({"model": {f"module.{key}": x for key, x in plain.items()}, "epoch": 3}, folder / "ddp.pth")


def test_every_format_loads_into_shards(tmp_path):
    write_formats(reference := tiny(), tmp_path)

    def check():
        for path in sorted(tmp_path.iterdir()):
            model = autopar.autoparallelize(tiny(), None, batch(0), strategy="1d")
            autopar.load(str(path), model)
            assert_same_state(model, reference, tolerance=0)
        autopar.load(tmp_path / "one", base := autopar.autoparallelize(tiny().transformer))
        assert_same_state(base, reference.transformer, tolerance=0)

    on_ranks(2, check)


def test_a_file_from_before_torch_1_6_loads_wherever_torch_can_read_it_safely(tmp_path):
    torch.save((reference := tiny()).state_dict(), path := tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    model = tiny()
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:  # as torch 2.16 does
        with pytest.raises(autopar.AutoparError, match=r"old\.bin.*not in the zipfile format.*re-save"):
            autopar.load(path, model)
    else:
        autopar.load(path, model)
        assert_same_state(model, reference, tolerance=0)


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, vocab_size=11, num_key_value_heads=2))


@pytest.mark.parametrize("build", [vit, mixtral])
def test_keys_that_transformers_renames_or_merges_load_and_export(build, tmp_path):
    (reference := build()).save_pretrained(tmp_path / "in")
    assert safetensors.torch.load_file(tmp_path / "in/model.safetensors").keys() != reference.state_dict().keys()

    def check():
        autopar.load(tmp_path / "in", model := autopar.autoparallelize(build(), strategy="zero3"))
        autopar.export(tmp_path / "out", model)

    on_ranks(2, check)
    assert_same_state(type(reference).from_pretrained(tmp_path / "out"), reference, tolerance=0)


def test_keys_that_do_not_fit_are_listed_before_any_weight_changes(tmp_path):
    entries = {key: x + 1 for key, x in llama().state_dict().items() if key != "model.norm.weight"}
    torch.save(entries | {"stray": torch.ones(1), "lm_head.weight": torch.ones(3, 2)}, tmp_path / "bad.pt")
    torch.save({"weight": Path}, tmp_path / "code.pt")
    torch.save(entries, tmp_path / "part.pt")

    def check():
        model, reference = pair(llama, strategy="zero3")
        for name, message in [
            (
                "bad.pt",
                r"(?s)Missing.*model.norm.weight.*Not in the model: stray.*lm_head.weight \(\(3, 2\) in the file",
            ),
            ("code.pt", "could run code"),
            ("absent", "absent, which is missing"),
            (".", "holds no weights"),
        ]:
            with pytest.raises(AutoparError, match=message):
                autopar.load(tmp_path / name, model)
        with pytest.raises(AutoparError, match="no optimizer state"):
            autopar.load(tmp_path / "part.pt", model, adamw(model), strict=False)
        assert_same_state(model, reference, tolerance=0)
        autopar.load(tmp_path / "part.pt", model, strict=False)
        assert torch.equal(whole(model.lm_head.weight), entries["lm_head.weight"])

    on_ranks(2, check)


def test_a_cut_or_corrupt_file_is_named(tmp_path):
    def check():
        model, reference = pair(tiny, strategy="1d")
        autopar.save(tmp_path, autopar.autoparallelize(tiny(), strategy="zero3"))
        for file in sorted(file for file in tmp_path.rglob("*") if file.is_file()):
            good = file.read_bytes()
            middle = len(good) // 2
            for bad in (good[:middle], good[:middle] + bytes([good[middle] ^ 128]) + good[middle + 1 :], good):
                dist.barrier()
                if dist.get_rank() == 0:
                    file.write_bytes(bad)
                dist.barrier()
                if bad != good:
                    with pytest.raises(AutoparError, match=file.name):
                        autopar.load(tmp_path, model)
        assert_same_state(model, reference, tolerance=0)

    on_ranks(2, check)


def test_a_failed_save_keeps_the_earlier_checkpoint(tmp_path):
    def check():
        model = autopar.autoparallelize(nn.Linear(300, 300), strategy="zero3")
        autopar.save(tmp_path, model, extra="old")
        with pytest.raises(AutoparError, match=r"plain data, but not .*Linear"):
            autopar.save(tmp_path, model, extra=nn.Linear(1, 1))
        if dist.get_rank() == 1:  # its disk is full
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(AutoparError, match="Rank 1 could not write"):
            autopar.save(tmp_path, model, extra="new")
        assert autopar.load(tmp_path, model) == "old" and len([*tmp_path.iterdir()]) == 2

    on_ranks(2, check)


@pytest.mark.parametrize("moments", [4, slow(20)])
def test_a_killed_save_leaves_a_whole_checkpoint(moments, tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(300, 300) for _ in range(6)))

    def save_until_killed(moment):
        model = autopar.autoparallelize(build(), strategy="zero3")
        for step in range(1000):
            for parameter in model.parameters():
                parameter.detach().fill_(step)
            start = time.perf_counter()
            autopar.save(tmp_path, model, extra=step)
            if step == 1 and dist.get_rank() == moment % 2:
                delay = (time.perf_counter() - start) * 1.2 * moment / moments
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    for moment in range(moments):
        with pytest.raises(AutoparError, match="exit code -9"):
            on_ranks(2, save_until_killed, moment)
        step = autopar.load(tmp_path, model := build())
        assert step >= 1 and all((parameter == step).all() for parameter in model.parameters())
    autopar.save(tmp_path, model)
    assert len([*tmp_path.iterdir()]) == 2


def test_whole_weights_come_out_and_go_in(tmp_path):
    def check():
        model, reference = pair(tiny, None, example_inputs=batch(0), strategy="1d")
        full = autopar.full_state_dict(model)
        assert list(full) == ([] if dist.get_rank() else list(reference.state_dict()))
        assert all(type(x) is torch.Tensor and torch.equal(x, reference.state_dict()[key]) for key, x in full.items())
        other = trained(1)
        model.load_state_dict(other.state_dict())
        assert_close(model(**batch(0)).loss, other(**batch(0)).loss)
        autopar.export(tmp_path, model)
        return other

    expected = on_ranks(2, check)[0]
    opened, report = GPT2.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(opened, expected, tolerance=0)


def test_torchs_own_tools_work_on_fused_weights(tmp_path):
    def check():
        def fresh():
            model = pair(tiny, None, example_inputs=batch(0), strategy="1d")[0]
            return model, adamw(model, fused=True)

        model, optimizer = fresh()
        train(model, optimizer, range(2))
        dcp.save(dict(enumerate(tools.get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
        full = tools.StateDictOptions(full_state_dict=True)
        gathered = tools.get_state_dict(model, optimizer, options=full)
        for options in (None, full):
            model, optimizer = fresh()
            weights, state = gathered if options else tools.get_state_dict(model, optimizer)
            if not options:
                dcp.load({0: weights, 1: state}, checkpoint_id=tmp_path)
            tools.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
            train(model, optimizer, range(2, 4))
            assert_same_state(model, trained(4))
        with pytest.raises(AutoparError, match="broadcast_from_rank0"):
            options = tools.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            tools.set_model_state_dict(model, {} if dist.get_rank() else tiny().state_dict(), options=options)

    on_ranks(2, check)


@pytest.mark.sweep
def test_pretrained_gpt2_is_loaded_trained_and_exported(tmp_path):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])

    def check():
        with autopar.lazy_init():
            model = GPT2(transformers.AutoConfig.from_pretrained(folder)).eval()
        autopar.load(folder, model)
        autopar.autoparallelize(model, strategy="1d")
        before = model(**batch(0)).loss.detach()
        train(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), range(2))
        autopar.export(tmp_path, model)
        return before, model(**batch(0)).loss.detach()

    losses = on_ranks(2, check, timeout=400)[0]
    for loss, source in zip(losses, (folder, tmp_path), strict=True):
        assert_close(loss, GPT2.from_pretrained(source)(**batch(0)).loss)
    assert losses[1] < losses[0]
