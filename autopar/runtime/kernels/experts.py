"""A mixture of experts on one rank: it sorts the rows by expert, runs the experts' network, and puts the rows back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.body import Body
from autopar.ir.layout import Split
from autopar.runtime.kernels.derivatives import differentiable_gradients, linear_map
from autopar.runtime.kernels.grouped import ExpertGroups, needs_ends_on_host
from autopar.runtime.kernels.ops import check_indices


class Network(NamedTuple):
    """What each expert computes. The body takes the `Groups`, and the lists of rows, tables and shared tensors."""

    body: Body
    hidden: tuple[Split | None, ...]  # how each table is split when the hidden features are; empty if they cannot be
    flops: int  # for one row
    moved_bytes: int  # likewise
    sums: bool = False  # a token's results are added up, each times its gate if there are gates


def plain(x: Tensor) -> Tensor:
    """Indices, without the wrappers of torch.func."""
    return _torch.layers_of(x)[-1]


class Sorting:
    """Puts rows in the order of their keys, and back. Each way only gathers, so nothing is added atomically."""

    def __init__(self, keys: Tensor, num_keys: int) -> None:
        self.keys, self.order = keys.sort(stable=True)
        numbers = torch.arange(len(keys), device=keys.device)
        self._inverse = torch.empty_like(numbers).scatter_(0, self.order, numbers)
        bounds = torch.arange(num_keys, device=keys.device)
        self.ends = torch.searchsorted(self.keys, bounds, right=True, out_int32=True)

    def sort(self, x: Tensor, slots: int = 1) -> Tensor:
        """Each row of `x` stands for so many `slots`, which have a key each."""
        return linear_map(x, functools.partial(self.spread, slots), functools.partial(self.collect, slots))

    def spread(self, slots: int, x: Tensor) -> Tensor:
        return x.index_select(0, self.order // slots if slots > 1 else self.order)

    def collect(self, slots: int, x: Tensor, gates: Tensor | None = None) -> Tensor:
        """The transpose of `spread`. It reads each row once, to put it back, weigh it and add it."""
        if x.ndim == 2 and x.numel() and x.is_floating_point() and (slots > 1 or gates is not None):
            bags = self._inverse.view(-1, slots)
            return torch.nn.functional.embedding_bag(bags, x.detach(), mode="sum", per_sample_weights=gates)
        x = x.index_select(0, self._inverse)
        return x.unflatten(0, (-1, slots)).sum(1) if slots > 1 else x

    def sort_tokens(self, x: Tensor, choices: Tensor) -> Tensor:
        """`x` has tokens, and then as many slots as `choices`, or one for all."""
        return self.sort(x.flatten(0, 1), choices.shape[1] // x.shape[1])

    def unsort(self, x: Tensor) -> Tensor:
        return linear_map(x, functools.partial(self.collect, 1), functools.partial(self.spread, 1))

    def unsort_tokens(self, y: Tensor, choices: Tensor, gates: Tensor | None, network: Network) -> Tensor:
        slots = choices.shape[1]
        if not network.sums:
            return self.unsort(y).unflatten(0, choices.shape)
        if gates is None:
            return linear_map(y, functools.partial(self.collect, slots), functools.partial(self.spread, slots))
        return (_plain_gated_sum if _torch.is_transforming() else _GatedSum.apply)(y, gates, self)


def _plain_gated_sum(y: Tensor, gates: Tensor, sorting: Sorting) -> Tensor:
    return (sorting.unsort(y).unflatten(0, gates.shape) * gates[..., None]).sum(1)


class _GatedSum(_torch.Function):
    """Makes no copy of the experts' results in the tokens' order."""

    @staticmethod
    def forward(ctx: _torch.Context, y: Tensor, gates: Tensor, sorting: Sorting) -> Tensor:
        ctx.save_for_backward(y, gates)
        ctx.sorting = sorting
        return sorting.collect(gates.shape[1], y, gates.detach().contiguous())

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (y, gates), sorting = ctx.saved_tensors, ctx.sorting
        if torch.is_grad_enabled():
            return differentiable_gradients(ctx, functools.partial(_plain_gated_sum, sorting=sorting), (y, gates), grad)
        spread, gates_grad = sorting.spread(gates.shape[1], grad), None
        if ctx.needs_input_grad[1]:
            gates_grad = sorting.collect(1, torch.linalg.vecdot(spread, y)).view(gates.shape)
        return spread.mul_(sorting.spread(1, gates.flatten())[:, None]), gates_grad, None


def checked(choices: Tensor, num_experts: int) -> Tensor:
    """A row past the last expert is undefined in a grouped product, so the model masks it, and any expert will do."""
    choices = choices.flatten().long().clamp(max=num_experts - 1)
    check_indices(choices, num_experts, None, "The expert's number")
    return choices


def run_network(
    network: Network,
    groups: ExpertGroups,
    rows: Sequence[Tensor],
    tables: Sequence[Tensor],
    shared: Sequence[Tensor],
) -> Tensor:
    """The copies keep the shared tensors' gradients apart, as the products keep the tables'."""
    return network.body.function(groups, rows, tables, [x.clone() for x in shared])


def experts(
    choices: Tensor,
    rows: Sequence[Tensor],
    tables: Sequence[Tensor],
    shared: Sequence[Tensor],
    gates: Tensor | None,
    network: Network,
    first_expert: int | None = None,
    num_experts: int = 0,
) -> Tensor:
    """For each token and each of its `choices`, that expert's result, or else their sum.

    With `first_expert`, the tables hold only some of the `num_experts`. The others' results are zeros: a partial sum.
    """
    count = len(tables[0])
    with _torch.outside_any_transform():
        keys = checked(plain(choices), num_experts or count)
        if first_expert is not None:
            keys = (keys - first_expert) % num_experts
        sorting = Sorting(keys, count)
        own, ends = len(keys), sorting.ends.cpu() if needs_ends_on_host(tables) else sorting.ends
        if first_expert is not None:
            own = own * count // num_experts if isinstance(keys, _torch.FakeTensor) else int(ends[-1])
    xs = [sorting.sort_tokens(x, choices) for x in rows]
    if first_expert is None:
        y = run_network(network, ExpertGroups(sorting.keys, ends), xs, tables, shared)
    else:
        y = run_network(network, ExpertGroups(sorting.keys[:own], ends), [x[:own] for x in xs], tables, shared)
        y = torch.nn.functional.pad(y, (0, 0, 0, len(keys) - own))
    return sorting.unsort_tokens(y, choices, gates, network)
