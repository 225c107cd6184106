"""Reads a batch's labels and masks on the device, and brings a few numbers for each token to the host in one copy."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from autopar.ir.sizes import Sizes
from autopar.ir.tokens import Grid, Mask, Need, Packing, Source
from autopar.runtime.comm.copies import upload

# A score this far down gets a weight of exactly zero, unless its query has none above `_FAINT`. Masks use -10,000 and
# less, which 16 bits round to -9,984.
_HIDDEN, _FAINT = -9000.0, -4000.0
_CHUNK_ENTRIES = {"cpu": 1 << 19, "cuda": 1 << 24}  # of a mask, which is built for some queries at a time
_LEAST_SHARED_ENTRIES = {"cpu": 1 << 19, "cuda": 1 << 27}  # from which a message costs less than a whole mask
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

Evaluate = Callable[[Node], Tensor]


class SurveyRanks(Protocol):
    """Ranks that survey the same batch at the same time."""

    size: int
    device: torch.device

    @property
    def index(self) -> int: ...

    def gather_objects(self, value: list[bytes]) -> list[list[bytes]]: ...


class Reach(NamedTuple):
    """What each query of a mask sees. All but `visible` have the shape of the queries' grid."""

    first: np.ndarray  # position of a key
    last: np.ndarray
    seen: np.ndarray  # how many keys
    plain: np.ndarray  # its heads see the same keys, and nothing is added to their scores
    blind: np.ndarray  # all keys are hidden from it. If by a finite amount, softmax spreads over them all the same.
    visible: np.ndarray  # for each key, whether any query sees it


@dataclass(frozen=True)
class Survey:
    """One batch's answer to a Packing. A need has a flag for each token of its grid."""

    packing: Packing
    sizes: Sizes
    needs: dict[Need, np.ndarray]
    reaches: dict[Mask, Reach]
    marks: dict[Source, np.ndarray] = field(default_factory=dict)  # a few numbers for each token, equal if it is

    def of_rows(self, kept: np.ndarray) -> Survey:
        """As if nothing were needed of the other rows. `kept` has a flag for each."""
        return dataclasses.replace(self, needs={need: x & kept[:, None] for need, x in self.needs.items()})

    def shape(self, grid: Grid) -> tuple[int, int]:
        return self.sizes.fill((grid.rows, grid.length))


def take_survey(packing: Packing, sizes: Sizes, evaluate: Evaluate, ranks: SurveyRanks | None = None) -> Survey:
    """Of a large mask, each of the `ranks` builds only some rows."""
    survey = Survey(packing, sizes, {}, {})
    needs = [need for need in packing.needs if need.values]
    masks = [mask for mask in packing.masks if mask.recipe]
    tensors = [_needed(need, sizes, evaluate) for need in needs]
    own_rows = {mask: _own_rows(mask, survey, ranks) for mask in masks}
    tensors += [x for mask in masks for x in _reach(mask, survey, evaluate, own_rows[mask])]
    tensors += [_marks(source, sizes, evaluate(source.value)) for source in packing.sources if source.value]
    arrays = _to_host(tensors)
    found = {need: next(arrays) > 0 for need in needs}
    for mask in packing.masks:
        if mask.recipe:
            fields = [next(arrays) for _ in Reach._fields]
            if ranks and len(own_rows[mask]) < survey.shape(mask.queries)[0]:
                fields = _with_other_ranks_rows(fields, ranks)
            first, last, seen, plain, blind, visible = fields
            survey.reaches[mask] = Reach(first, last, seen, plain > 0, blind > 0, visible > 0)
        else:
            survey.reaches[mask] = _unmasked(mask, survey)
    for source in packing.sources:
        start, length = sizes.fill(source.window)
        given = next(arrays) if source.value else np.arange(length)[None, :, None]
        marks = np.zeros((*survey.shape(source.grid), given.shape[2] + 1), np.int32)
        marks[:, start : start + length, :-1], marks[:, start : start + length, -1] = given, 1
        survey.marks[source] = marks.reshape(-1, marks.shape[2])
    for need in packing.needs:
        flags = survey.needs[need] = np.full(survey.shape(need.grid), need.kind == "all")
        start, length = sizes.fill(need.window)
        if need.kind == "visible":
            flags |= np.any(
                [x.visible for mask, x in survey.reaches.items() if mask.queries == mask.keys == need.grid], 0
            )
        elif need.kind == "position":
            flags[:, start + need.constant % length] = True
        elif need.values:
            flags[:, start : start + length] = found[need]
    return survey


