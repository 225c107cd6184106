"""Fine-tunes a pretrained language model on a text file: torchrun --nproc-per-node 2 examples/finetune.py book.txt

Each batch is padded to its own length, and gradient checkpointing is on.
"""

import argparse
import codecs
from pathlib import Path

import torch
import transformers
from side_by_side import compare, padded_batches


def read_text(path):
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a row")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--dropout", action="store_true", help="the two runs then draw different masks")
    parser.add_argument("--no-compare", action="store_true", help="skip the run on one device")
    args = parser.parse_args()
    if min(args.steps, args.rows, args.length - 1) < 1:
        parser.error("--steps and --rows must be at least 1, and --length at least 2")
    try:
        text = read_text(args.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 or UTF-16 text: {error}")

    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    if not args.dropout:
        config.update(
            {name: 0.0 for name, value in config.to_dict().items() if "drop" in name and type(value) is float}
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, config=config).train()
    model.gradient_checkpointing_enable()
    data = list(padded_batches(tokens, args.rows, args.length, args.steps))
    compare(model, data, args.learning_rate, args.strategy, alone=not args.no_compare)


if __name__ == "__main__":
    main()
