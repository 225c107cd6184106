"""Hands freed host memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_LARGE_BYTES = 1 << 20
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release(freed_bytes: int) -> None:
    """Call it after freeing an unsharded tensor, in a run of many that are made and freed in turn.

    glibc keeps the hole and puts small blocks in it, so the next large tensor takes new pages. Without this a rank
    grows by the size of the model.
    """
    if _TRIM and freed_bytes >= _LARGE_BYTES:
        _TRIM(0)