def fullest_survey(packing: Packing, sizes: Sizes) -> Survey:
    """That of a batch of these sizes in which every token is live."""
    survey = Survey(packing, sizes, {}, {})
    survey.needs.update({need: np.ones(survey.shape(need.grid), bool) for need in packing.needs})
    survey.reaches.update({mask: _unmasked(mask, survey) for mask in packing.masks})
    return survey


def _to_host(tensors: list[Tensor]) -> Iterator[np.ndarray]:
    if tensors:
        joined = torch.cat([x.flatten().to(tensors[0].device, torch.int32) for x in tensors]).cpu()
        for part, x in zip(joined.split([x.numel() for x in tensors]), tensors, strict=True):
            yield part.numpy().reshape(x.shape)


def _needed(need: Need, sizes: Sizes, evaluate: Evaluate) -> Tensor:
    shape, values = sizes.fill((need.grid.rows, need.window.length)), [*map(evaluate, need.values)]
    if need.kind == "indexed":
        flags = values[0].new_zeros(shape, dtype=torch.bool)
        return flags.index_put_(tuple(values), flags.new_ones(()))
    tokens_first = values[0].movedim(need.dims, tuple(range(len(need.dims))))
    return (tokens_first != need.constant).reshape(*shape, -1).any(-1)


def _marks(source: Source, sizes: Sizes, x: Tensor) -> Tensor:
    """For each token its bits, or 128 bits of a universal hash of them if there are more."""
    rows, length = sizes.fill((source.grid.rows, source.window.length))
    x, missing = x if source.shape is None else x.reshape(sizes.fill(source.shape)), max(-min(source.dims), 0)
    x = x[(None,) * missing].movedim([dim + missing for dim in source.dims], [*range(len(source.dims))])
    x = x.reshape(rows, x.shape[1] if len(source.dims) == 2 else length, -1, 1)
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    words = x.flatten().contiguous().view(_WORDS[min(x.itemsize, 4)]).view(*x.shape[:2], -1)
    if words.shape[2] <= 4:
        return words
    factors = upload(torch.from_numpy(_factors(words.shape[2])), x.device)
    return (words[:, :, None] * factors).sum(-1).view(torch.int32)


@functools.cache
def _factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(1 << 63), 1 << 63, (2, count))


def _unmasked(mask: Mask, survey: Survey) -> Reach:
    shape, keys = survey.shape(mask.queries), survey.shape(mask.keys)
    first = np.zeros(shape, np.int32)
    last = first + (np.minimum(np.arange(shape[1]), keys[1] - 1) if mask.causal else keys[1] - 1)
    return Reach(first, last, last + 1, np.full(shape, mask.only_hides), np.zeros(shape, bool), np.ones(keys, bool))


