"""Proves that tokens with equal inputs get equal values, so that rows can share the prefix that they have in common.

A packed operator treats each token by itself. So it gives two tokens the same result if it draws no numbers, and they
read the same from each dense tensor. Their gradients may be added first if its backward is linear. Attention is left
to each batch, in which it must show both tokens the same keys.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from autopar.ir.graph import ancestors, module_of, needs_gradient, operands, operator_name, producer, symbolic_type
from autopar.ir.tokens import Grid, Selection, Source
from autopar.passes.pack.liveness import DENSE, Liveness, covers
from autopar.passes.pack.recipes import is_repeatable
from autopar.passes.pack.tokens import TokenView
from autopar.search.propagate import Analysis


class _Unshareable(Exception):
    """The message says why, for the plan."""


class Sharing:
    """`shared` has the selections whose equal tokens may be computed once, and `sources` what tells tokens apart."""

    def __init__(self, analysis: Analysis, liveness: Liveness) -> None:
        self._analysis, self._liveness, packing = analysis, liveness, liveness.packing
        self.shared: set[Selection] = set()
        self.sources: dict[Source, None] = {}
        self.why_not = "" if packing.masks else "no attention runs sequence by sequence"
        crossed = {grid for mask in packing.masks if mask.queries != mask.keys for grid in (mask.queries, mask.keys)}
        for grid in dict.fromkeys(mask.queries for mask in packing.masks):
            try:
                if grid in crossed:
                    raise _Unshareable("its rows attend to another sequence")
                if not all(mask.only_hides for mask in packing.masks if mask.queries == grid):
                    raise _Unshareable("attention does more to its scores than to scale and mask them")
                self._share(grid, attended=True)
                self._share(grid, attended=False)
            except _Unshareable as error:
                self.why_not = str(error)

    def _share(self, grid: Grid, attended: bool) -> None:
        levels = {node: self._liveness.levels.get(node) for node in self._analysis.graph.nodes}
        own = {x: level for x, level in levels.items() if level and (level.grid, level.attended) == (grid, attended)}
        self.sources |= dict.fromkeys([source for node, level in own.items() for source in self._read_by(node, level)])
        self.shared.update(own.values())

    def _read_by(self, node: Node, level: Selection) -> Iterator[Source]:
        tokens, where = self._liveness.tokens, module_of(node) or "the model"
        attention = tokens.attentions.get(node)
        if "random" in node.meta or (attention and attention.random is not None):
            raise _Unshareable(f"the rows would share the dropout in {where}")
        if attention:
            read = [(x, tokens.views[x], True) for x in (attention.query, attention.key, attention.value)]
        else:
            if needs_gradient(node) and not all(x.rule.linear_backward for x in self._analysis.readings[node]):
                raise _Unshareable(f"the backward of {operator_name(node)} in {where} may not be linear")
            pairs = zip(operands(node), tokens.readings[node], strict=True)
            read = [(x, tokens.own_views[node].at(each.dims), each.linked) for x, each in pairs if each]
        for value, view, is_linked in read:
            own = self._liveness.levels.get(producer(value)[0], DENSE)
            if own is DENSE or not (is_linked and covers(own, level)):
                yield self._source(value, tokens.views[value] if is_linked else view, level, where)

    def _source(self, value: Node, view: TokenView, level: Selection, where: str) -> Source:
        has_one_row = len(view.dims) == 2 and (view.dims[0] < 0 or symbolic_type(value).shape[view.dims[0]] == 1)
        if has_one_row:
            return Source(None, level.grid, view.window, (), level.attended)
        if is_repeatable(value, self._analysis):
            return Source(value, level.grid, view.window, view.dims, level.attended)
        if draws := [x for x in ancestors([value]) if "random" in x.meta]:
            raise _Unshareable(f"the rows would share the dropout in {module_of(min(draws)) or 'the model'}")
        raise _Unshareable(f"{where} reads values that are computed for each row by itself")
