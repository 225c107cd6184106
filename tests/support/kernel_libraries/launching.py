"""Launches as Triton does: `kernel[grid](*arguments)` takes each tensor's address, past torch's dispatcher."""

import collections

import torch
from host_cuda.native import at_address, use_address
from torch.utils._python_dispatch import _disable_current_modes

programs = collections.Counter()  # by kernel, summed over its launches' grids


class jit:
    """The function gets CPU tensors on the memory at those addresses. A null one is an illegal memory access."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        def launch(*arguments):
            places = [(x.data_ptr(), x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else None for x in arguments]
            programs[self.function.__name__] += grid[0]
            with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
                for place in filter(None, places):
                    use_address(*place, self.function.__name__, writes=False)
                self.function(*(at_address(*place) if place else x for place, x in zip(places, arguments, strict=True)))

        return launch


def gradients(function, inputs, grads):
    """For a backward kernel: those of a plain function, in fp32."""
    with torch.enable_grad():
        leaves = [x.float().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grads.float())
