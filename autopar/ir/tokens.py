"""Describes which tokens a graph needs, apart from any batch.

The tokens of a batch form a grid of rows and positions. A dense tensor has an entry for each. A packed tensor has one
for each token of a selection, along a single dimension, and then some filler: copies of a live token, which get no
gradient. Tokens that are sure to have equal values, as in a prompt that several rows begin with, may share one entry.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from autopar.ir.operators import Hole
from autopar.ir.sizes import Formula, map_nest

Size = int | Formula


@dataclass(frozen=True)
class Grid:
    """The tokens of a batch. An encoder and its decoder have a grid each."""

    number: int
    rows: Size
    length: Size


class Window(NamedTuple):
    """The positions of each row that a tensor holds, such as all but the last after a shift."""

    start: int
    length: Size


@dataclass(frozen=True)
class Need:
    """Tokens that something reads. `values` follow from the inputs alone, and say which.

    unequal    those where a value differs from `constant`: a label that is not ignored, a mask that is not zero
    position   the one at the position `constant` of each row
    indexed    those at the rows and positions in the two values
    visible    those that attention's masks do not hide
    all        every one
    """

    kind: Literal["unequal", "position", "indexed", "visible", "all"]
    grid: Grid
    window: Window
    values: tuple[Node, ...] = ()
    dims: tuple[int, ...] = ()  # of the tokens, in an "unequal" value
    constant: int = 0


@dataclass(frozen=True)
class Selection:
    """The tokens of some needs. If `attended`, those of all the grid's needs, and all that they attend to."""

    grid: Grid
    needs: frozenset[Need] = frozenset()
    attended: bool = False

    def covers(self, other: Selection) -> bool:
        return self.attended or (not other.attended and self.needs >= other.needs)

    def __or__(self, other: Selection) -> Selection:
        if self.attended or other.attended:
            return Selection(self.grid, attended=True)
        return Selection(self.grid, self.needs | other.needs)


@dataclass(frozen=True)
class Index:
    """For each token of `target`, where `source` has it. None stands for a dense tensor."""

    grid: Grid
    window: Window
    source: Selection | None
    target: Selection | None
    ndim: int  # a tensor has its tokens in one dimension or two
    broadcast: tuple[bool, bool] = (False, False)  # a dense source has one row for all, or one position
    marks_filler: bool = False  # with -1, as it always marks a token that `source` lacks
    only: Need | None = None  # the tokens outside this count as lacking
    counts: bool = False  # it holds no places, but how many tokens each entry of `target` stands for


@dataclass(frozen=True)
class Source:
    """A dense tensor that packed operators read. Tokens can share an entry only if they read the same from it.

    That is so at equal values, which must be known ahead of the graph. If it has one row for all, it is also so at
    equal positions, and `value` is None.
    """

    value: Node | None
    grid: Grid
    window: Window
    dims: tuple[int, ...]  # of its tokens. One below zero is a dimension that it lacks.
    attended: bool  # it is read at the tokens that attention works on
    shape: tuple[Size, ...] | None = None  # as which it is read, if that is not its own


class RecipeStep(NamedTuple):
    """One pointwise call of a Recipe."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Leaf(NamedTuple):
    """A tensor that a Recipe reads. As `shape`, it broadcasts to rows, heads, queries and keys."""

    value: Node
    shape: tuple[Size, ...]
    learnt: bool  # it depends on parameters, as a relative position bias does


@dataclass(frozen=True)
class Recipe:
    """Pointwise steps that make attention's mask, or that take its scores to the input of its softmax.

    Holes count the scores, then the leaves, then the steps. Being pointwise, it runs as well on a few tokens.
    """

    leaves: tuple[Leaf, ...]
    steps: tuple[RecipeStep, ...]
    result: int

    def run(self, scores: object, leaves: Sequence[object], device: torch.device) -> Any:
        values = [scores, *leaves]
        for target, *arguments in self.steps:
            args, kwargs = map_nest(arguments, Hole, lambda hole: values[hole.key])
            values.append(target(*args, **kwargs | {"device": device} if "device" in kwargs else kwargs))
        return values[self.result]


@dataclass(frozen=True, eq=False)
class Mask:
    """What the queries of one grid see of the keys of another, or of the same. Layers that agree in it share one."""

    queries: Grid
    keys: Grid
    recipe: Recipe | None
    causal: bool
    scale: float | None
    spelt_out: bool  # the model has written out the products and the softmax, and the recipe takes the scores
    only_hides: bool  # the recipe scales the scores and hides keys, unless its leaves' values make it do more
    softmax_dtype: object = None
    has_sinks: bool = False  # the recipe's first leaf is one more score for each head, whose weight is dropped


@dataclass(frozen=True)
class Packing:
    """All that a packed graph needs worked out for each batch."""

    needs: tuple[Need, ...]
    masks: tuple[Mask, ...]
    selections: tuple[Selection, ...]
    shared: frozenset[Selection] = frozenset()  # those in which equal tokens have one entry
    sources: tuple[Source, ...] = ()  # all that those read
    compared: frozenset[Mask] = frozenset()  # masks whose leaves are among the sources, so a bias is no obstacle
    from_the_start: frozenset[Grid] = frozenset()  # their tokens are equal only if all before them in their rows are
    balanced: Selection | None = None  # other ranks may compute its tokens, each of which has a batch of its own

    @property
    def count_names(self) -> list[str]:
        """The symbol for each selection's number of tokens, filler included, and for those that balancing leaves."""
        return [f"tokens{number}" for number in range(len(self.selections) + bool(self.balanced))]
