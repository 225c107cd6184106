"""Trains a small model under each strategy, beside one device and beside the plan's predicted time."""

from __future__ import annotations

import copy
import math
import statistics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopar
from autopar.cost.hardware import Hardware
from autopar.errors import OptionError
from autopar.ir.layout import Shape
from autopar.planner.options import Options
from autopar.runtime.comm.world import World
from autopar.state.whole import whole_tensor
from autopar.tools.doctor.cluster import seconds_of
from autopar.tools.doctor.report import Finding
from autopar.tools.verify import TOLERANCES, relative_error
from autopar.util.units import format_bytes, format_seconds

NAMES = ("dp", "zero3", "1d", "pipeline", "auto", "zero1", "zero2", "sp", "cp", "ep", "2d", "2.5d")
_MOST_RANKS = 8  # that a strategy is tried on. Further ranks are data parallel copies of those.
_HEADS, _EXPERTS, _VOCABULARY = 8, 8, 512
_FAR_OFF = 3  # times the prediction, or a third of it
_FAST_FLOPS = 1e12  # a GPU that is faster gets a model that keeps it busy


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Experts(nn.Module):
    """A token's id picks its expert, so that no rounding can send it elsewhere than on one device."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(_EXPERTS, width, width) / width**0.5) for _ in range(2))

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        order = (choices := ids.flatten() % _EXPERTS).argsort()
        lengths = choices.bincount(minlength=_EXPERTS).tolist()

        def grouped(rows: Tensor, weights: Tensor) -> Tensor:
            return torch.cat([part @ weights[number] for number, part in enumerate(rows.split(lengths))])

        results = grouped(F.gelu(grouped(x.flatten(0, 1)[order], self.up)), self.down)
        return x + results[order.argsort()].view_as(x)


class _LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, has_experts: bool) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(_VOCABULARY, width), nn.Linear(width, _VOCABULARY)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.experts = _Experts(width) if has_experts else None

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.blocks(self.embedding(ids))
        x = self.experts(x, ids) if self.experts else x
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def _arrangement(name: str, count: int) -> tuple[Shape, object]:
    """The mesh and the strategy that try `name` on so many ranks. Raises OptionError if there is none."""
    inner = max(size for size in range(1, _MOST_RANKS + 1) if count % size == 0)
    if inner == count or name in ("dp", "zero1", "zero2", "zero3", "auto"):
        return Options(name).mesh_shapes(count, count, count)[0], name
    return (count // inner, *Options(name).mesh_shapes(inner, inner, inner)[0]), ("dp", name)


def check_strategy(world: World, name: str, hardware: Hardware, timeout: float) -> list[Finding]:
    try:
        mesh, strategy = _arrangement(name, world.size)
    except OptionError:
        return [Finding("skipped", f"{world.size} rank(s) form no grid for it.")]
    if name == "pipeline" and not world.can_send:
        return [Finding("skipped", "gloo cannot send CUDA tensors. It needs NCCL, and a GPU for each rank.")]
    torch.manual_seed(0)
    width, length = (1024, 256) if hardware.flops > _FAST_FLOPS and world.device.type != "cpu" else (128, 32)
    reference = _LanguageModel(width, max(2, mesh[-1] // 2) if name == "pipeline" else 2, name == "ep")
    batch = torch.randint(_VOCABULARY, (2, 4 * world.size, length)).to(world.device).unbind()
    options = {"strategy": strategy, "hardware": hardware, "timeout": timeout}
    model = autopar.autoparallelize(copy.deepcopy(reference), mesh, **options)
    loss, reference = autopar.train_step(model, *batch), reference.to(world.device)
    expected = torch.zeros_like(loss)
    for microbatch in zip(
        *(x.chunk(world.size) for x in batch), strict=True
    ):  # the whole batch may not fit on one device
        (part := reference(*microbatch) / world.size).backward()
        expected += part.detach()
    floor = 1e-3 * max(float(p.grad.abs().max()) for p in reference.parameters() if p.grad is not None)
    errors = {"the loss": relative_error(loss, expected)}
    for (key, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        grad: Any = ours.grad
        errors[f"the gradient of {key}"] = relative_error(whole_tensor(grad), theirs.grad, floor)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        autopar.train_step(model, *batch)
        optimizer.step()

    own = max(errors.items(), key=lambda item: item[1]), statistics.median(seconds_of(step, world))
    worst, times = zip(*world.gather_objects(own), strict=True)
    if wrong := [(rank, *each) for rank, each in enumerate(worst) if not each[1] <= TOLERANCES[torch.float32]]:
        return [
            Finding("FAILED", f"It differs from one device by {by:.1e} in {what}.", rank) for rank, what, by in wrong
        ]
    return _timing(autopar.get_plan(model), max(error for _, error in worst), max(times))


def _timing(plan: autopar.Plan, error: float, seconds: float) -> list[Finding]:
    figures = {"mesh": plan.mesh, "error": error, "bytes sent": plan.wire_bytes}
    figures |= {"seconds": seconds, "predicted seconds": plan.step_seconds}
    times = f"a step takes {format_seconds(seconds)}, predicted {format_seconds(plan.step_seconds)}"
    text = f"equals one device to {error:.0e}; sends {format_bytes(plan.wire_bytes)}; {times}"
    found = [Finding("ok", text, figures=figures)]
    if abs(math.log(seconds / plan.step_seconds)) > math.log(_FAR_OFF):
        found.append(Finding("warning", "The prediction is far off, so `auto` may choose badly. Is the machine busy?"))
    return found
