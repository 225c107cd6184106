"""The contract of autoparallelize, through the public API."""

import inspect
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import (
    Meter,
    adamw,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    on_ranks,
    pair,
    slow,
    train_both,
)
from models import Lambda, gpt2, llama, text
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import autopar


def test_the_model_keeps_its_face():
    def check():
        model = gpt2()
        before = (
            type(model),
            inspect.signature(model.forward),
            list(model.state_dict()),
            dict(model.named_parameters()).keys(),
        )
        assert autopar.autoparallelize(model, 2, text(0), strategy="1d") is model
        assert before == (
            type(model),
            inspect.signature(model.forward),
            list(model.state_dict()),
            dict(model.named_parameters()).keys(),
        )
        assert model.lm_head.weight is model.transformer.wte.weight
        assert model.lm_head.weight.to_local().shape == (51 - dist.get_rank(), 32)
        assert autopar.get_plan(model).layouts["transformer.wte.weight"] == (Shard(0),)

    on_ranks(2, check)


def test_a_pinned_row_linear_adds_its_bias_once():
    def check():
        model, reference = pair(lambda: nn.Linear(4, 5), (4,), pins={"weight": [Shard(1)]})
        x = torch.arange(4.0)[None]
        share, _ = train_both(model, reference, lambda step: (x + step,))
        assert share == 0.25
        assert_close(model.weight.to_local(), reference.weight[:, dist.get_rank(), None])

    on_ranks(4, check)


def test_pins_outrank_the_search_and_the_strategy():
    def check():
        pins = {"*.up_proj.weight": [Shard(1)], "*.q_proj.weight": [Replicate()]}
        for strategy in ("auto", "dp", "1d"):
            model, reference = pair(llama, (2,), pins=pins, strategy=strategy)
            train_both(model, reference, text, steps=1)
            layer, plan = model.model.layers[1], autopar.get_plan(model)
            assert layer.mlp.up_proj.weight.placements == (Shard(1),)
            assert plan.computed["model.layers.1.mlp.up_proj.weight"][0].dim == 1
            assert layer.self_attn.q_proj.weight.placements == (Replicate(),)

    on_ranks(2, check)


@pytest.mark.gloo_path
def test_cross_entropy_on_logits_split_by_class():
    def check():
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2,))
        logits, labels, weight = torch.randn(2, 4, 8, requires_grad=True), torch.randint(8, (2, 4)), torch.rand(8) * 10
        labels[1, 2] = -100
        settings = [{}, {"weight": weight}, {"label_smoothing": 0.1}, {"weight": weight, "label_smoothing": 0.1}]
        for options in [s | {"reduction": r} for s in settings for r in ("mean", "sum", "none")] + [
            {"ignore_index": 3}
        ]:
            target = labels.abs() % 8 if "ignore_index" in options else labels

            def loss(x, y, options=options):
                return F.cross_entropy(x.view(-1, 8), y.view(-1), **options)

            split = distribute_tensor(logits.detach(), mesh, [Shard(2)]).requires_grad_()
            model = autopar.autoparallelize(Lambda(loss), mesh, strategy="1d")
            actual, expected = model(split, target), loss(logits, target)
            assert_close(actual, expected, tolerance=1e-5)
            actual.sum().backward()
            (grad,) = torch.autograd.grad(expected.sum(), logits)
            assert split.grad.placements == (Shard(2),)
            assert_close(split.grad.to_local(), grad.chunk(2, -1)[dist.get_rank()], tolerance=1e-5)
            assert autopar.get_plan(model).wire_bytes == 3 * 8 * 4

    on_ranks(2, check)


