"""What a strategy's name means: which choices it leaves to the search on each of its mesh axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

from autopar.ir.graph import operands, type_of
from autopar.ir.layout import PARTIAL, REPLICATED, Layout, Placement, Shape, Split, is_storable
from autopar.ir.operators import OpSharding, Signature
from autopar.rules.experts import ALL_TO_ALL
from autopar.rules.ring import RING
from autopar.rules.summa import SUMMA
from autopar.runtime.kernels.flex import flex_attention
from autopar.search.propagate import HEAVY, Analysis
from autopar.search.shardings import Choice, choices_of

aten = torch.ops.aten


@dataclass(frozen=True)
class Offer:
    """An operator's choices on one axis."""

    kind: str
    unsplit: list[Choice]
    splits: dict[Choice, str]  # with the meaning of each one's family
    on_weights: bool  # it only prepares a weight
    by_experts: Sequence[Choice] = ()  # of a batched product with a stack of weights: those that split the stack
    between_experts: Sequence[Choice] = ()  # of a cheap operator: those that continue such a split
    by_heads: Sequence[Choice] = ()  # of an attention: those that split the heads of its keys too

    def meaning(self, *meanings: str) -> list[Choice]:
        return [choice for choice, meaning in self.splits.items() if meaning in meanings]

    @property
    def makes_activations(self) -> bool:
        return self.kind != "view" and not self.on_weights


def offer_of(analysis: Analysis, node: Node) -> Offer:
    (unsplit, splits), values = choices_of(analysis, node), operands(node)
    by_experts, between, by_heads = [], [], []
    if node.target in (aten.bmm.default, aten.matmul.default):
        stacks = [number for number, x in enumerate(values) if x in analysis.weights and type_of(x).ndim == 3]
        by_experts = [choice for choice in splits if any(choice.operands[number] == Split(0) for number in stacks)]
    elif node.target is flex_attention or any(RING in factors.rule.algorithms for factors in analysis.readings[node]):
        by_heads = [choice for choice in splits if choice.operands[1] == Split(1)]
    elif analysis.kind(node) not in HEAVY:
        between = [choice for choice in splits if choice.split and analysis.splits_experts(node, choice.split)]
    return Offer(analysis.kind(node), unsplit, splits, node in analysis.weights, by_experts, between, by_heads)


def _anything(offer: Offer) -> list[Choice]:
    return [*offer.unsplit, *offer.splits]


def _by_batch(offer: Offer) -> list[Choice]:
    tokens = offer.meaning("sequence", "other")
    return (
        offer.meaning("batch")
        or ((tokens or [*offer.splits]) if offer.kind == "matmul" else [])
        or [*offer.unsplit, *tokens]
    )


def _by_batch_and_experts(offer: Offer) -> list[Choice]:
    """Dense experts, which all see every token, are one batched product. What lies between two may be split alike."""
    if offer.on_weights:
        return _anything(offer)
    return [*offer.by_experts] or [*_by_batch(offer), *offer.between_experts]


def _by_features(offer: Offer) -> list[Choice]:
    features = [] if offer.kind == "norm" else offer.meaning("feature")
    if offer.kind == "matmul":
        return features or [*offer.splits] or offer.unsplit
    return (features if offer.kind in HEAVY else []) or [*offer.unsplit, *features]


def _by_features_and_sequence(offer: Offer) -> list[Choice]:
    tokens, others = offer.meaning("sequence") or offer.meaning("batch"), _by_features(offer)
    if offer.kind in HEAVY and offer.meaning("feature"):
        return others
    if offer.makes_activations and tokens:
        return [*tokens, *(choice for choice in others if choice.split)]
    return [*others, *offer.meaning("sequence", "batch")]


def _by_sequence(offer: Offer) -> list[Choice]:
    tokens = offer.meaning("sequence")
    if offer.kind == "view":
        return [*offer.unsplit, *offer.meaning("sequence", "batch", "other")]
    return [*tokens, *offer.by_heads] if tokens and not offer.on_weights else [*_by_batch(offer), *tokens]


def _by_microbatch(offer: Offer) -> list[Choice]:
    return offer.meaning("batch") or offer.unsplit


def _grid_rows(offer: Offer) -> list[Choice]:
    if offer.kind == "table":  # a lookup may go to the rank that holds the rows, and not the table to the lookup
        return [*offer.splits] or offer.unsplit
    return _anything(offer) if offer.on_weights else _by_batch(offer)


def _grid_columns(offer: Offer) -> list[Choice]:
    features = offer.meaning("feature")
    if offer.kind == "matmul":
        features = [choice for choice in features if PARTIAL not in choice.results] or features
    return (features if offer.makes_activations else []) or [*offer.unsplit, *features]


