"""How gathered weights reach those who compute with them: the model's own code, or a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.local.units import Unit
from autopar.runtime.local.unsharder import Unsharder
from autopar.runtime.nodes.replay import SavedBox
from autopar.util.scopes import temporarily

Homes = Mapping[int, tuple[Unit, int]]  # by a parameter's id: its unit, and its position there


class ModuleWeights:
    """Puts plain whole tensors into the modules, in place of their parameters."""

    def __init__(self, unsharder: Unsharder) -> None:
        self._unsharder = unsharder
        self._store = unsharder.store
        self.unsharded: dict[Unit, Sequence[Tensor]] = {}
        self._shows_parameters = False

    @contextlib.contextmanager
    def unshard(self, units: Sequence[Unit]) -> Iterator[None]:
        units, version = [unit for unit in units if unit not in self.unsharded], self._store.version
        unsharder = self._unsharder
        try:
            for unit in units:
                with _torch.outside_any_transform():
                    wholes = unsharder.wholes.gather(unit, self.unsharded)
                self.unsharded[unit] = unsharder.unshard(unit, wholes, is_whole=True)
                unit.put(self.unsharded[unit], unit.parameters)
            with self._saving_no_weights(units) if unsharder.wholes.regathers and units else contextlib.nullcontext():
                yield
        finally:
            for unit in filter(self.unsharded.__contains__, units):
                unit.put(unit.parameters, shown := self.unsharded.pop(unit))
                if version == self._store.version and _torch.backward_pass() < 0:
                    _write_back(unit, shown)

    @contextlib.contextmanager
    def showing_parameters(self) -> Iterator[None]:
        """For a graph, whose guards expect the modules to hold their parameters."""
        unsharded = [] if self._shows_parameters else [*self.unsharded.items()]
        for unit, wholes in unsharded:
            unit.put(unit.parameters, wholes)
        try:
            with temporarily(self, "_shows_parameters", True):
                yield
        finally:
            for unit, wholes in unsharded:
                unit.put(wholes, unit.parameters)

    def _saving_no_weights(self, units: Sequence[Unit]) -> contextlib.AbstractContextManager[object]:
        """Where autograd would save a whole weight, it saves the way to gather it again."""
        if _torch.checkpoint_region() or not torch.is_grad_enabled() or _torch.is_transforming():
            return contextlib.nullcontext()
        outer_pack, outer_unpack = _torch.saved_tensor_hooks() or (SavedBox, SavedBox.open)
        # Tensors of one unit may share a buffer, so a view is told by its address.
        spans = {
            (_torch.storage_id(x), x.dtype, x.storage_offset(), x.storage_offset() + x.numel()): (unit, position)
            for unit in units
            for position, x in enumerate(self.unsharded[unit])
        }
        storages = {span[0] for span in spans}

        def pack(x: Tensor) -> Any:
            if type(x) is Tensor and x.layout is torch.strided and (storage := _torch.storage_id(x)) in storages:
                for (other, dtype, start, end), place in spans.items():
                    if (other, dtype) == (storage, x.dtype) and start <= x.storage_offset() < end:
                        return None, *place, x.shape, x.stride(), x.storage_offset() - start
            return (outer_pack(x),)

        def unpack(packed: Any) -> Tensor:
            if len(packed) == 1:
                return outer_unpack(*packed)
            _, unit, position, shape, stride, offset = packed
            if not self._unsharder.is_in_a_call:
                self._unsharder.begin_backward()
            wholes = self.unsharded.get(unit) or self._unsharder.wholes.gather(unit, self.unsharded)
            return wholes[position].detach().as_strided(shape, stride, wholes[position].storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _write_back(unit: Unit, wholes: Sequence[Tensor]) -> None:
    """Outside a transform, the model may have written to its weights through `.data`, which leaves no trace."""
    shown = () if _torch.is_transforming() else wholes
    for parameter, whole, is_rounded in zip(unit.parameters, shown, unit.scalings, strict=False):
        if not is_rounded and whole.data_ptr() != parameter.value.local.data_ptr():
            parameter.value.write_back(whole)


class GraphWeights:
    """The `WeightSource` of one or more runs of graphs."""

    def __init__(self, unsharder: Unsharder, homes: Homes, at_hand: Mapping[Unit, Sequence[Tensor]]) -> None:
        """`at_hand` has the units that the Python code around the graphs has gathered already."""
        self._unsharder, self._gatherer, self._homes = unsharder, unsharder.slices, homes
        self._at_hand = at_hand
        self._taken: dict[Unit, list[Tensor | None]] = {unit: [*wholes] for unit, wholes in at_hand.items()}
        self._leaves: dict[Unit, list[Tensor]] | None = None

    def take(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        weights = []
        for parameter in parameters:
            unit, position = self._homes[id(parameter)]
            if unit not in self._taken or self._taken[unit][position] is None:
                self._taken[unit] = [*self._fetch(unit)]
            weights.append(self._taken[unit][position])
            if self._gatherer.regathers and self._leaves is None:  # the graph frees it
                self._taken[unit][position] = None
        return weights  # type: ignore[return-value]

    def _fetch(self, unit: Unit) -> Sequence[Tensor]:
        weights = self._gatherer.gather(unit, self._at_hand)
        if not torch.is_grad_enabled():
            return weights
        if self._leaves is None:
            return self._unsharder.unshard(unit, weights, is_whole=self._gatherer is self._unsharder.wholes)
        pairs = zip(weights, unit.parameters, strict=True)
        return self._leaves.setdefault(unit, [x.detach().requires_grad_(p.requires_grad) for x, p in pairs])

    def take_again(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._unsharder.is_in_a_call:
            self._unsharder.begin_backward()
        homes = (self._homes[id(parameter)] for parameter in parameters)
        return [self._gatherer.gather(unit)[position] for unit, position in homes]

    def release(self) -> None:
        """Call it when the graphs have run, or the parameters have moved."""
        self._taken.clear()
        self._at_hand = {}
        for unit, leaves in (self._leaves or {}).items():
            self._unsharder.carry(unit, [x.grad for x in leaves])
        self._leaves = None if self._leaves is None else {}

    def sum_gradients_in_place(self) -> None:
        """For microbatches, each of which has a backward pass of its own. `release` hands the sums on."""
        self._taken.clear()
        self._leaves = {}
