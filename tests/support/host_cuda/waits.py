"""Records where the host waits for the device."""

import contextlib
import sys
import sysconfig
import traceback
from typing import NamedTuple

_NOT_CALLERS = ("/torch/", "/host_cuda/", sysconfig.get_path("stdlib") + "/contextlib.py")
_logs = []


class Wait(NamedTuple):
    cause: str
    caller: str  # the innermost function outside torch, as "file:function"
    is_sync: bool  # nothing was left in the default stream, so a GPU would have stood idle


def hear_of_wait(cause, drains):
    if _logs:
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        code = next((x for x in codes if not any(part in x.co_filename for part in _NOT_CALLERS)), None)
        caller = f"{code.co_filename.rpartition('/')[2]}:{code.co_name}" if code else "autograd"
        _logs[-1].append(Wait(cause.decode(), caller, drains))


@contextlib.contextmanager
def recording_waits():
    """Yields a list, which gets the waits of all threads."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()
