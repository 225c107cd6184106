"""Makes gloo as unforgiving as NCCL, and records each rank's calls for `nccl_replay.py`.

gloo works on private copies. The caller's result holds poison until it has waited, and its buffers must not change
before then. Only dtypes that NCCL has may travel.

On the stand-in for CUDA, each group also has a stream, as in ProcessGroupNCCL: a collective there follows the stream
that started it, and `wait` makes the stream that calls it follow the collective.
"""

import collections
import contextlib
import itertools
import os
import sys
import threading
from unittest import mock

import torch
import torch.distributed as dist
from nccl_replay import Collective, Messages, NewGroup, Wait, assert_no_hang
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

import autopar
from autopar.capture.tracer import Tracer
from autopar.runtime.comm import control
from autopar.util.checksums import as_bytes

DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
IN_PLACE = ["allreduce", "broadcast", "reduce", "send", "recv"]  # these take a list of one tensor
ALL_TO_ALL = ["all_to_all_single", "alltoall_base"]
OUT_OF_PLACE = ["all_gather_single", "_allgather_base", "reduce_scatter_single", "_reduce_scatter_base", *ALL_TO_ALL]
SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG
host_cuda = sys.modules.get("host_cuda")


class Work:
    """`pairs` holds each of the caller's tensors with gloo's copy of it, and `result` is one of them."""

    def __init__(self, recorder, number, name, real, pairs, result, event):
        self.recorder, self.number, self.name, self.real, self.result = recorder, number, name, real, result
        self.event = event
        self.expected = [(x, x.clone()) for x, _ in pairs]
        recorder.unfinished.add(self)

    def wait(self, *timeout):
        if self in self.recorder.unfinished:
            self.recorder.unfinished.remove(self)
            if self.real is not None:
                self.real.wait(*timeout)
            with _disable_current_modes(), torch.inference_mode():
                if not all(as_bytes(x).equal(as_bytes(before)) for x, before in self.expected):
                    self.recorder.faults.append(f"a buffer of {self.name} has changed while it was in flight")
                if self.result:
                    self.result[0].copy_(self.result[1])
            if self.event:
                self.event.wait()
            self.recorder.log.append(Wait(self.number))
            self.expected = self.result = None
        return True


