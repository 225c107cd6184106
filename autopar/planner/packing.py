"""The packed graph: at the example's counts of tokens, at the fullest batch's, and for each new batch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from autopar import _torch
from autopar.capture.guards import Values
from autopar.ir.graph import ancestors, module_of, needs_gradient, role_of
from autopar.ir.nodes import Outcome
from autopar.ir.operators import Signature
from autopar.ir.rounding import is_users
from autopar.ir.sizes import MAX_SHAPES, Sizes
from autopar.ir.tokens import Index
from autopar.passes.pack.attention import find_attention
from autopar.passes.pack.liveness import Liveness
from autopar.passes.pack.rewrite import Rewriter
from autopar.passes.pack.tokens import Tokens
from autopar.planner.derived_rules import LINEAR_BACKWARDS, keeps_zeros
from autopar.runtime.comm.copies import beside_the_queue, mark_queue, start_download
from autopar.runtime.comm.startup import asks_for_native
from autopar.runtime.kernels.ops import without_autocast
from autopar.runtime.kernels.packed import on_device
from autopar.runtime.kernels.packed_attention import packed_attention
from autopar.runtime.packing.arrangement import Arrangement
from autopar.runtime.packing.survey import Survey, fullest_survey, take_survey
from autopar.search.captured import Captured, Decided
from autopar.search.propagate import Analysis

TITLE = "compute only the live tokens"
_LEAST_DEAD = 0.1  # the share of the example's tokens from which packing pays
_LEAST_LIVE = 0.03
_LOOKS_EVERY = 64  # calls, and before that at each power of two


class Unpackable(Exception):
    """The graph stays dense. The message says why, for the plan."""


class Packer:
    """The packed graph is the same at any counts but for its sizes, so one solution serves it at all of them."""

    def __init__(
        self,
        dense: Captured,
        inputs: Sequence[Tensor],
        num_ranks: int,
        device: torch.device,
        splits_sequences: bool,
        unpadded: bool,
    ) -> None:
        """`inputs` are the example's. If a strategy `splits_sequences` over the ranks, attention stays dense."""
        self._dense, self._num_ranks, self._device, analysis = dense, num_ranks, device, dense.analysis
        found = (
            {} if splits_sequences else {x: find_attention(x, analysis, num_ranks, device) for x in analysis.operators}
        )
        self._keeps_zeros: dict[tuple[object, str], bool] = {}
        tokens = Tokens(analysis, {node: attention for node, attention in found.items() if attention}, self._may_drop)
        self._liveness = Liveness(dense, tokens, unpadded)
        self.packing, self.is_required = self._liveness.packing, bool(self._liveness.shown)
        self._layers = [x for x in analysis.operators if self._liveness.levels.get(x) and analysis.kind(x) == "matmul"]
        if not self._layers and not self.is_required:
            raise Unpackable(f"every token of every layer reaches the loss, a buffer or an output{self._unproved}")
        if not dense.program.state.hold():
            raise Unpackable("the call reads Python values that change by themselves")
        self._planned = dense.program.symbols.planned if dense.program.symbols else Sizes({})
        self._example = self._survey(dense.program.sources(inputs), self._planned)
        self._at: dict[tuple[int, ...], Captured] = {}
        self._indices: Sequence[Index] = ()
        self._calls = itertools.count(1)
        self._has_seen_sparse = False
        self._downloading: Any = None  # copies of a batch that are on their way to the host
        self._arranged = functools.cache(self._arrange_planned)
        self._sizes = functools.lru_cache(MAX_SHAPES)(lambda symbols: Sizes(dict(symbols)))

    def _may_drop(self, node: Node) -> bool:
        """A backward that the user has written may add a gradient of its own, such as a penalty's."""
        function = getattr(node.target, "function", node.target)
        if not (is_users(node.target) and needs_gradient(node)) or function.__module__.startswith("autopar."):
            return True
        if function in LINEAR_BACKWARDS:
            return True
        op = Signature.of(node)
        if (key := (function, repr((getattr(node.target, "constants", None), op[1:])))) not in self._keeps_zeros:
            state = keeps_zeros(op, self._device)
            self._keeps_zeros[key] = state is not None
            self._dense.program.state.conditions += [] if state is None else [state.hold]
        return self._keeps_zeros[key]

    @property
    def _unproved(self) -> str:
        names = {getattr(key[0], "__name__", ""): None for key, is_proved in self._keeps_zeros.items() if not is_proved}
        return f"; all are kept up to {', '.join(names)}, whose backward may give padding a gradient" if names else ""

    def _survey(self, sources: Sequence[Tensor], sizes: Sizes, on_host: bool = False) -> Survey:
        values = Values(0, sizes=sizes, on_host=on_host)
        values.known.update(zip(self._dense.analysis.placeholders, sources, strict=True))

        def no_values(_: str) -> Exception:
            return Unpackable("the example has no values to count them in")

        inputs = [x for node, x in values.known.items() if role_of(node) == "input"]
        with _torch.real_tensors(), torch.no_grad(), without_autocast(self._device.type), beside_the_queue(inputs):
            return take_survey(self.packing, sizes, functools.partial(values.compute, error=no_values))

    def _arrange(self, survey: Survey, num_bins: int) -> Arrangement:
        arrangement = Arrangement(self.packing, survey, num_bins, self._num_ranks)
        arrangement.indices = self._indices
        return arrangement

    def _arrange_planned(self, num_bins: int, fullest: bool) -> Arrangement:
        return self._arrange(fullest_survey(self.packing, self._planned) if fullest else self._example, num_bins)

    @functools.cached_property
    def pays(self) -> bool:
        """A mask that is an input will hide padding in later batches, even if it hides none in the example."""
        leaves = [leaf.value for x in self.packing.masks if x.recipe for leaf in x.recipe.leaves if not leaf.learnt]
        has_mask = any(role_of(x) == "input" for x in ancestors(leaves))
        return self.is_required or has_mask or self._is_sparse(self._arranged(1, False))

    @property
    def is_typical(self) -> bool:
        """An example with next to no labels says little about later batches, so the search prices the fullest."""
        return all(flags.mean() >= _LEAST_LIVE for need, flags in self._example.needs.items() if need.kind == "unequal")

    def _is_sparse(self, arrangement: Arrangement) -> bool:
        levels, shape = {*filter(None, map(self._liveness.levels.get, self._layers))}, arrangement.survey.shape
        return any(arrangement.num_live(x) <= (1 - _LEAST_DEAD) * math.prod(shape(x.grid)) for x in levels)

    def has_come_to_pay(self, sources: Sequence[Tensor], sizes: Sizes | None) -> bool:
        """For a call of the dense graph, after an example that did not pay. It looks at ever fewer batches."""
        count, sizes = next(self._calls), self._planned if sizes is None else sizes
        if self._downloading:
            (copies, their_sizes, event), self._downloading = self._downloading, None
            event.synchronize()
            self._has_seen_sparse |= self._is_sparse_batch(copies, their_sizes)
        if not self._has_seen_sparse and count % _LOOKS_EVERY and count.bit_count() > 1:
            return False
        roles = [role_of(node) for node in self._dense.analysis.placeholders]
        small = [
            role == "input" and type(x) is Tensor and not x.is_floating_point()
            for x, role in zip(sources, roles, strict=True)
        ]
        far = [is_small and (asks_for_native() or not x.is_cpu) for x, is_small in zip(sources, small, strict=True)]
        if self._has_seen_sparse or not any(far):
            return self._is_sparse_batch(sources, sizes)
        # Reading them now would make the host wait for the device, so the next call looks at copies.
        copies = [start_download(x) if is_far else x for x, is_far in zip(sources, far, strict=True)]
        self._downloading = copies, sizes, mark_queue(self._device)
        return False

    def _is_sparse_batch(self, sources: Sequence[Tensor], sizes: Sizes) -> bool:
        return self._is_sparse(self._arrange(self._survey(sources, sizes, on_host=True), 1))

    def num_bins(self, solution: Decided | None) -> int:
        """Enough that every attention's share of the tokens consists of whole bins."""
        if solution is None:
            return 1
        attentions = self.captured().analysis.graph.find_nodes(op="call_function", target=packed_attention)
        ways = (math.prod(solution.mesh[axis] for axis in solution.shardings[x.name].axes("t")) for x in attentions)
        return math.lcm(*ways)

    def filler_share(self, num_bins: int) -> float:
        """The tokens that so many bins add to the example's, as a share of those."""
        attended = [number for number, selection in enumerate(self.packing.selections) if selection.attended]
        one, many = (sum(self._arranged(n, False).counts[at] for at in attended) for n in (1, num_bins))
        return many / one - 1 if one else 0

    def captured(self, solution: Decided | None = None, fullest: bool = False) -> Captured:
        """With the bins that `solution` asks for, and for the example or for a batch with no dead token."""
        arrangement = self._arranged(self.num_bins(solution), fullest)
        if arrangement.counts not in self._at:
            rewriter = Rewriter(self._dense, self._liveness, self.packing, arrangement.counts)
            self._indices = [*rewriter.indices]
            program = dataclasses.replace(self._dense.program, graph=rewriter.graph)
            self._at[arrangement.counts] = dataclasses.replace(
                self._dense, program=program, analysis=Analysis(rewriter.graph), filler_share=self.filler_share
            )
        arrangement.indices = self._indices
        return dataclasses.replace(self._at[arrangement.counts], arrangement=arrangement)

    def outcome(self, solution: Decided) -> Outcome:
        if solution.stages:
            return Outcome(TITLE, False, "a pipeline, like accumulation, keeps the shape of the batch")
        if not solution.packed:
            other = "the plan that was passed, the memory limit or too few sequences for the ranks keep the batch dense"
            return Outcome(TITLE, False, other if self.pays else "nearly all of the example's tokens are live")
        example, levels = self._arranged(self.num_bins(solution), False), self._liveness.levels
        found = []
        for selection in self.packing.selections:
            if layers := [x for x in self._layers if levels[x] == selection]:
                modules = dict.fromkeys(module_of(x) or "the model" for x in (layers[0], layers[-1]))
                total = math.prod(self._example.shape(selection.grid))
                what = "attended" if selection.attended else "needed"
                found.append(f"{example.num_live(selection):,} {what} of {total:,} in {' to '.join(modules)}")
        return Outcome(TITLE, True, ("; ".join(found) or "outputs are zero at hidden tokens") + self._unproved)

    def with_counts(self, sizes: Sizes, arrangement: Arrangement) -> Sizes:
        return self._sizes((*sizes.symbols.items(), *zip(self.packing.count_names, arrangement.counts, strict=True)))

    def fullest_sizes(self, sizes: Sizes, num_bins: int) -> Sizes:
        return self.with_counts(sizes, self._arrange(fullest_survey(self.packing, sizes), num_bins))

    def begin(
        self, sources: Sequence[Tensor], sizes: Sizes | None, num_bins: int
    ) -> tuple[Arrangement, Sizes, list[Tensor]]:
        """For one call: where its tokens go, its sizes with their counts, and the packed graph's further inputs."""
        sizes = self._planned if sizes is None else sizes
        arrangement = self._arrange(self._survey(sources, sizes), num_bins)
        with _torch.real_tensors():
            indices = [on_device(arrangement.index(number), self._device) for number in range(len(self._indices))]
        return arrangement, self.with_counts(sizes, arrangement), indices
