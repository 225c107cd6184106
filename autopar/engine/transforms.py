"""Calls of a parallel model under `torch.func` and forward-mode AD.

A graph needs no change for them. Its operators are torch's own, and its collectives are linear maps.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.python_state.held import HeldTensors
from autopar.errors import AutoparError
from autopar.runtime.kernels.derivatives import linear_map
from autopar.runtime.params.tensor import ParallelTensor, expect_gradients

NO_JOINED_ROWS = (
    'Under batch="per_rank", torch.func and forward-mode AD cannot follow the rows between the ranks. Take the '
    'derivative inside the model\'s forward, or pass batch="local" or batch="global".'
)


def has_substitutes(model: nn.Module) -> bool:
    """Whether `torch.func.functional_call` has put other tensors in the places of parameters."""
    return not all(isinstance(x, nn.Parameter) for x in model.parameters())


@contextlib.contextmanager
def whole_substitutes(model: nn.Module) -> Iterator[None]:
    """A graph takes them as it does buffers, so those that are made from parameters have to be gathered."""

    def read(x: Tensor) -> Tensor:
        return x.value.read() if isinstance(x, ParallelTensor) else x

    def whole(x: Tensor) -> Tensor:
        plain = _torch.layers_of(x)[-1]
        if isinstance(x, nn.Parameter) or not isinstance(plain, ParallelTensor):
            return x
        expect_gradients([plain])
        return linear_map(x, read, read)

    put_back = HeldTensors(model).replace(whole)
    try:
        yield
    finally:
        put_back()


@contextlib.contextmanager
def unwrapping(module: nn.Module, call: Call) -> Iterator[tuple[Call, Callable[[Tensor], Tensor]]]:
    """Outside the transforms: gives the call with plain tensors, and a function that finds the original of each."""
    originals: dict[int, tuple[Tensor, Tensor]] = {}
    made: dict[int, Tensor] = {}

    def unwrap(x: Tensor) -> Tensor:
        if len(layers := _torch.layers_of(x)) > 1 and id(x) not in made:
            if _torch.is_vmapped(x):
                raise AutoparError(
                    "vmap cannot map a parallel model, whose plan splits the whole batch. Pass the batch itself, use "
                    'vmap inside forward, or pass batch="local".'
                )
            plain = made[id(x)] = layers[-1].detach().requires_grad_(any(each.requires_grad for each in layers))
            originals[id(plain)] = plain, x
        return made.get(id(x), x)

    with _torch.outside_transforms():
        plain_call = call.with_tensors([*map(unwrap, call.tensors)])
        put_back = HeldTensors(module).replace(unwrap)
        try:
            yield plain_call, lambda x: originals.get(id(x), (x, x))[1]
        finally:
            put_back()
