"""Log-probabilities, entropies and divergences are fused with the head, however a script spells them."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from harness import Memory, Meter, assert_close, assert_same_gradients, on_ranks, pair, slow
from packing import outcome
from torch import nn

import autopar
from autopar.cost.presets import PRESETS
from autopar.passes.optimize.head_scores import TITLE

CLASSES, ROWS, LENGTH = 300, 24, 101
SLOW_CORE = dataclasses.replace(PRESETS["cpu"], flops=1e7, half_flops=1e7)  # on which a tiny head is worth chunks


def chosen(scores, ids):
    return scores.gather(-1, ids[..., None]).squeeze(-1)


def entropy(logits):
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def jensen_shannon(logits, teacher):
    ours, theirs = logits.log_softmax(-1), teacher.log_softmax(-1)
    mixed = torch.logaddexp(ours, theirs) - 0.6931
    return (ours.exp() * (ours - mixed) + theirs.exp() * (theirs - mixed)).sum(-1) / 2


SCORES = {
    "gathered": lambda x, teacher, ids: chosen((x / 0.7).log_softmax(-1), ids),
    "less its log-sum": lambda x, teacher, ids: chosen(x, ids) - x.logsumexp(-1),
    "cross-entropy": lambda x, teacher, ids: (
        F.cross_entropy(x.flatten(0, 1), ids.flatten(), reduction="none").view_as(ids).exp()
    ),
    "capped, with entropy": lambda x, teacher, ids: chosen((x := 3 * (x / 3).tanh()).log_softmax(-1), ids) + entropy(x),
    "some classes": lambda x, teacher, ids: chosen(x[..., :250].float().log_softmax(-1), ids) * (x.argmax(-1) != ids),
    "normalized by hand": lambda x, teacher, ids: chosen(x - x.logsumexp(-1).unsqueeze(-1), ids),
    "divergence": lambda x, teacher, ids: F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1),
    "both divergences": lambda x, teacher, ids: jensen_shannon(x, teacher),
}


class Student(nn.Module):
    def __init__(self, score):
        super().__init__()
        self.table, self.head, self.score = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES), score
        self.teacher = nn.Sequential(nn.Embedding(CLASSES, 12), nn.Linear(12, CLASSES, bias=False)).requires_grad_(
            False
        )

    def forward(self, ids, weights):
        with torch.no_grad():
            teacher = self.teacher(ids)
        return (self.score(self.head(self.table(ids))[:, :-1], teacher[:, :-1], ids[:, 1:]) * weights).mean()


def batch(step):
    generator = torch.Generator().manual_seed(step)
    weights = torch.rand(ROWS, LENGTH + step - 1, generator=generator)
    return torch.randint(250, (ROWS, LENGTH + step), generator=generator), weights * (weights > 0.5)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"strategy": "zero3"}),
        slow(1, {"recompute": True}),
        slow(2, {"strategy": "1d"}),
        slow(1, {"accumulation": 2}),
    ],
)
def test_scores_never_hold_all_logits(ranks, options):
    def check():
        for name, score in SCORES.items():
            model, reference = pair(lambda: Student(score), (ranks,), hardware=SLOW_CORE, **options)  # noqa: B023
            for step in range(3 if name == "gathered" else 1):
                autopar.train_step(model, *batch(step))
                model.zero_grad(), reference.zero_grad()
                with Memory() as memory, Meter() as ours:
                    loss = autopar.train_step(model, *batch(step))
                with Meter() as theirs:
                    (expected := reference(*batch(step))).backward()
                assert_close(loss, expected, name)
                assert_same_gradients(model, reference)
            assert ours.flops * ranks < 0.8 * theirs.flops, name  # half are live, and backward repeats the heads
            if options.get("strategy") != "1d":  # that splits the classes
                assert outcome(model, TITLE).applied, name
                assert max(shape[0] for shape in memory.shapes if shape[1:][-1:] == (CLASSES,)) < 2 * 128, name

    on_ranks(ranks, check)


def test_fused_scores_have_second_derivatives():
    def check():
        model, reference = pair(lambda: Student(SCORES["capped, with entropy"]), (1,), hardware=SLOW_CORE)
        for each in (model, reference):
            (grad,) = torch.autograd.grad(each(*batch(0)), each.head.weight, create_graph=True)
            grad.square().sum().backward()
        assert_same_gradients(model, reference)
        assert outcome(model, TITLE).applied

    on_ranks(1, check)
