"""Changes that last for one `with` block."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_RELAY = "_autopar_instead_of_"


@contextlib.contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute, and put its old value back afterwards."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def on_this_thread(here: Callable[..., T], elsewhere: Callable[..., T]) -> Callable[..., T]:
    """For a patch, which other threads must not notice."""
    thread = threading.get_ident()

    def either(*args: object, **kwargs: object) -> T:
        return (here if threading.get_ident() == thread else elsewhere)(*args, **kwargs)

    return either


@contextlib.contextmanager
def running_instead(function: Callable[..., object], replacement: Callable[..., object]) -> Iterator[None]:
    """Under whatever name `function` is known, this thread's calls of it call `replacement`."""
    replacement = on_this_thread(replacement, own_function(function))
    scope, name = function.__globals__, f"{_RELAY}{id(function)}"
    # A function takes only code with as many variables of enclosing functions as its own has.
    cells = ", ".join(function.__code__.co_freevars)
    enclosing = eval(f"lambda {cells}: lambda *args, **kwargs: [{name}[0](*args, **kwargs), {cells}][0]")
    relay = enclosing(*function.__code__.co_freevars).__code__
    outer, scope[name] = scope.get(name), (replacement, own_code(function))
    try:
        with temporarily(function, "__code__", relay.replace(co_filename=__file__, co_name=name)):
            yield
    finally:
        scope[name] = outer
        if outer is None:
            del scope[name]


def own_function(function: Callable[..., object]) -> Callable[..., Any]:
    """A copy that goes on running the function's own code while something else is running instead."""
    if not isinstance(function, types.FunctionType):
        return function
    copy = types.FunctionType(
        own_code(function), function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def own_code(function: Callable[..., object]) -> types.CodeType:
    """Also while something else is running instead."""
    code = function.__code__
    return function.__globals__[code.co_name][1] if code.co_name.startswith(_RELAY) else code
