"""Trains a model beside DDP, with a batch of its own on each rank."""

import contextlib

import torch
import torch.distributed as dist
from harness import adamw, assert_close, assert_same_gradients, pair
from models import text
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


def beside_ddp(build, mesh=None, **options):
    model, reference = pair(build, mesh, batch="local", **options)
    return model, DistributedDataParallel(reference, find_unused_parameters=True)


def assert_sharded(model, strategy):
    share = sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())
    assert share == 1 if strategy == "dp" else share < 0.6


def train_beside_ddp(model, ddp, loss_of, steps=3, microbatches=2):
    """Each step accumulates `microbatches` batches."""
    optimizers = adamw(model), adamw(ddp)
    for step in range(steps):
        losses = [], []
        for each, optimizer, found in zip((model, ddp), optimizers, losses, strict=True):
            optimizer.zero_grad(set_to_none=step != 1)
            for microbatch in range(microbatches):
                with each.no_sync() if microbatch < microbatches - 1 else contextlib.nullcontext():
                    torch.manual_seed(step)
                    found.append(loss_of(each, microbatches * step + microbatch))
                    found[-1].backward()
        assert_close(*map(torch.stack, losses), f"the losses of step {step}")
        assert_same_gradients(model, ddp.module)
        for optimizer in optimizers:
            optimizer.step()


def own_text(model, step):
    """With DDP's recipe for a mean over the tokens of all ranks."""
    rank = dist.get_rank()
    batch = text(10 * step + rank, rows=1 + (step + rank) % 3, length=5 + 3 * rank + step)
    dist.all_reduce(count := (batch["labels"][:, 1:] != -100).sum())
    return model(**batch, num_items_in_batch=count).loss * dist.get_world_size()


class Mixed(nn.Module):
    """Runs its layers in an order that the call gives, and its image tower only if there are images."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 8))
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.layers[2][0].weight = self.layers[0][0].weight
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Linear(8, 8)

    def forward(self, x, order, images=None, reentrant=None):
        self.scale.data.clamp_(max=1.5)
        if images is not None:
            x = x + self.tower(images).mean(0)
        for at in order:
            x = self.layers[at](x) if reentrant is None else checkpoint(self.layers[at], x, use_reentrant=reentrant)
        return {"loss": (self.scale * x).square().mean()}


def own_path(model, step, reentrant=None):
    rank = dist.get_rank()
    generator = torch.Generator().manual_seed(10 * step + rank)
    images = torch.randn(3, 1, 4, 4, generator=generator) if (step // 3 + rank) % 2 == 0 else None
    order = torch.randint(4, ((step + 2 * rank) % 5,), generator=generator).tolist()
    return model(torch.randn(2 + rank, 8, generator=generator).requires_grad_(), order, images, reentrant)["loss"]
