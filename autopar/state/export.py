"""Unsharded weights, for use without autopar."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import CheckpointError, listed
from autopar.state import hf_weights
from autopar.state.background import finish_saves
from autopar.state.files import SAFETENSORS_DTYPES
from autopar.state.folder import current_data, writing
from autopar.state.hooks import peers_of
from autopar.state.newest import EXPORTED_AFTER
from autopar.state.pretrained import is_peft, save_on_first
from autopar.state.progress import progress
from autopar.state.quantized import is_packed, unpacked
from autopar.state.whole import whole_tensor
from autopar.util.checksums import as_bytes
from autopar.util.documents import PathLike, replacing


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Call it on every rank. The first gets a copy of the state dict as plain CPU tensors, and the others nothing."""
    peers, entries = peers_of(model), model.state_dict(keep_vars=True)
    peers.exchange_status("calling autopar.full_state_dict")
    copies: dict[int, object] = {}
    for value in entries.values():
        if torch.is_tensor(value) and id(value) not in copies:
            whole = whole_tensor(value)
            copies[id(value)] = whole.to("cpu", copy=True) if peers.is_first else None
    if not peers.is_first:
        return {}
    result: dict[str, object] = collections.OrderedDict()
    for key, value in entries.items():
        result |= unpacked(key, value, copies.get(id(value), value))
    vars(result).update(vars(entries))  # the modules' versions
    return result


def _require_writable(tensors: dict[str, Tensor]) -> None:
    dtypes = SAFETENSORS_DTYPES.values()
    if odd := [
        key for key, x in tensors.items() if x.dtype not in dtypes or x.is_meta or x.layout is not torch.strided
    ]:
        raise CheckpointError(
            f"These tensors have no values, or a dtype or sparse layout that safetensors lacks: {listed(odd)}."
        )


def _header(tensors: dict[str, Tensor], folder: Path) -> tuple[bytes, dict[str, int]]:
    """Also gives where each tensor starts in the file. Wide dtypes go first, which keeps every tensor aligned."""
    names = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
    entries: dict[str, Any] = {}
    end = 0
    for key, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        entries[key] = {"dtype": names[x.dtype], "shape": list(x.shape), "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps({"__metadata__": {"format": "pt", EXPORTED_AFTER: current_data(folder)}} | entries).encode()
    text += b" " * (-len(text) % 8)
    starts = {key: 8 + len(text) + entry["data_offsets"][0] for key, entry in entries.items()}
    return len(text).to_bytes(8, "little") + text, starts


def export(path: PathLike, model: nn.Module) -> None:
    """Write `model.safetensors` into the folder `path`, and what `from_pretrained` needs. Call it on every rank.

    The file is written here, since the safetensors library needs all tensors in memory at once.
    """
    peers, folder = peers_of(model), Path(path).expanduser()
    peers.exchange_status("calling autopar.export")
    finish_saves()  # or one would end later, and count as the newer
    tensors = {key: x for key, x in model.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    if any(map(is_packed, tensors.values())):
        if not is_peft(model):
            raise CheckpointError("Quantized weights cannot be exported. Save autopar.full_state_dict(model).")
        return save_on_first(model, folder)
    implied = hf_weights.implied_keys(model, tensors)
    tensors = {key: x for key, x in tensors.items() if key not in implied}
    _require_writable(tensors)
    blanks = {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in tensors.items()}
    stock = hf_weights.in_stock_format(model, blanks)
    renamed = {id(x): key for key, x in stock.items()}
    converted = hf_weights.conversion_groups(model, {key: x for key, x in blanks.items() if id(x) not in renamed})
    (header, starts), files = _header(stock, folder), []

    with contextlib.ExitStack() as stack:

        def begin() -> None:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                files.append(stack.enter_context(replacing(folder / "model.safetensors")))
                files[0].write(header)

        def write(wholes: dict[str, Tensor]) -> None:
            entries = {renamed[id(blanks[key])]: x for key, x in wholes.items() if id(blanks[key]) in renamed}
            entries = entries or hf_weights.in_stock_format(model, wholes)
            with writing(folder):
                for key, x in entries.items():
                    files[0].seek(starts[key])
                    files[0].write(as_bytes(x.cpu()).numpy().data)

        def finish() -> None:
            with writing(folder):
                stack.close()
                if hf_weights.is_pretrained(model):
                    hf_weights.save_config(model, folder)
                elif "diffusers" in sys.modules and isinstance(model, sys.modules["diffusers"].ModelMixin):
                    model.save_config(folder)
                    _link(
                        folder / "model.safetensors", folder / sys.modules["diffusers"].utils.SAFETENSORS_WEIGHTS_NAME
                    )

        peers.on_first(begin)
        with progress("Exporting", sum(x.nbytes for x in tensors.values()), peers.is_first) as advance:
            for keys in (*([key] for key, x in blanks.items() if id(x) in renamed), *converted):
                peers.on_first(functools.partial(write, {key: whole_tensor(tensors[key]) for key in keys}))
                advance(sum(blanks[key].nbytes for key in keys))
        peers.on_first(finish)
    if is_peft(model):
        save_on_first(model, folder)
    return None


def _link(file: Path, second_name: Path) -> None:
    second_name.unlink(missing_ok=True)
    try:
        os.link(file, second_name)
    except OSError:  # not every file system has links
        shutil.copyfile(file, second_name)
