"""Which weights to load from a folder that holds both a checkpoint and a file of weights, such as an export."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from autopar.state.files import reading, weights_in
from autopar.state.folder import MANIFEST, current_data
from autopar.state.parts import Stored

EXPORTED_AFTER = "autopar_exported_after"  # in an export's metadata: the checkpoint that was in its folder then


def newer_weights(folder: Path) -> tuple[Path, bool] | None:
    """A file that may be newer than the checkpoint, and whether that is certain. Copying changes the files' times."""
    if not (files := weights_in(folder)):
        return None
    file = files[0]
    with reading(file):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                if (after := (opened.metadata() or {}).get(EXPORTED_AFTER)) is not None:
                    return (file, True) if after == current_data(folder) else None
        return (file, False) if file.stat().st_mtime_ns >= (folder / MANIFEST).stat().st_mtime_ns else None


def have_same_values(first: Mapping[str, object], second: Mapping[str, object], keys: list[str]) -> bool:
    """Reads one pair of tensors at a time."""
    pairs = ((first[key], second[key]) for key in keys)
    return all(
        a.shape == b.shape and torch.allclose(a.whole().to(b.dtype), b.whole(), 0, 0, equal_nan=True)
        for a, b in pairs
        if isinstance(a, Stored) and isinstance(b, Stored)
    )
