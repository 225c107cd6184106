"""Two families of random programs in fp64. A seed gives the same program on every rank.

A `Program` chains operators of any kind on tensors of any shape. A `TokenProgram` is built like a language model,
from the patterns that the passes look for and from some that only resemble them.
"""

import copy
import math
import random

import torch
import torch.nn.functional as F
from custom_operators import SPLIT
from mixtures import COMBINES, COUNTS, Mixture
from torch import nn
from torch.utils.checkpoint import checkpoint
from varlen_on_cpu import varlen_attn

SIZES = (1, 2, 3, 4, 5, 6, 7, 12)


def up_to(count, like):
    return torch.arange(count, device=like.device)


def labels(x, classes):
    return (up_to(math.prod(x.shape[:-1]), x) * 5 % (classes + 1) - 1).view(x.shape[:-1])


def attend(x, y, dim, new):
    heads = x.unflatten(-1, (2, -1)).transpose(-2, -3)
    return F.scaled_dot_product_attention(
        heads, heads[..., :1, :, :].cos(), heads[..., 1:, :, :], is_causal=dim > 0, enable_gqa=True
    )


# Each takes two earlier values, a dimension of the first, and a function that makes a parameter of a given shape.
STEPS = [
    lambda x, y, dim, new: F.linear(x, w := new(None, x.shape[-1]), new(len(w))),
    lambda x, y, dim, new: F.linear(x, new(6, x.shape[-1])).chunk(2 + dim % 2, -1)[1],
    lambda x, y, dim, new: x @ new(x.shape[-1], None),
    lambda x, y, dim, new: x @ y.mT,
    lambda x, y, dim, new: x + y,
    lambda x, y, dim, new: x * y - 0.5,
    lambda x, y, dim, new: x * new(x.shape[-1]),
    lambda x, y, dim, new: x.abs() / (2 + y.square()),
    lambda x, y, dim, new: torch.where(x > 0.1, x, y.detach()),
    lambda x, y, dim, new: F.gelu(x),
    lambda x, y, dim, new: x.sum(dim) + 1,
    lambda x, y, dim, new: x - x.mean(dim, keepdim=True) / 2,
    lambda x, y, dim, new: x.logsumexp(dim),
    lambda x, y, dim, new: x.cumsum(dim),
    lambda x, y, dim, new: x.softmax(dim),
    lambda x, y, dim, new: x.log_softmax(dim),
    lambda x, y, dim, new: F.layer_norm(x, x.shape[-1:], new(x.shape[-1]), new(x.shape[-1]), 0.1),
    lambda x, y, dim, new: F.rms_norm(x, x.shape[-1:], new(x.shape[-1]), 0.1),
    lambda x, y, dim, new: x.transpose(dim, -1),
    lambda x, y, dim, new: x.flatten(dim, dim + 1),
    lambda x, y, dim, new: x.unflatten(dim, (2, -1)),
    lambda x, y, dim, new: x.unflatten(dim, (-1, 3)),
    lambda x, y, dim, new: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
    lambda x, y, dim, new: x.narrow(dim, 1, x.shape[dim] - 1),
    lambda x, y, dim, new: x.select(dim, -1),
    lambda x, y, dim, new: torch.cat([x, y], dim),
    lambda x, y, dim, new: torch.stack([x, -y], dim),
    lambda x, y, dim, new: F.pad(x, (1, 2)).flip(dim),
    lambda x, y, dim, new: x.index_select(dim, torch.tensor([0, 0], device=x.device)),
    lambda x, y, dim, new: F.embedding(labels(x, 7) + 1, new(8, x.shape[-1]), padding_idx=2) + x,
    lambda x, y, dim, new: F.cross_entropy(
        x.flatten(0, -2), labels(x, x.shape[-1]).flatten(), ignore_index=-1, reduction="none", label_smoothing=0.1
    ),
    lambda x, y, dim, new: F.conv1d(x, new(None, x.shape[1], 2), padding=1),
    attend,
]


def with_own_gradient(x, y, dim, new):
    x = x * 1
    return torch.autograd.grad((x @ new(x.shape[-1], None)).tanh().sum(), x, create_graph=True)[0]


