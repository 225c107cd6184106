"""What differs on a cluster: the script's own groups, late ranks, full GPUs, offload, and unshared folders."""

import dataclasses
import datetime
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from common import rows, small
from harness import adamw, assert_close, assert_same_state, on_ranks, pair, slow, train_both
from models import llama, text
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar import AutoparError
from autopar.cost.presets import PRESETS
from autopar.engine.engine import engine_of


def test_timeout_works_beside_a_group_that_only_some_ranks_are_in():
    def check():
        dist.new_group([0, 1])
        assert train_both(*pair(small, strategy="zero3", timeout=20), rows)[0] < 0.4

    on_ranks(3, check, timeout=60)


@pytest.mark.parametrize(
    ("names", "per_host", "mesh"), [("aabb", 2, (2, 2)), slow("abab", 1, (4,)), slow("aaaa", 4, (4,))]
)
def test_the_hosts_of_a_mesh_are_found_from_their_names(names, per_host, mesh):
    """Lightning and srun do not set LOCAL_WORLD_SIZE."""

    def check():
        del os.environ["LOCAL_WORLD_SIZE"], os.environ["AUTOPAR_HARDWARE"]
        with (
            mock.patch("socket.gethostname", lambda: names[dist.get_rank()]),
            mock.patch("autopar.api.detect", lambda world: PRESETS["cpu"]),
        ):
            world = engine_of(autopar.autoparallelize(small())).world
        return world.ranks_per_host, world.mesh

    assert on_ranks(4, check) == [(per_host, mesh)] * 4


def test_an_axis_takes_the_timeout_of_the_process_group():
    def check():
        rank, store = dist.get_rank(), dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=datetime.timedelta(seconds=77))
        world = engine_of(autopar.autoparallelize(small(), (2, 2), strategy=("dp", "1d"))).world
        groups = [*world.device_mesh.get_all_groups(), world.process_group_of((0,)), world.process_group_of((1,))]
        return {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}

    assert on_ranks(4, check) == [{77}] * 4


@pytest.mark.parametrize("seconds", [3, slow(21)])
def test_a_rank_may_be_late_to_read_an_output(seconds):
    def check():
        model, reference = pair(llama, strategy="1d")
        for step in range(2):
            output = model(**text(0, padded=False))
            time.sleep(seconds * dist.get_rank() * step)
            assert_close(output.logits, reference(**text(0, padded=False)).logits)

    on_ranks(2, check)


def test_a_collective_that_finds_no_memory_blames_no_other_rank():
    class FullDevice(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "c10d" and "allreduce" in op.name():
                raise dist.DistBackendError(
                    "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
                )
            return op(*args, **(kwargs or {}))

    def check():
        model = pair(small, strategy="1d")[0]
        model(*rows(0))
        with FullDevice(), pytest.raises(torch.OutOfMemoryError, match=r"its own device.*memory_limit") as caught:
            model(*rows(0))
        assert "died" not in str(caught.value)

    on_ranks(3, check)


def test_a_folder_of_each_ranks_own_is_refused_before_a_background_save_begins(tmp_path):
    def check():
        (own := tmp_path / str(dist.get_rank())).mkdir()
        os.chdir(own)
        model = pair(small, strategy="zero3")[0]
        with pytest.raises(AutoparError, match="not the same folder on every rank"):
            autopar.save("saved", model, wait=False)

    on_ranks(2, check)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_by_default_a_plan_leaves_room_on_a_gpu():
    card = dataclasses.replace(PRESETS["h100"], memory=85 * 10**9)
    assert 70e9 < autopar.make_plan(small(), 2, rows(0), hardware=card).memory_limit < 78e9
    assert autopar.make_plan(small(), 2, rows(0), hardware=card, memory_limit="84GB").memory_limit == 84e9


def test_a_script_that_starts_the_group_itself_gets_a_gpu_for_each_rank():
    from autopar.runtime.comm.startup import start_process_group

    def check():
        with mock.patch.multiple(torch.cuda, set_device=mock.DEFAULT, device_count=lambda: 8) as patched:
            start_process_group("cuda")
        return patched["set_device"].call_args.args, os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"]

    assert on_ranks(2, check) == [((0,), "1"), ((1,), "1")]


def test_an_unknown_code_path_is_refused():
    def check():
        with mock.patch.dict(os.environ, AUTOPAR_COLLECTIVES="nccl"), pytest.raises(AutoparError, match='"native"'):
            autopar.autoparallelize(small())

    on_ranks(2, check)


def test_offload_steps_adam_fused_and_leaves_its_settings():
    class Kernels(TorchDispatchMode):
        names = frozenset()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.names |= {op.overloadpacket.__name__}
            return op(*args, **(kwargs or {}))

    def check():
        model, reference = pair(small, strategy="zero3", offload=True)
        optimizers = {each: adamw(each) for each in (model, reference)}
        train_both(model, reference, rows, optimizer=optimizers.get)
        with Kernels() as kernels:
            optimizers[model].step()
        optimizers[reference].step()
        assert "_fused_adamw_" in kernels.names
        assert optimizers[model].state_dict()["param_groups"] == optimizers[reference].state_dict()["param_groups"]
        assert_same_state(model, reference)

    on_ranks(2, check)


def test_an_offloaded_gradient_is_read_only_once_its_copy_has_ended():
    """The copies are put off until somebody waits for an event behind them, as a slow stream would."""
    from autopar.runtime.comm import copies

    def check():
        waiting = []

        def start_download(x):
            waiting.append((copy := torch.full_like(x, torch.nan), x))
            return copy

        class Event(torch.cpu.Event):
            def synchronize(self):
                while waiting:
                    torch.Tensor.copy_(*waiting.pop())

        model, reference = pair(small, strategy="zero3", offload=True)
        seen = []
        model[2].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.to_local().clone()))
        with mock.patch.object(copies, "start_download", start_download), mock.patch.object(torch.cpu, "Event", Event):
            for each in (model, reference, model, reference):  # the second pass adds to the first
                each(*rows(0)).square().mean().backward()
        assert not waiting and all(x.isfinite().all() for x in seen)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad)

    on_ranks(2, check)


def test_the_plan_prices_offload():
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)))
        few, many = (torch.empty(count, 4096) for count in (8, 1 << 17))

    def added(x):
        plans = [autopar.make_plan(model, 1, (x,), hardware="h100", offload=each) for each in (True, False)]
        assert any(
            each.name == "offload to the host" and "copies take" in each.detail for each in plans[0].optimizations
        )
        return plans[0].step_seconds - plans[1].step_seconds

    assert added(few) > 1.2 * added(many) > 0  # products hide the copies, and nothing hides the update
