"""The data behind a parameter, a gradient or a tensor that is made from one, as this rank holds it."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.errors import CheckpointError, GraphBreak, RankError
from autopar.ir.layout import (
    PARTIAL,
    REPLICATED,
    Layout,
    Shape,
    from_placements,
    is_elsewhere,
    local_shape,
    owner_of,
    parse_layout,
    replicated,
    to_placements,
    without_owner,
)
from autopar.runtime.comm.replicas import broadcast_first
from autopar.runtime.comm.sparse import no_rows
from autopar.runtime.comm.statuses import shared
from autopar.runtime.comm.transfer import Transfer
from autopar.runtime.comm.world import World
from autopar.runtime.params.store import ParameterStore, resting
from autopar.util.checksums import as_bytes, checksums
from autopar.util.strides import Order, in_order

_SERIALS = itertools.count()
SAVED_LAYOUT = "autopar_layout"  # an attribute of a pickled shard, since placements cannot name a pipeline's stage


@functools.lru_cache(maxsize=1024)
def _is_whole(layout: Layout, mesh: Shape) -> bool:
    return all(size == 1 or placement == REPLICATED for placement, size in zip(layout, mesh, strict=True))


def own_part(world: World, whole: Tensor, layout: Layout) -> Tensor:
    """This rank's shard of a tensor that every rank has whole. It may share memory with `whole`."""
    transfer = Transfer.between(replicated(world.mesh), without_owner(layout), tuple(whole.shape), world.mesh)
    if is_elsewhere(layout, world.coordinate):
        return whole.new_empty(local_shape(layout, tuple(whole.shape), world.mesh, world.coordinate))
    return transfer(world, whole)


