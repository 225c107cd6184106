"""The command line's flags."""

from __future__ import annotations

import argparse
import re

from autopar.cost.optimizers import OPTIMIZERS
from autopar.cost.presets import PRESETS
from autopar.ir.layout import MAX_DEVICES

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_MAX_COUNTS, _MAX_LORA_RANK = 32, 1 << 14


def mesh(text: str) -> int | tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,8}(\s*[xX,]\s*[1-9]\d{0,8})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8x8, or a device count")
    sizes = tuple(map(int, re.findall(r"\d+", text)))
    return sizes if len(sizes) > 1 else sizes[0]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive count")
    return int(text)


def _count_or_auto(text: str) -> int | str:
    return text if text == "auto" else count(text)


def _at_most(text: str, most: int) -> int:
    if count(text) > most:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of {most:,}")
    return int(text)


def device_count(text: str) -> int:
    return _at_most(text, MAX_DEVICES)


def device_counts(text: str) -> list[int]:
    if len(counts := sorted({device_count(each.strip()) for each in text.split(",")})) > _MAX_COUNTS:
        raise argparse.ArgumentTypeError(f"{len(counts)} counts are past the limit of {_MAX_COUNTS}")
    return counts


def _lora_rank(text: str) -> int:
    return _at_most(text, _MAX_LORA_RANK)


def _gigabits(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or float(text) < 0.001:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of Gbit/s")
    return float(text)


def _dtype(text: str) -> str:
    return _DTYPES.get(text, text)


def add_job(parser: argparse.ArgumentParser, rows: int, length: int) -> None:
    """The model, its batch and autopar's options."""
    add = parser.add_argument
    add("model", help="a Hugging Face name, a folder, a config.json, or module:function")
    add("--batch", type=count, default=rows, help="rows in the whole batch (default: %(default)s)")
    add("--seq", type=count, default=length, help="tokens in a row (default: %(default)s)")
    add("--dtype", type=_dtype, choices=[*_DTYPES.values()], help="of the weights (default: the config's)")
    add("--lora", type=_lora_rank, metavar="RANK", help="freeze the model, and train LoRA adapters")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all linear layers but the head)")
    add("--compile", action="store_true", default=None, help="as compile=True")
    add("--strategy", help="a name, or one for each axis, as in zero3,1d")
    add("--hardware", help=f"a profile's path, or one of {', '.join(PRESETS)}")
    add("--memory-limit", help="per rank, such as 70GB")
    add("--microbatches", type=count)
    add("--accumulation", type=_count_or_auto, help="auto, or the microbatches to run the batch in")
    add("--recompute", action=argparse.BooleanOptionalAction, help="default: only to fit")
    add("--offload", nargs="?", const=True, choices=("activations", "all"), help="alone: weights and optimizer state")


def add_training(parser: argparse.ArgumentParser) -> None:
    """What a script or a cluster would settle, where there is neither."""
    add = parser.add_argument
    add(
        "--autocast",
        type=_dtype,
        choices=("bfloat16", "float16"),
        nargs="?",
        const="bfloat16",
        help="mixed precision (default: bfloat16); without --dtype or --lora, the weights are float32",
    )
    add("--tf32", action="store_true", help="run float32 products in TF32")
    add("--optimizer", choices=OPTIMIZERS, help="default: adamw")
    add("--network", type=_gigabits, metavar="GBITS", help="Gbit/s between hosts, for each GPU (default: the preset's)")
    add("--devices-per-host", type=device_count, metavar="N", help="default: the preset's")
