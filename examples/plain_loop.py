"""A plain training loop that resumes by itself: torchrun --nproc-per-node 2 --max-restarts 3 examples/plain_loop.py"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn

import autopar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--crash-at", type=int, help="rank 1 dies at this step, once, to show the restart")
args = parser.parse_args()

torch.manual_seed(0)
with autopar.lazy_init():
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
autopar.autoparallelize(model, strategy="zero3", timeout=60)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
start = autopar.load(args.checkpoint, model, optimizer) if (args.checkpoint / "autopar.json").exists() else 0
rank = torch.distributed.get_rank()

for step in range(start, args.steps):
    if (step, rank, os.environ.get("TORCHELASTIC_RESTART_COUNT")) == (args.crash_at, 1, "0"):
        os._exit(1)
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(step))
    loss = nn.functional.mse_loss(model(x), x[:, :4].sum(1, keepdim=True).sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % 10 == 0:
        autopar.save(args.checkpoint, model, optimizer, extra=step + 1)
        if rank == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
