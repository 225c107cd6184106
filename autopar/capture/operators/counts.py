"""Follows the number of tokens that each expert gets, without reading it.

Experts are often written as a loop, over slices whose lengths depend on the router's parameters:

    slices = x.split(counts.tolist())
    y = torch.cat([network(rows, weights[number]) for number, rows in enumerate(slices)])

Here each length is a `Count`, which serves only for that split, and each slice pretends to have all the rows.
`passes/simplify/chunks.py` then turns the loop into grouped products. Any other use of a length is a graph break.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from autopar._torch import FakeTensor
from autopar.capture.aliases import RESHAPES
from autopar.capture.arguments.structure import tensors_in
from autopar.capture.builder import GraphBuilder
from autopar.errors import GraphBreak
from autopar.ir.graph import ancestors, is_parameter, operands, producer, type_of
from autopar.util.scopes import temporarily

aten = torch.ops.aten
SORTS = (aten.sort.default, aten.sort.stable)
_COPIES = {*RESHAPES, aten.reshape.default, aten.clone.default, aten.detach.default}
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)
_SPLITS = (torch.split, Tensor.split)
_SLICE = "_autopar_slice"  # marks the tensors whose number of rows is a pretence
_TYPE_QUERIES = (
    Tensor.dim,
    Tensor.is_floating_point,
    *(getattr(Tensor, x).__get__ for x in ("dtype", "device", "ndim")),
)
_FILLED: dict[object, int] = {
    aten.zeros.default: 0,
    aten.new_zeros.default: 0,
    aten.ones.default: 1,
    aten.ones_like.default: 1,
}


class CountsAreRead(GraphBreak):
    """The model does more with the experts' counts than to loop over the experts."""


def split_by_counts(x: Tensor, counts: Tensor) -> list[Tensor]:
    """Only until the loop has been rewritten, as is `joined_slices`."""
    return [*x.split(counts.tolist())]


def joined_slices(slices: list[Tensor]) -> Tensor:
    return torch.cat(slices)


def uncopied(node: Node) -> Node:
    """What whole numbers were before they were reshaped, copied or cast."""
    while node.target in _COPIES or (node.target is aten._to_copy.default and type_of(node).dtype in _EXACT):
        if type_of(source := operands(node)[0]).is_floating and not type_of(node).is_floating and not _is_count(source):
            break
        node = source
    return node


def _is_count(node: Node) -> bool:
    return uncopied(node).target in (aten.histc.default, aten.scatter.value)


def _filling(node: Node) -> object:
    return node.args[1] if node.target is aten.full.default else _FILLED.get(node.target)


def num_options(choices: Node) -> int | None:
    """How many entries these indices were picked among, if they come from `topk`, `argmax` or `max`."""
    node, number = producer(uncopied(choices))
    args: Any = node.args
    if node.target is aten.topk.default and number == 1:
        return type_of(args[0]).shape[args[2] if args[2:] else -1]
    picks = node.target is aten.argmax.default or (node.target is aten.max.dim and number == 1)
    return type_of(args[0]).shape[args[1]] if picks and args[1:] and args[1] is not None else None


def counted_choices(counts: Node) -> Node | None:
    """The experts' numbers, `uncopied`, if entry `e` of `counts` says how often `e` is among them."""
    node, found = uncopied(counts), None
    if type_of(counts).ndim != 1 or not isinstance(size := type_of(counts).shape[0], int):
        return None
    args: Any = node.args
    if node.target is aten.histc.default:
        found = args[0] if args[1:] in ((size, 0, size - 1), (size, 0, size)) else None
    elif node.target in (aten.scatter_add.default, aten.index_add.default) and not node.kwargs:
        found = args[2] if (_filling(args[0]), _filling(args[3])) == (0, 1) else None
    elif node.target is aten.sum.dim_IntList and type_of(args[0]).shape[-1] == size:
        sums_rows = {dim % type_of(args[0]).ndim for dim in args[1] or ()} == {*range(type_of(args[0]).ndim - 1)}
        found = _marked(uncopied(args[0]), size) if sums_rows else None
    if found is None or type_of(found := uncopied(found)).is_floating:
        return None
    sort, number = producer(found)
    return uncopied(operands(sort)[0]) if sort.target in SORTS and number == 0 else found


def _marked(marks: Node, size: int) -> Node | None:
    """The indices, if `marks` has a one in the last dimension for each."""
    args: Any = marks.args
    if marks.target is aten.eq.Tensor and type_of(args[0]).shape[-1:] == (1,):
        return args[0] if args[1].target is aten.arange.default and args[1].args == (size,) else None
    if marks.target is aten.scatter.value and _filling(args[0]) == 0 and args[3] == 1:
        is_last = args[1] % type_of(marks).ndim == type_of(marks).ndim - 1 and type_of(marks).shape[-1] == size
        return args[2] if is_last and producer(args[2])[0].target is aten.topk.default else None  # none is repeated
    return None