def test_a_half_precision_loss_accumulates_in_fp32():
    def check():
        mesh = init_device_mesh("cpu", (2,))
        logits = torch.zeros(2, 4096, dtype=torch.bfloat16)
        model = autopar.autoparallelize(Lambda(F.cross_entropy), mesh, strategy="1d")
        loss = model(distribute_tensor(logits, mesh, [Shard(1)]), torch.tensor([1, 4000]))
        assert loss == torch.tensor(4096.0).log().bfloat16()

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "1d"])
def test_dropout_masks_are_equal_on_replicas_and_differ_across_shards(strategy):
    class Dropped(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scale = nn.Parameter(torch.ones(128, 1)), nn.Parameter(torch.ones(1, 256))

        def forward(self, x):
            split = F.dropout(F.linear(x, self.weight), 0.5, self.training)
            return split, F.dropout(self.scale, 0.5, self.training)

    def check(seeds):
        model = autopar.autoparallelize(Dropped(), 2, strategy=strategy, outputs="sharded")
        torch.manual_seed(seeds[dist.get_rank()])
        x = torch.ones(8, 1)
        steps = [[out.to_local().detach() for out in model(x)] for _ in range(2)]
        assert all(bool((out.to_local() == 1).all()) for out in model.eval()(x))
        return steps

    runs = [on_ranks(2, check, seeds) for seeds in ((0, 0), (0, 1))]
    for first, second in runs:
        assert first[0][0].numel() == 8 * 64 and 0.8 < first[0][0].mean() < 1.2
        assert not torch.equal(first[0][0], second[0][0]) and not torch.equal(first[0][0], first[1][0])
        assert torch.equal(first[0][1], second[0][1]) and not torch.equal(first[0][1], first[1][1])
    assert torch.equal(runs[0][1][0][0], runs[1][1][0][0])


def test_replicas_stay_identical_under_dropout():
    def check():
        model, _ = pair(partial(gpt2, dropout=0.2), (2, 2), strategy=("dp", "1d"))
        optimizer = adamw(model)
        for step in range(3):
            model(**text(step)).loss.backward()
            optimizer.step()
        return model.transformer.ln_f.weight.to_local().detach()

    first, *others = on_ranks(4, check)
    assert all(torch.equal(first, other) for other in others) and not bool((first == 1).all())


@pytest.mark.parametrize(("mesh", "strategy"), [((2,), "1d"), slow((2, 2), ("dp", "1d"))], ids=str)
def test_evaluation_clipping_and_stock_optimizers(mesh, strategy):
    def check():
        makers = [
            partial(adamw, fused=True),
            partial(adamw, foreach=True),
            lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9),
        ]
        for make in makers:
            model, reference = pair(gpt2, mesh, strategy=strategy)
            optimizers = make(model), make(reference)
            with torch.no_grad():
                assert_close(model.eval()(**text(9)).logits, reference.eval()(**text(9)).logits)
            for step in range(2):
                norms = []
                for each, optimizer in zip((model, reference), optimizers, strict=True):
                    each.train().zero_grad()
                    each(**text(step)).loss.backward()
                    each(**text(step + 5)).loss.backward()
                    norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.5))
                    optimizer.step()
                if dist.get_rank() == 0:
                    assert norms[0].item() == pytest.approx(norms[1].item(), rel=1e-5) and norms[1] > 0.5
            assert_same_state(model, reference)

    on_ranks(len(mesh) * 2, check)


def test_an_optimizer_from_before_wrapping_trains():
    def check():
        torch.manual_seed(0)
        model, reference = llama(), llama()
        reference.load_state_dict(model.state_dict())
        optimizers = {each: adamw(each, fused=True) for each in (model, reference)}
        train_both(model, reference, text, steps=1, optimizer=optimizers.get)
        autopar.autoparallelize(model, 2, strategy="1d")
        train_both(model, reference, text, optimizer=optimizers.get)

    on_ranks(2, check)


def test_unused_parameters_get_no_gradient_and_twins_get_their_own():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))
            self.used, self.ignored, self.dead = nn.Linear(6, 4), nn.Linear(6, 4), nn.Linear(6, 4)

        def forward(self, x):
            x = x * (self.a + self.b)
            return {"loss": self.used(x).square().mean(), "other": self.ignored(x)}

    def check():
        x = torch.arange(24.0).view(4, 6)
        for strategy in ("dp", "1d", "auto"):
            model, reference = pair(Heads, 2, strategy=strategy)
            for each in (model, reference):
                each(x)["loss"].backward()
                nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            assert model.ignored.weight.grad is None and model.dead.weight.grad is None
            assert_same_gradients(model, reference)

    on_ranks(2, check)


