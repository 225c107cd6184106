"""The packed graph: at the example's counts of tokens, at the fullest batch's, and for each new batch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from autopar import _torch
from autopar.capture.guards import Values
from autopar.ir.graph import (
    ancestors,
    is_lazy,
    module_of,
    needs_gradient,
    operands,
    outputs_of,
    role_of,
    stored_type,
    symbolic_type,
    type_of,
)
from autopar.ir.nodes import Outcome
from autopar.ir.sizes import MAX_SHAPES, Sizes, formulas_in
from autopar.ir.tokens import Index
from autopar.passes.pack.attention import find_attention
from autopar.passes.pack.balancing import BalancePremises, Unbalanceable
from autopar.passes.pack.liveness import Liveness
from autopar.passes.pack.rewrite import Rewriter
from autopar.passes.pack.sharing import Sharing
from autopar.passes.pack.tokens import Tokens
from autopar.planner.balancing import BALANCING, Offers, balanced
from autopar.planner.premises import Premises, has_own_backward
from autopar.runtime.comm.copies import beside_the_queue, mark_queue, start_download
from autopar.runtime.comm.startup import asks_for_native
from autopar.runtime.kernels.ops import without_autocast
from autopar.runtime.kernels.packed import take
from autopar.runtime.kernels.packed_attention import packed_attention
from autopar.runtime.local.balancer import Balancer
from autopar.runtime.packing.arrangement import COST_OF_CUTTING, Arrangement, Shares
from autopar.runtime.packing.microbatches import Packed, arrange
from autopar.runtime.packing.survey import Survey, SurveyRanks, fullest_survey, take_survey
from autopar.search.captured import Captured, Decided
from autopar.search.propagate import Analysis
from autopar.search.stages import on_axis
from autopar.search.target import Target

TITLE, SHARING = "compute only the live tokens", "compute equal prefixes once"
_ALL_LIVE = "every token of every layer reaches the loss, a buffer or an output"
_MOST_FILLER = 0.25
_MOST_COPIED = 1 / 32  # of the memory limit: weights that change while an output that may need them is held
_LEAST_DEAD = 0.1  # the share of the example's tokens from which packing pays
_LEAST_LIVE = 0.03
_LOOKS_EVERY = 64  # calls, and before that at each power of two


class Unpackable(Exception):
    """The graph stays dense. The message says why, for the plan, and a second one why no prefix is shared."""

    @property
    def outcomes(self) -> list[Outcome]:
        return [Outcome(title, False, why) for title, why in zip((TITLE, SHARING), self.args, strict=False)]


def _outputs_that_may_wait(target: Target, dense: Captured, outputs: str) -> list[int]:
    """Those whose padded positions may be left to a second run of the graph, on the weights as they are now."""
    analysis = dense.analysis
    draws = dense.program.draws and outputs != "pooled"  # another graph takes over after a read, with other masks
    if outputs not in ("auto", "pooled") or dense.program.written or draws or dense.needs_this_mesh:
        return []
    if any(map(has_own_backward, analysis.operators)):
        return []  # its backward would run twice, on a part of the gradient each time
    ways = math.prod(size for size, role in zip(target.mesh, target.roles, strict=True) if role.storage == "sharded")
    trained = sum(stored_type(x).nbytes for x in analysis.parameters.values() if needs_gradient(x))
    may_copy = trained / ways <= _MOST_COPIED * target.memory_limit
    return [number for number, exit in enumerate(dense.exits) if exit.lazy and may_copy]


def packer_for(target: Target, dense: Captured, inputs: Sequence[Tensor], outputs: str) -> Packer:
    """`inputs` are the example's, and `outputs` is as in a ModuleCall. Raises Unpackable."""
    analysis, premises = dense.analysis, Premises(dense, target.device)
    found = {x: find_attention(x, analysis, math.prod(target.mesh), target.device) for x in analysis.operators}
    tokens = Tokens(analysis, {node: attention for node, attention in found.items() if attention}, premises.keeps_zeros)
    make = functools.partial(Packer, target, dense, inputs, premises, is_unpadded := outputs == "unpadded")
    shown = range(len(dense.exits) if is_unpadded else 0)
    liveness = Liveness(dense, tokens, _outputs_that_may_wait(target, dense, outputs) or shown)
    if liveness.shown and not (is_unpadded or liveness.packing.masks):
        liveness = Liveness(dense, tokens, shown)
    if not liveness.packing.masks and any(x.causal or x.recipe for x in tokens.attentions.values()):
        everything = Liveness(dense, tokens, shown, packs_all=True)
        sharing = Sharing(analysis, everything, premises.is_linear)
        if sharing.shared and ((packer := make(everything)).pays or not liveness.layers):
            return packer
        if not (liveness.layers or liveness.shown):
            raise Unpackable(_ALL_LIVE + premises.unproved, sharing.why_not)
    packer = make(liveness)
    if "cp" in target.strategies and not (packer.is_required or packer.shortens_attention):  # a ring serves better
        return make(Liveness(dense, Tokens(analysis, {}, premises.keeps_zeros), shown))
    return packer


