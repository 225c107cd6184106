"""Groups a model's parameters into units, each of which is gathered and reduced in one go."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from autopar import _torch
from autopar.runtime.comm.float8 import WIRE_SCALING, Scaling

_SMALL_BYTES = 1 << 20  # outside the blocks, neighbouring modules share a unit up to this size
_TINY_BYTES = 1 << 16  # and neighbouring blocks up to this one
_FEWEST_UNITS = 4  # that blocks make between them, so that their collectives overlap
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class ParameterSite(NamedTuple):
    """Where a module holds one of a unit's parameters."""

    holder: dict[str, object]
    name: str
    position: int  # within the unit
    buffers: dict[str, object]  # the same module's
    order: tuple[str, ...]  # of the holder's keys


@dataclass(eq=False)
class Unit:
    """The parameters of one block or a few tiny ones, or of neighbouring modules outside the blocks."""

    number: int
    label: str
    is_block: bool
    parameters: list[Any] = field(default_factory=list)
    places: list[ParameterSite] = field(default_factory=list)
    nodes: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # autograd's, which will bring its gradients
    sparse: set[int] = field(default_factory=set)  # the ids of those whose modules all say that their gradient is
    nbytes: int = 0
    was_used: bool = False  # since the last backward pass

    @functools.cached_property
    def scalings(self) -> list[Scaling | None]:
        """For the parameters that travel in float8."""
        return [vars(parameter).get(WIRE_SCALING) for parameter in self.parameters]

    def put(self, tensors: Any, old: Any) -> None:
        """In the places of the `old` ones. What `torch.func.functional_call` has put there instead stays."""
        for holder, name, position, buffers, _ in self.places:
            if holder.get(name) is old[position]:
                holder[name] = tensors[position]
            elif buffers.get(name) is old[position]:  # a parametrization has come and gone, and taken it for a buffer
                del buffers[name]
                holder[name] = tensors[position]
                self._restore_order(holder)

    def _restore_order(self, holder: dict[str, object]) -> None:
        for name in next(place.order for place in self.places if place.holder is holder):
            if name in holder:
                holder[name] = holder.pop(name)


def has_forward(module: nn.Module) -> bool:
    """A mere list of modules has none, and is never called."""
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists of modules. A member that holds most of the weights is looked into instead."""
    total = sum(parameter.numel() for parameter in module.parameters())
    for child in module.children():
        size = sum(parameter.numel() for parameter in child.parameters())
        inner = [*_blocks_in(child)] if size else []
        if isinstance(module, _LISTS) and has_forward(child) and size and not (inner and 2 * size > total):
            yield child
        else:
            yield from inner


class Units:
    """Numbered in the order of the model's modules, which is the same on every rank."""

    def __init__(self, model: nn.Module) -> None:
        self.all: list[Unit] = []
        self.blocks = dict.fromkeys(_blocks_in(model))
        self.homes: dict[int, tuple[Unit, int]] = {}  # by a parameter's id: its unit, and its position there
        block: tuple[str, Unit] | None = None
        sizes = {each: sum(p.nbytes for p in each.parameters()) for each in self.blocks}
        room = min(_TINY_BYTES, sum(sizes.values()) // _FEWEST_UNITS)
        for name, module in model.named_modules():
            if module in self.blocks:
                joins = block and block[1].nbytes + sizes[module] <= room
                block = f"{name}.", block[1] if block and joins else self._new(name, True)
            elif block and not name.startswith(block[0]):
                block = None
            self._add(name, module, block and block[1])
        self.all = [unit for unit in self.all if unit.parameters]  # a block may only share those of another
        for number, unit in enumerate(self.all):
            unit.number = number

    def _new(self, label: str, is_block: bool) -> Unit:
        self.all.append(Unit(len(self.all), label or "the model", is_block))
        return self.all[-1]

    def _add(self, path: str, module: nn.Module, unit: Unit | None) -> None:
        own = _torch.parts_of(module)[0]
        for name, parameter in own.items():
            if parameter is None:
                continue
            if id(parameter) not in self.homes:
                if unit is None:
                    last = self.all[-1] if self.all else None
                    joins = last and not last.is_block and last.nbytes + parameter.nbytes <= _SMALL_BYTES
                    unit = last if last and joins else self._new(path, False)
                self.homes[id(parameter)] = unit, len(unit.parameters)
                unit.parameters.append(parameter)
                unit.nbytes += parameter.nbytes
                unit.sparse.add(id(parameter))
            home, position = self.homes[id(parameter)]
            if getattr(module, "sparse", False) is not True:
                home.sparse.discard(id(parameter))
            home.places.append(ParameterSite(own, name, position, _torch.buffers_of(module), tuple(own)))

    def find_needs(self, module: nn.Module, by_block: bool) -> dict[nn.Module, list[Unit]]:
        """The units that a call of each module starts with. With `by_block`, the blocks within it fetch their own."""
        needs: dict[nn.Module, list[Unit]] = {}
        found = {
            self.homes[id(parameter)][0] for parameter in _torch.parts_of(module)[0].values() if parameter is not None
        }
        for child in module.children():
            needs |= self.find_needs(child, by_block)
            if not (by_block and child in self.blocks):
                found.update(needs[child])
        return needs | {module: sorted(found, key=lambda unit: unit.number)}
