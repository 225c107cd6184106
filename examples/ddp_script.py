"""A DDP script in the manner of nanoGPT, with one line changed: torchrun --nproc-per-node 2 examples/ddp_script.py"""

import argparse
import contextlib
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import autopar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="weights.pt")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group(device_id=device if device.type == "cuda" else None)
torch.manual_seed(dist.get_rank())
data = torch.tensor([*"\n".join(topics.values()).encode()], device=device)


def get_batch():
    """Each rank draws its own rows, and its own length."""
    rows = data.unfold(0, int(torch.randint(32, 65, ())), 1)
    ids = rows[torch.randint(len(rows), (4,))]
    return {"input_ids": ids, "labels": ids}


config = transformers.GPT2Config(vocab_size=256, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config).to(device)
model = autopar.autoparallelize(model, batch="local")  # stock: torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for _ in range(args.steps):
    for is_last in (False, True):
        with contextlib.nullcontext() if is_last else model.no_sync():
            (model(**get_batch()).loss / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    with torch.no_grad():
        print(f"loss {model.module.eval()(**get_batch()).loss:.4f}")
    torch.save(model.module.state_dict(), args.output)
dist.destroy_process_group()
