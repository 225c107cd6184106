"""A job that is told to stop saves a checkpoint from which it resumes exactly, and a background save is never lost."""

import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks, slow, whole
from torch import nn

import autopar
from autopar import AutoparError
from autopar.runtime import signals


class Stopped(BaseException):
    pass


def small(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 8))
    autopar.autoparallelize(model, **options)
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def take_step(model, optimizer, step):
    seed = step * 2 + dist.get_rank() * hasattr(model, "module")
    for part in torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(seed)):
        model(part).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def weights(model):
    return torch.cat([whole(p).detach().flatten() for p in model.parameters()])


def interrupt_and_resume(options, trials, folder):
    """Each rank gets its signal at another random moment. In every third trial, only the last rank gets one."""
    model, optimizer = small(**options)
    take_step(model, optimizer, 0)
    autopar.save(folder / "start", model, optimizer)
    draw, stops = random.Random(dist.get_rank()), []

    def save():
        autopar.save(folder / "stopped", model, optimizer, extra=step)

    def on_sigterm(number, frame):
        save()
        raise Stopped

    for trial in range(trials):
        signal.signal(signal.SIGTERM, on_sigterm)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signals.SIGNALS._expected.clear()
        autopar.load(folder / "start", model, optimizer)
        timer = threading.Timer(
            draw.uniform(0, 0.03), os.kill, (os.getpid(), (signal.SIGTERM, signal.SIGINT)[trial % 2])
        )
        try:
            for step in itertools.count(1):
                take_step(model, optimizer, step)
                if step == 1 and (trial % 3 or dist.get_rank() == dist.get_world_size() - 1):
                    timer.start()
        except KeyboardInterrupt:
            save()
        except Stopped:
            pass
        if timer.is_alive():
            timer.join()
        ends = []
        for name in ("stopped", "start"):
            for later in range(autopar.load(folder / name, model, optimizer) or 1, step + 2):
                take_step(model, optimizer, later)
            ends.append(weights(model))
        assert torch.equal(*ends), f"trial {trial}, stopped at step {step}"
        stops.append(step)
    return stops


CASES = [{"strategy": "zero3"}, {"batch": "local"}, {"strategy": "1d"}, {"batch": "local", "strategy": "zero3"}]


@pytest.mark.parametrize(("options", "trials"), [(CASES[0], 6), (CASES[1], 3), *(slow(x, 50) for x in CASES)], ids=str)
def test_a_signal_at_any_moment_gives_an_exact_resume(options, trials, tmp_path):
    first, second = on_ranks(2, interrupt_and_resume, options, trials, tmp_path, timeout=400)
    assert first == second and len(first) == trials


@pytest.mark.parametrize("others_go_on", [False, True])
@pytest.mark.gloo_path
def test_a_signal_is_handled_when_no_step_follows(others_go_on, tmp_path):
    def on_sigterm(number, frame):
        autopar.save(tmp_path, model, optimizer)
        raise Stopped

    def check():
        global model, optimizer
        signals._LEAST_PATIENCE = signals.SIGNALS._patience = 0.2
        model, optimizer = small(strategy="zero3")
        signal.signal(signal.SIGTERM, on_sigterm)
        for step in range(40):
            take_step(model, optimizer, step)
        with pytest.raises(Stopped):
            if others_go_on and dist.get_rank():
                take_step(model, optimizer, 0)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        autopar.load(tmp_path, model, optimizer)

    on_ranks(2, check)


def test_a_second_signal_is_handled_at_once(tmp_path):
    def check():
        def hang(grad):
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(1.1)

        model, optimizer = small(strategy="dp")
        signal.signal(signal.SIGTERM, lambda *_: autopar.save(tmp_path, model, optimizer))
        model[0].weight.register_hook(hang)
        with pytest.raises(AutoparError, match="A second signal has interrupted a step"):
            take_step(model, optimizer, 0)

    on_ranks(1, check)


def test_a_background_save_beside_forked_workers_and_an_export(tmp_path):
    def check():
        model, optimizer = small(strategy="zero3")
        take_step(model, optimizer, 0)
        real, forked = autopar.state.folder.write_chunks, threading.Event()
        autopar.state.folder.write_chunks = lambda *args: (forked.wait(30) and time.sleep(0.2)) or real(*args)
        autopar.save(tmp_path, model, optimizer, wait=False)
        time.sleep(0.2)
        if not (worker := os.fork()):
            time.sleep(100)
            os._exit(0)
        try:
            forked.set()
            autopar.save(tmp_path, model, optimizer, wait=False)
            take_step(model, optimizer, 1)
            expected = weights(model)
            autopar.export(tmp_path, model)
            take_step(model, optimizer, 2)
            autopar.load(tmp_path, model)
            assert torch.equal(weights(model), expected)
        finally:
            os.kill(worker, signal.SIGKILL)

    on_ranks(2, check, timeout=60)


SCRIPT = """
import sys, time, torch, torch.distributed as dist, autopar, autopar.state.folder as folder
torch.manual_seed(0)
model = autopar.autoparallelize(torch.nn.Linear(4, 6), strategy="zero3")
write = folder.write_chunks
folder.write_chunks = lambda *args: time.sleep(1) or write(*args)
autopar.save(sys.argv[1], model, extra="last", wait=False)
dist.destroy_process_group()
"""


def test_a_background_save_survives_the_end_of_the_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, tmp_path / "train.py", tmp_path / "saved"], check=True, timeout=120)
    torch.manual_seed(0)
    expected, model = nn.Linear(4, 6), nn.Linear(4, 6)
    assert autopar.load(tmp_path / "saved", model) == "last" and torch.equal(model.weight, expected.weight)
