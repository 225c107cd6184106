"""The generators of `random` and numpy, which a model may draw from while it is captured."""

import random
from typing import Any

import numpy as np


def python_rng() -> tuple[object, object]:
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, keys.tolist(), *rest)  # type: ignore[attr-defined]


def set_python_rng(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
