"""Checks a rule against its operator, in one process: each split is run part by part and put together again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from autopar._torch import tree_leaves
from autopar.capture.arguments.call import Call
from autopar.capture.builder import Setting
from autopar.capture.program import capture
from autopar.capture.self_check import check_interceptions
from autopar.errors import OptionError, RuleError
from autopar.ir.graph import is_operator, operands
from autopar.ir.layout import PARTIAL, Layout, as_array, cuts, gradient_layout, held
from autopar.ir.operators import FactorSplit, OpSharding, Signature
from autopar.passes.lower.binder import Rank, Share
from autopar.rules import factors_of, keeps_whole
from autopar.rules.custom import targets_of
from autopar.search.shardings import combine, is_runnable, split_choice, unsplit_choices

_RANKS = (2, 3)


def check_rule(op: Any, *args: object, **kwargs: object) -> None:
    """Raise unless every split that the rule of `op` allows gives the results and gradients of `op(*args, **kwargs)`.

    Floating-point tensors are differentiated. Give each dimension a size of its own, of 3 or more.
    """
    targets = targets_of(op)
    function = getattr(targets[0], "apply", op)
    call = Call(args, kwargs)
    call.tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in call.tensors]
    device = call.tensors[0].device if call.tensors else torch.device("cpu")
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        check_interceptions()
        program = capture(model := torch.nn.Module(), function, call, Setting(model, device, keeps_whole))
        operators = filter(is_operator, program.graph.nodes)
        nodes = [node for node in operators if getattr(node.target, "function", node.target) in targets]
        if not nodes or not factors_of(signature := Signature.of(nodes[0])):
            raise OptionError(f"{op!r} has no rule for this call. Give it one with register_rule.")
        interpreter = Interpreter(GraphModule({}, program.graph), garbage_collect_values=False)
        interpreter.run(*call.tensors, *program.constants)
        values = [interpreter.env[x] for x in operands(nodes[0])]
        for size in _RANKS:
            for sharding in _shardings(signature, size):
                _check(signature, sharding, values, size)


def _shardings(op: Signature, size: int) -> Iterator[OpSharding]:
    readings = factors_of(op)
    choices = unsplit_choices(op, readings)[1:]
    for number, factors in enumerate(readings):
        excluded = {*factors.whole, *factors.mixing}
        free = [name for name, length in factors.sizes.items() if length > 1 and name not in excluded]
        choices += [split_choice(op, factors, FactorSplit(number, name)) for name in free]
    return (sharding for choice in choices if is_runnable(sharding := combine([choice]), readings, (size,)))


def _parts(tensor: Tensor, layout: Layout, size: int) -> list[Tensor]:
    """A partial sum gets unequal parts of both signs, or `abs` would pass as linear."""
    if layout == (PARTIAL,):
        noise = torch.randn(size, *tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return list(tensor / size + noise - noise.mean(0))
    parts, shape = [], tuple(tensor.shape)
    for rank in range(size):
        part = tensor
        for dim, indices in enumerate(held(cuts(layout, shape, (size,)), shape, (size,), (rank,))):
            part = part.index_select(dim, torch.as_tensor(as_array(indices), device=tensor.device))
        parts.append(part)
    return parts


def _run(op: Signature, sharding: OpSharding, rank: Rank, values: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
    leaves = [x.detach().requires_grad_(kind.requires_grad) for x, kind in zip(values, op.operands, strict=True)]
    no_step: Any = None  # only a call that communicates needs one
    return leaves, tree_leaves(Share(op, factors_of(op), sharding, rank).call()(no_step, "", *leaves))


def _gradients(leaves: list[Tensor], results: list[Tensor], upstream: Sequence[Tensor]) -> list[Tensor]:
    if pairs := [(x, grad) for x, grad in zip(results, upstream, strict=True) if x.requires_grad]:
        torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def _check(op: Signature, sharding: OpSharding, values: list[Tensor], size: int) -> None:
    rule, device = factors_of(op)[sharding.reading].rule, values[0].device
    how = f"splitting {sharding.factors[0]}" if sharding.factors else "passing a pending sum through"
    problem = f"The rule '{rule}' is wrong: {how} over {size} ranks"
    leaves, expected = _run(op, combine([unsplit_choices(op, ())[0]]), Rank((1,), (0,), device), values)
    upstream = [torch.randn_like(x) if x.requires_grad else x for x in expected]
    expected_grads = _gradients(leaves, expected, upstream)
    inputs = zip(*map(_parts, values, sharding.operands, itertools.repeat(size)), strict=True)
    incoming = zip(*map(_parts, upstream, map(gradient_layout, sharding.results), itertools.repeat(size)), strict=True)
    results, grads = [], []
    for at, (own, own_upstream) in enumerate(zip(inputs, incoming, strict=True)):
        try:
            own_leaves, own_results = _run(op, sharding, Rank((size,), (at,), device), own)
            grads.append(_gradients(own_leaves, own_results, own_upstream))
        except RuntimeError as error:
            raise RuleError(f"{problem} fails: {error}") from error
        results.append(own_results)
    for what, wholes, layouts, by_rank in (
        ("result", expected, sharding.results, results),
        ("the gradient of operand", expected_grads, [*map(gradient_layout, sharding.operands)], grads),
    ):
        for number, (whole, layout, *parts) in enumerate(zip(wholes, layouts, *by_rank, strict=True)):
            if not _agrees(parts, whole.detach(), layout):
                raise RuleError(f"{problem} changes {what} {number}.")


def _agrees(parts: list[Tensor], whole: Tensor, layout: Layout) -> bool:
    wanted = [whole] if layout == (PARTIAL,) else _parts(whole, layout, len(parts))
    if layout == (PARTIAL,) and all(part.shape == whole.shape for part in parts):
        parts = [torch.stack(parts).sum(0, dtype=whole.dtype)]
    precision = torch.finfo(whole.dtype).eps ** 0.6 if whole.is_floating_point() else 0
    bound = precision * max(float(whole.abs().max()), 1) if whole.numel() and precision else 0
    pairs = ((a.double(), b.double()) for a, b in zip(parts, wanted, strict=False))
    return all(a.shape == b.shape and torch.allclose(a, b, 0, bound, equal_nan=True) for a, b in pairs)
