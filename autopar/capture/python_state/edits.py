"""Changes that a call makes to containers which outlive it. A capture undoes them, and each call repeats them."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from autopar.capture.python_state import reads
from autopar.capture.python_state.reads import ABSENT, Reads

CONTAINERS = (dict, list, set, collections.deque)

# A change to a dict or list: the read that gives it, and either the new items, or new entries and deleted keys.
Edit = tuple[int, Any, tuple[Any, ...]]


def snapshot(container: object) -> Any:
    items = reads.contents(container)
    if isinstance(container, dict):
        return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
    return [*items]


def has_changed(value: object, before: object) -> bool:
    if not isinstance(value, CONTAINERS):
        return reads.digest(value) != reads.digest(before)
    return [*map(id, reads.contents(value))] != [*map(id, reads.contents(before))]


def added_items(value: object, before: object) -> list[object]:
    if not isinstance(value, CONTAINERS):
        return []
    old = set(map(id, reads.contents(before)))
    return [x for x in reads.contents(value) if id(x) not in old]


def edit_of(number: int, holder: object, before: Any) -> Edit:
    now = snapshot(holder)
    if isinstance(now, list):
        return number, now, ()
    changed = {key: x for key, x in now.items() if before.get(key, ABSENT) is not x}
    return number, changed, tuple(key for key in before if key not in now)


def restore(value: Any, before: Any) -> None:
    if isinstance(value, set | collections.deque):
        value.clear()
        value.update(before) if isinstance(value, set) else value.extend(before)
    else:
        value[... if isinstance(value, np.ndarray) else slice(None)] = before


def apply_edits(edits: list[Edit], state: Reads) -> None:
    for number, new, lost in edits:
        holder = state.values[number]
        if isinstance(holder, dict):
            holder.update(new)
            for key in lost:
                holder.pop(key, None)
        else:
            holder[:] = new
