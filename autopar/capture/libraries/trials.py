"""Learns what a custom function does by running it on a few real rows, where its kernels cannot run on fake tensors.

A trial runs it forward and backward on random values: once whole, and then in parts along each dimension that may
hold rows or tokens. That shows its results' types, which tensors its kernels overwrite, and whether the parts add up
to the whole. Unlike a derived rule this is evidence and no proof, so `library_kernels.py` says whom it is enough for.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.capture.arguments.structure import template, tensors_in

_SPREAD = 0.25  # of the random values, which keeps gates and decays from overflowing
_ROUNDINGS = 4  # by which a part may differ from the whole, in units of the coarsest dtype's precision

# A dimension that may be split: which dimension that is of each operand that has it, by the operand's number.
Axis = Mapping[int, int]


class Operand(NamedTuple):
    """A tensor argument, at a trial's sizes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    order: tuple[int, ...]  # of its dimensions in memory, the outermost first
    ignore_index: int | None = None  # on a loss's labels


class Join(enum.Enum):
    """How a result that lacks an axis follows from the parts' results."""

    SUM = enum.auto()
    MEAN = enum.auto()  # over the axis
    LABELLED_MEAN = enum.auto()  # over the labels that are not ignored


class TrialResult(NamedTuple):
    """What a trial has shown. `results` are the function's own, and then the operands that it overwrites."""

    rebuild: Callable[[Sequence[Tensor]], object]  # the function's return value, from its tensors
    results: Sequence[Operand]
    written: Sequence[int]  # the operands that forward overwrites
    clobbered: Sequence[int]  # those that either pass overwrites
    clobbers_gradients: bool
    draws: bool
    result_dims: Sequence[Sequence[int | None] | None]  # for each axis and result. None if a size is not understood.
    joins: Sequence[Sequence[Join | None] | None]  # likewise, for results without the axis. None if it cannot be split.


class _Run(NamedTuple):
    value: Any
    results: list[Tensor]
    gradients: list[Tensor | None]  # of the operands
    written: list[int]
    clobbered: list[int]
    clobbers_gradients: bool


def in_order(x: Tensor, order: Sequence[int], copies: bool = False) -> Tensor:
    """`x`, dense and with its dimensions in this order in memory."""
    dense = x.permute(*order) if x.ndim else x
    dense = dense.clone(memory_format=torch.contiguous_format) if copies else dense.contiguous()
    return dense.permute(*sorted(range(x.ndim), key=order.__getitem__)) if x.ndim else dense


def count_of(mean: Join, values: Sequence[Tensor], operands: Sequence[Operand], axis: Axis) -> Tensor:
    """What a mean divides by, when the operands have these values."""
    if mean is Join.MEAN:
        return torch.full((), values[0].shape[axis[0]], device=values[0].device)
    pairs = zip(values, operands, strict=True)
    return next((x != like.ignore_index).sum() for x, like in pairs if like.ignore_index is not None)


