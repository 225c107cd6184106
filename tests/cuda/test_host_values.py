"""A model on a GPU may keep some of its values on the host."""

import pytest
import torch
from harness import assert_close, assert_same_gradients, on_ranks
from models import Lambda
from sixteen_bits import pair_on_card
from torch import nn
from torch.nn.utils import rnn

import autopar

pytestmark = pytest.mark.cuda


def with_lengths(self, x, lengths):
    packed = rnn.pack_padded_sequence(self.first(x), lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0].square().mean()


def with_lengths_in_python(self, x, lengths):
    return with_lengths(self, x * (1 if self.first.bias.sum() < 9 else 2), lengths)


def with_a_loss_on_the_host(self, x, lengths):
    return self.rnn(self.first(x))[0].cpu().softmax(0).square().sum(-1).mean()


def test_values_on_the_host():
    def check():
        for forward in (with_lengths, with_lengths_in_python, with_a_loss_on_the_host):
            build = lambda f=forward: Lambda(f, first=nn.Linear(4, 4), rnn=nn.GRU(4, 4, batch_first=True))  # noqa: E731
            model, reference = pair_on_card(build, strategy="dp")
            batch = torch.arange(96.0).view(4, 6, 4).sin().cuda(), torch.tensor([3, 6, 2, 5])
            losses = [each(*batch) for each in (model, reference)]
            torch.autograd.backward(losses)
            assert_close(*losses)
            assert losses[0].device == losses[1].device
            assert_same_gradients(model, reference)
            plan = autopar.get_plan(model)
            assert bool(plan.breaks) == (forward is with_lengths_in_python) and plan.wire_bytes > 0

    on_ranks(2, check)
