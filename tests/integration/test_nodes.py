"""Two nodes, as two torchrun agents on this machine."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from harness import assert_close, slow
from scripts import free_port

SCRIPT = """
import os, sys, time
from pathlib import Path
import torch
from torch import nn
import autopar

folder, pauses_at = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 4))
model = autopar.autoparallelize(model, strategy="zero3", timeout=60)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
first = autopar.load(folder / "saved", model, optimizer) if (folder / "saved" / "autopar.json").exists() else 0
for step in range(first, 8):
    if step == pauses_at and first == 0:
        (folder / "paused").touch()
        time.sleep(600 * int(os.environ["PAUSES"]))
    model(torch.arange(48.0).view(6, 8).sin() + step).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 2:
        autopar.save(folder / "saved", model, optimizer, step + 1)
(folder / f"ended after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts").touch()
weights = autopar.full_state_dict(model)
if weights:
    torch.save((first, weights), folder / "weights.pt")
"""


def kill(agent):
    for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
        process.kill()
    agent.wait()


@pytest.fixture
def start_node(tmp_path):
    agents = []

    def start(port, is_host, *arguments, **environment):
        meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={int(not is_host)}"]
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", *meeting]
        with (tmp_path / f"node {len(agents)}.log").open("w") as log:
            agent = subprocess.Popen(
                [*command, *map(str, arguments)], stdout=log, stderr=log, env=os.environ | environment, cwd=tmp_path
            )
        agents.append(agent)
        return agent

    yield start
    for agent in agents:
        if agent.poll() is None:
            kill(agent)


def assert_finish(agents, folder):
    codes = [agent.wait(200) for agent in agents]
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in sorted(folder.glob("*.log")))


@pytest.mark.parametrize("collectives", ["native", slow("")])
def test_a_killed_node_comes_back_and_the_run_ends_as_an_unbroken_one(collectives, start_node, tmp_path):
    """The new node has never restarted, and the other one has, so their counts of restarts differ."""
    (script := tmp_path / "train.py").write_text(SCRIPT)
    for name, pauses_at in (("unbroken", -1), ("broken", 4)):
        (folder := tmp_path / name).mkdir()
        port = free_port()

        def node(is_host, port=port, folder=folder, pauses_at=pauses_at):
            return start_node(
                port, is_host, script, folder, pauses_at, AUTOPAR_COLLECTIVES=collectives, PAUSES=str(int(not is_host))
            )

        agents, deadline = [node(True), node(False)], time.monotonic() + 200
        if name == "broken":
            while not (folder / "paused").exists():
                assert time.monotonic() < deadline and all(agent.poll() is None for agent in agents)
                time.sleep(0.1)
            kill(agents.pop())
            time.sleep(2)
            agents.append(node(False))
        assert_finish(agents, tmp_path)
    (start, expected), (resumed_at, actual) = (torch.load(tmp_path / x / "weights.pt") for x in ("unbroken", "broken"))
    assert sorted(path.name.split()[2] for path in folder.glob("ended *")) == ["0", "1"]
    assert (start, resumed_at) == (0, 3) and expected.keys() == actual.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name, tolerance=0)


@pytest.mark.sweep
def test_the_doctor_runs_on_two_nodes(start_node, tmp_path):
    port = free_port()
    assert_finish(
        [start_node(port, x, "--nproc-per-node=2", "-m", "autopar", "doctor") for x in (True, False)], tmp_path
    )
    report = json.loads((tmp_path / "autopar-doctor.json").read_text())
    assert report["healthy"] and report["checks"]["2d"][0]["figures"]["mesh"] == [2, 2]
