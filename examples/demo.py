"""Trains a small Llama on the Python language reference, on two local ranks and on one device. Downloads nothing."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from side_by_side import batches, compare

import autopar


def run(steps):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=704, num_hidden_layers=2, num_attention_heads=4
    )
    tokens = torch.tensor(list("\n".join(topics.values()).encode()))
    compare(transformers.LlamaForCausalLM(config), list(batches(tokens, 8, 128, steps)), learning_rate=1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    autopar.launch(run, 2, parser.parse_args().steps)
