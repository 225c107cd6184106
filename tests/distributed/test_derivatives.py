"""Second derivatives, forward mode and `torch.func`, inside `forward` and around it, with the work still split."""

import copy
import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.distributed as dist
import torch.nn.functional as F
from harness import Meter, assert_close, assert_same_gradients, on_ranks, pair, slow, train_both, whole
from models import Lambda, chat, llama, text
from torch import func, nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.utils._pytree import tree_leaves

import autopar
from autopar import AutoparError


def mlp(norm=nn.LayerNorm):
    layers = nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), norm(32), nn.SiLU(), nn.Linear(32, 32)
    return nn.Sequential(*layers, nn.RMSNorm(32), nn.Softmax(-1), nn.Linear(32, 4)).double()


def critic():
    first = nn.Conv2d(2, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2)
    second = nn.Conv2d(8, 8, 3, 1, 1), nn.GroupNorm(2, 8), nn.ELU(), nn.AvgPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32, 1)).double()


def rows(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def penalty(model, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    (grad.flatten(1).norm(dim=1) - 1).square().mean().backward()
    return grad, x.grad


def laplacian(model, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(x)[:, 0].sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    second.square().sum().backward()
    return second


def hessian_product(model, x):
    weights = [*model.parameters()]
    grads = torch.autograd.grad(model(x).square().sum(), weights, create_graph=True)
    along = sum((grad * rows(*grad.shape, seed=1)).sum() for grad in grads)
    return torch.autograd.grad(along, weights, allow_unused=True)


def inner_step(model, x):
    """As MAML takes it."""
    weights = dict(model.named_parameters())
    grads = torch.autograd.grad(model(x).square().mean(), [*weights.values()], create_graph=True)
    adapted = {name: weight - 0.1 * grad for (name, weight), grad in zip(weights.items(), grads, strict=True)}
    (loss := func.functional_call(model, adapted, x * 2).square().mean()).backward()
    return loss


def input_gradient(model, x):
    (grad := func.grad(lambda x: model(x).sin().sum())(x)).square().sum().backward()
    return grad


def weight_gradients(model, x):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return func.grad(lambda weights: func.functional_call(model, weights, x).sin().sum())(weights)


def tangent(model, x):
    results = func.jvp(model, (x,), (x.cos(),))
    results[1].square().sum().backward()
    return results


def dual(model, x):
    with torch.no_grad(), forward_ad.dual_level():
        return [*forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))]


def hessian(model, x):
    return func.hessian(lambda scale: model(x * scale).sin().sum())(torch.ones(x.shape[-1], dtype=x.dtype))


AROUND = penalty, laplacian, hessian_product, inner_step, input_gradient, weight_gradients, tangent, dual, hessian


def compare(script, model, reference, x):
    """Returns this rank's share of the FLOPs."""
    meters = Meter(), Meter()
    for _ in range(2):
        found = []
        for each, meter in zip((model, reference), meters, strict=True):
            each.zero_grad()
            with meter:
                found.append(tree_leaves(script(each, x)))
        for actual, expected in zip(*found, strict=True):
            assert (actual is None) == (expected is None), script.__name__
            if expected is not None:
                assert_close(actual, expected, script.__name__, floor=1e-6, tolerance=1e-7)
        assert_same_gradients(model, reference, tolerance=1e-7)
    return meters[0].flops / meters[1].flops


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "dp"}),
        ((2,), {"strategy": "1d"}),
        ((2,), {"strategy": "zero3", "recompute": True}),
        slow((2,), {"strategy": "zero1", "offload": True}),
        slow((2, 2), {"strategy": "2d"}),
        slow((2, 2), {"strategy": ("zero2", "sp")}),
    ],
    ids=str,
)
def test_derivatives_around_the_model_match_and_stay_split(mesh, options):
    def check():
        # torch's own LayerNorm has a wrong third derivative, and a wrong gradient of its tangent. A split one does not.
        usual, exact = (pair(lambda norm=norm: mlp(norm), mesh, **options) for norm in (nn.LayerNorm, nn.RMSNorm))
        return {x.__name__: compare(x, *(exact if x in (laplacian, tangent) else usual), rows(8, 6)) for x in AROUND}

    most = (1.4 if options.get("recompute") else 1.15) / math.prod(mesh)
    for shares in on_ranks(math.prod(mesh), check):
        assert max(shares.values()) <= most, shares


