"""The arguments of one call, taken apart into what a graph takes as inputs and what it is made for."""

from __future__ import annotations

import contextlib
import copy
import enum
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.capture.arguments.structure import Flattener, Spec, attributes_of, unflatten
from autopar.capture.arguments.unread import Unread
from autopar.runtime.call.inputs import input_layout
from autopar.util.strides import order_of


class Use(enum.Enum):
    """What a model does with an argument that changes from call to call."""

    NONE = enum.auto()  # it never reads the value
    TENSOR = enum.auto()  # it only makes a tensor of it, which becomes an input
    NUMBER = enum.auto()  # it computes with a float, which becomes a symbol as integers do


@dataclass(frozen=True)
class Varying:
    """What is known to change between a module's calls: arguments by their paths, and numbers that it holds."""

    arguments: Mapping[str, Use] = field(default_factory=dict)
    variables: Sequence[tuple[dict[Any, Any], Any]] = ()  # a dict, such as an object's attributes, and a key


_NOTHING = Varying()
_NAMED = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType)  # code tells these apart by `is`


def numbers_as_tensor(value: object) -> tuple[Tensor, torch.dtype] | None:
    """A Python value's numbers with all their digits, and the dtype that `torch.tensor` gives them."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        tensor = torch.tensor(value, device="cpu")
        is_rounded = tensor.is_floating_point() and not isinstance(value, np.ndarray | np.generic)
        return torch.tensor(value, dtype=torch.float64, device="cpu") if is_rounded else tensor, tensor.dtype
    return None


class _ArgumentFlattener(Flattener):
    """Also collects the values that are `given` to the model as they are, but are not known by their identity."""

    def __init__(self, uses: Mapping[str, Use]) -> None:
        super().__init__(takes_integers=True)
        self._uses = uses
        self.given: list[Any] = []
        self.unread: dict[int, tuple[str, Any]] = {}  # by position in `given`: the path, and its numbers if any

    def flatten(self, value: object, path: str = "") -> Spec:
        use = self._uses.get(path) if self._uses and value is not None else None
        if use is Use.NUMBER and type(value) is float:
            self.numbers.append(value)
            return ("number", len(self.numbers) - 1, float)
        if use in (Use.NONE, Use.TENSOR) and not isinstance(value, _NAMED) and not Flattener.tensors_of(value):
            converted = numbers_as_tensor(value) if use is Use.TENSOR else None
            self.unread[len(self.given)] = path, converted
            self.given.append(value)
            return ("given", len(self.given) - 1, type(value), converted and converted[1])
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self.passed_along.append(value)
            self.given.append(value)
            return ("given", len(self.given) - 1, value.shape, value.dtype, value.tobytes())
        return super().flatten(value, path)


class Call:
    """A call's arguments, flattened into tensors, numbers and a hashable spec."""

    def __init__(self, args: Sequence[object], kwargs: Mapping[str, object], varying: Varying = _NOTHING) -> None:
        flattener = _ArgumentFlattener(varying.arguments)
        self.spec = (
            flattener.flatten(tuple(args), "args"),
            tuple((name, flattener.flatten(value, name)) for name, value in kwargs.items()),
        )
        self._arguments = args, kwargs
        self.tensors, self.names, self.objects = flattener.tensors, flattener.paths, flattener.objects
        self.num_passed = len(self.tensors)  # the others are made from Python values
        self.given, self._unread, self.passed_along = flattener.given, flattener.unread, flattener.passed_along
        for path, converted in self._unread.values():
            if converted:
                self.tensors.append(converted[0])
                self.names.append(path)
        self.variables = [(x, key) for x, key in varying.variables if type(x.get(key)) in (int, float)]
        self.scalars: list[Any] = [*flattener.numbers, *(holder[key] for holder, key in self.variables)]
        self.orders = [*map(order_of, self.tensors)]
        self.rows: Any = None  # the `Rows` of this call, with batch="per_rank"

    def with_tensors(self, tensors: list[Tensor]) -> Call:
        other = copy.copy(self)
        other.tensors = tensors
        other.orders = [*self.orders]
        return other

    def under(self, varying: Varying) -> Call:
        """The same call, taken apart with other knowledge of what varies."""
        other = Call(*self._arguments, varying)
        other.tensors[: self.num_passed], other.rows = self.tensors[: self.num_passed], self.rows
        other.orders[: self.num_passed] = self.orders[: self.num_passed]
        return other

    @property
    def kind(self) -> tuple[Any, ...]:
        """All that a graph depends on, but for `numbers`."""
        kinds = [
            (x.ndim, x.dtype, x.layout, x.requires_grad, input_layout(x), *attribute_names(x)) for x in self.tensors
        ]
        variables = [(id(x), key, type(x[key])) for x, key in self.variables]
        return self.spec, tuple(kinds), tuple(variables), tuple(self.orders)

    @property
    def hidden(self) -> list[tuple[str, object]]:
        """The arguments that a capture gets stand-ins for, with their paths."""
        return [(path, self.given[at]) for at, (path, _) in self._unread.items()]

    @property
    def numbers(self) -> tuple[int | float, ...]:
        return *self.scalars, *[size for x in self.tensors for size in x.shape]

    def constants(self) -> dict[str, object]:
        """The largest parts of the arguments that hold no tensor, by path. A dict's entries count one by one."""
        args, kwargs = self._arguments
        named = [*((f"args[{at}]", x) for at, x in enumerate(args)), *kwargs.items()]
        return {path: x for name, value in named for path, x in _constants(value, name, set())}

    def likely_to_vary(self, generates: bool) -> list[int | None]:
        """For each number, a label if it looks like a batch size or a sequence length. Equal ones may share a symbol.

        When it `generates`, a cache has the shape (batch, heads, length, features), and integers count its tokens.
        """
        labels: list[int | None] = [1 if generates else None] * (len(self.scalars) - len(self.variables))
        labels += range(-len(self.variables), 0)
        for x in self.tensors:
            is_cache, count = generates and x.ndim == 4, 1 + (x.ndim == 3 or not x.is_floating_point())
            labels += [0, None, 1, None] if is_cache else [dim if dim < count else None for dim in range(x.ndim)]
        return labels

    def stand_ins(self, fakes: Sequence[Tensor]) -> list[Any]:
        """`given`, as a capture passes it. `fakes` stand for the call's tensors."""
        given, made = [*self.given], iter(fakes[self.num_passed :])
        for at, (path, converted) in self._unread.items():
            given[at] = Unread(path, type(given[at]), *((next(made), converted[1]) if converted else ()))
        return given

    def rebuild(
        self, tensors: Sequence[object], scalars: Sequence[object], objects: dict[int, object], given: Sequence[object]
    ) -> tuple[Any, Any]:
        """The arguments and keywords, with these tensors. `objects` holds those to refill, and gains the new ones."""
        args = unflatten(self.spec[0], tensors, objects, scalars, given)
        return args, {name: unflatten(spec, tensors, objects, scalars, given) for name, spec in self.spec[1]}

    @contextlib.contextmanager
    def holding(self, scalars: Sequence[object]) -> Iterator[None]:
        """In this block, the variables have their entries of `scalars` in place of their own values."""

        def put(numbers: Sequence[object]) -> None:
            for (holder, key), number in zip(reversed(self.variables), reversed(numbers), strict=False):
                holder[key] = number

        put(scalars)
        try:
            yield
        finally:
            put(self.scalars)


def attribute_names(x: Tensor) -> Iterable[str]:
    """Those that the script has put on an input."""
    return vars(x) if type(x) is Tensor else ()


def _constants(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """The paths are those that `Flattener` gives."""
    if isinstance(value, Tensor) or id(value) in seen:
        return
    if not isinstance(value, dict) and not Flattener.tensors_of(value):
        yield path, value
        return
    seen.add(id(value))
    if isinstance(value, tuple):
        parts = [(f"{path}[{at}]", x) for at, x in enumerate(tuple.__iter__(value))]
    else:
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        parts = [(f"{path}.{key}", x) for key, x in (*items, *attributes_of(value).items())]
    for inner, x in parts:
        yield from _constants(x, inner, seen)