def _own_rows(mask: Mask, survey: Survey, ranks: SurveyRanks | None) -> range:
    (rows, num_queries), (_, num_keys) = survey.shape(mask.queries), survey.shape(mask.keys)
    if not ranks or rows < 2 or rows * num_queries * num_keys < _LEAST_SHARED_ENTRIES[ranks.device.type]:
        return range(rows)
    return range(rows * ranks.index // ranks.size, rows * (ranks.index + 1) // ranks.size)


def _with_other_ranks_rows(fields: Sequence[np.ndarray], ranks: SurveyRanks) -> list[np.ndarray]:
    """Along a row, each field mostly stays or rises by one, so its differences compress to almost nothing."""
    everyone = ranks.gather_objects([zlib.compress(np.diff(x, prepend=np.int32(0)).tobytes(), 1) for x in fields])
    joined = (np.frombuffer(b"".join(map(zlib.decompress, parts)), np.int32) for parts in zip(*everyone, strict=True))
    return [x.reshape(-1, own.shape[1]).cumsum(1, np.int32) for x, own in zip(joined, fields, strict=True)]


def _reach(mask: Mask, survey: Survey, evaluate: Evaluate, rows: range) -> list[Tensor]:
    """Scores and learnt biases are left at zero: they cannot make up for a hidden key's distance."""
    assert mask.recipe
    num_queries, num_keys = survey.shape(mask.queries)[1], survey.shape(mask.keys)[1]
    given = {
        leaf: evaluate(leaf.value).reshape(survey.sizes.fill(leaf.shape))
        for leaf in mask.recipe.leaves
        if not leaf.learnt
    }
    zero = next(iter(given.values()), torch.empty(0)).new_zeros((1, 1, 1, 1), dtype=torch.float32)
    leaves = [given.get(leaf, zero) for leaf in mask.recipe.leaves]
    num_heads = max(x.shape[1] for x in (zero, *leaves) if x.ndim)
    lines = max(1, _CHUNK_ENTRIES[zero.device.type] // (num_heads * num_keys))
    if not rows:
        return [zero.new_empty(0, num_keys if name == "visible" else num_queries) for name in Reach._fields]
    chunks = []
    for some_rows in _ranges(rows, max(1, lines // num_queries)):
        blocks = []
        for queries in _ranges(range(num_queries), lines):
            some = [_part(_part(x, 0, some_rows), 2, queries) for x in leaves]
            *of_queries, visible = _summarize(mask, zero, some, num_keys)
            blocks.append([*(x.expand(len(some_rows), len(queries)) for x in of_queries), visible])
        *fields, visibles = zip(*blocks, strict=True)
        visible = functools.reduce(torch.maximum, visibles).expand(len(some_rows), num_keys)
        chunks.append([*(_joined(parts, 1) for parts in fields), visible])
    return [_joined(parts, 0) for parts in zip(*chunks, strict=True)]


def _ranges(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def _part(leaf: Tensor, dim: int, kept: range) -> Tensor:
    return leaf.narrow(dim, kept.start, len(kept)) if leaf.ndim and leaf.shape[dim] > len(kept) else leaf


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


def _summarize(mask: Mask, zero: Tensor, leaves: list[Tensor], num_keys: int) -> list[Tensor]:
    """The fields of a Reach, for some rows. They may still have to be broadcast."""
    assert mask.recipe
    made = mask.recipe.run(zero, leaves, zero.device)
    made = made.reshape((1,) * (4 - made.ndim) + made.shape).expand(-1, -1, -1, num_keys)
    shown = made if made.dtype == torch.bool else ~(made <= _HIDDEN)
    sees = (shown[:, 0] if shown.shape[1] == 1 else shown.any(1)).contiguous()
    visible = sees.view(torch.uint8).amax(1)
    plain = torch.full_like(sees[..., 0], mask.only_hides)
    if shown.shape[1] > 1:
        plain &= (shown == sees[:, None]).all(-1).all(1)
    blind = torch.zeros_like(plain)
    if made.dtype != torch.bool:
        untouched = made == 0
        if mask.spelt_out:  # a score that the recipe has replaced by zero is not untouched
            untouched = untouched & mask.recipe.run(zero + torch.nan, leaves, zero.device).isnan()
        blind = (made.amax(-1) <= _FAINT).any(1)
        plain &= (untouched == shown).all(-1).all(1)
        sees = sees | (blind[..., None] & (made > -torch.inf).any(1))
    flags = sees.view(torch.uint8)
    seen, positions = (
        flags.sum(-1, dtype=torch.int32),
        torch.arange(1, num_keys + 1, dtype=torch.int32, device=sees.device),
    )
    first, last = num_keys - (flags * positions.flip(0)).amax(-1), (flags * positions).amax(-1) - 1
    blind = blind | (seen == 0)
    return [first, last, seen, plain & ~blind, blind, visible]
