"""Runs a rewritten graph forward and backward on fake tensors, to count its traffic and its memory.

The real runtime does the work, so the counts cannot drift from what a step does.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils.flop_counter import flop_registry

from autopar import _torch
from autopar.cost.compiled import CheapValues
from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import Optimizer
from autopar.ir.graph import TensorType, is_parameter, name_of, role_of, type_of
from autopar.ir.layout import Shape
from autopar.ir.repeats import Elision, numbered_module, times_counted
from autopar.runtime.comm.collectives import Communicator, Group
from autopar.runtime.comm.copies import Copier
from autopar.runtime.comm.startup import asks_for_native
from autopar.runtime.nodes.region import Region
from autopar.runtime.packing.arrangement import Arrangement
from autopar.runtime.step import Step

_RESTING = ("weights", "gradients", "optimizer state", "optimizer scratch")


@dataclass(frozen=True)
class Collective:
    """One collective of a step, with the bytes that the first rank sends in it."""

    module: str
    phase: str
    kind: str
    axes: tuple[int, ...]
    sent_bytes: int


class Span(NamedTuple):
    """A stretch of a step, as if nothing overlapped."""

    kind: str  # "forward", "backward" or a collective
    label: str
    seconds: float
    live_bytes: int


@dataclass(frozen=True)
class Usage:
    """The traffic and the memory of one step."""

    collectives: tuple[Collective, ...]
    memory: dict[str, int]  # what is alive at the peak
    with_outputs: int  # the peak for a caller who holds on to every output, and not just the loss
    timeline: tuple[Span, ...] = ()

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


class _SilentNetwork(Communicator):
    """Notes each collective, and sends nothing."""

    def __init__(self, mesh: Shape, device: torch.device, ledger: _Ledger) -> None:
        super().__init__(mesh, (0,) * len(mesh), device, ledger.hardware.device == "cpu" and not asks_for_native())
        self._ledger = ledger

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Callable[[Any], list[object]]) -> list[object]:
        if kind:
            sent = Collective(group.label, self._ledger.phase, kind, group.axes, round(num_bytes))
            self._ledger.collectives.append(sent)
            link = self._ledger.hardware.link(self.mesh, group.axes, kind)
            self._ledger.spend(kind, group.label, link.latency + num_bytes / link.bandwidth)
        return []


def _product_seconds(hardware: Hardware, op: _torch.OpOverload, args: Any, kwargs: Any, result: Any) -> float:
    name = op.overloadpacket.__name__
    if "attention" in name and "scaled_dot" in name:  # torch's own count refuses grouped keys in some versions
        query, key = args[1:3] if "backward" in name else args[:2]
        is_causal = (dict(zip(_torch.argument_names(op), args, strict=False)) | kwargs).get("is_causal", False)
        flops = (10 if "backward" in name else 4) * query.numel() * key.shape[-2] / (1 + is_causal)
        return flops / hardware.attention_rate(query.itemsize)
    if op.overloadpacket not in flop_registry:
        return 0
    flops = flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
    return flops / hardware.rate(args[0].itemsize, convolves="conv" in name)


class _Mark(NamedTuple):
    """A ledger's state at one moment."""

    totals: dict[str, int]
    freed_outputs: int
    num_collectives: int
    num_spans: int


