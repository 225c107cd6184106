"""Tells the model's code, which a capture follows line by line, from torch's, ours and the standard library's."""

from __future__ import annotations

import enum
import functools
import os
import re
from types import FrameType

from autopar.util.frames import TORCH, is_framework, is_library, is_standard_library


def _in(folder: str, names: str) -> re.Pattern[str]:
    """Matches the files of these modules or packages."""
    return re.compile(rf"{folder}(?:{'|'.join(names.split())})(?:\.py$|/|>$|\.)")


_STANDARD = r"(?:/python[\d.t]+/|<frozen )"
_LAYERS = os.path.join(TORCH, "nn", "modules", "")
_NO_MODEL_CODE = _in("/", "sympy mpmath numpy")
_SETUP = _in(_STANDARD, "importlib logging warnings _py_warnings pdb bdb")
_GENERATORS = _in(_STANDARD, "random"), _in(re.escape(TORCH), "random cuda/random")
_OUTSIDE_WORLD = (
    _in(_STANDARD, "pathlib genericpath glob shutil tempfile csv sqlite3 socket http urllib/request subprocess"),
    _in(_STANDARD, "queue multiprocessing concurrent secrets"),
    _in(re.escape(TORCH), "serialization utils/tensorboard"),
    _in("/numpy/lib/", "_npyio_impl"),
)
_TORCH_FUNCTIONS = _in(re.escape(TORCH), "overrides _tensor functional nn/functional _jit_internal _ops utils/_device")
_DECORATORS = ("contextlib", "torch._compile", "torch._dynamo.eval_frame")


class Treatment(enum.Enum):
    """Of the lines of one file."""

    FOLLOW = enum.auto()
    SKIP = enum.auto()
    SKIP_WITH_CALLEES = enum.auto()
    DRAWS = enum.auto()  # from Python's generator
    SEEDS = enum.auto()  # it reads or sets the state of torch's generators
    OUTSIDE_WORLD = enum.auto()  # files, other processes and the like


@functools.cache
def treatment_of(file: str) -> Treatment:
    if not is_library(file) or (file.startswith(_LAYERS) and os.path.basename(file) != "module.py"):
        return Treatment.FOLLOW
    if any(pattern.search(file) for pattern in _GENERATORS):
        return Treatment.SEEDS if is_framework(file) else Treatment.DRAWS
    if any(pattern.search(file) for pattern in _OUTSIDE_WORLD):
        return Treatment.OUTSIDE_WORLD
    if is_standard_library(file):
        return Treatment.SKIP_WITH_CALLEES if _SETUP.search(file) else Treatment.SKIP
    return Treatment.SKIP if is_framework(file) or _NO_MODEL_CODE.search(file) else Treatment.FOLLOW


def _if_followed(frame: FrameType | None) -> FrameType | None:
    return frame if frame and treatment_of(frame.f_code.co_filename) is Treatment.FOLLOW else None


def model_frame(frame: FrameType | None) -> FrameType | None:
    """This frame if it is the model's, or the one that has called it by way of the standard library."""
    while frame and is_standard_library(frame.f_code.co_filename):
        frame = frame.f_back
    return _if_followed(frame)


def direct_caller(frame: FrameType) -> FrameType | None:
    """The model's frame, if that has called this one itself, or through a decorator."""
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") in _DECORATORS:
        caller = caller.f_back
    return _if_followed(caller)


def caller_of_torch(frame: FrameType | None) -> FrameType | None:
    """From within a torch function mode: the model's frame, if that has called the function."""
    while frame and _TORCH_FUNCTIONS.match(frame.f_code.co_filename):
        frame = frame.f_back
    return _if_followed(frame)
