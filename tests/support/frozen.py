"""The forkserver loads this last. A rank's garbage collector then leaves the imported objects alone."""

import gc

import torch

from autopar.capture.self_check import check_interceptions

# Autograd's first pass starts a thread for each GPU, which a fork would lose. It would count a fake mode's as one.
if not torch.cuda.is_available():
    torch.ones((), requires_grad=True).backward()
    check_interceptions()  # once for all ranks, and it warms up what a capture needs
gc.freeze()
