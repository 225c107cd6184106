"""batch="local" has DDP's meaning, whatever each rank does and however the weights are stored."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import (
    Memory,
    Meter,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    needs_torchscript,
    on_ranks,
    pair,
    slow,
)
from models import Lambda, chat, gpt2, llama, text
from own_batches import Mixed, assert_sharded, beside_ddp, own_path, own_text, train_beside_ddp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from twins import Tagger, tokens

import autopar
from autopar import AutoparError
from autopar.runtime.comm.world import World

STRATEGIES = ["dp", "zero3"]


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        slow((2,), {"strategy": "dp"}),
        ((2,), {"strategy": "zero3", "recompute": True, "offload": True}),
        slow((2,), {"strategy": "zero3"}),
        slow((2, 2), {"strategy": "zero3"}),
        slow((2,), {"strategy": "zero1"}),
        slow((3,), {"strategy": "zero2"}),
        slow((2, 2), {"strategy": ("dp", "zero3")}),
        slow((2,), {"strategy": "zero3", "compile": True}),
    ],
    ids=str,
)
def test_ranks_with_their_own_lengths_get_ddps_numbers(mesh, options):
    def check():
        for build in (lambda: gpt2(dropout=0.0 if "compile" in options else 0.1), llama):
            model, ddp = beside_ddp(build, mesh, **options)
            train_beside_ddp(model, ddp, own_text)
            assert_same_state(model, ddp.module)
            assert_sharded(model, options["strategy"])
            assert not autopar.get_plan(model).breaks
            with Meter() as meter:
                own_text(model, 0).backward()
            assert meter.sent == pytest.approx(autopar.get_plan(model).wire_bytes, rel=0.35)

    on_ranks(torch.Size(mesh).numel(), check, timeout=400)


@pytest.mark.parametrize("strategy", [*STRATEGIES, slow("zero1")])
def test_ranks_may_use_different_parameters(strategy):
    def check():
        for reentrant in (None, False, True):
            model, ddp = beside_ddp(Mixed, strategy=strategy)

            def loss_of(each, step, model=model, reentrant=reentrant):
                return own_path(each, step, reentrant if each is model else None)

            train_beside_ddp(model, ddp, loss_of, steps=4)
            assert model.unused.weight.grad is None
            assert_sharded(model, strategy)
            with torch.no_grad():
                assert_close(*(own_path(each.eval(), 0) for each in (model, ddp)))
            assert_same_state(model, ddp.module)

    on_ranks(2, check)


def with_tied_blocks():
    blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    blocks[1].weight, blocks[1].bias = blocks[0].weight, blocks[0].bias
    return blocks


def with_a_scripted_block():
    return nn.Sequential(nn.Linear(4, 6), torch.jit.script(nn.Sequential(nn.Linear(6, 4), nn.Tanh())))


@pytest.mark.parametrize("strategy", [*STRATEGIES, slow("1d")])
@pytest.mark.parametrize("build", [with_tied_blocks, pytest.param(with_a_scripted_block, marks=needs_torchscript)])
def test_a_block_may_have_no_parameters_of_its_own_to_gather(strategy, build):
    def check():
        x = torch.full((3 + dist.get_rank(), 4), 1.0 + dist.get_rank())
        torch.manual_seed(0)
        model = autopar.autoparallelize(build(), batch="local", strategy=strategy)
        torch.manual_seed(0)
        train_beside_ddp(model, DistributedDataParallel(build()), lambda each, _: each(x).square().mean())

    on_ranks(2, check)


def test_a_ddp_script_needs_no_other_change(tmp_path):
    def check():
        model, ddp = beside_ddp(gpt2)
        for each in (model, ddp):
            for microbatch in range(3):
                each.require_backward_grad_sync = microbatch == 2
                with Meter() as meter:
                    each(**text(microbatch + 5 * dist.get_rank())).loss.backward()
                assert each is ddp or bool(meter.sent) == (microbatch == 2)
        assert_same_gradients(model, ddp.module)
        assert not hasattr(model.module, "module") and isinstance(model.module, type(ddp.module))
        if dist.get_rank() == 0:
            with torch.no_grad():
                assert_close(*(each.module.eval()(**text(0)).logits for each in (model, ddp)))
            assert not model.training and "zero3" not in repr(autopar.get_plan(model))
            torch.save(model.module.state_dict(), tmp_path / "weights.pt")
            torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), ddp.module.state_dict())
            model.save_pretrained(tmp_path / "pretrained")
            assert_same_state(type(ddp.module).from_pretrained(tmp_path / "pretrained"), ddp.module)
        dist.barrier()
        twin = copy.deepcopy(model)
        assert twin.module.lm_head is twin.lm_head is not model.lm_head
        assert_close(autopar.train_step(twin.train(), **text(3)), ddp.module.train()(**text(3)).loss)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "zero3"])
def test_hooks_second_derivatives_generation_and_errors(strategy):
    def penalized(model, step):
        x = torch.ones(2, 8, requires_grad=True) * (1 + dist.get_rank())
        (slope,) = torch.autograd.grad(model(x, [0, 1])["loss"], x, create_graph=True)
        return slope.square().sum()

    def check():
        rank = dist.get_rank()
        model, reference = pair(Mixed, batch="local", strategy=strategy)
        seen = []
        model.layers[1][0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.norm().item()))
        for each in (model, reference):
            penalized(each, 0).backward()
        for p in reference.parameters():
            if p.grad is not None:
                dist.all_reduce(p.grad.div_(2))
        assert_same_gradients(model, reference)
        assert seen == [pytest.approx(reference.layers[1][0].weight.grad.norm().item(), rel=1e-4)]

        model, ddp = beside_ddp(llama, strategy=strategy)
        prompt = {"input_ids": text(rank, rows=1 + rank)["input_ids"], "max_new_tokens": 2 + 3 * rank}
        assert torch.equal(model.generate(**prompt), ddp.module.generate(**prompt))
        with pytest.raises(IndexError):
            model(torch.tensor([[1, 101 * rank]]), labels=torch.tensor([[1, 101]]))  # each fails at another place
        train_beside_ddp(model, ddp, own_text, steps=1)

    on_ranks(2, check)


def test_auto_shards_only_to_fit_and_zero3_holds_few_whole_weights(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))

    def check():
        whole, x = 16 * 257 * 256 * 4, torch.ones(4 + dist.get_rank(), 256)
        for limit, share in ((6 * whole, 1), (int(2.6 * whole), 0.5)):
            model, ddp = beside_ddp(build, memory_limit=limit)
            train_beside_ddp(model, ddp, lambda each, step: each(x).square().mean(), steps=1, microbatches=1)
            plan = autopar.get_plan(model)
            assert model[0].weight.to_local().numel() == share * 256 * 256 and plan.peak_bytes <= limit
        assert plan.regathered and "planned for that rank alone" in str(plan)
        model.zero_grad()
        with Memory() as memory:
            model(x).sum().backward()
        assert memory.peak < (0.5 + 0.4) * whole
        plan.save(tmp_path / f"{dist.get_rank()}.json")
        again = autopar.autoparallelize(build(), None, (x,), batch="local", plan=tmp_path / f"{dist.get_rank()}.json")
        assert autopar.get_plan(again).stored == plan.stored
        with pytest.raises(AutoparError, match="No plan fits"):
            autopar.autoparallelize(build(), batch="local", memory_limit=whole)
        with pytest.raises(AutoparError, match="different calls"), torch.set_grad_enabled(bool(dist.get_rank())):
            model(x)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", slow("zero3")])
def test_a_rank_computes_only_its_live_tokens(strategy):
    def check():
        model, reference = pair(lambda: llama(hidden_size=64, intermediate_size=192), batch="local", strategy=strategy)
        for step in range(2):
            batch = chat(10 * step + dist.get_rank(), rows=6, length=48)
            with Meter() as ours:
                autopar.train_step(model, **batch)
        with Meter() as needed:
            for ids, mask, labels in zip(*batch.values(), strict=True):
                reference(input_ids=ids[None, mask > 0], labels=labels[None, mask > 0]).loss.backward()
        return ours.flops / needed.flops

    assert max(on_ranks(2, check)) < 1.2


@pytest.mark.parametrize("batch", ["local", "global"])
def test_one_rank_works_on_sharded_weights_inside_unsharded_and_is_told_so_outside(batch, tmp_path):
    def check():
        is_first = dist.get_rank() == 0
        model, reference = pair(llama, batch=batch, strategy="zero3")
        model(**text(0)).loss.backward()
        halves = [p.detach() / 2 for p in model.parameters()]
        with autopar.unsharded(model), torch.no_grad():
            if is_first:
                assert_close(model(**text(1)).logits, reference(**text(1)).logits)
                torch.save(model, tmp_path / "model.pt")
                for p, half in zip(model.parameters(), halves, strict=True):
                    p.copy_(half)
        assert b"autopar" not in (tmp_path / "model.pt").read_bytes()
        assert_same_state(torch.load(tmp_path / "model.pt", weights_only=False), reference)
        for p in reference.parameters():
            p.data /= 2
        assert_sharded(model, "zero3")
        assert_close(model(**text(2)).loss, reference(**text(2)).loss)
        with pytest.raises(AutoparError, match=r"autopar\.unsharded"):
            torch.save(model, io.BytesIO())
        if is_first:
            torch.save(model.state_dict(), io.BytesIO())
        with pytest.raises(AutoparError, match=r"Rank 0 has pickled its own shards.*autopar\.unsharded"):
            model(**text(3))
        with pytest.raises(AutoparError, match=r"autopar\.unsharded"), torch.no_grad():
            model(**text(3)) if is_first else model.eval()(**text(3))
        if is_first:
            torch.save(model.state_dict(), io.BytesIO())

    with pytest.raises(AutoparError, match=r"(?s)require_all_shards_saved.*Rank 0 has pickled its own shards"):
        on_ranks(2, check)


def test_the_first_rank_says_once_that_a_model_runs_in_python_or_is_not_split():
    def said(model, *args):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            for _ in range(3):
                model(*args).sum().backward()
        return [str(each.message) for each in found if "autopar" in str(each.message)]

    def check():
        peeking = Lambda(lambda self, x: self.layer(x) * self.layer(x).sum().item(), layer=nn.Linear(4, 4))
        small = autopar.autoparallelize(nn.Linear(1, 1), strategy="auto")
        return said(autopar.autoparallelize(peeking, batch="local"), torch.ones(2, 4)) + said(small, torch.ones(1, 1))

    (in_python, unsplit), on_second = on_ranks(2, check)
    assert "runs the model in Python" in in_python and "100% of the arithmetic unsplit" in unsplit and not on_second


def test_graphs_of_different_sizes_under_per_rank_are_pointed_to_local():
    def check():
        net = Lambda(lambda self, nodes, edges: self.layer(nodes)[edges].sum(), layer=nn.Linear(4, 4))
        model, rank = autopar.autoparallelize(net, batch="per_rank"), dist.get_rank()
        with pytest.raises(AutoparError, match=r'pass batch="local"\.$'):
            model(torch.ones(3 + rank, 4), torch.zeros(5 + 2 * rank, dtype=torch.int64))

    on_ranks(2, check)


def test_a_loop_that_never_seeds_draws_one_batch_for_all_ranks():
    def check():
        torch.seed()
        model = autopar.autoparallelize(nn.Linear(4, 4), strategy="dp")
        return model(torch.randn(2, 4)).sum().item()

    assert len(set(on_ranks(2, check))) == 1


def test_a_penalty_joins_held_gradients_whenever_a_rank_starts_its_reductions():
    """One rank has the other's status from the start of its backward pass, and the other only at its end."""

    def check():
        model, reference = pair(Tagger, (2,), strategy="dp", batch="local")
        World.has_answers = lambda world: not dist.get_rank() and (world.confirm_statuses() or True)
        for holds in (True, False, False):
            for each in (model, reference):
                with autopar.no_sync(model) if holds else contextlib.nullcontext():
                    penalty = 0 if holds else sum(p.square().sum() for p in each.parameters())
                    (each(*tokens()) + penalty).backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check, timeout=60)


def test_a_block_that_is_recomputed_in_python_changes_its_attributes_once():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.calls, self.total = 0, torch.zeros(4)

        def forward(self, x):
            self.calls += 1
            self.total += x.detach().sum(0)
            return (super().forward(x) * self.calls * (1 if x.sum().item() else 2)).tanh()

    def check():
        model, ddp = beside_ddp(lambda: nn.Sequential(Counting(), Counting()), strategy="zero3", recompute=True)
        x = torch.ones(2, 4) + dist.get_rank()
        train_beside_ddp(model, ddp, lambda each, step: each(x).square().mean(), steps=2, microbatches=1)
        assert autopar.get_plan(model).breaks and model[1].calls == ddp.module[1].calls == 2
        torch.testing.assert_close(model[1].total, ddp.module[1].total)

    on_ranks(2, check)
