"""Works out what one rank calls for an operator or a reshard: once, or where sizes change, once for each new shape.

At a new shape the operator's call is derived from its rule again. Where the layouts do not suit the rule there, it runs
on whole operands.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autopar.ir import nodes as ir
from autopar.ir.graph import TensorType
from autopar.ir.layout import Cut, Layout, Shape, Split, cut_range, cuts, is_legal, local_shape, replicated
from autopar.ir.operators import Hole, OpSharding, Signature
from autopar.ir.rounding import is_users
from autopar.ir.sizes import Formula, PerShape, Sizes, as_planned, formulas_in
from autopar.rules.algorithm import Site
from autopar.rules.custom import USER_RULES
from autopar.rules.registry import algorithms_of, factors_of, is_derived
from autopar.rules.rule import Factors
from autopar.runtime.kernels.idle import Rehearsal, nothing
from autopar.runtime.kernels.opaque import pretend
from autopar.runtime.nodes.local_call import LocalCall
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.step import Step
from autopar.search.shardings import derive


@dataclass(frozen=True)
class Rank:
    """The rank that a graph is lowered for."""

    mesh: Shape
    coordinate: Shape
    device: torch.device
    dry: bool = False  # the graph will run on fake tensors, at the planned sizes


class Share:
    """One rank's share of one operator, as rules see it."""

    def __init__(self, op: Signature, readings: Sequence[Factors], sharding: OpSharding, rank: Rank) -> None:
        self._op, self._factors, self._sharding = op, readings[sharding.reading] if readings else None, sharding
        self._sizes = self._factors.sizes if self._factors else {}
        self._mesh, self._coordinate, self.device = rank.mesh, rank.coordinate, rank.device
        self.reads_whole_sizes = False  # the call has been built from a size that is not split

    @property
    def result_shapes(self) -> Sequence[Shape]:
        self.reads_whole_sizes = True
        pairs = zip(self._sharding.results, self._op.results, strict=True)
        return [local_shape(layout, result.shape, self._mesh, self._coordinate) for layout, result in pairs]

    def is_split(self, factor: str) -> bool:
        return bool(self._sharding.axes(factor))

    def size(self, factor: str) -> int:
        self.reads_whole_sizes |= not self.is_split(factor)
        return self._sharding.factor_size(self._sizes, factor, self._mesh, self._coordinate)

    def offset(self, factor: str) -> int:
        size, layout = self._sizes[factor], self._sharding.factor_layout(factor)
        found = [cut for cut in cuts(layout, (size,), self._mesh) if isinstance(cut, Cut)]
        return cut_range(found[-1], size, self._mesh, self._coordinate).start if found else 0

    def group(self, *factors: str) -> Hole:
        return Hole(tuple(sorted(axis for factor in factors for axis in self._sharding.axes(factor))))

    def call(self, runs: bool = True) -> LocalCall:
        """A rank whose share is empty makes zeros instead, as does any rank unless the operator `runs`."""
        op, factors, sharding = self._op, self._factors, self._sharding
        holes = [*map(Hole, range(len(op.operands)))]
        if factors and (use := sharding.algorithm):
            site = Site(op, factors, use.splits, self._mesh)
            return LocalCall(*algorithms_of(factors.rule)[use.name].kernel(sharding, site, holes))
        if not runs and is_users(op.target):
            shapes = [(shape, result.dtype) for shape, result in zip(self.result_shapes, op.results, strict=True)]
            return LocalCall(pretend, (shapes, self.device, op.single, *holes), {})
        if factors and not factors.rule.runs_empty and factors.rule.exchanges.keys().isdisjoint(sharding.factors):
            runs = runs and all(map(self.size, sharding.factors))
        if not runs:
            shapes = [(shape, result.dtype) for shape, result in zip(self.result_shapes, op.results, strict=True)]
            return LocalCall(nothing, (shapes, self.device, op.single, op.flows, self._rehearsal(), *holes), {})
        return self._plain_call()

    def _plain_call(self) -> LocalCall:
        local = self._factors and self._factors.rule.local
        return LocalCall(*((local and local(self, *map(Hole, range(len(self._op.operands))))) or self._op[:3]))

    def _rehearsal(self) -> Rehearsal:
        first = copy.copy(self)
        first._coordinate = (0,) * len(self._mesh)
        pairs = zip(self._sharding.operands, self._op.operands, strict=True)
        return Rehearsal(
            first._plain_call(), [(local_shape(layout, x.shape, self._mesh), x.dtype) for layout, x in pairs]
        )


def fitted(layout: Layout, shape: Shape) -> Layout:
    """The nearest layout that a tensor of this shape can have."""

    def fit(placement: Any) -> Any:
        whole_units = not isinstance(placement, Split) or (
            placement.outer * placement.inner and shape[placement.dim] % (placement.outer * placement.inner) == 0
        )
        return placement if whole_units else Split(placement.dim)

    layout = tuple(map(fit, layout))
    return layout if is_legal(layout, shape) else tuple(Split(p.dim) if isinstance(p, Split) else p for p in layout)


def _fitted_layouts(op: Signature, planned: OpSharding) -> OpSharding:
    sides = zip(planned[:2], (op.operands, op.results), strict=True)
    operands, results = (tuple(fitted(x, t.shape) for x, t in zip(*side, strict=True)) for side in sides)
    return planned._replace(operands=operands, results=results)


