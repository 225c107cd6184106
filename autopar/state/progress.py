"""A progress bar for long reads and writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

LONG_BYTES = 100 << 20


@contextlib.contextmanager
def progress(title: str, total_bytes: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts bytes. A log file gets a line for each fifth, in place of a bar."""
    if not shown or total_bytes < LONG_BYTES:
        yield lambda _: None
        return
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(title, total=total_bytes)

        def advance(count: int) -> None:
            before = bar.tasks[0].percentage // 20
            bar.advance(task, count)
            if not console.is_terminal and before < bar.tasks[0].percentage // 20 < 5:
                console.print(f"{title}: {bar.tasks[0].percentage:.0f}%")

        yield advance
