"""Where the host waits for the device in a steady step with clipping. `pytest -s` prints the table in docs/gpus.md."""

import collections
import math
from functools import partial

import host_cuda
import pytest
import torch
import torch.distributed as dist
from harness import adamw, on_ranks, slow
from mixtures import olmoe
from models import chat, llama, text
from sixteen_bits import go_back, on_card, pair_on_card
from twins import Tagger, tokens

import autopar

pytestmark = pytest.mark.cuda
LAYERS = 2
NONE, MASK = {}, {"survey.py:_to_host": 1}
COUNTS = {"dispatch.py:_everyones_counts": LAYERS}
ENDS = {"experts.py:experts": LAYERS}
OFFLOAD = {"copies.py:finish": 1, "reductions.py:to_scalars": 1}
# For each: the mesh, the options, and the syncs by their callers on a dense and on a padded batch.
CASES = {
    "dp": ((2,), {"strategy": "dp"}, NONE, MASK),
    "zero1": ((2,), {"strategy": "zero1"}, NONE, MASK),
    "zero2": ((2,), {"strategy": "zero2"}, NONE, MASK),
    "zero3": ((2,), {"strategy": "zero3"}, NONE, MASK),
    "1d": ((2,), {"strategy": "1d"}, NONE, MASK),
    "sp": ((2,), {"strategy": "sp"}, NONE, MASK),
    "cp": ((2,), {"strategy": "cp"}, NONE, MASK),
    "2d": ((2, 2), {"strategy": "2d"}, NONE, MASK),
    "2.5d": ((2, 2, 2), {"strategy": "2.5d"}, NONE, MASK),
    "auto": ((2,), {}, NONE, MASK),
    "pipeline": ((2,), {"strategy": "pipeline"}, NONE, MASK),
    "accumulation": ((2,), {"strategy": "zero3", "accumulation": 2}, NONE, MASK),
    "recompute and compile": ((2,), {"strategy": "zero3", "recompute": True, "compile": True}, NONE, MASK),
    "local": ((2,), {"strategy": "zero3", "batch": "local"}, NONE, MASK),
    "offload": ((2,), {"strategy": "zero3", "offload": True}, OFFLOAD, OFFLOAD | MASK),
    "experts, dp": ((2,), {"strategy": "dp"}, NONE, MASK),
    "experts, ep": ((2,), {"strategy": "ep"}, COUNTS, COUNTS | MASK),
    "experts on an A100, dp": ((2,), {"strategy": "dp"}, ENDS, ENDS | MASK),
    "experts on an A100, ep": ((2,), {"strategy": "ep"}, COUNTS, COUNTS | MASK),
}
BY_DEFAULT = ("zero3", "cp", "pipeline", "local", "offload", "experts on an A100, dp")


def syncs_of_a_step(name, make_batch):
    """The batch is on the device already, which is the worse case."""
    mesh, options, *_ = CASES[name]
    if "A100" in name:
        host_cuda.pretend_card("NVIDIA A100-SXM4-80GB", 8, 0)
    sizes = {"num_hidden_layers": LAYERS, "use_cache": False}
    model = autopar.autoparallelize(
        olmoe(**sizes).bfloat16() if "experts" in name else llama(**sizes), mesh, hardware="h100", **options
    )
    optimizer = adamw(model, fused=True)
    for step in range(4):
        batch = on_card(make_batch(step))
        with host_cuda.recording_waits() as waits:
            go_back(model, batch, torch.bfloat16)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return dict(collections.Counter(wait.caller for wait in waits if wait.is_sync))


@pytest.mark.parametrize("name", [name if name in BY_DEFAULT else slow(name) for name in CASES])
def test_a_steady_step_syncs_only_where_it_has_to(name):
    def check():
        return [syncs_of_a_step(name, each) for each in (partial(text, padded=False), partial(chat, rows=8))]

    mesh, _, *expected = CASES[name]
    everyone = on_ranks(math.prod(mesh), check, timeout=300)
    print(f"\n| {name} |", *(f"{sum(syncs.values())} |" for syncs in everyone[0]))
    assert all(syncs == expected for syncs in everyone), everyone


def test_a_rank_that_reads_alone_after_a_step_is_told_so_at_once():
    """The backward pass has run on autograd's own thread, and the other rank's script waits in a barrier."""

    def check():
        model = pair_on_card(Tagger, strategy="zero3", timeout=60)[0]
        for _ in range(3):
            model(*tokens()).backward()
        if dist.get_rank() == 0:
            with pytest.raises(autopar.AutoparError, match=r"torch\.distributed\.barrier"):
                autopar.full_state_dict(model)
        dist.barrier()

    on_ranks(2, check, timeout=50)


def test_ranks_that_have_run_ahead_with_other_inputs_recover():
    """Without the model of NCCL, for which a cancelled collective is a fault."""

    def check():
        model, reference = pair_on_card(Tagger, strategy="zero3", timeout=30)
        for _ in range(3):
            model(*on_card(tokens())).backward()
        with pytest.raises(autopar.AutoparError, match="other values for"):
            model(*on_card(tokens(dist.get_rank()))).backward()
        torch.testing.assert_close(model(*on_card(tokens())), reference(*on_card(tokens())))

    autopar.launch(check, 2, timeout=60)
