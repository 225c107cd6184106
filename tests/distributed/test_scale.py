"""What a rank uploads, builds and waits for does not grow with the cluster."""

import dataclasses
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from harness import Meter, assert_close, assert_same_gradients, on_cuda, on_ranks, pair, slow, train_both
from models import images, llama, text, vit
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.cost import time as time_model
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS
from autopar.engine.engine import engine_of
from autopar.planner import graphs
from autopar.runtime.packing import survey


def test_the_planned_peak_stays_with_the_same_rows_on_each_gpu():
    def peak(ranks):
        with torch.device("meta"):
            model, pixels = vit(image_size=224, patch_size=32), torch.empty(32 * ranks, 3, 224, 224)
            batch = {"pixel_values": pixels, "labels": torch.zeros(32 * ranks, dtype=torch.long)}
        return autopar.make_plan(model, ranks, batch, strategy="dp", hardware="h100").peak_bytes

    assert peak(512) < 1.05 * peak(8)


class Uploads(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_cuda and result.ndim == 4:
            self.entries += result.numel()
        return result


@pytest.mark.parametrize("options", [on_cuda({}), on_cuda({"accumulation": 2}, is_slow=True)], ids=str)
def test_a_rank_uploads_only_its_own_images(options):
    def check():
        model, reference = pair(lambda: vit().cuda(), strategy="dp", **options)
        for step in range(2):
            batch = images(step)
            with Uploads() as uploads:
                loss = autopar.train_step(model, **batch)
            (expected := reference(**{name: x.cuda() for name, x in batch.items()}).loss).backward()
            assert_close(loss, expected)
        assert_same_gradients(model, reference)
        assert uploads.entries == batch["pixel_values"].numel() // 2

    on_ranks(2, check)


@pytest.mark.parametrize(("ranks", "rows"), [(2, 4), slow(3, 2)])
def test_a_rank_builds_only_its_rows_of_a_large_mask(ranks, rows):
    def check():
        model, reference = pair(llama, strategy="dp")
        with mock.patch.dict(survey._LEAST_SHARED_ENTRIES, cpu=0):
            train_both(model, reference, partial(text, rows=rows), steps=2)
            with mock.patch.object(survey, "_reach", wraps=survey._reach) as reach, Meter() as meter:
                autopar.train_step(model, **text(5, rows=rows))
        return [*reach.call_args.args[-1]], meter.flops

    built, flops = zip(*on_ranks(ranks, check), strict=True)
    assert [row for own in built for row in own] == [*range(rows)] and max(flops) < 0.8 * sum(flops)


def test_a_plan_with_many_blocking_collectives_has_to_win_clearly():
    hardware = dataclasses.replace(PRESETS["cpu"], flops=1e8, inside=Link(1e-6, 3e7))

    def num_collectives():
        model = llama(num_hidden_layers=4, use_cache=False)
        return len(autopar.make_plan(model, 2, text(0, padded=False), hardware=hardware).collectives)

    with mock.patch.dict(time_model._WAIT_FOR_SLOWEST, cpu=0):
        if_ranks_never_waited = num_collectives()
    assert num_collectives() < if_ranks_never_waited / 2


# The second host is a network namespace within the first one's, with a name of its own.
TWO_HOSTS = """
set -e
unshare --net --uts sh -c 'touch there; until ip link show far; do sleep 0.1; done; hostname far
    ip link set lo up; ip address add 10.0.0.2/24 dev far; ip link set far up; RANK=1 exec "$PYTHON" train.py' &
until [ -e there ]; do sleep 0.1; done
ip link add near type veth peer name far netns $!
ip link set lo up; ip address add 10.0.0.1/24 dev near; ip link set near up
RANK=0 "$PYTHON" train.py
wait $!
"""
TRAIN = """
import psutil, pytest, torch
import autopar

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))

model, reference = autopar.autoparallelize(build(), strategy="zero3", timeout=60), build()
x = torch.arange(48.0).view(6, 8).sin()
for each in model, reference:
    each(x).square().mean().backward()
torch.testing.assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad)
assert len(model[0].weight.to_local()) == 8 and autopar.get_plan(model).hardware.devices_per_host == 1
with pytest.raises(autopar.AutoparError, match="other values"):
    model(x + torch.distributed.get_rank())
print("talked to", *sorted({each.raddr.ip for each in psutil.Process().net_connections() if each.raddr}), flush=True)
torch.distributed.barrier()
"""


@pytest.mark.sweep
def test_ranks_on_two_hosts_train_and_share_an_error(tmp_path):
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this user may not make network namespaces")
    (tmp_path / "train.py").write_text(TRAIN)
    settings = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "PYTHON": sys.executable}
    settings |= {"AUTOPAR_HARDWARE": "", "XDG_CACHE_HOME": str(tmp_path)}
    environment = {name: x for name, x in os.environ.items() if name != "GLOO_SOCKET_IFNAME"} | settings
    run = subprocess.run(
        [*unshare, "sh", "-c", TWO_HOSTS], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    assert "10.0.0.2" in run.stdout and run.stdout.count("talked to") == 2 and "127.0.0.1" not in run.stdout


def test_one_ranks_packed_graph_serves_much_longer_rows():
    def check():
        model, reference = pair(llama, batch="local")
        with mock.patch.object(graphs, "_OUTGROWN_BYTES", 0):
            for step, length in enumerate((8, 9, 60)):
                captures = engine_of(model).num_captures
                autopar.train_step(model, **text(step, length=length))
                reference(**text(step, length=length)).loss.backward()
        assert_same_gradients(model, reference)
        assert engine_of(model).num_captures == captures > 0

    on_ranks(1, check)
