"""Tensors to and from `torch.distributed.checkpoint`, box by box. Its default planner knows only one box a rank."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from autopar.errors import CheckpointError
from autopar.runtime.comm.world import Peers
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


def write_chunks(folder: Path, tensors: Mapping[str, Tensor], peers: Peers, advance: Callable[[int], None]) -> None:
    """The steps of `dcp.save`. That needs a process group, which a script may destroy before a save has ended."""
    planner, writer, metadata = _SavePlanner(tensors, advance), _Writer(folder), []

    def step(on_each: Callable[[], object], on_first: Callable[[list[Any]], object]) -> Any:
        """Only the first rank unpickles the others' results."""
        results = peers.gather_objects(pickle.dumps(peers.together(lambda: guarded(on_each))))
        return peers.on_first(lambda: guarded(lambda: on_first([*map(pickle.loads, results)])))

    def guarded(work: Callable[[], object]) -> object:
        try:
            return work()
        except (OSError, RuntimeError) as error:
            problem = f"Rank {peers.ranks[peers.index]} could not write to {folder.parent}"
            raise CheckpointError(f"{problem}: {error.__context__ or error}") from None

    def own_plan() -> dcp.SavePlan:
        planner.set_up_planner({}, None, peers.is_first)
        writer.set_up_storage_writer(peers.is_first, rank=peers.index, use_collectives=True)
        return writer.prepare_local_plan(planner.create_local_plan())

    def share_out(plans: list[dcp.SavePlan]) -> list[bytes]:
        plans, described = planner.create_global_plan(plans)
        metadata.append(described)
        return [*map(pickle.dumps, writer.prepare_global_plan(plans))]

    plan = pickle.loads(step(own_plan, share_out)[peers.index])
    step(lambda: writer.write_data(plan, planner).wait(), lambda results: writer.finish(metadata[0], results))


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
