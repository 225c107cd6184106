"""Whatever a script does with parameters and gradients gives one device's result, under every layout."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from diffusers.training_utils import EMAModel
from harness import Meter, on_ranks, pair, slow
from torch import nn
from torch.distributed.tensor import DTensor
from twins import STRATEGIES, Tagger, backward, check_scripts, collect, run_on_both, tokens, trained

import autopar
from autopar import AutoparError

SCRIPTS = []
script = collect(SCRIPTS)


@script
def assign_data(model):
    average = [p.data.clone() for p in trained(model)]
    for at, p in enumerate(trained(model)):
        p.grad.data = p.grad.data / 2
        old = p.data
        p.data = p.data - 0.5 * p.grad.data
        average[at].data = 0.9 * average[at].data + 0.1 * p.data
    model.head.weight.data = torch.randn(11, 8)
    return average, old


@script
def write_through_views(model):
    for weight in (model.embedding.weight, model.blocks[0].qkv.weight, model.head.weight):
        row = weight.data[1]
        weight.data[-2:] = weight.data[:-2].mean(0)
        with torch.no_grad():
            weight[3].zero_()
            weight.T[2].add_(1)
            weight.view(-1)[::5] *= 2
            weight[torch.tensor([0, 7])] = torch.ones(8)
            weight[weight > 0.3] = 0.3
        weight.grad[:, :4] = 0
        weight.data.chunk(3)[1].neg_()
    return row


@script
def read_values(model):
    found = []
    for p in trained(model):
        found += [p.grad.norm().item(), p.grad.abs().max().item(), bool((p >= p.max()).any()), p.mean().item()]
        found += [float(p.detach().std()), int(p.argmax()), p.detach().sum(0), p.tolist(), bool(p.isfinite().all())]
        found += [p.detach().numpy().ravel().tolist(), p.grad.norm(1), p.grad.norm(math.inf), [*p.detach()][-1]]
        found += [torch.equal(p, p.clone()), torch.allclose(p, p + 1), int((p > 0).sum()), p.detach().cpu()]
    return found, torch.cat([p.grad.flatten() for p in trained(model)]), torch.linalg.svdvals(model.head.weight)


@script
def draw_new_weights(model):
    nn.init.normal_(model.blocks[0].qkv.weight, std=0.2)
    nn.init.trunc_normal_(model.embedding.weight)
    nn.init.orthogonal_(model.blocks[1].qkv.weight)
    model.head.reset_parameters()
    for p in trained(model):
        p.grad.add_(torch.randn_like(p.grad), alpha=0.1)
    return torch.rand(3)


@script
def penalize_weights(model):
    anchor = [torch.randn(p.shape) for p in model.parameters()]
    loss = model(*tokens(2)) + 0.01 * sum(p.square().sum() for p in model.parameters())
    loss = loss + sum((p - old).abs().mean() + 0.1 * p.norm() for p, old in zip(model.parameters(), anchor))  # noqa: B905
    loss.backward()
    return loss


@script
def use_weights_outside_forward(model):
    ids, labels = tokens(3)
    outside = torch.randn(8, requires_grad=True)
    loss = nn.functional.cross_entropy(model(ids).flatten(0, 1) / model.temperature, labels.flatten())
    loss = loss + (model.encode(ids) @ outside).square().mean()
    loss.backward()
    assert type(outside.grad) is torch.Tensor
    return loss, outside.grad


@script
def mix_with_plain_tensors(model):
    plain = nn.Linear(3, 3)
    plain(torch.ones(3)).sum().backward()
    model.blocks[0].qkv.weight.data.copy_(torch.randn(24, 8) / 4)
    snapshot = torch.empty(11, 8).copy_(model.head.weight.detach())
    norms = [nn.utils.clip_grad_norm_([*plain.parameters(), *model.parameters()], 0.5, foreach=f) for f in (None, True)]
    model.head.bias.grad = torch.ones(11)
    return norms, plain.weight.grad, snapshot


@script
def keep_moving_averages(model):
    emas = [EMAModel(model.parameters(), 0.5, foreach=foreach) for foreach in (False, True)]
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        torch.optim.SGD(model.parameters(), 0.5).step()
        averaged.update_parameters(model)
        for ema in emas:
            ema.step(model.parameters())
    emas[0].store(model.parameters())
    emas[0].copy_to(model.parameters())
    loss = model(*tokens())
    emas[0].restore(model.parameters())
    return loss, emas[1].shadow_params, averaged(*tokens())


@script
def flatten_and_restore(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 0.9, model.parameters())
    return vector


@script
def format_and_detect_anomalies(model):
    with torch.autograd.set_detect_anomaly(True):
        backward(model, 4)
    return f"{nn.utils.clip_grad_norm_(model.parameters(), 1.0):.2f} {model.temperature.exp():.1f}"


@script
def edit_while_accumulating(model):
    is_parallel = isinstance(model.temperature, DTensor)
    with autopar.no_sync(model) if is_parallel else torch.enable_grad():
        backward(model, 2)
        for p in model.parameters():
            p.data.mul_(0.5)
        loss = backward(model, 3)
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        backward(model, 4)
        norm = model.head.weight.grad.norm().item()
        model.blocks[0].qkv.weight.data = model.blocks[0].qkv.weight.data + 1
        return loss, norm, backward(model, 5)


@script
def hook_gradients(model):
    norms, mask = {}, torch.rand(24, 8) > 0.5
    model.blocks[0].qkv.weight.register_hook(lambda grad: grad * mask)
    model.embedding.weight.register_hook(lambda grad: grad / grad.norm())
    model.head.weight.register_post_accumulate_grad_hook(lambda p: norms.update(head=p.grad.norm().item()))
    backward(model, 2)
    return dict(norms), torch.autograd.grad(model(*tokens(3)), [model.head.weight, model.blocks[1].qkv.weight])


@script
def step_other_optimizers(model):
    matrices = [p for p in trained(model) if p.ndim == 2]
    for kind in (torch.optim.Adafactor, torch.optim.ASGD, torch.optim.Rprop):
        optimizer = kind(matrices, lr=0.01)
        optimizer.step()
        optimizer.step()
    lbfgs = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
    return lbfgs.step(lambda: lbfgs.zero_grad() or backward(model))


@script
def copy_and_convert(model):
    twin = copy.deepcopy(model.head.weight)
    model.double().float()
    model.head.weight.data.zero_()
    return twin, isinstance(twin, nn.Parameter), model.head.weight.detach().half().dtype


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        (2, "zero3"),
        *(slow(2, name) for name in STRATEGIES if name != "zero3"),
        slow(3, "zero3"),
        slow((2, 2), ("pipeline", "1d")),
        slow((2, 2), "2d"),
    ],
    ids=str,
)
def test_scripts_get_one_devices_results(mesh, strategy):
    on_ranks(mesh if isinstance(mesh, int) else math.prod(mesh), check_scripts, SCRIPTS, strategy, Tagger, mesh)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_read_on_one_rank_is_an_error_there_and_training_goes_on(strategy):
    def check():
        model, reference = pair(Tagger, strategy=strategy)
        run_on_both(backward, model, reference)
        weight = model.blocks[0].qkv.weight
        if dist.get_rank() == 0:
            assert "ParallelTensor" in repr(weight)
            with pytest.raises(AutoparError, match=r"blocks\.0\.qkv\.weight was read on only some ranks"):
                weight.grad.norm().item()
        run_on_both(backward, model, reference)
        if dist.get_rank() == 1:
            with pytest.raises(AutoparError, match=r"rank 0 is in torch\.distributed\.barrier.*only some ranks"):
                weight.tolist()
        dist.barrier()
        run_on_both(backward, model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "1d"])
def test_ranks_that_write_differently_are_told(strategy):
    def check():
        model, reference = pair(Tagger, strategy=strategy)
        run_on_both(backward, model, reference)
        weight = model.blocks[0].qkv.weight
        with pytest.raises(AutoparError, match=r"write different values into blocks.0.qkv.weight"):
            weight.data.copy_(torch.full((24, 8), dist.get_rank()))
        torch.manual_seed(dist.get_rank())
        nn.init.normal_(weight)
        torch.manual_seed(0)
        nn.init.normal_(reference.blocks[0].qkv.weight)
        run_on_both(backward, model, reference)
        if dist.get_rank():
            weight.data.mul_(2)
        with pytest.raises(AutoparError, match="Rank 1 has changed weights or gradients in another way"):
            backward(model)

    on_ranks(2, check)


def test_elementwise_updates_and_norms_gather_nothing():
    def check():
        model, _ = pair(lambda: nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), strategy="zero3")
        model(torch.ones(4, 256)).sum().backward()
        with Meter() as meter:
            for p in model.parameters():
                p.data = p.data - 0.1 * p.grad.data
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with torch.profiler.profile(record_shapes=True) as profile:
            sum(p.square().sum() for p in model.parameters()).backward()
        sends = [event.input_shapes for event in profile.events() if event.name.startswith("gloo:")]
        assert meter.sent < 1024 and sends and all(math.prod(shapes[0]) < 256 for shapes in sends if shapes)

    on_ranks(2, check)


def test_a_whole_parameter_is_pickled_as_a_plain_one():
    def check():
        model, reference = pair(Tagger, strategy="dp")
        backward(model)
        torch.save(model.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert {type(x) for x in saved.values()} == {torch.Tensor}
        torch.testing.assert_close(saved, reference.state_dict())

    on_ranks(2, check)


def test_a_composite_operator_on_a_shard_gives_one_devices_tensor_in_inference_mode():
    def check():
        torch.manual_seed(0)
        expected = (layer := nn.Linear(4, 6)).weight.detach().double() + torch.ones(6, 4)
        weight = autopar.autoparallelize(layer, strategy="zero3").weight
        assert weight.to_local().numel() == 12
        with torch.inference_mode():
            assert (weight.double() + torch.ones(6, 4)).tolist() == expected.tolist()

    on_ranks(2, check)
