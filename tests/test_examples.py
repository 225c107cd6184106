import re
import socket
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*arguments, torchrun=False):
    if torchrun:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
        arguments = "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_both_runs_agree(printed):
    assert "Plan for" in printed and "Collectives" in printed
    parallel, alone = (tuple(map(float, row)) for row in re.findall(r"(\d+\.\d{4}) +(\d+\.\d{4})", printed))
    assert parallel == pytest.approx(alone, rel=2e-4) and parallel[1] < parallel[0]


@pytest.mark.parametrize("torchrun", [False, True])
def test_the_demo_matches_one_device(torchrun):
    assert_both_runs_agree(run(EXAMPLES / "demo.py", "--steps=4", torchrun=torchrun))


@pytest.mark.sweep
def test_a_pretrained_model_is_fine_tuned_on_a_text_file(tmp_path):
    (text := tmp_path / "my notes.txt").write_text(topics["assert"], encoding="utf-16")
    assert_both_runs_agree(run(EXAMPLES / "finetune.py", text, "--steps=5", torchrun=True))
