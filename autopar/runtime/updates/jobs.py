"""What is recorded of an optimizer's step: for each matrix, a list of operators on whole tensors."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import Shape
from autopar.runtime.comm.moves import MeshLayout
from autopar.runtime.params.operators import Operation, flat, is_elementwise
from autopar.runtime.params.shards import Shards, ShardView

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_}
_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.amin, aten.linalg_vector_norm}
_FACTORIZATION_FLOPS = 20  # for each step of a cubic loop: they iterate, and run far below a product's rate

# It stands for a whole function, as `functions.py` explains.
_FUNCTION_SCHEMA = "({} matrix, str name, int flops, int checksum) -> Tensor[]"
torch.library.define("autopar::matrix_function", _FUNCTION_SCHEMA.format("Tensor"))
torch.library.define("autopar::matrix_function.writing", _FUNCTION_SCHEMA.format("Tensor(a!)"))
MATRIX_FUNCTION = torch.ops.autopar.matrix_function


class _AfterFlush:
    """An attribute whose value is known only once the recorded work has run."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, shards: Shards, owner: type) -> object:
        assert shards.store.recorder
        shards.store.recorder.flush()
        return getattr(shards, self._name)

    def __set__(self, shards: Shards, value: object) -> None:
        self.__get__(shards, Shards)
        setattr(shards, self._name, value)


class PendingShards(Shards):
    """The class of shards while recorded work will write to them. So no code can read them too early."""

    local: Any = _AfterFlush()
    layout: Any = _AfterFlush()
    mesh: Any = _AfterFlush()
    is_whole: Any = _AfterFlush()
    is_partial: Any = _AfterFlush()

    @property
    def memory(self) -> Tensor:
        return vars(self)["local"] if self._arriving is None else self._arriving[0]


@dataclasses.dataclass(eq=False)
class JobTensor:
    """A whole tensor within a job."""

    meta: Tensor
    device: torch.device
    source: Shards | None = None  # where an input's values are
    shards: weakref.ref[Shards] | None = None  # which take its last values, if the script still holds them then
    wanted_at: MeshLayout | None = None  # if it has to end there
    is_written: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(self.meta.shape)


class JobOperand(NamedTuple):
    slot: JobTensor
    view: ShardView | None  # only its steps and its strides count

    @property
    def meta(self) -> Tensor:
        return self.view.meta if self.view else self.slot.meta


class Instruction(NamedTuple):
    """One operator's call, in which `JobOperand`s stand for parallel tensors."""

    op: _torch.OpOverload
    args: list[object]
    kwargs: dict[str, object]
    operands: list[JobOperand]
    results: list[JobTensor]  # none if it returns the arguments that it writes to
    flops: int  # of a product or a factorization
    precisions: tuple[str, str]  # of fp32 products, which a script may set for a part of its step

    @property
    def leaves(self) -> list[object]:
        return flat([*self.args, *self.kwargs.values()])


@dataclasses.dataclass(eq=False)
class MatrixJob:
    """Instructions that pass matrices to one another, and so run on one rank."""

    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    slots: list[JobTensor] = dataclasses.field(default_factory=list)
    flops: int = 0

    @property
    def cost(self) -> int:
        return self.flops + sum(slot.meta.numel() for slot in self.slots)

    @property
    def inputs(self) -> list[tuple[JobTensor, Shards]]:
        return [(slot, slot.source) for slot in self.slots if slot.source]

    @property
    def keeps_state(self) -> bool:
        """Whether the matrices that it leaves behind stay with its rank."""
        return self.flops > 0 or any(source.follows_update for _, source in self.inputs)

    def plain_tensors(self) -> Iterator[Tensor]:
        return (x for each in self.instructions for x in each.leaves if isinstance(x, Tensor))

    def stack_size(self) -> int | None:
        """How many matrices it works on side by side along the first dimension, as on a stack of experts."""
        sizes = {slot.shape[:1] for slot in self.slots}
        if len(sizes) != 1 or () in sizes or any(x.ndim for x in self.plain_tensors()):
            return None
        return sizes.pop()[0] if all(map(_keeps_matrices_apart, self.instructions)) else None


def matrix_flops(call: Operation) -> int:
    """Zero for any operator that takes about as long as reading its operands."""
    op, shapes = call.op, [x.shape for x in call.args if isinstance(x, (Tensor, Shards, ShardView))]
    if op.overloadpacket is MATRIX_FUNCTION:
        return call.args[2]
    if op.overloadpacket in _PRODUCTS:
        left, right = shapes[-2:]
        return 2 * math.prod(left) * right[-1] if min(*left[-2:], right[-1]) > 1 else 0
    if is_factorization(op) and shapes and len(shapes[0]) >= 2:
        return _FACTORIZATION_FLOPS * math.prod(shapes[0]) * min(shapes[0][-2:])
    return 0


@functools.cache
def can_run_later(op: _torch.OpOverload) -> bool:
    """Random numbers have to be drawn in turn, and another library's operator may do anything."""
    is_known = op.namespace == "aten" or op.overloadpacket is MATRIX_FUNCTION
    return is_known and torch.Tag.nondeterministic_seeded not in op.tags


@functools.cache
def is_factorization(op: _torch.OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return name.lstrip("_").startswith(("linalg_", "cholesky")) and op.overloadpacket not in _REDUCTIONS


def _keeps_matrices_apart(instruction: Instruction) -> bool:
    op, operands = instruction.op, instruction.operands
    if not operands or not all(map(_stays_within_matrices, operands)):
        return False
    dims = {x.meta.ndim for x in operands}
    if op.overloadpacket in _REDUCTIONS:
        reduced: Any = _torch.argument_values(op, instruction.args, instruction.kwargs).get("dim")
        return bool(reduced) and all(dim % max(dims) for dim in reduced)
    if op.overloadpacket in _PRODUCTS or is_factorization(op):
        return min(dims) >= 3 and len(dims) == 1
    return is_elementwise(op) and len(dims) == 1


def _stays_within_matrices(operand: JobOperand) -> bool:
    """Whether each index along a view's first dimension shows only that index of its base."""
    view, base = operand.meta, operand.slot.meta
    if not operand.view:
        return base.is_contiguous()
    if view.dtype != base.dtype or view.is_complex() or not view.ndim or not base.is_contiguous():
        return False
    reach = view.storage_offset() + sum((size - 1) * view.stride(dim) for dim, size in enumerate(view.shape) if dim)
    return (len(view), view.stride(0)) == (len(base), base.stride(0)) and reach < base.stride(0)
