"""Times the fine-tune of examples/trl_lora.py, without dropout, beside the stock SFTTrainer under DDP and FSDP2.

Each trainer has two ranks of its own, and the trainers take turns step by step.
"""

import argparse
import os
import tempfile
from pydoc_data.topics import topics

import common
import torch
import torch.distributed as dist
import transformers
import turns
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

MODEL, WARMUP = "distilbert/distilgpt2", 2
CONTENDERS = ("DDP", "FSDP2", "auto", "zero3")


def shard(model):
    """accelerate applies FSDP2 only on GPUs, so this does what its transformer policy would."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.get_base_model().transformer.h, model):
        fully_shard(module, mesh=mesh)
    model._is_accelerate_prepared = True


def make_trainer(name, steps, folder):
    import datasets
    import peft
    import trl

    from autopar.integrations.hf import parallel

    paragraphs = [each for topic in topics.values() for each in topic.split("\n\n") if len(each) > 150]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    torch.manual_seed(0)
    settings = trl.SFTConfig(
        folder,
        max_steps=WARMUP + steps + 1,
        max_length=128,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    is_stock = name in ("DDP", "FSDP2")
    trainer = (trl.SFTTrainer if is_stock else parallel(trl.SFTTrainer))(
        model,
        settings,
        train_dataset=datasets.Dataset.from_dict({"text": paragraphs}),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        **({} if is_stock else {"autopar_options": {"strategy": name}}),
    )
    if name == "FSDP2":
        shard(trainer.model)
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    with tempfile.TemporaryDirectory() as folder:
        results = turns.race(make_trainer, CONTENDERS, args.steps, folder)
    common.print_header("Trainer", "Step, ms", f"First {WARMUP} steps, s", "Peak, MB")
    for name, (seconds, peak) in results.items():
        step, first = 1e3 * seconds[WARMUP:].mean(), seconds[:WARMUP].sum()
        common.print_row(name, f"{step:.0f}", f"{first:.0f}", f"{peak / 1e6:.0f}")


if __name__ == "__main__":
    main()
