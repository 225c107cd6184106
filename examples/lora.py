"""Fine-tunes LoRA adapters on each rank's own rows, then generates: torchrun --nproc-per-node 2 examples/lora.py"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import autopar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
autopar.autoparallelize(model, batch="per_rank")
first = torch.distributed.get_rank() == 0

tokens = torch.tensor(tokenizer("\n".join(topics.values())[:50_000], verbose=False).input_ids)
rows = tokens.unfold(0, 32, 32)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for step, ids in zip(range(args.steps), DataLoader(rows, 2, sampler=DistributedSampler(rows)), strict=False):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if first:
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

text = model.eval().generate(**tokenizer("A function", return_tensors="pt"), max_new_tokens=12, pad_token_id=0)
if first:
    print(tokenizer.decode(text[0]))
