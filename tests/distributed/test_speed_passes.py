"""The rewrites that only make a step faster: each does what it says, and changes no number."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from harness import Memory, assert_close, assert_same_gradients, on_ranks, pair, train_both
from models import Lambda, llama, text
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.cost.hardware import Link
from autopar.cost.presets import PRESETS
from autopar.runtime.comm.collectives import Pending

COLUMNS = [torch.distributed.tensor.Shard(0)]
WHOLE = [torch.distributed.tensor.Replicate()]
SLOW_LINK = dataclasses.replace(PRESETS["cpu"], flops=1e8, inside=Link(1e-4, 1e6), overlap=0.8)


def operators(model, *inputs):
    return autopar.make_plan(model, 2, inputs, strategy="dp").graph.code


@pytest.mark.parametrize(("factor", "fused"), [(0.044715, True), (0.045, False)])
def test_a_spelt_out_gelu_is_fused_only_with_its_own_constants(factor, fused):
    def gelu(x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + factor * torch.pow(x, 3.0))))

    assert ("nn.gelu(" in operators(nn.Sequential(nn.Linear(4, 4), Lambda(gelu)), torch.ones(2, 4))) == fused


@pytest.mark.gloo_path
def test_weight_gradients_are_computed_while_a_sum_is_on_its_way():
    def check():
        events, wait = [], Pending.wait

        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                events.append({"send": "s", "mm": "m", "addmm": "m"}.get(op.overloadpacket.__name__, ""))
                return op(*args, **(kwargs or {}))

        model, reference = pair(llama, 2, strategy="1d")
        train_both(model, reference, text, steps=1)
        loss = model(**text(0)).loss
        Pending.wait = lambda self: (events.append("w"), wait(self))[1]
        with Log():
            loss.backward()
        order = "".join(events)
        assert (order.count("smw"), order.count("smmw"), order.count("smmmw")) == (1, 2, 2)  # head, MLPs, attentions

    on_ranks(2, check)


def test_put_off_gradients_go_only_to_the_pass_that_asked_for_them():
    def build():
        def forward(self, x):
            h = self.stem(x).tanh()
            return self.a(h).square().sum(), self.b(h).sin().sum(), self.idle(h).sum()

        return Lambda(forward, **{name: nn.Linear(6, 6) for name in ("stem", "a", "b", "idle")})

    def check():
        model, reference = pair(build, (2,), strategy="1d", pins=dict.fromkeys(("[ab].weight", "idle.weight"), COLUMNS))
        for each in (model, reference):
            first, second, _ = each(torch.linspace(-1, 1, 18).view(3, 6))
            torch.autograd.grad(first, each.a.bias, retain_graph=True)
            second.backward(retain_graph=True)
            (first + second).backward()
        assert "products" in autopar.get_plan(model).graph.code
        assert_same_gradients(model, reference)

    on_ranks(2, check)


def test_a_tied_table_gets_one_dense_gradient():
    def build():
        def forward(self, ids):
            x = self.table(ids)
            return F.cross_entropy(F.linear(x.tanh(), self.table.weight).flatten(0, 1), ids.flatten() // 2), x.sum()

        return Lambda(forward, table=nn.Embedding(2001, 64, padding_idx=1500))

    def check():
        ids = torch.tensor([[3, 3, 1500], [2000, 0, 1001]])
        for strategy, root in [("1d", 0), ("1d", 1), ("dp", 0)]:
            model, reference = pair(build, 2, strategy=strategy)
            reference(ids)[root].backward()
            loss = model(ids)[root]
            with Memory() as memory:
                loss.backward()
            assert_same_gradients(model, reference)
            assert strategy == "dp" or memory.peak < 1.5 * model.table.weight.to_local().nbytes

    on_ranks(2, check)


@pytest.mark.gloo_path
def test_put_off_gradients_ignore_an_autocast_around_backward():
    def check():
        model, reference = pair(
            lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), (2,), pins={"1.weight": COLUMNS}
        )
        x = torch.linspace(-1, 1, 24).view(3, 8)
        reference(x).square().sum().backward()
        loss = model(x).square().sum()
        with torch.autocast(loss.device.type, torch.bfloat16):
            loss.backward()
        assert "products" in autopar.get_plan(model).graph.code
        assert_close(model[1].weight.grad, reference[1].weight.grad)

    on_ranks(2, check)


def test_on_a_slow_link_the_heads_gradient_covers_the_last_sum():
    def check():
        pins = {"model.layers.*": WHOLE, "lm_head.weight": COLUMNS}
        model, reference = pair(lambda: llama(vocab_size=1000), (2,), pins=pins, hardware=SLOW_LINK)
        share, _ = train_both(model, reference, lambda step: text(step, rows=16), steps=2)
        events, wait = [], Pending.wait

        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                result = op(*args, **(kwargs or {}))
                if op.namespace == "c10d" or (op is torch.ops.aten.mm.default and result.shape == (500, 32)):
                    events.append("start" if op.namespace == "c10d" else "head")
                return result

        loss = model(**text(0, rows=16)).loss
        Pending.wait = lambda self: (events.append(self._kind), wait(self))[1]
        with Log():
            loss.backward()
        before, after = events[: events.index("head")], events[events.index("head") :]
        assert share < 0.55 and before[-1] == "start" and "all_reduce" in after and "all_reduce" not in before

    on_ranks(2, check)


def test_weights_are_gathered_ahead_only_where_their_own_products_hide_that():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    seconds = {
        (rows, overlap): autopar.make_plan(
            model, 2, torch.ones(rows, 256), strategy="zero1", outputs="sharded",
            hardware=dataclasses.replace(SLOW_LINK, overlap=overlap),
        ).step_seconds
        for rows in (2, 512)
        for overlap in (0, 0.8)
    }  # fmt: skip
    traffic = 8 * 256 * 256 * 4 / 1e6
    assert seconds[2, 0] - seconds[2, 0.8] < 0.05 * traffic
    assert seconds[512, 0] - seconds[512, 0.8] == pytest.approx(0.8 * traffic, rel=0.05)
