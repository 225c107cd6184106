"""In a graph that ranks share, random operators draw from the step's seed, and not from a rank's own generator."""

from __future__ import annotations

import contextlib
import hashlib
import random
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autopar.runtime.comm.world import Peers

PYTHON_GENERATORS = ("python", "numpy")


def peek_seed() -> int:
    """A seed for this step, from the state of torch's default generator, which stays where it is."""
    return zlib.crc32(torch.get_rng_state().numpy().data)


def advance() -> None:
    """Make the next step's seed differ."""
    torch.rand((), device="cpu")


def seeded(seed: int, salt: tuple[int, ...], function: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Run `function` on an RNG stream of its own. Ranks that pass the same `salt` draw the same numbers."""
    mixed = int.from_bytes(hashlib.blake2b(repr((seed, salt)).encode(), digest_size=7).digest(), "little")
    with _borrowed_generators() as generators:
        for generator in generators:
            generator.manual_seed(mixed)
        return function(*args, **kwargs)


def repeatably(states: list[torch.Tensor], function: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Run `function` on torch's own generators, and note their `states`. A second call draws the same again."""
    if not states:
        states += [generator.get_state() for generator in _generators()]
        return function(*args, **kwargs)
    with _borrowed_generators() as generators:
        for generator, state in zip(generators, states, strict=False):
            generator.set_state(state)
        return function(*args, **kwargs)


def _generators() -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *on_gpu]


@contextlib.contextmanager
def _borrowed_generators() -> Iterator[list[torch.Generator]]:
    generators = _generators()
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def python_states() -> dict[str, object]:
    return {"python": random.getstate(), "numpy": np.random.get_state()}


def get_states() -> dict[str, object]:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"cpu": torch.get_rng_state(), "cuda": cuda, **python_states()}


def set_states(state: Mapping[str, Any]) -> None:
    setters: dict[str, Any] = {"cpu": torch.set_rng_state, "python": random.setstate, "numpy": np.random.set_state}
    for name, value in state.items():
        if name != "cuda":
            setters[name](value)
        elif value is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(value)


def share_if_unseeded(peers: Peers) -> None:
    """A script for one device need not seed, but its ranks have to shuffle alike. A chosen seed is below 2**32."""
    seeds = peers.gather_objects(torch.initial_seed())
    if len(set(seeds)) > 1 and min(seeds) >= 1 << 32:
        set_states(peers.on_first(get_states))


def has_other_threads() -> bool:
    return any(x is not threading.current_thread() and not x.name.startswith("autopar") for x in threading.enumerate())


@contextlib.contextmanager
def in_step(peers: Peers, also_in_python: bool = True) -> Iterator[Callable[[], bool]]:
    """Every rank takes the first one's RNG states. Afterwards, one that was seeded differently gets its own back.

    Unless `also_in_python`, those of `random` and numpy are left alone. It yields a function that says whether one of
    them has differed and has advanced since.
    """
    own = get_states()
    first = peers.gather_objects(own if peers.is_first else None)[0]
    assert first is not None
    differing = [name for name in own if _comparable(own[name]) != _comparable(first[name])]
    taken = [name for name in differing if also_in_python or name not in PYTHON_GENERATORS]

    def may_have_drawn() -> bool:
        now = get_states()
        return any(_comparable(now[name]) != _comparable(own[name]) for name in differing if name not in taken)

    set_states({name: first[name] for name in taken})
    try:
        yield may_have_drawn
    finally:
        set_states({name: own[name] for name in taken})


@contextlib.contextmanager
def drawing_again(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[None]:
    """`random` and numpy give what they gave between these two states. torch's `checkpoint` sees to its own."""
    used = [name for name in PYTHON_GENERATORS if _comparable(before[name]) != _comparable(after[name])]
    now = python_states()
    set_states({name: before[name] for name in used})
    try:
        yield
    finally:
        set_states({name: now[name] for name in used})


def _comparable(state: Any) -> object:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return state and [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
