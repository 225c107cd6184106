"""The jobs behind the saved files. The models are those of release 1, and a mixture of experts."""

import sys
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parents[1] / "release-1"))
from released import Case, filled, llama, net, tokens

FILES = Path(__file__).resolve().parent / "files"


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=62, num_hidden_layers=1, num_local_experts=4, use_cache=False, **sizes
    )
    return filled(transformers.MixtralForCausalLM(config))


def mostly_padding(step=0):
    batch = tokens(step, length=32)
    mask = (torch.arange(32) < torch.tensor([[32], [9], [5], [12]])).long()
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def with_frozen_table():
    model = net(blocks=1)
    model.table.requires_grad_(False)
    return model


# Each comes from `get_plan` after `train_step`, for a profile of a slow core.
PLANS = {
    "auto": Case(net, tokens, (2,), {"optimizer": "sgd"}),
    "packed": Case(llama, mostly_padding, (2,), {"strategy": "zero3"}),
    "accumulated": Case(net, tokens, (2,), {"strategy": "dp", "accumulation": 2}),
    "zero-bubble": Case(lambda: net(blocks=4), tokens, (2,), {"strategy": "pipeline", "microbatches": 4}),
    "experts": Case(mixtral, tokens, (2,), {"strategy": "ep"}),
    "ring": Case(llama, lambda step: tokens(step, length=32), (2,), {"strategy": "cp"}),
    "local": Case(net, tokens, (2,), {"strategy": "zero3", "batch": "local"}),
}
# With the options of `save`.
CHECKPOINTS = {
    "experts": (PLANS["experts"], {"wait": False}),
    "local": (Case(lambda: net(blocks=1), tokens, (2,), {"strategy": "zero2", "batch": "local"}), {}),
    "trained-only": (Case(with_frozen_table, tokens, (2,), {"strategy": "1d"}), {"frozen": False}),
}
