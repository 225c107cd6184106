"""Tensors to and from `torch.distributed.checkpoint`, box by box. Its default planner knows only one box a rank."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from autopar.errors import CheckpointError
from autopar.runtime.params.boxes import Box
from autopar.state.files import reading
from autopar.state.parts import Stored, boxes

_METADATA_NAMES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": " ".join(["Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))]),
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


class _SavePlanner(dcp.DefaultSavePlanner):
    """Writes each of a rank's boxes as a chunk, and reports progress."""

    def __init__(self, tensors: Mapping[str, Tensor], advance: Callable[[int], None]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._tensors, self._advance = tensors, advance

    def create_local_plan(self) -> dcp.SavePlan:
        self.plan = dcp.SavePlan([box.write_item(key, x.shape) for key, x in self._tensors.items() for box in boxes(x)])
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        index = write_item.index
        view = next(box.view for box in boxes(self._tensors[index.fqn]) if box.offsets == index.offset)
        self._advance(view.nbytes)
        return view


class _Writer(dcp.FileSystemWriter):
    """Leaves out the folder's path, which a checkpoint that gets shared should not carry."""

    def storage_meta(self) -> None:
        return None


def write_chunks(folder: Path, tensors: Mapping[str, Tensor], group: object, advance: Callable[[int], None]) -> None:
    """`group` is the process group of the ranks that call this, or None for a process by itself."""
    planner, writer = _SavePlanner(tensors, advance), _Writer(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"Rank {rank} could not write to {folder.parent}: {cause.__context__ or cause}") from None


class _MetadataUnpickler(pickle.Unpickler):
    """Allows only the metadata's classes. torch's own reader would run whatever the file names."""

    def find_class(self, module: str, name: str) -> object:
        if name not in _METADATA_NAMES.get(module, "").split():
            raise pickle.UnpicklingError(f"It names {module}.{name}.")
        return super().find_class(module, name)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads one tensor's chunks into the given boxes."""

    def __init__(self, targets: Sequence[Box]) -> None:
        super().__init__()
        self._views = {box.offsets: box.view for box in targets}

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._views[tuple(index.offset or ())]


def open_chunks(folder: Path) -> dict[str, Stored]:
    with reading(folder / ".metadata"), (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
        if any(Path(place.relative_path).name != place.relative_path for place in metadata.storage_data.values()):
            raise CheckpointError(f"{folder / '.metadata'} names a file outside its folder.")
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, False)

    def read(key: str, targets: Sequence[Box]) -> None:
        items = create_read_items_for_chunk_list(key, metadata.state_dict_metadata[key], [box.chunk for box in targets])
        with reading(folder):
            reader.read_data(dcp.LoadPlan(items), _LoadPlanner(targets)).wait()

    return {
        key: Stored(tuple(entry.size), entry.properties.dtype, functools.partial(read, key))
        for key, entry in metadata.state_dict_metadata.items()
    }
