"""A Trainer script, in which only the import differs: torchrun --nproc-per-node 2 examples/trainer.py"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

from autopar.integrations.hf import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="trained")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()

torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=256, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": x, "labels": x} for x in torch.tensor([*"\n".join(topics.values()).encode()]).unfold(0, 64, 64)]
settings = transformers.TrainingArguments(
    args.output, max_steps=args.steps, learning_rate=1e-3, logging_steps=10, use_cpu=not torch.cuda.is_available()
)
trainer = Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=rows[16:], eval_dataset=rows[:16])
trainer.train()
metrics = trainer.evaluate()
trainer.save_model()
if trainer.is_world_process_zero():
    print(metrics)
