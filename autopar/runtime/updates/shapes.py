"""What has to be known of an operator's call before it may be put off."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import traceback
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.params.operators import flat, map_results

STEP_CODES: set[CodeType] = set()  # of the functions that run a whole step


class _Geometry(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


def _described(x: object) -> Hashable:
    """A float's value decides no shape, and a learning rate changes in every step."""
    if isinstance(x, Tensor):
        return _Geometry(x.shape, x.stride(), x.dtype)
    if isinstance(x, list):
        return tuple(map(_described, x))
    return torch.device("meta") if isinstance(x, torch.device) else (type(x), 1.0 if isinstance(x, float) else x)


def results_of(op: _torch.OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    """Its results as row-major meta tensors. NotImplemented if only running it can tell, or if it would raise."""
    if op.overloadpacket is torch.ops.aten._linalg_check_errors:
        return None
    return _results_of(op, tuple(map(_described, args)), tuple((name, _described(x)) for name, x in kwargs.items()))


@functools.lru_cache(maxsize=1 << 12)
def _results_of(op: _torch.OpOverload, args: Sequence[Any], kwargs: Sequence[tuple[str, Any]]) -> object:
    def example(x: Any) -> object:
        if isinstance(x, _Geometry):
            return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")
        if isinstance(x, torch.device):
            return x
        return x[1] if x and isinstance(x[0], type) else [*map(example, x)]

    with _torch.no_dispatch_modes():
        try:
            results = op(*map(example, args), **{name: example(x) for name, x in kwargs})
        except Exception:
            return NotImplemented
        if results is not None and not all(isinstance(x, Tensor) for x in flat([results])):
            return NotImplemented
        return None if results is None else map_results(row_major, results)


def row_major(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def may_raise_into_handler() -> bool:
    """Whether the step is within a `try`, as around a factorization that it repeats in fp64 if that fails."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = itertools.takewhile(lambda frame: frame.f_code not in STEP_CODES, callers)
    own = (frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(("autopar.", "torch.")))
    return any(frame.f_lasti in span for frame in own for span in _guarded_spans(frame.f_code))


@functools.lru_cache(maxsize=256)
def _guarded_spans(code: CodeType) -> list[range]:
    """The instructions within a `try`. A `with` has a handler too, which may lie within one."""
    bytecode = dis.Bytecode(code)
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    following = {a.offset: (a.opname, b.opname) for a, b in itertools.pairwise(bytecode)}

    def catches(offset: int) -> bool:
        entry = next((each for each in entries if each.start <= offset < each.end), None)
        if entry is None:
            return False
        first, second = following[entry.target]
        return (first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START") or catches(entry.target)

    return [range(each.start, each.end) for each in entries if catches(each.start)]
