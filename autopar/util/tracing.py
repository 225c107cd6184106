"""Python has one trace function a thread. This shares it with a debugger's or a coverage tool's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Optional, cast

TraceFunction = Callable[[FrameType, str, object], Optional["TraceFunction"]]


class SharedTrace:
    """Installs `ours` for a `with` block. The function that was installed before goes on getting every event."""

    def __init__(self, ours: TraceFunction) -> None:
        self._ours = ours
        self._theirs = cast("TraceFunction | None", sys.gettrace())
        self._installed: TraceFunction = self._on_call if self._theirs else ours

    def __enter__(self) -> SharedTrace:
        sys.settrace(self._installed)
        return self

    def __exit__(self, *error: object) -> None:
        if self.is_installed or sys.gettrace() is None:  # Python removes one that has raised
            sys.settrace(self._theirs)

    @property
    def is_installed(self) -> bool:
        return sys.gettrace() is self._installed

    def _on_call(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        ours, theirs = self._ours(frame, event, argument), self._tell(self._theirs, frame, event, argument)

        def within_frame(frame: FrameType, event: str, argument: object) -> TraceFunction:
            nonlocal ours, theirs
            ours = ours and ours(frame, event, argument)
            theirs = self._tell(theirs, frame, event, argument) or theirs
            return within_frame

        return within_frame if ours or theirs else None

    def _tell(
        self, theirs: TraceFunction | None, frame: FrameType, event: str, argument: object
    ) -> TraceFunction | None:
        """coverage.py installs itself again whenever it is called. A debugger that continues removes both functions."""
        following = theirs(frame, event, argument) if theirs and self._theirs else None
        if sys.gettrace() is None:
            self._theirs = None
        elif sys.gettrace() is self._theirs:
            sys.settrace(self._installed)
        return following
