"""The declared ranges are the tested ones, and a user of another version is told."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from common import rows, small
from packaging.requirements import Requirement
from packaging.version import Version

import autopar
from autopar.capture.self_check import check_interceptions
from autopar.util import versions

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(name):
    return {package: Version(pin) for package, pin in re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / name).read_text())}


def declared():
    extras = [each for name in ("hf", "trl", "lightning") for each in PROJECT["optional-dependencies"][name]]
    requirements = map(Requirement, PROJECT["dependencies"] + extras)
    return {x.name: {s.operator: Version(s.version) for s in x.specifier} for x in requirements if x.name != "autopar"}


def test_each_lower_bound_is_the_oldest_version_tested():
    assert {name: bounds[">="] for name, bounds in declared().items()} == pins("constraints-oldest.txt")


def test_torch_ends_just_above_the_newest_tested():
    newest = pins("constraints-newest.txt")["torch"]
    assert declared()["torch"]["<"] == Version(f"{newest.major}.{newest.minor + 1}")


@pytest.mark.parametrize("package", versions.TESTED)
def test_the_code_and_the_manual_know_the_tested_versions(package):
    oldest, main, newest = (pins(f"constraints{kind}.txt")[package] for kind in ("-oldest", "", "-newest"))
    assert versions.TESTED[package] == tuple(f"{x.major}.{x.minor}" for x in (oldest, newest))
    assert f"| {package} | {oldest} | {main} | {newest} |" in (ROOT / "docs/limits.md").read_text()


def test_the_version_is_the_packages_and_heads_the_changelog():
    assert autopar.__version__ == importlib.metadata.version("autopar")
    assert re.search(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())[1] == autopar.__version__


def test_an_untested_torch_that_passes_the_self_check_is_mentioned_once():
    with mock.patch.dict(versions.TESTED, torch=("2.0", "2.1")), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            check_interceptions.cache_clear()
            autopar.make_plan(small(), 2, rows(0))
    (message,) = (str(each.message) for each in said if "autopar" in str(each.message))
    assert f"not been tested with torch {torch.__version__}" in message and '"torch>=2.0,<2.2"' in message


def test_a_torch_without_one_of_our_names_is_named_by_the_import():
    script = "import torch; torch.__version__ = '9.9.0'; del torch._C._len_torch_dispatch_stack; import autopar"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stderr
    assert re.search(r"ImportError: autopar \S+ cannot work with torch 9\.9\.0: .*_len_torch_dispatch_stack", said)
