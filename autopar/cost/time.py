"""Seconds on the busiest rank, forward and backward together."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autopar.cost.hardware import Hardware, Link
from autopar.cost.optimizers import Optimizer
from autopar.ir.graph import TensorType
from autopar.ir.layout import PARTIAL, Cut, Cuts, Layout, Shape, Split, cuts, gradient_layout, local_shape
from autopar.ir.route import LOCAL_KINDS, route

# The runtime's own work, counted in operators.
_PARAMETER_OPERATORS = 3  # to unwrap a parameter, wrap its gradient and hand both to the optimizer
_REPLAY_OPERATORS = 10  # to drop a saved value and put it back
_TURN_OPERATORS = 60  # of a schedule, for one microbatch on one chunk
_STEP_OPERATORS = 80  # to check a call, and to start the backward pass and the optimizer
_UPDATE_OPERATORS = 80  # to record and send one matrix's update by torch's Muon, on every rank
_HOST_FLOPS = 1e12  # of one GPU's share of its host's cores
# At each collective, as a share of the work for one product. It is at the high end, so that a plan with many blocking
# collectives wins only by more than the model's own error.
_WAIT_FOR_SLOWEST = {"cpu": 0.3, "cuda": 0.01}
_LONGEST_WAIT = {"cpu": 5e-4, "cuda": 1e-3}  # seconds. Over a long product, the ranks' speeds even out.
_LEAST_SHARE = 0.1  # of a collective's fixed cost, for a parameter in a bucket: it has to be packed
_MOST_SHARE = 0.9  # and for one that fills a bucket: no rank waits for another when that starts
USUAL_BUCKETS = 3, 4 << 20  # the fewest for a model, so that their collectives overlap, and the smallest
_HOST_MEMORY_BANDWIDTH, _HOST_LINK_BANDWIDTH = 30e9, 25e9  # one GPU's share of its host, and PCIe 4


class Cover(NamedTuple):
    """The seconds of compute behind which a reshard can hide, in each pass."""

    forward: float = 0
    backward: float = 0
    bucketed: bool = False  # it shares its collectives with others, as a parameter does
    waits_last: bool = False  # a plain all-reduce of its gradient is waited for only at the end of backward


class TimeModel:
    """Prices operators, reshards and the optimizer on one mesh."""

    def __init__(self, hardware: Hardware, mesh: Shape, ranks: Shape | None = None, product_seconds: float = 0) -> None:
        """`ranks` is the real mesh, where `mesh` is that of one stage with an axis of microbatches in front.

        `product_seconds` is a rank's work for each product of the graph. The ranks drift apart in proportion to it.
        """
        self.wait = min(_WAIT_FOR_SLOWEST[hardware.device] * product_seconds, _LONGEST_WAIT[hardware.device])
        self.hardware, self.mesh, self._ranks = hardware, mesh, ranks
        self._routes: dict[tuple[int, ...], tuple[float, float, float]] = {}
        self._singles: dict[object, float] = {}
        self._sides: dict[object, tuple[list[Cuts], np.ndarray, np.ndarray]] = {}
        self._cuts: dict[object, int] = {}
        self._outlines: dict[object, int] = {}
        self.bucket_bytes = hardware.bucket_bytes(ranks or mesh)  # of parameters that share a collective

    def _link(self, axes: tuple[int, ...], kind: str = "all_gather") -> Link:
        """Its latency includes the wait for the slowest rank."""
        axes = axes if self._ranks is None else tuple(max(axis - 1, 0) for axis in axes)
        link = self.hardware.link(self._ranks or self.mesh, axes, kind)
        return Link(link.latency + self.wait, link.bandwidth, link.hop)

    def operator(self, kind: str, moved_bytes: float, num_gradients: int, launches: bool = True) -> float:
        """Without its arithmetic. `moved_bytes` is the size of the local operands and results."""
        launch = launches * self.hardware.op_seconds
        if kind == "view":
            return launch * (0.5 + bool(num_gradients))
        passes = 3 if kind == "loss" else 1
        return (launch + passes * moved_bytes / self.hardware.memory_bandwidth) * (1 + min(num_gradients, 2))

    def optimizer(self, optimizer: Optimizer, local_bytes: float, offload: bool = False) -> float:
        if offload and self.hardware.device != "cpu":  # the gradient arrives by a copy
            return local_bytes * (optimizer.passes - 2) / _HOST_MEMORY_BANDWIDTH
        overhead = _PARAMETER_OPERATORS * self.hardware.op_seconds
        return overhead + optimizer.passes * local_bytes / self.hardware.memory_bandwidth

    def matrix_update(self, optimizer: Optimizer, kind: TensorType, is_split: bool, offload: bool) -> float:
        """One rank's share, in bf16. A split matrix travels to its rank and back, and a whole one only back to all."""
        ranks = math.prod(self._ranks or self.mesh)
        rate = _HOST_FLOPS if offload and self.hardware.device != "cpu" else self.hardware.half_flops
        seconds = optimizer.flops(kind) / rate / ranks
        if not seconds or ranks == 1:
            return seconds
        link = self._link(tuple(range(len(self.mesh))), "all_to_all")
        traffic = 2 * kind.numel * (2 / ranks if is_split else 1) * (1 - 1 / ranks) / link.bandwidth
        launches = _UPDATE_OPERATORS * self.hardware.op_seconds
        return seconds + launches + traffic - min(traffic * self.hardware.overlap, seconds)

    def host_copy(self, num_bytes: float) -> float:
        return 0 if self.hardware.device == "cpu" else num_bytes / _HOST_LINK_BANDWIDTH

    def offloaded_weight(self, local_bytes: float, cover: float) -> float:
        """What its copies add to the products that read it, which take `cover` forward and twice that backward.

        In backward the weight comes again while gradients leave, and the link carries both directions at once.
        """
        copy = self.host_copy(local_bytes)
        return max(copy - cover, 0) + max(copy - 2 * cover, 0)

    def offloaded_activations(self, local_bytes: float, count: int, cover: float) -> float:
        """What `count` copies add to a block that takes `cover` forward. They also take the memory's time."""
        touched = 2 * local_bytes / self.hardware.memory_bandwidth
        return self.offloaded_weight(local_bytes, cover) + touched + count * self.replay()

    def step(self) -> float:
        """What a step takes whatever its graph."""
        talks = math.prod(self._ranks or self.mesh) > 1
        return _STEP_OPERATORS * self.hardware.op_seconds + talks * self._link((0,)).latency

    def replay(self) -> float:
        return _REPLAY_OPERATORS * self.hardware.op_seconds

    def turn(self, messages: float) -> float:
        """A chunk's overhead for one microbatch, whose values, and again their gradients, travel for `messages`."""
        return _TURN_OPERATORS * self.hardware.op_seconds + 2 * (1 - self.hardware.overlap) * messages

    def accumulation(self, local_bytes: float) -> float:
        return self.hardware.op_seconds + 3 * local_bytes / self.hardware.memory_bandwidth

    def collective(self, axes: tuple[int, ...], sent_bytes: float, kind: str = "all_gather") -> float:
        """A "send" goes to one neighbour. On a CPU, every kind is made of the same sends as an all-gather is."""
        link = self._link(axes, "all_gather" if self.hardware.device == "cpu" else kind)
        return link.latency + sent_bytes / link.bandwidth

    def last_bucket(self, parameter_bytes: int) -> float:
        """The all-reduce of a full bucket of gradients, which starts only when backward ends."""
        (fewest, least), ranks = USUAL_BUCKETS, math.prod(self.mesh)
        size = min(self.hardware.bucket_bytes(self.mesh), max(parameter_bytes // fewest, least))
        return 2 * size * (1 - 1 / ranks) / self._link((*range(len(self.mesh)),), "all_reduce").bandwidth

    def reshard(self, source: Layout, target: Layout, value: TensorType, bucketed: bool) -> float:
        """The time of one reshard, forward only."""
        if (key := (source, target, value, bucketed)) not in self._singles:
            cover = Cover(math.inf, math.inf, bucketed=True) if bucketed else Cover()
            self._singles[key] = float(self.reshards([source], [target], value, False, cover)[0, 0])
        return self._singles[key]

    def reshards(
        self,
        sources: Sequence[Layout],
        targets: Sequence[Layout],
        value: TensorType,
        flows: bool,
        cover: Cover = Cover(),  # noqa: B008
        widening: float = 1,
    ) -> np.ndarray:
        """The time from each source layout to each target, and of the gradient's way back if one `flows`."""
        return self.exposed_and_hidden(sources, targets, value, flows, cover, widening)[0]

    def exposed_and_hidden(
        self,
        sources: Sequence[Layout],
        targets: Sequence[Layout],
        value: TensorType,
        flows: bool,
        cover: Cover,
        widening: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Under autocast a parameter is stored, and its gradient reduced, in a type that is wider by `widening`."""
        ways = [(self._transfers(sources, targets, value.shape), value.nbytes, cover.forward)]
        if flows:
            back = self._transfers([*map(gradient_layout, targets)], [*map(gradient_layout, sources)], value.shape)
            most: Any = cover.backward
            most = np.where(gathers(sources, targets), most, np.inf) if cover.waits_last else most
            ways.append((back.transpose(0, 2, 1), round(value.nbytes * widening), most))
        share = min(max(value.nbytes / max(self.bucket_bytes, 1), _LEAST_SHARE), _MOST_SHARE) if cover.bucketed else 1
        seconds, hidden = np.zeros((2, len(sources), len(targets)))
        for (fixed, on_links, in_copies), size, most in ways:
            seconds += fixed * share + (on_links + in_copies) * size
            # Copies are kernels of their own. On a CPU, so is the latency: it is the runtime's work, and its waiting.
            beside = on_links * size + (fixed * share if self.hardware.device != "cpu" else 0)
            hidden += np.minimum(beside * self.hardware.overlap, most)
        if widening != 1:
            shards, used = (
                [math.prod(local_shape(x, value.shape, self.mesh)) for x in xs] for xs in (sources, targets)
            )
            cast = np.add.outer(shards, flows * np.array(used)) * value.dtype.itemsize * (1 + widening)
            seconds += cast / self.hardware.memory_bandwidth
        return seconds - hidden, hidden

    def _transfers(self, sources: Sequence[Layout], targets: Sequence[Layout], shape: Shape) -> np.ndarray:
        """A route depends only on what each axis holds and on which axes change, so few need to be walked."""
        states, names, kinds = zip(*(self._numbered(tuple(side), shape) for side in (sources, targets)), strict=True)
        changed = (names[0][:, None] != names[1][None]) @ (1 << np.arange(len(self.mesh)))
        pattern = ((kinds[0][:, None] * len(self._outlines) + kinds[1][None]) << len(self.mesh)) + changed
        _, first, inverse = np.unique(pattern, return_index=True, return_inverse=True)
        prices = []
        for row, column in zip(*np.unravel_index(first, pattern.shape), strict=True):
            source, target = states[0][row], states[1][column]
            key = (*_outline(source), *_outline(target), changed[row, column])
            if key not in self._routes:
                self._routes[key] = self._route(source, target)
            prices.append(self._routes[key])
        return np.moveaxis(np.array(prices)[inverse.reshape(pattern.shape)], -1, 0)

    def _numbered(self, layouts: tuple[Layout, ...], shape: Shape) -> tuple[list[Cuts], np.ndarray, np.ndarray]:
        """Each layout's cuts, a number for each cut, and one for their outline."""
        if (key := (layouts, shape)) not in self._sides:
            states = [cuts(layout, shape, self.mesh) for layout in layouts]
            names = [[self._cuts.setdefault(cut, len(self._cuts)) for cut in state] for state in states]
            kinds = [self._outlines.setdefault(_outline(state), len(self._outlines)) for state in states]
            self._sides[key] = states, np.array(names), np.array(kinds)
        return self._sides[key]

    def _route(self, source: Cuts, target: Cuts) -> tuple[float, float, float]:
        """Fixed seconds, and seconds per byte of the whole tensor on links and in copies, taking splits as even."""
        fixed = per_byte = copying = 0.0
        for hop in route(source, target):
            before, after = (
                1 / math.prod(size for size, cut in zip(self.mesh, state, strict=True) if isinstance(cut, Cut))
                for state in (hop.before, hop.after)
            )
            fixed += 3 * self.hardware.op_seconds
            copying += (before + after) / self.hardware.memory_bandwidth
            if hop.kind not in LOCAL_KINDS:
                others = 1 - 1 / math.prod(self.mesh[axis] for axis in hop.axes)
                sent = max(before, after) * others * (2 if hop.kind == "all_reduce" else 1)
                link = self._link(hop.axes, hop.kind)
                fixed, per_byte = fixed + link.latency, per_byte + sent / link.bandwidth
        return fixed, per_byte, copying


def split_axes(layouts: Sequence[Layout]) -> np.ndarray:
    """For each layout and axis, whether it is split."""
    return np.array([[isinstance(placement, Split) for placement in layout] for layout in layouts])


def gathers(sources: Sequence[Layout], targets: Sequence[Layout], axes: object = ...) -> np.ndarray:
    """For each source and target, whether the source has a split on one of `axes` that the target lacks."""
    return (split_axes(sources)[:, None] & ~split_axes(targets)[None])[:, :, axes].any(-1)


@functools.lru_cache(maxsize=1 << 14)
def _outline(state: Cuts) -> tuple[int, ...]:
    return tuple(sum(2 << axis for axis in cut.axes) if isinstance(cut, Cut) else cut == PARTIAL for cut in state)


def lean_buckets(num_parameters: int) -> tuple[int, int]:
    """The fewest buckets and the smallest, where a plan saves memory. Each holds less than a transformer block."""
    return max(8, num_parameters // 8), 1 << 14
