"""Times whole steps of trl's SFT, DPO and GRPO trainers on a small Llama, beside the stock trainer under DDP.

The trainers keep their defaults, such as checkpointed activations, but for bf16, which most CPUs only emulate.
"""

import argparse
import math
import os
import random
import tempfile

import common
import tokenizers
import torch
import transformers
import turns

VOCABULARY, WARMUP = 2048, 3
JOBS = ("SFT", "SFT with LoRA", "SFT with accumulation", "DPO", "GRPO")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, pad_token_id=0, **sizes)
    return transformers.LlamaForCausalLM(config)


def log_normal(draw, median):
    return max(2, round(draw.lognormvariate(math.log(median), 0.5)))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def dataset(**medians):
    """Each column has random words, and lengths around its median."""
    import datasets

    draw = random.Random(0)

    def text(median):
        return "".join(f" w{draw.randrange(3, VOCABULARY)}" for _ in range(log_normal(draw, median)))

    return datasets.Dataset.from_list([{name: text(median) for name, median in medians.items()} for _ in range(1024)])


def reward(completion_ids, **columns):
    return [sum(ids) / len(ids) / VOCABULARY for ids in completion_ids]


def make_trainer(name, job, steps, folder, bf16=False):
    import peft
    import trl

    from autopar.integrations.hf import parallel

    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": bf16}
    settings = {"output_dir": folder, "max_steps": WARMUP + steps + 1, "ddp_find_unused_parameters": False, **quiet}
    if job == "DPO":
        cls, config = trl.DPOTrainer, trl.DPOConfig(per_device_train_batch_size=2, **settings)
        parts = {"train_dataset": dataset(prompt=80, chosen=20, rejected=20), "ref_model": llama()}
    elif job == "GRPO":
        cls, config = trl.GRPOTrainer, trl.GRPOConfig(num_generations=8, max_completion_length=16, **settings)
        parts = {"train_dataset": dataset(prompt=120), "reward_funcs": reward}
    else:
        settings["gradient_accumulation_steps"] = 4 if "accumulation" in job else 1
        cls, config = trl.SFTTrainer, trl.SFTConfig(per_device_train_batch_size=4, **settings)
        adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM") if "LoRA" in job else None
        parts = {"train_dataset": dataset(prompt=40, completion=40), "peft_config": adapters}
    return (cls if name == "DDP" else parallel(cls))(llama(), args=config, processing_class=tokenizer(), **parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    common.print_header("Job", "DDP, ms", "Ours, ms", "Ours / DDP, speed", f"Our first {WARMUP} steps, s", "Peaks, MB")
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            (theirs, their_peak), (ours, peak) = turns.race(
                make_trainer, ("DDP", "ours"), job, args.steps, folder, args.bf16
            ).values()
        stock, own = (1e3 * seconds[WARMUP:].mean() for seconds in (theirs, ours))
        peaks = f"{their_peak / 1e6:.0f} and {peak / 1e6:.0f}"
        common.print_row(job, f"{stock:.0f}", f"{own:.0f}", f"{stock / own:.2f}", f"{ours[:WARMUP].sum():.0f}", peaks)


if __name__ == "__main__":
    main()
