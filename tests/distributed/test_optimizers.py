"""Matrix optimizers, whose work the ranks share, and compiled functions of parameters."""

import copy
import functools
import io
import itertools
import math
import types
from unittest import mock

import matrix_optimizers as own
import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, Meter, assert_close, assert_same_gradients, assert_same_state, on_cuda, on_ranks, pair, slow
from torch import nn
from torch.utils._pytree import tree_leaves

import autopar
from autopar.runtime.updates.execution import Execution


def layers():
    widths = [24, 40, 24, 24, 30, 24, 40, 24, 24, 30, 24, 22, 24]
    return nn.Sequential(*(nn.Sequential(nn.Linear(*each), nn.Tanh()) for each in itertools.pairwise(widths))).to(
        DEVICE
    )


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(4, *shape, device=DEVICE) / 5) for shape in [(24, 48), (48, 24)])
        self.last = nn.Parameter(torch.randn(4, 24, 10, device=DEVICE) / 5)

    def forward(self, x):
        return ((x @ self.up).tanh() @ self.down @ self.last).sum(0)


def backward(model, step):
    x = torch.randn(48, 24, generator=torch.Generator().manual_seed(step)).to(DEVICE)
    autopar.train_step(model, x, loss_fn=error, target=x) if hasattr(model, "no_sync") else error(
        model(x), x
    ).backward()


def error(output, x):
    return (output - x[:, : output.shape[1]]).square().mean()


def stock_muon(parameters):
    return torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02)


def step_both(models, optimizers, steps):
    """From equal gradients, since Muon iterates in bf16. Returns this rank's share of the last step's FLOPs."""
    for step in steps:
        backward_alike(models, step)
        meters = Meter(), Meter()
        for model, optimizer, meter in zip(models, optimizers, meters, strict=True):
            with meter:
                optimizer.step()
            model.zero_grad()
        assert_same_state(*models)
    return meters[0].flops / max(meters[1].flops, 1)


def own_jobs_lengths(*optimizers):
    """Step each. Returns how many operators were recorded for each matrix that this rank has updated."""
    with mock.patch.object(Execution, "_compute", autospec=True, side_effect=Execution._compute) as compute:
        for optimizer in optimizers:
            optimizer.step()
    return [len(call.args[1].instructions) for call in compute.mock_calls]


def backward_alike(models, step):
    backward(models[0], step)
    for ours, theirs in zip(*(each.parameters() for each in models), strict=True):
        theirs.grad = ours.grad.full_tensor().to(theirs.device, copy=True)


def held_state(optimizer):
    tensors = [x for x in tree_leaves([*optimizer.state.values()]) if torch.is_tensor(x)]
    return sum(x.to_local().nbytes for x in tensors) / sum(x.nbytes for x in tensors)


# The last two need each matrix's result at once, so it gets its rank before the later ones are known.
SHARES = dict.fromkeys([stock_muon, own.Muon, own.Shampoo, own.Soap, own.Mixing], 1.25)
SHARES |= dict.fromkeys([own.MuonThatReads, own.CarefulShampoo], 1.5)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "zero3"}),
        slow((2, 2), {"strategy": ("dp", "1d")}),
        slow((2,), {"batch": "local"}),
        slow((4,), {"strategy": "dp"}),
        slow((3,), {"strategy": "zero3", "batch": "local"}),
        slow((2, 2), {"strategy": ("pipeline", "zero1")}),
        slow((2, 2), {"strategy": "2d"}),
        on_cuda((2,), {"strategy": "zero3"}),
        on_cuda((2,), {"strategy": "dp"}, is_slow=True),
        on_cuda((2,), {"strategy": "zero3", "offload": True}, is_slow=True),
    ],
    ids=str,
)
def test_each_matrix_is_updated_by_one_rank(mesh, options):
    ranks = math.prod(mesh)

    def check():
        models = pair(layers, mesh, **options)
        for kind, most in SHARES.items():
            optimizers = [kind(each.parameters()) for each in models]
            share = ranks * step_both(models, optimizers, range(3))
            assert 0 < share <= most, f"{kind.__name__}: {share:.2f} times an even share"
            if kind in (own.Shampoo, own.Soap) and options != {"batch": "local"}:
                assert ranks * held_state(optimizers[0]) < 1.4, kind

    on_ranks(ranks, check)


