"""Runs the examples and the manual's commands as a user would, each in processes of its own."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from trainers import assert_same_log, untimed

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
# Runs a script that leaves a `trainer`, and writes what that has logged, and whether it ran any module in Python.
WATCHED = """
import json, runpy, sys
del sys.argv[0]
trainer = runpy.run_path(sys.argv[0])["trainer"]
autopar = sys.modules.get("autopar")
found = {"log": trainer.state.log_history, "breaks": autopar and autopar.get_plan(trainer.model).breaks}
if trainer.is_world_process_zero():
    json.dump(found, open(f"{trainer.args.output_dir}/found.json", "w"))
"""


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())


def copy_of_checkout(folder):
    """A repository of its own, with the files as they are now."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    git = "git -c user.name=test -c user.email=test@example.invalid"
    subprocess.run(f"git init -q && git add -A && {git} commit -qm copy", shell=True, cwd=folder, check=True)
    return folder


def free_port():
    """Below those that the system hands out, since another test's rank could get that one before torchrun listens."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(10000))) as free,
        ):
            return free.getsockname()[1]


class Shell:
    """Runs commands in `folder`, with the programs of `environment`, and none of the tests' own settings."""

    def __init__(self, folder, environment=sys.prefix):
        self.folder, self.bin = folder, Path(environment, "bin")

    def __call__(self, script, timeout=500, **variables):
        inherited = {name: x for name, x in os.environ.items() if name != "PYTHONPATH" and "AUTOPAR" not in name}
        variables["PET_MASTER_PORT"] = str(free_port())
        variables |= {"PATH": f"{self.bin}:{os.environ['PATH']}", "PET_MASTER_ADDR": "127.0.0.1"}
        variables["HF_HOME"] = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        variables["XDG_CACHE_HOME"] = str(self.folder / "cache")  # for the measured hardware
        done = subprocess.run(
            ["bash", "-ec", script],
            cwd=self.folder,
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
        return done.stdout

    def torchrun(self, command, ranks=2):
        return self(f"torchrun --nproc-per-node={ranks} {command}")

    def stock_form(self, example):
        """The example with its one line changed back."""
        stock = re.sub(r"= .*  # stock: ", "= ", (EXAMPLES / example).read_text())
        (self.folder / "stock.py").write_text(stock := re.sub(r"(?m)^(from|import) autopar.*$", "", stock))
        assert "autopar" not in stock
        return "stock.py"


def assert_both_runs_agree(printed):
    assert "Plan for" in printed and "Collectives" in printed and "Runs in Python" not in printed
    parallel, alone = (tuple(map(float, row)) for row in re.findall(r"(\d+\.\d{4}) +(\d+\.\d{4})", printed))
    assert parallel == pytest.approx(alone, rel=2e-4)
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 2e-4
    return parallel


def check_finetune(shell, options):
    """Returns what it has printed."""
    (shell.folder / "my notes.txt").write_text(topics["assert"], encoding="utf-16")
    printed = shell.torchrun(f"'{EXAMPLES}/finetune.py' 'my notes.txt' {options}")
    first, last = assert_both_runs_agree(printed)
    assert last < first
    return printed


def check_trl_lora(shell, options):
    """Against its stock form under DDP, where each rank pads its own rows too. The log's FLOPs count that padding."""
    (shell.folder / "watched.py").write_text(WATCHED)
    shell.torchrun(f"watched.py '{EXAMPLES}/trl_lora.py' --output=ours --rows=4 {options}")
    shell.torchrun(f"watched.py {shell.stock_form('trl_lora.py')} --output=stock --rows=4 {options}")
    ours, stock = (json.loads((shell.folder / name / "found.json").read_text()) for name in ("ours", "stock"))
    assert ours["breaks"] == [] and (shell.folder / "ours/adapter_model.safetensors").exists()
    assert_same_log(untimed(ours["log"]), untimed(stock["log"]))
