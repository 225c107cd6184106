"""What an optimizer adds to a step's memory and time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from autopar.ir.graph import TensorType

_TABLE_ASPECT = 7


class Optimizer(NamedTuple):
    """The script builds its own optimizer. This only tells the planner which to leave room for."""

    name: str
    moments: int  # tensors of state for each parameter
    passes: int  # over a parameter's bytes in a step, with two for writing and clearing the gradient
    temporaries: int  # of the size of the parameter that it is updating
    works_on_all: bool = False  # on a GPU it updates all parameters at once, with one temporary for each
    moment_itemsize: int | None = None  # if not the parameter's
    iterations: int = 0  # of Newton and Schulz, by which it orthogonalizes each matrix's update

    def orthogonalizes(self, kind: TensorType | Tensor) -> bool:
        """By custom, not embeddings and heads, which are far longer than wide. They get AdamW, as vectors do."""
        sides = kind.shape[-2:]
        return self.iterations > 0 and len(sides) == 2 and max(sides) < _TABLE_ASPECT * min(sides)

    def flops(self, kind: TensorType | Tensor) -> float:
        """Of the whole parameter's update."""
        short, long = sorted(kind.shape[-2:]) if self.orthogonalizes(kind) else (0, 0)
        return self.iterations * math.prod(kind.shape[:-2]) * short * short * (4 * long + 2 * short)

    def state_bytes(self, nbytes: int, kind: TensorType | Tensor) -> int:
        """For `nbytes` of a parameter of this type."""
        itemsize = kind.dtype.itemsize
        moments = 1 if self.orthogonalizes(kind) else self.moments
        return kind.requires_grad * moments * nbytes * (self.moment_itemsize or itemsize) // itemsize

    def resting_bytes(self, nbytes: int, kind: TensorType | Tensor) -> int:
        """The parameter, its gradient and its state."""
        return nbytes * (1 + kind.requires_grad) + self.state_bytes(nbytes, kind)

    def resting_memory(self, shards: Sequence[tuple[int, TensorType | Tensor]], cpu: bool) -> dict[str, int]:
        """What a rank holds during the update, by purpose. It takes each shard's bytes, with its parameter."""
        trained = [nbytes for nbytes, kind in shards if kind.requires_grad]
        return {
            "weights": sum(nbytes for nbytes, _ in shards),
            "gradients": sum(trained),
            "optimizer state": sum(self.state_bytes(*shard) for shard in shards),
            "optimizer scratch": self.scratch_bytes(trained, cpu),
        }

    def scratch_bytes(self, sizes: Sequence[int], cpu: bool) -> int:
        return sum(sizes) if self.works_on_all and not cpu else self.temporaries * max(sizes, default=0)


ADAMW = Optimizer("adamw", 2, 9, 2, works_on_all=True)
OPTIMIZERS = {
    each.name: each
    for each in (
        ADAMW,
        Optimizer("fused-adamw", 2, 9, 0),
        Optimizer("adamw-8bit", 2, 6, 2, moment_itemsize=1),
        Optimizer("sgd", 1, 7, 1),  # with momentum
        Optimizer("adafactor", 0, 12, 2),  # its rows and columns of state are negligible
        Optimizer("muon", 2, 12, 2, works_on_all=True, iterations=5),
    )
}
