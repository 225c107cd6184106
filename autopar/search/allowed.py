"""Which of an operator's shardings one search may choose from, given its strategy, its pins and its microbatches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from autopar.ir.operators import AlgorithmUse, OpSharding
from autopar.rules.algorithm import Algorithm
from autopar.rules.registry import algorithms_of
from autopar.search.fusions import Fusions
from autopar.search.propagate import HEAVY, Analysis
from autopar.search.shardings import by_algorithms, leaves_a_rank_idle, plain_choice, shardings, whole_choice
from autopar.search.strategies import AUTO, MICROBATCHES, Role, named_shardings, offer_of
from autopar.search.target import Constraints


@dataclass(frozen=True)
class AllowedShardings:
    analysis: Analysis
    constraints: Constraints
    fusions: Fusions
    can_overlap: bool  # whether an operator may compute while its own messages travel

    def algorithm(self, node: Node, sharding: OpSharding) -> Algorithm:
        """What runs the operator under this sharding."""
        if sharding.fusion:
            return self.fusions[node]
        use = sharding.algorithm
        return algorithms_of(self.analysis.readings[node][sharding.reading].rule)[use.name] if use else Algorithm()

    def of(self, node: Node, pinned: bool) -> list[OpSharding]:
        """A pin outranks a strategy's name."""
        op, readings, mesh = self.analysis.signatures[node], self.analysis.readings[node], self.constraints.mesh
        offer, whole = offer_of(self.analysis, node), whole_choice(op)
        unsplit, splits = offer.unsplit, offer.splits
        roles = [AUTO if pinned and role is not MICROBATCHES else role for role in self.constraints.roles]
        per_axis = [role.narrow(offer) if size > 1 else [whole] for size, role in zip(mesh, roles, strict=True)]
        if settled := (self.constraints.by_microbatch or {}).get(node):
            per_axis[0] = [plain_choice(op, readings, settled)]
        elif self.constraints.num_stages:
            talking = [x for x in splits if x.split and x.split.factor in readings[x.split.reading].mixing]
            per_axis[0] = [choice for choice in per_axis[0] if choice not in talking] or unsplit
        found = shardings(op, readings, per_axis, mesh)
        needs_algorithm = settled and settled.algorithm  # to keep the microbatches apart
        if not found and not needs_algorithm:
            return shardings(op, readings, [[*choices, whole] for choices in per_axis], mesh)
        if offer.kind in HEAVY and AUTO not in roles:
            busy = [x for x in found if not any(leaves_a_rank_idle(x, readings[x.reading], f, mesh) for f in x.factors)]
            found = busy or found
        found = self._with_algorithms(node, found, roles) if readings else found
        if needs_algorithm and not any(each.algorithm for each in found):  # the other axes' splits rule it out
            whole_on_others = shardings(op, readings, [per_axis[0], *([whole] for _ in mesh[1:])], mesh)
            return found + self._with_algorithms(node, whole_on_others, roles)
        return found

    def _with_algorithms(self, node: Node, plain: list[OpSharding], roles: Sequence[Role]) -> list[OpSharding]:
        """A strategy that names an algorithm for its axes gets only that. Axes that are left open may use any."""
        mesh = self.constraints.mesh
        sites = [self.analysis.site(node, reading, mesh) for reading in range(len(self.analysis.readings[node]))]
        offered = [(x, x.algorithm) for each in plain for x in by_algorithms(each, sites[each.reading]) if x.algorithm]
        named = named_shardings(self.analysis.signatures[node], plain, [x for x, _ in offered], roles, mesh)

        def is_allowed(sharding: OpSharding, use: AlgorithmUse) -> bool:
            algorithm = self.algorithm(node, sharding)
            if algorithm.needs_overlap and not self.can_overlap:
                return False
            return algorithm.suits_any_strategy or all(roles[axis] is AUTO for axis in use.axes)

        alone = [x for x in plain if sites[x.reading].factors.windows.isdisjoint(x.factors)]
        found = named or alone + [x for x, use in offered if is_allowed(x, use)]
        if part := self.fusions.get(node):
            return found + [x for each in found for x in part.shardings(each, sites[each.reading])]
        return found
