"""Lets torch's optimizers step on a rank's own shards."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import _muon

from autopar._torch.distributed import local_tensor
from autopar._torch.dynamo import is_dynamo_tracing

_BY_ELEMENT = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "SGD"]
_WRAPPED_STEPS: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


def steps_by_element(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) in [getattr(torch.optim, name) for name in (*_BY_ELEMENT, "SparseAdam")]


def wrap_steps(optimizer: torch.optim.Optimizer, wrap: Callable[[Any], Callable[..., object]]) -> None:
    """Replace the `step` of its class, between torch's hooks, with `wrap(step)`. No hook runs after an exception."""
    for cls in type(optimizer).__mro__:
        hooked: Any = vars(cls).get("step")
        if getattr(hooked, "hooked", False) and hooked not in _WRAPPED_STEPS:
            _WRAPPED_STEPS.add(hooked)
            for cell in hooked.__closure__ or ():
                if cell.cell_contents is getattr(hooked, "__wrapped__", None):
                    cell.cell_contents = wrap(cell.cell_contents)


def step_on_local_tensors(optimizer: torch.optim.Optimizer, local: Callable[[Tensor], Tensor] = local_tensor) -> None:
    """Make a stock optimizer hand its kernels plain tensors. Its state stays as it is.

    These work element by element, so a subclass's dispatch adds nothing but time: on a CPU, more than the step itself.
    """
    if not (steps_by_element(optimizer) and hasattr(optimizer, "_init_group")) or "_init_group" in vars(optimizer):
        return
    owner: Any = weakref.ref(optimizer)

    def init_group(group: Any, *lists: list[Tensor]) -> object:
        result = type(owner())._init_group(owner(), group, *lists)
        if is_dynamo_tracing():  # which would take a local tensor for a constant
            return result
        if isinstance(owner(), torch.optim.SGD) and group["momentum"]:
            if any(buffer is None for buffer in lists[-1]):
                return result
            # It stores the buffers in its state again, under the tensors in the first list.
            stepped.extend(map(local, lists[0]))
        for tensors in lists:
            tensors[:] = map(local, tensors)
        return result

    @torch._disable_dynamo
    def drop_stepped(*_: object) -> None:
        while stepped:
            owner().state.pop(stepped.pop(), None)

    stepped: list[Tensor] = []
    vars(optimizer)["_init_group"] = init_group
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks[-1] = drop_stepped
    hooks.move_to_end(-1, last=False)


def allow_foreach(cls: type[Tensor]) -> None:
    """Let optimizers and clipping take their `foreach` path for this subclass, as they do for DTensor."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def intercept_sparse_adam(wrap: Callable[[Any], object]) -> contextlib.AbstractContextManager[object]:
    """Replace the function behind SparseAdam's step with `wrap(function)`."""
    from torch.optim import _functional

    return mock.patch.object(_functional, "sparse_adam", wrap(_functional.sparse_adam))


def step_sparse_adam_on_local_tensors(cls: type[Tensor]) -> None:
    """As `step_on_local_tensors`, for the rest of the process. SparseAdam has no such hook."""

    def on_local_tensors(step: Callable[..., None], *lists: list[object], **settings: object) -> None:
        step(*([local_tensor(x) if type(x) is cls else x for x in each] for each in lists), **settings)

    intercept_sparse_adam(lambda step: functools.partial(on_local_tensors, step)).__enter__()


def wrap_newton_schulz(wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> None:
    """Replace the iteration of torch's Muon with `wrap(iteration)`, for the rest of the process."""
    stock = _muon._zeropower_via_newtonschulz
    if getattr(stock, "__globals__", None) is vars(_muon):  # else the script has put its own there
        _muon._zeropower_via_newtonschulz = functools.wraps(stock)(wrap(stock))
