"""Steps into and out of torch's modes: fake tensors, autograd, autocast and `torch.func`."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import _disable_current_modes

no_torch_function: Any = torch._C._disabled_torch_function_impl
below_autograd: Any = torch._C._AutoDispatchBelowAutograd
no_dispatch_modes = _disable_current_modes
no_subclass_dispatch: Any = torch._C._DisableTorchDispatch
no_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
without_autocast: Any = torch._C._DisableAutocast
is_any_autocast_on = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of a capture: operators run on real data again."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def fake_step(device: torch.device) -> Iterator[None]:
    """Operators run on fake tensors and record gradients, whatever modes the caller is in."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),  # a fake mode serves one thread at a time
        fake_mode(),
    ):
        yield


@contextlib.contextmanager
def real_step(device_type: str, dtype: torch.dtype, autocasts: bool) -> Iterator[None]:
    """Operators run on real data and record gradients, in the midst of a capture."""
    with (
        real_tensors(),
        above_autograd(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        torch.autocast(device_type, dtype, autocasts),
    ):
        yield


def fake_mode(shape_env: Any = None) -> FakeTensorMode:
    """Its tensors refuse to give an address, also to C++. By default a kernel would be launched on a null one."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)
    mode._allow_unsafe_data_ptr_access = False
    return mode


def wanted_an_address(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Record gradients again, from inside `__torch_dispatch__`."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        for key in (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def with_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    """Lets autocast see operators again, from inside a dispatch mode."""
    return torch._C._SetExcludeDispatchKeyGuard(getattr(DispatchKey, f"Autocast{device_type.upper()}"), False)


def is_in_dead_autocast() -> bool:
    """Whether a `torch.autocast` block for CUDA is open, which does nothing on a machine without it.

    torch's state only shows that some block is open, so the object itself has to be found.
    """
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not depth or torch.cuda.is_available() or torch.is_autocast_enabled("cpu"):
        return False
    blocks = (x for x in gc.get_objects() if issubclass(type(x), torch.autocast))
    return any(x.device == "cuda" and has_been_entered(x) for x in blocks)


def has_been_entered(block: torch.autocast) -> bool:
    return hasattr(block, "prev")


def active_modes() -> list[object]:
    """The function modes, such as that of `with torch.device(...)`, and the dispatch modes."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [*modes, *torch.utils._python_dispatch._get_current_dispatch_mode_stack()]


@functools.cache
def _fake_attributes() -> frozenset[str]:
    with real_tensors(), FakeTensorMode():
        return frozenset([*vars(torch.empty(0)), *dir(FakeTensor), "_is_param"])


def is_bare_fake(x: Tensor, but: str) -> bool:
    """Whether a fake tensor has no known value, and no attribute that other code has given it, `but` one."""
    return isinstance(x, FakeTensor) and x.constant is None and vars(x).keys() - _fake_attributes() <= {but}


def added_attributes(x: Tensor) -> list[str]:
    """The names that the model's code has set on a fake tensor."""
    names = vars(x).keys() - _fake_attributes() - {"_is_param", "sparse_layout"} if isinstance(x, FakeTensor) else ()
    return sorted(
        name for name in names if not name.startswith(("_autopar", "_dynamo", "_nonzero", "_item", "_unique"))
    )


def without_mode(mode: torch.overrides.TorchFunctionMode) -> contextlib.AbstractContextManager[object]:
    """Lift `mode` for a while, if it is the innermost."""
    innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if innermost else contextlib.nullcontext()


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each error, though it is raised too."""
    fakes, shapes = map(logging.getLogger, (FakeTensor.__module__, "torch.fx.experimental.recording"))
    with mock.patch.object(fakes, "disabled", True), mock.patch.object(shapes, "disabled", True):
        yield


def indexing_by_scalars() -> contextlib.AbstractContextManager[object]:
    """Under `vmap`, `x[i]` then picks an entry for each `i`, and does not read it as a number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is running."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend the `torch.func` transforms and the forward-mode AD that are running."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    no_hooks = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        with temporarily_clear_interpreter_stack(), mock.patch.object(torch.autograd.forward_ad, "_current_level", -1):
            yield
    finally:
        if no_hooks is not None:
            torch._C._autograd._saved_tensors_hooks_disable(no_hooks)


def outside_any_transform() -> contextlib.AbstractContextManager[None]:
    """As `outside_transforms`, and free where none is running."""
    return outside_transforms() if is_transforming() else contextlib.nullcontext()


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def layers_of(tensor: Tensor) -> list[Tensor]:
    """A tensor as each running transform sees it, the innermost first. The last is the plain one."""
    layers = [tensor]
    while torch._C._functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def is_vmapped(tensor: Tensor) -> bool:
    return any(map(torch._C._functorch.is_batchedtensor, layers_of(tensor)))
