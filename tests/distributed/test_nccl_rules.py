"""NCCL's code path, run on gloo under a model of NCCL. `pytest --nccl-model` holds the other tests to it too."""

import dataclasses
import functools
import math
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from common import SLOW, rows, small
from harness import adamw, assert_close, assert_same_gradients, assert_same_state, pair, slow, train_both
from mixtures import olmoe
from models import Lambda, gpt2, llama, text
from nccl_model import ALL_TO_ALL, record_on_ranks, under_nccl_model
from nccl_replay import Collective
from torch import nn

import autopar
from autopar import _torch
from autopar.cost.hardware import Link
from autopar.planner.pipelines import Pipeliner
from autopar.runtime.comm.groups import abort_together
from autopar.runtime.comm.startup import make_mesh
from autopar.runtime.comm.world import World

OVERLAPPING = dataclasses.replace(SLOW, flops=1e6, overlap=0.9, inside=Link(1e-6, 1e5))


def test_the_model_catches_a_crossed_send():
    def send_then_receive():
        peer, x = 1 - dist.get_rank(), torch.ones(2)
        for work in [dist.isend(x, peer), dist.irecv(torch.empty(2), peer)]:
            work.wait()

    def as_one_batch():
        peer = 1 - dist.get_rank()
        ops = [dist.P2POp(dist.isend, torch.ones(2), peer), dist.P2POp(dist.irecv, torch.empty(2), peer)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    with pytest.raises(AssertionError, match="NCCL would hang"):
        under_nccl_model(2, send_then_receive)
    under_nccl_model(2, as_one_batch)


def test_the_model_catches_groups_that_are_used_in_different_orders():
    def check():
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.all_reduce(torch.ones(1), group=group)
        order = groups[:: -1 if dist.get_rank() else 1]
        for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in order]:
            work.wait()

    with pytest.raises(AssertionError, match=r"would hang with lazy groups, and kernels one at a time"):
        under_nccl_model(2, check)


def test_the_model_catches_a_missing_wait():
    def check(waits_at_all):
        work = dist.all_reduce(x := torch.ones(2), async_op=True)
        early = x.clone()
        if waits_at_all:
            work.wait()
        return early, x

    (early, late), _ = under_nccl_model(2, check, True)
    assert early.isnan().all() and late.tolist() == [2, 2]
    with pytest.raises(AssertionError, match="nobody has waited for allreduce"):
        under_nccl_model(2, check, False)


def test_the_model_catches_a_reused_buffer():
    def check():
        work = dist.all_to_all_single(torch.empty(2), x := torch.ones(2), async_op=True)
        x.zero_()
        work.wait()

    with pytest.raises(AssertionError, match="has changed while it was in flight"):
        under_nccl_model(2, check)


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ((2, 2), ("zero3", "sp")),
        slow((2, 2), "2d"),
        ((2, 2), ("ep", "cp")),
        slow((2, 2), ("zero1", "sp")),
        slow((2, 2), ("zero1", "ep")),
        slow((2, 2, 2), "2.5d"),
        *(slow((3,), name) for name in ("auto", "dp", "zero2", "1d", "cp", "pipeline")),
    ],
    ids=str,
)
def test_strategies_keep_the_rules(mesh, strategy):
    def check():
        has_experts = "ep" in strategy
        build = functools.partial(olmoe, num_key_value_heads=1) if has_experts else lambda: gpt2(n_embd=24, n_head=3)
        model, reference = pair(build, mesh, strategy=strategy, hardware=OVERLAPPING if "zero1" in strategy else SLOW)
        return train_both(model, reference, lambda step: text(step, rows=3), steps=2)[0]

    assert max(under_nccl_model(math.prod(mesh), check)) < 0.8


def test_three_stages_with_tied_weights_join_their_groups_before_they_send():
    def check():
        batch, options = text(0, rows=6), {"strategy": ("pipeline", "dp"), "microbatches": 3}
        model, reference = pair(lambda: gpt2(n_layer=3), (3, 2), example_inputs=batch, **options)
        (loss := reference(**batch).loss).backward()
        assert_close(autopar.train_step(model, **batch), loss)
        assert_same_gradients(model, reference)
        assert autopar.get_plan(model).stages.count == 3

    under_nccl_model(6, check)


SCHEDULES = {
    "GPipe": 0.5,
    "1F1B": 2,
    "looped": 1.5,
    "interleaved 1F1B": 2,
    "zero bubble": 2,
    "interleaved zero bubble": 2,
}


