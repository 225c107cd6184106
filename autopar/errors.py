"""The errors that autopar raises for users."""

from collections.abc import Sequence

import torch


class AutoparError(RuntimeError):
    """Base of every error that autopar raises for a user."""


class OptionError(AutoparError, ValueError):
    """An argument or option is not valid."""


class CaptureError(AutoparError):
    """The model does something that a graph cannot reproduce."""


class GraphBreak(CaptureError):
    """A graph cannot hold what a module does, but Python can run it around graphs of its children."""


class RuleError(AutoparError):
    """A rule does not hold for its operator."""


class PlanError(AutoparError):
    """No plan meets the options."""


class RankError(AutoparError):
    """The ranks disagree, or another rank failed."""


class DeviceMemoryError(AutoparError, torch.OutOfMemoryError):
    """A collective has found no room on this rank's device."""


class VersionError(AutoparError):
    """autopar cannot work with this release of torch, or of a trainer's library."""


class FileError(AutoparError):
    """A plan, a hardware profile or a config cannot be read or written."""


class CheckpointError(AutoparError):
    """A file cannot be read or written, or does not fit the model."""


def listed(names: Sequence[str], limit: int = 20) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
