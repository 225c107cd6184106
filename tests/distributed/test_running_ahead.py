"""On NCCL's code path a steady step is queued without a wait, and ranks that differ still change no weight."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import adamw, assert_close, assert_same_state, pair, slow
from models import Lambda, llama, text
from nccl_model import under_nccl_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from twins import Tagger, assert_split, backward, run_on_both, tokens

import autopar
from autopar import AutoparError
from autopar.engine.engine import engine_of
from autopar.planner.packing import Packer
from autopar.runtime.comm.input_checksum import InputChecksum
from autopar.runtime.comm.wire import Wire

aten = torch.ops.aten


def natively(count, fn):
    """Without the model of NCCL, for which a cancelled collective is a fault."""
    with mock.patch.dict("os.environ", AUTOPAR_COLLECTIVES="native"):
        return autopar.launch(fn, count, timeout=120)


class Events(TorchDispatchMode):
    """Lists the work that a GPU would be given, and all that would make its host wait."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags} and op != aten.index.Tensor:
            self.log.append("sync")
        elif op.overloadpacket in (aten.mm, aten.addmm):
            self.log.append("work")
        return op(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def watching(self):
        log, collect = self.log, Wire.collect

        def noting(name, real):
            return lambda *args, **kwargs: log.append(name) or real(*args, **kwargs)

        def matches(checksum):
            """gloo needs the answer before the next collective. NCCL reads it once all work is queued."""
            return checksum.queue() or True

        with contextlib.ExitStack() as stack:
            for name in ("tolist", "numpy"):
                stack.enter_context(mock.patch.object(torch.Tensor, name, noting("sync", getattr(torch.Tensor, name))))
            stack.enter_context(mock.patch.object(Wire, "collect", noting("message", collect)))
            stack.enter_context(mock.patch.object(InputChecksum, "matches", property(matches)))
            stack.enter_context(mock.patch("autopar.runtime.rng.peek_seed", lambda: 0))  # it reads the host's generator
            stack.enter_context(mock.patch.object(Wire, "has_arrived", lambda self: False))  # for the watchdog
            stack.enter_context(mock.patch.object(Packer, "_is_sparse_batch", lambda *_: False))  # of the host's copies
            stack.enter_context(mock.patch("autopar.runtime.params.operators._number", lambda x: None))  # as on a GPU
            yield stack.enter_context(self)


CASES = [{"strategy": "zero3", "offload": True}, {"strategy": "1d"}, {"strategy": "pipeline", "microbatches": 2}]
MORE_CASES = [{"strategy": name} for name in ("dp", "zero1", "sp", "cp", "auto")] + [{"accumulation": 2}]


@pytest.mark.parametrize("options", [*CASES, *map(slow, MORE_CASES)], ids=str)
def test_a_steady_step_is_queued_with_no_sync_and_no_blocking_message(options):
    def check():
        model, logs = pair(lambda: llama(attention_dropout=0.1, use_cache=False), **options)[0], []
        optimizer = adamw(model)
        for step in range(4):
            batch = text(step, padded=False)
            with Events().watching() as events:
                if step % 2 and "microbatches" not in options and "accumulation" not in options:
                    model(**batch).loss.backward()
                else:
                    autopar.train_step(model, **batch)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            logs.append([name for name, _ in itertools.groupby(events.log)])
        return logs

    for logs in under_nccl_model(2, check):
        assert logs[0][0] in ("sync", "message")
        assert logs[3] == ["work", "message"], logs


def steady(strategy="zero3", build=Tagger):
    model, reference = pair(build, strategy=strategy, timeout=30)
    for _ in range(2):
        run_on_both(backward, model, reference)
    return model, reference


def trains_on(model, reference):
    assert_same_state(model, reference)
    for each in (model, reference):
        each.train().zero_grad()
    for _ in range(2):
        run_on_both(backward, model, reference)


@pytest.mark.parametrize("strategy", ["zero3", slow("dp"), slow("1d"), slow("pipeline")])
def test_a_mismatch_is_an_error_on_all_ranks_before_any_weight_changes(strategy, tmp_path):
    def check():
        (model, reference), (other, _), me = steady(strategy), steady(strategy), dist.get_rank()
        for each in (model, reference):
            for rows in (5, 6):  # the graph now takes any number of rows
                each(*tokens(rows=rows)).backward()
        optimizer = adamw(model)

        def step(each, *batch):
            each(*batch).backward()
            optimizer.step()

        for mistake, message in [
            (lambda: step(model, *tokens(me)), "other values for"),
            (lambda: step(model, *tokens(rows=5 + me)), r"different inputs.*\(5, 3\).*\(6, 3\)"),
            (lambda: step([model, other][me], *tokens()), "different models"),
            (lambda: step(model, *tokens()) if me else autopar.save(tmp_path, model), "different calls.*autopar.save"),
            (lambda: step(model.train(bool(me)), *tokens()), "different calls.*eval mode"),
        ]:
            with pytest.raises(AutoparError, match=message):
                mistake()
            trains_on(model, reference)
        assert_split(model, strategy)

    natively(2, check)


def test_the_last_check_before_a_weight_changes_holds_where_nothing_has_waited():
    """As on NCCL, where no collective stops the host."""

    def check():
        model, reference = steady("dp")
        with mock.patch.object(type(engine_of(model).world), "queue_input_checksums", lambda self: None):
            for write in (lambda _: adamw(model).step(), lambda _: model.head.bias.data.zero_(), torch.Tensor.backward):
                loss = model(*tokens(dist.get_rank()))
                with pytest.raises(AutoparError, match="other values for"):
                    write(loss)
                assert_same_state(model, reference)

    natively(2, check)


def test_a_rank_that_reads_alone_does_not_disturb_one_that_has_run_ahead():
    def check():
        model, reference = steady()
        if dist.get_rank() == 0:
            with pytest.raises(AutoparError, match="read on only some ranks"):
                model.head.weight.full_tensor()
        run_on_both(backward, model, reference)

    natively(2, check)


def test_ranks_share_one_seed_however_the_script_draws():
    def forward(self, x):
        noise = torch.rand(4)
        return self.layer(x * noise).square().mean(), noise

    def check():
        model = pair(lambda: Lambda(forward, layer=nn.Linear(4, 4)), strategy="dp")[0]
        torch.manual_seed(99 + dist.get_rank())
        drawn, x = [], torch.ones(2, 4)
        for step in range(12):
            if step in (4, 10):
                torch.manual_seed(dist.get_rank())
            if step == 6 + dist.get_rank():
                torch.rand(1)
            model.zero_grad()
            loss, noise = checkpoint(model, x, use_reentrant=False) if step == 8 else model(x)
            loss.backward()
            drawn.append(tuple(noise.tolist()))
        return drawn

    first, second = under_nccl_model(2, check)
    assert first == second and first[4:6] == first[10:] and len({*first[:10]}) == 10


def test_a_ranks_own_rows_are_not_read_again_once_they_have_differed():
    def check():
        model, reference = pair(Tagger, strategy="dp", batch="per_rank")
        for step in range(3):
            with Events().watching() as events:
                loss = model(*(x.chunk(2)[dist.get_rank()] for x in tokens(step)))
            assert_close(loss, reference(*tokens(step)))
        return events.log

    for log in under_nccl_model(2, check):
        assert "work" in log and "sync" not in log
