"""A LoRA fine-tune with trl, with one line changed: torchrun --nproc-per-node 2 examples/trl_lora.py"""

import argparse
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

from autopar.integrations.hf import parallel

SFTTrainer = parallel(trl.SFTTrainer)  # stock: trl.SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
parser.add_argument("--output", default="adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--rows", type=int, default=4, help="for each rank")
parser.add_argument("--dropout", action="store_true", help="its masks differ from those of one device")
args = parser.parse_args()

transformers.set_seed(0)
config = transformers.AutoConfig.from_pretrained(args.model).to_dict()
no_dropout = {name: 0.0 for name, value in config.items() if "drop" in name and type(value) is float}
paragraphs = [each for topic in topics.values() for each in topic.split("\n\n") if len(each) > 150]
settings = trl.SFTConfig(
    args.output,
    model_init_kwargs={} if args.dropout else no_dropout,
    max_steps=args.steps,
    max_length=128,
    per_device_train_batch_size=args.rows,
    learning_rate=1e-3,
    logging_steps=5,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = SFTTrainer(
    args.model, settings, train_dataset=datasets.Dataset.from_dict({"text": paragraphs}), peft_config=adapters
)
trainer.train()
trainer.save_model()