class Shards:
    """One tensor across the ranks. Its aliases share this object, and so all follow when the layout changes.

    A pipeline stage's tensor has all its rows on that stage, and none elsewhere.
    """

    name: str | None = None  # of a weight or a gradient
    reduced: Layout | None = None  # for a gradient that `no_sync` has left partial: its parameter's layout
    order: Order = None  # which its users see, such as channels last. `local` is row-major all the same.
    is_gradient = False
    follows_update = False  # it is an optimizer's state, and rests on the rank that updates its matrix
    num_writes = 0
    _arriving: Any = None
    per_rank = False  # it is whole, and a plain tensor has gone into it that no other rank has seen

    def __init__(
        self, store: ParameterStore, local: Tensor, layout: Layout, shape: Shape, mesh: Shape | None = None
    ) -> None:
        self.store = store
        self.serial = next(_SERIALS)  # ranks that make the same tensors make them in the same order
        self.owner = store.world  # on the mesh as it is now. `world` has the one that the tensor was laid out on.
        self.shape = shape
        self.local = local
        self.set_layout(layout, mesh or self.owner.mesh)

    def place(self, local: Tensor, layout: Layout, mesh: Shape) -> None:
        vars(self).update(local=local, _arriving=None)
        self.set_layout(layout, mesh)

    def set_layout(self, layout: Layout, mesh: Shape) -> None:
        self.layout = layout
        self.mesh = mesh
        self.is_whole, self.is_partial = _is_whole(layout, mesh), PARTIAL in layout
        self._spec: object = None

    def arrive_with(self, event: Any) -> None:
        """A copy from the device is still filling this shard. The first read of `local` waits for it."""
        self._arriving = vars(self).pop("local"), event

    @functools.cached_property
    def local(self) -> Tensor:
        local, event = self._arriving
        self._arriving = None
        event.synchronize()
        return local

    @property
    def memory(self) -> Tensor:
        """`local`, for those who do not read its values."""
        return self.local if self._arriving is None else self._arriving[0]

    def like(self, local: Tensor) -> Shards:
        other = Shards(self.store, local, self.layout, self.shape, self.mesh)
        if self.order or self.follows_update:
            other.order, other.follows_update = self.order, self.follows_update
        if self.is_partial:
            other.reduced = self.reduced
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {"local": self.local} | vars(self) | {"_spec": None, "name": None}

    @property
    def base(self) -> Shards:
        return self

    @property
    def world(self) -> World:
        return self.owner.arranged(self.mesh)

    @property
    def spec(self) -> Any:
        if self._spec is None:
            placements = to_placements(self.layout)
            self._spec = _torch.dtensor_spec(self.world.device_mesh, placements, self.shape, self.local.dtype)
        return self._spec

    @property
    def label(self) -> str:
        return self.name or f"a tensor of shape {self.shape} that is made from a parameter"

    @property
    def is_own(self) -> bool:
        """Whether this rank may write to it without the others."""
        return self.is_whole and self.store.replicas_may_differ

    def is_like(self, other: Shards) -> bool:
        """Whether the two hold the same elements on every rank."""
        if self.shape != other.shape:
            return False
        same_ranks = self.mesh == other.mesh and self.owner.control is other.owner.control
        return (same_ranks and self.layout == other.layout) or (self.is_whole and other.is_whole)

    def on(self, whole: Tensor) -> Tensor:
        return whole

    def as_seen(self, x: Tensor) -> Tensor:
        """The whole tensor or a shard of it, with the strides that the script has chosen."""
        return x if self.order is None or x.is_sparse else in_order(x, self.order)

    def part_in(self, layout: Layout) -> Tensor:
        """This rank's shard in another layout, on the mesh's device. The ranks must be known to be in step."""
        world, part = self.world, self.local.detach().to(self.world.device)
        source = without_owner(self.layout)
        if (owner := owner_of(self.layout)) and world.mesh[owner[0]] > 1:
            shape = local_shape(source, self.shape, world.mesh, world.coordinate)
            is_away = is_elsewhere(self.layout, world.coordinate)
            if part.is_sparse:  # the sum of the owner's rows and of none
                part = no_rows(torch.empty(shape, dtype=part.dtype, device="meta"), world.device) if is_away else part
                source = (*source[: owner[0]], PARTIAL, *source[owner[0] + 1 :])
            elif (part := part.new_empty(shape) if is_away else part.contiguous()).numel():
                world.group((owner[0],), self.label).broadcast(as_bytes(part), owner[1]).wait()
        part = Transfer.between(source, without_owner(layout), self.shape, world.mesh)(world, part, self.label)
        return part.narrow_copy(0, 0, 0) if is_elsewhere(layout, world.coordinate) else part

    def read(self, layout: Layout | None = None) -> Tensor:
        """The whole tensor, or this rank's shard in `layout`, on the device where it rests. It may be `local`."""
        if _torch.is_faking():
            raise GraphBreak(f"The model reads the value of {self.label} in Python.")
        if self.is_whole:
            return self.local if layout is None else own_part(self.world, self.local, layout)
        with self.owner.reading(self.label):
            part = self.part_in(layout or replicated(self.mesh)).to(self.local.device)
        return part if part.is_sparse else part.contiguous()

    def relocate(self, layout: Layout) -> None:
        """Reshard in place, onto the mesh as it is now. The ranks must be known to be in step."""
        if self.mesh != self.owner.mesh:
            part = own_part(self.owner, self.part_in(replicated(self.mesh)), layout)
        elif layout != self.layout:
            part = self.part_in(layout)
        else:
            return
        self.place(resting(part, offload=self.local.is_cpu).detach(), layout, self.owner.mesh)

    def reduce(self) -> None:
        """Finish the sum of a partial gradient."""
        if self.is_partial:
            with self.owner.reading(self.label):
                self.relocate(self.reduced or replicated(self.mesh))

    def make_whole(self) -> Tensor:
        """Gather in place, so that a write to the result is not lost. For sparse gradients, which are small."""
        if not self.is_whole:
            with self.owner.reading(self.label):
                self.relocate(replicated(self.mesh))
        return self.local

    def write_back(self, whole: Tensor) -> None:
        """Take this rank's shard from a gathered copy that may have been written to."""
        self.local.data.copy_(own_part(self.world, whole.detach(), self.layout))

    def note_write(self, *description: object) -> None:
        """The next exchange of status checks that every rank has made the same writes."""
        if self.name:
            self.num_writes += 1
            if not self.is_own:
                self.owner.control.note_write(self.name, *description)
            self.store.after_write()


class ShardView(NamedTuple):
    """A view of shards, such as a row or a transpose. It holds no data, and so is never out of date."""

    base: Shards
    steps: tuple[tuple[Any, tuple[Any, ...], dict[str, Any], int | None], ...]  # operator, arguments, which result
    meta: Tensor

    @property
    def name(self) -> None:
        return None

    @property
    def shape(self) -> Shape:
        return tuple(self.meta.shape)

    def on(self, whole: Tensor) -> Tensor:
        for op, args, kwargs, index in self.steps:
            whole = op(whole, *args, **kwargs) if index is None else op(whole, *args, **kwargs)[index]
        return whole

    def read(self, layout: Layout | None = None) -> Tensor:
        whole = self.on(self.base.as_seen(self.base.read()))
        return whole if layout is None else own_part(self.base.world, whole, layout)


