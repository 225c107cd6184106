"""Ranks that go different ways are all told what each was doing, and nothing hangs."""

import pytest
import torch
import torch.distributed as dist
from harness import assert_close, assert_same_gradients, on_ranks, pair
from models import Lambda
from torch import nn
from twins import STRATEGIES, VOCABULARY, Tagger, assert_split, backward, run_on_both, tokens

import autopar
from autopar import AutoparError


def trains_on(model, reference):
    for each in (model, reference):
        each.train().zero_grad()
    run_on_both(backward, model, reference)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_call_on_one_rank_is_an_error_on_all(strategy, tmp_path):
    def evaluate(model):
        with torch.no_grad():
            model.eval()(*tokens(5))

    def check():
        model, reference = pair(Tagger, strategy=strategy)
        trains_on(model, reference)
        loss = model(*tokens())
        with pytest.raises(
            AutoparError, match=r"rank 0 is running backward.*rank 1 is calling the model in train mode"
        ):
            model(*tokens(1)) if dist.get_rank() else loss.backward()
        trains_on(model, reference)
        for alone, doing in [
            (lambda model: autopar.save(tmp_path / "saved", model), "autopar.save"),
            (lambda model: autopar.export(tmp_path / "exported", model), "autopar.export"),
            (autopar.full_state_dict, "autopar.full_state_dict"),
            (evaluate, "the model in eval mode under no_grad"),
        ]:
            with pytest.raises(AutoparError, match=f"different calls: rank 0 is calling {doing}.*on every rank"):
                backward(model) if dist.get_rank() else alone(model)
            trains_on(model, reference)
        assert not [*tmp_path.iterdir()]
        assert_split(model, strategy)

    on_ranks(2, check)


def test_a_lone_save_does_not_wait_for_a_rank_that_is_at_a_barrier_or_has_finished(tmp_path):
    def check():
        model, reference = pair(Tagger, strategy="zero3")
        trains_on(model, reference)
        if dist.get_rank() == 0:
            with pytest.raises(AutoparError, match=r"rank 1 is in torch\.distributed\.barrier.*on every rank"):
                autopar.save(tmp_path, model)
        dist.barrier()
        trains_on(model, reference)
        if dist.get_rank() == 0:
            with pytest.raises(AutoparError, match="rank 1 is at the end of its script"):
                autopar.save(tmp_path, model)

    on_ranks(2, check, timeout=30)


def test_ranks_that_go_back_through_different_calls_or_models_are_told():
    def check():
        (model, reference), (other, _) = pair(Tagger, strategy="dp"), pair(Tagger, strategy="dp")
        losses = [model(*tokens(step)) for step in range(2)]
        with pytest.raises(AutoparError, match="of different calls of the model"):
            losses[dist.get_rank()].backward()
        backward(other)
        with pytest.raises(AutoparError, match="different models"):
            backward([model, other][dist.get_rank()])
        trains_on(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_exception_that_every_rank_catches_leaves_the_model_usable(strategy):
    def fail(grad):
        raise MemoryError("in backward")

    def check():
        model, reference = pair(Tagger, strategy=strategy)
        trains_on(model, reference)
        for run in (model, lambda *batch: autopar.train_step(model, *batch)):
            for position in (0, 1):
                batch = tokens()
                batch[position][3, 1] = VOCABULARY
                with pytest.raises(IndexError):
                    run(*batch)
                trains_on(model, reference)
        with model.head.weight.register_hook(fail), pytest.raises(MemoryError):
            backward(model)
        trains_on(model, reference)

    on_ranks(2, check, timeout=40)


@pytest.mark.parametrize("strategy", ["dp", "zero3"])
def test_an_exception_on_one_rank_frees_the_others(strategy):
    failing = []

    class Fails(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if failing and type(grad) is torch.Tensor and dist.get_rank() == 1:
                raise MemoryError("only here")
            return grad

    class Model(Tagger):
        def forward(self, ids, labels):
            return self.head(Fails.apply(self.blocks(self.embedding(ids)))).square().mean()

    def check():
        model, reference = pair(Model, strategy=strategy)
        trains_on(model, reference)
        failing.append(True)
        with pytest.raises(
            MemoryError if dist.get_rank() else AutoparError, match=r"only here|ended its backward pass"
        ):
            backward(model)
        failing.clear()
        trains_on(model, reference)

    on_ranks(2, check, timeout=40)


@pytest.mark.parametrize("strategy", ["dp", "zero3", "1d"])
def test_per_rank_refuses_to_join_sequences(strategy):
    def check():
        torch.manual_seed(dist.get_rank())
        x = torch.randn(5, 3, 8)
        for layer in (nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), nn.LSTM(8, 8)):
            model = autopar.autoparallelize(layer, strategy=strategy, batch="per_rank")
            with pytest.raises(AutoparError, match=r"is not the batch.*batch_first=True"):
                model(x)
        build = lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)  # noqa: E731
        model, reference = pair(build, strategy=strategy, batch="per_rank")
        assert_close(model(x), reference(x))

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_per_rank_joins_rows_and_not_what_is_merely_as_long(strategy):
    def loss(self, x, labels, weights, mask):
        return nn.functional.cross_entropy(self.layers(x * mask), labels, weight=weights)

    def check():
        build = lambda: Lambda(loss, layers=nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)))  # noqa: E731
        model, reference = pair(build, strategy=strategy, batch="per_rank")
        torch.manual_seed(0)
        x, weights, mask = torch.randn(8, 6), torch.rand(4), torch.ones(8, 6)
        mine = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
        for labels in (torch.randint(4, (8,)), torch.arange(8) % 4):  # the second are equal on both ranks
            losses = model(x[mine], labels[mine], weights, mask[mine]), reference(x, labels, weights, mask)
            assert_close(*losses)
            sum(losses).backward()
        assert_same_gradients(model, reference)

    on_ranks(2, check)