# Programs from this seed on draw from these steps too, and more often.
FIRST_WIDER_SEED = 5000
WIDER_STEPS = [
    lambda x, y, dim, new: F.conv1d(x, new(None, x.shape[1], 3), None, 1 + dim, 2, 2 - dim % 2),
    lambda x, y, dim, new: F.conv2d(x[:, None], new(2, 1, 3, 2), new(2), 1 + dim % 2, 1),
    lambda x, y, dim, new: F.conv_transpose1d(x, new(x.shape[1], None, 3), None, 1 + dim, 1),
    lambda x, y, dim, new: F.max_pool2d(x.sin(), 3, 2, 1),
    lambda x, y, dim, new: F.avg_pool2d(x, 2, 1 + dim, 1, True, False),
    lambda x, y, dim, new: F.interpolate(x, scale_factor=2, mode="linear"),
    lambda x, y, dim, new: F.batch_norm(x, None, None, new(x.shape[1]), new(x.shape[1]), True, eps=0.1),
    lambda x, y, dim, new: F.group_norm(x, 2, new(x.shape[1]), None, 0.1),
    lambda x, y, dim, new: torch.view_as_real(torch.fft.fft(x, dim=dim) * torch.complex(x, x.cos()).conj()),
    lambda x, y, dim, new: torch.linalg.solve(x @ x.mT + torch.eye(x.shape[-2], device=x.device), x),
    lambda x, y, dim, new: x.index_add(dim, up_to(y.shape[dim], x) // 2, y),
    lambda x, y, dim, new: x[up_to(x.shape[0], x) % 3 != 1],
    lambda x, y, dim, new: SPLIT["a product"](x, new(None, x.shape[-1])),
    lambda x, y, dim, new: x.index_select(dim, up_to(2 * x.shape[dim], x) * 3 % x.shape[dim]),
    with_own_gradient,
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.weights, self.steps = nn.ParameterList(), []
        self.shape = [rng.choice(SIZES) for _ in range(rng.choice((2, 3, 3)))]
        self.offered = STEPS + WIDER_STEPS * 3 * (seed >= FIRST_WIDER_SEED)
        values = [self.example(0)[0]]
        while len(self.steps) < 3 + seed % 6:
            made = []

            def new(*shape, made=made):
                made.append(
                    nn.Parameter(torch.randn([size or rng.choice(SIZES) for size in shape], dtype=torch.float64) / 2)
                )
                return made[-1]

            first = max(rng.randrange(len(values)), len(values) - rng.choice((1, 1, 2)))
            step = (
                rng.randrange(len(self.offered)),
                first,
                rng.randrange(len(values)),
                rng.randrange(max(values[first].ndim, 1)),
            )
            try:
                value = self.offered[step[0]](values[step[1]], values[step[2]], step[3], new)
            except (RuntimeError, IndexError, ValueError):
                continue
            if 0 < value.numel() < 4000 and 0 < value.ndim < 5:
                values.append(value)
                self.steps.append(step)
                self.weights.extend(made)

    def example(self, growth, device="cpu"):
        shape = [self.shape[0] + growth, *self.shape[1:]]
        x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        return (x.to(device).requires_grad_(),)

    def forward(self, x):
        values, weights = [x], iter(self.weights)
        for step, first, second, dim in self.steps:
            values.append(self.offered[step](values[first], values[second], dim, lambda *shape: next(weights)))
        return values[-1], sum(value.sin().mean() for value in values[1::2])


class Projection(nn.Module):
    """A linear layer. It may have no bias, be frozen, or hold its weight as `addmm` takes it."""

    def __init__(self, rng, inputs, outputs):
        super().__init__()
        self.flipped = rng.random() < 0.25
        weight = torch.randn((inputs, outputs) if self.flipped else (outputs, inputs)) / math.sqrt(inputs)
        self.weight = nn.Parameter(weight, requires_grad=rng.random() < 0.85)
        biased = self.flipped or rng.random() < 0.5
        self.bias = nn.Parameter(torch.randn(outputs) / 2, requires_grad=rng.random() < 0.85) if biased else None

    def forward(self, x):
        if self.flipped:
            return torch.addmm(self.bias, x.flatten(0, -2), self.weight).view(*x.shape[:-1], -1)
        return F.linear(x, self.weight, self.bias)


def spelt_out_rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def spelt_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def spelt_out_rotation(x):
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = up_to(length, x).to(x.dtype)[:, None] / (up_to(half, x) + 1)
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


NORMS = [
    lambda x, gain: gain * spelt_out_rms_norm(x),
    lambda x, gain: (1 + gain) * spelt_out_rms_norm(x),
    lambda x, gain: gain.float() * spelt_out_rms_norm(x),  # a weight that is cast narrower, as under autocast
    lambda x, gain: F.layer_norm(x, gain.shape, gain, eps=0.1),
]


class Norm(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.formula, self.gain = rng.choice(NORMS), nn.Parameter(1 + torch.randn(width) / 4)

    def forward(self, x):
        return self.formula(x, self.gain)


# Each takes a column of the queries' positions, a row of the keys', and which tokens of the batch are not padding.
MASKS = [
    lambda queries, keys, real: keys <= queries,
    lambda queries, keys, real: (queries >= keys)[None, None].expand(len(real), 1, -1, -1),
    lambda queries, keys, real: (keys <= queries) & (keys > queries - 6),  # causal only up to a length of 6
    lambda queries, keys, real: keys <= queries + 1,
    lambda queries, keys, real: (keys <= queries) & real[:, None, None, :],
    lambda queries, keys, real: (keys >= 0) & (queries >= 0),
    lambda queries, keys, real: -(queries - keys).abs().double() / 4,
    lambda queries, keys, real: None,
]


class Attention(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.size, groups, self.repeats = rng.choice((2, 4)), rng.choice((1, 2, 3)), rng.choice((1, 2))
        self.mask, self.rotates = rng.choice(MASKS[:2] + MASKS), rng.random() < 0.6
        self.query = Projection(rng, width, groups * self.repeats * self.size)
        self.key, self.value = (Projection(rng, width, groups * self.size) for _ in range(2))
        self.out = Projection(rng, groups * self.repeats * self.size, width)

    def forward(self, x, real):
        other = x.flip(1) if self.crosses else x  # other tokens than the queries', as an encoder's are
        layers = (self.query, x), (self.key, other), (self.value, other)
        query, key, value = (each(y).unflatten(-1, (-1, self.size)).transpose(1, 2) for each, y in layers)
        if self.rotates:
            query, key = spelt_out_rotation(query), spelt_out_rotation(key)
        key, value = (each[:, :, None].expand(-1, -1, self.repeats, -1, -1).flatten(1, 2) for each in (key, value))
        positions = up_to(x.shape[1], x)
        mask = self.mask(positions[:, None], positions[None], real)
        attend = spelt_out_attention if self.spells_out else F.scaled_dot_product_attention
        return self.out(attend(query, key, value, mask).transpose(1, 2).flatten(2))


def spelt_out_attention(query, key, value, mask):
    scores = query @ key.mT / 3
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -1e9)
    return scores.softmax(-1) @ value


class Adapter(nn.Module):
    """Of LoRA's form."""

    def __init__(self, width):
        super().__init__()
        self.down, self.up = nn.Linear(width, 1, bias=False), nn.Linear(1, width, bias=False)

    def forward(self, x):
        return x + self.up(self.down(x)) * 1.5


class FeedForward(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        hidden, self.activation = rng.choice((2, 7, 12, 16)), rng.choice((spelt_out_gelu, F.silu))
        self.up, self.down = Projection(rng, width, hidden), Projection(rng, hidden, width)
        self.gate = Projection(rng, width, hidden) if rng.random() < 0.5 else None

    def forward(self, x, real):
        hidden = self.activation(self.up(x))
        return self.down(hidden if self.gate is None else hidden * self.gate(x))


# Each takes a projection, its input, and which tokens are not padding.
MIXINGS = [
    lambda project, x, real: project(project(x).tanh()),
    lambda project, x, real: project(x) * project(x.detach()).sigmoid(),
    lambda project, x, real: project(x).cumsum(1) / x.shape[1],
    lambda project, x, real: project(x.mean(1, keepdim=True)) * x,
    lambda project, x, real: project(x * real[..., None]).softmax(-1),
    lambda project, x, real: F.pad(project(x)[:, :-1], (0, 0, 1, 0)),
]


class Mixer(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.mixing, self.project = rng.choice(MIXINGS), Projection(rng, width, width)

    def forward(self, x, real):
        return self.mixing(self.project, x, real)


# Token programs from this seed on have experts or packed attention too.
FIRST_LARGE_RUN_SEED = 7000
# From these on, they have instead an attention within a window, or many blocks that are equal but for one.
FIRST_WINDOW_SEED, FIRST_REPEATING_SEED = 8000, 9000


def mixture(rng, width):
    ways = {"count": rng.choice([*COUNTS]), "combine": rng.choice([*COMBINES]), "scores_at": rng.randrange(3)}
    return Mixture(width, rng.choice((3, 5, 8)), rng.choice((1, 2, 3)), favourite=rng.choice((-1, -1, 1)), **ways)


class PackedAttention(nn.Module):
    """The whole batch end to end, cut into documents that may span rows."""

    def __init__(self, rng, width):
        super().__init__()
        self.window, self.out = rng.choice(((-1, 0), (-1, -1), (2, 1))), Projection(rng, 4, width)
        self.heads = nn.ModuleList(Projection(rng, width, 4) for _ in range(3))

    def forward(self, x, real):
        q, k, v = (each(x).flatten(0, 1).unflatten(-1, (2, 2)) for each in self.heads)
        edges = (up_to(4, x) * q.shape[0] // 3).int()
        return self.out(varlen_attn(q, k, v, edges, edges, 9, 9, window_size=self.window).view(*x.shape[:2], 4))


class Block(nn.Module):
    """One or two residual branches on one normed input. The whole block, or each branch, may be checkpointed."""

    def __init__(self, rng, width):
        super().__init__()
        kinds = rng.choices((Attention, FeedForward, Mixer), (3, 2, 1), k=rng.choice((1, 1, 2)))
        self.norm, self.branches = Norm(rng, width), nn.ModuleList(kind(rng, width) for kind in kinds)
        self.checkpoints = rng.choices(("nothing", "block", "branches"), (6, 1, 1))[0]

    def run(self, x, real):
        normed = self.norm(x)
        for branch in self.branches:
            marked = self.checkpoints == "branches"
            x = x + (checkpoint(branch, normed, real, use_reentrant=False) if marked else branch(normed, real))
        return x

    def forward(self, x, real):
        return checkpoint(self.run, x, real, use_reentrant=False) if self.checkpoints == "block" else self.run(x, real)


def windowed(rng, width):
    attention, (back, ahead) = Attention(rng, width), rng.choice(((5, 0), (16, 0), (33, 0), (7, 20)))
    attention.mask = lambda queries, keys, real: (keys <= queries + ahead) & (keys >= queries - back)
    attention.spells_out = attention.crosses = False
    return attention


def repeated(rng, body, width):
    blocks = [copy.deepcopy(block) for _ in range(rng.choice((4, 5, 6))) for block in body]
    for parameter in (p for block in blocks for p in block.parameters()):
        parameter.data = parameter.data / 2 + torch.randn_like(parameter) / 8
    if rng.random() < 0.4:
        blocks[rng.choice((0, -1, len(blocks) // 2))] = odd = Block(rng, width)
        for attention in (module for module in odd.modules() if isinstance(module, Attention)):
            attention.spells_out = attention.crosses = False
    return nn.ModuleList(blocks)


class TokenProgram(nn.Module):
    """An embedding, blocks, and a head with its loss. It returns the loss, the logits and the last hidden state."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        width, self.classes = rng.choice((6, 8, 9)), rng.choice((23, 32, 61))
        self.table = nn.Embedding(self.classes, width, padding_idx=rng.choice((None, 2)))
        self.blocks = nn.ModuleList(Block(rng, width) for _ in range(rng.choice((1, 2, 2))))
        self.norm, self.head = Norm(rng, width), Projection(rng, width, self.classes)
        if not self.head.flipped and rng.random() < 0.6:
            self.head.weight = self.table.weight
        self.table.weight.requires_grad_(rng.random() < 0.9)
        self.loss = nn.CrossEntropyLoss(
            weight=1 + torch.rand(self.classes) if rng.random() < 0.3 else None,
            ignore_index=rng.choice((-100, -100, 0)),
            reduction=rng.choice(("mean", "sum")),
            label_smoothing=rng.choice((0, 0, 0.1)),
        )
        self.penalizes_logits, self.flattens = rng.random() < 0.1, seed % 10 == 3
        self.adapter = Adapter(width) if rng.random() < 0.3 else nn.Identity()
        for attention in (module for module in self.modules() if isinstance(module, Attention)):
            attention.spells_out, attention.crosses = rng.random() < 0.3, rng.random() < 0.25
        if seed >= FIRST_REPEATING_SEED:
            self.blocks = repeated(rng, self.blocks, width)
        elif seed >= FIRST_WINDOW_SEED:
            self.blocks[0].branches.append(windowed(rng, width))
        elif seed >= FIRST_LARGE_RUN_SEED:
            for block in self.blocks:
                block.branches.append(rng.choice((mixture, mixture, PackedAttention))(rng, width))
        self.double()

    def example(self, rows, length):
        """Tokens, their labels, and which are not padding. A row's first token is real, and has a label.

        At odd lengths, every other row begins as the first does.
        """
        generator = torch.Generator().manual_seed(1000 * rows + length)
        tokens, targets = torch.randint(1, self.classes, (2, rows, length), generator=generator)
        if length % 2:
            tokens[::2, : length // 2 + 1], targets[::4, 1:] = (
                tokens[0, : length // 2 + 1].clone(),
                targets[0, 1:].clone(),
            )
        real = torch.arange(length) < torch.randint(1, 2 * length, (rows, 1), generator=generator)
        return tokens, targets.masked_fill(~real, self.loss.ignore_index), real

    def forward(self, tokens, targets, real):
        x = self.table(tokens)
        x = x.flatten(0, 1).sin().view_as(x) if self.flattens else x
        for block in self.blocks:
            x = block(x, real)
        logits = self.head(self.adapter(self.norm(x)))
        loss = self.loss(logits.flatten(0, 1), targets.flatten())
        return {"loss": loss + logits.square().mean() if self.penalizes_logits else loss, "logits": logits, "hidden": x}
