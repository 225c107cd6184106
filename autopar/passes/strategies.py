"""What a strategy's name means: which choices it leaves to the search on one mesh axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from autopar.passes.options import Choice
from autopar.passes.propagate import HEAVY, Analysis


@dataclass(frozen=True)
class Offer:
    """An operator's choices on one axis."""

    kind: str
    unsplit: list[Choice]
    splits: dict[Choice, str]  # with the meaning of each one's family

    def meaning(self, *meanings: str) -> list[Choice]:
        return [choice for choice, meaning in self.splits.items() if meaning in meanings]


def _anything(offer: Offer) -> list[Choice]:
    return [*offer.unsplit, *offer.splits]


def _by_batch(offer: Offer) -> list[Choice]:
    tokens = offer.meaning("sequence", "other")
    return offer.meaning("batch") or (tokens if offer.kind == "matmul" else []) or [*offer.unsplit, *tokens]


def _by_features(offer: Offer) -> list[Choice]:
    features = [] if offer.kind == "norm" else offer.meaning("feature")
    return (features if offer.kind in HEAVY else []) or [*offer.unsplit, *features]


@dataclass(frozen=True)
class Role:
    narrow: Callable[[Offer], list[Choice]]
    # Parameters are stored whole, sharded, as they are computed with, or in any way.
    storage: Literal["whole", "sharded", "computed", "any"]


ROLES = {
    "auto": Role(_anything, "any"),
    "dp": Role(_by_batch, "whole"),
    "1d": Role(_by_features, "computed"),
}


def narrow(
    role: Role, analysis: Analysis, node: Node, unsplit: Sequence[Choice], splits: dict[Choice, str]
) -> list[Choice]:
    return role.narrow(Offer(analysis.kind(node), list(unsplit), splits))
