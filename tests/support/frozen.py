"""The forkserver loads this last. A rank's garbage collector then leaves the imported objects alone."""

import gc

gc.freeze()
