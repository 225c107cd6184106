"""Custom `autograd.Function`s: a base class for ours, and the interception of everyone else's."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta, _SingleLevelFunction
from torch.utils._pytree import tree_map_only

_APPLY = vars(torch._C._FunctionBase)["apply"]
# Before torch 2.14, `Function.apply` is Python code that calls its base class's. Since then it is that C function.
APPLIES_IN_C = vars(torch.autograd.Function).get("apply") is _APPLY


class Context(Protocol):
    """A custom function's `ctx`. Forward may leave any attribute on it for backward."""

    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


class Function(torch.autograd.Function):
    """Its `apply` is never intercepted, and skips the checks in Python, which cost more than a small operator."""

    def __init_subclass__(cls) -> None:
        cls.apply = _APPLY.__get__(None, cls)  # type: ignore[method-assign]


@contextlib.contextmanager
def intercept_functions(handler: Callable[..., object]) -> Iterator[None]:
    """Send this thread's calls of custom functions to `handler(cls, run, *args)`. `run` takes arguments and goes on.

    An alias, as in `swish = Swish.apply`, may be bound to the C function. Its call is then caught only when that asks
    the class for `forward`. By then autograd has noted the arguments: gradients go to them, whatever `run` is given.
    """
    calls = _Calls(handler)

    def apply(cls: type, *args: object, **kwargs: object) -> Any:
        return calls.apply(cls, args, kwargs)

    def look_up(cls: type, name: str) -> object:
        return calls.look_up(cls, name)

    owner = torch.autograd.Function if APPLIES_IN_C else _SingleLevelFunction
    with (
        mock.patch.object(owner, "apply", classmethod(apply)),
        mock.patch.object(FunctionMeta, "__getattribute__", look_up) if APPLIES_IN_C else contextlib.nullcontext(),
        contextlib.closing(calls),
    ):
        yield


class _Calls:
    """Follows torch's `apply`, which asks a class for `_backward_cls`, turns grad mode off, and asks for `forward`."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self._handler = handler
        self._thread: int | None = threading.get_ident()
        self._handled: type | None = None  # the class whose next call the handler has seen already
        self._missed: type | None = None  # the class whose present call has come by an alias
        self._had_grad_mode = False

    def close(self) -> None:
        """An alias that was taken meanwhile, as by a module that `forward` imports, stays bound to our `apply`."""
        self._thread = None

    def apply(self, cls: type, args: Any, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return _APPLY.__get__(None, cls)(*args, **kwargs)
        return self._handler(cls, functools.partial(self._run, cls), *args, **kwargs)

    def _run(self, cls: type, /, *args: object, **kwargs: object) -> Any:
        self._handled = cls
        try:
            return _APPLY.__get__(None, cls)(*args, **kwargs)
        finally:
            self._handled = None

    def look_up(self, cls: type, name: str) -> object:
        value = type.__getattribute__(cls, name)
        if name not in ("_backward_cls", "forward") or threading.get_ident() != self._thread:
            return value
        if name == "_backward_cls":
            is_users = issubclass(cls, torch.autograd.Function) and not issubclass(cls, Function)
            self._missed = cls if is_users and cls is not self._handled else None
            self._handled, self._had_grad_mode = None, torch.is_grad_enabled()
        elif cls is self._missed:
            self._missed = None
            return functools.partial(self._forward, cls, value, self._had_grad_mode)
        return value

    def _forward(
        self, cls: Any, forward: Callable[..., object], grad_mode: bool, /, *given: object, **kwargs: object
    ) -> object:
        num_contexts = int(cls.setup_context is torch.autograd.Function.setup_context)

        def run(*args: object, **kwargs: object) -> Any:
            # Autograd would overwrite the history of a result that it does not know to be an argument.
            swapped = {id(x) for x in args} - {id(x) for x in given}
            with torch.no_grad():
                result = forward(*given[:num_contexts], *args, **kwargs)
                return tree_map_only(Tensor, lambda x: x.view_as(x) if id(x) in swapped else x, result)

        with torch.set_grad_enabled(grad_mode):
            return self._handler(cls, run, *given[num_contexts:], **kwargs)


def is_made_by_vmap(cls: type[torch.autograd.Function]) -> bool:
    """`vmap` wraps a custom function in another, and applies that outside the transform."""
    return cls.forward.__module__ == "torch._functorch.autograd_function"
