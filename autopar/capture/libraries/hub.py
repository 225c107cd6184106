"""Kernels from Hugging Face's hub, which transformers puts in its layers' place wherever `kernels` is installed.

Those for norms, activations and rotary embeddings only speed up a few cheap operators. A capture follows the layer's
own `forward` instead, which splits, packs and fuses. The others are a library's kernels like any other.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

from autopar.util.scopes import own_function, running_instead

_CHEAP = ("activation", "aiter_rope", "liger_kernels", "rotary")


def loaded_modules(names: Collection[str]) -> list[ModuleType]:
    """A kernel's module has a name that is unique to its build."""
    loaded: Any = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return [kernel.module for kernel in loaded if kernel.metadata.name.python_name in names]


def _own_forward(layer: type, forward: Callable[..., Any], module: Any, *args: object, **kwargs: object) -> object:
    """A module that is itself of the kernel's class has no other."""
    return (forward if isinstance(module, layer) else type(module).forward)(module, *args, **kwargs)


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    found = (inspect.getmembers(getattr(each, "layers", None), inspect.isclass) for each in loaded_modules(_CHEAP))
    layers = {layer for members in found for _, layer in members if not layer.__module__.startswith("torch.")}
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if inspect.isfunction(forward := vars(layer).get("forward")):
                instead = functools.partial(_own_forward, layer, own_function(forward))
                stack.enter_context(running_instead(forward, instead))
        yield
