"""Bad input gets a clear error on every rank, and leaves the model usable."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks, pair, train_both
from models import Lambda, llama, text
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import autopar
from autopar import AutoparError


def test_ranks_with_different_batches_are_pointed_to_per_rank():
    def check():
        rank = dist.get_rank()
        model, reference = pair(llama, 2, strategy="dp")
        train_both(model, reference, text, steps=1)
        swapped = {name: x.roll(rank, 0) for name, x in text(0).items()}
        for batch in (text(rank), swapped, text(0, rows=4 + rank), text(0, padded=bool(rank))):
            with pytest.raises(AutoparError, match='batch="per_rank"'):
                model(**batch)
        with pytest.raises(AutoparError, match="same train and grad mode"), torch.set_grad_enabled(bool(rank)):
            model(**text(0))
        train_both(model, reference, text, steps=1)

        model, _ = pair(llama, 2, batch="per_rank")
        with pytest.raises(AutoparError, match="pad every rank"):
            model(**text(0, length=8 + rank))

    on_ranks(2, check)


def test_bad_options_are_named():
    def check():
        model = llama()
        for mesh, options, message in [
            ((4,), {}, "4 devices, but 2 rank"),
            ((2, 0), {}, "positive sizes"),
            (2, {"strategy": "tp"}, "Unknown strategy 'tp'.*dp.*1d"),
            ((2,), {"strategy": ("dp", "1d")}, "takes 2 axes"),
            (2, {"output": "full"}, "Unknown option 'output'"),
            (2, {"outputs": "all"}, "'auto', 'full', 'sharded'"),
            (2, {"hardware": "z80"}, "Unknown hardware"),
            (2, {"pins": {"*": [Shard(0)]}}, "need the mesh's shape"),
            ((2,), {"pins": {"lm_head.wieght": [Shard(0)]}}, "matches no parameter.*lm_head.weight"),
            ((2,), {"pins": {"*norm.weight": [Shard(1)]}}, "cannot hold for model.layers.0.input_layernorm"),
            ((2,), {"strategy": ["dp", "1d"][dist.get_rank()]}, "differ in the option strategy"),
        ]:
            with pytest.raises(AutoparError, match=message):
                autopar.autoparallelize(model, mesh, **options)
        with pytest.raises(AutoparError, match="differ in weight"):
            autopar.autoparallelize(nn.Linear(2, 2 + dist.get_rank()))
        with pytest.raises(AutoparError, match="not been through"):
            autopar.get_plan(model)
        autopar.autoparallelize(model, 2)
        with pytest.raises(AutoparError, match="no plan yet"):
            autopar.get_plan(model)
        with pytest.raises(AutoparError, match="already"):
            autopar.autoparallelize(model, 2)

    on_ranks(2, check)


def test_a_pin_that_cannot_hold_leaves_the_model_as_it_was():
    def check():
        model = Lambda(lambda self, x: x * self.weight.cumsum(0), weight=nn.Parameter(torch.ones(4)))
        with pytest.raises(AutoparError, match="pins on weight cannot hold"):
            autopar.autoparallelize(model, (2,), (torch.ones(4),), pins={"weight": [Shard(0)]})
        assert not isinstance(model.weight, DTensor) and model(torch.ones(4)).tolist() == [1, 2, 3, 4]

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", ["dp", "1d"])
def test_an_index_outside_the_vocabulary_is_never_read_as_zeros(strategy):
    def check():
        model, reference = pair(llama, 2, strategy=strategy)
        for name in ("input_ids", "labels"):
            batch = text(0)
            batch[name][3, 1] = 101
            with pytest.raises(IndexError, match="101 is out of range"):
                model(**batch)
        train_both(model, reference, text, steps=1)

    on_ranks(2, check)


def test_a_capture_that_fails_on_one_rank_raises_on_all():
    def forward(self, x):
        if dist.get_rank() == 1:
            raise ValueError("only here")
        return self.layer(x)

    def check():
        model = autopar.autoparallelize(Lambda(forward, layer=nn.Linear(2, 2)))
        with pytest.raises(ValueError if dist.get_rank() else AutoparError, match="only here"):
            model(torch.ones(2))

    on_ranks(2, check)


def test_launch_returns_results_in_order():
    assert autopar.launch(lambda base: base + dist.get_rank(), 3, 10, timeout=60) == [10, 11, 12]


def test_launch_says_what_to_do_about_an_object_that_cannot_be_sent():
    lock = threading.Lock()
    with pytest.raises(AutoparError, match=r"cannot be sent to the ranks.*lock.*within the function"):
        autopar.launch(lambda: lock.locked(), 2, timeout=60)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: 1 / 0, "(?s)Rank 1 failed.*ZeroDivisionError"),
        (lambda: os._exit(3), "exit code 3"),
        (lambda: time.sleep(99), "did not finish"),
    ],
)
def test_launch_reports_a_failed_rank_and_ends_the_others(fail, message, tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 1:
            fail()
        dist.barrier()

    with pytest.raises(AutoparError, match=message):
        autopar.launch(work, 2, timeout=4)
    assert [os.path.exists(f"/proc/{file.name}") for file in tmp_path.iterdir()] == [False, False]
