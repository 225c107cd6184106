"""One operator apart from any graph: its call, and a way to shard it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node, map_arg

from autopar.ir.graph import TensorType, operands, symbolic_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Shape, Split, cuts, gradient_layout, local_shape
from autopar.ir.sizes import map_nest

ARRANGEMENT, READ_MASKS = "arrangement", "read_masks"


@dataclass(frozen=True)
class Hole:
    """Stands in a call for an operand by its number, the process group of some mesh axes, or the ARRANGEMENT."""

    key: int | tuple[int, ...] | str


class Signature(NamedTuple):
    """An operator's call, with a Hole for each tensor operand, and the types of its operands and results."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    single: bool = True  # it returns a tensor, and not a sequence of them

    @staticmethod
    def of(node: Node, symbolic: bool = False) -> Signature:
        typed, numbers = symbolic_type if symbolic else type_of, itertools.count()
        arguments = node.meta["symbolic"][:2] if symbolic and "symbolic" in node.meta else (node.args, node.kwargs)
        args, kwargs = map_arg(arguments, lambda _: Hole(next(numbers)))  # type: ignore[arg-type, return-value]
        made: Any = typed(node)
        single = isinstance(made, TensorType)
        return Signature(node.target, args, kwargs, (*map(typed, operands(node)),), (made,) if single else made, single)

    @property
    def flows(self) -> list[bool]:
        """For each operand, whether the operator sends it a gradient."""
        needed = any(result.requires_grad for result in self.results)
        return [needed and operand.requires_grad for operand in self.operands]

    def arguments(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments and keywords, with `values` for the operands."""
        return map_nest((self.args, self.kwargs), Hole, lambda hole: values[hole.key])


class FactorSplit(NamedTuple):
    """A split of one factor, under the operator's reading number `reading`."""

    reading: int
    factor: str
    outer: int = 1
    inner: int = 1


class AlgorithmUse(NamedTuple):
    """One of a rule's algorithms, the mesh axes that it communicates over, and further factors that they split."""

    name: str
    axes: tuple[int, ...]
    splits: tuple[FactorSplit, ...] = ()
    window: tuple[int, ...] = ()  # as its Site had it


class OpSharding(NamedTuple):
    """One way to run an operator on a mesh: the layouts of its tensors, and the factor that each axis splits."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    splits: tuple[FactorSplit | None, ...]
    algorithm: AlgorithmUse | None = None
    fusion: str = ""  # names the fused operator that it is a part of

    @property
    def reading(self) -> int:
        return next((split.reading for split in self.splits if split), 0)

    @property
    def method(self) -> str:
        """The name of its fused operator or its algorithm, if it has one."""
        return self.fusion or (self.algorithm.name if self.algorithm else "")

    @property
    def factors(self) -> list[str]:
        return sorted({split.factor for split in self.splits if split})

    def axes(self, factor: str) -> tuple[int, ...]:
        return tuple(axis for axis, split in enumerate(self.splits) if split and split.factor == factor)

    def factor_layout(self, factor: str) -> Layout:
        """The factor's layout, seen as a tensor of one dimension."""
        return tuple(Split(0, s.outer, s.inner) if s and s.factor == factor else REPLICATED for s in self.splits)

    def factor_size(self, sizes: Mapping[str, int], factor: str, mesh: Shape, coordinate: Shape | None = None) -> int:
        return local_shape(self.factor_layout(factor), (sizes[factor],), mesh, coordinate)[0]


def are_equivalent(a: Layout, b: Layout, kind: TensorType, mesh: Shape) -> bool:
    """Whether two layouts give every rank the same part of a tensor of this type, and of its gradient."""
    pairs = [(a, b), (gradient_layout(a), gradient_layout(b))] if kind.requires_grad else [(a, b)]
    return a == b or all(cuts(x, kind.shape, mesh) == cuts(y, kind.shape, mesh) for x, y in pairs)
