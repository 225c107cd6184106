"""Tells the user's code from torch's and autopar's in a stack."""

from __future__ import annotations

import functools
import os
import sysconfig
import traceback
from types import FrameType

import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
AUTOPAR = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_framework(file: str) -> bool:
    return file.startswith((TORCH, AUTOPAR))


def is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALLED)


@functools.cache
def is_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD) and not is_installed(file)


def is_library(file: str) -> bool:
    return is_framework(file) or is_installed(file) or is_standard_library(file)


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, as " (at file:line)", or nothing if there is none."""
    lines = ((each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))
    return next((f" (at {file}:{line})" for file, line in lines if not is_library(file)), "")


def innermost_line(error: BaseException) -> str:
    """The last line outside torch and autopar that an error has passed, in the form of `users_line`."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_framework(frame.filename)]
    return f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
