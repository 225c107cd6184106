"""A stand-in for CUDA: gives the CPU build of torch eight H100s in host memory. `run` starts a command on it.

docs/gpus.md says what it checks, and what it cannot show. It must be imported before torch.
"""

from host_cuda import native  # isort: skip (torch looks for CUDA once, as it is loaded)
from host_cuda import attention, bindings, kernels, nccl, waits
from host_cuda.bindings import pretend_card
from host_cuda.native import host_view, raise_fault, use
from host_cuda.waits import recording_waits

__all__ = ["attention", "host_view", "kernels", "pretend_card", "raise_fault", "recording_waits", "use"]

native.install(waits.hear_of_wait)
bindings.install()
nccl.install()
