"""The code path that NCCL takes, run on gloo: its calls must keep NCCL's rules."""

import dataclasses
import functools
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from common import SLOW
from harness import on_ranks, pair, slow, train_both
from mixtures import olmoe
from models import gpt2, text
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.cost.hardware import Link
from autopar.engine.engine import engine_of

DTYPES = {
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.bool,
}
CALLS = ["all_reduce", "all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor"]
CALLS += ["all_to_all_single", "broadcast", "reduce"]


def use_native_collectives(model):
    world = engine_of(model).world
    world.direct = False
    world._groups.clear()


def record(strategy, mesh):
    log, unfinished = [], set()

    def watch(name, call):
        def watched(*args, group=None, async_op=False, **options):
            tensors = [x for x in args if torch.is_tensor(x)]
            assert all(x.is_contiguous() and x.dtype in DTYPES for x in tensors), name
            # gloo gets aliases, so that only our own references keep the tensors alive.
            aliases = [x.detach() if torch.is_tensor(x) else x for x in args]
            work = call(*aliases, group=group, async_op=async_op, **options)
            counts = [x for x in args if isinstance(x, list)]
            sizes = counts or [x.numel() for x in tensors]
            log.append((tuple(dist.get_process_group_ranks(group)), name, tensors[0].dtype, options, sizes))
            return Work(work, tensors) if async_op else work

        return watched

    class Work:
        def __init__(self, work, tensors):
            self.work, self.tensors = work, [*map(weakref.ref, tensors)]
            unfinished.add(self)

        def wait(self):
            unfinished.remove(self)
            assert all(ref() is not None for ref in self.tensors)
            return self.work.wait()

    build = (
        functools.partial(olmoe, num_key_value_heads=1)
        if "ep" in strategy
        else functools.partial(gpt2, n_embd=24, n_head=3)
    )
    overlapping = dataclasses.replace(SLOW, flops=1e6, overlap=0.9, inside=Link(1e-6, 1e5))
    model, reference = pair(build, mesh, strategy=strategy, hardware=overlapping if "zero1" in strategy else "cpu")
    use_native_collectives(model)
    for name in filter(vars(dist).__contains__, CALLS):
        setattr(dist, name, watch(name, getattr(dist, name)))
    train_both(model, reference, lambda step: text(step, rows=3), steps=1)
    assert not unfinished
    return log


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        ((2, 2), ("zero3", "sp")),
        ((2, 2), "2d"),
        ((2, 2), ("ep", "cp")),
        slow((2, 2), ("zero1", "sp")),
        slow((2, 2), ("zero1", "ep")),
    ],
    ids=str,
)
def test_every_member_of_a_group_makes_the_same_calls(mesh, strategy):
    logs = on_ranks(math.prod(mesh), record, strategy, mesh)
    groups = {entry[0] for log in logs for entry in log}
    assert len(groups) >= 4
    for group in groups:
        for calls in zip(*([entry for entry in logs[rank] if entry[0] == group] for rank in group), strict=True):
            assert all(call[:4] == calls[0][:4] for call in calls)
            if calls[0][1] == "all_to_all_single":
                assert [call[4][0] for call in calls] == [*map(list, zip(*(call[4][1] for call in calls), strict=True))]
            else:
                assert all(call[4] == calls[0][4] for call in calls)


class Messages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.log = {"send": [], "recv_": []}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" and op.overloadpacket.__name__ in self.log:
            (x,) = args[0]
            assert x.is_contiguous() and x.dtype in DTYPES
            self.log[op.overloadpacket.__name__].append((x.numel(), x.dtype))
        return op(*args, **(kwargs or {}))


def test_a_pipelines_sends_meet_their_receives_in_order_without_tags():
    def check():
        model = pair(gpt2, 2, strategy="pipeline", microbatches=3)[0]
        use_native_collectives(model)
        with Messages() as messages:
            autopar.train_step(model, **text(0, rows=5))
            model(**text(0)).loss.backward()
        return messages.log

    first, second = on_ranks(2, check)
    assert first["send"] == second["recv_"] and second["send"] == first["recv_"]
    assert min(map(len, first.values())) > 4