def bincount(tracer: GraphBuilder, choices: Tensor, weights: Tensor | None = None, minlength: int = 0) -> object:
    """Its length depends on the data, unless no index can pass `minlength`."""
    options = num_options(tracer.read(choices))
    if weights is not None or options is None or options > minlength:
        return NotImplemented
    return choices.double().histc(minlength, 0, minlength).long()


class Count:
    """The sum of some entries of `counts`. That of all of them is the `total`, which is known."""

    def __init__(self, counts: Tensor, entries: frozenset[int], total: object) -> None:
        self.counts, self.entries, self.total = counts, entries, total

    def __add__(self, other: object) -> object:
        entries = self.entries
        if isinstance(other, Count) and other.counts is self.counts and entries.isdisjoint(other.entries):
            entries |= other.entries
        elif type(other) is not int or other:
            self._refuse()
        return self.total if len(entries) == len(self.counts) else Count(self.counts, entries, self.total)

    __radd__ = __add__

    def _refuse(self, *args: object) -> NoReturn:
        raise CountsAreRead("It reads in Python how many tokens each expert gets, which depends on parameters.")

    __bool__ = __index__ = __int__ = __float__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __truediv__ = _refuse


class ExpertLoops:
    """One capture's lists of counts, and the slices that they have made."""

    def __init__(self, tracer: GraphBuilder) -> None:
        self._tracer = tracer
        self._given: list[weakref.ref[Count]] = []
        self._split_node: Node | None = None  # the latest

    def listing(self) -> contextlib.AbstractContextManager[None]:
        """A fake tensor has a `tolist` of its own, which no mode sees."""
        plain = FakeTensor.tolist

        def tolist(x: FakeTensor) -> object:
            is_seen = self._tracer.is_traced(x) and self._tracer.inside_function is None
            return (is_seen and self._as_list(x)) or plain(x)

        return temporarily(FakeTensor, "tolist", tolist)

    def intercept(self, func: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> object:
        if self._given and func in _SPLITS:
            return self._split(*args, *kwargs.values())
        if self._split_node and any(hasattr(x, _SLICE) for x in tensors_in((args, kwargs))):
            return self._join(*args, **kwargs) if func is torch.cat else self._on_slices(func, args, kwargs)
        return NotImplemented

    def require_none_kept(self) -> None:
        if any(ref() is not None for ref in self._given):
            raise CountsAreRead("It keeps a list of how many tokens each expert gets, which depends on parameters.")

    def _as_list(self, counts: Tensor) -> list[Count] | None:
        choices = counted_choices(self._tracer.read(counts))
        if choices is None or counts.is_floating_point() or not 1 < (num_options(choices) or 0) <= len(counts):
            return None
        if not any(is_parameter(x) for x in ancestors([choices])):
            return None
        counts = counts.clone()  # the model may write to its own
        found = [Count(counts, frozenset([number]), type_of(choices).numel) for number in range(len(counts))]
        self._given += map(weakref.ref, found)
        return found

    def _split(self, x: Tensor, sizes: object, dim: int = 0) -> Any:
        if not isinstance(sizes, list | tuple) or not sizes or not isinstance(first := sizes[0], Count):
            return NotImplemented
        entries = [each.entries if isinstance(each, Count) and each.counts is first.counts else () for each in sizes]
        if hasattr(x, _SLICE) or dim or x.shape[0] != first.total or entries != [{n} for n in range(len(first.counts))]:
            raise self._tracer.error("splits by the experts' counts in a way that has no grouped form", CountsAreRead)
        blanks = tuple(self._tracer.blank(x.shape, x) for _ in sizes)
        self._split_node = producer(
            self._tracer.read(self._tracer.call(split_by_counts, (x, first.counts), blanks)[0])
        )[0]
        for blank in blanks:
            setattr(blank, _SLICE, True)
        return blanks

    def _on_slices(self, func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> object:
        """A result has to be computed from a slice's values. Anything else may follow from its pretended length."""
        result, split = func(*args, **kwargs), self._split_node
        if func in _TYPE_QUERIES:
            return result
        results, name = tensors_in(result), getattr(func, "__name__", "")
        follows = all(split in ancestors([self._tracer.read(x)], lambda node: node >= split) for x in results)  # type: ignore[operator]
        if not results or not follows or name.endswith("_like") or name.startswith("new_"):
            raise self._tracer.error("reads how many tokens an expert gets", CountsAreRead)
        for each in results:
            setattr(each, _SLICE, True)
        return result

    def _join(self, slices: Any, dim: int = 0) -> Tensor:
        if dim or not all(hasattr(x, _SLICE) for x in slices):
            raise self._tracer.error("joins an expert's rows with something else", CountsAreRead)
        return self._tracer.call(joined_slices, ([*slices],), self._tracer.blank(slices[0].shape, slices[0]))
