"""Random operators draw from the step's seed, which is rank 0's, and never from a rank's own generator."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import torch


def peek_seed() -> int:
    """A seed for this step, from the state of torch's default generator, which stays where it is."""
    return zlib.crc32(torch.get_rng_state().numpy().data)


def advance() -> None:
    """Make the next step's seed differ."""
    torch.rand((), device="cpu")


def seeded(seed: int, salt: tuple[int, ...], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `function` on a stream of its own. Ranks that pass the same `salt` draw the same numbers."""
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
