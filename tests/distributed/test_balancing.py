"""With batch="local", ranks compute one another's sequences, and still get DDP's numbers."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, Meter, assert_close, assert_same_gradients, on_cuda, on_ranks, slow
from mixtures import olmoe
from models import answers, chat, gpt2, llama
from nccl_model import under_nccl_model
from own_batches import beside_ddp
from packing import needed_flops, outcome

import autopar
from autopar.planner.balancing import BALANCING
from autopar.runtime.kernels import packed_attention


def deep():
    return llama(num_hidden_layers=3).to(DEVICE)


def skewed(step, make=chat):
    """One rank has three times the rows of each other one."""
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = 3 if rank == (step + 1) % size else 1
    return (
        make(10 * step + rank, 3 * rows, length=24 + 3 * rank + step)
        if make is chat
        else make(step + rank, 2 * rows, 2)
    )


def step_both(model, ddp, batch, plain=False):
    """Returns this rank's FLOPs, over an even share of all ranks'."""
    model.zero_grad(), ddp.zero_grad()
    batch = {name: x.to(DEVICE) for name, x in batch.items()}
    (expected := ddp(**batch).loss).backward()
    with Meter() as meter:
        loss = model(**batch).loss if plain else autopar.train_step(model, **batch)
        if plain:
            loss.backward()
    assert_close(loss, expected, "the loss")
    assert_same_gradients(model, ddp.module)
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), meter.flops)
    return max(everyone) * len(everyone) / sum(everyone), sum(everyone)


@pytest.mark.parametrize(
    ("ranks", "build", "make", "options"),
    [
        (2, deep, chat, {"strategy": "dp"}),
        slow(2, deep, answers, {"strategy": "zero3", "recompute": True}),
        slow(2, deep, chat, {"strategy": "dp", "accumulation": 2}),
        slow(2, deep, chat, {"strategy": "dp", "compile": True}),
        slow(3, deep, answers, {"strategy": "dp", "recompute": True}),
        slow(4, deep, chat, {"strategy": "zero2"}),
        slow(2, lambda: gpt2(n_layer=3, attn_implementation="eager"), chat, {"strategy": "zero1"}),
        on_cuda(2, deep, chat, {"strategy": "dp"}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_the_busiest_rank_does_about_an_even_share(ranks, build, make, options):
    def check():
        model, ddp = beside_ddp(build, **options)
        for step in range(2):
            busiest, total = step_both(model, ddp, batch := skewed(step, make))
        assert outcome(model, BALANCING).applied
        if not (torch.cuda.is_available() or "compile" in options):
            dist.all_reduce(needed := torch.tensor(float(needed_flops(ddp.module, batch))))
            assert busiest < 1.15 and busiest * total < (1.7 if "recompute" in options else 1.3) * needed

    on_ranks(ranks, check, timeout=400)


@pytest.mark.parametrize("strategy", ["dp", slow("zero3")])
def test_ranks_that_would_compute_something_else_keep_their_tokens(strategy):
    def check():
        model, ddp = beside_ddp(deep, strategy=strategy)
        rank = dist.get_rank()
        assert step_both(model, ddp, skewed(1))[0] < 1.15
        for each in (model, ddp.module):
            each.model.layers[0].self_attn.scaling *= 1 + rank
        assert step_both(model, ddp, skewed(1))[0] > 1.2
        for each in (model, ddp.module):
            each.model.layers[0].self_attn.scaling /= 1 + rank
        assert step_both(model, ddp, skewed(1))[0] < 1.15
        if strategy == "dp":  # with whole weights, DDP lets the ranks differ in their calls and their weights too
            assert step_both(model, ddp, skewed(1), plain=rank == 1)[0] > 1.2
            with model.no_sync():
                for _ in range(rank):
                    autopar.train_step(model, **skewed(1))
            for change in (lambda w: w.copy_(w.flip(0)), lambda w: w.copy_(w.flip(0))[0, 0].add_(1)):
                with torch.no_grad():
                    for each in (model, ddp.module)[: 2 * rank]:
                        change(each.model.layers[0].mlp.up_proj.weight)
                assert step_both(model, ddp, skewed(1))[0] > 1.2

    on_ranks(2, check, timeout=300)


@pytest.mark.parametrize("strategy", ["dp", slow("zero3")])
def test_a_rank_with_no_label_takes_tokens_and_has_its_own_loss(strategy):
    def check():
        model, ddp = beside_ddp(deep, strategy=strategy)
        batch = chat(dist.get_rank(), 6) | {"num_items_in_batch": torch.tensor(20 + dist.get_rank())}
        step_both(model, ddp, batch)
        if dist.get_rank():
            batch["labels"][:] = -100
        assert step_both(model, ddp, batch)[0] < 1.2

    on_ranks(2, check, timeout=300)


@pytest.mark.parametrize("strategy", ["dp", slow("zero3")])
def test_an_error_on_a_rank_that_holds_others_tokens_reaches_them(strategy):
    def check():
        model, ddp = beside_ddp(deep, strategy=strategy)
        assert step_both(model, ddp, skewed(1))[0] < 1.15
        attend = {"side_effect": MemoryError("no room")} if dist.get_rank() else {"wraps": packed_attention._attend}
        with mock.patch.object(packed_attention, "_attend", **attend), pytest.raises(Exception, match="no room"):
            autopar.train_step(model, **skewed(1))
        assert [step_both(model, ddp, skewed(1))[0] for _ in range(2)][-1] < 1.15

    on_ranks(2, check, timeout=300)


def check_random_steps(seeds):
    """Returns the busiest rank's work in each step, over an even share."""
    found = []
    for seed in seeds:
        draw, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
        options = {"strategy": draw.choice(["dp", "zero1", "zero2", "zero3"])}
        options |= draw.choice([{}, {"recompute": True}, {"accumulation": 2}])
        build = draw.choice([llama, gpt2, lambda: olmoe(output_router_logits=True)])
        model, ddp = beside_ddp(build, **options)
        for _ in range(4):
            number, side, count = own.randrange(1000), draw.choice(["left", "right"]), own.choice([1, 1, 2, 4])
            batch = own.choice([chat(number, 2 * count, 30 + count, side=side), answers(number, count, side=side)])
            try:
                found.append(step_both(model, ddp, batch)[0])
            except Exception as error:
                raise AssertionError(f"seed {seed}: {options}") from error
    return found


@pytest.mark.parametrize(
    ("seeds", "ranks"), [(range(1), 2), slow(range(1, 13), 2), slow(range(20, 26), 3), slow(range(30, 32), 10)], ids=str
)
def test_random_batches_keep_ddps_numbers_and_nccls_rules(seeds, ranks):
    assert min(under_nccl_model(ranks, check_random_steps, seeds, timeout=580)[0]) < 1.1 + 0.02 * ranks