def test_gradient_sums_are_bucketed_and_overlap_the_backward_pass():
    class Order(Meter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default:
                self.calls.append("mm")
            return super().__torch_dispatch__(op, types, args, kwargs)

    def check():
        model, _ = pair(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))), 2, strategy="dp")
        loss = model(torch.ones(4, 256)).sum()
        with Order() as order:
            loss.backward()
        sends = [at for at, name in enumerate(order.calls) if name in ("send", "allreduce_")]
        assert 2 <= len(sends) <= 5 and order.calls[sends[0] :].count("mm") > 16

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", [slow("dp"), "1d"])
def test_logits_are_gathered_only_if_read(strategy):
    def check():
        model, reference = pair(llama, 2, strategy=strategy)
        optimizer = adamw(model)
        actual, expected = model(**text(0)), reference(**text(0))
        assert actual.logits.shape == expected.logits.shape and actual.logits.requires_grad
        actual.loss.backward()
        optimizer.step()
        assert "gathered when read" in repr(actual.logits)
        assert_close(actual.logits, expected.logits)
        assert actual.logits.tolist() == actual.logits.detach().numpy().tolist()

        for outputs in ("auto", "full", "sharded"):
            model, reference = pair(llama, 2, strategy=strategy, outputs=outputs)
            for each in (model, reference):
                out = each(**text(0))
                loss, logits = (
                    x.full_tensor().clone() if isinstance(x, DTensor) else x for x in (out.loss, out.logits)
                )
                loss /= 2
                (loss + logits[:, 1:].square().mean()).backward()
                if each is model:
                    assert (type(out.logits) is torch.Tensor) == (outputs == "full")
                    assert isinstance(out.logits, DTensor) == (outputs == "sharded")
            assert_same_gradients(model, reference)

    on_ranks(2, check)


def test_reading_logits_on_one_rank_is_an_error_and_no_hang():
    def check():
        model, reference = pair(llama, 2, strategy="1d")
        out = model(**text(0))
        if dist.get_rank() == 0:
            start = time.monotonic()
            with pytest.raises(autopar.AutoparError, match="logits was read on only some ranks"):
                out.logits.argmax()
            assert time.monotonic() - start < 5
        out.loss.backward()
        reference(**text(0)).loss.backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "1d"])
@pytest.mark.parametrize("cut", [2, 1, 4])
def test_each_rank_may_bring_its_own_rows(strategy, cut):
    def check():
        mine = slice(cut, None) if dist.get_rank() else slice(cut)
        model, reference = pair(llama, 2, strategy=strategy, batch="per_rank")
        batch = text(0, rows=5 if cut != 2 else 4)
        actual, expected = model(**{name: x[mine] for name, x in batch.items()}), reference(**batch)
        assert_close(actual.loss, expected.loss)
        assert_close(actual.logits, expected.logits[mine])
        actual.loss.backward()
        expected.loss.backward()
        assert_same_gradients(model, reference)

        model, reference = pair(
            lambda: nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2)), 2, strategy=strategy, batch="per_rank"
        )
        x = torch.arange(15.0).view(5, 3)
        model(x[mine]).square().mean().backward()
        ((reference(x[:cut]).square().mean() + reference(x[cut:]).square().mean()) / 2).backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)


def test_a_lone_process_runs_on_one_device():
    def check():
        dist.destroy_process_group()
        model, reference = gpt2(), gpt2()
        reference.load_state_dict(model.state_dict())
        assert train_both(
            autopar.autoparallelize(model, strategy="1d"), reference, lambda step: text(step, padded=False)
        ) == (1, 0)

    on_ranks(1, check)


def test_adamw_steps_on_plain_tensors():
    def check():
        model = pair(llama, strategy="zero2")[0]
        optimizer, seen = torch.optim.AdamW(model.parameters()), []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.extend(types)
                return op(*args, **(kwargs or {}))

        for watch in (torch.enable_grad(), Watch()):
            model(**text(0)).loss.backward()
            with watch:
                optimizer.step()
        assert not seen and all(isinstance(x["exp_avg"], DTensor) for x in optimizer.state.values())

    on_ranks(2, check)
