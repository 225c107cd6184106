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

# The iteration of torch's Muon, as one operator. Before torch 2.15 it scales a bf16 matrix in place.
_NEWTON_SCHULZ_MATRICES = {"autopar::newton_schulz": "Tensor", "autopar::newton_schulz.writing": "Tensor(a!)"}
for _name, _matrix in _NEWTON_SCHULZ_MATRICES.items():
    torch.library.define(_name, f"({_matrix} matrix, float[] coefficients, int steps, float eps) -> Tensor")
NEWTON_SCHULZ = torch.ops.autopar.newton_schulz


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


def run_newton_schulz_as_one(cls: type[Tensor], run: Callable[..., Tensor]) -> None:
    """For the rest of the process, torch's Muon hands its whole iteration on a `cls` to `run(op, args, kwargs)`."""
    stock = _muon._zeropower_via_newtonschulz
    if getattr(stock, "__globals__", None) is not vars(_muon):  # the script has put its own there
        return
    for name in _NEWTON_SCHULZ_MATRICES:
        torch.library.impl(name, "CompositeImplicitAutograd", stock)

    @functools.wraps(stock)
    def iterate(*args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling() or kwargs or type(args[0]) is not cls or args[0].ndim != 2:
            return stock(*args, **kwargs)
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():  # which have to see each operator
            return stock(*args)
        return run(NEWTON_SCHULZ.writing if args[0].dtype == torch.bfloat16 else NEWTON_SCHULZ.default, args, {})

    _muon._zeropower_via_newtonschulz = iterate
