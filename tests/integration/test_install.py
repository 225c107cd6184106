"""What a new user does: an empty environment, the manual's install command with nothing pinned, and then real jobs."""

import re
import shutil
import venv

import pytest
from scripts import ROOT, Shell, blocks, check_finetune, check_trl_lora, copy_of_checkout

WALKTHROUGH = ROOT / "docs" / "walkthrough.md"


def walk_through(shell):
    losses = []
    for kind, body in blocks(WALKTHROUGH):
        if kind == "python":
            (shell.folder / re.match(r"# (\w+\.py)\n", body)[1]).write_text(body)
        elif kind == "sh":
            printed = shell(body)
            losses.append({int(step): float(x) for step, x in re.findall(r"step (\d+): loss (\d\.\d{4})", printed)})
        else:
            assert body in printed
    alone, *parallel = filter(None, losses)
    assert len(parallel) >= 2 and all(each == pytest.approx({n: alone[n] for n in each}, rel=2e-4) for each in parallel)
    assert "<polyline" in (shell.folder / "sweep.html").read_text()


@pytest.mark.install
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("source", ["A wheel", "A git URL"])
def test_the_walkthrough_and_real_fine_tunes_run_after_a_fresh_install(source, tmp_path):
    venv.create(environment := tmp_path / "environment", with_pip=True, symlinks=True)
    (folder := tmp_path / "my job").mkdir()
    shell, checkout = Shell(folder, environment), copy_of_checkout(tmp_path / "checkout")
    install = re.search(rf"\| {source} \| `(.*)` \|", WALKTHROUGH.read_text())[1]
    install = install.replace("/path/to/autopar", str(checkout))

    shell(install, timeout=1500)
    assert str(environment) in shell("python -c 'import autopar; print(autopar.__file__)'")
    walk_through(shell)
    printed = check_finetune(shell, "--steps=5 --strategy=1d")
    for name in ("recompute activations", "one gradient for a tied embedding"):
        assert re.search(f"{name} +applied", printed), name
    check_finetune(shell, "--steps=5")

    shell(install.replace("[hf]", "[trl]"), timeout=1500)
    check_trl_lora(shell, "--steps=10")
    print(shell("python --version; pip freeze | grep -E '^(torch|transformers|trl|peft|accelerate)=='"))
    shutil.rmtree(tmp_path)  # several GB
