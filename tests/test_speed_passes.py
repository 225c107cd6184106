"""The rewrites that only make a step faster: each does what it says, and changes no number."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Memory, assert_close, assert_same_gradients, on_ranks, pair, train_both
from models import Lambda, gpt2, llama, text
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.runtime.collectives import Pending

COLUMNS = [torch.distributed.tensor.Shard(0)]


def operators(model, *inputs):
    return autopar.make_plan(model, 2, inputs, strategy="dp").graph.code


@pytest.mark.parametrize(("factor", "fused"), [(0.044715, True), (0.045, False)])
def test_a_spelt_out_gelu_is_fused_only_with_its_own_constants(factor, fused):
    def gelu(x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + factor * torch.pow(x, 3.0))))

    assert ("aten.gelu" in operators(nn.Sequential(nn.Linear(4, 4), Lambda(gelu)), torch.ones(2, 4))) == fused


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


def test_the_gradient_takes_the_place_of_logits_that_nobody_kept():
    def check():
        model, reference = pair(lambda: gpt2(vocab_size=8000, n_embd=8, n_layer=1), 2, strategy="1d")
        batch, peaks = text(0, length=64), []
        expected = reference(**batch)
        (2 * expected.loss).backward()
        for keep, retain in [(True, False), (False, True), (False, False)]:
            model.zero_grad()
            out = model(**batch)
            loss, logits = out.loss, out.logits if keep else None
            del out
            if retain:
                loss.backward(retain_graph=True)
            with Memory() as memory:
                ((2 - retain) * loss).backward()
            assert_same_gradients(model, reference)
            if keep:
                assert_close(logits, expected.logits)
            peaks.append(memory.peak / (expected.logits.nbytes / 2))
        assert peaks[0] > 1 and max(peaks[1:]) < 0.5

    on_ranks(2, check)


def test_logits_that_another_operator_has_saved_are_left_alone():
    def build():
        return Lambda(lambda self, x, y: F.cross_entropy(self.head(x).tanh(), y), head=nn.Linear(4, 9))

    def check():
        batch = torch.linspace(-2, 2, 20).view(5, 4), torch.arange(5)
        for options in ({"strategy": "1d"}, {"strategy": "zero3", "recompute": True}):
            train_both(*pair(build, 2, **options), lambda step: batch, steps=2)

    on_ranks(2, check)
