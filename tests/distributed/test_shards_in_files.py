"""A shard in a file is never taken for the whole tensor."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import adamw, assert_same_state, on_ranks, pair
from twins import STRATEGIES, Tagger, assert_same_values, backward, run_on_both

import autopar
from autopar import AutoparError


def trained_pair(strategy, build=Tagger):
    model, reference = pair(build, strategy=strategy)
    run_on_both(backward, model, reference)
    return model, reference


def scramble(model):
    for p in model.parameters():
        p.data.add_(1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_torch_save_gives_whole_tensors_or_each_ranks_own_shards(strategy, tmp_path):
    def check():
        model, reference = trained_pair(strategy)
        optimizers = adamw(model), adamw(reference)
        for optimizer in optimizers:
            optimizer.step()
        own = tmp_path / f"{dist.get_rank()}.pt"
        torch.save({"model": model.state_dict(), "optimizer": optimizers[0].state_dict()}, own)
        torch.save(model.state_dict(), own.with_suffix(".bin"))
        dist.barrier()
        first = torch.load(tmp_path / "0.pt")
        if strategy == "dp":
            scramble(model)
            model.load_state_dict(first["model"])
        else:
            with pytest.raises(AutoparError, match="only the shard that rank 0 of 2 had"):
                model.load_state_dict(first["model"])
            with pytest.raises(AutoparError, match="shard"):
                autopar.load(tmp_path / "0.bin", model)
            optimizers[0].load_state_dict(first["optimizer"])
            with pytest.raises(AutoparError, match="only the shard that rank 0 of 2 had"):
                optimizers[0].step()
        assert_same_state(model, reference)
        scramble(model)
        saved = torch.load(own)
        model.load_state_dict(saved["model"])
        optimizers[0].load_state_dict(saved["optimizer"])
        for optimizer in optimizers:
            optimizer.step()
        assert_same_state(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_torchs_async_save_writes_the_whole_model(strategy, tmp_path):
    def check():
        model, reference = trained_pair(strategy)
        future = dcp.async_save(model.state_dict(), checkpoint_id=tmp_path)
        scramble(model)
        future.result()
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_same_state(model, reference)
        return reference.state_dict()

    expected = on_ranks(2, check)[0]
    loaded = Tagger().state_dict()
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert_same_values(loaded, expected)


def test_a_second_model_in_extra_comes_back_whole(tmp_path):
    def write():
        model, _ = trained_pair("dp")
        others = {strategy: trained_pair(strategy) for strategy in STRATEGIES}
        autopar.save(tmp_path, model, extra={name: other.state_dict() for name, (other, _) in others.items()})

    def read():
        model, reference = pair(Tagger, strategy="zero3")
        for entries in autopar.load(tmp_path, model).values():
            scramble(model)
            model.load_state_dict(entries)
            assert_same_state(model, reference)

    on_ranks(2, write)
    on_ranks(3, read)


def test_the_newer_of_an_export_and_a_checkpoint_is_loaded(tmp_path):
    def check():
        model, reference = trained_pair("zero3")
        optimizer = adamw(model)
        for first, second in ((autopar.save, autopar.export), (autopar.export, autopar.save)):
            first(tmp_path, model)
            run_on_both(scramble, model, reference)
            second(tmp_path, model)
            for file in tmp_path.iterdir():  # as a copy would leave them
                os.utime(file, (1e9, 1e9))
            scramble(model)
            autopar.load(tmp_path, model)
            assert_same_state(model, reference)
        autopar.save(tmp_path, model, optimizer)
        autopar.export(tmp_path, model)
        autopar.load(tmp_path, model, optimizer)
        scramble(model)
        autopar.export(tmp_path, model)
        with pytest.raises(AutoparError, match="other weights that are newer"):
            autopar.load(tmp_path, model, optimizer)

    on_ranks(2, check)


def test_extra_state_may_change_its_size(tmp_path):
    class Remembering(Tagger):
        seen = torch.zeros(0)

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    def check():
        model, _ = trained_pair("1d", Remembering)
        model.seen = torch.arange(5.0)
        autopar.save(tmp_path, model)
        model.seen = torch.zeros(2)
        autopar.load(tmp_path, model)
        assert model.seen.tolist() == [0, 1, 2, 3, 4]

    on_ranks(2, check)
