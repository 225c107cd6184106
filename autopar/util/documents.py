"""Versioned JSON files that people read, edit and diff. They hold only data."""

from __future__ import annotations

import contextlib
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from autopar.errors import FileError

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class Field:
    """A value in a JSON file, with typed readers whose errors name the file and the path to the value."""

    def __init__(self, value: Any, file: object, where: str = "") -> None:
        self.value, self.file, self.where = value, file, where

    def error(self, what: str) -> FileError:
        return FileError(f"{self.file}: {self.where or 'the file'} {what}.")

    def _as(self, kind: Any, name: str) -> Any:
        if not isinstance(self.value, kind) or (isinstance(self.value, bool) and kind is not bool):
            raise self.error(f"must be {name}, not {repr(self.value)[:40]}")
        return self.value

    def __getitem__(self, key: str) -> Field:
        field = Field(self._as(dict, "an object").get(key), self.file, f"{self.where}.{key}".lstrip("."))
        if key not in self.value:
            raise field.error("is missing")
        return field

    def optional(self, key: str, read: Callable[[Field], T]) -> T | None:
        return None if self._as(dict, "an object").get(key) is None else read(self[key])

    def only(self, keys: Sequence[str]) -> Field:
        for key in self._as(dict, "an object").keys() - {*keys}:
            raise self[key].error(f"is not a known field. The fields are {', '.join(keys)}")
        return self

    def entries(self) -> list[tuple[str, Field]]:
        return [(key, self[key]) for key in self._as(dict, "an object")]

    def items(self, length: int | None = None) -> list[Field]:
        if length not in (None, len(self._as(list, "a list"))):
            raise self.error(f"must have {length} entries")
        return [Field(item, self.file, f"{self.where}[{at}]") for at, item in enumerate(self.value)]

    def text(self, *choices: str) -> str:
        if self._as(str, "text") not in choices and choices:
            raise self.error(f"must be one of {', '.join(choices)}")
        return self.value

    def flag(self) -> bool:
        return self._as(bool, "true or false")

    def number(self, least: float = 0, most: float = 1e30) -> float:
        if not least <= self._as(int | float, "a number") <= most:
            raise self.error(f"must be between {least:g} and {most:g}")
        return float(self.value)

    def count(self, least: int = 0, most: float = 2**62) -> int:
        if self.number(least, most) != math.floor(self.value):
            raise self.error("must be a whole number")
        return int(self.value)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"{next(key for key in found if keys.count(key) > 1)!r} is given twice")
    return found


def read_json(path: PathLike, max_bytes: int) -> Field:
    """UTF-8 or UTF-16, with a BOM or without."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise ValueError(f"it is larger than the limit of {max_bytes >> 20} MiB")
        return Field(json.loads(data, object_pairs_hook=_no_repeats), path)
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(f"Cannot read {path}: {error}") from error


def read_document(path: PathLike, kind: str, version: int, max_bytes: int) -> Field:
    root = read_json(path, max_bytes)
    root["format"].text(f"autopar {kind}")
    if root["version"].count(1) > version:
        raise root["version"].error(f"is {root.value['version']}, and this autopar reads up to {version}. Upgrade it")
    return root


@contextlib.contextmanager
def replacing(path: Path, sole_writer: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk.

    A `sole_writer` takes over the draft that a killed one left behind.
    """
    draft = path.with_name(f".{path.name}.part" if sole_writer else f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system syncs folders
            os.fsync(folder)
    finally:
        os.close(folder)


def write_text(path: PathLike, text: str) -> None:
    try:
        (path := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, sole_writer=False) as file:
            file.write(text.encode())
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error}") from error


def write_document(path: PathLike, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Each entry of a table stands on a line of its own."""

    def lines(value: Any) -> str:
        if isinstance(value, dict) and value:
            return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(x)}" for k, x in value.items()) + "\n }"
        if isinstance(value, list) and value and isinstance(value[0], dict | list | tuple):
            return "[\n" + ",\n".join(f"  {json.dumps(x)}" for x in value) + "\n ]"
        return json.dumps(value)

    fields = {"format": f"autopar {kind}", "version": version} | fields
    write_text(path, "{\n" + ",\n".join(f" {json.dumps(key)}: {lines(x)}" for key, x in fields.items()) + "\n}\n")