def sharding_at_new_shape(op: Signature, planned: OpSharding, mesh: Shape) -> OpSharding | None:
    return derive(op, factors_of(op), _fitted_layouts(op, planned), mesh)


def _call_at_new_shape(op: Signature, planned: OpSharding, rank: Rank) -> tuple[Callable[..., Any], bool]:
    """The call, and whether it depends on more than the sizes that are split."""
    readings, mesh = factors_of(op), rank.mesh
    operands, results, *_ = wanted = _fitted_layouts(op, planned)
    if sharding := derive(op, readings, wanted, mesh):
        share = Share(op, readings, sharding, rank)
        return share.call(), share.reads_whole_sizes
    whole = LocalCall(*op[:3])
    gathers = [Move.between(x, replicated(mesh), t.shape, mesh) for x, t in zip(operands, op.operands, strict=True)]
    slices = [Move.between(replicated(mesh), x, t.shape, mesh) for x, t in zip(results, op.results, strict=True)]

    def run_whole(step: Step, label: str, *xs: Any) -> Any:
        made = whole(step, label, *(LocalReshard([move], label)(step, x) for move, x in zip(gathers, xs, strict=True)))
        pairs = zip(slices, [made] if op.single else made or (), strict=True)
        parts = [LocalReshard([move], label)(step, x) for move, x in pairs]
        return parts[0] if op.single else parts

    return run_whole, True


def _for_any_count(
    op: Signature, sharding: OpSharding, formulas: Sequence[Formula], call: LocalCall
) -> LocalCall | None:
    """The planned call, if only counts of packed tokens change. They always split evenly, and merge with nothing."""
    if sharding.algorithm or call.target is nothing or not all(each.counts_tokens for each in formulas):
        return None
    if op.target in (torch.ops.aten.reshape.default, torch.ops.aten.expand.default) and formulas_in(op.operands):
        shape = [-1 if isinstance(whole, Formula) else own for whole, own in zip(op.args[1], call.args[1], strict=True)]
        return LocalCall(op.target, (Hole(0), shape), {})
    return None if formulas_in(op[1:3]) else call


class Binder:
    """Gives a call or a move, or else a PerShape of one. Equal nodes, as in repeated blocks, share it."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._known: dict[Any, Any] = {}

    def _formulas(self, nest: Any) -> list[Any]:
        return [] if self.rank.dry else formulas_in(nest)

    def with_layouts(self, kind: TensorType, layouts: Sequence[Layout], make: Callable[..., Any]) -> Any:
        """`make` gets the shape of a tensor and these layouts, all at a call's sizes."""
        if not (formulas := self._formulas((kind, layouts))):
            return make(*as_planned((kind.shape, *layouts)))

        def bind(sizes: Sizes) -> Any:
            shape = sizes.fill(kind.shape)
            return make(shape, *(fitted(layout, shape) for layout in sizes.fill(layouts)))

        return PerShape(formulas, bind)

    def move(self, old: ir.Value, new: ir.Value, fresh: bool, replicas: Shape = ()) -> Move | PerShape[Move]:
        if (key := (new.type, old.layout, new.layout, fresh, replicas)) not in self._known:
            self._known[key] = self.with_layouts(
                new.type, key[1:3], lambda shape, a, b: Move.between(a, b, shape, self.rank.mesh, fresh, replicas)
            )
        return self._known[key]

    def operator(self, node: ir.Op) -> LocalCall | PerShape[Any]:
        op, sharding = node.signature, node.sharding
        if (key := (op.target, repr(op[1:3]), op[3:], sharding, node.is_opaque)) not in self._known:
            self._known[key] = self._operator(op, sharding, not (self.rank.dry and node.is_opaque))
        return self._known[key]

    def _operator(self, op: Signature, sharding: OpSharding, runs: bool) -> LocalCall | PerShape[Any]:
        """Whether a built-in rule holds depends only on the sizes that are split, and so do most of their calls."""
        planned = as_planned(op)
        share = Share(planned, factors_of(planned), as_planned(sharding), self.rank)
        found, formulas = share.call(runs), self._formulas((op, sharding))
        if formulas and (lasting := _for_any_count(op, sharding, formulas, found)):
            return lasting
        sides = zip(op.operands + op.results, sharding.operands + sharding.results, strict=True)
        split_sizes = [(kind.shape[p.dim], p) for kind, layout in sides for p in layout if isinstance(p, Split)]
        is_users = getattr(op.target, "function", op.target) in USER_RULES
        unknown = sharding.algorithm or is_users or is_derived(op.target)
        reads_all = unknown or self._formulas(op[1:3])
        if (reads_all or share.reads_whole_sizes) and runs and not (unknown or sharding.factors):
            whole = PerShape(formulas, lambda sizes: LocalCall(*sizes.fill(op[:3])))
            return whole if self._formulas(op[1:3]) else LocalCall(*planned[:3])
        if not formulas or not (reads_all or share.reads_whole_sizes or self._formulas(split_sizes)):
            return found
        by_split_sizes: dict[str, Any] = {}

        def bind(sizes: Sizes) -> Callable[..., Any]:
            if known := by_split_sizes.get(key := repr(sizes.fill(split_sizes))):
                return known
            found, reads_more = _call_at_new_shape(sizes.fill(op), sizes.fill(sharding), self.rank)
            return found if reads_all or reads_more else by_split_sizes.setdefault(key, found)

        return PerShape(formulas, bind)
