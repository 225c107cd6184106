"""Flattens any nest of Python objects into its tensors and a hashable spec, and rebuilds it, much as pytrees do."""

from __future__ import annotations

import collections
import enum
import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from autopar._torch import tree_leaves, tree_map_only
from autopar.util.scopes import temporarily

Spec = tuple[Any, ...]
_VALUES = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, enum.Enum, frozenset)
_NOT_DATA = (torch.nn.Module, type, types.ModuleType)


class ByIdentity:
    """Holds an object that is compared with `is`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__}>"


def tensors_in(nest: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def template(nest: Any, kinds: Any = torch.Tensor) -> Callable[[Iterable[Any]], Any]:
    """A function that rebuilds `nest` with other leaves of these `kinds`, in order. It keeps none of these alive."""
    hole = object()
    blank = tree_map_only(kinds, lambda _: hole, nest)

    def fill(tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return tree_map_only(object, lambda x: next(remaining) if x is hole else x, blank)

    return fill


def is_record(value: object) -> bool:
    """Whether `value` is an instance of a Python class whose attributes are all there is to it."""
    cls = type(value)
    if cls is types.SimpleNamespace:
        return True
    plain = cls.__new__ is object.__new__ and cls is not object
    return plain and not isinstance(value, _NOT_DATA) and not callable(value)


def _is_block_mask(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn.attention.flex_attention"), "BlockMask", ()))


def attributes_of(value: object) -> dict[str, object]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
    if isinstance(value, collections.defaultdict):
        slots.append("default_factory")
    return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots if hasattr(value, name)}


class Flattener:
    """Collects tensors and mutable objects, each once, in order of first sight.

    `known` objects are those of an earlier flattening: they keep their numbers, and `unflatten` refills them in place.
    Objects whose ids are in `opaque` are passed along untouched. Symbolic sizes are collected in `numbers`, and with
    `takes_integers` plain integers too. `given` objects stand in the spec by their position, to be filled in anew.
    """

    def __init__(
        self,
        known: Sequence[object] = (),
        opaque: Collection[int] = (),
        takes_integers: bool = False,
        given: Sequence[object] = (),
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.paths: list[str] = []
        self.objects = list(known)
        self._numbers = {id(value): number for number, value in enumerate(known)}
        self._seen: dict[int, Spec] = {}
        self._opaque, self._takes_integers = opaque, takes_integers
        self.numbers: list[Any] = []
        self._opens_closures = False  # a block mask comes with a new function for each batch, around its tensors
        self._given = {id(value): number for number, value in enumerate(given)}
        self.passed_along: list[Any] = []  # the objects that it does not look into

    @staticmethod
    def tensors_of(value: object) -> list[torch.Tensor]:
        (flattener := Flattener()).flatten(value)
        return flattener.tensors

    def _members(self, named: dict[str, object], path: str) -> Spec:
        return ("tuple", tuple, tuple(self.flatten(x, f"{path}.{name}") for name, x in named.items()))

    def flatten(self, value: object, path: str = "") -> Spec:
        if self._given and id(value) in self._given:
            return ("given", self._given[id(value)])
        symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        if symbolic or (type(value) is int and self._takes_integers):
            self.numbers.append(value)
            return ("number", len(self.numbers) - 1)
        if isinstance(value, _VALUES):
            return ("value", type(value), value)
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, torch.Tensor):
            spec = self._seen[id(value)] = ("tensor", len(self.tensors))
            self.tensors.append(value)
            self.paths.append(path.lstrip("."))
            return spec
        if isinstance(value, tuple):
            members = enumerate(tuple.__iter__(value))
            return ("tuple", type(value), tuple(self.flatten(item, f"{path}[{i}]") for i, item in members))
        if isinstance(value, slice):
            return ("slice", self.flatten((value.start, value.stop, value.step), path))
        if _is_block_mask(value) and id(value) not in self._opaque:
            with temporarily(self, "_opens_closures", True):
                return (
                    "block mask",
                    type(value),
                    self.flatten(tuple(vars(value)), path),
                    self._members(vars(value), path),
                )
        if self._opens_closures and type(value) is types.FunctionType and value.__closure__:
            cells = {
                name: x.cell_contents for name, x in zip(value.__code__.co_freevars, value.__closure__, strict=True)
            }
            captured = self._members(
                {**cells, "defaults": value.__defaults__, "": (*(value.__kwdefaults__ or {}).items(),)}, path
            )
            return ("closure", value.__code__, ByIdentity(value.__globals__), captured)
        if id(value) in self._opaque or not (isinstance(value, list | dict) or is_record(value)):
            self.passed_along.append(value)
            return ("opaque", ByIdentity(value))
        number = self._numbers.get(id(value), len(self.objects))
        if number == len(self.objects):
            self.objects.append(value)
        self._seen[id(value)] = ("again", number)
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        entries, attributes = (
            tuple((key, self.flatten(item, f"{path}.{key}")) for key, item in pairs)
            for pairs in (items, attributes_of(value).items())
        )
        return ("object", number, type(value), entries, attributes)


def refill(holder: Any, contents: Any) -> None:
    """Replace what a list or dict holds. Subclasses may forbid or redirect writes, as transformers' outputs do."""
    if isinstance(holder, list):
        list.__setitem__(holder, slice(None), contents)
        return
    base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    base.clear(holder)
    for key, item in contents.items():
        base.__setitem__(holder, key, item)


def unflatten(
    spec: Spec,
    tensors: Sequence[object],
    objects: dict[int, object],
    numbers: Sequence[object] = (),
    given: Sequence[object] = (),
) -> Any:
    """Build what `spec` describes. `objects` holds the ones to refill, and gains the new ones."""
    match spec:
        case ("value", _, value):
            return value
        case ("tensor", number):
            return tensors[number]
        case ("number", number, *_):
            return numbers[number]
        case ("given", number, *_):
            return given[number]
        case ("opaque", holder):
            return holder.value
        case ("again", number):
            return objects[number]
        case ("block mask", cls, *parts):
            mask = object.__new__(cls)
            vars(mask).update(zip(*(unflatten(x, tensors, objects, numbers, given) for x in parts), strict=True))
            return mask
        case ("closure", code, scope, members):
            *cells, defaults, keywords = unflatten(members, tensors, objects, numbers, given)
            function = types.FunctionType(code, scope.value, None, defaults, tuple(map(types.CellType, cells)))
            function.__kwdefaults__ = dict(keywords)
            return function
        case ("slice", parts):
            return slice(*unflatten(parts, tensors, objects, numbers, given))
        case ("tuple", cls, children):
            items = [unflatten(child, tensors, objects, numbers, given) for child in children]
            return cls._make(items) if hasattr(cls, "_make") else cls(items)
    _, number, cls, entries, attributes = spec
    if number not in objects:
        objects[number] = cls.__new__(cls)
    value = objects[number]
    built = [(key, unflatten(child, tensors, objects, numbers, given)) for key, child in entries]
    if isinstance(value, list | dict):
        refill(value, dict(built) if isinstance(value, dict) else [item for _, item in built])
    getattr(value, "__dict__", {}).clear()
    for name, child in attributes:
        object.__setattr__(value, name, unflatten(child, tensors, objects, numbers, given))
    return value