class Trial:
    """`function` takes the operands. With `expanded`, the parts get those operands with their one row repeated."""

    def __init__(
        self,
        function: Callable[..., object],
        operands: Sequence[Operand],
        expanded: Sequence[int],
        device: torch.device,
    ) -> None:
        self._function, self._operands, self._expanded, self._device = function, operands, expanded, device
        self._generator = torch.Generator().manual_seed(0)
        self._values = [*map(self._sample, operands)]
        self._upstream: list[Tensor] = []
        self._has_labels = any(x.ignore_index is not None for x in operands)
        if self._has_labels:  # the first row's scores tie, so it predicts its label, and an accuracy is not zero
            self._values[0][0] = 0

    def _sample(self, like: Operand) -> Tensor:
        """Zero is a valid label, position and index of any kind."""
        if like.dtype.is_floating_point:
            x = (2 * torch.rand(like.shape, generator=self._generator, device="cpu") - 1) * _SPREAD
        else:
            x = torch.zeros(like.shape, device="cpu")
        if like.ignore_index is not None:
            for dim in range(x.ndim):
                x.movedim(dim, 0)[1:2] = like.ignore_index
        return x.to(self._device, like.dtype)

    def _run(self, values: Sequence[Tensor], upstream: Callable[[list[Tensor]], Sequence[Tensor]]) -> _Run:
        pairs = [*zip(values, self._operands, strict=True)]
        leaves = [x.clone().requires_grad_(like.requires_grad) for x, like in pairs]
        given = [in_order(x, like.order, copies=True) for x, like in zip(leaves, self._operands, strict=True)]

        def changed() -> list[int]:
            return [at for at, x in enumerate(given) if not x.equal(values[at])]

        value = self._function(*given)
        written = changed()
        ends = tensors_in(value)
        results = [x.detach().clone() for x in (*ends, *(given[at] for at in written))]
        sent = [(x, grad) for x, grad in zip(ends, upstream(results), strict=False) if x.requires_grad]
        copies = [grad.clone() for _, grad in sent]
        torch.autograd.backward([x for x, _ in sent], copies)
        clobbers_gradients = not all(copy.equal(grad) for copy, (_, grad) in zip(copies, sent, strict=True))
        clobbered = sorted({*written, *changed()})
        return _Run(value, results, [x.grad for x in leaves], written, clobbered, clobbers_gradients)

    def _draw_upstream(self, results: list[Tensor]) -> list[Tensor]:
        self._upstream = [self._sample(_described(x)) if x.ndim else torch.ones_like(x) for x in results]
        return self._upstream

    def run(self, axes: Sequence[Axis]) -> TrialResult:
        """The generators are left as they were."""
        devices = [] if self._device.type == "cpu" else [self._device]
        with torch.random.fork_rng(devices):
            before = self._generator_states()
            whole = self._run(self._values, self._draw_upstream)
            draws = not all(map(torch.equal, before, self._generator_states()))
            for at in self._expanded:
                self._values[at] = self._values[at].expand(self._operands[0].shape[0], *self._values[at].shape[1:])
            tried = [self._try(axis, whole) for axis in axes]
        own = tensors_in(whole.value)
        results = [*map(_described, own), *(self._operands[at] for at in whole.written)]
        effects = whole.written, whole.clobbered, whole.clobbers_gradients, draws
        return TrialResult(template(whole.value), results, *effects, [x for x, _ in tried], [x for _, x in tried])

    def _generator_states(self) -> list[Tensor]:
        on_device = [] if self._device.type == "cpu" else [torch.cuda.get_rng_state(self._device)]
        return [torch.get_rng_state(), *on_device]

    def _try(self, axis: Axis, whole: _Run) -> tuple[list[int | None] | None, list[Join | None] | None]:
        """Code most often treats a size of one differently. The second part has no label, which tells means apart."""
        size = self._operands[0].shape[axis[0]]
        spans = [(start, stop - start) for start, stop in itertools.pairwise((0, 1, 2, size)) if stop > start]
        parts = [
            [x.narrow(axis[at], *span) if at in axis else x for at, x in enumerate(self._values)] for span in spans
        ]
        alone = [self._run(part, lambda results: [*map(torch.ones_like, results)]).results for part in parts]
        dims = _result_dims(whole.results, alone, (size, *(length for _, length in spans)))
        if dims is None:
            return None, None
        kinds = [*Join] if self._has_labels else [Join.SUM, Join.MEAN]
        shares = {join: self._shares(join, parts, axis) for join in kinds}
        joins: list[Join | None] = []
        upstream: list[Sequence[Tensor]] = []  # each result's gradient in each part
        for dim, result, grad, *by_part in zip(dims, whole.results, self._upstream, *alone, strict=True):
            if dim is None:
                fitting = [join for join in kinds if self._is_close(_weighed(by_part, shares[join]), result)]
                if len(fitting) != 1:
                    return dims, None
                joins += fitting
                upstream.append([(grad * share).to(grad.dtype) for share in shares[fitting[0]]])
            elif self._is_close(torch.cat(by_part, dim), result):
                joins.append(None)
                upstream.append([grad.narrow(dim, *span).contiguous() for span in spans])
            else:
                return dims, None
        sent = zip(parts, zip(*upstream, strict=True), strict=True)
        runs = [self._run(part, lambda _, grads=grads: grads) for part, grads in sent]  # type: ignore[misc]
        return dims, joins if self._gradients_add_up(whole, runs, axis) else None

    def _shares(self, join: Join, parts: Sequence[Sequence[Tensor]], axis: Axis) -> list[float]:
        if join is Join.SUM:
            return [1.0] * len(parts)
        counts = [int(count_of(join, part, self._operands, axis)) for part in parts]
        return [count / sum(counts) for count in counts]

    def _gradients_add_up(self, whole: _Run, parts: Sequence[_Run], axis: Axis) -> bool:
        for at, (expected, *by_part) in enumerate(zip(whole.gradients, *(x.gradients for x in parts), strict=True)):
            present = [x for x in by_part if x is not None]
            if len(present) != (0 if expected is None else len(by_part)):
                return False
            if expected is not None:
                joined = torch.cat(present, axis[at]) if at in axis else _weighed(present, [1.0] * len(present))
                if not self._is_close(joined.sum_to_size(expected.shape), expected):
                    return False
        return True

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Products may run in TF32, whose precision is that of fp16."""
        if not (expected.is_floating_point() and expected.numel()):
            return actual.to(expected.dtype).equal(expected)
        dtypes = [torch.float16, expected.dtype, *(x.dtype for x in self._operands if x.dtype.is_floating_point)]
        dtypes += [torch.get_autocast_dtype(self._device.type)] * torch.is_autocast_enabled(self._device.type)
        tolerance = _ROUNDINGS * max(torch.finfo(dtype).eps for dtype in dtypes)
        return bool((actual.double() - expected.double()).abs().max() <= tolerance * expected.double().abs().max())


def _described(x: Tensor) -> Operand:
    return Operand(tuple(x.shape), x.dtype, x.requires_grad, _torch.memory_order(x))


def _weighed(by_part: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """A mean over nothing may be NaN, and counts for nothing."""
    return torch.stack([x.double() * share for x, share in zip(by_part, shares, strict=True) if share]).sum(0)


def _result_dims(
    whole: Sequence[Tensor], parts: Sequence[Sequence[Tensor]], lengths: tuple[int, ...]
) -> list[int | None] | None:
    """Each result's dimension that has the axis's `lengths`, whole and in the parts. None if any other size changes."""
    if any(len(part) != len(whole) for part in parts):
        return None
    dims: list[int | None] = []
    for results in zip(whole, *parts, strict=True):
        if len({x.ndim for x in results}) > 1:
            return None
        changing = {
            dim: sizes for dim, sizes in enumerate(zip(*(x.shape for x in results), strict=True)) if len({*sizes}) > 1
        }
        if [*changing.values()] not in ([], [lengths]):
            return None
        dims.append(next(iter(changing), None))
    return dims
