"""The planner without its shortcuts, as a reference."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def block_by_block():
    """Every block is captured, searched and dry-run by itself, and no estimate of memory rules a plan out."""
    with (
        mock.patch("autopar.capture.running.repeated_blocks", return_value=set()),
        mock.patch("autopar.search.propagate.find_repeats", return_value=[]),
        mock.patch.multiple("autopar.search.memory.fit", _DOUBT=1e9, _HOPELESS=1e9),
    ):
        yield
