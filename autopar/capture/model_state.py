"""What a model holds besides its code: tensors, and the Python values that its `forward` may read or change."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autopar.capture.structure import ByIdentity, is_record

Holder = dict[Any, Any] | list[Any]
# A holder's number, and either a list's new items, or a dict's new entries and the keys that it lost.
Edit = tuple[int, Any, tuple[Any, ...]]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_MAX_DEPTH = 3


class ModelState:
    """One walk over a model's modules and the containers and plain objects that hang off them.

    `key` differs whenever a captured graph might. Tensors count by type alone, since the graph reads them afresh.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self.holders: list[Holder] = []
        self.seen: dict[int, int] = {}
        self._key: list[Any] = []
        self._visit(model, "", 0)
        self.key = tuple(self._key)

    def _visit(self, value: Any, name: str, depth: int) -> None:
        key = self._key
        if isinstance(value, tuple):
            key.append(len(value))
            for position, item in enumerate(value):
                if type(item) in _ATOMS:
                    key.append(item)
                elif isinstance(item, torch.Tensor):
                    key.append(ByIdentity(item))
                else:
                    self._visit(item, f"{name}.{position}", depth)
            return
        if id(value) in self.seen:
            key.append((self.seen[id(value)],))
            return
        self.seen[id(value)] = len(self.seen)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.names.append(name[1:])
            key.append((value.shape, value.dtype, value.requires_grad))
        elif isinstance(value, torch.nn.Module):
            key.append(type(value))
            self._visit_holder(vars(value), name, 0)
        elif isinstance(value, dict | list) and depth < _MAX_DEPTH:
            self._visit_holder(value, name, depth + 1)
        elif is_record(value) and hasattr(value, "__dict__") and depth < _MAX_DEPTH:
            self._visit_holder(vars(value), name, depth + 1)
        elif isinstance(value, set):
            key.append(frozenset(value))
        elif not isinstance(value, weakref.ref):
            key.append(ByIdentity(value))

    def _visit_holder(self, holder: Holder, name: str, depth: int) -> None:
        key, holders = self._key, self.holders
        holders.append(holder)
        for field, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            key.append(field)
            if type(value) in _ATOMS:
                key.append(value)
            elif isinstance(value, dict) and not value:
                holders.append(value)
            else:
                inner = name if field in ("_modules", "_parameters", "_buffers") else f"{name}.{field}"
                self._visit(value, inner, depth)
        key.append(len(holder))

    def replace(self, new: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Put `new(tensor)` wherever the model holds a tensor."""
        for holder in self.holders:
            for field, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if isinstance(value, torch.Tensor):
                    holder[field] = new(value)

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts back all that the model holds now."""
        original = [holder.copy() for holder in self.holders]

        def restore() -> None:
            for holder, before in zip(self.holders, original, strict=True):
                holder.clear()
                holder.update(before) if isinstance(holder, dict) else holder.extend(before)

        return restore

    @contextlib.contextmanager
    def borrowed(self, new: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[list[Edit]]:
        """Lend the model out with other tensors, then undo all changes. The list receives those of the borrower."""
        restore = self.checkpoint()
        edits: list[Edit] = []
        try:
            self.replace(new)
            lent = [holder.copy() for holder in self.holders]
            yield edits
            for number, (holder, before) in enumerate(zip(self.holders, lent, strict=True)):
                if isinstance(holder, dict):
                    changed = {k: v for k, v in holder.items() if k not in before or before[k] is not v}
                    if (lost := tuple(k for k in before if k not in holder)) or changed:
                        edits.append((number, changed, lost))
                elif list(map(id, holder)) != list(map(id, before)):
                    edits.append((number, list(holder), ()))
        finally:
            restore()

    def apply(self, edits: list[Edit]) -> None:
        for number, new, lost in edits:
            holder = self.holders[number]
            if isinstance(holder, dict):
                holder.update(new)
                for field in lost:
                    del holder[field]
            else:
                holder[:] = new
