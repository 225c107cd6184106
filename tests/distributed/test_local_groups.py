"""Under batch="local", ranks that split a model run one another's calls."""

import pytest
import torch
import torch.distributed as dist
from harness import Memory, Meter, assert_close, assert_same_gradients, on_ranks, pair, slow
from mixtures import olmoe
from models import Lambda, gpt2, llama, text
from own_batches import Mixed, beside_ddp, train_beside_ddp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import autopar
from autopar import AutoparError


@pytest.mark.parametrize(
    ("mesh", "strategy", "build"),
    [
        ((2,), "1d", llama),
        ((2,), "pipeline", gpt2),
        *(slow((2,), name, llama) for name in ("sp", "cp")),
        slow((2,), "ep", olmoe),
        slow((2, 2), "2d", gpt2),
        slow((2, 2), ("zero3", "1d"), llama),
        slow((2, 2), ("pipeline", "zero2"), llama),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_group_shares_the_work_of_its_busiest_rank(mesh, strategy, build):
    def lopsided(model, step):
        batch = text(10 * step + dist.get_rank(), *((1, 4) if dist.get_rank() else (8, 16)))
        return model(**batch).loss

    def check():
        model, ddp = beside_ddp(lambda: build(use_cache=False), mesh, strategy=strategy)
        train_beside_ddp(model, ddp, lopsided, steps=2, microbatches=1)
        meters = Meter(), Meter()
        for each, meter in zip((model, ddp), meters, strict=True):
            with meter:
                lopsided(each, 0).backward()
        assert not autopar.get_plan(model).breaks and "in turn" in str(autopar.get_plan(model))
        return [meter.flops for meter in meters]

    ours, stock = zip(*on_ranks(torch.Size(mesh).numel(), check, timeout=300), strict=True)
    assert max(ours) < 0.7 * max(stock)


def test_the_first_train_step_may_find_that_its_activations_need_a_group():
    def build():
        net = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
        return Lambda(lambda self, x: self.net(x).square().mean(), net=net)

    def check():
        whole, x = 16 * 257 * 256 * 4, torch.ones(900 + dist.get_rank(), 256)
        model, ddp = beside_ddp(build, memory_limit=6 * whole, recompute=False, accumulation=1)
        assert_close(autopar.train_step(model, x), loss := ddp(x))
        loss.backward()
        assert_same_gradients(model, ddp.module)
        plan = autopar.get_plan(model)
        assert "in turn" in str(plan) and not plan.breaks and plan.peak_bytes <= 6 * whole

    on_ranks(2, check)


def test_auto_splits_a_model_that_data_parallelism_cannot_fit(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 512))

    def check():
        options = {"batch": "local", "memory_limit": 3 * 4 * 2**20, "optimizer": "fused-adamw"}
        with pytest.raises(AutoparError, match="No plan fits"):
            autopar.autoparallelize(build(), strategy="zero3", **options)
        model, reference = pair(build, **options)
        x = torch.ones(3 + dist.get_rank(), 512)
        train_beside_ddp(model, DistributedDataParallel(reference), lambda each, _: each(x).square().mean(), 2, 1)
        model.zero_grad()
        with Memory() as memory:
            model(x).sum().backward()
        plan = autopar.get_plan(model)
        assert "in turn" in str(plan) and plan.peak_bytes <= options["memory_limit"]
        assert not {(1024, 512), (512, 1024)} & memory.shapes  # no weight is ever whole
        plan.save(path := tmp_path / f"{dist.get_rank()}.json")
        again = autopar.autoparallelize(build(), None, (x,), batch="local", plan=path)
        assert autopar.get_plan(again).stored == plan.stored and "in turn" in str(autopar.get_plan(again))

    on_ranks(2, check)


def test_a_group_serves_gradients_of_inputs_and_calls_that_only_some_ranks_use():
    def check():
        rank = dist.get_rank()
        model, reference = pair(Mixed, batch="local", strategy="1d")
        xs = [torch.full((2 + rank, 8), rank + at / 2, requires_grad=True) for at in (1, 2)]
        slopes = [torch.autograd.grad(each.layers[1](xs[0]).sum(), xs[0])[0] for each in (model, reference)]
        assert_close(*slopes)
        with pytest.raises(AutoparError, match="only first derivatives"):
            torch.autograd.grad(model.layers[1](xs[0]).sum(), xs[0], create_graph=True)
        for each in (model, reference):
            outputs = [each.layers[at](x) for at, x in zip((1, 3), xs, strict=True)]
            outputs[rank].square().sum().backward()
        for p in (*reference.layers[1].parameters(), *reference.layers[3].parameters()):
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad / 2
            dist.all_reduce(p.grad)
        assert_same_gradients(model, reference)

    on_ranks(2, check)
