"""Lookups in embedding tables, and products with sparse matrices."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import Node

from autopar.ir.graph import TensorType, needs_gradient
from autopar.ir.operators import Hole
from autopar.rules.registry import register
from autopar.rules.rule import KernelCall, Place, Rule, call, dims, line
from autopar.runtime.kernels import bags, vocabulary

aten = torch.ops.aten
_LOOKUP_SPEED = 0.02  # as a share of a matrix product's, since each row is fetched from memory for one addition
_SPARSE_UPDATE = 6  # a lookup together with the optimizer's update of its row, in lookups


@register(aten.embedding.default)
def embedding(
    table: TensorType, indices: TensorType, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Rule:
    def local(place: Place, table: Hole, indices: Hole) -> KernelCall | None:
        offset = place.offset("v") if place.is_split("v") else None
        if sparse:
            return call(vocabulary.sparse_embedding, table, indices, offset, padding_idx)
        return None if offset is None else call(vocabulary.embedding, table, indices, offset, padding_idx)

    # Frequencies are counted over all indices and all rows.
    rows = " ".join(dims(indices.ndim, range(indices.ndim) if by_frequency else ()))
    return Rule(
        f"{'_' if by_frequency else 'v'} h, {rows} -> {rows} h",
        kind="table",
        local=local,
        ranged=("v",),
        runs_empty=sparse,
    )


@register(vocabulary.tied_embedding)
def tied_embedding(table: TensorType, indices: TensorType, offset: int, padding_idx: int) -> Rule:
    def local(place: Place, table: Hole, indices: Hole) -> KernelCall:
        return call(vocabulary.tied_embedding, table, indices, place.offset("v"), padding_idx)

    return Rule("v h, ... -> ... h, v h", kind="table", local=local, ranged=("v",), runs_empty=True, hands_on={1: 0})


@register(bags.embedding_bag)
def embedding_bag(
    table: TensorType,
    indices: TensorType,
    starts: TensorType,
    ends: TensorType,
    weights: object,
    settings: bags.Settings,
) -> list[Rule]:
    """Splitting the table's rows `v` or its columns `h` leaves it where it is, and only pooled vectors travel."""

    def local(
        place: Place, table: Hole, indices: Hole, starts: Hole, ends: Hole, weights: Hole | None = None
    ) -> KernelCall:
        first_row = place.offset("v") if place.is_split("v") else None
        return call(bags.embedding_bag, table, indices, starts, ends, weights, settings, first_row)

    rows = "_" if settings.by_frequency or settings.mode == bags.MAX else "v"
    some = "_" if settings.by_frequency else "b"
    flops = 2.0 * indices.numel * table.shape[1] * (_SPARSE_UPDATE if settings.sparse and table.requires_grad else 1)
    rule = Rule(
        "",
        kind="table",
        local=local,
        ranged=("v", "b"),
        runs_empty=True,
        flops=flops,
        takes_empty=not indices.numel and starts.numel > 0,
    )
    # A rank with some of the columns still visits every row that is looked up.
    return [
        dataclasses.replace(
            rule, text=f"{rows} {h}, _, {some}, {some}, _ -> {some} {h}", efficiency=speed * _LOOKUP_SPEED
        )
        for h, speed in (("_", 1), ("h", 2 / 3))
    ]


@register(bags.sparse_product)
def sparse_product(matrix: TensorType, x: TensorType, num_rows: int) -> Rule:
    """The sparse matrix's type has one entry for each that is stored. Every rank holds it, and takes its own rows."""

    def local(place: Place, matrix: Hole, x: Hole) -> KernelCall:
        return call(bags.sparse_product, matrix, x, place.size("m"), place.offset("m"))

    flops = 2.0 * matrix.numel * x.shape[1]
    return Rule("_, _ n -> m n", kind="matmul", local=local, ranged=("m",), flops=flops, efficiency=_LOOKUP_SPEED)


@register(aten.embedding_dense_backward.default)
def embedding_gradient(grad: TensorType, indices: TensorType, rows: int, padding_idx: int, by_frequency: bool) -> str:
    looked_up = dims(indices.ndim, range(indices.ndim) if by_frequency else ())
    return line([[*looked_up, "h"], looked_up], [["_", "h"]])


def has_sparse_gradient(table: Node) -> bool:
    def is_sparse(lookup: Any) -> bool:
        if lookup.target is bags.embedding_bag:
            return lookup.args[0] is table and lookup.args[5].sparse
        return lookup.target is aten.embedding.default and any(lookup.args[4:])

    return all(is_sparse(user) for user in table.users if user.op == "output" or needs_gradient(user))
