"""Mixtures of experts, in the ways that people write them."""

import torch
import torch.nn.functional as F
import transformers as T
from models import SMALL
from torch import nn

OLMOE = T.OlmoeForCausalLM


def olmoe(**config):
    return OLMOE(T.OlmoeConfig(**SMALL | {"vocab_size": 101, "num_experts": 6, "num_experts_per_tok": 2} | config))


def grouped(x, w, counts):
    if x.dtype == torch.float64:  # torch's kernel takes none
        return looped(x, w, counts)
    return F.grouped_mm(x, w.mT, offs=counts.cumsum(0, dtype=torch.int32))


def looped(x, w, counts):
    lengths = counts.tolist()
    return torch.cat([piece @ w[number].T for number, piece in enumerate(x[: sum(lengths)].split(lengths))])


COUNTS = {
    "histc": lambda choices, size: choices.flatten().float().histc(size, 0, size).long(),
    "bincount": lambda choices, size: choices.flatten().bincount(minlength=size),
    "scatter": lambda choices, size: (
        torch.zeros(len(choices), size, device=choices.device).scatter(1, choices, 1).long().sum(0)
    ),
    "one_hot": lambda choices, size: F.one_hot(choices, size).sum((0, 1)),
}


def by_assignment(y, order, k):
    unsorted = torch.zeros_like(y)
    unsorted[order] = y
    return unsorted.view(-1, k, y.shape[1]).sum(1)


def by_scatter(y, order, k):
    tokens = (order // k).view(-1, 1).expand(-1, y.shape[1])
    return y.new_zeros(y.shape[0] // k, y.shape[1]).scatter_add(0, tokens, y)


COMBINES = {
    "assignment": by_assignment,
    "scatter": by_scatter,
    "inverse": lambda y, order, k: y[order.argsort()].view(-1, k, y.shape[1]).sum(1),
}


class Mixture(nn.Module):
    """As torchtitan writes it: sort, count, three products, and back. Every token picks the `favourite` expert."""

    def __init__(self, width=8, experts=5, k=2, product=grouped, count="histc", combine="assignment", **more):
        super().__init__()
        self.k, self.product, self.count, self.combine = k, product, COUNTS[count], COMBINES[combine]
        self.scores_at, self.router, self.shared = (
            more.get("scores_at", 2),
            nn.Linear(width, experts),
            nn.Linear(width, width),
        )
        self.up, self.gate = (nn.Parameter(torch.randn(experts, 12, width) / 3) for _ in range(2))
        self.down = nn.Parameter(torch.randn(experts, width, 12) / 3)
        self.register_buffer("served", torch.zeros(experts))
        self.register_buffer("leaning", 2.0 * (torch.arange(experts) == more.get("favourite", -1)))

    def forward(self, x, real=None):
        tokens = x.flatten(0, -2)
        scores = self.router(tokens).softmax(-1)
        choices = (scores + self.leaning).topk(self.k).indices
        counts, order = self.count(choices, self.up.shape[0]), choices.flatten().argsort(stable=True)
        self.served.add_(counts)
        weights = scores.gather(1, choices).flatten()[order].view(-1, 1)

        def scaled(y, place):
            return y * weights if place == self.scores_at else y

        rows = scaled(tokens[order // self.k], 0)
        hidden = F.silu(self.product(rows, self.gate, counts)) * self.product(rows, self.up, counts)
        y = scaled(self.product(scaled(hidden, 1), self.down, counts), 2)
        return (self.combine(y, order, self.k) + self.shared(tokens)).view(x.shape)
