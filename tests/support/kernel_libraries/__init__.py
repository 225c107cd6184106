"""Small stand-ins for packages that need a GPU. They have those packages' names, signatures and ways to launch."""

import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

from transformers.utils import import_utils

DISTRIBUTIONS = {"flash_attn": "2.8.3", "liger_kernel": "0.8.7"}


@contextlib.contextmanager
def installed():
    """Call it on a rank, since the packages stay imported."""
    with tempfile.TemporaryDirectory() as folder:
        for name, version in DISTRIBUTIONS.items():
            (record := Path(folder, f"{name}-{version}.dist-info")).mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (record / "top_level.txt").write_text(name)
        for function in vars(import_utils).values():
            getattr(function, "cache_clear", lambda: None)()
        with mock.patch.object(sys, "path", [*sys.path, folder, str(Path(__file__).parent)]):
            yield
