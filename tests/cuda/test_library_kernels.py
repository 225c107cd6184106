"""Kernels that take addresses, as Triton's do. The stand-in raises if one is launched on a fake tensor's."""

import importlib
import json
from functools import partial

import pytest
import torch
from harness import assert_close, on_ranks, slow
from kernel_libraries import installed
from models import Lambda, chat, llama, text
from sixteen_bits import assert_same_step, go_back, on_card, pair_on_card
from torch import nn

import autopar

pytestmark = pytest.mark.cuda


def with_libraries(check, *args):
    def on_rank():
        with installed():
            return check(importlib.import_module("launching"), *args)

    return on_ranks(2, on_rank, timeout=240)


def share_of_programs(launching, model, reference, batch, dtype):
    """For each forward kernel, the share of one device's rows that this rank launches it on."""
    counts = []
    for each in (model, reference):
        launching.programs.clear()
        go_back(each, on_card(batch), dtype)
        counts.append({name: count for name, count in launching.programs.items() if "backward" not in name})
    return {name: counts[0].get(name, 0) / total for name, total in counts[1].items()}


def own_kernels(launching):
    """The ways in which a model can launch a kernel that adds up each column, and so mixes the rows."""

    @launching.jit
    def running_sum(out, x, flips):
        out.copy_(x.flip(0).cumsum(0).flip(0) if flips else x.cumsum(0))

    def launch(x, flips=False):
        running_sum[(len(x),)](out := torch.empty_like(x), x.contiguous(), flips)
        return out

    class InBothPasses(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: launch(x)), staticmethod(lambda ctx, grad: launch(grad, True))

    class InBackward(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x.cumsum(0)), staticmethod(lambda ctx, grad: launch(grad, True))

    operator = torch.library.custom_op(
        "tests::running_sum", launch, mutates_args=(), schema="(Tensor x, bool flips=False) -> Tensor"
    )
    operator.register_fake(lambda x, flips=False: torch.empty_like(x))
    operator.register_autograd(lambda ctx, grad: (launch(grad, True), None))

    def with_a_fallback(x):
        try:
            return x * launch(x.detach())
        except RuntimeError:
            return x

    return {
        "in forward": (lambda x: x * launch(x.detach()), True),
        "with a fallback": (with_a_fallback, True),
        "in a function": (InBothPasses.apply, True),
        "in a function's backward": (InBackward.apply, False),
        "in an operator and its backward": (operator, False),
    }


def test_a_kernel_is_never_launched_on_a_fake_tensor_nor_missing():
    def check(launching):
        for name, (kernel, runs_in_python) in own_kernels(launching).items():
            forward = lambda self, x, kernel=kernel: self.last(kernel(self.first(x)))  # noqa: E731
            build = lambda forward=forward: Lambda(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 4))  # noqa: E731
            model, reference = pair_on_card(build, strategy="zero3", memory_limit="1GB")
            for rows in (4, 6):
                assert assert_same_step(model, reference, (torch.arange(rows * 8.0).view(rows, 8).sin(),), None) == 0.5
            plan = autopar.get_plan(model)
            assert bool(plan.breaks) == runs_in_python and plan.peak_bytes, (name, plan.breaks)

    with_libraries(check)


def test_a_function_with_a_rule_and_a_kernel_of_its_own_is_split():
    def check(launching):
        @launching.jit
        def scale(out, x, factor):
            out.copy_(x * factor)

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, factor):
                scale[(len(x),)](out := torch.empty_like(x), x, factor)
                ctx.factor = factor
                return out

            @staticmethod
            def backward(ctx, grad):
                return Scale.apply(grad, ctx.factor), None

        autopar.register_rule(Scale, lambda x, factor: "n _ -> n _" if factor == 3 else None)
        build = lambda: Lambda(lambda self, x: Scale.apply(self.first(x), 3.0), first=nn.Linear(8, 8))  # noqa: E731
        model, reference = pair_on_card(build, strategy="dp")
        for rows in (12, 14, 16):
            assert_same_step(model, reference, batch := (torch.ones(rows, 8),), None)
        assert share_of_programs(launching, model, reference, batch, None) == {"scale": 0.5}

    with_libraries(check)


