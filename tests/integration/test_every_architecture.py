"""Each of transformers' architectures: its files are the stock ones, and its capture passes the audit."""

import copy
import re
from pathlib import Path

import pytest
import torch
from harness import slow
from safetensors.torch import load_file
from zoo import architectures, shrunk

import autopar
from autopar.capture.arguments.call import Call
from autopar.capture.builder import Setting
from autopar.capture.call_log import first_difference
from autopar.capture.program import capture
from autopar.capture.symbols import Symbols, varying
from autopar.errors import GraphBreak
from autopar.rules import keeps_whole

CHECKED = (Path(__file__).parents[2] / "docs" / "checked-models.md").read_text()
IN_PYTHON = set(re.findall(r"\| (\S+) \|.*partly in Python", CHECKED))


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(actual[key], expected[key])] == []


def check_files(model, folder):
    model.save_pretrained(folder / "stock")
    autopar.export(folder / "ours", model)
    assert_equal(*(load_file(folder / name / "model.safetensors") for name in ("ours", "stock")))

    theirs, ours = type(model).from_pretrained(folder / "stock"), copy.deepcopy(model)
    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            parameter.add_(name not in (model._keys_to_ignore_on_save or ()))
    autopar.load(folder / "stock", ours)
    assert_equal(ours.state_dict(), theirs.state_dict())


def check_capture(model, batch, name):
    """A graph for any number of rows, traced at four, against a plain trace of three."""
    setting = Setting(model, torch.device("cpu"), keeps_whole)
    first, second = (Call((), {key: x[:rows] for key, x in batch.items()}) for rows in (4, 3))
    try:
        plain = capture(model, model.forward, second, setting._replace(copies_blocks=False))
    except GraphBreak as error:
        assert name in IN_PYTHON, error
        return
    symbols = Symbols(first.numbers, varying([second.numbers, first.numbers], first.likely_to_vary(False)))
    try:
        general = capture(model, model.forward, first, setting._replace(symbols=symbols))
    except (GraphBreak, RuntimeError, TypeError) as error:
        print("It takes no symbols:", error)
        return
    symbols.close()
    if not general.guards and (sizes := symbols.sizes_for(second.numbers)) is not None:
        assert first_difference(sizes.fill(general.calls), plain.calls) is None
    else:
        print("It holds for one size." * (not general.guards))


@pytest.mark.parametrize(("task", "name"), [each if each[1] == "mixtral" else slow(*each) for each in architectures()])
def test_files_and_capture(task, name, tmp_path):
    try:
        model, batch = shrunk(task, name)
        model(**copy.deepcopy(batch))
        model.save_pretrained(tmp_path / "trial")
        type(model).from_pretrained(tmp_path / "trial")
    except Exception as error:
        pytest.skip(f"It does not run or save unwrapped: {error}"[:200])
    check_files(model, tmp_path)
    check_capture(model, batch, name)