@dataclass(frozen=True, eq=False)
class Role:
    """What one mesh axis does."""

    narrow: Callable[[Offer], list[Choice]]
    # Parameters are stored whole, sharded, as they are computed with, or in any way. "across" shards matrices only,
    # along a dimension that no other axis splits.
    storage: Literal["whole", "sharded", "across", "computed", "any"]
    # What is freed after use and gathered again for backward: "weights", "activations".
    regathers: tuple[str, ...] = ()
    # Whether `no_sync` may hold gradients that are whole along this axis.
    holds_gradients: bool = True
    # Operators use one of these algorithms if they offer any.
    algorithms: tuple[str, ...] = ()
    grid_axis: int | None = None  # which of the algorithm's two axes this one is, if it needs a grid

    @property
    def is_open(self) -> bool:
        return self.storage == "any"


def named_shardings(
    op: Signature, plain: Sequence[OpSharding], offered: Sequence[OpSharding], roles: Sequence[Role], mesh: Shape
) -> list[OpSharding]:
    """Those in which every axis that names one of the operator's algorithms runs it. None if no axis does.

    An axis that names ring attention may exchange heads instead, unless it would then hold a whole square mask.
    """
    names = {each.method for each in offered}
    asking = {axis for axis, role in enumerate(roles) if mesh[axis] > 1 and not names.isdisjoint(role.algorithms)}
    may_exchange = RING.name in names and all(math.prod(mask.shape[-2:-1]) == 1 for mask in op.operands[3:])

    def obeys(sharding: OpSharding) -> bool:
        axes = sharding.algorithm.axes if sharding.algorithm else ()
        if any(roles[axis].grid_axis is not None for axis in asking):
            return [roles[axis].grid_axis for axis in axes] == [0, 1]
        exchanging = {axis for axis in asking if may_exchange and sharding.operands[1][axis] == Split(1)}
        return asking <= {*axes, *exchanging} and all(axis in asking or roles[axis] is AUTO for axis in axes)

    return [*filter(obeys, (*offered, *plain))] if asking else []


def storage_layouts(shape: Shape, useful: Sequence[Split], mesh: Shape, roles: Sequence[Role]) -> list[Layout]:
    """The ways to store a parameter that the roles allow: split along a leading dimension, or as is `useful`."""
    plain = [Split(dim) for dim, size in enumerate(shape) if size > 1]
    splits = list(dict.fromkeys([*plain[:2], *(Split(split.dim, split.outer) for split in useful)]))

    def allowed(size: int, role: Role) -> Sequence[Placement]:
        if size == 1 or not splits or role.storage == "whole" or (role.storage == "across" and len(plain) < 2):
            return [REPLICATED]
        return splits if role.storage in ("sharded", "across") else [REPLICATED, *splits]

    found = itertools.product(*map(allowed, mesh, roles))
    across = [axis for axis, role in enumerate(roles) if role.storage == "across"]
    return [x for x in found if is_storable(x, shape, mesh) and all(_crosses(x, axis) for axis in across)]


def _crosses(layout: Layout, axis: int) -> bool:
    """Whether a grid's two axes, `axis` and the next, split different dimensions."""
    rows, columns = layout[axis : axis + 2]
    return not (isinstance(rows, Split) and isinstance(columns, Split) and rows.dim == columns.dim)


AUTO, DP = Role(_anything, "any"), Role(_by_batch, "whole")
# A pipeline's own axis has no part in the search, which sees one stage. The microbatches are an axis in front.
STAGES, MICROBATCHES = Role(_anything, "computed"), Role(_by_microbatch, "whole")
ROWS = Role(
    _grid_rows, "across", ("weights", "activations"), holds_gradients=False, algorithms=(SUMMA.name,), grid_axis=0
)
COLUMNS = Role(_grid_columns, "computed", ("weights", "activations"), algorithms=(SUMMA.name,), grid_axis=1)

STRATEGIES: dict[str, tuple[Role, ...]] = {
    "auto": (AUTO,),
    "dp": (DP,),
    "zero1": (Role(_by_batch, "sharded"),),
    "zero2": (Role(_by_batch, "sharded", holds_gradients=False),),
    "zero3": (Role(_by_batch, "sharded", ("weights",), holds_gradients=False),),
    "1d": (Role(_by_features, "computed"),),
    "sp": (Role(_by_features_and_sequence, "computed", ("activations",)),),
    "cp": (Role(_by_sequence, "whole", ("activations",), algorithms=(RING.name,)),),
    "ep": (Role(_by_batch_and_experts, "computed", algorithms=tuple(each.name for each in ALL_TO_ALL)),),
    "2d": (ROWS, COLUMNS),
    "2.5d": (DP, ROWS, COLUMNS),
    "pipeline": (STAGES,),
}
