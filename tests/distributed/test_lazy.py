"""Models that are built without allocating."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from common import build_both
from harness import Memory, on_ranks, slow, train_both, whole
from models import gpt2, llama, text, vit
from torch import nn

import autopar


def xavier():
    layers = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Linear(5, 3))
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
    return layers


class Crafty(nn.Module):
    """A constructor with code of its own."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.twin = copy.deepcopy(self.first)
        self.first.weight.data[1:3].normal_().mul_(self.twin.bias.data)
        self.first.bias.data = torch.randn(6).exp() + torch.tensor([1.0, 2, 3, 4, 5, 6])
        self.rnn, self.table = nn.GRU(4, 4), nn.Embedding(7, 4, padding_idx=2)
        nn.init.orthogonal_(self.rnn.weight_hh_l0)
        nn.init.trunc_normal_(self.rnn.weight_ih_l0, a=-0.5, b=0.5)
        nn.init.eye_(self.twin.weight)
        with torch.random.fork_rng():
            for name in ("same", "again"):
                torch.manual_seed(5)
                setattr(self, name, nn.Parameter(torch.rand(3, 2).t_()))
        self.own = nn.Parameter(torch.randn(5, generator=torch.Generator().manual_seed(1)))
        self.rates = [x.item() for x in torch.linspace(0, 1, 3)] + torch.rand(2).tolist()
        self.register_buffer("order", torch.randperm(9).unsqueeze_(0))
        self.register_buffer("chosen", (torch.rand(9) > 0.5).nonzero(), persistent=False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)).double()
        torch.rand(3)


def tensors_of(model):
    return {**model.state_dict(), **dict(model.named_buffers())}


def assert_same_bits(model, reference):
    actual, expected = tensors_of(model), tensors_of(reference)
    assert list(actual) == list(expected)
    for name in expected:
        assert torch.equal(whole(actual[name]).cpu(), expected[name]) and actual[name].dtype == expected[name].dtype, (
            name
        )


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2,), {"strategy": "dp"}),
        ((3,), {"strategy": "zero3", "recompute": True}),
        ((2,), {"strategy": "1d"}),
        slow((2, 2), {"strategy": "2d"}),
        slow((2, 2, 2), {"strategy": "2.5d"}),
    ],
    ids=str,
)
def test_lazy_weights_have_the_bits_of_plain_construction(mesh, options):
    def check():
        for build, example in [
            (xavier, (torch.ones(8, 3),)),
            (gpt2, text(0)),
            (llama, None),
            (vit, None),
            (Crafty, None),
        ]:
            # Crafty's shapes depend on its seed.
            model, reference, afterwards = build_both(build, 33 + dist.get_rank() * (build is not Crafty))
            autopar.autoparallelize(model, mesh, example, **options)
            assert torch.equal(torch.get_rng_state(), afterwards)
            assert_same_bits(model, reference)
            assert getattr(model, "rates", None) == getattr(reference, "rates", None)

    on_ranks(math.prod(mesh), check)


def test_a_lazy_model_allocates_nothing_and_then_its_shards_and_one_tensor():
    def check():
        build = partial(vit, hidden_size=128, intermediate_size=512, num_hidden_layers=6)
        with Memory() as memory:
            with autopar.lazy_init():
                model = build()
            assert memory.peak < 20_000
        size = sum(p.nbytes for p in model.parameters())
        autopar.autoparallelize(model, strategy="zero3")
        assert sum(p.to_local().untyped_storage().nbytes() for p in model.parameters()) < 0.26 * size

    on_ranks(4, check)


def test_a_lazy_model_stays_tied_and_trains():
    def check():
        model, reference, _ = build_both(partial(llama, tie_word_embeddings=True))
        autopar.autoparallelize(model, strategy="1d")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        train_both(model, reference, text)

    on_ranks(2, check)


def test_changes_after_construction_and_a_second_model_count():
    def check():
        results = []
        for context in (autopar.lazy_init, torch.enable_grad):
            torch.manual_seed(0)
            with context():
                first, second = xavier(), xavier()
            nn.init.uniform_(first[0].bias)
            results.append((first.bfloat16(), second))
        for model, reference in zip(*results, strict=True):
            assert_same_bits(autopar.autoparallelize(model), reference)

    on_ranks(1, check)


def test_loading_skips_the_initialisation(tmp_path):
    reference = llama(tie_word_embeddings=True)
    reference.save_pretrained(tmp_path)

    def check():
        with autopar.lazy_init():
            model = llama(tie_word_embeddings=True)
        with torch.profiler.profile() as profile:
            autopar.load(tmp_path, model)
            autopar.autoparallelize(model, strategy="zero3")
        assert not {"aten::normal_", "aten::uniform_"} & {event.name for event in profile.events()}
        assert_same_bits(model, reference)

    on_ranks(2, check)


@pytest.mark.parametrize("load_first", [False, True])
def test_a_meta_model_loads_and_names_what_was_never_set(load_first, tmp_path):
    references = gpt2(), llama()
    for number, reference in enumerate(references):
        reference.save_pretrained(tmp_path / str(number))

    def check():
        with torch.device("meta"):
            models = gpt2(), llama()
        for number, model in enumerate(models):
            if load_first:
                autopar.load(tmp_path / str(number), model)
            autopar.autoparallelize(model, strategy="1d")
            if not load_first:
                with pytest.raises(autopar.AutoparError, match=r"nothing has set their values: \w+\.\w+\.weight"):
                    model(**text(0))
                autopar.load(tmp_path / str(number), model)
        train_both(models[0], references[0], text, steps=1)
        with pytest.raises(autopar.AutoparError, match=r"values: model\.rotary_emb\.inv_freq.*lazy_init"):
            models[1](**text(0))

    on_ranks(2, check)


def test_only_the_first_rank_needs_values():
    def check():
        torch.manual_seed(0)
        reference = llama()
        with torch.device("meta"):
            model = llama() if dist.get_rank() else copy.deepcopy(reference)
        assert_same_bits(autopar.autoparallelize(model, strategy="zero3"), reference)

    on_ranks(2, check)
