"""Under batch="local", the model and the script may run collectives of their own."""

import pytest
import torch
import torch.distributed as dist
from harness import assert_close, assert_same_state, on_ranks, slow
from models import Lambda
from own_batches import beside_ddp, train_beside_ddp
from torch import nn

import autopar


@pytest.mark.parametrize("strategy", ["zero3", slow("1d")])
def test_a_collective_may_follow_a_part_that_only_one_rank_runs_in_python(strategy):
    def tower(self, x):
        y = self.layers(x)
        return y * y.sum().item() if len(x) == 3 else y

    def build():
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        return Lambda(lambda self, x: scaled_by_the_total(self.tower(x)).mean(), tower=Lambda(tower, layers=layers))

    def check():
        model, ddp = beside_ddp(build, strategy=strategy)
        train_beside_ddp(model, ddp, lambda each, step: each(torch.ones(2 + dist.get_rank(), 4)), 2, 1)
        return [name for name, _ in autopar.get_plan(model).breaks]

    assert on_ranks(2, check) == [[""], ["", "tower"]]


def test_the_script_may_average_batch_norms_statistics_itself():
    def check():
        found = []
        for each in beside_ddp(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))):
            x = torch.arange(12.0).view(3, 4).sin() * (1 + dist.get_rank())
            for _ in range(2):
                each.train()(x).square().sum().backward()
                each(x + 1).square().sum().backward()
                for statistic in (each.module[1].running_mean, each.module[1].running_var):
                    dist.all_reduce(statistic.div_(2))
            with torch.no_grad():
                found.append(each.eval()(x))
        assert_close(*found)

    on_ranks(2, check)


def test_an_optimizer_may_update_each_whole_parameter_on_one_rank_and_gather_them():
    def check():
        model, ddp = beside_ddp(lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)))
        for each in (model, ddp):
            for _ in range(2):
                each(torch.ones(2, 4) + dist.get_rank()).square().sum().backward()
                with torch.no_grad():
                    own = (weights := [*each.parameters()])[dist.get_rank()]
                    own.sub_(own.grad / own.grad.norm(), alpha=0.1)
                    dist.all_gather(weights, own)
                each.zero_grad()
        assert_same_state(model, ddp.module)

    on_ranks(2, check)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad.chunk(2)[dist.get_rank()]


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


def scaled_by_the_total(y):
    dist.all_reduce(total := y.detach().sum())
    return y * total


def scaled_by_objects(y):
    dist.all_gather_object(names := [None, None], "a" * (1 + dist.get_rank()))
    return y * len("".join(names))


def after_a_barrier(y):
    dist.barrier()
    return y


def with_a_hook(y):
    y.register_hook(lambda grad: dist.all_reduce(grad := grad.clone()) or grad)
    return y


TALKERS = [Gather.apply, SumInBackward.apply, scaled_by_the_total, scaled_by_objects, after_a_barrier, with_a_hook]
TALKERS.append(lambda y: y * (1 + dist.get_rank()))


@pytest.mark.parametrize("strategy", ["dp", "1d", slow("zero3")])
def test_a_model_may_run_collectives_of_its_own(strategy):
    def check():
        for talk in TALKERS:

            def forward(self, x, talk=talk):
                return talk(self.layers(x)[:2]).square().mean()

            def build(forward=forward):
                return Lambda(forward, layers=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))

            model, ddp = beside_ddp(build, strategy=strategy)

            def loss_of(each, step):  # only the second rank captures again
                return each(torch.ones(2 + step * dist.get_rank(), 4) + dist.get_rank())

            train_beside_ddp(model, ddp, loss_of, steps=3, microbatches=1)

    on_ranks(2, check)
