"""Functions of other packages that a capture cannot see into, and runs other code for."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from autopar.capture.libraries import fla, flex, hub, nested
from autopar.capture.tracer import Tracer
from autopar.util.scopes import own_code, own_function, running_instead
from autopar.util.versions import warn_unrecognized

_EXPERTS_NAMES = ("ExpertsInterface", "ALL_EXPERTS_FUNCTIONS", "grouped_mm_experts_forward")
_UNKNOWN_EXPERTS = "The numbers stay the same, but a model's experts may run in Python, and whole on every rank."


def _grouped_experts(
    module: ModuleType, choose: Callable[..., object], interface: Any, name: str, default: object
) -> object:
    """transformers has three spellings of its own models' experts, of which only the grouped one can be dispatched."""
    chosen = choose(interface, name, default)
    is_loop = chosen is default and default.__module__.startswith("transformers.models.")
    is_plain = interface is module.ALL_EXPERTS_FUNCTIONS and (is_loop or name in ("batched_mm", "auto"))
    return module.grouped_mm_experts_forward if is_plain else chosen


def _intercept_experts(stack: contextlib.ExitStack, module: ModuleType) -> None:
    if not all(hasattr(module, name) for name in _EXPERTS_NAMES):
        return warn_unrecognized("transformers", "the mixtures of experts", _UNKNOWN_EXPERTS)
    choose = module.ExpertsInterface.get_interface
    stack.enter_context(running_instead(choose, functools.partial(_grouped_experts, module, own_function(choose))))
    # It cuts a large batch into chunks, thousands in all, which the graph would only join again.
    if (add_up := getattr(module, "_weighted_sum", None)) and "chunk_bytes" in own_code(add_up).co_varnames:
        stack.enter_context(running_instead(add_up, functools.partial(own_function(add_up), chunk_bytes=1 << 60)))


def _uses_flash_attention() -> bool:
    loaded = getattr(sys.modules.get("transformers.modeling_flash_attention_utils"), "_loaded_implementation", None)
    return bool(loaded) or not sys.modules.keys().isdisjoint(("flash_attn", "flash_attn_interface"))


@contextlib.contextmanager
def intercept_libraries(tracer: Tracer) -> Iterator[None]:
    """Only a package that has been imported can be called."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(hub.intercepting())
        stack.enter_context(nested.intercepting())
        if _uses_flash_attention():
            from autopar.capture.libraries import flash  # it imports flex_attention, which is slow

            stack.enter_context(flash.intercepting())
        if flex.MODULE in sys.modules:
            stack.enter_context(flex.FlexCalls(tracer).intercepting())
        # It pads each expert's rows with zeros by a Triton kernel, and drops their results. Ours need no padding.
        if padding := getattr(sys.modules.get("torchtitan.models.moe.utils"), "indices_padding_wrapper", None):
            stack.enter_context(running_instead(padding, lambda function: function))
        if layers := sys.modules.get(fla.MODULE):
            stack.enter_context(fla.intercepting(layers))
        if experts := sys.modules.get("transformers.integrations.moe"):
            _intercept_experts(stack, experts)
        yield
