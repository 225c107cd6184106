"""Rules for the source that no linter holds."""

import collections
import re
from pathlib import Path

import autopar


def test_a_class_name_has_one_meaning():
    files = collections.defaultdict(list)
    for path in Path(autopar.__file__).parent.rglob("*.py"):
        for name in re.findall(r"(?m)^class (\w+)", path.read_text()):
            files[name].append(path.name)
    assert "Plan" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
