"""Opens weights that others wrote: Hugging Face folders, `.safetensors` files and `.pt` state dicts."""

from __future__ import annotations

import contextlib
import functools
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.distributed.tensor import DTensor

from autopar.errors import AutoparError, CheckpointError, listed
from autopar.runtime.params.boxes import Box
from autopar.runtime.params.shards import SAVED_LAYOUT
from autopar.state.parts import Stored, copy_boxes

SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_FOLDER_ENTRIES = (
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "pytorch_model.bin",
)
_MAPPED_BYTES = 32 << 20  # of a .pt file, before it is mapped afresh to give the pages back


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong."""
    try:
        yield
    except AutoparError:
        raise
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"Cannot read {path}: it is damaged, or holds objects other than tensors and plain data, whose loading "
            f"could run code. {error}"
        ) from error
    except Exception as error:
        raise CheckpointError(f"Cannot read {path}, which is missing, cut short or damaged: {error}") from error


def weights_in(folder: Path) -> list[Path]:
    """The files that could be meant, of the most likely kind."""
    return next((files for pattern in _FOLDER_ENTRIES if (files := sorted(folder.glob(pattern)))), [])


def open_weights(path: Path) -> dict[str, object]:
    """Each key's Stored tensor, or its value if it is no tensor."""
    if path.is_dir():
        if len(found := weights_in(path)) != 1:
            what = f"several candidates: {', '.join(file.name for file in found)}. Name one" if found else "no weights"
            raise CheckpointError(f"The folder {path} holds {what}.")
        path = found[0]
    with reading(path):
        if path.name.endswith(".index.json"):
            return _open_index(path)
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the weights.")
        return _open_safetensors(path) if path.suffix == ".safetensors" or start[8:9] == b"{" else _Pickled(path).open()


def _open_index(path: Path) -> dict[str, object]:
    places = json.loads(path.read_bytes())["weight_map"]
    for name in places.values():
        if Path(name).name != name or name.endswith(".json") or (path.parent / name).is_dir():
            raise CheckpointError(f"{path} names {name!r}, which is not a file of weights beside it.")
    files = {name: open_weights(path.parent / name) for name in sorted(set(places.values()))}
    for key, name in places.items():
        if key not in files[name]:
            raise CheckpointError(f"{path} says that {name} holds {key}, but it does not.")
    return {key: files[name][key] for key, name in places.items()}


def _open_safetensors(path: Path) -> dict[str, object]:
    def read(key: str, targets: Sequence[Box]) -> None:
        # The file is mapped for one tensor at a time, so its pages do not pile up in the process.
        with reading(path), safe_open(path, "pt") as file:
            for box in targets:
                box.view.copy_(file.get_slice(key)[box.slices] if box.offsets else file.get_tensor(key))

    with safe_open(path, "pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {
            key: Stored(tuple(x.get_shape()), SAFETENSORS_DTYPES[x.get_dtype()], functools.partial(read, key))
            for key, x in slices.items()
        }


class _Pickled:
    """A state dict that `torch.save` wrote, memory-mapped where its format allows."""

    def __init__(self, path: Path) -> None:
        self._path, self._maps, self._touched = path, zipfile.is_zipfile(path), 0
        self._tensors = self._load()

    def _load(self) -> Mapping[str, Any]:
        loaded = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._maps)
        if not isinstance(loaded, Mapping) or not all(isinstance(key, str) for key in loaded):
            raise CheckpointError(f"{self._path} holds a {type(loaded).__name__}, not a state dict.")
        inner = [loaded.get(key) for key in ("model", "state_dict", "model_state_dict")]
        entries = next((each for each in inner if isinstance(each, Mapping)), loaded)
        distributed = {key: x for key, x in entries.items() if isinstance(x, DTensor)}
        if shards := [
            key for key, x in distributed.items() if x.to_local().shape != x.shape or SAVED_LAYOUT in vars(x)
        ]:
            raise CheckpointError(
                f"{self._path} holds only one rank's shards of {listed(shards, 3)}. Use autopar.save, or save "
                "autopar.full_state_dict(model). A file for each rank loads with load_state_dict."
            )
        return {**entries, **{key: x.to_local() for key, x in distributed.items()}}

    def open(self) -> dict[str, Any]:
        return {
            key: Stored(tuple(x.shape), x.dtype, functools.partial(self._read, key)) if torch.is_tensor(x) else x
            for key, x in self._tensors.items()
        }

    def _read(self, key: str, targets: Sequence[Box]) -> None:
        with reading(self._path):
            copy_boxes(self._tensors[key].detach(), targets)
            self._touched += self._tensors[key].nbytes
            if self._maps and self._touched > _MAPPED_BYTES:
                self._tensors, self._touched = self._load(), 0
