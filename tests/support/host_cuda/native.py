"""Loads the C++ part, and lets kernels that are written in Python reach device memory."""

import ctypes
import sys
import warnings
from pathlib import Path

library = ctypes.PyDLL(str(Path(sys.prefix, "lib", "libhost_cuda.so")), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

POINTER, FLAG = ctypes.c_void_p, ctypes.c_bool
library.add_generator.argtypes = [POINTER]
library.set_stream.argtypes = [ctypes.c_int, ctypes.c_int64]
library.use_memory.argtypes = [POINTER, ctypes.c_int64, FLAG, ctypes.c_char_p]
library.next_fault.restype = ctypes.c_char_p
library.attention_kernel_takes.argtypes = [FLAG, *[POINTER] * 4, ctypes.c_double, FLAG, FLAG]
library.attention_kernel_takes.restype = FLAG

GENERATORS = tuple(torch.Generator() for _ in range(8))
_callbacks = []  # C++ holds only their addresses


def install(hear_of_wait):
    for generator in GENERATORS:
        library.add_generator(generator._cdata)
    _callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_char_p, FLAG)(hear_of_wait))
    with warnings.catch_warnings(action="ignore"):
        library.install(*_callbacks)


def raise_fault():
    """Some faults are found where nothing can raise, as when a tensor is freed. The next kernel raises them too."""
    if fault := library.next_fault():
        raise RuntimeError(f"CUDA fault: {fault.decode()}")


def _span(shape, strides, itemsize):
    return 0 if 0 in shape else (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))) * itemsize


def at_address(address, shape, strides, dtype):
    """A CPU tensor on this device memory. It does not keep the memory alive."""
    size = _span(shape, strides, dtype.itemsize)
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def use_address(address, shape, strides, dtype, kernel, writes):
    """Queues a kernel on the current stream that uses this memory, and raises if that is a race or no memory at all."""
    library.use_memory(address, _span(shape, strides, dtype.itemsize), writes, kernel.encode())
    raise_fault()


def host_view(x, writes=False):
    """The same memory as a CPU tensor, with no sync and no check."""
    if not x.is_cuda:
        return x
    view = at_address(x.data_ptr() if writes else x.const_data_ptr(), x.shape, x.stride(), x.dtype)
    view.owner = x
    return view


def use(x, kernel, writes=False):
    if x.is_cuda:
        use_address(x.data_ptr() if writes else x.const_data_ptr(), x.shape, x.stride(), x.dtype, kernel, writes)
