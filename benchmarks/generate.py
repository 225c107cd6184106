"""Tokens per second of pretrained distilgpt2 on two ranks, beside one device and a hand-written DTensor plan."""

import argparse
import statistics
import time

import common
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor import parallel as tp

import autopar

NAME, TOKENS = "distilbert/distilgpt2", 40


def as_linear(conv):
    linear = torch.nn.Linear(*conv.weight.shape)
    linear.weight.data, linear.bias.data = conv.weight.data.T.contiguous(), conv.bias.data
    return linear


def by_hand(model):
    """Megatron's plan. The fused QKV is reordered, so that a rank's rows are its own heads of each."""
    ranks, plan = dist.get_world_size(), {"lm_head": tp.ColwiseParallel(output_layouts=Replicate())}
    for block in model.transformer.h:
        fused = block.attn.c_attn
        for tensor in (fused.weight, fused.bias):
            tensor.data = tensor.data.unflatten(-1, (3, ranks, -1)).transpose(-3, -2).flatten(-3)
        block.attn.split_size //= ranks
        for owner, name in ((block.attn, "c_attn"), (block.attn, "c_proj"), (block.mlp, "c_fc"), (block.mlp, "c_proj")):
            setattr(owner, name, as_linear(getattr(owner, name)))
    plan |= {f"transformer.h.*.{name}": tp.ColwiseParallel() for name in ("attn.c_attn", "mlp.c_fc")}
    plan |= {f"transformer.h.*.{name}.c_proj": tp.RowwiseParallel() for name in ("attn", "mlp")}
    return tp.parallelize_module(model, init_device_mesh("cpu", (ranks,)), plan)


def run():
    wraps = {"One device": lambda model: model, "DTensor": by_hand, "`auto`": autopar.autoparallelize}
    models = {name: wrap(transformers.AutoModelForCausalLM.from_pretrained(NAME)) for name, wrap in wraps.items()}
    prompt = transformers.AutoTokenizer.from_pretrained(NAME)("The best way to split a model is", return_tensors="pt")
    seconds, texts = {name: [] for name in models}, []
    for _ in range(4):
        for name, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            if name != "One device" or dist.get_rank() == 0:
                texts.append(model.generate(**prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, pad_token_id=0))
            seconds[name].append(time.perf_counter() - start)
    assert all(torch.equal(text, texts[0]) for text in texts), "the texts differ"
    return {name: TOKENS / statistics.median(times[1:]) for name, times in seconds.items()}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    speeds = common.launch(run, 2)[0]
    common.print_header(*(f"{name}, tokens/s" for name in speeds))
    common.print_row(*(f"{speed:.0f}" for speed in speeds.values()))
