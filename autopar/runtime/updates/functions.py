"""Records a function of one matrix, such as Muon's iteration, as one operator in place of dozens."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.params.operators import Operation, flat
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.updates.jobs import MATRIX_FUNCTION, can_run_later, is_factorization, matrix_flops
from autopar.runtime.updates.shapes import row_major


@dataclasses.dataclass(eq=False)
class _Call:
    """A function with all of its arguments but the matrix, for matrices of one type."""

    name: str  # an operator cannot take a function, so it takes this
    run: Callable[[Tensor], Any]
    results: list[Tensor]  # on the meta device
    writes: bool  # to the matrix, as torch's Muon does to one in bf16 before 2.15
    flops: int
    checksum: int  # of its operators and their constants, which the ranks compare


_CALLS: weakref.WeakValueDictionary[str, _Call] = weakref.WeakValueDictionary()
_NAMES = map(str, itertools.count())


def _run(matrix: Tensor, name: str, flops: int, checksum: int) -> list[Tensor]:
    return _CALLS[name].results if matrix.is_meta else flat([_CALLS[name].run(matrix)])


for _op in (MATRIX_FUNCTION.default, MATRIX_FUNCTION.writing):
    torch.library.impl(_op.name(), "CompositeImplicitAutograd", _run)


class MatrixFunction:
    """`compiled` computes the same as `function`, and is what the matrix's rank then runs."""

    def __init__(self, function: Callable[..., Any], compiled: Callable[..., Any] | None = None) -> None:
        self._function, self._compiled = function, compiled or function
        self._calls: dict[str, _Call | None] = {}

    def record(self, *args: object) -> list[Tensor] | None:
        """Its results. None if it has to run operator by operator."""
        tensors = [x for x in flat(args) if isinstance(x, Tensor)]
        if len(tensors) != 1 or not _may_record(matrix := tensors[0]):
            return None
        key = repr([(x.shape, x.dtype, x.device) if x is matrix else x for x in args])
        if key not in self._calls:
            self._calls[key] = self._survey(args, matrix)
        if (call := self._calls[key]) is None:
            return None
        if call.writes:
            torch.autograd.graph.increment_version(matrix)
        op = MATRIX_FUNCTION.writing if call.writes else MATRIX_FUNCTION.default
        return ParallelTensor.run_operator(op, (matrix, call.name, call.flops, call.checksum), {})

    def _survey(self, args: Sequence[object], matrix: Tensor) -> _Call | None:
        """Run it on a fake matrix. None if it has no product, or an operator that cannot be put off."""
        at = next(at for at, x in enumerate(args) if x is matrix)
        before, after, compiled = args[:at], args[at + 1 :], self._compiled
        with _torch.no_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), _torch.fake_mode():
            fake = torch.empty(matrix.shape, dtype=matrix.dtype, device=matrix.device)
            try:
                with _Operations() as seen:
                    results = flat([self._function(*before, fake, *after)])
            except Exception:  # it reads a value, or it raises, as it then does on the real matrix
                return None
        flops = sum(map(matrix_flops, seen.calls))
        if not flops or not all(can_run_later(x.op) and not is_factorization(x.op) for x in seen.calls):
            return None
        if not _are_new_tensors(results, fake):
            return None
        outline = [(call.op, [x for x in call.operands if isinstance(x, int | float)]) for call in seen.calls]
        with _torch.no_dispatch_modes():
            metas = [*map(row_major, results)]
        name, writes, checksum = next(_NAMES), _torch.version(fake) > 0, zlib.crc32(repr(outline).encode())
        call = _CALLS[name] = _Call(name, lambda x: compiled(*before, x, *after), metas, writes, flops, checksum)
        return call


class _Operations(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Operation] = []

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if op.namespace != "prim":
            self.calls.append(Operation(op, args, kwargs or {}, False))
        return op(*args, **(kwargs or {}))


def _may_record(x: Tensor) -> bool:
    """Autograd and autocast have to see each operator. So does the recorder, to share out a stack of matrices."""
    if type(x) is not ParallelTensor or x.ndim != 2 or torch.is_grad_enabled() or _torch.is_any_autocast_on():
        return False
    return x.value.base.store.recorder is not None


def _are_new_tensors(results: Sequence[Any], matrix: Tensor) -> bool:
    """Whether each has memory of its own, on the matrix's device."""
    if not all(isinstance(x, Tensor) and x.device == matrix.device for x in results):
        return False
    return len({_torch.storage_id(x) for x in (matrix, *results)}) == 1 + len(results)


def iterating_as_one(iterate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For the Newton-Schulz iteration of torch's Muon."""
    function = MatrixFunction(iterate)

    def recorded(*args: object, **kwargs: object) -> Tensor:
        if torch.compiler.is_dynamo_compiling() or kwargs or (results := function.record(*args)) is None:
            return iterate(*args, **kwargs)
        return results[0]

    return recorded
