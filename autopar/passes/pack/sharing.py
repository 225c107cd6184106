"""Proves that tokens with equal inputs get equal values, so that rows can share the prefix that they have in common.

A packed operator treats each token by itself. So it gives two tokens the same result if it draws no numbers, and they
read the same from each dense tensor. Their gradients may be added first if its backward is linear. Attention is left
to each batch, in which it must show both tokens the same keys, with the same bias. A dense value that
is made from earlier tokens, as by a causal convolution, is equal where the rows are equal from their start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch.fx import Node

from autopar.ir.graph import (
    ancestors,
    module_of,
    operands,
    operator_name,
    producer,
    symbolic_type,
    type_of,
)
from autopar.ir.tokens import Grid, Mask, Selection, Source, Window
from autopar.passes.pack.causality import Causality, Unproved
from autopar.passes.pack.liveness import DENSE, Liveness, covers
from autopar.passes.pack.recipes import is_repeatable
from autopar.passes.pack.tokens import TokenView
from autopar.search.propagate import Analysis


class _Unshareable(Exception):
    """The message says why, for the plan."""


def _sources_of_bias(mask: Mask) -> list[Source] | None:
    """What decides a score besides its query and key. None if each batch has to show that the mask only hides keys."""
    leaves = [leaf for leaf in (mask.recipe.leaves if mask.recipe else ()) if leaf.shape]
    if mask.only_hides and not any(type_of(leaf.value).is_floating for leaf in leaves):
        return None
    grid, whole, sources = mask.queries, Window(0, mask.queries.length), []
    for value, shape, is_learnt in leaves:
        rows, _, queries, keys = shape
        if (is_learnt or rows == 1) and (queries, keys) != (1, 1):
            sources.append(Source(None, grid, whole, (), True))
        elif rows != 1 and 1 in (queries, keys):
            sources.append(Source(value, grid, whole, (0, 2 if keys == 1 else 3), True, shape))
        elif rows != 1 and mask.only_hides:
            return None
        elif rows != 1:
            raise _Unshareable("attention changes its scores, under a whole mask for each row")
    return sources


class Sharing:
    """`shared` has the selections whose equal tokens may be computed once, and `sources` what tells tokens apart."""

    def __init__(self, analysis: Analysis, liveness: Liveness, is_linear: Callable[[Node], bool]) -> None:
        """`is_linear` says that of an operator's backward."""
        self._is_linear = is_linear
        self._analysis, self._liveness, packing = analysis, liveness, liveness.packing
        self.shared: set[Selection] = set()
        self.compared: set[Mask] = set()
        self.sources: dict[Source, None] = {}
        self.from_the_start: set[Grid] = set()
        self.why_not = "" if packing.masks else "no attention runs sequence by sequence"
        crossed = {grid for mask in packing.masks if mask.queries != mask.keys for grid in (mask.queries, mask.keys)}
        for grid in dict.fromkeys(mask.queries for mask in packing.masks):
            self._causality, self._reads_earlier_tokens = Causality(analysis, liveness, grid, is_linear), False
            try:
                if grid in crossed:
                    raise _Unshareable("its rows attend to another sequence")
                self._share(grid)
            except _Unshareable as error:
                self.why_not = str(error)

    def _share(self, grid: Grid) -> None:
        biases = {mask: _sources_of_bias(mask) for mask in self._liveness.packing.masks if mask.queries == grid}
        levels = {node: self._liveness.levels.get(node) for node in self._analysis.graph.nodes}
        own = {node: level for node, level in levels.items() if level and level.grid == grid}
        attended = {node: level for node, level in own.items() if level.attended}
        sources = self._sources_of(attended) + [source for sources in biases.values() for source in sources or ()]
        needs_the_rest = self._reads_earlier_tokens  # which may have been made in any selection
        try:
            sources += self._sources_of({node: level for node, level in own.items() if not level.attended})
            self.from_the_start |= {grid} if self._reads_earlier_tokens else set()
        except _Unshareable as error:
            if needs_the_rest:
                raise
            own, self.why_not = attended, str(error)
        self.shared.update(own.values())
        self.sources |= dict.fromkeys(sources)
        self.compared.update(mask for mask, sources in biases.items() if sources is not None)

    def _sources_of(self, levels: dict[Node, Selection]) -> list[Source]:
        return [source for node, level in levels.items() for source in self._read_by(node, level)]

    def _read_by(self, node: Node, level: Selection) -> Iterator[Source]:
        tokens, where = self._liveness.tokens, module_of(node) or "the model"
        attention = tokens.attentions.get(node)
        if "random" in node.meta or (attention and attention.random is not None):
            raise _Unshareable(f"the rows would share the dropout in {where}")
        if attention:
            read = [(x, tokens.views[x], True) for x in (attention.query, attention.key, attention.value)]
        else:
            if not self._is_linear(node):
                raise _Unshareable(f"the backward of {operator_name(node)} in {where} may not be linear")
            pairs = zip(operands(node), tokens.readings[node], strict=True)
            read = [(x, tokens.own_views[node].at(each.dims), each.linked) for x, each in pairs if each]
        for value, view, is_linked in read:
            own = self._liveness.levels.get(producer(value)[0], DENSE)
            if own is DENSE or not (is_linked and covers(own, level)):
                yield from self._sources(value, tokens.views[value] if is_linked else view, level, where)

    def _sources(self, value: Node, view: TokenView, level: Selection, where: str) -> list[Source]:
        has_one_row = len(view.dims) == 2 and (view.dims[0] < 0 or symbolic_type(value).shape[view.dims[0]] == 1)
        if has_one_row:
            return [Source(None, level.grid, view.window, (), level.attended)]
        if is_repeatable(value, self._analysis):
            return [Source(value, level.grid, view.window, view.dims, level.attended)]
        with contextlib.suppress(Unproved):
            self._reads_earlier_tokens = True
            return self._causality.prove(value, view)
        if draws := [x for x in ancestors([value]) if "random" in x.meta]:
            raise _Unshareable(f"the rows would share the dropout in {module_of(min(draws)) or 'the model'}")
        raise _Unshareable(f"{where} reads values that are computed for each row by itself")
