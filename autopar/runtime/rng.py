"""Random operators draw from the step's seed, which is rank 0's, and never from a rank's own generator."""

from __future__ import annotations

import contextlib
import hashlib
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autopar.runtime.comm.world import Peers


def peek_seed() -> int:
    """A seed for this step, from the state of torch's default generator, which stays where it is."""
    return zlib.crc32(torch.get_rng_state().numpy().data)


def advance() -> None:
    """Make the next step's seed differ."""
    torch.rand((), device="cpu")


def seeded(seed: int, salt: tuple[int, ...], function: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Run `function` on an RNG stream of its own. Ranks that pass the same `salt` draw the same numbers."""
    mixed = int.from_bytes(hashlib.blake2b(repr((seed, salt)).encode(), digest_size=7).digest(), "little")
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(mixed)
        return function(*args, **kwargs)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def get_states() -> dict[str, object]:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"cpu": torch.get_rng_state(), "cuda": cuda, "python": random.getstate(), "numpy": np.random.get_state()}


def set_states(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def in_step(peers: Peers) -> Iterator[None]:
    """Every rank takes the first one's RNG states. Afterwards, one that was seeded differently gets its own back."""
    own = get_states()
    first = peers.gather_objects(own if peers.is_first else None)[0]
    assert first is not None
    differing = [name for name in own if _comparable(own[name]) != _comparable(first[name])]
    set_states(first)
    try:
        yield
    finally:
        set_states(get_states() | {name: own[name] for name in differing})


def _comparable(state: Any) -> object:
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return state and [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
