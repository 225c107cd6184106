"""What a compiled region does not keep for backward, though the same operators do when they run one by one.

torch.compile keeps what products make and read. It computes the cheap values between them again, inside the kernels of
its backward pass.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from autopar import _torch

_CHEAP_TAGS = frozenset({"pointwise", "reduction"})
_CHEAP_NAMES = frozenset({"_to_copy", "cat", "_softmax", "_log_softmax", "native_layer_norm"})


def _tensors(nest: object) -> list[Tensor]:
    return [x for x in _torch.tree_leaves(nest) if isinstance(x, Tensor)]


class CheapValues:
    """Follows the operators of one run of a region."""

    def __init__(self) -> None:
        self._roots: dict[int, dict[int, object]] = {}  # by storage: the storages from which a cheap one can be remade

    def note(self, op: _torch.OpOverload, args: Sequence[object], result: Any) -> None:
        if op.is_view or not (made := _tensors(result)):
            return
        read, roots = {_torch.storage_id(x): x for x in _tensors(args)}, dict[int, Any]()
        is_cheap = any(tag.name in _CHEAP_TAGS for tag in op.tags) or op.overloadpacket.__name__ in _CHEAP_NAMES
        fresh = {*map(_torch.storage_id, made)} - read.keys()
        for key, tensor in read.items() if fresh else ():
            roots |= self._roots.get(key, {key: tensor.untyped_storage()})
            if not is_cheap:
                self._roots.pop(key, None)
        for key in fresh:
            self._roots.pop(key, None)  # a freed storage may have had this address
            self._roots |= {key: roots} if is_cheap else {}

    def remade(self, outputs: Sequence[Tensor], live: Collection[int]) -> Iterator[tuple[int, list[object]]]:
        """Each storage that only autograd holds on to, with those that are kept in its place."""
        leaving = {*map(_torch.storage_id, _tensors(outputs))}
        return ((key, [*roots.values()]) for key, roots in self._roots.items() if key in live and key not in leaving)
