"""The releases of other packages that the tests have passed on, and what a user of another one is told."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator

import torch.distributed as dist

from autopar.errors import VersionError

__version__ = "0.2.0"

# The oldest and the newest, by their first two numbers. A test holds pyproject.toml and docs/limits.md to these.
TESTED = {
    "torch": ("2.11", "2.16"),
    "transformers": ("5.19", "5.27"),
    "accelerate": ("1.12", "1.16"),
    "trl": ("1.20", "1.21"),
    "peft": ("0.22", "0.22"),
    "lightning": ("2.5", "2.6"),
}


def version_of(package: str) -> str:
    """Of a package that has been imported."""
    return str(sys.modules[package].__version__)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def is_tested(package: str) -> bool:
    oldest, newest = map(_release, TESTED[package])
    return oldest <= _release(version_of(package)) <= newest


def _how_to_get_a_tested(package: str) -> str:
    oldest, newest = TESTED[package]
    major, minor = _release(newest)
    return f'For a tested one: pip install "{package}>={oldest},<{major}.{minor + 1}".'


def refusal(package: str, cause: str) -> VersionError:
    problem = f"autopar {__version__} cannot work with {package} {version_of(package)}: {cause}."
    return VersionError(f"{problem} {_how_to_get_a_tested(package)}")


def require_attributes(package: str, owner: type, names: Iterable[str]) -> None:
    """For the private methods that a subclass overrides. If one were renamed, ours would just not be called."""
    for name in names:
        if not hasattr(owner, name):
            raise refusal(package, f"its {owner.__name__} has no {name}")


@functools.cache
def _warn_once(message: str) -> None:
    if (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0:
        warnings.warn(message, stacklevel=1)


def warn_unrecognized(package: str, what: str, cost: str) -> None:
    """Once for a job: `what` of this package is not as autopar knows it."""
    problem = f"autopar {__version__} does not recognize {what} of {package} {version_of(package)}."
    _warn_once(f"{problem} {cost} {_how_to_get_a_tested(package)}")


def warn_if_untested(package: str, cost: str) -> None:
    """It says nothing of a package that the script has not imported."""
    if package in sys.modules and not is_tested(package):
        problem = f"autopar {__version__} has not been tested with {package} {version_of(package)}."
        _warn_once(f"{problem} {cost} {_how_to_get_a_tested(package)}")


@contextlib.contextmanager
def blaming_untested_torch() -> Iterator[None]:
    """For importing autopar, which looks up torch's private names and operators."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if is_tested("torch"):
            raise
        raise ImportError(str(refusal("torch", str(error)))) from error
