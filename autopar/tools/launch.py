"""Runs a function on several local ranks that talk over loopback."""

from __future__ import annotations

import contextlib
import io
import marshal
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from autopar.errors import OptionError, RankError
from autopar.runtime.comm.control import require_all_shards_saved
from autopar.runtime.comm.startup import start_process_group
from autopar.runtime.comm.watchdog import script_has_ended
from autopar.state.background import finish_saves

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
# After one rank fails, how long the others get to report their own errors.
_GRACE_SECONDS = 1.0


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, mended for torch's modules and for code objects."""

    def reducer_override(self, obj: object) -> object:
        # cloudpickle stumbles over module subclasses such as torch.ops, which a function may mention.
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            return pkgutil.resolve_name, (obj.__name__,)
        if isinstance(obj, types.CodeType):  # it also drops file names, which tracebacks and plans show
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def launch(fn: Callable[..., T], ranks: int, *args: object, timeout: float | None = None) -> list[T]:
    """Call `fn(*args)` on each of `ranks` new processes, inside a process group, and return their results in order.

    Under `torchrun` the ranks exist already, so each calls `fn` itself. If a rank fails, or `timeout` seconds pass,
    all are ended and a RankError shows the traceback.
    """
    if type(ranks) is not int or ranks < 1:
        raise OptionError(f"ranks={ranks!r} is not a positive count.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        start_process_group("cuda" if torch.cuda.is_available() else "cpu")
        pickled: list[object] = [None] * dist.get_world_size()
        dist.all_gather_object(pickled, cloudpickle.dumps(fn(*args)))
        return [*map(cloudpickle.loads, pickled)]

    try:
        _Pickler(job := io.BytesIO()).dump((fn, args))
    except (TypeError, pickle.PicklingError) as error:
        raise OptionError(
            f"The function or an object that it uses cannot be sent to the ranks: {error}. "
            "Make that object within the function, or in a module that the ranks can import."
        ) from error
    context = multiprocessing.get_context("forkserver")
    # There is no public way to add to the modules that the user has asked the forkserver to load.
    preloaded = getattr(vars(multiprocessing.forkserver).get("_forkserver"), "_preload_modules", [])
    if "autopar" not in preloaded:
        context.set_forkserver_preload([*(name for name in preloaded if name != "__main__"), "autopar"])
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    processes, pipes = [], []
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(job.getvalue(), rank, ranks, port, dict(os.environ), theirs))
            with _main_left_alone():
                process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        results = _collect(pipes, processes, timeout)
        for pipe in pipes:
            pipe.send_bytes(b"")
        for process in processes:
            process.join(_GRACE_SECONDS)
        return results
    finally:
        for process in processes:
            process.kill()
        for process, pipe in zip(processes, pipes, strict=True):
            process.join()
            pipe.close()
        del store


@contextlib.contextmanager
def _main_left_alone() -> Iterator[None]:
    """multiprocessing would run the user's script again in each rank. `fn` is pickled by value, so there is no need."""
    main = sys.modules["__main__"]
    hidden: dict[str, object] = {name: vars(main).pop(name) for name in ("__file__", "__spec__") if name in vars(main)}
    main.__spec__ = None
    try:
        yield
    finally:
        vars(main).update(hidden)


def _collect(pipes: list[Connection], processes: list[Any], timeout: float | None) -> list[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
    results: dict[int, object] = {}
    failures: list[tuple[float, str]] = []
    while waiting:
        ready: Any = wait(waiting, None if deadline is None else max(0, deadline - time.monotonic()))
        if not ready:
            break
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                failed_at, value = cloudpickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join()
                failed_at, value = 0.0, f"The process ended with exit code {processes[rank].exitcode}."
            if failed_at is None:
                results[rank] = value
            else:
                failures.append((failed_at, f"Rank {rank} failed:\n{value}"))
                deadline = min(deadline or float("inf"), time.monotonic() + _GRACE_SECONDS)
    if failures:
        raise RankError(min(failures)[1])
    if waiting:
        raise RankError(f"Rank(s) {sorted(waiting.values())} did not finish within {timeout} s.")
    return [results[rank] for rank in range(len(pipes))]


def _rank(job: bytes, rank: int, size: int, port: int, environment: dict[str, str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
    (watcher := threading.Thread(target=_await_release, args=(pipe,), daemon=True)).start()
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    try:
        torch.set_num_threads(int(environment.get("OMP_NUM_THREADS") or max(1, (os.cpu_count() or 1) // size)))
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())
            # NCCL refuses two ranks on one card.
            backend = "cpu:gloo,cuda:nccl" if size <= torch.cuda.device_count() else "gloo"
        dist.init_process_group(backend, store=dist.TCPStore(_LOOPBACK, port), rank=rank, world_size=size)
        fn, args = cloudpickle.loads(job)
        result = fn(*args)
        finish_saves()
        require_all_shards_saved()
        report = cloudpickle.dumps((None, result))
    except BaseException:
        report = cloudpickle.dumps((time.monotonic(), traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)
    script_has_ended.set()
    watcher.join()  # peers may still be reading what this rank sent


def _await_release(pipe: Connection) -> None:
    """Returns once every rank has finished. Ends the process if the launcher is gone."""
    try:
        pipe.recv_bytes()
    except (EOFError, ConnectionError):
        os._exit(1)
