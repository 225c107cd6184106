"""Times the fine-tune of examples/trl_lora.py, without dropout, beside the stock SFTTrainer under DDP and FSDP2.

Each trainer has two ranks of its own, and the trainers take turns step by step.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import common
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

MODEL, WARMUP = "distilbert/distilgpt2", 2
CONTENDERS = ("DDP", "FSDP2", "auto", "zero3")


class Probe(transformers.TrainerCallback):
    """Times every step but the last, whose memory it measures as `common.peak_bytes` does."""

    def __init__(self, everyone, turn):
        """All trainers meet at the barrier `everyone` after each one's step."""
        self.everyone, self.turn = everyone, turn
        self.seconds, self.profile = [], torch.profiler.profile(profile_memory=True)

    def wait_for(self, turns):
        for _ in range(turns):
            self.everyone.wait(timeout=1000)

    def on_step_begin(self, args, state, control, **parts):
        self.wait_for(len(CONTENDERS) if state.global_step else 1 + self.turn)
        dist.barrier()
        if state.global_step == state.max_steps - 1:
            self.profile.start()
        self.start = time.perf_counter()

    def on_step_end(self, args, state, control, model, optimizer, **parts):
        if state.global_step < state.max_steps:
            self.seconds.append(time.perf_counter() - self.start)
            return
        self.profile.stop()
        self.peak = common.resting_bytes(model, optimizer) + common.most_allocated(self.profile)
        self.wait_for(len(CONTENDERS) - self.turn)


def shard(model):
    """accelerate applies FSDP2 only on GPUs, so this does what its transformer policy would."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.get_base_model().transformer.h, model):
        fully_shard(module, mesh=mesh)
    model._is_accelerate_prepared = True


def run(name, steps, everyone):
    import datasets
    import peft
    import trl

    from autopar.integrations.hf import parallel

    paragraphs = [each for topic in topics.values() for each in topic.split("\n\n") if len(each) > 150]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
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
            callbacks=[probe := Probe(everyone, CONTENDERS.index(name))],
            **({} if is_stock else {"autopar_options": {"strategy": name}}),
        )
        if name == "FSDP2":
            shard(trainer.model)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return probe.seconds, probe.peak, [entry["loss"] for entry in trainer.state.log_history[:-1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    with multiprocessing.Manager() as manager, ThreadPoolExecutor(len(CONTENDERS)) as threads:
        everyone = manager.Barrier(2 * len(CONTENDERS))
        runs = [*threads.map(lambda name: common.launch(run, 2, name, args.steps, everyone), CONTENDERS)]
    common.print_header("Trainer", "Step, ms", f"First {WARMUP} steps, s", "Peak, MB")
    for name, ranks in zip(CONTENDERS, runs, strict=True):
        times, peaks, losses = zip(*ranks, strict=True)
        torch.testing.assert_close(losses[0], runs[0][0][2], rtol=2e-4, atol=0)
        seconds = torch.tensor(times).amax(0)
        step, first = 1e3 * seconds[WARMUP:].mean(), seconds[:WARMUP].sum()
        common.print_row(name, f"{step:.0f}", f"{first:.0f}", f"{max(peaks) / 1e6:.0f}")


if __name__ == "__main__":
    main()