class Packer:
    """The packed graph is the same at any counts but for its sizes, so one solution serves it at all of them."""

    def __init__(
        self,
        target: Target,
        dense: Captured,
        inputs: Sequence[Tensor],
        premises: Premises,
        is_unpadded: bool,
        liveness: Liveness,
    ) -> None:
        self._dense, self._num_ranks, self._device = dense, math.prod(target.mesh), target.device
        self._liveness, self._layers, self._unproved = liveness, liveness.layers, premises.unproved
        self.is_required = is_unpadded and bool(liveness.shown)
        if not self._layers and not self.is_required:
            raise Unpackable(_ALL_LIVE + premises.unproved)
        if not dense.program.state.hold():
            raise Unpackable("the call reads Python values that change by themselves")
        self._sharing = sharing = Sharing(dense.analysis, liveness, premises.is_linear)
        self.packing = dataclasses.replace(
            liveness.packing,
            compared=frozenset(sharing.compared),
            shared=frozenset(sharing.shared),
            sources=(*sharing.sources,),
            from_the_start=frozenset(sharing.from_the_start),
        )
        self._offers: Offers | None = None
        self._balancing = self._try_balancing(target.memory_limit) if target.balances_tokens else []
        self._planned = dense.program.symbols.planned if dense.program.symbols else Sizes({})
        self._example = self._survey(dense.program.sources(inputs), self._planned)
        self._at: dict[tuple[int, ...], Captured] = {}
        self._indices: Sequence[Index] = ()
        self._calls = itertools.count(1)
        self._has_seen_sparse = False
        self._downloading: Any = None  # copies of a batch that are on their way to the host
        self._arranged = functools.cache(self._arrange_planned)
        self._sizes = functools.lru_cache(MAX_SHAPES)(lambda symbols: Sizes(dict(symbols)))

    def _try_balancing(self, memory_limit: int) -> list[Outcome]:
        try:
            packing = balanced(self.packing)
            graph = Rewriter(self._dense, self._liveness, packing, [2] * len(packing.count_names)).graph
            premises = BalancePremises(graph, packing)
        except Unbalanceable as error:
            return [Outcome(BALANCING, False, str(error))]
        assert packing.balanced
        self.packing = packing
        self._offers = Offers(self._dense.analysis, self._liveness, packing.balanced, premises, memory_limit)
        return [Outcome(BALANCING, True, "whole sequences move, in the steps where that pays")]

    @property
    def variant(self) -> tuple[int, ...]:
        """What tells it from other packers of an equal dense graph."""
        traits = self.pays, self.is_required, self._liveness.packs_all, self._offers is not None
        return *traits, len(self._layers), len(self._liveness.shown)

    def _survey(
        self, sources: Sequence[Tensor], sizes: Sizes, on_host: bool = False, ranks: SurveyRanks | None = None
    ) -> Survey:
        values = Values(0, sizes=sizes, on_host=on_host)
        values.known.update(zip(self._dense.analysis.placeholders, sources, strict=True))

        def no_values(_: str) -> Exception:
            return Unpackable("the example has no values to count them in")

        inputs = [x for node, x in values.known.items() if role_of(node) == "input"]
        with _torch.real_tensors(), torch.no_grad(), without_autocast(self._device.type), beside_the_queue(inputs):
            return take_survey(self.packing, sizes, functools.partial(values.compute, error=no_values), ranks)

    def _arrange(self, survey: Survey, shares: Shares) -> list[Arrangement]:
        arrangements = arrange(self.packing, survey, shares)
        for each in arrangements:
            each.indices = self._indices
        return arrangements

    def _arrange_planned(self, shares: Shares, fullest: bool = False) -> Arrangement:
        """The largest microbatch stands for all."""
        survey = fullest_survey(self.packing, self._planned) if fullest else self._example
        return max(self._arrange(survey, shares), key=lambda each: each.counts)

    @functools.cached_property
    def _whole_example(self) -> Arrangement:
        return self._arranged(Shares(self._num_ranks))

    @functools.cached_property
    def pays(self) -> bool:
        """A mask that is an input will hide padding in later batches, even if it hides none in the example."""
        leaves = [leaf.value for x in self.packing.masks if x.recipe for leaf in x.recipe.leaves if not leaf.learnt]
        has_mask = any(role_of(x) == "input" for x in ancestors(leaves)) and not self._liveness.packs_all
        return self.is_required or has_mask or self._is_sparse(self._whole_example)

    @property
    def shortens_attention(self) -> bool:
        return self._is_sparse(self._whole_example, attended=True)

    @property
    def is_typical(self) -> bool:
        """An example with next to no labels says little about later batches, so the search prices the fullest."""
        return all(flags.mean() >= _LEAST_LIVE for need, flags in self._example.needs.items() if need.kind == "unequal")

    def _is_sparse(self, arrangement: Arrangement, attended: bool = False) -> bool:
        layers = filter(None, map(self._liveness.levels.get, self._layers))
        levels = {x for x in layers if x.attended or not (attended or self._liveness.packs_all)}
        shapes = {x: arrangement.survey.shape(x.grid) for x in levels}
        # A row's last token has no label in any batch. That alone is no reason to pack.
        most = {x: (1 - _LEAST_DEAD) * rows * (length - (not x.attended)) for x, (rows, length) in shapes.items()}
        return any(arrangement.num_distinct(x) <= most[x] for x in levels)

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
        return self._is_sparse(self._arrange(self._survey(sources, sizes, on_host=True), Shares(1))[0])

    def shares(self, solution: Decided | None) -> Shares:
        """With enough bins that every attention's share of the tokens consists of whole ones."""
        if solution is None:
            return Shares(self._num_ranks)
        stages = solution.stages
        mesh = (1, *on_axis(solution.mesh, stages.axis, 1)) if stages else solution.mesh
        attentions = self.captured().analysis.graph.find_nodes(op="call_function", target=packed_attention)
        ways = (math.prod(mesh[axis] for axis in solution.shardings[x.name].axes("t")) for x in attentions)
        count = stages.microbatches if stages else 1
        return Shares(self._num_ranks, math.lcm(*ways), count, count > 1 and self._has_dense_rows)

    @functools.cached_property
    def _has_dense_rows(self) -> bool:
        """Whether tokens move between packed tensors and dense ones that each microbatch has only its rows of."""
        takes = (x for x in self.captured().analysis.operators if x.target is take)
        indices = [self._indices[x.args[-1]] for x in takes]
        return any(not x.target or not (x.source or x.broadcast[0]) for x in indices)

    @functools.cached_property
    def why_not_in_stages(self) -> str:
        analysis = self.captured().analysis

        def is_packed(x: Node) -> bool:
            return any(each.counts_tokens for each in formulas_in(symbolic_type(x)))

        if self._liveness.shown or any(map(is_lazy, analysis.graph.nodes)):
            return "a pipeline cannot compute an output when it is read; train_step has no such output"
        unsearched = (x for x in analysis.signatures if x not in analysis.searched and not is_packed(x))
        if any(is_packed(value) for x in unsearched for value in operands(x)):
            return "each microbatch would need the tokens of all"
        if len({self._example.shape(x.grid)[0] for x in self.packing.selections}) > 1:
            return "its inputs differ in their numbers of rows"
        return ""

    def filler_share(self, num_bins: int) -> float:
        """What so many bins add to the cost of the example's tokens, as a share of that."""
        attended = [number for number, selection in enumerate(self.packing.selections) if selection.attended]
        binned = self._arranged(Shares(self._num_ranks, num_bins))
        one, many = (sum(each.counts[at] for at in attended) for each in (self._whole_example, binned))
        return many / one - 1 + COST_OF_CUTTING * binned.is_cut if one else 0

    def has_too_few_sequences(self, solution: Decided) -> bool:
        """Then the dense graph, which has other ways to split a sequence, is worth a search too."""
        shares = self.shares(solution)
        cuts_for_nothing = self._arranged(shares).is_cut and not self.shortens_attention
        return cuts_for_nothing or self.filler_share(shares.num_bins) > _MOST_FILLER

    def captured(self, solution: Decided | None = None, fullest: bool = False) -> Captured:
        """With the bins that `solution` asks for, and for the example or for a batch with no dead token."""
        arrangement = self._arranged(self.shares(solution), fullest)
        if arrangement.counts not in self._at:
            rewriter = Rewriter(self._dense, self._liveness, self.packing, arrangement.counts)
            self._indices = [*rewriter.indices]
            self._at[arrangement.counts] = dataclasses.replace(
                self._dense,
                program=dataclasses.replace(self._dense.program, graph=rewriter.graph),
                analysis=Analysis(rewriter.graph),
                filler_share=self.filler_share,
                fullest=functools.partial(self.captured, fullest=True),
            )
        arrangement.indices = self._indices
        return dataclasses.replace(self._at[arrangement.counts], arrangement=arrangement)

    def outcomes(self, solution: Decided) -> list[Outcome]:
        if not solution.packed:
            why = self._why_dense(solution)
            return [Outcome(TITLE, False, why), Outcome(SHARING, False, self._sharing.why_not or why)]
        example, levels, live, distinct = self._whole_example, self._liveness.levels, [], []
        for selection in self.packing.selections:
            if layers := [x for x in self._layers if levels[x] == selection]:
                modules = " to ".join(dict.fromkeys(module_of(x) or "the model" for x in (layers[0], layers[-1])))
                count, total = example.num_live(selection), math.prod(self._example.shape(selection.grid))
                live.append(f"{count:,} {'attended' if selection.attended else 'needed'} of {total:,} in {modules}")
                if selection in self.packing.shared:
                    distinct.append(f"{example.num_distinct(selection):,} distinct of {count:,} in {modules}")
        rest = f"not in the rest, since {self._sharing.why_not}" if self._sharing.why_not else ""
        return [
            Outcome(TITLE, True, ("; ".join(live) or "outputs are zero at hidden tokens") + self._unproved),
            Outcome(
                SHARING,
                bool(distinct),
                "; ".join(filter(None, [*distinct, rest])) if distinct else self._sharing.why_not,
            ),
            *self._balancing,
        ]

    def _why_dense(self, solution: Decided) -> str:
        if not self.pays:
            return "nearly all of the example's tokens are live and distinct"
        if solution.stages:
            return self.why_not_in_stages or "the microbatches would have to exchange tokens"
        return "the plan that was passed, the memory limit or too few sequences for the ranks keep the batch dense"

    def left_out(self, survey: Survey) -> dict[int, np.ndarray]:
        """For each output that lacks its values at some padding, flags for those that broadcast to its shape."""
        values, found = outputs_of(self._dense.analysis.graph), {}
        for number, need in {} if self.is_required else self._liveness.shown.items():
            view = self._liveness.tokens.views[values[number]]
            start, length = survey.sizes.fill(view.window)
            if (hidden := ~survey.needs[need][:, start : start + length]).any():
                hidden = hidden if len(view.dims) == 2 else hidden.ravel()
                others = (1,) * (type_of(values[number]).ndim - hidden.ndim)
                found[number] = np.moveaxis(hidden.reshape(hidden.shape + others), range(hidden.ndim), view.dims)
        return found

    def _with_counts(self, sizes: Sizes, arrangement: Arrangement) -> Sizes:
        return self._sizes((*sizes.symbols.items(), *zip(self.packing.count_names, arrangement.counts, strict=True)))

    def fullest_sizes(self, sizes: Sizes, shares: Shares) -> Sizes:
        return self._with_counts(sizes, self._arrange(fullest_survey(self.packing, sizes), shares)[0])

    def begin(
        self,
        sources: Sequence[Tensor],
        sizes: Sizes | None,
        balancer: Balancer | None,
        shares: Shares,
        ranks: SurveyRanks,
    ) -> list[Packed]:
        """For one call: where the tokens of each microbatch go."""
        sizes = self._planned if sizes is None else sizes

        def index(arrangement: Arrangement, number: int) -> Tensor:
            copies = shares.num_microbatches if self._indices[number].target else 1
            return torch.from_numpy(np.concatenate([arrangement.index(number)] * copies))

        arrangements = self._arrange(self._survey(sources, sizes, ranks=ranks), shares)
        if self._offers and balancer and balancer.is_due:
            self._offers.make(balancer, arrangements, sources, sizes)
        numbers = range(len(self._indices))
        with _torch.real_tensors():
            return [Packed(x, self._with_counts(sizes, x), [index(x, at) for at in numbers]) for x in arrangements]