@pytest.mark.parametrize("mesh", [(2,), slow((3, 2)), slow((3,)), slow((4,)), slow((2, 2)), slow((4, 2))], ids=str)
def test_every_schedule_keeps_the_rules(mesh):
    def build():
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2 * mesh[0])))
        return Lambda(lambda self, x: self.layers(x).square().mean(), layers=layers)

    def check():
        cut, strategy = Pipeliner._cut, ("pipeline", "1d")[: len(mesh)]
        for schedule, per_stage in SCHEDULES.items():
            count = int(per_stage * mesh[0])
            turns = [2 if "interleaved" in schedule or schedule == "looped" else 1]

            def only_this(*args, schedule=schedule, turns=turns):
                return [each for each in cut(*args[:-1], turns) if each.stages.schedule == schedule]

            with mock.patch.object(Pipeliner, "_cut", only_this):
                model, reference = pair(build, mesh, strategy=strategy, microbatches=count)
                for step in range(2):
                    x = torch.arange(16.0 * count).view(-1, 8).sin() + step
                    (loss := reference(x)).backward()
                    assert_close(autopar.train_step(model, x), loss)
            assert_same_gradients(model, reference)
            assert autopar.get_plan(model).stages.schedule == schedule

    under_nccl_model(math.prod(mesh), check)


def test_a_complex_value_crosses_between_stages():
    def spectrum(self, x):
        for layer in self.layers:
            x = layer(x).tanh() / 2
        return x.abs().mean()

    def check():
        def build():
            return Lambda(spectrum, layers=nn.ModuleList(nn.Linear(4, 4, dtype=torch.cfloat) for _ in range(4)))

        model, reference = pair(build, strategy="pipeline", microbatches=2)
        x = torch.polar(torch.ones(6, 4) / 2, torch.arange(24.0).view(6, 4))
        (loss := reference(x)).backward()
        assert_close(autopar.train_step(model, x), loss)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad)

    under_nccl_model(2, check)


def test_each_abort_may_wait_for_the_other_groups():
    """The stand-ins have nothing but `abort`, which is all that torch's two NCCL backends share."""
    all_aborting = threading.Barrier(3, timeout=20)
    groups = [mock.Mock(spec=["abort"], abort=mock.Mock(side_effect=all_aborting.wait)) for _ in range(3)]
    abort_together(groups)
    assert [group.abort.call_count for group in groups] == [1, 1, 1]


def test_an_eager_nccl_group_is_bound_to_the_gpu_that_the_script_has_chosen():
    def check():
        c10d = dist.distributed_c10d
        with (
            mock.patch.object(torch.cuda, "current_device", lambda: 3),
            mock.patch.object(c10d, "_new_process_group_helper", autospec=True, return_value=(0, None)) as make,
        ):
            _torch.named_group([0], "name", "nccl", 10)
        return make.call_args.kwargs.get("device_id"), hasattr(c10d, "_nccl2_device")

    ((device, has_eager_backend),) = autopar.launch(check, 1, timeout=60)
    assert device == (torch.device("cuda", 3) if torch.__version__ >= "2.15" else None)
    assert has_eager_backend or device is None


def test_an_odd_size_is_padded_and_connects_no_more_ranks():
    def check():
        model, reference = pair(small, 3, example_inputs=(rows(0)[0][:5],), strategy="zero3")
        assert train_both(model, reference, lambda step: (rows(step)[0][:5],), steps=1)[0] < 0.5

    log = record_on_ranks(3, check)[1][0]
    names = {call.signature[0] for call in log if isinstance(call, Collective)}
    assert any("gather" in name for name in names) and names.isdisjoint(ALL_TO_ALL)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int16, torch.uint16, torch.float8_e4m3fn], ids=str)
def test_dtypes_that_nccl_lacks_travel_as_others(dtype):
    def check():
        group, me = World(make_mesh((2,), "cpu")).everyone, dist.get_rank()
        mine, theirs = ((torch.arange(3) + rank).to(dtype) for rank in (me, 1 - me))
        total = torch.tensor([1, 3, 5]).to(dtype)
        outcomes = [
            (group.all_gather(mine[: 2 + me], [2, 3]), torch.tensor([0, 1, 1, 2, 3]).to(dtype)),
            (group.all_reduce(mine), total),
            (group.reduce_scatter(mine, [2, 1]), total.split(2)[me]),
            (group.broadcast(mine.clone(), 1), torch.tensor([1, 2, 3]).to(dtype)),
            (group.all_to_all(mine, [3 * me, 3 - 3 * me], [3 * me, 3 - 3 * me]), theirs),
        ]
        for pending, expected in outcomes:
            assert (result := pending.wait()).dtype == dtype and result.tolist() == expected.tolist()
        group.receive([mine], 0) if me else group.send([mine], 1)
        assert mine.tolist() == [0, 1, 2]

    under_nccl_model(2, check)


def test_checkpoints_and_generation_keep_the_rules(tmp_path):
    def check():
        model, reference = pair(llama, (2, 2), strategy=("zero3", "1d"))
        train_both(model, reference, text, steps=1)
        autopar.save(tmp_path, model, adamw(model), wait=False).result()
        other = autopar.autoparallelize(llama(), 4, strategy="1d")
        autopar.load(tmp_path, other)
        assert_same_state(other, reference)
        prompt, options = text(0, rows=2)["input_ids"][:, :4], {"max_new_tokens": 4, "do_sample": False}
        assert other.eval().generate(prompt, **options).equal(reference.eval().generate(prompt, **options))

    under_nccl_model(4, check)