class _Ledger(_torch.TorchDispatchMode):
    """Follows each storage from the operator that makes it to its end."""

    def __init__(self, hardware: Hardware, elsewhere: Sequence[str]) -> None:
        super().__init__()
        self.hardware, self.phase, self.label = hardware, "forward", ""
        self.timeline: list[Span] = []
        self.collectives: list[Collective] = []
        self._elsewhere = elsewhere
        self.purpose = "activations"
        self.live: dict[int, tuple[str, int]] = {}
        self.totals: dict[str, int] = {}
        self.peak: dict[str, int] = {}
        self.outputs: set[int] = set()
        self.with_outputs = self._freed_outputs = 0
        self._cheap: CheapValues | None = None
        self._kept_instead: dict[int, list[object]] = {}
        self._saved_by_regions: set[int] = set()

    def __torch_dispatch__(
        self,
        op: _torch.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        if device := _torch.device_asked_for(op, args):  # over half of all calls
            return device
        result = op(*args, **(kwargs or {}))
        if self._cheap:
            self._cheap.note(op, args, result)
        for tensor in _torch.written_arguments(op, args, kwargs or {}) if self.phase == "backward" else ():
            self._overwrite(_torch.storage_id(tensor), tensor.untyped_storage().nbytes())
        if seconds := _product_seconds(self.hardware, op, args, kwargs or {}, result):
            self.spend(self.phase, self.label, seconds)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and (key := _torch.storage_id(tensor)) not in self.live:
                self.live[key] = self.purpose, tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._free, key)
                self.add(*self.live[key])
                self.spend(self.phase, self.label, 2 * tensor.nbytes / self.hardware.memory_bandwidth)
        return result

    def as_compiled(self, region: Callable[[], Any]) -> object:
        """Run a region's operators, and from then on count only what its compiled code would keep."""
        self._cheap, before = CheapValues(), set(self.live)
        outputs = region()
        self._saved_by_regions |= self.live.keys() - before
        remade, self._cheap = dict(self._cheap.remade(outputs, self.live)), None
        for key in remade:
            purpose, num_bytes = self.live[key]
            self.add(purpose, -num_bytes)
            self.live[key] = purpose, 0
        self._kept_instead |= remade
        return outputs

    def spend(self, kind: str, label: str, seconds: float) -> None:
        live, last = sum(self.totals.values()), self.timeline[-1] if self.timeline else None
        if last and last[:2] == (kind, label):
            self.timeline[-1] = Span(kind, label, last.seconds + seconds, max(last.live_bytes, live))
        else:
            self.timeline.append(Span(kind, label, seconds, live))

    def add(self, purpose: str, num_bytes: int) -> None:
        if purpose in self._elsewhere:
            return
        self.totals[purpose] = self.totals.get(purpose, 0) + num_bytes
        self.with_outputs = max(self.with_outputs, sum(self.totals.values()) + self._freed_outputs)
        if sum(self.totals.values()) > sum(self.peak.values()):
            self.peak = dict(self.totals)

    def _free(self, key: int) -> None:
        purpose, num_bytes = self.live.pop(key)
        self.add(purpose, -num_bytes)
        self._lose_output(key, num_bytes)
        self._kept_instead.pop(key, None)
        self._saved_by_regions.discard(key)

    def _overwrite(self, key: int, num_bytes: int) -> None:
        """As a loss does to its logits. Compiled code writes to a new buffer instead, and then frees this one."""
        if key in self._saved_by_regions:
            self.add(self.purpose, num_bytes)
            self.add(self.purpose, -num_bytes)
        self._lose_output(key, num_bytes)

    def _lose_output(self, key: int, num_bytes: int) -> None:
        """It is freed or overwritten. For a caller who had kept it, it would still be there."""
        if key in self.outputs:
            self.outputs.remove(key)
            self._freed_outputs += num_bytes

    def mark(self) -> _Mark:
        return _Mark(dict(self.totals), self._freed_outputs, len(self.collectives), len(self.timeline))

    def repeat_since(self, mark: _Mark, elision: Elision) -> None:
        """Count what has happened once more for each stretch that is left out.

        Memory grows evenly over equal stretches, so its peak lies in the first or the last, which both run.
        """
        changes = {purpose: size - mark.totals.get(purpose, 0) for purpose, size in self.totals.items()}
        collectives, spans = self.collectives[mark.num_collectives :], self.timeline[mark.num_spans :]
        stretches = elision.left_out if self.phase == "forward" else elision.left_out[::-1]
        labels = {*(each.module for each in collectives), *(span.label for span in spans)}
        for number, stretch in enumerate(stretches, 1):
            moved, growth = {label: elision.moved(label, stretch) for label in labels}, number * sum(changes.values())
            self.collectives += [
                Collective(moved[x.module], x.phase, x.kind, x.axes, x.sent_bytes) for x in collectives
            ]
            self.timeline += [Span(x.kind, moved[x.label], x.seconds, x.live_bytes + growth) for x in spans]
        self._freed_outputs += len(stretches) * (self._freed_outputs - mark.freed_outputs)
        for purpose, size in sorted(changes.items(), key=lambda change: change[1]):
            self.add(purpose, len(stretches) * size)

    def relabel(self, tensor: torch.Tensor | None, purpose: str) -> None:
        if tensor is None:
            return
        key = _torch.storage_id(tensor)
        old, num_bytes = self.live[key]
        self.add(old, -num_bytes)
        self.live[key] = purpose, num_bytes
        self.add(purpose, num_bytes)


class _Runner(Interpreter):
    """Tells the ledger which module is running, forward and backward."""

    def __init__(self, module: GraphModule, ledger: _Ledger, elisions: Sequence[Elision]) -> None:
        super().__init__(module)
        self.extra_traceback, self._ledger, self._elisions = False, ledger, elisions
        self._marks: dict[tuple[str, int], _Mark | None] = {}  # by phase and elision; None once it has been counted

    def _enter(self, label: str, *_: object) -> None:
        """A counted stretch lasts from its first operator to that of the next stretch."""
        ledger, block = self._ledger, numbered_module(label)
        ledger.label = label
        for number, each in enumerate(self._elisions):
            key, following = (ledger.phase, number), each.after if ledger.phase == "forward" else each.before
            if block in each.counted and key not in self._marks:
                self._marks[key] = ledger.mark()
            elif block in following and (mark := self._marks.get(key)):
                ledger.repeat_since(mark, each)
                self._marks[key] = None

    def run_node(self, node: Node) -> object:
        self._ledger.purpose = "gathered weights" if node.meta.get("of_parameters") else "activations"
        label = self._ledger.label = node.meta.get("module", self._ledger.label)
        if node.meta.get("computes"):
            self._enter(label)
        run = functools.partial(super().run_node, node)
        result = self._ledger.as_compiled(run) if isinstance(node.target, Region) else run()
        for tensor in _torch.tree_leaves(result) if node.meta.get("computes") else ():
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn:
                tensor.grad_fn.register_prehook(functools.partial(self._enter, label))
        return result


