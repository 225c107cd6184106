"""The forkserver loads this last. A rank's garbage collector then leaves the imported objects alone."""

import gc

import torch

from autopar.capture.self_check import check_interceptions

if not torch.cuda.is_available():  # with a GPU, autograd would start threads that a fork loses
    check_interceptions()  # once for all ranks, and it warms up what a capture needs
gc.freeze()
