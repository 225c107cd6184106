"""Checkpoints and lazy initialisation of a model that is never wrapped."""

import json
import pickle
import zlib
from functools import partial

import pytest
from common import build_both
from harness import train_both
from models import gpt2, llama, text
from torch import nn

import autopar
from autopar import AutoparError

tiny = partial(gpt2, vocab_size=11)


def test_a_newer_format_and_metadata_with_code_are_refused(tmp_path):
    autopar.save(tmp_path, model := nn.Linear(2, 2))
    manifest = json.loads((tmp_path / "autopar.json").read_text())
    (tmp_path / manifest["data"] / ".metadata").write_bytes(code := pickle.dumps(print))
    manifest["files"][".metadata"] = {"bytes": len(code), "crc32": zlib.crc32(code)}
    for changes, message in (({}, "builtins.print"), ({"version": 2}, "format version 2")):
        (tmp_path / "autopar.json").write_text(json.dumps(manifest | changes))
        with pytest.raises(AutoparError, match=message):
            autopar.load(tmp_path, model)


def test_long_saves_and_loads_show_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("autopar.state.progress.LONG_BYTES", 1000)
    autopar.save(tmp_path, model := tiny())
    autopar.load(tmp_path, model)
    printed = capsys.readouterr().err
    assert "Saving: " in printed and "Loading: " in printed


def test_a_lazy_model_runs_without_wrapping():
    model, reference, _ = build_both(llama)
    train_both(model, reference, text, steps=2)
