"""Tokens per second of pretrained distilgpt2 on two ranks, beside one device and a hand-written DTensor plan."""

import argparse
import statistics
import time

import common
import peers
import torch
import torch.distributed as dist
import transformers

import autopar

NAME, TOKENS = "distilbert/distilgpt2", 40


def by_hand(model):
    return peers.dtensor(model, gathers_logits=True).model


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