def dry_run(
    module: GraphModule,
    mesh: Shape,
    device: torch.device,
    hardware: Hardware,
    offload: bool,
    resting_is_elsewhere: bool,
    optimizer: Optimizer,
    elisions: Sequence[Elision] = (),
    num_results: int | None = None,
    loss: int | None = None,
    in_flight: int = 1,
    accumulating: bool = False,
    arrangement: Arrangement | None = None,
    stored: Mapping[int, TensorType] | None = None,
) -> Usage:
    """One step of the first rank, with the optimizer's state in place.

    In a pipeline, several microbatches are `in_flight`, and the gradients of earlier ones may be `accumulating`.
    Weights that microbatches share arrive as they are computed with, and `stored` has their shards, by position.
    """
    cpu = hardware.device == "cpu"
    ledger = _Ledger(hardware, elsewhere=_RESTING if resting_is_elsewhere else ())
    network = _SilentNetwork(mesh, device, ledger)
    purposes: dict[object, str] = {"parameter": "weights", "state": "buffers", "input": "activations"}
    with _torch.fake_step(device), ledger:
        sources, trained = [], []
        sizes, copies = [], []
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")[1:]):
            ledger.purpose, kind = purposes[role_of(node)], type_of(node)
            shard = (stored or {}).get(position, kind)
            count = times_counted(elisions, name_of(node)) if is_parameter(node) else 1
            if shard != kind:
                ledger.add("weights", count * shard.nbytes)
                ledger.purpose = "gathered weights"
                copies += [(kind, shard)] * count
            stays_on_host = not cpu and node.meta.get("on_host") and node.meta["only_sliced"]
            ledger.add(ledger.purpose, (count - 1 - bool(stays_on_host)) * kind.nbytes)
            home = "cpu" if offload and is_parameter(node) else device
            sources.append(torch.empty(kind.shape, dtype=kind.dtype, device=home, requires_grad=kind.requires_grad))
            if kind.requires_grad and is_parameter(node) and node.users:
                trained.append((sources[-1], count))
                sizes += [shard.nbytes] * count
                ledger.add("optimizer state", count * optimizer.state_bytes(shard.nbytes, shard))
                sources[-1].grad_dtype = shard.dtype
                sources[-1].register_post_accumulate_grad_hook(lambda p: ledger.relabel(p.grad, "gradients"))
        ledger.purpose = "gradients"
        for parameter, count in trained if accumulating else ():
            parameter.grad = torch.empty_like(parameter, dtype=parameter.grad_dtype)
            ledger.add("gradients", (count - 1) * parameter.grad.nbytes)
        ledger.timeline.clear()
        runner = _Runner(module, ledger, elisions)
        outputs = runner.run(Step(network, arrangement=arrangement, copier=Copier(torch.device("cpu"))), *sources)[
            :num_results
        ]
        runner.env.clear()
        ends = outputs if loss is None else [outputs[loss]]
        roots = [x for x in ends if isinstance(x, torch.Tensor) and x.requires_grad]
        waiting = (in_flight - 1) * ledger.totals.get("activations", 0)
        ledger.add("activations", waiting)
        ledger.outputs = {_torch.storage_id(x) for x in _torch.tree_leaves(outputs) if isinstance(x, torch.Tensor)}
        del outputs, ends
        ledger.phase, ledger.purpose = "backward", "backward buffers"
        if roots:
            torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
            ledger.add("activations", -waiting)
            # Gradients that arrive only now have been counted as buffers for the blocks that are left out.
            late = sum(count * x.grad.nbytes for x, count in trained if x.grad is not None)
            late = min(late - ledger.totals.get("gradients", 0), ledger.totals.get("backward buffers", 0))
            for purpose, sign in (("backward buffers", -1), ("gradients", 1)) if elisions and late > 0 else ():
                ledger.add(purpose, sign * late)
            for kind, shard in copies:  # the sums are reduced before the optimizer runs
                ledger.add("gathered weights", -kind.nbytes)
                ledger.add("gradients", kind.requires_grad * (shard.nbytes - kind.numel * shard.dtype.itemsize))
            ledger.add("optimizer scratch", optimizer.scratch_bytes(sizes, cpu))
        memory = {purpose: size for purpose, size in ledger.peak.items() if size}
        return Usage(tuple(ledger.collectives), memory, ledger.with_outputs, tuple(ledger.timeline))
