"""Every code block of the manual runs. test_install.py has the walk-through's."""

import os
import re
import shlex
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from harness import on_ranks, slow
from models import llama, text
from scripts import ROOT, Shell, blocks, copy_of_checkout

import autopar
from autopar import cli

WALKTHROUGH = ROOT / "docs" / "walkthrough.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def code(page, language):
    return [body for kind, body in blocks(page) if kind == language]


def pages_with(language, slow_ones=()):
    pages = [page for page in PAGES if page != WALKTHROUGH and code(page, language)]
    return [(slow if page.name in slow_ones else pytest.param)(page, id=page.name) for page in pages]


def test_every_block_is_code_that_a_test_runs_or_is_marked_as_text():
    assert {kind for page in PAGES for kind, _ in blocks(page)} == {"python", "sh", "text"}


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_every_command_line_parses():
    scripts = "".join(body for page in PAGES for body in code(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"(?m)(?:^|-m )autopar (.*)", scripts)
    assert commands and all(cli._parser().parse_args(shlex.split(each, comments=True)).run for each in commands)


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_blocks_run(page, tmp_path):
    """A page's blocks run in order, on two ranks, with a model and a batch at hand."""

    def check():
        os.chdir(tmp_path)
        names = {"torch": torch, "autopar": autopar, "Model": llama, "model": llama(), "batch": text(0)}
        exec("\n".join(code(page, "python")), names)

    on_ranks(2, check)


def with_dependencies_only(environment):
    """An environment that has what this one has, but not autopar."""
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "autopar" not in each.name and each.name != "__pycache__":
            (packages / each.name).symlink_to(each)
    for name, module in {"pip": "pip", "torchrun": "torch.distributed.run"}.items():
        (environment / "bin" / name).write_text(f'#!/bin/sh\nexec "{environment}/bin/python" -m {module} "$@"\n')
        (environment / "bin" / name).chmod(0o755)
    return environment


@pytest.mark.parametrize("page", pages_with("sh", slow_ones=["gpus.md"]))
def test_the_shell_blocks_run(page, tmp_path):
    """`make` only prints its commands, since one of them is this test."""
    shell = Shell(copy_of_checkout(tmp_path / "checkout"), with_dependencies_only(tmp_path / "environment"))
    shell("pip install --quiet .")
    for script in code(page, "sh"):
        assert shell(script, MAKEFLAGS="n")