class Recorder:
    def __init__(self):
        self.log, self.faults, self.unfinished = [], [], set()
        self.numbers, self.batch, self.inside = itertools.count(), None, threading.local()
        self.streams = collections.defaultdict(torch.cuda.Stream)

    def queue(self, name, group, tensors, writes):
        """On the stand-in: puts the collective on its group's stream, and returns an event behind it."""
        if any(x.device != torch.device("cuda", torch.cuda.current_device()) for x in tensors):
            self.faults.append(f"{name} has been given tensors on {[x.device for x in tensors]}")
        stream = self.streams[group.group_name]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for position, x in enumerate(tensors):
                host_cuda.use(x, name, writes and position == 0)
        return stream.record_event()

    def note(self, name, group, tensors, args):
        """Returns the kernel's number."""
        members, me, x = tuple(dist.get_process_group_ranks(group)), dist.get_rank(), tensors[0]
        if name in ("send", "recv"):
            ends = (me, members[args[1]]) if name == "send" else (members[args[1]], me)
            if self.batch is None or not self.batch:
                self.log.append(Messages(next(self.numbers), (group.group_name, members), [], self.batch is not None))
            if self.batch is not None:
                self.batch[:] = self.batch or self.log[-1:]
            (call := (self.batch or self.log)[-1]).messages.append((*ends, x.numel(), x.dtype))
            return call.number
        sizes = () if name in ALL_TO_ALL else [each.numel() for each in tensors]  # gloo checks an all-to-all's
        signature = name, x.dtype, getattr(args[-1], "rootRank", None), *sizes
        self.log.append(Collective(next(self.numbers), (group.group_name, members), signature))
        return self.log[-1].number

    def strict(self, name, real):
        def method(group, *args, **kwargs):
            is_captured = any(isinstance(mode, Tracer) for mode in _get_current_dispatch_mode_stack())
            if is_captured or getattr(self.inside, "is_set", False):  # a capture stops before it reaches a backend
                return real(group, *args, **kwargs)
            is_listed = isinstance(args[0], list)
            given = args[0] if is_listed else args[: 1 if name in IN_PLACE else 2]
            is_root = getattr(args[-1], "rootRank", None) == group.rank()
            writes = {"send": False, "broadcast": not is_root, "reduce": is_root}.get(name, True)
            is_on_device = any(x.is_cuda for x in given)
            if host_cuda and not is_on_device:
                assert "cpu" in dist.get_backend_config(group), "No backend type associated with device type cpu"
                return real(group, *args, **kwargs)
            with _disable_current_modes(), torch.inference_mode(False):
                event = self.queue(name, group, given, writes) if is_on_device else None
                seen = [host_cuda.host_view(x) if is_on_device else x.data for x in given]
                pairs = [(x, x.clone(memory_format=torch.contiguous_format)) for x in seen]
                if getattr(args[-1], "reduceOp", SUM) == AVG and not seen[0].is_floating_point():
                    pairs = [(x, copy.double()) for x, copy in pairs]  # NCCL averages integers too, and gloo does not
            with _disable_current_modes(), torch.inference_mode():
                for x, _ in pairs:
                    if x.dtype not in DTYPES or not x.is_contiguous():
                        self.faults.append(f"{name} has been given {x.dtype} with strides {x.stride()}")
                if writes:
                    pairs[0][0].fill_(torch.nan if pairs[0][0].is_floating_point() else 113)
            number, copies = self.note(name, group, given, args), [copy for _, copy in pairs]
            if name in OUT_OF_PLACE and name not in ALL_TO_ALL:  # NCCL only counts the elements
                copies = [copy.view(-1) for copy in copies]
            with mock.patch.object(self.inside, "is_set", True, create=True):
                work = real(group, *([copies, *args[1:]] if is_listed else [*copies, *args[len(copies) :]]), **kwargs)
            with _disable_current_modes(), torch.inference_mode():
                return Work(self, number, name, work, pairs, pairs[0] if writes else None, event)

        return method

    def batching(self, real):
        def batch_isend_irecv(ops):
            with mock.patch.object(self, "batch", []):
                return real(ops)

        return batch_isend_irecv

    def splitting(self, real):
        def new_group(*args, **kwargs):
            self.log.append(NewGroup())
            return real(*args, **kwargs)

        return new_group

    @contextlib.contextmanager
    def recording(self):
        patches = [mock.patch.dict(os.environ, AUTOPAR_COLLECTIVES="native")]
        patches.append(mock.patch.object(dist, "batch_isend_irecv", self.batching(dist.batch_isend_irecv)))
        patches += [mock.patch.object(x, "new_group", self.splitting(x.new_group)) for x in (dist, dist.device_mesh)]
        for name in filter(vars(dist.ProcessGroup).__contains__, IN_PLACE + OUT_OF_PLACE):
            patches.append(
                mock.patch.object(dist.ProcessGroup, name, self.strict(name, getattr(dist.ProcessGroup, name)))
            )
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            yield self


def recorded(fn, *args):
    with Recorder().recording() as recorder:
        result = fn(*args)
    if host_cuda:
        host_cuda.raise_fault()
    return result, recorder.log, recorder.faults, [(x.number, x.name) for x in recorder.unfinished], aborted_groups()


def aborted_groups():
    """Prefixes of the names of the groups that autopar has given up after an exception, with all that was in flight."""
    counts = {each.name: each.data.generation + each.aborted for each in control._CHANNELS.values()}
    return {f"{name}/data {generation}/" for name, count in counts.items() for generation in range(count)}


def record_on_ranks(count, fn, *args, timeout=120):
    """Each rank's result, and each rank's calls. It fails if they break one of NCCL's rules."""
    outcomes = autopar.launch(recorded, count, fn, *args, timeout=timeout)
    results, logs, faults, unfinished, aborted = zip(*outcomes, strict=True)
    aborted = tuple(set().union(*aborted))
    for log, found, works in zip(logs, faults, unfinished, strict=True):
        void = {call.number for call in log if hasattr(call, "group") and call.group[0].startswith(aborted)}
        log[:] = [call for call in log if getattr(call, "number", None) not in void]
        found += [f"nobody has waited for {name}" for number, name in works if number not in void]
    assert not any(faults), [found[:3] for found in faults]
    assert_no_hang(logs)
    return [*results], logs


def under_nccl_model(count, fn, *args, timeout=120):
    return record_on_ranks(count, fn, *args, timeout=timeout)[0]
