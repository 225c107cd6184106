"""batch="local" has DDP's meaning, whatever each rank does and however the weights are stored."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import Memory, Meter, adamw, assert_close, assert_same_gradients, assert_same_state, on_ranks, pair, slow
from mixtures import olmoe
from models import Lambda, chat, gpt2, llama, text
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import autopar
from autopar import AutoparError

STRATEGIES = ["dp", "zero3"]


def beside_ddp(build, mesh=None, **options):
    model, reference = pair(build, mesh, batch="local", **options)
    return model, DistributedDataParallel(reference, find_unused_parameters=True)


def assert_sharded(model, strategy):
    share = sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())
    assert share == 1 if strategy == "dp" else share < 0.6


def train_beside_ddp(model, ddp, loss_of, steps=3, microbatches=2):
    """Each step accumulates `microbatches` batches."""
    optimizers = adamw(model), adamw(ddp)
    for step in range(steps):
        losses = [], []
        for each, optimizer, found in zip((model, ddp), optimizers, losses, strict=True):
            optimizer.zero_grad(set_to_none=step != 1)
            for microbatch in range(microbatches):
                with each.no_sync() if microbatch < microbatches - 1 else contextlib.nullcontext():
                    torch.manual_seed(step)
                    found.append(loss_of(each, microbatches * step + microbatch))
                    found[-1].backward()
        assert_close(*map(torch.stack, losses), f"the losses of step {step}")
        assert_same_gradients(model, ddp.module)
        for optimizer in optimizers:
            optimizer.step()


def own_text(model, step):
    """With DDP's recipe for a mean over the tokens of all ranks."""
    rank = dist.get_rank()
    batch = text(10 * step + rank, rows=1 + (step + rank) % 3, length=5 + 3 * rank + step)
    dist.all_reduce(count := (batch["labels"][:, 1:] != -100).sum())
    return model(**batch, num_items_in_batch=count).loss * dist.get_world_size()


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        *(((2,), {"strategy": name}) for name in STRATEGIES),
        ((2,), {"strategy": "zero3", "recompute": True, "offload": True}),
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


class Mixed(nn.Module):
    """Runs its layers in an order that the call gives, and its image tower only if there are images."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 8))
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.layers[2][0].weight = self.layers[0][0].weight
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Linear(8, 8)

    def forward(self, x, order, images=None, reentrant=None):
        self.scale.data.clamp_(max=1.5)
        if images is not None:
            x = x + self.tower(images).mean(0)
        for at in order:
            x = self.layers[at](x) if reentrant is None else checkpoint(self.layers[at], x, use_reentrant=reentrant)
        return {"loss": (self.scale * x).square().mean()}


def own_path(model, step, reentrant=None):
    rank = dist.get_rank()
    generator = torch.Generator().manual_seed(10 * step + rank)
    images = torch.randn(3, 1, 4, 4, generator=generator) if (step // 3 + rank) % 2 == 0 else None
    order = torch.randint(4, ((step + 2 * rank) % 5,), generator=generator).tolist()
    return model(torch.randn(2 + rank, 8, generator=generator).requires_grad_(), order, images, reentrant)["loss"]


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
def test_a_block_may_have_no_parameters_of_its_own_to_gather(strategy):
    def check():
        x = torch.full((3 + dist.get_rank(), 4), 1.0 + dist.get_rank())
        for build in (with_tied_blocks, with_a_scripted_block):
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
        small = autopar.autoparallelize(nn.Linear(4, 4), strategy="auto")
        return said(autopar.autoparallelize(peeking, batch="local"), torch.ones(2, 4)) + said(small, torch.ones(2, 4))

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
