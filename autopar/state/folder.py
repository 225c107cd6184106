"""The folder of a checkpoint.

    autopar.json      the format's version, the current data folder, and the size and CRC of each of its files
    data-<id>/        a torch.distributed.checkpoint with the tensors, and state.pt with all else

A save fills a new data folder and then replaces autopar.json, so a complete checkpoint is there at every moment.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import io
import json
import os
import pathlib
import pickle
import re
import shutil
import threading
import uuid
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.errors import CheckpointError
from autopar.runtime.comm.world import Peers
from autopar.state.chunks import open_chunks, write_chunks
from autopar.state.files import reading
from autopar.state.parts import Stored, boxes
from autopar.state.progress import progress
from autopar.util.documents import replacing

MANIFEST, VERSION = "autopar.json", 1
_DATA = re.compile(r"data-[0-9a-f]{32}")
# Plain data beyond what torch's safe loader knows.
_PLAIN_TYPES: list[Any] = [
    argparse.Namespace,
    pathlib.PosixPath,
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64().__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"},
]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write to {path}: {error}") from error


def _describe(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _decode(file: Any) -> object:
    with torch.serialization.safe_globals(_PLAIN_TYPES):
        return torch.load(file, map_location="cpu", weights_only=True)


def encode(state: object) -> bytes:
    try:
        torch.save(state, buffer := io.BytesIO())
        _decode(io.BytesIO(buffer.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            f"`extra` and the optimizer's settings may hold tensors, arrays and plain data, but not "
            f"{culprit[1] if culprit else error}. Convert it, or allow it with torch.serialization.add_safe_globals."
        ) from None
    return buffer.getvalue()


def _manifest(path: Path) -> dict[str, Any]:
    with reading(path / MANIFEST):
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] != VERSION:
            raise CheckpointError(
                f"{path / MANIFEST} has format version {manifest['version']}, and this autopar reads "
                f"version {VERSION}. Upgrade autopar."
            )
        names = manifest["files"].keys()
        if not _DATA.fullmatch(manifest["data"]) or any(Path(name).name != name for name in names):
            raise ValueError("it names a file outside its folder")
        return manifest


def current_data(path: Path) -> str:
    """The name of the data folder of the checkpoint at `path`, which is new for each save. Empty if there is none."""
    with contextlib.suppress(CheckpointError):
        return _manifest(path)["data"]
    return ""


def _clear(path: Path) -> None:
    """Remove the data of earlier and of broken saves."""
    with contextlib.suppress(CheckpointError):  # under a manifest that cannot be read, any of it may be wanted
        current = _manifest(path)["data"] if (path / MANIFEST).exists() else None
        for folder in path.iterdir():
            if _DATA.fullmatch(folder.name) and folder.name != current:
                shutil.rmtree(folder, ignore_errors=True)


def _not_shared(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is not the same folder on every rank. Save to a shared file system.")


def require_shared(path: Path, peers: Peers) -> None:
    """Raise on all ranks unless each finds what the first puts into this folder. It is made if it is missing."""

    def leave_mark() -> str:
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            (mark := path / f".shared-{uuid.uuid4().hex}").touch()
        return mark.name

    def find_mark() -> None:
        if not (path / name).exists():
            raise _not_shared(path)

    name = peers.on_first(leave_mark)
    try:
        peers.together(find_mark)
    finally:
        if peers.is_first:
            (path / name).unlink(missing_ok=True)


def write_folder(path: Path, tensors: Mapping[str, Tensor], encoded: bytes, peers: Peers) -> None:
    """`encoded` is the rest of the state, on the first rank."""
    with contextlib.ExitStack() as stack:

        def begin() -> Path:
            data = path / f"data-{uuid.uuid4().hex}"
            with writing(path):
                path.mkdir(parents=True, exist_ok=True)
                stack.callback(os.close, lock := os.open(path, os.O_RDONLY))
                with contextlib.suppress(OSError):  # not every file system has locks
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a loader's forked worker keeps the file open
                stack.callback(_clear, path)
                _clear(path)
                data.mkdir()
                with replacing(data / "state.pt") as file:
                    file.write(encoded)
            return data.absolute()

        def find_state() -> None:
            if not (data / "state.pt").exists():
                raise _not_shared(path)

        def describe_own() -> dict[str, object]:
            with writing(path):
                return {file.name: _describe(file) for file in sorted(data.iterdir())[peers.index :: peers.size]}

        def commit() -> None:
            manifest = {"format": "autopar checkpoint", "version": VERSION, "data": data.name, "files": files}
            with writing(path), replacing(path / MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1, sort_keys=True).encode())
            stack.close()

        data = peers.on_first(begin)
        peers.together(find_state)
        own_bytes = sum(box.view.nbytes for x in tensors.values() for box in boxes(x))
        shows = peers.is_first and threading.current_thread() is threading.main_thread()
        with progress("Saving", own_bytes, shows) as advance:
            write_chunks(data, tensors, peers, advance)
        files = dict(ChainMap(*peers.gather_objects(peers.together(describe_own))))
        peers.on_first(commit)


def open_folder(path: Path, peers: Peers) -> tuple[dict[str, Stored], Any]:
    """The ranks share the work of checking every file, before anything is read from them."""

    def check_own() -> Path:
        manifest = _manifest(path)
        data = path / manifest["data"]
        for name, expected in sorted(manifest["files"].items())[peers.index :: peers.size]:
            with reading(data / name):
                if (actual := _describe(data / name)) != expected:
                    raise ValueError(f"it has {actual}, and {MANIFEST} says {expected}")
        return data.absolute()

    def open_data() -> tuple[dict[str, Stored], object]:
        with reading(data / "state.pt"):
            return open_chunks(data), _decode(data / "state.pt")

    data = peers.together(check_own)
    return peers.together(open_data)