@pytest.mark.parametrize(
    "options", [{"strategy": "zero3"}, slow({"strategy": "dp"}), slow({"batch": "local"})], ids=str
)
def test_torchs_muon_is_recorded_as_one_operator_with_the_numbers_and_state_of_its_parts(options):
    def check():
        for dtype, nesterov in itertools.product([torch.float32, torch.bfloat16], [True, False]):
            models = pair(lambda dtype=dtype: layers()[:4].to(dtype), **options)
            weights = [[layer[0].weight for layer in model] for model in models]
            settings = {"lr": 0.02, "nesterov": nesterov, "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5)}
            optimizers = [torch.optim.Muon(each, **settings) for each in weights]
            for step in range(3):
                for ours, theirs in zip(*weights, strict=True):
                    theirs.grad = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(step)).to(dtype)
                    ours.grad = theirs.grad.clone()
                lengths = own_jobs_lengths(*optimizers)
            assert len(lengths) == 2 and max(lengths) < 5
            # In bf16, torch's `add_` rounds a transposed update otherwise than a contiguous one.
            assert_same_state(*models, tolerance=2 * torch.finfo(dtype).eps)
            for states in zip(*(each.state.values() for each in optimizers), strict=True):
                assert_close(*(state["momentum_buffer"] for state in states))

    on_ranks(2, check)


def test_torchs_muon_keeps_its_numbers_in_a_compiled_step_under_autocast_and_in_inference_mode():
    def check():
        models = pair(lambda: layers()[:2], strategy="zero3")
        optimizers = [stock_muon(each.parameters()) for each in models]
        for wrap in (torch.compile(backend="eager"), torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode()):
            backward_alike(models, 0)
            assert len(own_jobs_lengths(*(types.SimpleNamespace(step=wrap(each.step)) for each in optimizers))) == 1
            assert_same_state(*models)

    on_ranks(2, check)


def in_bf16(update):
    return own.orthogonal(update.bfloat16())


def in_place(update):
    return own.orthogonal(update.div_(update.norm()))


@pytest.mark.parametrize(
    ("ranks", "options", "backend"),
    [
        (2, {"strategy": "zero3"}, "aot_eager"),
        slow(2, {"batch": "local"}, "inductor"),
        slow(3, {"strategy": "1d"}, "inductor"),
        on_cuda(2, {"strategy": "zero3"}, "aot_eager", is_slow=True),
    ],
    ids=str,
)
def test_a_compiled_iteration_is_recorded_as_one_operator_and_runs_compiled(ranks, options, backend):
    """In bf16, Inductor's numbers are not those of the single operators."""

    def check():
        models = pair(lambda: layers()[:3], **options)
        for function, kind in [(in_bf16, own.Muon), (in_place, own.MuonThatReads)]:
            compiled = torch.compile(function, backend=backend, dynamic=False)
            optimizers = [kind(each.parameters(), orthogonal=compiled) for each in models]
            for step in range(2):
                backward_alike(models, step)
                lengths = own_jobs_lengths(*optimizers)
                assert 0 < sum(lengths) < 20  # one iteration alone has more
                assert_same_state(*models)
                assert_same_gradients(*models)

    on_ranks(ranks, check, timeout=600)


@pytest.mark.parametrize(("ranks", "strategy"), [(2, "dp"), slow(4, "zero3"), slow(4, "1d")])
def test_the_matrices_of_a_stack_are_shared_out(ranks, strategy):
    def check():
        models = pair(Stacks, strategy=strategy)
        for kind in (own.Muon, own.MuonByExpert):
            assert 0 < ranks * step_both(models, [kind(each.parameters()) for each in models], range(2)) <= 1.05

    on_ranks(ranks, check)


