"""The rewrites that only make a step faster: each does what it says, and changes no number."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from harness import Memory, adamw, assert_close, assert_same_gradients, on_ranks, pair, train_both
from models import Lambda, gpt2, llama, text
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.cost.hardware import PRESETS, Link
from autopar.runtime.collectives import Pending

COLUMNS = [torch.distributed.tensor.Shard(0)]
WHOLE = [torch.distributed.tensor.Replicate()]
SLOW_LINK = dataclasses.replace(PRESETS["cpu"], flops=1e8, inside=Link(1e-4, 1e6), overlap=0.8)
SLOW_CORE = dataclasses.replace(PRESETS["cpu"], flops=1e8, half_flops=1e8)  # so that tiny heads are worth chunks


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


def test_a_loss_reads_narrow_logits_without_their_copy_in_fp32():
    def check():
        model, reference = pair(lambda: llama(vocab_size=8000).bfloat16(), 2, strategy="1d")
        batch = text(0, length=64)
        (expected := reference(**batch).loss).backward()
        model(**batch)
        with Memory() as memory:
            loss = model(**batch).loss
            loss.backward()
        assert_close(loss, expected, tolerance=2e-3)
        assert_same_gradients(model, reference, tolerance=3e-2)
        assert memory.peak < 4 * 64 * 4000 * 4

    on_ranks(2, check)


class Tagger(nn.Module):
    def __init__(self, tied=False, flipped=False, **loss):
        super().__init__()
        self.table, self.head = nn.Embedding(1001, 8), nn.Linear(8, 1001)
        self.head.weight = self.table.weight if tied else self.head.weight
        self.flipped = nn.Parameter(self.head.weight.detach().T.contiguous()) if flipped else None
        self.loss = nn.CrossEntropyLoss(**loss)

    def forward(self, ids):
        x = self.table(ids).tanh()
        if self.flipped is None:
            logits = self.head(x)
        else:
            logits = torch.addmm(self.head.bias, x.flatten(0, 1), self.flipped).view(*ids.shape, -1)
        labels = (ids // 3).masked_fill(ids % 7 == 0, -100)
        return {"loss": self.loss(logits.flatten(0, 1).float(), labels.flatten()), "logits": logits}


def tokens(step):
    return (text(step, rows=7, length=401, vocabulary=1001)["input_ids"],)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"tied": True}, {"strategy": "1d"}),
        ({"flipped": True, "label_smoothing": 0.1, "weight": torch.linspace(1, 2, 1001)}, {"strategy": "1d"}),
        ({"reduction": "sum"}, {"strategy": "zero3", "recompute": True}),
    ],
    ids=["tied", "weighted", "recomputed"],
)
def test_a_fused_head_never_holds_all_its_logits(settings, options):
    def check():
        model, reference = pair(lambda: Tagger(**settings), 2, hardware=SLOW_CORE, **options)
        share, _ = train_both(model, reference, tokens, steps=2)
        with Memory() as memory:
            model(*tokens(0))["loss"].backward()
        logits = 7 * 401 * 1001 * 4
        assert share < 0.6 and max(memory.peak, autopar.get_plan(model).peak_bytes) < logits / 2 / 3

    on_ranks(2, check)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fused_heads_logits_are_made_when_read(ranks):
    def check():
        model, reference = pair(Tagger, ranks, strategy="1d", hardware=SLOW_CORE)
        late = []
        for each in (model, reference):
            out = each(*tokens(0))
            (3 * out["loss"]).backward(retain_graph=True)
            (out["loss"] + out["logits"].square().mean()).backward()
            late.append(each(*tokens(1))["logits"])
        assert_same_gradients(model, reference)
        adamw(model).step()
        assert "gathered when read" in repr(late[0]) and "head_loss" in autopar.get_plan(model).graph.code
        assert_close(*late)

    on_ranks(ranks, check)


def test_a_fused_head_under_autocast_and_with_a_frozen_weight():
    def check():
        model, reference = pair(Tagger, 2, strategy="1d", hardware=SLOW_CORE)
        for frozen in (False, True):
            for each in (model, reference):
                each.zero_grad()
                each.head.weight.requires_grad_(not frozen)
                with torch.autocast(each.head.bias.device.type, torch.bfloat16):
                    loss = each(*tokens(0))["loss"]
                loss.backward()
            assert "head_loss" in autopar.get_plan(model).graph.code
            assert_same_gradients(model, reference, tolerance=2e-2)

    on_ranks(2, check)


def test_a_loss_on_shifted_narrow_logits_serves_many_lengths():
    def forward(self, ids):
        logits = self.head(self.table(ids)).float()[:, :-1].contiguous()
        return F.cross_entropy(logits.transpose(1, 2), ids[:, 1:])

    def build():
        return Lambda(forward, table=nn.Embedding(101, 8), head=nn.Linear(8, 101)).bfloat16()

    def check():
        model, reference = pair(build, 2, strategy="1d")
        for length in (5, 8, 11):
            for each in (model, reference):
                each.zero_grad()
                each(text(0, length=length)["input_ids"]).backward()
            assert_same_gradients(model, reference, tolerance=2e-2)
            assert "_to_copy" not in autopar.get_plan(model).graph.code

    on_ranks(2, check)
