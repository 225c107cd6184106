"""What the doctor has found, as lines for the terminal and as one file for a bug report."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from autopar.errors import FileError
from autopar.util.documents import replacing
from autopar.util.units import printable

VERSION = 1
Verdict = Literal["ok", "warning", "FAILED", "skipped", "unfinished"]


@dataclass(frozen=True)
class Finding:
    """`rank` is the one at fault, if one is."""

    verdict: Verdict
    text: str
    rank: int | None = None
    figures: dict[str, object] = field(default_factory=dict)


class Report:
    """It is written before each check, so the file names the check that has hung or has ended the process."""

    def __init__(self, path: Path, is_written: bool) -> None:
        self.path, self.is_written = path, is_written
        self.checks: dict[str, list[Finding]] = {}

    @property
    def is_healthy(self) -> bool:
        return all(each.verdict not in ("FAILED", "unfinished") for found in self.checks.values() for each in found)

    def begin(self, check: str) -> None:
        self.checks[check] = [Finding("unfinished", "This check has begun and not ended. See the ranks' logs.")]
        self._write()

    def end(self, check: str, findings: list[Finding]) -> None:
        self.checks[check] = findings
        for each in findings if self.is_written else ():
            who = "" if each.rank is None else f"rank {each.rank}: "
            print(printable(f"{each.verdict:8} {check:15} {who}{each.text}"), flush=True)
        self._write()

    def _write(self) -> None:
        if not self.is_written:
            return
        checks = {check: [*map(asdict, found)] for check, found in self.checks.items()}
        content = {
            "format": "autopar doctor's report",
            "version": VERSION,
            "healthy": self.is_healthy,
            "checks": checks,
        }
        try:
            with replacing(self.path, sole_writer=False) as file:
                file.write(json.dumps(content, indent=1).encode())
        except OSError as error:
            raise FileError(f"Cannot write the report to {self.path}: {error.strerror}") from error
