"""Bytes and seconds as people write them."""

from __future__ import annotations

import math
import numbers
import re

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: object) -> int | None:
    """A positive number of bytes from a number or from text such as "70GB" or "1.5 GiB". None for anything else."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower())
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1 <= float(size) < math.inf:
        return None
    return int(float(size))


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def printable(text: str, keep: str = "") -> str:
    """Names come from models and files, so they may not act as control codes."""
    return "".join(c if c.isprintable() or c in keep else "?" for c in text)