Value = Shards | ShardView


def whole_shards(store: ParameterStore, whole: Tensor) -> Shards:
    """Views count elements from the start of the storage, so the data has to begin there."""
    whole = whole.resolve_conj().resolve_neg()
    if not whole.is_sparse and (whole.storage_offset() or not whole.is_contiguous()):
        whole = whole.clone(memory_format=torch.contiguous_format)
    return Shards(store, whole, replicated(store.world.mesh), tuple(whole.shape))


def _compact(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` makes."""
    if tensor.layout is not torch.strided:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def same_on_all_ranks(world: World, tensors: Sequence[Tensor], what: str) -> bool:
    digest = zlib.crc32(repr(checksums([*map(_compact, tensors)])).encode())
    with world.reading(what, digest) as everyone:
        return all(theirs == digest for theirs in everyone)


def agreed(world: World, tensor: Tensor, what: str) -> Tensor:
    """A plain tensor that is about to be written into `what`. Ranks may differ by rounding, and then the first wins."""
    if same_on_all_ranks(world, [tensor], what):
        return tensor
    world.require_same((tensor.shape, tensor.dtype), lambda *_: f"The ranks write different shapes into {what}.")
    with world.running_collectives():
        first = broadcast_first(world.everyone, tensor)
    rounding = math.sqrt(torch.finfo(first.dtype).eps) / 32 if first.is_floating_point() else 0
    if not all(world.gather_objects(rounding and bool((first - tensor).abs().max() <= rounding * first.abs().max()))):
        problem = f"The ranks write different values into {what}, and nothing was written."
        raise shared(RankError(f"{problem} Seed them alike, or broadcast the first rank's tensor before the write."))
    return first


def _layout_of_dtensor(tensor: DTensor) -> Layout | None:
    saved = vars(tensor).get(SAVED_LAYOUT)
    return parse_layout(saved) if saved else from_placements(tensor.placements, tensor.ndim)


def require_own_shard(tensor: DTensor, what: str) -> None:
    """A DTensor from `torch.load` keeps the mesh, and the place in it, of the rank that saved it."""
    mesh, layout = tensor.device_mesh, _layout_of_dtensor(tensor)
    ranks, theirs = mesh.mesh, tuple(mesh.get_coordinate() or ())
    if layout is None or _is_whole(layout, tuple(ranks.shape)) or not theirs:
        return
    mine = (ranks == torch.distributed.get_rank()).nonzero().flatten().tolist()
    split = [axis for axis, placement in enumerate(layout) if placement != REPLICATED]
    too_many = ranks.numel() > torch.distributed.get_world_size()
    if too_many or not mine or any(mine[axis] != theirs[axis] for axis in split):
        raise CheckpointError(
            f"{what} holds only the shard that rank {int(ranks[theirs])} of {ranks.numel()} had when it was saved, "
            f"and rank {torch.distributed.get_rank()} needs another. Use autopar.save, or save "
            "autopar.full_state_dict(model), or let each rank save and load a file of its own."
        )


def shards_of_dtensor(store: ParameterStore, tensor: DTensor, like: Shards | None = None) -> Shards:
    """A stock DTensor's data, not copied if it is on the same mesh. With equal placements it has `like`'s layout."""
    require_own_shard(tensor, "A DTensor")
    layout, shape, local = _layout_of_dtensor(tensor), tuple(tensor.shape), _torch.local_tensor(tensor)
    mesh = tuple(tensor.device_mesh.shape)
    if like and SAVED_LAYOUT not in vars(tensor) and tensor.placements == like.spec.placements:
        layout = like.layout if local.shape == like.local.shape and shape == like.shape else layout
    if layout is not None and _is_whole(layout, mesh):
        return whole_shards(store, local.detach())
    if layout is None or tensor.device_mesh.mesh.flatten().tolist() != store.world.ranks:
        return whole_shards(store, tensor.full_tensor().detach())
    store.world.arranged(mesh, tensor.device_mesh)
    return Shards(store, local.detach(), layout, shape, mesh)