def test_a_rank_without_rows_takes_part_in_every_derivative():
    def check():
        model, reference = pair(mlp, strategy="dp")
        return [
            compare(script, model, reference, rows(2, 6)) for script in (penalty, laplacian, tangent, input_gradient)
        ]

    assert max(on_ranks(3, check)[0]) < 0.6


@pytest.mark.parametrize("batch", [4, 1], ids=["by rows", "in space"])
def test_a_gradient_penalty_through_convolutions_and_norms(batch):
    def check():
        model, reference = pair(critic, strategy="dp")
        return compare(penalty, model, reference, rows(batch, 2, 8, 8))

    assert max(on_ranks(2, check)) < 0.65


@pytest.mark.parametrize("strategy", ["1d", slow("dp")])
def test_a_language_model_has_second_derivatives_through_its_fused_operators(strategy):
    def script(model, batch):
        weights = [*model.parameters()]
        grads = torch.autograd.grad(model(**batch).loss, weights, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()

    def check():
        model, reference = pair(lambda: llama(attn_implementation="eager", tie_word_embeddings=True), strategy=strategy)
        for each in (model, reference):
            script(each, text(0))
        assert_same_gradients(model, reference)

    on_ranks(2, check)


def forces(self, x, target):
    x.requires_grad_()
    (force,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=self.training)
    return F.mse_loss(force, target)


def residual(self, x, target):
    x = x.detach().requires_grad_()
    u = self.net(x)[:, :1]
    (first,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return (first[:, 1] + u[:, 0] * first[:, 0] - second[:, 0] - target[:, 0]).square().mean()


def by_transform(self, x, target):
    return F.mse_loss(func.grad(lambda x: self.net(x).sum())(x), target)


def by_tangent(self, x, target):
    value, change = func.jvp(self.net, (x,), (target,))
    return (value - change.detach()).square().mean() + change.square().mean()


def by_dual(self, x, target):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(self.net[:6](forward_ad.make_dual(x, target))).tangent.square().mean()


def by_row(self, x, target):
    return func.vmap(func.jacrev(self.net))(x).square().mean()


def with_mapped_mask(self, x, target):
    """As transformers builds a mask from a function of positions."""
    is_kept = torch.arange(6, device=x.device) % 3 > 0
    with TransformGetItemToIndex():
        mask = func.vmap(lambda at: is_kept[at])(torch.arange(6, device=x.device))
    return self.net(x * mask).square().mean()


INSIDE = forces, residual, by_transform, by_tangent, by_dual, by_row, with_mapped_mask


def points(step):
    return rows(8 + 2 * step, 6, seed=step), rows(8 + 2 * step, 6, seed=9)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "dp"},
        slow({"strategy": "zero3", "recompute": True}),
        slow({"strategy": "1d"}),
        slow({"strategy": "dp", "compile": True}),
    ],
    ids=str,
)
def test_derivatives_inside_forward_are_a_part_of_the_graph(options):
    def check():
        for forward in INSIDE:
            model, reference = pair(lambda forward=forward: Lambda(forward, net=mlp()), **options)
            share, _ = train_both(model, reference, points)
            plan = autopar.get_plan(model)
            assert not plan.breaks, (forward.__name__, plan.breaks)
            assert options["strategy"] != "dp" or (share < 0.55 and not plan.unsplit), (
                forward.__name__,
                share,
                plan.unsplit,
            )

    on_ranks(2, check, timeout=550)