@pytest.mark.parametrize("kind", [own.Shampoo, slow(own.Soap), slow(stock_muon)])
def test_a_matrix_optimizer_resumes_on_another_mesh(kind, tmp_path):
    def save():
        models = pair(layers, strategy="zero3")
        optimizers = [kind(each.parameters()) for each in models]
        step_both(models, optimizers, range(1))
        autopar.save(tmp_path, models[0], optimizers[0])
        torch.save(optimizers[0].state_dict(), own_file := io.BytesIO())
        optimizers[0] = kind(models[0].parameters())
        optimizers[0].load_state_dict(torch.load(io.BytesIO(own_file.getvalue()), weights_only=False))
        saved = copy.deepcopy((models[1].state_dict(), optimizers[1].state_dict()))
        step_both(models, optimizers, range(1, 3))
        return saved

    def resume(weights, state):
        models = pair(layers, strategy="dp")
        optimizers = [kind(each.parameters()) for each in models]
        autopar.load(tmp_path, models[0], optimizers[0])
        models[1].load_state_dict(weights)
        optimizers[1].load_state_dict(state)
        assert 3 * step_both(models, optimizers, range(1, 4)) <= 1.25
        assert kind is stock_muon or 3 * held_state(optimizers[0]) < 1.4

    on_ranks(3, resume, *on_ranks(2, save)[0])


def test_under_ddps_meaning_ranks_that_differ_or_step_alone_do_their_own_work():
    def check():
        models = pair(layers, batch="local")
        optimizers = [own.Shampoo(each.parameters()) for each in models]
        assert step_both(models, optimizers, range(2)) < 0.6 and held_state(optimizers[0]) == 1

        def step_on_own_gradients():
            for model, optimizer in zip(models, optimizers, strict=True):
                for p in model.parameters():
                    p.grad = torch.full_like(p, 0.1) * (1 + dist.get_rank())
                optimizer.step()
            assert_same_state(*models)

        step_on_own_gradients()
        if dist.get_rank() == 0:
            with pytest.warns(UserWarning, match="each computes all of its own updates"):
                step_on_own_gradients()
        dist.barrier()
        backward(models[0], 0)

    on_ranks(2, check)


def test_a_step_may_call_the_model_and_an_error_in_one_update_reaches_every_rank():
    class Failing(own.Base):
        def update(self, p, state, lr):
            p.add_(torch.linalg.cholesky(-p.grad @ p.grad.T - 1) @ p.grad)

    def check():
        models = pair(layers, strategy="zero3")
        backward(models[0], 0)
        with pytest.raises((torch.linalg.LinAlgError, autopar.AutoparError), match="positive-definite"):
            Failing([models[0][0][0].weight]).step()
        for model in models:
            model.zero_grad()
            own.Muon(model.parameters()).step(lambda model=model: backward(model, 1))
        assert_same_state(*models)

    on_ranks(2, check)


@pytest.mark.parametrize(
    "options", [{"strategy": "zero3"}, slow({"strategy": "1d"}), slow({"batch": "local"})], ids=str
)
def test_functions_of_parameters_and_steps_are_compiled(options):
    def check():
        seen = []

        def backend(graph, inputs):
            seen.extend(x.shape for x in inputs if torch.is_tensor(x))
            return graph

        compiled = functools.partial(torch.compile, backend=backend)

        @compiled(fullgraph=True)
        def decay(p, grad):
            return p.mul_(0.9).add_(grad.sign(), alpha=-0.01) * 2

        models = pair(lambda: layers()[:3], **options)
        for model in models:
            backward(model, 0)
        ours, theirs = (model[0][0].weight for model in models)
        with torch.no_grad():
            assert_close(result := decay(ours, ours.grad), decay(theirs, theirs.grad))
        assert result.placements == ours.placements and seen[0] == ours.to_local().shape

        norm = compiled(lambda model: torch.stack([p.grad.norm() for p in model.parameters()]).norm(), fullgraph=True)
        assert_close(*map(norm, models))
        for model in models:
            compiled(lambda p: (p @ p.T).square().sum(), fullgraph=True)(model[1][0].weight).backward()
        assert_close(*(model[1][0].weight.grad for model in models))

        optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in models]
        steps = [compiled(optimizers[0].step), optimizers[1].step]
        for step in range(3):
            for model, run in zip(models, steps, strict=True):
                model.zero_grad()
                backward(model, step)
                run()
            assert_same_state(*models)

        for model in models:
            model.zero_grad()
        optimizers = (
            own.Muon(models[0].parameters(), orthogonal=compiled(own.orthogonal)),
            own.Muon(models[1].parameters()),
        )
        assert step_both(models, optimizers, range(2)) < 0.7

    on_ranks(2, check)
