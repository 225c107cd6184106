"""The tensors that a model holds in its attributes, so that they can be named and exchanged for others."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autopar.capture.arguments.structure import is_record
from autopar.capture.python_state.kinds import file_of
from autopar.capture.python_state.reads import StandIn
from autopar.util.frames import is_library

_MAX_DEPTH = 3  # a tensor that is held deeper stays where it is, and is met when the model uses it
_ATTRIBUTES = types.SimpleNamespace(__getitem__=getattr, __setitem__=setattr)


def is_users(value: object) -> bool:
    """Whether a function or a callable object comes from outside the installed libraries."""
    while isinstance(value, functools.partial | types.MethodType):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    value = inspect.unwrap(value) if isinstance(value, types.FunctionType) else value
    return not is_library(file_of(value if isinstance(value, types.FunctionType | type) else type(value)))


def own_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Without the tensors that `torch.func.functional_call` has put in their places."""
    return {name: x for name, x in model.named_parameters() if isinstance(x, nn.Parameter)}


class HeldTensors:
    """In the order of a graph's placeholders, which saved plans rely on."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self._places: list[tuple[object, object]] = []
        self._seen: dict[int, object] = {}
        self._visit(model, "", 0)

    def _visit(self, value: object, name: str, depth: int) -> None:
        if isinstance(value, tuple):
            for position, item in enumerate(tuple.__iter__(value)):
                if not isinstance(item, Tensor):
                    self._visit(item, f"{name}.{position}", depth)
            return
        if id(value) in self._seen or isinstance(value, StandIn):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.names.append(name[1:])
        elif isinstance(value, torch.jit.ScriptModule):  # it keeps its tensors in C++
            for field, x in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)):
                self._places.append((value, field))
                self._visit(x, f"{name}.{field}", 0)
            for field, child in value.named_children():
                self._visit(child, f"{name}.{field}", 0)
        elif isinstance(value, nn.Module):
            self._visit_holder(vars(value), name, 0)
        elif depth < _MAX_DEPTH and isinstance(value, dict | list):
            self._visit_holder(value, name, depth + 1)
        elif depth < _MAX_DEPTH and is_record(value) and hasattr(value, "__dict__"):
            self._visit_holder(vars(value), name, depth + 1)

    def _visit_holder(self, holder: Any, name: str, depth: int) -> None:
        for field, value in holder.items() if isinstance(holder, dict) else enumerate(list.__iter__(holder)):
            # torch's recurrent layers watch their weights through weak references.
            if isinstance(value, Tensor) or (type(value) is weakref.ref and isinstance(value(), Tensor)):
                self._places.append((holder, field))
            if value is not None and type(value) not in (bool, int, float, str, torch.dtype):
                self._visit(
                    value, name if field in ("_modules", "_parameters", "_buffers") else f"{name}.{field}", depth
                )

    def replace(self, new: Callable[[Tensor], Tensor]) -> Callable[[], None]:
        """Put `new(tensor)` wherever the model holds a tensor. Returns a function that puts the old ones back."""
        old = [_base(holder).__getitem__(holder, field) for holder, field in self._places]

        def put(tensors: list[object]) -> None:
            for (holder, field), tensor in zip(self._places, tensors, strict=True):
                _base(holder).__setitem__(holder, field, tensor)

        references: list[Any] = [x for x in old if type(x) is weakref.ref]
        referents = {id(x): new(x()) for x in references}
        put([weakref.ref(referents[id(x)]) if id(x) in referents else new(x) for x in old])
        return functools.partial(put, old)


def _base(holder: object) -> Any:
    """Subclasses may forbid or redirect writes."""
    return dict if isinstance(holder, dict) else list if isinstance(holder, list) else _ATTRIBUTES