def test_forces_come_through_a_pipeline_and_under_no_grad():
    def evaluating(self, x, target):
        with torch.enable_grad():
            return forces(self, x, target)

    def check():
        model, reference = pair(lambda: Lambda(evaluating, net=mlp()), strategy="pipeline", microbatches=2)
        assert_close(autopar.train_step(model, *points(0)), loss := reference(*points(0)))
        loss.backward()
        assert_same_gradients(model, reference)
        with torch.no_grad():
            assert_close(model.eval()(*points(1)), reference.eval()(*points(1)))
        model, x = autopar.autoparallelize(mlp(), strategy="pipeline"), rows(4, 6)
        with pytest.raises(AutoparError, match="pipeline has only first derivatives"):
            tangent(model, x)

    on_ranks(2, check)


def test_forward_sets_requires_grad_on_the_callers_tensor():
    def check():
        model, reference = pair(lambda: Lambda(forces, net=mlp()), strategy="dp")
        ours, theirs = points(0), points(0)
        model(*ours).backward()
        reference(*theirs).backward()
        assert_close(ours[0].grad, theirs[0].grad)

    on_ranks(2, check)


def test_no_grad_in_the_model_stops_a_gradient_but_no_tangent():
    def forward(self, x):
        with torch.no_grad():
            frozen = self.net(x)
        return frozen * self.net(x.detach()) * self.net(x)

    def check():
        model, reference = pair(lambda: Lambda(forward, net=mlp()), strategy="dp")
        return [compare(script, model, reference, rows(8, 6)) for script in (tangent, input_gradient)]

    assert max(on_ranks(2, check)[0]) < 0.55


@pytest.mark.parametrize("batch", ["per_rank", "local"])
def test_each_ranks_penalty_is_averaged(batch):
    def check():
        model, reference = pair(mlp, strategy="zero2", batch=batch)
        x, rank = rows(8, 6), dist.get_rank()
        assert_close(penalty(model, x.chunk(2)[rank])[0], penalty(reference, x)[0].chunk(2)[rank])
        assert_same_gradients(model, reference)
        if batch == "local":
            assert_close(func.vmap(model)(x), reference(x))
            assert_close(tangent(model, x)[1], tangent(copy.deepcopy(reference), x)[1])
            assert_close(*(weight_gradients(each, x)["0.weight"] for each in (model, reference)))
        else:
            with pytest.raises(AutoparError, match="cannot follow the rows"):
                tangent(model, x)

    on_ranks(2, check)


def test_a_sharded_output_has_second_derivatives_in_whatever_layout_its_gradient_arrives():
    def check():
        model, reference = pair(mlp, strategy="dp", outputs="sharded")
        for each in (model, reference):
            y = each(x := rows(8, 6).requires_grad_())
            score = whole(y.softmax(0).sin().sum())  # DTensor gathers the rows for this, and gives a whole gradient
            torch.autograd.grad(score, x, create_graph=True)[0].square().sum().backward()
            assert each is reference or y.placements[0].is_shard(0)
        assert_same_gradients(model, reference, tolerance=1e-7)

    on_ranks(2, check)


def test_vmap_around_the_model_is_refused():
    def check():
        model = autopar.autoparallelize(mlp(), strategy="dp")
        with pytest.raises(AutoparError, match="vmap cannot map"):
            func.vmap(model)(rows(4, 6))
        model(rows(4, 6)).sum().backward()

    on_ranks(2, check)


def test_a_compiled_backward_says_that_it_has_no_derivative():
    def check():
        build = lambda: Lambda(lambda self, x: self.layer(x).tanh().square().cos(), layer=nn.Linear(6, 4).double())  # noqa: E731
        model, reference = pair(build, strategy="dp", compile=True)
        assert compare(tangent, model, reference, rows(8, 6)) < 0.55
        with pytest.raises(AutoparError, match="compile=False"):
            penalty(model, rows(8, 6))

    on_ranks(2, check, timeout=400)


def test_a_second_derivative_goes_through_logits_that_were_gathered_late():
    def check():
        model, reference = pair(lambda: llama(attn_implementation="eager"), strategy="dp")
        for each in (model, reference):
            batch = chat(0)
            embedded = rows(*batch.pop("input_ids").shape, each.config.hidden_size).float().requires_grad_()
            output = each(inputs_embeds=embedded, **batch)
            (grad,) = torch.autograd.grad(output.loss + output.logits.sin().mean(), embedded, create_graph=True)
            grad.square().sum().backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)