def with_liger():
    model = llama(num_hidden_layers=1)
    importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
    return model


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"strategy": "zero3"}, torch.bfloat16),
        slow({"strategy": "dp"}, None),
        slow({"strategy": "zero1", "accumulation": 2}, torch.float16),
        slow({"strategy": "dp", "compile": True}, torch.bfloat16),
        slow({"strategy": "zero3", "batch": "local"}, None),
        *(slow({"strategy": name}, None) for name in ("1d", "sp", "cp", "pipeline", "auto")),
        slow({"strategy": "zero3", "recompute": True}, None),
    ],
    ids=str,
)
def test_ligers_kernels_run_on_each_ranks_own_rows(options, dtype):
    def check(launching):
        model, reference = pair_on_card(with_liger, **options)
        lopsided = chat(1, rows=4, length=16)
        lopsided["labels"][2:] = -100
        for batch in (chat(0), lopsided, chat(2, rows=8, length=20), text(3, padded=False)):
            assert_same_step(model, reference, batch, dtype)
            assert not autopar.get_plan(model).breaks
        if "pipeline" not in options.values():
            assert_close(*(each(**on_card(lopsided))["token_accuracy"] for each in (model, reference)))
        return [share_of_programs(launching, model, reference, each, dtype) for each in (batch, chat(0, rows=8))]

    for dense, padded in with_libraries(check):
        if options["strategy"] in ("dp", "zero1", "zero3") and not options.keys() & {"batch", "recompute"}:
            assert dense == padded == dict.fromkeys(("rms_norm", "rope", "swiglu", "cross_entropy"), 0.5)


@pytest.mark.parametrize("strategy", ["dp", slow("zero3"), slow("cp"), slow("auto")])
def test_flas_layers_run_on_each_ranks_own_rows(strategy):
    def forward(self, ids, mask=None, cache=None):
        return self.layer(self.table(ids), mask, cache)

    def check(launching):
        layer = importlib.import_module("fla.layers").GatedLinearAttention
        build = lambda: Lambda(forward, table=nn.Embedding(101, 16), layer=layer(16, 2))  # noqa: E731
        model, reference = pair_on_card(build, strategy=strategy)
        left, right = chat(0, side="left"), chat(1, rows=4, length=15)
        for batch in [(x["input_ids"], x["attention_mask"]) for x in (left, right)] + [(right["input_ids"],)]:
            assert_same_step(model, reference, batch, None)
            assert not autopar.get_plan(model).breaks
        shares = share_of_programs(launching, model, reference, batch, None)
        assert_same_step(model, reference, (left["input_ids"], left["attention_mask"], {}), None)
        assert "last state" in str(autopar.get_plan(model).breaks)
        return shares

    for shares in with_libraries(check):
        assert shares == {"scan": 0.5} or strategy == "auto"


HUB_LAYERS = """
import types, torch
from liger_kernel import LigerRMSNormFunction, LigerRopeFunction

class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        return LigerRMSNormFunction.apply(hidden_states, self.weight, self.variance_epsilon)

class Rotation(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return LigerRopeFunction.apply(q, k, cos, sin)

layers = types.SimpleNamespace(Norm=Norm, Rotation=Rotation)
"""


def test_layers_that_transformers_takes_from_the_hub_are_captured_as_its_own(tmp_path):
    (build := tmp_path / "build" / "torch-universal").mkdir(parents=True)
    (build / "__init__.py").write_text(HUB_LAYERS)
    about = {"name": "liger-kernels", "id": "_liger_kernels_cuda_0", "version": 1, "license": "MIT"}
    (build / "metadata.json").write_text(json.dumps(about | {"python-depends": [], "backend": {"type": "cpu"}}))

    def check(launching):
        import kernels

        model, reference = pair_on_card(partial(llama, num_hidden_layers=1, use_cache=False), strategy="dp")
        names = {"RMSNorm": "Norm", "rotary_pos_emb": "Rotation"}
        mapping = {key: {"cuda": kernels.LocalLayerRepository(tmp_path, layer_name=names[key])} for key in names}
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            for each in (model, reference):
                kernels.kernelize(each, mode=kernels.Mode.TRAINING, device="cuda")
        assert assert_same_step(model, reference, chat(0), None) <= 0.5
        assert not autopar.get_plan(model).breaks, autopar.get_plan(model).breaks
        assert share_of_programs(launching, model, reference, chat(0), None) == {"rms_norm": 0, "rope": 0}

    with_libraries(check)


def test_a_librarys_kernel_that_mixes_rows_is_not_split():
    """Also where only its backward does, and where it writes to a buffer."""

    def check(launching):
        @launching.jit
        def center(out, x, total):
            out.copy_(x - x.mean(0))
            total.add_(x.sum(0))

        def function(mixes_forward):
            class Center(torch.autograd.Function):
                __module__ = "liger_kernel.ops.center"

                @staticmethod
                def forward(ctx, x, total):
                    center[(len(x),)](out := torch.empty_like(x), x, total if mixes_forward else total.clone())
                    return out if mixes_forward else x.clone()

                @staticmethod
                def backward(ctx, grad):
                    return grad - grad.mean(0), None

            return Center.apply

        def build(apply):
            model = Lambda(lambda self, x: apply(self.first(x), self.total).sin(), first=nn.Linear(8, 8, bias=False))
            model.register_buffer("total", torch.zeros(8))
            return model

        for mixes_forward in (True, False):
            model, reference = pair_on_card(partial(build, function(mixes_forward)), strategy="dp")
            assert_same_step(model, reference, (torch.arange(48.0).view(6, 8).sin(),), None)
            assert_close(model.total, reference.total)
            assert [each.operator for each in autopar.get_plan(model).unsplit] == ["Center"]

    with_libraries(check)
